"""Tests with values on devices, each written once for sim and for real CUDA.

Enabling sim cannot be undone, has to precede the first backward pass, and makes sim the accelerator that
"auto" and a bare index stand for. So this folder has a process to itself, and so has each backend:

    pytest tests/devices                          sim
    pytest tests/devices -m gpu                   real CUDA
    pytest tests/devices -m gpu --ferry-gpus 4    simulated CUDA
"""

import os
from pathlib import Path

import pytest
import torch

import tensorferry.sim


def _needs_sim(item):
    return bool({"sim", "device"} & set(item.fixturenames)) and not item.get_closest_marker("gpu")


def pytest_collection_finish(session):
    ours = {item.path.is_relative_to(Path(__file__).parent) for item in session.items}
    if len(ours) == 2:
        raise pytest.UsageError("tests/devices needs a pytest process of its own. Run the others separately.")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """The wheels of `make test-gpu` have no room for large libraries. A test that lacks one says so."""
    report = yield
    if os.environ.get("FERRY_OFFLINE") and call.excinfo and call.excinfo.errisinstance(ModuleNotFoundError):
        report.outcome, report.longrepr = "skipped", (str(item.path), 0, str(call.excinfo.value))
    return report


@pytest.fixture(scope="session", autouse=True)
def _sim_is_enabled(request):
    if wanted := any(map(_needs_sim, request.session.items)):
        tensorferry.sim.enable(devices=4)
    return wanted


@pytest.fixture(autouse=True)
def _skip_without_a_gpu(request, _sim_is_enabled):
    if request.node.get_closest_marker("gpu"):
        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
        if _sim_is_enabled:
            pytest.skip("sim is this process's accelerator: run with -m gpu")


@pytest.fixture
def sim():
    """`torch.sim`, with four devices. A memory limit or a current device that the test sets ends with it."""
    with torch.sim.device(0):
        yield torch.sim
    tensorferry.sim.enable(devices=4)


@pytest.fixture
def is_simulated(request):
    return not request.node.get_closest_marker("gpu") or request.config.getoption("ferry_gpus") is not None


@pytest.fixture
def simulation(is_simulated):
    """Skips a test of what only a simulated device does, if the GPU is real."""
    if not is_simulated:
        pytest.skip("is about the simulation")


@pytest.fixture(
    params=[pytest.param("sim", marks=pytest.mark.also_on_cuda), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def device(request):
    """The host's last accelerator: sim:3. The first is current, whichever an earlier Trainer has chosen."""
    backend = getattr(torch, request.param)
    with backend.device(0):
        yield torch.device(request.param, backend.device_count() - 1)


@pytest.fixture
def other_device(device):
    """A second one of the same type: sim:1."""
    if device.index == 0:
        pytest.skip("needs two CUDA devices")
    return torch.device(device.type, device.index // 2)


@pytest.fixture
def any_device(device):
    """A second one if the host has several, and otherwise the same."""
    return torch.device(device.type, device.index // 2)
