import argparse
import collections
import io
import json
import pathlib
import re
import shlex
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from torch import nn

import tensorferry
from support import FIXTURES, ferry, listing, save
from support.strategies import awkward_text, states


def shown(file, *args):
    """The text of `ferry show`, as the rest of each line by the key that starts it."""
    lines = ferry("show", file, *args).stdout.split("\n\n")[1].splitlines()
    return {cells[0]: " | ".join(cells[1:]) for cells in (re.split(" {2,}", x.lstrip("│├└ ")) for x in lines)}


def values(file, *args):
    return {row["path"]: row for row in json.loads(ferry("show", file, *args, "--json").stdout)["values"]}


def test_values_read_as_python_spells_them():
    config = argparse.Namespace(
        lr=1e-3, whole=2.0, betas=(0.9, 0.99), one=(1,), name="a\nb", off=None, on=True
    )
    state = {
        "config": config,
        "device": torch.device("cuda:3"),
        "dtype": torch.float16,
        "activation": nn.ReLU,
        "folder": pathlib.PurePosixPath("runs"),
        "score": np.float32(0.1),
        "classes": np.arange(3),
        "images": np.zeros((100, 30), "u1"),
        "huge": 2**70,
        "ids": list(range(1000)),
        "weight": nn.Parameter(torch.zeros(2, 3)),
    }
    assert shown(save(state, "a.pt", "cuda:1")) | {"<root>": ""} == {
        "<root>": "",
        "config": "argparse.Namespace",
        "lr": "0.001",
        "whole": "2.0",
        "betas": "(0.9, 0.99)",
        "one": "(1,)",
        "name": r'"a\nb"',
        "off": "None",
        "on": "True",
        "device": 'torch.device("cuda:3")',
        "dtype": "torch.float16",
        "activation": "torch.nn.modules.activation.ReLU",
        "folder": 'pathlib.PurePosixPath("runs")',
        "score": "0.1 (numpy float32)",
        "classes": "numpy int64 [3]: 0, 1, 2",
        "images": "2.9 KiB | numpy uint8 [100, 30]",
        "huge": str(2**70),
        "ids": "1.7 KiB | list of 1,000: 0, 1, 2, 3, 4, ...",
        "weight": "24 B | float32 [2, 3] on cuda:1, Parameter",
    }
    rows = values("a.pt")
    assert {key: rows[f"config/{key}"]["value"] for key in ("lr", "name", "off", "on")} == {
        key: getattr(config, key) for key in ("lr", "name", "off", "on")
    }
    assert rows["ids/999"]["value"] == 999
    assert rows["score"]["value"] == float(state["score"])


@pytest.mark.parametrize("dtype", ["?", "i1", ">i2", "u4", "i8", "u8", "f2", ">f4", "f8"])
def test_numpy_scalars_and_short_arrays_have_their_values(dtype):
    limits = (
        [True]
        if dtype == "?"
        else [-np.inf, 1.5]
        if "f" in dtype
        else [np.iinfo(dtype).min, np.iinfo(dtype).max]
    )
    torch.save([np.array(value, dtype) for value in limits], "a.pt")
    found = [row.value for row in tensorferry.open("a.pt").tree(all=True) if row.level == 1]
    assert [int(value) if isinstance(value, str) else value for value in found] == limits


@given(states())
def test_each_subtree_counts_its_storages_once(state):
    torch.save(state, "a.pt")
    checkpoint = tensorferry.open("a.pt")
    tensors = [(row.path, checkpoint[row.path].tensor) for row in checkpoint.inventory()]
    for row in checkpoint.tree(all=True):
        below = [t for path, t in tensors if row.path == "<root>" or f"{path}/".startswith(f"{row.path}/")]
        assert row.tensors == len(below)
        assert row.nbytes == sum({t.storage: t.storage_nbytes for t in below}.values())
        assert checkpoint[row.path].kind == row.kind


def test_a_long_container_is_cut_but_keeps_what_is_large():
    state = {f"layers.{i}.weight": torch.zeros(256) for i in range(300)}
    state["layers.200.weight"] = torch.zeros(2**18)
    torch.save({"model": state, "log": "x" * 5000}, "a.pt")
    lines = shown("a.pt")
    assert lines["layers.200.weight"].startswith("1.0 MiB")
    assert lines["... 287 more"] == "287.0 KiB"
    assert lines["log"] == f'4.9 KiB | "{"x" * 60}"...'
    assert "name their path or pass --all" in ferry("show", "a.pt").stdout
    assert len(shown("a.pt", "model")) == 301
    assert len(shown("a.pt", "--all")) == 303
    assert list(shown("a.pt", "--depth", 1)) == ["<root>", "model", "log"]
    assert values("a.pt", "--depth", 1)["model"]["omitted"] == 300


def test_a_whole_model_fits_a_screen_or_two_and_leads_to_its_data():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(2, 2), nn.ReLU()) for _ in range(50)))
    model[45][0].cache = np.zeros(100_000)
    torch.save(model, "a.pt")
    text = ferry("show", "a.pt").stdout
    assert len(text.splitlines()) < 150
    assert "numpy float64 [100000]" in text
    assert "_forward_hooks" not in text
    assert "_forward_hooks" in values("a.pt")


def test_a_second_path_to_a_container_names_the_first():
    weights, loop = {"w": torch.zeros(9)}, []
    loop.append(loop)
    torch.save({"padding": [*[[None] * 30] * 9, weights], "ema": weights, "loop": loop}, "a.pt")
    assert shown("a.pt")["ema"] == "dict of 1, the same as padding/9"
    assert values("a.pt")["loop/0"]["same_as"] == "loop"


def test_metadata_records_and_files_within():
    many = {f"w{i}": torch.zeros(1) for i in range(99)}
    safetensors.torch.save_file(many, "a.safetensors", {"license": "mit"})
    assert shown("a.safetensors")["license"] == '"mit"'
    assert values("a.safetensors", "<metadata>")["<metadata>/license"]["value"] == "mit"
    torch.save({"w": torch.zeros(2)}, inner := io.BytesIO())
    torch.save({"module": inner.getvalue()}, "b.pt")
    with zipfile.ZipFile("b.pt", "a") as archive:
        archive.writestr("b/notes.txt", "x" * 50_000)
    assert shown("b.pt")["module"] == "8 B | dict of 1, as the bytes of a torch-zip file, 1 tensor"
    assert shown("b.pt")["notes.txt"] == "48.8 KiB | bytes"
    assert "<records>/notes.txt" in ferry("devices", "b.pt").stdout
    assert any(
        row.get("value") == "cuda:3" for row in values(FIXTURES / "traced_cuda3.pt", "<code>").values()
    )


@given(awkward_text)
def test_text_cannot_control_the_terminal(text):
    torch.save({text: text, "list": [text] * 20}, "a.pt")
    printed = repr(tensorferry.open("a.pt").tree())
    assert not re.search(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]", printed)
    assert printed.count("\n") == 6 or text == "list"


def test_a_selector_that_matches_nothing_offers_the_paths_that_contain_it():
    names = [
        "proj",
        "qproj",
        "model.layers.0.self_attn.q_proj.weight",
        "model.layers.1.self_attn.q_proj.weight",
    ]
    torch.save({"state": dict.fromkeys(names, torch.zeros(1))}, "a.pt")
    for command in ("show", "ls"):
        offers = ferry(command, "a.pt", "Q_proj", status=1).stderr.split()[-3:]
        assert offers[:2] == [f"state/{name}" for name in names[2:]]


@pytest.mark.parametrize(
    "data",
    [np.ones(100_000), [0.5 * i for i in range(100_000)], "x" * 800_000, [np.ones(1000) for _ in range(100)]],
    ids=["array", "floats", "text", "arrays"],
)
def test_large_data_outside_tensors_is_accounted_for(data):
    torch.save(
        {"state_dict": nn.Linear(2, 2).state_dict(), "hyper_parameters": {"lr": 1, "set": data}}, "a.pt"
    )
    report = json.loads(ferry("devices", "a.pt", "--json").stdout)
    assert report["other_data"] == [{"path": "hyper_parameters/set", "nbytes": 800_000}]
    assert re.search(r"hyper_parameters/set +781.2 KiB", text := ferry("devices", "a.pt").stdout)
    assert "Nothing to fix" not in text
    assert re.search(r"hyper_parameters/set +0 +781.2 KiB +100%", ferry("ls", "a.pt", "--depth", 2).stdout)
    assert "hyper_parameters" not in ferry("ls", "a.pt", "state_dict").stdout
    advice = ferry("ls", "a.pt", "hyper_parameters").stdout.splitlines()[-1]
    assert "781.2 KiB" in ferry(*shlex.split(advice)[1:]).stdout
    ferry("edit", "a.pt", "--drop", "hyper_parameters/set", "-o", "b.pt")
    assert "Nothing to fix" in ferry("devices", "b.pt").stdout
    assert listing("b.pt").keys() == listing("a.pt").keys()


def test_the_keys_of_a_vocabulary_count_but_not_those_of_tensors():
    words = collections.Counter(f"{i:050}" for i in range(1000))
    torch.save({"words": words, "state": {word[::-1]: torch.zeros(1) for word in words}}, "a.pt")
    assert [(data.path, data.nbytes) for data in tensorferry.inspect("a.pt").other_data] == [
        ("words/<args>/0", 51_000)
    ]
