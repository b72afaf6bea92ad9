"""Moves bytes between files and devices through a few small pinned buffers, on any backend."""

import contextlib
import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from tensorferry import _core
from tensorferry._torch import compat, host

STAGING_BYTES = 16 * 2**20
"""This is the size of each of the two buffers for loading."""

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _host_buffer(size: int, device: torch.device | None) -> torch.Tensor:
    """Returns a buffer for copies to or from `device`, pinned if its backend offers that."""
    # In inference mode this would be a tensor that other threads may not write to.
    with torch.inference_mode(False):
        if device is not None:
            try:
                with host.as_current(device):  # Pinning creates a context on the current device.
                    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
            except RuntimeError:  # The backend has no pinned memory, or none left. Copies are then slower.
                pass
        return torch.empty(size, dtype=torch.uint8, device="cpu")


def upload(staged: _core.StagedStorages, targets: list[torch.Tensor], dtypes: list[torch.dtype]) -> None:
    """Fills each flat target with its blob, whose elements are of `dtypes[i]`.

    One buffer is read from the file while the devices copy from the other.
    """
    devices = {target.device for target in targets if host.is_accelerator(target.device.type)}
    total = sum(target.numel() * dtype.itemsize + 64 for target, dtype in zip(targets, dtypes, strict=True))
    size = min(STAGING_BYTES, total)
    buffer, other = (_host_buffer(size, next(iter(devices), None)) for _ in range(2))

    def wait() -> None:
        for device in devices:
            host.synchronize(device)

    try:
        while transfers := staged.fill(buffer.data_ptr(), size):
            wait()  # The copies from `other` have to finish, since it is filled next.
            for slices in transfers:
                _transfer(buffer, slices, targets, dtypes)
            buffer, other = other, buffer
    finally:
        wait()


def _transfer(
    buffer: torch.Tensor, slices: list[_core.Slice], targets: list[torch.Tensor], dtypes: list[torch.dtype]
) -> None:
    """Sends neighbouring slices of the buffer to their device in one copy, and hands them out there."""
    start, device = slices[0].at, targets[slices[0].blob].device
    sent = buffer[start : slices[-1].at + slices[-1].size]
    if len(slices) > 1 and all(targets[part.blob].device == device for part in slices):
        with contextlib.suppress(torch.OutOfMemoryError):  # Each slice then crosses alone.
            sent = sent.to(device, non_blocking=True)
    # PyTorch fuses the copies of a list only if they agree in their dtypes.
    copies: dict[object, tuple[list[torch.Tensor], list[torch.Tensor]]] = defaultdict(lambda: ([], []))
    for part in slices:
        target, dtype = targets[part.blob], dtypes[part.blob]
        into, values = copies[target.dtype, dtype]
        into.append(target.narrow(0, part.offset // dtype.itemsize, part.size // dtype.itemsize))
        values.append(sent.narrow(0, part.at - start, part.size).view(dtype))
    for into, values in copies.values():
        compat.copy_each(into, values)


def _flat_bytes(contiguous: torch.Tensor) -> torch.Tensor:
    """One element is contiguous at any stride, which `view(-1)` keeps and `view(dtype)` then refuses."""
    return contiguous.as_strided([contiguous.numel()], [1]).view(torch.uint8)


class DeviceCopier:
    """Makes the copies from one device that the engine asks for. See src/io/sources/device_source.h."""

    def __init__(self, device: torch.device) -> None:
        self.parts: list[Any] = []
        """Each is a storage, or a contiguous tensor that covers its own."""
        self._device = device
        self._buffers: list[torch.Tensor] = []

    def add_buffer(self, size: int) -> int:
        self._buffers.append(_host_buffer(size, self._device))
        return self._buffers[-1].data_ptr()

    def copy_ranges(self, ranges: list[tuple[int, int, int]], buffer: int) -> bool:
        return self._copy(functools.partial(self._joined, ranges), buffer)

    def _joined(self, ranges: list[tuple[int, int, int]]) -> torch.Tensor:
        """Neighbouring whole tensors of one dtype are joined by one call, since calls are the main cost."""
        parts = []
        for index, offset, size in ranges:
            part = self.parts[index]
            is_whole = isinstance(part, torch.Tensor) and part.nbytes == size
            parts.append(part if is_whole else self._bytes(index).narrow(0, offset, size))
        with torch.no_grad():
            runs = itertools.groupby(parts, operator.attrgetter("dtype"))
            flat = [_flat_bytes(compat.flatten_each(list(run))) for _, run in runs]
        return torch.cat(flat) if len(flat) > 1 else flat[0]

    def _bytes(self, index: int) -> torch.Tensor:
        part = self.parts[index]
        return as_bytes(part.untyped_storage() if isinstance(part, torch.Tensor) else part)

    def copy_view(
        self, storage: int, word_size: int, offset: int, shape: list[int], strides: list[int], buffer: int
    ) -> bool:
        data = self._bytes(storage)
        words = data[: len(data) - len(data) % word_size].view(_WORDS[word_size])
        return self._copy(words.as_strided(shape, strides, offset).contiguous, buffer)

    def _copy(self, arrange: Callable[[], torch.Tensor], buffer: int) -> bool:
        try:
            values = arrange()
        except torch.OutOfMemoryError:
            return False
        self._buffers[buffer][: values.nbytes].copy_(_flat_bytes(values))
        return True


class Downloader:
    """Collects the device storages of one save, which the engine's threads then read."""

    def __init__(self) -> None:
        self._devices: dict[torch.device, tuple[DeviceCopier, _core.DeviceStorages]] = {}

    def of(self, device: torch.device) -> tuple[DeviceCopier, _core.DeviceStorages]:
        if device not in self._devices:
            copier = DeviceCopier(device)
            self._devices[device] = copier, _core.DeviceStorages(copier)
        return self._devices[device]

    def add(self, storage: torch.UntypedStorage) -> _core.DeviceStorages:
        """Gives the storage to its device's copier. The caller appends it to the result."""
        copier, storages = self.of(storage.device)
        copier.parts.append(storage)
        return storages

    def synchronize(self) -> None:
        """Waits for the caller's pending work, because the engine's threads copy on streams of their own."""
        for device in self._devices:
            host.synchronize(device)
