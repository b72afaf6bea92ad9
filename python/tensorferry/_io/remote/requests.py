"""Runs a client's blocking calls so that they can be given up, and retries those that fail for a moment."""

import _thread
import random
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from tensorferry import _core
from tensorferry._io.latch import POLL_SECONDS, Latch
from tensorferry._io.remote.failures import Failure

T = TypeVar("T")

ATTEMPTS = 6
FIRST_PAUSE_SECONDS = 0.25
"""Each later pause is twice as long."""
PATIENCE_SECONDS = 30
"""No attempt starts this long after the first failure, since many clients retry by themselves too."""
LONGEST_RETRY_AFTER_SECONDS = 300


class Request(Generic[T]):
    """A call on a thread of its own, which nothing joins. A stalled one is simply left behind."""

    def __init__(self, work: Callable[[], T]) -> None:
        self._outcome: list[T] = []
        self._error: BaseException | None = None
        self._done = Latch()
        try:
            _thread.start_new_thread(self._run, (work,))
        except RuntimeError:  # Python is exiting, or is at a limit on threads.
            self._run(work)

    def _run(self, work: Callable[[], T]) -> None:
        try:
            self._outcome.append(work())
        except BaseException as error:
            self._error = error
        self._done.open()

    def result(self) -> T:
        """Raises a `Failure` if the call failed, or whatever cancels the work while it waits."""
        while not self._done.poll():
            _core.check_cancelled()
        if isinstance(self._error, Exception) and not isinstance(self._error, MemoryError):
            raise Failure(self._error)
        if self._error is not None:
            raise self._error
        return self._outcome.pop()

    def succeeds_within(self, seconds: float) -> bool:
        """Waits even if the work has been cancelled, as cleaning up has to."""
        deadline = time.monotonic() + seconds
        while not self._done.poll():
            if time.monotonic() > deadline:
                return False
        return self._error is None


class Backoff:
    """Counts the failures of one operation, and pauses between its attempts."""

    def __init__(self) -> None:
        self._failures = 0
        self._deadline: float | None = None

    def pause_after(self, failure: Failure) -> bool:
        """Returns True, after a pause, if there is to be another attempt."""
        self._failures += 1
        now, asked = time.monotonic(), failure.retry_after
        self._deadline = self._deadline or now + PATIENCE_SECONDS
        is_spent = self._failures >= ATTEMPTS or now > self._deadline or asked > LONGEST_RETRY_AFTER_SECONDS
        if is_spent or not failure.is_passing:
            return False
        self._deadline += asked
        # Ranks that fail together should not return together. The shared generator is the user's to seed.
        spread = random.SystemRandom().uniform(0.5, 1)
        end = now + asked + FIRST_PAUSE_SECONDS * 2 ** (self._failures - 1) * spread
        while (left := end - time.monotonic()) > 0:
            time.sleep(min(left, POLL_SECONDS))
            _core.check_cancelled()
        return True


def retrying(attempt: Callable[[], T]) -> T:
    backoff = Backoff()
    while True:
        try:
            return attempt()
        except Failure as failure:
            if not backoff.pause_after(failure):
                raise
