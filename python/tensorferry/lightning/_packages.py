"""Provides base classes that work with both `lightning` and `pytorch_lightning`.

The two packages have separate classes and each checks for its own, so these derive from both.
"""

import importlib
import importlib.util
from typing import Any


def _is_installed(name: str) -> bool:
    """Looks for a module. Its parent may be another project or a user's folder that is named `lightning`."""
    try:
        return importlib.util.find_spec(name) is not None
    except ModuleNotFoundError:
        return False


_NAMES = ("lightning.pytorch", "pytorch_lightning")
PACKAGES = [importlib.import_module(name) for name in _NAMES if _is_installed(name)]
if not PACKAGES:
    raise ModuleNotFoundError(
        "tensorferry.lightning needs Lightning: pip install 'tensorferry[lightning]'", name="lightning"
    )


def each(module: str, name: str) -> list[Any]:
    """Returns the class of that name in each installed package."""
    return [getattr(importlib.import_module(f"{package.__name__}.{module}"), name) for package in PACKAGES]


def common_base(module: str, name: str) -> Any:
    classes = each(module, name)
    return type(classes[0])(name, tuple(classes), {"__module__": __name__})


Callback = common_base("callbacks", "Callback")
CheckpointIO = common_base("plugins.io", "CheckpointIO")
