"""Finds the custom code that moves a type: a registered mover, or the type's own `to` method."""

import inspect
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import torch
from torch.nn.utils.rnn import PackedSequence

from tensorferry._live.move import Move

T = TypeVar("T")
MoverFunction: TypeAlias = Callable[[Any, Move], Any]

_registered: dict[type, MoverFunction] = {}


def register_mover(cls: type[T], mover: Callable[[T, Move], T | None]) -> None:
    """Says how instances of `cls` and its subclasses move. They are then not looked into.

    `mover(obj, move)` returns the moved object, or None if it worked in place. `move(x)` converts a part.
    """
    if not isinstance(cls, type) or not callable(mover):
        raise TypeError("register_mover takes a class and then a function of (obj, move).")
    _registered[cls] = mover


def registered_mover(cls: type) -> MoverFunction | None:
    return next((_registered[base] for base in cls.__mro__ if base in _registered), None)


def has_to_method(cls: type) -> bool:
    if issubclass(cls, torch.nn.Module | torch.Tensor | PackedSequence):
        return False
    return inspect.isfunction(getattr(cls, "to", None))


def call_to_method(obj: Any, device: torch.device | None, dtype: torch.dtype | None) -> Any:
    """Calls the object's `to` if that accepts the arguments, so that the object can update its own state."""
    method = type(obj).to
    signature = inspect.signature(method)
    takes_dtype = any(p.name == "dtype" or p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
    arguments = () if device is None else (device,)
    keywords = {"dtype": dtype} if dtype is not None and takes_dtype else {}
    try:
        signature.bind(obj, *arguments, **keywords)
    except TypeError:
        return None
    return method(obj, *arguments, **keywords) if arguments or keywords else None
