"""Lightning is two packages with separate classes, and each checks for its own. Ours derive from both."""

import importlib
import importlib.util
from typing import Any


def _is_installed(name: str) -> bool:
    """Another project, or a folder of the user's, may also be called `lightning`."""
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
    """The class of that name in each installed package."""
    return [getattr(importlib.import_module(f"{package.__name__}.{module}"), name) for package in PACKAGES]


def common_base(module: str, name: str) -> Any:
    classes = each(module, name)
    return type(classes[0])(name, tuple(classes), {"__module__": __name__})


Callback = common_base("callbacks", "Callback")
CheckpointIO = common_base("plugins.io", "CheckpointIO")
