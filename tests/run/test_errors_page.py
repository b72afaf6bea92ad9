"""Provokes each error of docs/errors.md with real PyTorch, and follows the page's advice.

The fixes are read from the page, so the page cannot drift from what is tested.
"""

import argparse
import fractions
import pickle
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import tensorferry
from support.command import ferry
from support.manual import PAGES, ROOT

MISMATCH = "Expected all tensors to be on the same device"
TOO_FEW_GPUS = "Attempting to deserialize object on CUDA device"
NO_GPU = "Attempting to deserialize object on a CUDA device"
NO_CUDA = "Torch not compiled with CUDA enabled"
WEIGHTS_ONLY = "Weights only load failed"

_, *_parts = re.split(r"(?m)^## (.*)\n", PAGES["errors.md"].read_text(encoding="utf-8"))
SECTIONS = dict(zip(_parts[::2], _parts[1::2], strict=True))

# Module.to leaves `offsets` on the CPU, so calling this model on a GPU raises the mismatch error.
BUGGY_MODEL = """
import torch

class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.offsets = [torch.ones(2)]

    def forward(self, x):
        return super().forward(x) + self.offsets[0]

model, batch = Net().cuda(), torch.ones(2).cuda()
"""

without_a_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="the error needs a host with no GPU")


@pytest.fixture(autouse=True)
def _a_checkpoint_from_cuda_3(_work_in_a_fresh_folder):
    shutil.copyfile(ROOT / "examples/model.ckpt", "model.ckpt")


def blocks(error, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```$", SECTIONS[error])


def commands(error, language):
    """Returns the arguments of each `ferry` command in the section's blocks of that language."""
    return [shlex.split(line, comments=True)[1:] for line in "".join(blocks(error, language)).splitlines()]


def run_python(error, **names):
    """Runs the section's only Python block, and returns its variables."""
    [code] = blocks(error, "python")
    names |= {"ferry": tensorferry, "torch": torch}
    exec(code, names)
    return names


def write_copy(error):
    """Runs the section's `ferry edit`, and returns the name of its output."""
    [command] = [command for command in commands(error, "sh") if command[0] == "edit"]
    ferry(*command)
    return command[command.index("-o") + 1]


def test_every_section_is_tested_here():
    assert list(SECTIONS) == [MISMATCH, TOO_FEW_GPUS, NO_GPU, NO_CUDA, WEIGHTS_ONLY]


def test_the_errors_of_a_host_with_one_gpu_and_the_edits_that_fix_them():
    move, explain = blocks(MISMATCH, "python")
    [load] = blocks(TOO_FEW_GPUS, "python")
    Path("app.py").write_text(f"""{BUGGY_MODEL}
import tensorferry as ferry

optimizer = torch.optim.SGD(model.parameters())
for code in ["model(batch)", {explain!r}, "torch.load('model.ckpt')"]:
    try:
        exec(code)
    except RuntimeError as error:
        print(repr([str(error), *getattr(error, "__notes__", [])]))
{move}
{load}
copy = torch.load({write_copy(TOO_FEW_GPUS)!r})
print(model(batch).device, *(file["state_dict"]["best_image"].device for file in (checkpoint, copy)))
""")
    mismatch, explained, too_few, fixed = ferry("run", "--gpus", "1", "app.py").stdout.splitlines()
    assert MISMATCH in mismatch
    assert "offsets/0 (float32 [2]) is on cpu" in explained
    rest = "3 but torch.cuda.device_count() is 1"
    assert f"{TOO_FEW_GPUS} {rest}" in too_few
    assert rest in SECTIONS[TOO_FEW_GPUS]
    assert fixed == "cuda:0 cuda:0 cuda:0"


def test_ferry_run_supplies_the_gpu_and_names_the_tensor_of_a_mismatch():
    """Four sections advise the same command, so one program meets all their cases."""
    [command] = {tuple(commands(error, "text")[0]) for error in (MISMATCH, TOO_FEW_GPUS, NO_GPU, NO_CUDA)}
    Path("app.py").write_text(
        f"{BUGGY_MODEL}\nprint(torch.load('model.ckpt')['state_dict']['best_image'].is_cuda)\nmodel(batch)"
    )
    done = ferry(*command, status=1)
    assert done.stdout == "True\n"
    assert MISMATCH in done.stderr
    assert "offsets/0 (float32 [2]) is on cpu" in done.stderr


def test_a_map_to_the_cpu_avoids_a_mismatch():
    Path("app.py").write_text(f"{BUGGY_MODEL}\nprint(model(batch).device)")
    assert ferry(*commands(MISMATCH, "text")[1]).stdout == "cpu\n"


@without_a_gpu
def test_a_checkpoint_from_a_gpu_on_a_host_with_none():
    rest = "but torch.cuda.is_available() is False"
    with pytest.raises(RuntimeError, match=re.escape(f"{NO_GPU} {rest}")):
        torch.load("model.ckpt")
    assert rest in SECTIONS[NO_GPU]
    for checkpoint in (run_python(NO_GPU)["checkpoint"], torch.load(write_copy(NO_GPU))):
        assert checkpoint["state_dict"]["best_image"].is_cpu


@without_a_gpu
def test_a_build_without_cuda(monkeypatch):
    """A CUDA build only imitates one here: it loses the function by which PyTorch tells the two apart.

    PyTorch's own code then raises the error. `make test-conda` tries `ferry run` on a true CPU-only build.
    """
    monkeypatch.delattr(torch._C, "_cuda_getDeviceCount", raising=False)
    model, batch = torch.nn.Linear(2, 2), torch.ones(2)
    with pytest.raises(AssertionError, match=NO_CUDA):
        model.cuda()
    names = run_python(NO_CUDA, model=model, batch=batch)
    assert names["model"](names["batch"]).is_cpu


def save_refused_checkpoint(**objects):
    torch.save({"state_dict": {"w": torch.ones(2)}, **objects}, "model.ckpt")
    with pytest.raises(pickle.UnpicklingError, match=WEIGHTS_ONLY):
        torch.load("model.ckpt")


def test_a_checkpoint_with_an_unknown_class():
    save_refused_checkpoint(args=argparse.Namespace(lr=0.5), ratio=fractions.Fraction(1, 2))
    report = ferry(*commands(WEIGHTS_ONLY, "sh")[0], status=1).stdout
    assert re.search(r"ratio +needs fractions\.Fraction", report)
    checkpoint = run_python(WEIGHTS_ONLY)["checkpoint"]
    assert checkpoint["args"] == argparse.Namespace(lr=0.5)
    assert isinstance(checkpoint["ratio"], tensorferry.Placeholder)
    assert torch.load(write_copy(WEIGHTS_ONLY))["state_dict"]["w"].tolist() == [1, 1]


def test_a_patched_program_loads_harmless_types():
    save_refused_checkpoint(args=argparse.Namespace(lr=0.5), mean=np.ones(2))
    Path("app.py").write_text(
        "import torch\nfile = torch.load('model.ckpt')\nprint(file['args'].lr, file['mean'])"
    )
    [command] = commands(WEIGHTS_ONLY, "text")
    assert ferry(*command).stdout == "0.5 [1. 1.]\n"
