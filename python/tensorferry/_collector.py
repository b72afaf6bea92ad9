"""Pauses the garbage collector while many objects are being created."""

import contextlib
import gc
from collections.abc import Iterator

from tensorferry._system import after_fork_in_child

_pauses: set[object] = set()


def _resume_in_child() -> None:
    """Ends any pause after a fork, because the thread that would have ended it is not in the child."""
    if _pauses:
        _pauses.clear()
        gc.enable()


after_fork_in_child(_resume_in_child)


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Disables the collector. Creating many tensors would trigger many collections that free nothing."""
    # If another thread has paused it, disabling it here could leave it off after that pause ends.
    if not gc.isenabled():
        yield
        return
    _pauses.add(pause := object())
    try:
        gc.disable()
        yield
    finally:
        gc.enable()
        _pauses.discard(pause)
