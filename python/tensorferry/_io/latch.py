"""A one-time event that stays usable whatever a signal handler interrupts, unlike `threading.Event`."""

import _thread
import contextlib
from collections.abc import Iterator

POLL_SECONDS = 0.05


class Latch:
    """The flag alone says whether it is open. The lock only wakes waiters early, so losing it is harmless."""

    def __init__(self) -> None:
        self.is_open = False
        self._wake = _thread.allocate_lock()
        self._wake.acquire()

    def open(self) -> None:
        self.is_open = True
        self._wake.release()

    @contextlib.contextmanager
    def opening(self) -> Iterator[None]:
        """Opens the latch, and wakes the waiters after the block. If that takes long, they go on sooner."""
        self.is_open = True
        try:
            yield
        finally:
            self._wake.release()

    def poll(self) -> bool:
        """Waits for a moment at most, and returns True if the latch is open."""
        if self._wake.acquire(timeout=POLL_SECONDS):
            self._wake.release()
        return self.is_open

    def wait(self) -> None:
        while not self.poll():
            pass
