"""Finds the devices that this process has, by asking each backend that PyTorch knows."""

import contextlib
from collections.abc import Iterable
from types import ModuleType

import torch

from tensorferry import _core
from tensorferry._torch import compat

_BUILT_IN = ("cuda", "xpu", "mps", "hpu", "mtia")


def device_type(tag: str) -> str:
    return tag.partition(":")[0]


def is_accelerator(tag: str) -> bool:
    return device_type(tag) not in ("cpu", "meta")


def _backends() -> dict[str, ModuleType]:
    """Returns the available backends, with the preferred one first."""
    modules = {name: getattr(torch, name, None) for name in (compat.custom_backend(), *_BUILT_IN, "xla")}
    return {name: module for name, module in modules.items() if module is not None and module.is_available()}


def accelerator_type() -> str:
    """Returns the device type that a bare index stands for."""
    return next(iter(_backends()), "cuda")


def all_accelerators() -> list[str]:
    return [f"{name}:{i}" for name, module in _backends().items() for i in range(module.device_count())]


def describe() -> _core.Host:
    backends, accelerators = _backends(), all_accelerators()
    rank_device = None
    if accelerators and torch.distributed.is_available() and torch.distributed.is_initialized():
        name = device_type(accelerators[0])
        rank_device = f"{name}:{getattr(backends[name], 'current_device', lambda: 0)()}"
    return _core.Host(accelerators, rank_device)


def require(wanted: Iterable[str], saved: list[str], file: str) -> None:
    """Raises DeviceError unless this host has every wanted device. The CPU alone touches no backend."""
    if accelerators := [tag for tag in wanted if is_accelerator(tag)]:
        describe().require(accelerators, saved, file)


def as_current(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Makes `device` the thread's current one. A backend with no `device` is taken to have only one."""
    select = getattr(getattr(torch, device.type, None), "device", None)
    return contextlib.nullcontext() if select is None else select(device)


def synchronize(device: torch.device) -> None:
    """Waits for all the device's streams. A backend with no `synchronize` is taken to have none."""
    wait = getattr(getattr(torch, device.type, None), "synchronize", None)
    if wait is not None and is_accelerator(device.type):
        wait() if device.type == "mps" else wait(device)
