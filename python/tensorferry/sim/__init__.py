"""Simulated accelerators, which catch device bugs on a machine with no GPU.

    import tensorferry.sim
    tensorferry.sim.enable(devices=4)
    model.to("sim:3")

Importing this module changes nothing.
"""

import operator
import threading
from typing import TYPE_CHECKING

from tensorferry._arguments import byte_size as _byte_size
from tensorferry._errors import Error

if TYPE_CHECKING:
    import torch

    from tensorferry.sim._runtime import Runtime

__all__ = ["enable", "memory_allocated"]

_lock = threading.Lock()
_enabled: "Runtime | None" = None


def __dir__() -> list[str]:
    return __all__


def enable(devices: int = 4, memory: int | str | None = None) -> None:
    """Adds the devices `sim:0` to `sim:{devices - 1}`. Call it before the process's first `backward()`.

    The first call on a host compiles the backend for the installed PyTorch, which needs a C++20 compiler.

    Args:
        devices: How many. A later call has to give the same number.
        memory: Each device's limit, in bytes or as "2GiB". Beyond it, `torch.OutOfMemoryError` is raised.
            A later call may change it.
    """
    from tensorferry.sim._runtime import Runtime

    global _enabled
    limit = _byte_size("memory", memory)
    with _lock:
        runtime = _enabled or Runtime()
        runtime._enable(operator.index(devices), limit)
        _enabled = runtime


def memory_allocated(device: "torch.device | str | int | None" = None) -> int:
    """Returns the bytes that tensors now hold on a device, by default the current one."""
    if _enabled is None:
        raise Error("sim is not enabled.", remedy="Call tensorferry.sim.enable() first.")
    return _enabled.memory_allocated(device)
