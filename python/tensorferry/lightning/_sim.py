"""Sets up a Lightning Trainer to run on a simulated device."""

import importlib
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

import tensorferry.sim
from tensorferry._errors import ArgumentError
from tensorferry.lightning._packages import PACKAGES, common_base

T = TypeVar("T")

_MIXED = {"16": "16-mixed", "16-mixed": "16-mixed", "bf16": "bf16-mixed", "bf16-mixed": "bf16-mixed"}

Accelerator = common_base("accelerators", "Accelerator")


class SimAccelerator(Accelerator):  # type: ignore[misc, valid-type]
    def setup_device(self, device: torch.device) -> None:
        torch.get_device_module("sim").set_device(device)

    def teardown(self) -> None:
        """There is no cache to empty."""

    def get_device_stats(self, device: torch.device) -> dict[str, int]:
        return {"allocated_bytes": tensorferry.sim.memory_allocated(device)}

    @staticmethod
    def parse_devices(devices: Any) -> Any:
        return devices

    @staticmethod
    def get_parallel_devices(devices: Any) -> list[torch.device]:
        return [torch.device("sim", index) for index in range(devices)]

    @staticmethod
    def auto_device_count() -> int:
        return 1

    @staticmethod
    def is_available() -> bool:
        return hasattr(torch, "sim")

    @staticmethod
    def name() -> str:
        return "sim"


def sim_trainer(trainer_class: type[T], device: str | torch.device = "sim:0", **options: Any) -> T:
    """Returns a Trainer that runs on one simulated device. Call `tensorferry.sim.enable` first.

    Args:
        trainer_class: The `Trainer` class of the Lightning package that you use, as in
            `sim_trainer(L.Trainer, "sim:3")`.
        device: The simulated device to train on.
        **options: Further arguments of the Trainer, except `accelerator`, `strategy` and `devices`.
    """
    ancestors = getattr(trainer_class, "__mro__", ())
    package = next((package for package in PACKAGES if package.Trainer in ancestors), None)
    if package is None:
        raise TypeError(f"sim_trainer takes Lightning's Trainer class first, not {trainer_class!r}.")
    # This raises a clear error unless sim is enabled and has that device.
    tensorferry.sim.memory_allocated(device)
    if given := sorted(options.keys() & {"accelerator", "strategy", "devices"}):
        raise ArgumentError(
            f"sim_trainer chooses {' and '.join(given)} itself.",
            remedy="Name the device as its second argument.",
        )
    if (precision := _MIXED.get(str(options.get("precision")))) is not None:
        # Lightning would autocast for CUDA, which silently leaves sim in full precision.
        plugin = importlib.import_module(f"{package.__name__}.plugins").MixedPrecision(precision, "sim")
        others = options.get("plugins") or []
        others = list(others) if isinstance(others, Iterable) else [others]
        options |= {"precision": None, "plugins": [*others, plugin]}
    # Without an explicit strategy, Lightning would silently train on the CPU.
    strategies = importlib.import_module(f"{package.__name__}.strategies")
    strategy = strategies.SingleDeviceStrategy(torch.empty(0, device=device).device)
    make: Callable[..., T] = trainer_class
    return make(accelerator=SimAccelerator(), strategy=strategy, devices=1, **options)
