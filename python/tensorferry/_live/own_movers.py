"""Types that know how they move: those that are registered, and those with a `to` method."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import torch
from torch.nn.utils.rnn import PackedSequence

from tensorferry._live.conversion import Request

if TYPE_CHECKING:
    from tensorferry._live.mover import Move

T = TypeVar("T")
Mover: TypeAlias = Callable[[Any, "Move"], Any]

_registered: dict[type, Mover] = {}


def register_mover(cls: type[T], mover: Callable[[T, "Move"], T | None]) -> None:
    """Says how instances of `cls` and its subclasses move. They are then not looked into.

    `mover(obj, move)` returns the moved object, or None if it worked in place. `move(x)` converts a part.
    """
    if not isinstance(cls, type) or not callable(mover):
        raise TypeError("register_mover takes a class and then a function of (obj, move).")
    _registered[cls] = mover


def registered_mover(cls: type) -> Mover | None:
    return (
        next((_registered[base] for base in cls.__mro__ if base in _registered), None)
        if _registered
        else None
    )


def has_own_to(cls: type) -> bool:
    return not issubclass(cls, torch.nn.Module | torch.Tensor | PackedSequence) and inspect.isfunction(
        getattr(cls, "to", None)
    )


def call_own_to(obj: Any, request: Request, *, may_cast: bool) -> Any:
    """Lets an object whose tensors have been moved bring its own records up to date.

    Such methods often cast integers too, or take only a device, so they get the dtype only where it is safe.
    """
    parameters = inspect.signature(obj.to).parameters.values()
    takes_dtype = any(
        parameter.name == "dtype" or parameter.kind is parameter.VAR_KEYWORD for parameter in parameters
    )
    arguments = () if request.device is None else (request.device,)
    keywords = {"dtype": request.dtype} if request.dtype is not None and may_cast and takes_dtype else {}
    try:
        inspect.signature(obj.to).bind(*arguments, **keywords)
    except TypeError:
        return obj
    result = obj.to(*arguments, **keywords) if arguments or keywords else None
    return obj if result is None else result
