"""Enabling sim, which each process can do once, so most of these start their own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tensorferry
import tensorferry.sim
from support.processes import run_python

REFUSED = """
try:
    tensorferry.sim.enable()
except tensorferry.Error as error:
    print(error)
assert not hasattr(torch, "sim")
torch.ones(1, requires_grad=True).sum().backward()
"""

pytestmark = pytest.mark.usefixtures("sim")  # So that the build is in the cache.


def refusal(before="", **environment):
    """What enable() says in a process that then carries on."""
    return run_python(f"import torch, tensorferry.sim\n{before}\n{REFUSED}", **environment)


def test_importing_has_no_effect(tmp_path):
    code = """
        import sys, tensorferry.sim
        assert "torch" not in sys.modules
        import torch
        print(hasattr(torch, "sim"), torch._C._get_privateuse1_backend_name())
        try:
            tensorferry.sim.memory_allocated()
        except tensorferry.Error as error:
            print(error)
    """
    assert run_python(code, XDG_CACHE_HOME=tmp_path).startswith("False privateuseone\nsim is not enabled")
    assert not (tmp_path / "tensorferry").exists()


def test_too_late():
    assert "after the first backward pass" in refusal("torch.ones(1, requires_grad=True).sum().backward()")


def test_beside_a_named_backend():
    assert "'npu' is registered already" in refusal("torch.utils.rename_privateuse1_backend('npu')")


def test_beside_a_backend_that_has_only_kernels():
    kernel = "library = torch.library.Library('_', 'IMPL'); library.fallback(print, 'PrivateUse1')"
    assert "one PrivateUse1 backend" in refusal(kernel)


def test_with_no_compiler(tmp_path):
    message = refusal(XDG_CACHE_HOME=tmp_path, PATH=tmp_path, CXX="")
    assert "needs a C++20 compiler" in message
    assert "Install g++" in message


def test_with_a_compiler_that_fails(tmp_path):
    message = refusal(XDG_CACHE_HOME=tmp_path, CXX="c++ -fno-such-option")
    assert "could not compile" in message
    assert "no-such-option" in message
    assert [path.suffix for path in (tmp_path / "tensorferry").iterdir()] == [".lock"]


def test_with_a_cache_that_cannot_be_written(tmp_path):
    Path("file").touch()
    assert "Set XDG_CACHE_HOME" in refusal(XDG_CACHE_HOME=tmp_path / "file")


def test_with_a_damaged_build(tmp_path):
    from tensorferry.sim._build import built_library

    damaged = tmp_path / "tensorferry" / built_library().name
    damaged.parent.mkdir()
    damaged.touch()
    assert f"Delete {damaged}" in refusal(XDG_CACHE_HOME=tmp_path)


def test_two_processes_compile_once_and_a_third_needs_no_compiler(tmp_path):
    from tensorferry.sim._build import built_library

    # Compiling again would take a minute, so this compiler slowly hands over the build that the tests use.
    Path("compiler").write_text(
        f'#!/bin/sh\nsleep 1\nfor output; do :; done\ncp "{built_library()}" "$output"'
    )
    Path("compiler").chmod(0o755)
    code = "import torch, tensorferry.sim as s; s.enable(); print(torch.ones(2, device='sim:3').sum().item())"
    environment = {**os.environ, "XDG_CACHE_HOME": str(tmp_path), "CXX": "./compiler"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([sys.executable, "-c", code], env=environment, **pipes) for _ in range(2)]
    outputs, errors = zip(*(process.communicate() for process in processes), strict=True)
    assert outputs == ("2.0\n", "2.0\n"), errors
    (notice,) = "".join(errors).splitlines()
    assert f"compiling the sim backend for PyTorch {torch.__version__}" in notice
    assert run_python(code, XDG_CACHE_HOME=tmp_path, CXX="no-such-compiler") == "2.0\n"
    shutil.rmtree(tmp_path / "tensorferry")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"devices": 0}, tensorferry.ArgumentError, "1 to 64"),
        ({"devices": 2**32 + 4}, tensorferry.ArgumentError, "1 to 64"),
        ({"devices": "4"}, TypeError, "integer"),
        ({"devices": 2}, tensorferry.Error, "enabled already with devices=4"),
        ({"device_type": "mps"}, tensorferry.ArgumentError, '"sim" or "cuda"'),
        ({"device_type": "cuda"}, tensorferry.Error, "enabled already with device_type='sim'"),
        ({"memory": -1}, tensorferry.ArgumentError, "not a size"),
        ({"memory": 2e9}, tensorferry.ArgumentError, "not a size"),
        ({"memory": "plenty"}, tensorferry.ArgumentError, "plenty"),
    ],
)
def test_bad_arguments_change_nothing(arguments, error, message):
    with pytest.raises(error, match=message):
        tensorferry.sim.enable(**{"memory": 1, **arguments})
    assert torch.ones(100, device="sim:3").sum() == 100
