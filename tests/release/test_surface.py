"""What has been released stays, and nothing becomes public by accident."""

import importlib
from pathlib import Path

import pytest

import tensorferry
from support.declarations import declarations
from support.surface import MODULES, RECORD, ROOT, surface


def test_the_surface_is_the_recorded_one():
    recorded, present = set(RECORD.read_text().splitlines()), set(surface())
    assert not recorded - present, "released, so it has to keep working"
    assert not present - recorded, "if this is meant to be public for good, run `python -m support.surface`"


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
    assert {member for member in dir(module) if not member.startswith("_")} <= {*module.__all__, "open"}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("VerifyReport verify(const Progress& progress = {}) const;", "int unrelated;"),
        ("const Progress& progress = {}) const;", "const Progress& progress) const;"),
        ("[[nodiscard]] Inventory inventory(", "private: Inventory inventory("),
        ("  bool durable = true;", "  bool durable = false;"),
        ("  bool durable = true;", "  int earlier;\n  bool durable = true;"),
        ("  torch,  ", "  first,\n  torch,  "),
    ],
)
def test_a_change_to_a_cpp_declaration_is_noticed(old, new):
    header = (ROOT / "include/tensorferry/checkpoint.h").read_text(encoding="utf-8")
    assert old in header
    assert set(declarations(header)) - set(declarations(header.replace(old, new)))
