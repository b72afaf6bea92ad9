"""Serves the calls about devices: their number, the current one, their properties and their generators."""

import dataclasses
import os
import types
import uuid
from collections.abc import Callable
from typing import Any

import torch

from tensorferry._run import report, settings
from tensorferry.sim._cuda.patching import answer, binding, private
from tensorferry.sim._cuda.refusals import refusal
from tensorferry.sim._library import library, memory_stats


@dataclasses.dataclass(frozen=True)
class DeviceProperties:
    """Describes a GPU of the Ampere generation, so that programs find bfloat16 and TF32."""

    total_memory: int
    uuid: uuid.UUID
    pci_bus_id: int
    name: str = "Simulated GPU (tensorferry)"
    major: int = 8
    minor: int = 0
    multi_processor_count: int = 108
    max_threads_per_multi_processor: int = 2048
    max_threads_per_block: int = 1024
    regs_per_multiprocessor: int = 65536
    warp_size: int = 32
    shared_memory_per_block: int = 49152
    shared_memory_per_block_optin: int = 166912
    shared_memory_per_multiprocessor: int = 167936
    L2_cache_size: int = 40 * 2**20
    clock_rate: int = 1410000
    memory_clock_rate: int = 1215000
    memory_bus_width: int = 5120
    is_integrated: int = 0
    is_multi_gpu_board: int = 0
    pci_device_id: int = 0
    pci_domain_id: int = 0
    gcnArchName: str = "Simulated GPU (tensorferry)"


class _Devices:
    """Like CUDA's runtime, this follows CUDA_VISIBLE_DEVICES until the first device is used."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._fixed: list[int] | None = None

    def visible(self) -> list[int]:
        """Returns the number that each visible device has among all the simulated ones."""
        if self._fixed is not None:
            return self._fixed
        # The value with which the simulation was started is about the host's real GPUs.
        if os.environ.get(settings.VISIBLE) in (None, settings.current().visible):
            return list(range(self._count))
        visible = []
        for number in private.cuda._parse_visible_devices():
            if not (isinstance(number, int) and number < self._count):
                break
            visible.append(number)
        return visible

    def start(self) -> None:
        if not (visible := self.visible()):
            raise RuntimeError("No CUDA GPUs are available")
        library().use_devices()
        self._fixed = visible
        self.tell_backend(visible)

    def tell_backend(self, visible: list[int]) -> None:
        run = settings.current()
        library().limit_devices(len(visible), run.folds_in_backend)
        for index, number in enumerate(visible):
            library().report_peak_to(index, report.peak_address(number))
            # Where the number of GPUs was not asked for, several ranks are welcome to share one.
            identity = f"{run.report}:{number}" if run.report and run.is_strict else ""
            library().identify_device(index, os.fsencode(identity))

    def properties(self, index: int) -> DeviceProperties:
        number = self.visible()[index]
        return DeviceProperties(memory_stats(index).capacity, uuid.UUID(int=number + 1), number)


class _Runtime(types.SimpleNamespace):
    """Stands for `torch.cuda.cudart()`."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return refusal(f"The CUDA runtime's {name}")


def existing(device: Any) -> int:
    """Returns a device's index, and raises CUDA's error if there is no such device."""
    with private.cuda.device(device):
        return _current()


def _current() -> int:
    return int(library().current_device())


def _exchange(index: int) -> int:
    if index < 0:
        return -1
    previous = _current()
    private.cuda._lazy_init()
    private._C._accelerator_setDeviceIndex(index)
    return previous


def _free_and_total(device: int) -> tuple[int, int]:
    stats = memory_stats(existing(device))
    return max(stats.capacity - stats.bytes.current, 0), stats.capacity


def _call_now(function: Callable[[], None], **kind: bool) -> None:
    function()


def install(count: int) -> None:
    cuda, devices = private.cuda, _Devices(count)
    # Compiled code can use a device without passing through torch.cuda first.
    devices.tell_backend(list(range(count)))
    binding("_cuda_init")(devices.start)
    binding("_cuda_getDeviceCount")(lambda: len(devices.visible()))
    binding("_cuda_getDevice")(_current)
    binding("_cuda_setDevice")(lambda index: _exchange(index))
    binding("_cuda_hasPrimaryContext")(lambda index: cuda.is_initialized() and index == _current())
    binding("_cuda_canDeviceAccessPeer")(lambda index, peer: index != peer)
    cuda._exchange_device = binding("_cuda_exchangeDevice")(_exchange)
    # The compiler keeps a table of these functions, in which each must be a different object.
    cuda._maybe_exchange_device = binding("_cuda_maybeExchangeDevice")(lambda index: _exchange(index))
    cuda._is_in_bad_fork = binding("_cuda_isInBadFork")(lambda: bool(library().is_in_bad_fork()))
    cuda._get_device_properties = devices.properties
    cuda._cached_device_count = None
    cuda._device_count_nvml = lambda: len(devices.visible())
    cuda._raw_device_count_nvml = answer(count)
    cuda._cudart = _Runtime(
        cudaMemGetInfo=_free_and_total,
        cudaHostRegister=lambda address, size, flags: library().set_pinned(address, size) or 0,
        cudaHostUnregister=lambda address: library().set_pinned(address, 0) or 0,
        cudaProfilerStart=answer(0),
        cudaProfilerStop=answer(0),
        cudaError=types.SimpleNamespace(success=0),
    )

    library().lend_default_generators(True)
    cuda.default_generators = tuple(torch.Generator(f"cuda:{index}") for index in range(count))
    library().lend_default_generators(False)
    # A seed cannot wait for the first use of a device, since the CPU's generator may share it. Nor does
    # seeding count as a use.
    cuda._queued_calls.clear()
    cuda._lazy_seed_tracker = type(cuda._lazy_seed_tracker)()
    cuda._lazy_call = cuda.random._lazy_call = _call_now
    cuda.random.current_device = _current

    # Libraries ask these before they choose one of CUDA's own kernels.
    private.backends.cudnn.is_acceptable = answer(False)
    private.backends.cudnn.version = answer(91000)
    for kernel in ("flash", "mem_efficient", "cudnn"):
        binding(f"_can_use_{kernel}_attention")(answer(False))
    if not private._C._has_cuda:
        private._C._has_cuda, private.version.cuda = True, "12.8"
        binding("_cuda_getArchFlags")(answer("sm_80"))
        binding("_cuda_getCompiledVersion")(answer(12080))
        names = ("rangePushA", "rangePop", "rangeStartA", "rangeEnd", "markA")
        cuda.nvtx._nvtx = types.SimpleNamespace(**dict.fromkeys(names, answer(0)))
