"""`empty_weights`: builds modules whose parameters are on meta, and whose other tensors are real.

A parameter goes to meta as it is made, and not as it is registered. So ties and other references to it hold,
and parameters that existed before keep their values.
"""

import contextlib
import contextvars
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

_is_active = contextvars.ContextVar("empty_weights", default=False)

_lock = threading.Lock()
_constructors: list[Any] = []
"""This has PyTorch's own `Parameter.__new__` once for each open block, on any thread."""

_PARAMETERS_DEVICE = torch.device("meta")
"""This very object is what `weight.device` gives in a block. So it differs from a `meta` that is meant."""

_FACTORIES = frozenset(
    [f"{fill}_like" for fill in ("empty", "zeros", "ones", "full", "rand", "randn", "randint")]
    + [f"new_{fill}" for fill in ("empty", "zeros", "ones", "full", "tensor")]
)
"""These take a shape, a dtype or a device from their first argument, but no values."""


@contextlib.contextmanager
def empty_weights() -> Iterator[None]:
    """Builds a model without memory for its weights. Use it in a `with` statement.

    The parameters that this thread makes within the block are put on `meta`, for `ferry.load_into` to fill.

    Buffers and plain tensors stay real, unlike under `torch.device("meta")`. So what a model computes for
    itself and never saves, such as a rotary table, keeps its values.
    """
    with _constructor_replaced(), _activated(True), _ConstructorMode():
        yield


def real_weights() -> contextlib.AbstractContextManager[None]:
    """Suspends `empty_weights`, for code that gives parameters their memory."""
    return _activated(False)


@contextlib.contextmanager
def _activated(is_active: bool) -> Iterator[None]:
    token = _is_active.set(is_active)
    try:
        yield
    finally:
        _is_active.reset(token)


@contextlib.contextmanager
def _constructor_replaced() -> Iterator[None]:
    parameter: Any = nn.Parameter
    with _lock:
        _constructors.append(_constructors[0] if _constructors else parameter.__new__)
        parameter.__new__ = staticmethod(_emptying(_constructors[0]))
    try:
        yield
    finally:
        with _lock:
            original = _constructors.pop()
            if not _constructors:
                parameter.__new__ = staticmethod(original)


def _applies() -> bool:
    """Code such as `fully_shard` only cuts up parameters that exist, and knows how to treat those on meta."""
    caller = sys._getframe(1).f_back
    module = str(caller.f_globals.get("__name__")) if caller else ""
    return _is_active.get() and not module.startswith("torch.distributed.")


def _emptying(new: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(new)
    def new_on_meta(cls: type, data: Any = None, requires_grad: bool = True) -> torch.Tensor:
        return new(cls, _on_meta(data) if _applies() else data, requires_grad)

    return new_on_meta


def _on_meta(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_on_meta, value))
    has_values = isinstance(value, torch.Tensor) and not value.is_meta and not value.is_quantized
    return value.detach().to("meta") if has_values else value


class _ConstructorMode(TorchFunctionMode):
    """Lets a constructor treat its parameters as if they were real."""

    def __torch_function__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if not _applies():
            return func(*args, **kwargs or {})
        name = getattr(func, "__name__", "_")
        result = _call_mixed(func, name, *_with_real_device(name, args, kwargs or {}))
        return _PARAMETERS_DEVICE if type(result) is torch.device and result.type == "meta" else result


def _with_real_device(
    name: str, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Sequence[Any], dict[str, Any]]:
    """Keeps a tensor real that is made beside a parameter, as with `device=weight.device` or `ones_like`."""
    if _meta_flags(args[:1]) != {True}:
        args = [torch.get_default_device() if value is _PARAMETERS_DEVICE else value for value in args]
    elif name not in _FACTORIES:
        return args, kwargs
    elif kwargs.get("device") is None:
        kwargs = kwargs | {"device": _PARAMETERS_DEVICE}
    if kwargs.get("device") is _PARAMETERS_DEVICE:
        kwargs = kwargs | {"device": torch.get_default_device()}
    return args, kwargs


def _call_mixed(func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Gives a result on meta for parameters together with real tensors, as in `bias.data = torch.ones(4)`.

    A write into a real tensor still raises, since that tensor would be left with wrong values.
    """
    try:
        return func(*args, **kwargs)
    except RuntimeError:
        written = kwargs.get("out", args[:1] if name.endswith("_") else ())
        if _meta_flags([args, list(kwargs.values())]) != {True, False} or False in _meta_flags(written):
            raise
    return func(*map(_on_meta, args), **{key: _on_meta(value) for key, value in kwargs.items()})


def _meta_flags(value: Any) -> set[bool]:
    """Returns the values that `is_meta` has among the tensors of an argument."""
    if type(value) in (list, tuple):
        return {flag for item in value for flag in _meta_flags(item)}
    return {value.is_meta} if isinstance(value, torch.Tensor) else set()
