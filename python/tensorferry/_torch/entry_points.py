"""Diverts `torch.load` and `torch.save` to `_patch`, and keeps copies of them as PyTorch wrote them.

It replaces the code of the two functions and not their names. So it also reaches a module that has imported
them earlier, and it neither undoes nor is undone by other libraries that wrap them.

`ferry run` uses this while PyTorch is being imported, perhaps by one of our own modules that is then only
half built. So it imports nothing at the top that imports PyTorch.
"""

import dataclasses
import functools
import inspect
import threading
import types
from collections.abc import Callable
from typing import Any

from tensorferry._errors import Error

_maps: dict[object, Any] = {}
"""This holds the `map_location` of each diversion that has not been removed, oldest first."""
_lock = threading.RLock()


@dataclasses.dataclass(frozen=True)
class Function:
    shared: Any
    """Every reference in the process is to this object, whose code is replaced."""
    stock: Any
    """This is a copy, which keeps PyTorch's code."""


@functools.cache
def function(name: str) -> Function:
    """Returns `torch.serialization.load` or `save`, as it was at the first call."""
    import torch

    shared = inspect.unwrap(getattr(torch.serialization, name))
    if not isinstance(shared, types.FunctionType):
        return Function(shared, shared)
    stock = types.FunctionType(
        shared.__code__, shared.__globals__, shared.__name__, shared.__defaults__, shared.__closure__
    )
    stock.__kwdefaults__, stock.__annotations__ = shared.__kwdefaults__, shared.__annotations__
    return Function(shared, stock)


def divert(map_location: object) -> Callable[[], None]:
    """Returns the function that undoes this call. The diversion lasts until each call has been undone."""
    entries = [(function("load"), _enter_load), (function("save"), _enter_save)]
    for own, _ in entries:
        if getattr(own.shared, "__module__", None) != "torch.serialization":
            raise Error(
                f"{own.shared!r} has taken the place of a function of torch.serialization.",
                remedy="Call ferry.patch() before importing the library that does this.",
            )
    key = object()
    with _lock:
        _maps[key] = map_location
        for own, entry in entries:
            own.shared.__signature__ = inspect.signature(own.stock)
            own.shared.__code__ = entry.__code__

    def undo() -> None:
        with _lock:
            del _maps[key]
            for own, _ in () if _maps else entries:
                own.shared.__code__ = own.stock.__code__
                del own.shared.__signature__

    return undo


def latest_map() -> Any:
    return next(reversed(_maps.copy().values()), None)


# The code of these two runs with the globals of torch.serialization, so it has to import what it needs.


def _enter_load(*args: Any, **kwargs: Any) -> Any:
    from tensorferry._patch import patched_load

    return patched_load(*args, **kwargs)


def _enter_save(*args: Any, **kwargs: Any) -> None:
    from tensorferry._patch import patched_save

    patched_save(*args, **kwargs)
