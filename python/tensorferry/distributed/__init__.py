"""Saves and loads sharded state as one ordinary file, from and to any number of ranks."""

from tensorferry.distributed._load import load
from tensorferry.distributed._save import save

__all__ = ["load", "save"]


def __dir__() -> list[str]:
    return __all__
