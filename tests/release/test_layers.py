"""Includes run down the layers of docs/architecture.md, and never up."""

import re

import pytest

from support.surface import ROOT

# Each layer may include its own headers, those of the layers after it, and the public ones.
LAYERS = ["api", "load", "ops", "inventory", "formats", "codec", "graph", "io", "kernels", "os", "base"]


def includes(file):
    """The headers that a file includes, whichever way they are quoted."""
    return re.findall(r'(?m)^\s*#\s*include\s*["<]([^">]+)', file.read_text(encoding="utf-8"))


def private_includes(file):
    """The headers in src that a file includes, by their paths from there."""
    source = ROOT / "src"
    places = [(folder / name).resolve() for name in includes(file) for folder in (source, file.parent)]
    return {place.relative_to(source) for place in places if place.is_file() and place.is_relative_to(source)}


def layers_used(file):
    return {header.parts[0] for header in private_includes(file)}


def test_every_folder_is_a_known_layer():
    assert {entry.name for entry in (ROOT / "src").iterdir()} == set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS)
def test_includes_run_one_way(layer):
    for file in (ROOT / "src" / layer).rglob("*.*"):
        assert layers_used(file) <= set(LAYERS[LAYERS.index(layer) :]), file


def test_public_headers_include_nothing_private():
    for file in (ROOT / "include").rglob("*.h"):
        folders = {name.partition("/")[0] for name in includes(file) if "/" in name}
        needs_torch = "torch" in file.relative_to(ROOT).as_posix()
        assert folders <= {"tensorferry", *(("torch", "ATen", "c10") if needs_torch else ())}, file


def test_the_command_is_written_on_the_public_api():
    files = list((ROOT / "cli").iterdir())
    assert {layer for file in files for layer in layers_used(file)} == {"base", "os"}
    assert not [file for file in files if "CheckpointState" in file.read_text(encoding="utf-8")]
