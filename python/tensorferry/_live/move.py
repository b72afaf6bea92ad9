"""The object that a move passes to user code: to hooks and registered movers."""

import contextlib
import contextvars
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

T = TypeVar("T")

moving_ids: contextvars.ContextVar[frozenset[int]] = contextvars.ContextVar("under_way", default=frozenset())
"""The ids of the objects being moved. If their own code starts another move, that code is not run again."""


def mark_moving(objs: Iterable[object]) -> contextlib.ExitStack:
    """Marks the objects until a `with` block ends. A generator that an interrupt left would end too late."""
    stack, before = contextlib.ExitStack(), moving_ids.get()
    stack.callback(moving_ids.set, before)
    moving_ids.set(before.union(map(id, objs)))
    return stack


class Move:
    """A move that has happened. Call it to convert anything else in the same way."""

    __module__ = "tensorferry"
    __slots__ = ("_convert", "device", "dtype")  # A later move would update a `device` in a `__dict__`.

    def __init__(
        self, device: torch.device | None, dtype: torch.dtype | None, convert: Callable[[Any], Any]
    ) -> None:
        self.device = device
        """Where the module is now. For a registered mover, None if only the dtype changes."""
        self.dtype = dtype
        """The dtype of its floats now. For a registered mover, None if only the device changes."""
        self._convert = convert

    def __call__(self, obj: T) -> T:
        moved: T = self._convert(obj)
        return moved

    def __repr__(self) -> str:
        return f"Move(device={self.device!r}, dtype={self.dtype!r})"
