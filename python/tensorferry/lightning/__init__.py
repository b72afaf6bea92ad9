"""Checkpointing and device diagnostics, for `lightning` and `pytorch_lightning` alike."""

from tensorferry.lightning._callback import ExplainDevices
from tensorferry.lightning._checkpoint_io import FerryIO
from tensorferry.lightning._sim import sim_trainer

__all__ = ["ExplainDevices", "FerryIO", "sim_trainer"]


def __dir__() -> list[str]:
    return __all__
