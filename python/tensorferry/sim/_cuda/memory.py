"""Serves the calls that go to CUDA's caching allocator: its statistics and limits, and bare storages."""

import operator
from typing import Any

import torch

from tensorferry.sim._cuda.devices import existing
from tensorferry.sim._cuda.patching import answer, binding, private
from tensorferry.sim._library import Counter, library, memory_stats


def _numbers(counter: Counter) -> dict[str, int]:
    return {name: getattr(counter, name) for name in ("current", "peak", "allocated", "freed")}


def _pools(counter: Counter) -> dict[str, dict[str, int]]:
    """Every block counts as large, since nothing is cached or split."""
    return {"all": _numbers(counter), "large_pool": _numbers(counter), "small_pool": _numbers(Counter())}


def _stats(device: int) -> dict[str, Any]:
    stats = memory_stats(existing(device))
    return {
        **{f"{kind}_bytes": _pools(stats.bytes) for kind in ("allocated", "reserved", "active", "requested")},
        **{kind: _pools(stats.blocks) for kind in ("allocation", "segment", "active")},
        **{kind: _pools(Counter()) for kind in ("inactive_split", "inactive_split_bytes")},
        **{kind: _numbers(Counter()) for kind in ("oversize_allocations", "oversize_segments")},
        "num_ooms": stats.failures,
        "num_device_alloc": stats.blocks.allocated,
        "num_device_free": stats.blocks.freed,
        "num_alloc_retries": 0,
        "num_sync_all_streams": 0,
        "max_split_size": -1,
    }


def _install_statistics() -> None:
    fractions: dict[int, float] = {}

    @binding("_cuda_setMemoryFraction")
    def set_fraction(fraction: float, device: int) -> None:
        library().set_memory_fraction(existing(device), fraction)
        fractions[device] = fraction

    binding("_cuda_getMemoryFraction")(lambda device: fractions.get(existing(device), 1.0))
    binding("_cuda_memoryStats")(_stats)
    binding("_cuda_resetPeakMemoryStats")(lambda device: library().reset_peak_memory_stats(existing(device)))
    binding("_cuda_resetAccumulatedMemoryStats")(
        lambda device: library().reset_accumulated_memory_stats(existing(device))
    )
    binding("_cuda_getAllocatorBackend")(answer("native"))
    binding("_cuda_isHistoryEnabled")(answer(False))
    binding("_cuda_hostMemoryStats")(lambda: {})
    # There is no cache to empty or to tune.
    binding("_accelerator_emptyHostCache")(answer(None))
    for name in (
        "emptyCache",
        "ipc_collect",
        "clearCublasWorkspaces",
        "resetPeakHostMemoryStats",
        "resetAccumulatedHostMemoryStats",
        "cudaCachingAllocator_set_allocator_settings",
    ):
        binding(f"_cuda_{name}")(answer(None))


def _install_storages() -> None:
    storage_class = private.UntypedStorage
    new, resize = storage_class.__new__, storage_class.resize_

    def new_storage(cls: type, *args: Any, **kwargs: Any) -> Any:
        device = kwargs.get("device")
        if device is None or torch.device(device).type != "cuda":
            return new(cls, *args, **kwargs)
        (content,) = args or (0,)
        if hasattr(content, "__len__"):
            return torch.tensor(content, dtype=torch.uint8, device=device).untyped_storage()
        # Tracing modes would make a tensor that has no memory.
        with private._C._DisableTorchDispatch():
            return torch.empty(content, dtype=torch.uint8, device=device).untyped_storage()

    def resize_(self: Any, size: int) -> Any:
        if self.device.type != "cuda" or operator.index(size) < 0:
            return resize(self, size)
        library().resize_storage(self._cdata, size)
        return self

    storage_class.__new__, storage_class.resize_ = staticmethod(new_storage), resize_


def install() -> None:
    _install_statistics()
    _install_storages()
