"""Implements `save_async`, which takes a snapshot and then writes it on a background thread.

Each save has its own thread, which first waits for the earlier saves. The threads are not daemons, so Python
finishes them at exit. No thread exists while nothing is being saved, so forking stays safe.
"""

import concurrent.futures
import contextlib
import importlib
import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future

from tensorferry import _core
from tensorferry._arguments import Selectors
from tensorferry._device_map import MapLocation
from tensorferry._io import pending
from tensorferry._io.files import File, Resolved, anchored, check_output, display_name, write_document
from tensorferry._saving.capture import capture

_MAX_SNAPSHOTS = 2
"""One snapshot is written while the next waits. Further saves block, or a slow disk would fill the memory."""

_lock = threading.RLock()  # A signal handler may save while the thread that it interrupted is saving.
_idle_buffers: list[_core.SnapshotBuffer] = []


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    _idle_buffers.clear()


def _finish_before_thread_pools_close() -> None:
    """Makes saves to URLs finish at exit while the thread pools that their clients need are still open.

    Python closes all thread pools before it waits for threads, and only this private hook runs earlier. Hooks
    run in reverse order of registration, so the pools' module is imported first.
    """
    importlib.import_module("concurrent.futures.thread")
    threading._register_atexit(pending.wait_for_urls)  # type: ignore[attr-defined]


os.register_at_fork(after_in_child=_after_fork)
with contextlib.suppress(RuntimeError):  # This is raised if the module is first imported during exit.
    _finish_before_thread_pools_close()


def save_async(
    obj: object, f: File, *, drop: Selectors = (), map_location: MapLocation = None
) -> Future[None]:
    """Like `save`, but returns once it has a snapshot: later changes to `obj` cannot reach the file.

    Saves complete in the order of their calls, and pending ones finish at exit. A failed write is raised by
    the future's `result()`, and also logged to the logger "tensorferry" in case nobody asks.
    """
    check_output(f)
    target = anchored(f)
    with _lock:
        concurrent.futures.wait(pending.unfinished()[: 1 - _MAX_SNAPSHOTS])
        document = capture(obj, drop, map_location)
        buffer = _idle_buffers.pop() if _idle_buffers else _core.SnapshotBuffer()
        buffer.take(document)

        def write() -> None:
            try:
                write_document(document, target, durable=True)
            finally:
                buffer.mark_reclaimable()
                _idle_buffers[:] = [buffer]

        return after_pending_saves(write, target)


def after_pending_saves(work: Callable[[], None], f: Resolved) -> Future[None]:
    """Runs `work` on the file `f` in the background, after all the saves that are now pending."""
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()
    with _lock:
        job = (future, pending.unfinished(), work, f)
        pending.add(future, f)
        if _start(threading.Thread(target=_run, args=job, name="tensorferry-save", daemon=False)):
            return future
    _run(*job)
    return future


def _start(thread: threading.Thread) -> bool:
    """Starts the thread. Returns False during exit, when it would be refused or never waited for."""
    if not threading.main_thread().is_alive():
        return False
    try:
        thread.start()
    except RuntimeError:
        return False
    return True


def _run(future: Future[None], earlier: list[Future[None]], work: Callable[[], None], f: Resolved) -> None:
    failure = None
    try:
        concurrent.futures.wait(earlier)
        work()
    except BaseException as error:
        failure = error
        name = os.fsdecode(display_name(f))
        logging.getLogger("tensorferry").error("The background save to %s failed: %s", name, error)
    pending.remove(future)
    if failure is None:
        future.set_result(None)
    else:
        future.set_exception(failure)
