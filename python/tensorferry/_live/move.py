"""What the code that takes part in a move is given: hooks, registered movers and a module's own `_apply`."""

import contextlib
import contextvars
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch

from tensorferry._live.conversion import Request

T = TypeVar("T")

under_way: contextvars.ContextVar[frozenset[int]] = contextvars.ContextVar("under_way", default=frozenset())
"""The ids of the objects that a move is seeing to. If their own code moves them again, it is not rerun."""


@contextlib.contextmanager
def mark_moving(objs: Iterable[object]) -> Iterator[None]:
    token = under_way.set(under_way.get().union(map(id, objs)))
    try:
        yield
    finally:
        under_way.reset(token)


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


class Settled:
    """The function for a module's own `_apply`, to which the tensors that the walk saw are already right."""

    def __init__(self, request: Request, settled: set[int]) -> None:
        self._request, self._settled = request, settled

    def __call__(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if id(tensor) in self._settled else self._request.apply(tensor)
