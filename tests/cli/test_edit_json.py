"""`edit --json` and `convert --json`."""

import json
import os
from pathlib import Path

import pytest
import torch

import tensorferry
from support import ferry, load, save

EDITS = ["--set", "lr=2", "--drop", "x", "--to", "cpu", "--map-strings", "--cast", "f16", "--untie"]


@pytest.fixture(autouse=True)
def _input():
    weight = torch.ones(4)
    state = {
        "a": weight,
        "b": weight,
        "x": torch.ones(1),
        "lr": 1,
        "s": "cuda:3",
        "d": torch.device("cuda:3"),
    }
    save(state, "in.pt", "cuda:3")


def test_a_dry_run_reports_what_the_real_one_does():
    planned = json.loads(ferry("convert", "in.pt", "out.onnx", *EDITS, "--dry-run", "--json").stdout)
    assert os.listdir() == ["in.pt"]
    done = ferry("edit", "in.pt", "-o", "out.onnx", *EDITS, "--json")
    report = json.loads(done.stdout)
    assert planned == report | {"dry_run": True}
    size = Path("out.onnx").stat().st_size
    assert report["output"] == {
        "path": "out.onnx",
        "format": "torch-zip",
        "nbytes": size,
        "shards": 0,
        "reflinked_nbytes": 0,
        "is_archive": False,
    }
    assert report["warnings"][0] in done.stderr
    edits = report["edits"]
    assert edits["values"] == [{"path": "lr", "before": "1", "after": "2"}]
    assert edits["moves"] == [{"from": "cuda:3", "to": "cpu", "tensors": 2, "nbytes": 32}]
    assert edits["device_values"] == [{"path": "d", "from": "cuda:3", "to": "cpu"}]
    assert (edits["removed"], edits["untied_tensors"], edits["casts"]) == (
        ["x"],
        1,
        [{"dtype": "float16", "tensors": 2}],
    )

    ours = tensorferry.open("in.pt").edit(
        set={"lr": 2}, drop="x", map="cpu", map_strings=True, cast="f16", untie=True
    )
    assert json.loads(ours.to_json()) == edits
    assert ferry("edit", "in.pt", *EDITS, "--dry-run").stdout.startswith(f"{ours}\nDry run")


def test_no_output_shards_and_a_pipe():
    assert json.loads(ferry("edit", "in.pt", "--dry-run", "--json").stdout)["output"]["path"] is None
    sharded = ferry("convert", "in.pt", "out", "--keep", "a", "--keep", "x", "--max-shard-size", 16, "--json")
    assert json.loads(sharded.stdout)["output"]["shards"] == 2
    with Path("piped.pt").open("wb") as output:
        done = ferry("edit", "in.pt", "--to", "cpu", "-o", "/dev/stdout", "--json", stdout=output)
    assert "device string" in json.loads(done.stderr)["warnings"][0]
    assert load("piped.pt")["lr"] == 1
