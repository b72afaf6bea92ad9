"""What has been released stays, and nothing becomes public by accident."""

import importlib
from pathlib import Path

import pytest

import tensorferry
from support.surface import MODULES, RECORD, surface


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
