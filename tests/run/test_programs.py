"""Unchanged CUDA programs run under `ferry run`, and have the losses that they have on the CPU."""

import json
import os
import runpy
import sys
from pathlib import Path

import pytest
import torch

from support.command import ferry

PROGRAMS = Path(__file__).parent / "programs"

pytestmark = pytest.mark.filterwarnings("ignore")


def simulated(*words):
    """Returns what the program printed last, and the report."""
    words = [PROGRAMS / word if word.endswith(".py") else word for word in words]
    done = ferry("run", *words, timeout=600)
    return json.loads(done.stdout.splitlines()[-1]), done.stderr


@pytest.fixture
def on_cpu(capsys, monkeypatch):
    """Runs a program in this process, which has no simulation."""

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        monkeypatch.setattr(os, "environ", os.environ.copy())  # Libraries leave their seeds and ranks there.
        with torch.random.fork_rng([]):
            runpy.run_path(str(PROGRAMS / name), run_name="__main__")
        return json.loads(capsys.readouterr().out.splitlines()[-1])

    return run


def close_to(expected):
    return pytest.approx(expected, abs=1e-5, rel=0)


def test_the_style_of_2018(on_cpu):
    expected = on_cpu("style_of_2018.py", "--no-cuda")["losses"]
    result, report = simulated("--gpus", "4", "style_of_2018.py")
    assert result == {"losses": close_to(expected), "device": "cuda"}
    assert "cuda:2  not used\n  cuda:3  peak memory" in report


def test_the_style_of_today(on_cpu):
    expected = on_cpu("style_of_today.py", "cpu")["losses"]
    assert simulated("style_of_today.py")[0] == {"losses": close_to(expected), "device": "cuda:0"}


def test_hugging_face(on_cpu):
    expected = on_cpu("hugging_face.py")
    result, _ = simulated("--gpus", "1", "hugging_face.py")
    assert (result["device"], result["losses"]) == ("cuda:0", close_to(expected["losses"]))
    assert close_to(result["losses"]) != result["bf16"] == pytest.approx(result["losses"], abs=0.05)
    assert result["resumed"] == result["bf16"][2:]
    spread, _ = simulated("--gpus", "2", "hugging_face.py")
    assert spread["spread"] == ["cuda:0", "cuda:1"]
    assert (spread["loss"], spread["generated"]) == (close_to(expected["loss"]), expected["generated"])


def test_lightning_and_fabric(on_cpu):
    expected = on_cpu("with_lightning.py", "cpu", "1")["losses"]
    for count in (1, 2):
        result, _ = simulated("--gpus", "2", "with_lightning.py", "gpu", str(count))
        assert result == {"losses": close_to(expected), "device": "cuda:0", "indices": list(range(count))}


def test_ddp_and_fsdp2_under_torchrun(on_cpu):
    launcher = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=gpu",
    ]
    result, report = simulated("--gpus", "2", *launcher, "sharded.py")
    assert result == {
        "losses": close_to(on_cpu("sharded.py")["losses"]),
        "distinct rows": 4,
        "devices": ["cuda:0", "cuda:1"],
        "backend": "nccl",
        "future": [True, True, [2, 2]],
        "errors": [
            "No backend type associated with device type cpu",
            "Tensors must be contiguous",
            "Duplicate GPU detected: rank 1 and rank 0 both on CUDA device cuda:1",
        ],
    }
    assert (report.count("were simulated"), report.count("peak memory")) == (1, 2)
