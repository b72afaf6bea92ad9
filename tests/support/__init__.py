"""What the tests of the command and of the Python package share. Real PyTorch is the judge throughout."""

from pathlib import Path

from support.command import advised, edited, ferry, listing, paths, refused
from support.compare import assert_same
from support.tagged import device_tags, load, load_tags, save
from support.walk import tensors_in

FIXTURES = Path(__file__).resolve().parent.parent / "fixtures"

__all__ = [
    "FIXTURES",
    "advised",
    "assert_same",
    "device_tags",
    "edited",
    "ferry",
    "listing",
    "load",
    "load_tags",
    "paths",
    "refused",
    "save",
    "tensors_in",
]
