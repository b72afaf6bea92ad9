"""Runs background saves in order, and lets later work on the same file wait for them.

Each save has its own thread, which first waits for the earlier saves. The threads are not daemons, so Python
finishes them at exit. No thread exists while nothing is being saved, so forking stays safe.

A signal handler can run between any two steps of the main thread. It may raise, so that the next step never
happens, or it may save and so wait for a job while the main thread stands still. Two rules keep that from
hanging:

- A job that is listed needs nothing more of the thread that listed it. Whoever waits for it starts it if need
  be, and of several threads that are started for it, one claims it.
- No wait depends on a lock that the main thread may hold. That rules out `Event`, `Condition`, `Future` and
  `Thread.start`, whose locks are taken and released by Python code.
"""

import _thread
import contextlib
import importlib
import itertools
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future

from tensorferry._io.files import Resolved, anchored, is_path
from tensorferry._io.latch import Latch
from tensorferry._io.remote import RemoteFile
from tensorferry._system import after_fork_in_child


class _Job:
    def __init__(
        self, work: Callable[[], None], target: object, on_failure: Callable[[BaseException], None]
    ) -> None:
        self.target, self._on_failure = target, on_failure
        self.future: Future[None] = Future()
        self.future.set_running_or_notify_cancel()
        self._work = [work]
        self._claim: dict[str, tuple[int, object]] = {}  # One step sets it, to a thread's id and a token.
        self._claimed, self._finished = Latch(), Latch()

    def start(self) -> None:
        """Returns once a thread has the job. During exit, when none would be waited for, this one does it."""
        if self._claim:
            return
        if not _is_exiting:
            with contextlib.suppress(RuntimeError):
                _thread.start_new_thread(self._start_thread, ())
                self._claimed.wait()
                return
        self._run()

    def wait(self) -> None:
        self.start()
        if self._claim["by"][0] != threading.get_ident():  # A job's own callbacks may use its file.
            self._finished.wait()

    def _start_thread(self) -> None:
        """Starts the thread that Python waits for at exit. No signal handler runs on this one."""
        try:
            threading.Thread(target=self._run, name="tensorferry-save", daemon=False).start()
        except RuntimeError:
            self._run()

    def _run(self) -> None:
        claim = (threading.get_ident(), object())
        if self._claim.setdefault("by", claim) is not claim:
            return
        failure = None
        try:
            self._claimed.open()
            for earlier in itertools.takewhile(lambda job: job is not self, _jobs.copy()):
                earlier.wait()
            self._work.pop()()  # The job then no longer holds the snapshot.
        except BaseException as error:
            failure = error
        # Logging and the future take locks, so waiters go on without them if that lasts.
        with self._finished.opening():
            if failure is None:
                self.future.set_result(None)
            else:
                self._on_failure(failure)
                self.future.set_exception(failure)
        _jobs.pop(self, None)


_jobs: dict[_Job, None] = {}
"""Holds the unfinished jobs, oldest first. A single dict operation needs no lock."""

_is_exiting = False
"""The main thread's `is_alive` would tell this too, but if that is interrupted it marks the thread dead."""


def _target(f: Resolved) -> object:
    """Returns a value that is equal for all names of one file. That of a URL is a tuple."""
    f = anchored(f)
    if isinstance(f, RemoteFile):
        return f.identity
    return os.path.realpath(os.fsencode(f)) if is_path(f) else id(f)


def submit(
    work: Callable[[], None], f: Resolved, on_failure: Callable[[BaseException], None]
) -> Future[None]:
    """Runs `work` on the file `f` in the background, after all the jobs that are now pending."""
    job = _Job(work, _target(f), on_failure)
    _jobs[job] = None
    job.start()
    return job.future


def wait_for_all(*, but: int = 0) -> None:
    """Waits for the pending jobs, except for the newest `but`. A signal handler may call it."""
    jobs = list(_jobs.copy())
    for job in jobs[: max(len(jobs) - but, 0)]:
        job.wait()


def wait_for(f: Resolved) -> None:
    if _jobs:
        target = _target(f)
        for job in _jobs.copy():
            if job.target == target:
                job.wait()


def _before_exit() -> None:
    """Gives every job its thread, and finishes uploads while their clients' thread pools are still open."""
    global _is_exiting
    for job in _jobs.copy():
        job.wait() if isinstance(job.target, tuple) else job.start()
    _is_exiting = True


after_fork_in_child(_jobs.clear)  # The jobs' threads do not exist in a forked child.

# Python closes all thread pools before it waits for threads, and only this private hook runs earlier. Hooks
# run in reverse order of registration, so the pools' module is imported first.
try:
    importlib.import_module("concurrent.futures.thread")
    threading._register_atexit(_before_exit)  # type: ignore[attr-defined]
except RuntimeError:  # The module is first imported during exit.
    _is_exiting = True
