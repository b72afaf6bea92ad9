"""What has been released stays, and nothing becomes public by accident."""

import importlib
import re
from pathlib import Path

import pytest

import tensorferry
from support.surface import MODULES, RECORD, ROOT, surface


def test_the_surface_is_the_recorded_one():
    recorded, present = set(RECORD.read_text().splitlines()), set(surface())
    assert not recorded - present, "released, so it has to keep working"
    assert not present - recorded, "if this is meant to be public for good, run tests/support/surface.py"


def test_no_other_module_looks_public():
    package = Path(tensorferry.__file__).parent
    names = {
        ".".join(file.relative_to(package.parent).with_suffix("").parts) for file in package.rglob("*.py")
    }
    names = {name.removesuffix(".__init__") for name in names}
    assert {name for name in names if "._" not in name} == set(MODULES)


@pytest.mark.parametrize("name", MODULES)
def test_completion_offers_only_public_names(name):
    module = importlib.import_module(name)
    assert {member for member in dir(module) if not member.startswith("_")} <= set(module.__all__)


# Each layer may include its own headers, those of the layers after it, and the public ones.
LAYERS = ["load", "ops", "formats", "codec", "graph", "io", "base"]


@pytest.mark.parametrize("layer", LAYERS)
def test_includes_run_one_way(layer):
    allowed = {*LAYERS[LAYERS.index(layer) :], "tensorferry"}
    for file in (ROOT / "src" / layer).rglob("*.*"):
        assert set(re.findall(r'#include "(\w+)/', file.read_text())) <= allowed, file


def test_public_headers_include_nothing_private():
    for file in (ROOT / "include").rglob("*.h"):
        folders = set(re.findall(r'#include ["<](\w+)/', file.read_text()))
        needs_torch = "torch" in file.relative_to(ROOT).as_posix()
        assert folders <= {"tensorferry", *(("torch", "ATen", "c10") if needs_torch else ())}, file
