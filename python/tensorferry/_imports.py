"""Calls a function once a module has been imported, without importing it."""

import importlib.machinery
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

Callback = Callable[[Any], None]


class _Watcher:
    """A finder that lets the others find a watched module, and adds a step to its loader."""

    def __init__(self) -> None:
        self.callbacks: dict[str, list[Callback]] = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in self.callbacks:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None and spec.loader is not None:
            loader: Any = _NotifyingLoader(spec.loader, lambda: self.callbacks.pop(name, []))
            spec.loader = loader
        return spec


class _NotifyingLoader:
    def __init__(self, loader: Any, take_callbacks: Callable[[], list[Callback]]) -> None:
        self._loader, self._take_callbacks = loader, take_callbacks

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for callback in self._take_callbacks():
            callback(module)


_watcher = _Watcher()


def when_imported(name: str, callback: Callback) -> None:
    """Calls `callback` with the module, before the import that first runs it returns, or now if one has."""
    if sys.modules.get(name) is not None:
        return callback(sys.modules[name])
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)
    _watcher.callbacks.setdefault(name, []).append(callback)
    return None
