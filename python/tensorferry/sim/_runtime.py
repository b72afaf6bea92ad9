"""`torch.sim`: the module that PyTorch expects of a backend, with the same calls as `torch.cuda`."""

import contextlib
import ctypes
import types
from collections.abc import Iterator
from typing import TypeAlias

import torch

from tensorferry._errors import ArgumentError, Error
from tensorferry._torch import compat
from tensorferry.sim._build import load_library

Device: TypeAlias = torch.device | str | int | None


class Runtime(types.ModuleType):
    Event, Stream = torch.Event, torch.Stream

    def __init__(self) -> None:
        super().__init__("torch.sim", __doc__)
        self._count = 0
        self._library = load_library()
        self._library.ferry_sim_enable.argtypes = [
            ctypes.c_int,
            ctypes.c_int64,
            ctypes.POINTER(ctypes.c_bool),
            ctypes.POINTER(ctypes.c_char_p),
        ]
        self._library.ferry_sim_enable.restype = ctypes.c_char_p
        self._library.ferry_sim_memory_allocated.restype = ctypes.c_uint64
        self._library.ferry_sim_max_memory_allocated.restype = ctypes.c_uint64

    def _enable(self, devices: int, memory: int | None) -> None:
        as_c_int = max(-(2**31), min(devices, 2**31 - 1))
        bad_argument, remedy = ctypes.c_bool(), ctypes.c_char_p()
        limit = -1 if memory is None else memory
        if cause := self._library.ferry_sim_enable(as_c_int, limit, bad_argument, remedy):
            kind = ArgumentError if bad_argument else Error
            raise kind(cause.decode(), remedy=(remedy.value or b"").decode())
        if self._count == 0:
            self._count = devices
            compat.register_backend("sim", self)

    def _index(self, device: Device) -> int:
        if isinstance(device, str | torch.device):
            if torch.device(device).type != "sim":
                raise ArgumentError(
                    f"{device} is not a sim device.", remedy=f"Name one of sim:0 to sim:{self._count - 1}."
                )
            device = torch.device(device).index
        if device is None or device < 0:
            return self.current_device()
        if device >= self._count:
            raise ArgumentError(
                f"There is no sim:{device}.", remedy=f"This process enabled devices={self._count}."
            )
        return device

    # Devices

    def is_available(self) -> bool:
        return True

    is_initialized = is_available

    def _is_in_bad_fork(self) -> bool:
        return False

    def device_count(self) -> int:
        return self._count

    def get_device_name(self, device: Device = None) -> str:
        return f"simulated device {self._index(device)}"

    def current_device(self) -> int:
        return int(self._library.ferry_sim_current_device())

    def set_device(self, device: Device) -> None:
        self._library.ferry_sim_set_device(self._index(device))

    @contextlib.contextmanager
    def device(self, device: Device) -> Iterator[None]:
        previous = self.current_device()
        self.set_device(device)
        try:
            yield
        finally:
            self.set_device(previous)

    # Every operation is synchronous, so there is nothing to wait for and only one stream.

    def synchronize(self, device: Device = None) -> None:
        self._index(device)

    def current_stream(self, device: Device = None) -> torch.Stream:
        return torch.Stream(device=torch.device("sim", self._index(device)))

    def stream(self, stream: torch.Stream | None) -> contextlib.AbstractContextManager[None]:
        return self.device(None if stream is None else stream.device)

    # Memory

    def memory_allocated(self, device: Device = None) -> int:
        return int(self._library.ferry_sim_memory_allocated(self._index(device)))

    def max_memory_allocated(self, device: Device = None) -> int:
        return int(self._library.ferry_sim_max_memory_allocated(self._index(device)))

    def reset_peak_memory_stats(self, device: Device = None) -> None:
        self._library.ferry_sim_reset_peak_memory_stats(self._index(device))

    def empty_cache(self) -> None:
        """There is no cache: memory is released as soon as its tensor is freed."""

    # Random numbers come from the CPU's generator.

    def manual_seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)

    manual_seed_all = manual_seed

    def get_rng_state(self, device: Device = None) -> torch.Tensor:
        return torch.get_rng_state()

    def set_rng_state(self, state: torch.Tensor, device: Device = None) -> None:
        torch.set_rng_state(state)

    # Autocast

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16]
