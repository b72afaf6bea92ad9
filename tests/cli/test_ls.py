import io
import json
import re
import unicodedata
from pathlib import Path

import pytest
import torch
from hypothesis import given

from support import ferry, listing, paths, save
from support.strategies import awkward_text, devices


@pytest.fixture
def checkpoint():
    weights = {
        "encoder.0.weight": torch.zeros(4, 300),
        "encoder.0.bias": torch.zeros(4, dtype=torch.float16),
        "encoder2.weight": torch.zeros(2, 2),
        "mask": torch.zeros(3, dtype=torch.bool),
    }
    place = {"state_dict/mask": "cpu", "state_dict/encoder2.weight": "cuda:1"}
    return save({"epoch": 3, "state_dict": weights}, "model.ckpt", "cuda:3", place)


def cells(line):
    return re.split(r" {2,}", line)


def test_the_table_has_a_line_per_tensor_and_totals(checkpoint):
    done = ferry("ls", checkpoint)
    assert [cells(line) for line in done.stdout.splitlines()] == [
        ["PATH", "DTYPE", "SHAPE", "DEVICE", "SIZE"],
        ["state_dict/encoder.0.weight", "float32", "[4, 300]", "cuda:3", "4.7 KiB"],
        ["state_dict/encoder.0.bias", "float16", "[4]", "cuda:3", "8 B"],
        ["state_dict/encoder2.weight", "float32", "[2, 2]", "cuda:1", "16 B"],
        ["state_dict/mask", "bool", "[3]", "cpu", "3 B", "stray, belongs on cuda:3"],
        ["4 tensors, 4.7 KiB of storage, on cpu, cuda:1 and cuda:3; 1 stray"],
    ]
    assert done.stderr == ""


def test_json_has_exactly_the_documented_fields():
    save({"w": torch.zeros(2, 3), "m": torch.empty(5, device="meta")}, "a.pt", "cuda:3")
    names = ("path", "kind", "dtype", "shape", "device", "nbytes", "storage")
    rows = [
        ("w", "dense", "float32", [2, 3], "cuda:3", 24, 0),
        ("m", "meta", "float32", [5], "meta", 20, None),
    ]
    assert json.loads(ferry("ls", "a.pt", "--json").stdout) == {
        "format": "torch-zip",
        "tensors": [dict(zip(names, row, strict=True)) for row in rows],
    }


@pytest.mark.filterwarnings("ignore")
def test_bare_storages_and_ragged_dimensions():
    state = {
        "typed": torch.zeros(6, dtype=torch.int16).storage(),
        "ragged": torch.nested.nested_tensor([torch.zeros(2, 3), torch.zeros(4, 3)]),
    }
    rows = listing(save(state, "a.pt"))
    assert [rows["typed"][name] for name in ("kind", "dtype", "shape", "nbytes")] == [
        "storage",
        "int16",
        [6],
        12,
    ]
    assert (rows["ragged"]["kind"], rows["ragged"]["shape"][:2]) == ("nested", [2, None])
    assert "[2, *, " in ferry("ls", "a.pt").stdout


def test_ties_and_views_are_marked_and_their_storage_counts_once():
    base = torch.zeros(256)
    save({"a": base, "b": base, "c": base[:2], "d": torch.zeros(512)[:4]}, "a.pt")
    *rows, totals = ferry("ls", "a.pt").stdout.splitlines()[1:]
    assert [cells(row)[5:] for row in rows] == [
        [],
        ["tied to a"],
        ["shares storage with a"],
        ["view of 2.0 KiB"],
    ]
    assert totals.startswith("4 tensors, 3.0 KiB")


def test_selectors_narrow_the_list_and_keep_file_order(checkpoint):
    assert paths(checkpoint, "**/mask", "state_dict/encoder") == [
        "state_dict/encoder.0.weight",
        "state_dict/encoder.0.bias",
        "state_dict/mask",
    ]


def test_a_stray_is_judged_against_the_whole_file(checkpoint):
    assert "stray, belongs on cuda:3" in ferry("ls", checkpoint, "state_dict/mask").stdout


def test_a_selector_that_matches_nothing_offers_the_nearest_path(checkpoint):
    done = ferry("ls", checkpoint, "state_dict/maks", status=1)
    assert "state_dict/mask" in done.stderr
    assert done.stdout == ""


@pytest.mark.parametrize(("device", "count"), [("cuda", 3), ("cuda:3", 2), ("CUDA:1", 1), ("cpu", 1)])
def test_the_device_filter(checkpoint, device, count):
    rows = listing(checkpoint, "--device", device).values()
    assert len(rows) == count
    assert all(row["device"].startswith(device.lower()) for row in rows)


def test_an_absent_device_lists_nothing_and_names_those_present(checkpoint):
    done = ferry("ls", checkpoint, "--device", "cuda:0")
    assert done.stdout == "0 tensors\n"
    assert "cpu, cuda:1 and cuda:3" in done.stderr


def test_a_backend_that_only_the_file_knows_can_be_named():
    save({"a": torch.zeros(1), "b": torch.zeros(1)}, "a.pt", place={"b": "acme:2"})
    assert paths("a.pt", "--device", "acme") == ["b"]


def test_wide_and_combining_characters_align():
    save({key: torch.zeros(1) for key in ("plain_name", "層の重み", "e\u0301te\u0301", "🚀")}, "a.pt")

    def width(text):
        return sum(1 + (unicodedata.east_asian_width(c) == "W") for c in text if not unicodedata.combining(c))

    rows = ferry("ls", "a.pt").stdout.splitlines()[1:-1]
    assert [width(row.partition("float32")[0]) for row in rows] == [12] * 4


def test_json_is_valid_for_a_device_tag_that_is_not_utf8():
    save({"w": torch.zeros(1)}, "a.pt", 'x"\\\x1b\udc80:0')
    output = ferry("ls", "a.pt", "--json", text=False).stdout
    assert re.fullmatch('x"\\\\\x1b\ufffd+:0', json.loads(output.decode())["tensors"][0]["device"])


@given(key=awkward_text, device=devices)
def test_text_and_json_print_the_same_path_and_it_selects_its_tensor(key, device):
    save({key: torch.zeros(1), "other": torch.zeros(2)}, "a.pt", device)
    path = paths("a.pt")[0]
    lines = ferry("ls", "a.pt", "--", path).stdout.splitlines()
    assert len(lines) == 3
    assert cells(lines[1].removeprefix(path)) == ["", "float32", "[1]", device, "4 B"]


@pytest.mark.parametrize("command", ["ls", "devices", "verify"])
def test_a_second_save_in_the_file_is_mentioned(command):
    stream = io.BytesIO()
    for name in ("first", "second"):
        save({name: torch.zeros(1)}, stream, legacy=True)
    Path("two.pt").write_bytes(stream.getvalue())
    assert "second save" in ferry(command, "two.pt").stderr
