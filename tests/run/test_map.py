"""`--map` reaches every way to name a device. With `--gpus`, the GPUs are as strict as real ones."""

import json
import os
from pathlib import Path

import pytest
import safetensors.torch
import torch

from support import save
from support.archives import flip_bit
from support.command import ferry

PROGRAM = Path(__file__).parent / "programs/naming_devices.py"


@pytest.mark.parametrize(
    ("options", "arguments", "expected"),
    [
        (["--gpus", "2", "--map", "cuda:3=cuda:1", "--map", "cuda:0=cuda:1"], [3], "cuda:1"),
        (["--gpus", "1", "--map", "auto"], [3, "5"], "cuda:0"),
        (["--map", "cuda=cpu"], [3], "cpu"),
    ],
    ids=["to another GPU", "auto, with the GPU hidden", "to the CPU"],
)
def test_every_way_to_name_a_device(options, arguments, expected):
    state, saved_on = {"w": torch.ones(2)}, f"cuda:{arguments[0]}"
    save(state, "saved.pt", saved_on)
    save(state, "old.pt", saved_on, legacy=True)
    safetensors.torch.save_file(state, "saved.safetensors")
    # Compiling takes long, so one case does it.
    environment = os.environ | {"NAMING": "--compile" if "auto" in options else ""}
    places = json.loads(ferry("run", *options, PROGRAM, *arguments, env=environment).stdout)
    assert len(places) >= 20
    assert places == dict.fromkeys(places, expected)


def test_with_no_options_other_accelerators_and_compiled_code_follow_too():
    save({"w": torch.ones(2)}, "mac.pt", "mps:0")
    Path("app.py").write_text(
        "import torch\n"
        "print(torch.ops.aten.ones([1], device=torch.device('cuda:3')).device, torch.cuda.device_count())\n"
        "print(torch.load('mac.pt')['w'].device, torch.ones(1).to('mps').device)"
    )
    assert ferry("run", "app.py").stdout == "cuda:0 1\ncuda:0 cuda:0\n"


@pytest.mark.parametrize(
    ("options", "device"), [([], "cuda:0"), (["--gpus", "2", "--map", "cuda:3=cuda:1"], "cuda:1")]
)
def test_patched_loads_verify_and_follow_the_map(options, device):
    save(torch.ones(2), "saved.pt", "cuda:3")
    flip_bit(save(torch.ones(2), "flipped.pt"), "data/0")
    Path("app.py").write_text(
        "from tensorferry import save\n"  # PyTorch is then first imported from within the package.
        "from torch import load\n"
        "print(*(load('saved.pt', where).device for where in (None, 'cuda:3', lambda *_: None, 'cpu')))\n"
        "load('flipped.pt')"
    )
    done = ferry("run", "--patch-io", *options, "app.py", status=1)
    assert done.stdout.split() == [device, device, device, "cpu"]
    assert "flipped.pt is damaged" in done.stderr
