"""Moves bytes between files and devices through a few small pinned buffers, on any backend."""

import ctypes
from collections.abc import Callable

import torch

from tensorferry import _core
from tensorferry._torch import host

STAGING_BYTES = 16 * 2**20
"""This is the size of each of the two buffers for loading."""

CHUNK_BYTES = 4 * 2**20
"""This is the size of each I/O thread's buffer for saving."""


def as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _host_buffer(size: int, *, pinned: bool) -> torch.Tensor:
    # In inference mode this would be a tensor that other threads may not write to.
    with torch.inference_mode(False):
        if pinned:
            try:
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
    buffer, other = (_host_buffer(size, pinned=bool(devices)) for _ in range(2))

    def wait() -> None:
        for device in devices:
            host.synchronize(device)

    try:
        while slices := staged.fill(buffer.data_ptr(), size):
            wait()  # The copies from `other` have to finish, since it is filled next.
            for part in slices:
                values = buffer[part.at : part.at + part.size].view(dtypes[part.blob])
                first = part.offset // values.itemsize
                targets[part.blob][first : first + len(values)].copy_(values, non_blocking=True)
            buffer, other = other, buffer
    finally:
        wait()


class Downloader:
    """Reads the device storages of one save for the engine's threads."""

    def __init__(self) -> None:
        self._idle: list[torch.Tensor] = []
        self._devices: set[torch.device] = set()

    def reader(self, storage: torch.UntypedStorage) -> Callable[[int, memoryview], None]:
        self._devices.add(storage.device)
        source = as_bytes(storage)
        return lambda offset, out: self._read(source, offset, out)

    def synchronize(self) -> None:
        """Waits for the caller's pending work, because the engine's threads copy on streams of their own."""
        for device in self._devices:
            host.synchronize(device)

    def _read(self, source: torch.Tensor, offset: int, out: memoryview) -> None:
        try:
            buffer = self._idle.pop()
        except IndexError:
            buffer = _host_buffer(CHUNK_BYTES, pinned=True)
        address = ctypes.addressof(ctypes.c_char.from_buffer(out))
        for done in range(0, len(out), len(buffer)):
            length = min(len(buffer), len(out) - done)
            buffer[:length].copy_(source[offset + done : offset + done + length])
            ctypes.memmove(address + done, buffer.data_ptr(), length)
        self._idle.append(buffer)
