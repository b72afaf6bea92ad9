"""Builds a document's objects, with each storage on the device that the document now gives it."""

import mmap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch

from tensorferry import _core
from tensorferry._collector import collector_paused
from tensorferry._device_map import DeviceMap
from tensorferry._loading.builders import Builders, trusted_globals
from tensorferry._torch import compat, host, staging

_BATCH_BYTES = 64 * 2**20
"""This much is read ahead for a `map_location` function, which may move each storage off the host."""


@dataclass(frozen=True)
class Options:
    unknown: Literal["error", "placeholder", "import"] = "error"
    mmap: bool = False
    verify: bool = True
    encoding: str = "utf-8"


def materialise(
    document: _core.Document, saved: list[str], options: Options, function: DeviceMap | None = None
) -> Any:
    """Reads the storages and returns the root object.

    `saved` are the file's devices, which error messages list. `function` is called for each storage that a
    `place` rule has not put somewhere and that need not stay on the CPU.
    """
    trusted = {} if options.unknown == "import" else trusted_globals()

    def prepare() -> _core.Loader:
        return _core.Loader.prepare(document, options.unknown, list(trusted), function is None)

    loader = prepare()
    groups = list(loader.by_device().items())
    movable = document.storage_devices(movable=True) if function else {}
    if movable:
        groups = [(tag, rest) for tag, ids in groups if (rest := [id for id in ids if id not in movable])]
    wanted = set(document.storage_devices(movable=False).values()) if function else loader.devices()
    host.require(sorted(wanted), saved, document.name)

    reader = _Reader(loader, options)
    with collector_paused():
        for tag, ids in groups:
            reader.read(tag, ids)
        if function:
            document.set_devices(dict(_apply_function(function, movable, reader, saved, document.name)))
            loader = prepare()  # The pickle names the devices of wrapper tensors, which may have changed.
        builders = Builders(document.name, trusted, options.encoding, options.unknown == "import")
        return builders.run(loader.pickle(), reader.slots)


class _Reader:
    """Reads storages into `slots`, which the unpickler indexes by storage id."""

    def __init__(self, loader: _core.Loader, options: Options) -> None:
        self.loader, self._verify = loader, options.verify
        self.slots: list[Any] = [None] * loader.slot_count
        self._maker = _core.TensorMaker(compat.DLPACK_EXCHANGE, compat.from_dlpack_capsule)
        self._mapping = _core.Mapping.none
        if options.mmap:
            shared = torch.serialization.get_default_mmap_options() == mmap.MAP_SHARED
            self._mapping = _core.Mapping.shared if shared else _core.Mapping.copy_on_write

    def read(self, tag: str, ids: list[int]) -> None:
        if host.device_type(tag) == "cpu":
            self.loader.read_host(ids, self.slots, self._maker, self._verify, self._mapping)
            return
        device = torch.device(tag)
        targets = [torch.empty(size, dtype=torch.uint8, device=device) for size in self.loader.sizes(ids)]
        if device.type != "meta":
            staging.upload(self.loader.staged(ids, self._verify), targets, [torch.uint8] * len(ids))
        for id, target in zip(ids, targets, strict=True):
            self.slots[id] = target.untyped_storage()


def _apply_function(
    function: DeviceMap, movable: dict[int, str], reader: _Reader, saved: list[str], file: str
) -> Iterator[tuple[int, str]]:
    """Calls a `map_location` function on each storage, and yields the storage's id and new device.

    As in torch.load, the function sees each storage on the CPU with its values.
    """
    checked = {"cpu"}
    for batch in _batches(list(movable), reader.loader.sizes(list(movable))):
        reader.read("cpu", batch)
        for id in batch:
            storage = reader.slots[id]
            answer = function._answer(storage, movable[id])
            if isinstance(answer, str):
                if answer not in checked:
                    host.require([answer], saved, file)
                    checked.add(answer)
                answer = (
                    storage if answer == "cpu" else staging.as_bytes(storage).to(answer).untyped_storage()
                )
            reader.slots[id] = answer
            yield id, str(answer.device)


def _batches(ids: list[int], sizes: list[int]) -> Iterator[list[int]]:
    batch: list[int] = []
    total = 0
    for id, size in zip(ids, sizes, strict=True):
        if batch and total + size > _BATCH_BYTES:
            yield batch
            batch, total = [], 0
        batch.append(id)
        total += size
    if batch:
        yield batch
