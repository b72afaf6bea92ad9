"""`Movable` and `on_move`, which let a module take part in the plain `.to()` of its parent.

A parent reaches its children only through `_apply`. A Movable overrides it. For all other modules, one
wrapper of `nn.Module._apply` is installed when the first hook is added or unpickled, and looks for hooks in
the instance. Anything callable stored on the instance itself would break `copy.copy` or `copy.deepcopy`.
"""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Self, TypeAlias, TypeVar, cast

import torch
from torch import nn

from tensorferry._live import placement
from tensorferry._live.conversion import Request
from tensorferry._live.module_apply import Convert, apply_and_move
from tensorferry._live.move import Move
from tensorferry._torch import compat

M = TypeVar("M", bound=nn.Module)
Hook: TypeAlias = Callable[[Any, Move], object]


def _store_default_placement(module: object) -> None:
    # Unlike torch.get_default_device, this sees `with torch.device(...)` in every version.
    here = torch.empty(0)
    placement.store_placement(module, Request(here.device, here.dtype))


class Movable:
    """Makes a module's plain attributes and distributions follow `.to()`, `.cuda()` and `.half()`.

    It goes before `nn.Module` among the bases: `class Fred(ferry.Movable, nn.Module)`.
    """

    __module__ = "tensorferry"
    __jit_unused_properties__ = ["device", "dtype"]  # noqa: RUF012

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        order = cls.__mro__
        if nn.Module in order and order.index(nn.Module) < order.index(Movable):
            remedy = f"Write class {cls.__name__}(ferry.Movable, nn.Module)."
            raise TypeError(f"Movable has no effect after nn.Module. {remedy}")
        # TorchScript reads only the first of these lists, and Lightning has one too.
        lists = [vars(base).get("__jit_unused_properties__", ()) for base in order]
        cls.__jit_unused_properties__ = sorted(set().union(*lists))

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        if not issubclass(cls, nn.Module):
            raise TypeError(
                f"{cls.__name__} is a Movable, so it has to be an nn.Module too. "
                "For other types see register_mover."
            )
        module = super().__new__(cls)
        _store_default_placement(module)
        return module

    @property
    def device(self) -> torch.device:
        """This is the device of the first parameter or buffer.

        A module without one has the device that it was built on or last moved to.
        """
        return placement.device_of(cast(nn.Module, self))

    @device.setter
    def device(self, device: torch.device | str | int | None) -> None:
        # Many modules store the device that they were given.
        placement.store_placement(self, Request(None if device is None else torch.device(device)))

    @property
    def dtype(self) -> torch.dtype:
        """This is the dtype of the first floating-point parameter or buffer.

        A module without one has the dtype that it was built with or last cast to.
        """
        return placement.dtype_of(cast(nn.Module, self))

    @dtype.setter
    def dtype(self, dtype: torch.dtype | None) -> None:
        placement.store_placement(self, Request(dtype=dtype))

    def on_move(self, move: Move) -> None:
        """Override this to run code once after each move, when everything that the module holds has moved."""

    _ferry_idle_hook = on_move

    def _apply(self, fn: Convert, *args: Any, **kwargs: Any) -> Any:
        original = compat.inherited_apply(super())
        return apply_and_move(cast(nn.Module, self), original, fn, *args, **kwargs)


class _Hooks(list[Hook]):
    """A module's move hooks. Released pickles refer to this class by its module and name."""

    def __init__(self, hooks: Iterable[Hook] = ()) -> None:
        super().__init__(hooks)
        _install()

    def __reduce__(self) -> tuple[Any, ...]:
        # Unpickling goes through `__init__`, so that a new process installs the wrapper.
        return _Hooks, (), None, iter(self)


@functools.cache
def _install() -> None:
    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def apply(self: nn.Module, fn: Convert, *args: Any, **kwargs: Any) -> Any:
            if placement.HOOKS not in self.__dict__ or isinstance(self, Movable):
                return original(self, fn, *args, **kwargs)
            return apply_and_move(self, functools.partial(original, self), fn, *args, **kwargs)

        return apply

    compat.wrap_apply(wrap)


class Handle:
    """Undoes the call that returned it, on `remove()` or at the end of a `with` block."""

    __module__ = "tensorferry"

    def __init__(self, remove: Callable[[], None]) -> None:
        self._remove: Callable[[], None] | None = remove

    def remove(self) -> None:
        """Undoes the call that returned this handle. Calling it again does nothing."""
        remove, self._remove = self._remove, None
        if remove is not None:
            remove()

    def __enter__(self) -> Self:
        """Returns the handle, for use in a `with` statement."""
        return self

    def __exit__(self, *_: object) -> None:
        """Calls `remove`."""
        self.remove()


def on_move(module: M, hook: Callable[[M, Move], object]) -> Handle:
    """Makes one module behave as a `Movable`, and calls `hook(module, move)` after each of its moves.

    Use it for a module whose class you cannot change.

    Copies of the module have the hook too. To pickle the module, the hook has to be picklable.
    """
    if not isinstance(module, nn.Module) or not callable(hook):
        raise TypeError("on_move takes a module and then a function of (module, move).")
    if not placement.has_move_hooks(module):
        _store_default_placement(module)
    # The list is replaced, not extended, since a shallow copy of the module shares the old one.
    vars(module)[placement.HOOKS] = _Hooks([*vars(module).get(placement.HOOKS, ()), hook])
    return Handle(functools.partial(_remove_hook, weakref.ref(module), hook))


def _remove_hook(reference: weakref.ref[nn.Module], hook: Hook) -> None:
    if (module := reference()) is None:
        return
    fields = vars(module)
    hooks = fields[placement.HOOKS] = _Hooks(fields.get(placement.HOOKS, ()))
    if hook in hooks:
        hooks.remove(hook)
    if not hooks:
        del fields[placement.HOOKS]
        if not isinstance(module, Movable):
            del fields[placement.DEVICE], fields[placement.DTYPE]
