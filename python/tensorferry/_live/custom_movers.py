"""The table of registered movers, which holds all that is known about particular classes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeAlias, TypeVar

from tensorferry._live.move import Move

T = TypeVar("T")
MoverFunction: TypeAlias = Callable[[Any, Move], Any]

_registered: dict[type | str, MoverFunction] = {}


def register_mover(cls: type[T] | str, mover: Callable[[T, Move], T | None]) -> None:
    """Tells `ferry.to` how to move the instances of a class and its subclasses, in place of searching them.

    Args:
        cls: A class, or its package and name such as "diffusers.SchedulerMixin", which needs no import.
        mover: A function that is called as `mover(obj, move)`. It returns the moved object, or None if it
            worked in place. `move` is a `Move`, so `move(x)` converts a part of the object.
    """
    is_name = isinstance(cls, str) and "." in cls
    if not (isinstance(cls, type) or is_name) or not callable(mover):
        raise TypeError(
            'register_mover takes a class or "package.Class", and then a function of (obj, move).'
        )
    _registered[_short_name(*cls.rsplit(".", 1)) if isinstance(cls, str) else cls] = mover
    registered_mover.cache_clear()


@lru_cache(maxsize=256)
def registered_mover(cls: type) -> MoverFunction | None:
    for base in cls.__mro__:
        if mover := _registered.get(base) or _registered.get(
            _short_name(str(base.__module__), base.__name__)
        ):
            return mover
    return None


def _short_name(module: str, name: str) -> str:
    return f"{module.partition('.')[0]}.{name}"


def register_default(name: str, mover: MoverFunction) -> None:
    """Registers a mover unless the user has already chosen one under this name."""
    if name not in _registered:
        register_mover(name, mover)


@dataclass(frozen=True)
class Preparation:
    """Takes a mover's place for a class that moves by the usual rules, once `prepare` has seen it.

    `prepare(node, plan, changes)` runs before any tensor moves. It refuses the move, or updates what the
    object records about its devices. It returns True if it has added or removed tensors.
    """

    prepare: Callable[[Any, Any, Any], bool | None]

    def __call__(self, obj: object, move: Move) -> None:
        move(obj)


def replacing_mover(cls: type) -> MoverFunction | None:
    """Returns the mover that takes the place of the usual rules for the class, if it has one."""
    mover = registered_mover(cls)
    return None if isinstance(mover, Preparation) else mover
