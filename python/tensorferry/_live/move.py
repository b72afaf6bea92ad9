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
    """Describes a move to an `on_move` hook or to a mover from `ferry.register_mover`."""

    __module__ = "tensorferry"
    __slots__ = ("_convert", "device", "dtype")  # A later move would update a `device` in a `__dict__`.

    def __init__(
        self, device: torch.device | None, dtype: torch.dtype | None, convert: Callable[[Any], Any]
    ) -> None:
        self.device = device
        """The module is now on this device. For a registered mover it is None if only the dtype changes."""
        self.dtype = dtype
        """Its floats now have this dtype. For a registered mover it is None if only the device changes."""
        self._convert = convert

    def __call__(self, obj: T) -> T:
        """Returns `obj`, with its tensors moved and cast in the same way."""
        moved: T = self._convert(obj)
        return moved

    def __repr__(self) -> str:
        return f"Move(device={self.device!r}, dtype={self.dtype!r})"
