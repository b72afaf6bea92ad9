"""A pause of the garbage collector."""

import contextlib
import gc
import os
from collections.abc import Iterator

_pauses: set[object] = set()


def _resume_in_child() -> None:
    """The thread that would have ended the pause stays with the parent."""
    if _pauses:
        _pauses.clear()
        gc.enable()


os.register_at_fork(after_in_child=_resume_in_child)


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Making many tensors triggers many collections, none of which finds anything."""
    if not gc.isenabled():  # Disabling it again could outlast another thread's pause.
        yield
        return
    _pauses.add(pause := object())
    try:
        gc.disable()
        yield
    finally:
        gc.enable()
        _pauses.discard(pause)
