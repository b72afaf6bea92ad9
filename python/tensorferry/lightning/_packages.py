"""Lightning comes as two packages with separate classes, and each checks for its own. Ours derive from both."""

import importlib
import importlib.util
from typing import Any

PACKAGES = [
    importlib.import_module(name)
    for name in ("lightning.pytorch", "pytorch_lightning")
    if importlib.util.find_spec(name.partition(".")[0]) is not None
]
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
