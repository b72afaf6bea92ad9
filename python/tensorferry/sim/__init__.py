"""Simulated accelerators, which catch device bugs on a machine with no GPU.

    import tensorferry.sim
    tensorferry.sim.enable(devices=4, device_type="cuda")
    model.to("cuda:3")

Importing this module changes nothing.
"""

import operator
import threading
from typing import TYPE_CHECKING, Any

from tensorferry._arguments import byte_size as _byte_size
from tensorferry._errors import Error

if TYPE_CHECKING:
    import torch

__all__ = ["enable", "memory_allocated"]

_lock = threading.Lock()
_is_wanted = False
_module: Any = None  # This is torch.sim or torch.cuda, once enabled.


def __dir__() -> list[str]:
    return __all__


def enable(devices: int = 4, memory: int | str | None = None, device_type: str = "sim") -> None:
    """Adds simulated devices, such as `sim:0` to `sim:3`. Call it before the process's first `backward()`.

    The first call on a host compiles the backend for the installed PyTorch, which needs a C++20 compiler.

    Args:
        devices: The number of devices. A later call has to give the same number.
        memory: Each device's limit, in bytes or as "2GiB". Beyond it, `torch.OutOfMemoryError` is raised.
            A later call may change it.
        device_type: "sim" for devices of their own type. With "cuda" they take the place of any real GPUs,
            in this process and in the Python processes that it starts.
    """
    global _is_wanted, _module
    limit = _byte_size("memory", memory)
    count = max(-(2**31), min(operator.index(devices), 2**31 - 1))
    # Under `ferry run`, importing torch would otherwise enable the run's own devices first.
    _is_wanted = True
    import torch

    from tensorferry._run import report, settings
    from tensorferry.sim._library import library

    if device_type == "cuda" and torch.__version__ < "2.7":
        raise Error(
            f"CUDA cannot be simulated on PyTorch {torch.__version__}.", remedy="Install 2.7 or later."
        )
    with _lock:
        library().enable(count, -1 if limit is None else limit, str(device_type).encode())
        if device_type == "cuda":
            settings.update(gpus=count, memory=limit)
            report.record_simulation(count)
        _module = _module or _install(device_type, count)


def _install(device_type: str, count: int) -> Any:
    import torch

    if device_type == "cuda":
        from tensorferry.sim import _cuda

        _cuda.install(count)
    else:
        from tensorferry._torch import compat
        from tensorferry.sim._runtime import Runtime

        compat.register_backend("sim", Runtime(count))
    return getattr(torch, device_type)


def memory_allocated(device: "torch.device | str | int | None" = None) -> int:
    """Returns the bytes that tensors now hold on a device, by default the current one."""
    if _module is None:
        raise Error("sim is not enabled.", remedy="Call tensorferry.sim.enable() first.")
    return int(_module.memory_allocated(device))
