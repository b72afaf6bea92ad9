"""`torch.sim`: the module that PyTorch expects of a backend, with the same calls as `torch.cuda`."""

import contextlib
import types
from collections.abc import Iterator
from typing import TypeAlias

import torch

from tensorferry._errors import ArgumentError
from tensorferry.sim._library import library, memory_stats

Device: TypeAlias = torch.device | str | int | None


class Runtime(types.ModuleType):
    Event, Stream = torch.Event, torch.Stream

    def __init__(self, count: int) -> None:
        super().__init__("torch.sim", __doc__)
        self._count = count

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
        return int(library().current_device())

    def set_device(self, device: Device) -> None:
        library().set_device(self._index(device))

    @contextlib.contextmanager
    def device(self, device: Device) -> Iterator[None]:
        previous = self.current_device()
        self.set_device(device)
        try:
            yield
        finally:
            self.set_device(previous)

    # Streams

    def synchronize(self, device: Device = None) -> None:
        torch.accelerator.synchronize(self._index(device))

    def current_stream(self, device: Device = None) -> torch.Stream:
        return torch.accelerator.current_stream(self._index(device))

    @contextlib.contextmanager
    def stream(self, stream: torch.Stream | None) -> Iterator[None]:
        stream = stream or self.current_stream()
        previous = self.current_stream(stream.device)
        with self.device(stream.device):
            torch.accelerator.set_stream(stream)
            try:
                yield
            finally:
                torch.accelerator.set_stream(previous)

    # Memory

    def memory_allocated(self, device: Device = None) -> int:
        return int(memory_stats(self._index(device)).bytes.current)

    def max_memory_allocated(self, device: Device = None) -> int:
        return int(memory_stats(self._index(device)).bytes.peak)

    def reset_peak_memory_stats(self, device: Device = None) -> None:
        library().reset_peak_memory_stats(self._index(device))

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
