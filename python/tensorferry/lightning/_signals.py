"""Keeps a signal from ending the job before its background saves have landed."""

import contextlib
import functools
import signal
import threading
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from tensorferry._io import pending
from tensorferry._stack import callers


def is_handling_signal() -> bool:
    """True within a signal handler, such as Lightning's for SLURM, which saves and has the job killed."""
    handlers = filter(callable, map(signal.getsignal, signal.valid_signals()))
    codes = {_Guard.__call__.__code__, *map(_code_of, handlers)}
    return any(frame.f_code in codes for frame in callers())


def _code_of(handler: Any) -> CodeType | None:
    while isinstance(handler, functools.partial):
        handler = handler.func
    return getattr(handler, "__code__", None) or getattr(handler.__call__, "__code__", None)


@contextlib.contextmanager
def sigterm_guarded() -> Iterator[None]:
    """Makes SIGTERM wait for this block, and later for pending saves, before it has its usual effect."""
    handler = signal.getsignal(signal.SIGTERM)
    if threading.current_thread() is not threading.main_thread() or handler in (None, signal.SIG_IGN):
        yield
        return
    guard = handler if isinstance(handler, _Guard) else _Guard(handler)
    try:
        guard.is_deferring = True
        signal.signal(signal.SIGTERM, guard)
        yield
    finally:
        guard.is_deferring = False
        if guard.has_deferred:
            guard.has_deferred = False
            signal.raise_signal(signal.SIGTERM)


def remove_guard() -> None:
    """Puts the earlier handler back, since one in Python cannot end a process that hangs in native code."""
    guard = signal.getsignal(signal.SIGTERM)
    is_main = threading.current_thread() is threading.main_thread()
    if isinstance(guard, _Guard) and is_main:
        pending.wait_for_all()  # Another plugin may rely on the same guard.
        signal.signal(signal.SIGTERM, guard.earlier)


class _Guard:
    def __init__(self, earlier: Any) -> None:
        self.earlier = earlier
        self.is_deferring = self.has_deferred = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self.is_deferring:
            self.has_deferred = True
            return
        pending.wait_for_all()
        if callable(self.earlier):
            self.earlier(number, frame)
        elif (
            signal.getsignal(number) is self
        ):  # If a later handler calls this one, that decides what follows.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
