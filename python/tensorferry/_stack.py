"""Looks at the callers of a hook, for what another library's interface does not pass to it."""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any


def callers() -> Iterator[FrameType]:
    """Yields this thread's frames, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def calls_of(function: str) -> list[dict[str, Any]]:
    """Returns the local variables of each running function of that name, innermost first."""
    return [frame.f_locals for frame in callers() if frame.f_code.co_name == function]
