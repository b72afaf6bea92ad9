"""Provides `torch.cuda.Stream` and `torch.cuda.Event`, on PyTorch's generic classes for any accelerator."""

import time
from typing import Any, Self

import torch

from tensorferry.sim._cuda.devices import existing
from tensorferry.sim._cuda.patching import answer, binding, private
from tensorferry.sim._cuda.refusals import refusal

_CUDA = 1  # This is the number of c10::DeviceType::CUDA.


class Event(torch.Event):
    __module__ = "torch.cuda.streams"
    _is_timed: bool
    _time: float | None
    ipc_handle = from_ipc_handle = refusal("Sharing a CUDA event with another process")

    def __new__(
        cls,
        enable_timing: bool = False,
        blocking: bool = False,
        interprocess: bool = False,
        external: bool = False,
    ) -> Self:
        self = super().__new__(cls, "cuda")
        self._is_timed, self._time = enable_timing, None
        return self

    def __init__(self, *args: object, **kwargs: object) -> None:
        """`__new__` has taken the arguments."""

    def record(self, stream: Any = None) -> None:
        super().record(stream or torch.cuda.current_stream())
        self._time = time.perf_counter()

    def elapsed_time(self, end_event: Any) -> float:
        """The inherited method refuses an event of a subclass."""
        if not (self._is_timed and end_event._is_timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self._time is None or end_event._time is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        return float(end_event._time - self._time) * 1000

    def wait(self, stream: Any = None) -> None:
        super().wait(stream or torch.cuda.current_stream())

    @property
    def cuda_event(self) -> int:
        return int(self.event_id)


class Stream(torch.Stream):
    __module__ = "torch.cuda.streams"
    priority: int

    def __new__(cls, device: Any = None, priority: int = 0, **identity: int) -> Self:
        if identity:
            self: Self = private.Stream.__new__(cls, **identity)
        else:
            self = private.Stream.__new__(cls, torch.device("cuda", existing(device)))
        self.priority = priority
        return self

    def __init__(self, *args: object, **kwargs: object) -> None:
        """`__new__` has taken the arguments."""

    def __repr__(self) -> str:
        return f"<torch.cuda.Stream device={self.device} cuda_stream={self.cuda_stream:#x}>"

    def wait_event(self, event: Any) -> None:
        event.wait(self)

    def record_event(self, event: Any = None) -> Any:
        event = Event() if event is None else event
        event.record(self)
        return event

    @property
    def cuda_stream(self) -> int:
        return self.stream_id

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -3


def _current_stream(device: int) -> tuple[int, int, int]:
    stream = private._C._accelerator_getStream(existing(device))
    return stream.stream_id, stream.device_index, _CUDA


def install() -> None:
    cuda = private.cuda
    for ours in (Stream, Event):
        # Modules that were imported earlier still hold the old class.
        getattr(cuda, ours.__name__).__new__ = lambda cls, *args, ours=ours, **kwargs: ours(*args, **kwargs)
        for module in (cuda, cuda.streams):
            setattr(module, ours.__name__, ours)
    binding("_cuda_getCurrentStream")(_current_stream)
    binding("_cuda_getCurrentRawStream")(lambda device: _current_stream(device)[0])
    binding("_cuda_getDefaultStream")(lambda device: (0, existing(device), _CUDA))
    binding("_cuda_setStream")(lambda **identity: private._C._accelerator_setStream(Stream(**identity)))
    binding("_cuda_synchronize")(lambda: torch.accelerator.synchronize())
    binding("_cuda_sleep")(answer(None))
    binding("_cuda_get_sync_debug_mode")(answer(0))
    cuda.graphs._cuda_isCurrentStreamCapturing = binding("_cuda_isCurrentStreamCapturing")(answer(False))
