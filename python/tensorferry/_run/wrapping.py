"""Wraps one of PyTorch's functions so that its arguments can be changed, while it still passes for itself."""

import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
Rewrite = Callable[[tuple[Any, ...], dict[str, Any]], Arguments]


class Rewriting:
    """Calls `function` with the arguments that `rewrite` returns.

    Tensor subclasses, lazy modules and the compiler look functions up in tables, some of which were filled
    before the wrapping and some after. So this equals the function, and has its hash, class and attributes.
    """

    __slots__ = ("__weakref__", "_function", "_rewrite")

    def __init__(self, function: Callable[..., Any], rewrite: Rewrite) -> None:
        self._function, self._rewrite = function, rewrite

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = self._rewrite(args, kwargs)
        return self._function(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._function

    def __hash__(self) -> int:
        return hash(self._function)

    def __repr__(self) -> str:
        return repr(self._function)

    def __getattribute__(self, name: str) -> Any:
        if name in ("_function", "_rewrite", "__call__", "__get__", "__reduce_ex__"):
            return object.__getattribute__(self, name)
        return getattr(object.__getattribute__(self, "_function"), name)

    def __reduce_ex__(self, protocol: object) -> Any:
        return self._function.__reduce__()


class RewritingMethod(Rewriting):
    __slots__ = ()

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)


def replace_everywhere(name: str, replacements: Mapping[Any, Any]) -> None:
    """Replaces functions in each of PyTorch's modules that has imported one of them under `name`."""
    for module_name, module in list(sys.modules.items()):
        if module_name.partition(".")[0] == "torch" and isinstance(module, types.ModuleType):
            found = vars(module).get(name)
            if found is not None and found in replacements:
                setattr(module, name, replacements[found])
