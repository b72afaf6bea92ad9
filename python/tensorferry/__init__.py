"""Puts PyTorch state on the right device, and shows where it is.

Importing this package imports no PyTorch and patches nothing.

PYTEST_DONT_REWRITE: under `ferry run` it is imported before pytest looks at its plugins.
"""

import importlib
from typing import TYPE_CHECKING

from tensorferry._core import version as __version__
from tensorferry._errors import ArgumentError, DamagedFileError, DeviceError, Error, UnsafeFileError
from tensorferry._inventory import Inventory, TensorRow, inspect
from tensorferry._placeholder import Placeholder

if TYPE_CHECKING:
    from tensorferry._checkpoint import Checkpoint
    from tensorferry._checkpoint import open as open
    from tensorferry._device_map import DeviceMap
    from tensorferry._exclude import exclude, exclude_frozen
    from tensorferry._explain.explain import explain
    from tensorferry._item import Item, TensorInfo
    from tensorferry._live.audit import audit
    from tensorferry._live.custom_movers import register_mover
    from tensorferry._live.hooks import Handle, Movable, on_move
    from tensorferry._live.move import Move
    from tensorferry._live.to import to
    from tensorferry._loading.empty_weights import empty_weights
    from tensorferry._loading.load import load
    from tensorferry._loading.load_into import KeyReport, load_into
    from tensorferry._patch import patch
    from tensorferry._reports import CheckReport, DeviceReport, Diff, EditReport, SaveReport, VerifyReport
    from tensorferry._saving.background import save_async
    from tensorferry._saving.save import save
    from tensorferry._tree import Tree, TreeRow
else:
    # These are imported at first use, because they need PyTorch or define many classes.
    _LAZY = {
        "Checkpoint": "_checkpoint",
        "open": "_checkpoint",
        "Item": "_item",
        "TensorInfo": "_item",
        "Tree": "_tree",
        "TreeRow": "_tree",
        "CheckReport": "_reports",
        "DeviceReport": "_reports",
        "Diff": "_reports",
        "EditReport": "_reports",
        "SaveReport": "_reports",
        "VerifyReport": "_reports",
        "DeviceMap": "_device_map",
        "KeyReport": "_loading.load_into",
        "empty_weights": "_loading.empty_weights",
        "load": "_loading.load",
        "load_into": "_loading.load_into",
        "patch": "_patch",
        "Handle": "_live.hooks",
        "Movable": "_live.hooks",
        "Move": "_live.move",
        "audit": "_live.audit",
        "explain": "_explain.explain",
        "on_move": "_live.hooks",
        "register_mover": "_live.custom_movers",
        "to": "_live.to",
        "exclude": "_exclude",
        "exclude_frozen": "_exclude",
        "save": "_saving.save",
        "save_async": "_saving.background",
    }

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        try:
            module = importlib.import_module(f"{__name__}.{_LAZY[name]}")
        except ModuleNotFoundError as error:
            if error.name == "torch":
                error.add_note(f"tensorferry.{name} needs PyTorch 2.6 or later: pip install torch")
            raise
        globals()[name] = getattr(module, name)
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__all__, "open"]


def load_ipython_extension(shell: object) -> None:
    """Serves `%load_ext tensorferry`, which does for a notebook what `ferry run` does for a script."""
    importlib.import_module(f"{__name__}._run.notebook").load(shell)


# `open` is public too. It is left out so that `from tensorferry import *` does not hide the built-in one.
__all__ = [
    "ArgumentError",
    "CheckReport",
    "Checkpoint",
    "DamagedFileError",
    "DeviceError",
    "DeviceMap",
    "DeviceReport",
    "Diff",
    "EditReport",
    "Error",
    "Handle",
    "Inventory",
    "Item",
    "KeyReport",
    "Movable",
    "Move",
    "Placeholder",
    "SaveReport",
    "TensorInfo",
    "TensorRow",
    "Tree",
    "TreeRow",
    "UnsafeFileError",
    "VerifyReport",
    "__version__",
    "audit",
    "empty_weights",
    "exclude",
    "exclude_frozen",
    "explain",
    "inspect",
    "load",
    "load_into",
    "on_move",
    "patch",
    "register_mover",
    "save",
    "save_async",
    "to",
]
