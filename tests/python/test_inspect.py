"""`inspect` gives the command's rows as Python objects, from metadata alone and without PyTorch."""

import dataclasses
import io
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import support
import tensorferry as ferry
from support import FIXTURES, save
from support.archives import flip_bit


def state():
    base = torch.ones(2, 3)
    ragged = torch.nested.nested_tensor([torch.ones(2), torch.ones(4)])
    return {"model": {"w": base, "row": base[1], "n": torch.tensor(1)}, "ragged": ragged, "f": print}


def test_rows():
    inventory = ferry.inspect(save(state(), "in.pt", place={"model/w": "cuda:3", "ragged": "cuda:3"}))
    assert (inventory.format, len(inventory)) == ("torch-zip", 4)
    assert [(row.path, row.kind, row.dtype, row.shape, row.device) for row in inventory] == [
        ("model/w", "dense", "float32", (2, 3), "cuda:3"),
        ("model/row", "dense", "float32", (3,), "cuda:3"),
        ("model/n", "dense", "int64", (), "cpu"),
        ("ragged", "nested", "float32", (2, None), "cuda:3"),
    ]
    whole, row, other, _ = inventory
    assert (whole.nbytes, row.nbytes) == (24, 12)
    assert whole.storage == row.storage != other.storage
    with pytest.raises(dataclasses.FrozenInstanceError):
        row.device = "cpu"


@pytest.mark.parametrize("file", sorted(FIXTURES.glob("*.pt*")), ids=lambda file: file.name)
def test_agrees_with_the_command(file):
    inventory = ferry.inspect(file)
    printed = json.loads(support.ferry("ls", file, "--json").stdout)
    assert json.loads(inventory.to_json()) == printed
    assert [row.path for row in inventory] == [row["path"] for row in printed["tensors"]]
    assert str(inventory) == support.ferry("ls", file).stdout.rstrip("\n")


def test_strays():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))
    save({"state_dict": model.state_dict()}, "in.pt", "cuda:0", {"state_dict/1.bias": "cpu"})
    strays = ferry.inspect("in.pt").strays
    assert [(row.path, row.device, row.belongs_on) for row in strays] == [
        ("state_dict/1.bias", "cpu", "cuda:0")
    ]


def test_reads_no_data_and_outlives_the_file():
    flip_bit(save({"w": torch.ones(2)}, "in.pt"), "data/0")
    with open("in.pt", "rb") as stream:
        inventories = [ferry.inspect(stream), ferry.inspect(io.BytesIO(Path("in.pt").read_bytes()))]
    Path("in.pt").write_bytes(b"")
    assert [row.path for inventory in inventories for row in inventory] == ["w", "w"]


def test_bad_files():
    with pytest.raises(FileNotFoundError, match=r"absent\.pt"):
        ferry.inspect("absent.pt")
    Path("in.pt").write_text("<!DOCTYPE html><html></html>")
    with pytest.raises(ferry.Error, match=r"in\.pt"):
        ferry.inspect("in.pt")


WITHOUT_TORCH = """
import sys
import tensorferry as ferry
print(len(ferry.inspect("in.pt")), sorted({"torch", "numpy"} & set(sys.modules)))
sys.modules["torch"] = None  # As if it were not installed.
try:
    ferry.load
except ImportError as error:
    print(*error.__notes__)
"""


def test_needs_no_torch():
    save(state(), "in.pt")
    done = subprocess.run([sys.executable, "-c", WITHOUT_TORCH], capture_output=True, text=True, check=True)
    assert done.stdout.splitlines() == [
        "4 []",
        "tensorferry.load needs PyTorch 2.6 or later: pip install torch",
    ]


def test_every_public_name_exists():
    assert sorted(dir(ferry)) == sorted([*ferry.__all__, "open"])
    assert all(hasattr(ferry, name) for name in ferry.__all__)
    assert not hasattr(ferry, "lode")
