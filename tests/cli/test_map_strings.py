"""--map-strings, and the advice that offers it."""

import argparse
import json
import shlex
from pathlib import PurePosixPath

import pytest
import torch

import tensorferry
from support import advised, edited, ferry, load, refused, save


def mapped(config, *options):
    save({"w": torch.ones(1), "config": config}, "in.pt", "cuda:3")
    done = ferry("edit", "in.pt", *options, "--map-strings", "-o", "out.pt")
    return load("out.pt")["config"], done.stderr


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--to cpu", ["cpu", "cpu", "cpu", "cpu"]),
        ("--to mps:0", ["mps:0", "mps:0", "mps", "mps:0"]),
        ("--map cuda:3=cuda:0", ["cuda:0", "cuda:1", "cuda", "cpu"]),
        ("--map cuda:3=cpu", ["cpu", "cuda:1", "cpu", "cpu"]),
        ("--map cuda:3=cuda:1 --map cuda:1=cuda:3", ["cuda:1", "cuda:3", "cuda", "cpu"]),
        ("--place w=cuda:0", ["cuda:0", "cuda:1", "cuda", "cpu"]),
    ],
)
def test_strings_follow_and_leave_no_warning(options, expected):
    assert mapped(["cuda:3", "cuda:1", "cuda", "cpu"], *options.split()) == (expected, "")


def test_tensor_types_work_on_the_cpu():
    config, said = mapped((torch.cuda.FloatTensor, "torch.cuda.HalfTensor"), "--to", "cpu")
    assert [torch.ones(1).type(kind).dtype for kind in config] == [torch.float32, torch.float16]
    assert said == ""
    config, said = mapped("torch.cuda.HalfTensor", "--to", "mps")
    assert config == "torch.cuda.HalfTensor"
    assert "Check the code" in said


def test_text_that_only_looks_like_a_device_stays():
    name = "cuda"
    kept = {
        name: 1,
        "vocabulary": ["the", name],
        "set": {name},
        "path": PurePosixPath(name),
        "note": "on cuda",
    }
    config, said = mapped(kept | {"device": name}, "--to", "cpu")
    assert config == kept | {"device": "cpu"}
    assert "config/vocabulary/1" in said
    assert "--map-strings" not in said


def test_the_warning_offers_it():
    save({"w": torch.ones(1), "args": argparse.Namespace(device="cuda:3")}, "in.pt", "cuda:3")
    options = advised(ferry("edit", "in.pt", "--to", "cpu", "-o", "out.pt").stderr, "add")
    done = ferry("edit", "in.pt", "--to", "cpu", *options, "-o", "out.pt")
    assert 'args/device from "cuda:3" to "cpu"' in done.stdout
    state = torch.load("out.pt", weights_only=False)
    assert state["w"].to(state["args"].device).is_cpu
    assert "no move to follow" in refused("in.pt", *options, status=2)


@pytest.mark.parametrize("saved_on", ["cuda:3", "cpu"])
def test_the_fixes_of_devices_offer_it(saved_on):
    save({"w": torch.ones(1), "device": "cuda:1"}, "in.pt", saved_on)
    fixes = json.loads(ferry("devices", "in.pt", "--json").stdout)["fixes"]
    for fix, device in zip(fixes, ["cuda:0", "cpu"], strict=True):
        words = shlex.split(fix["command"])
        assert ferry(*words[1:]).stderr == ""
        assert load(words[-1])["device"] == device
    assert "Nothing to fix" in ferry("devices", words[-1]).stdout
    checkpoint = tensorferry.open("in.pt")
    report = checkpoint.edit(**checkpoint.device_report().fixes[-1].edits)
    assert checkpoint["device"].value == "cpu"
    assert [value.path for value in report.device_strings] == ["device"]


def test_a_string_far_within_plain_data():
    save({"data": [[i] for i in range(60_000)] + [{"device": "cuda:3"}]}, "in.pt")
    assert load(edited("in.pt", "--to", "cpu", "--map-strings"))["data"][-1] == {"device": "cpu"}
