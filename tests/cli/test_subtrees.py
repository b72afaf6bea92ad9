"""ferry ls --depth"""

import json

import pytest
import torch

from support import ferry, paths, save


@pytest.fixture(autouse=True)
def _checkpoint(_work_in_a_fresh_folder):
    tied = torch.ones(50)
    model = {"enc.0.w": tied, "enc.1.w": torch.ones(25), "head.w": tied}
    save({"model": model, "a/b.c": torch.ones(25)}, "in.pt", place={"model": "cuda:0"})


def subtrees(*args):
    rows = json.loads(ferry("ls", "in.pt", *args, "--json").stdout)["subtrees"]
    return {row["path"]: (row["tensors"], row["nbytes"]) for row in rows}


def test_levels_end_at_slashes_and_dots_and_count_a_storage_once():
    top = {"model": (3, 300), '"a/b.c"': (1, 100)}
    assert subtrees("--depth", 1) == top
    assert subtrees("--depth", 2) == {**top, "model/enc": (2, 300), "model/head": (1, 200)}


def test_each_path_selects_what_it_counts():
    for path, (count, _) in subtrees("--depth", 9).items():
        assert len(paths("in.pt", path)) == count


def test_selectors_and_devices_narrow_it():
    assert subtrees("--depth", 1, "model/head") == {"model": (1, 200)}
    assert subtrees("--depth", 1, "--device", "cuda") == {"model": (3, 300)}


def test_bars_are_in_proportion():
    _, first, second, total = ferry("ls", "in.pt", "--depth", 1).stdout.splitlines()
    assert first.split()[-2:] == ["75%", "█" * 18]
    assert second.split()[-2:] == ["25%", "█" * 6]
    assert total == "4 tensors, 400 B of storage"


@pytest.mark.parametrize(
    ("state", "expected"), [({}, {}), (torch.ones(1, device="meta"), {"<root>": (1, 0)})]
)
def test_files_with_no_bytes(state, expected):
    save(state, "in.pt")
    assert subtrees("--depth", 1) == expected
    assert ferry("ls", "in.pt", "--depth", 1).stdout.endswith("0 B of storage\n")


@pytest.mark.parametrize("depth", ["0", "-1", "1.5", "two"])
def test_a_bad_depth_is_wrong_usage(depth):
    assert "whole number" in ferry("ls", "in.pt", f"--depth={depth}", status=2).stderr
