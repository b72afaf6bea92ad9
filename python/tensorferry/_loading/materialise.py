"""Builds a document's objects, with each storage on the device that the document now gives it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch

from tensorferry import _core
from tensorferry._collector import collector_paused
from tensorferry._device_map import DeviceMap
from tensorferry._errors import DamagedFileError, UnsafeFileError, warn
from tensorferry._loading import refusals
from tensorferry._loading.builders import Builders, trusted_globals
from tensorferry._torch import compat, host, serialization, staging

_BATCH_BYTES = 64 * 2**20
"""This much is read ahead for a `map_location` function, which may move each storage off the host."""


@dataclass(frozen=True)
class Options:
    unknown: Literal["error", "placeholder", "import"] = "error"
    mmap: bool = False
    verify: bool = True
    encoding: str = "utf-8"
    data: Literal["read", "skip", "fake"] = "read"
    """Under `skip_data` the storages are left unfilled, and in fake mode they have no memory."""
    may_have_changed: Callable[[], bool] = bool
    """This says whether the file's values may have been written through a shared mapping."""


def materialise(
    document: _core.Document,
    saved: list[str],
    options: Options,
    function: DeviceMap | None = None,
    *,
    last_use: bool = False,
) -> Any:
    """Reads the storages and returns the root object.

    `saved` are the file's devices, which error messages list. `function` is called for each storage that a
    `place` rule has not put somewhere and that need not stay on the CPU. With `last_use`, the document is
    emptied to make room for the objects.
    """
    trusted = {} if options.unknown == "import" else trusted_globals()
    deserializers = serialization.added_deserializers()

    claimed: dict[str, bool] = {}

    def is_claimed(tag: str) -> bool:
        if tag not in claimed:
            empty = torch.UntypedStorage(0)  # type: ignore[no-untyped-call]
            claimed[tag] = any(restore(empty, tag) is not None for restore in deserializers)
        return claimed[tag]

    if options.data == "fake":
        function = None
    elif function is None and deserializers and any(map(is_claimed, document.devices())):
        function = DeviceMap(lambda storage, location: None)
    views = {} if function else document.storage_views()
    whole_tensors = function is None and options.data == "read" and not views

    def prepare() -> _core.Loader:
        try:
            return _core.Loader.prepare(document, options.unknown, list(trusted), whole_tensors)
        except UnsafeFileError as error:
            raise refusals.for_unsafe_file(error, document, list(trusted)) from None

    loader = prepare()
    groups = list(loader.by_device().items())
    movable = document.storage_devices(movable=True) if function else {}
    if movable:
        groups = [(tag, rest) for tag, ids in groups if (rest := [id for id in ids if id not in movable])]
    wanted = set(document.storage_devices(movable=False).values()) if function else loader.devices()
    if options.data != "fake":
        refusals.require_devices(sorted(wanted), saved, document.name)

    reader = _Reader(loader, options, document.name)
    with collector_paused():
        for tag, ids in groups:
            reader.read(tag, list(dict.fromkeys(views.get(id, [id])[0] for id in ids)) if views else ids)
        for (id, (base, start)), size in zip(views.items(), loader.sizes(list(views)), strict=True):
            reader.slots[id] = reader.slots[base][start : start + size]
        if function:
            devices = _apply_function(function, is_claimed, movable, reader, saved, document.name)
            document.set_devices(dict(devices))
            loader = prepare()  # The pickle names the devices of wrapper tensors, which may have changed.
        builders = Builders(
            document.name,
            trusted,
            options.encoding,
            imports=options.unknown == "import",
            has_data=options.data == "read",
        )
        if last_use:
            loader.free_document()
        reader.slots += loader.take_large_bytes()
        return builders.run(loader.take_pickle(), reader.slots)


class _Reader:
    """Reads storages into `slots`, which the unpickler indexes by storage id."""

    def __init__(self, loader: _core.Loader, options: Options, file: str) -> None:
        self.loader, self._options, self._file, self._verify = loader, options, file, options.verify
        self.slots: list[Any] = [None] * loader.slot_count
        self._maker = _core.TensorMaker(compat.DLPACK_EXCHANGE, compat.from_dlpack_capsule)
        self._mapping = _core.Mapping.none
        if options.mmap:
            shared = serialization.shares_mappings()
            self._mapping = _core.Mapping.shared if shared else _core.Mapping.copy_on_write

    def read(self, tag: str, ids: list[int]) -> None:
        is_fake = self._options.data == "fake"
        if is_fake or tag == "meta":
            offsets = self.loader.file_offsets(ids)
            for id, size in zip(ids, self.loader.sizes(ids), strict=True):
                self.slots[id] = serialization.meta_storage(size, offsets.get(id), tag if is_fake else None)
            return
        try:
            self._read_data(tag, ids)
        except DamagedFileError as error:
            if not self._verify:
                raise
            if not self._options.may_have_changed():
                raise refusals.for_wrong_data(error) from None
            self._verify = False
            self._read_data(tag, ids)
            warn([refusals.outdated_checksums(self._file)])

    def _read_data(self, tag: str, ids: list[int]) -> None:
        reads = self._options.data == "read"
        if reads and host.device_type(tag) == "cpu":
            self.loader.read_host(ids, self.slots, self._maker, self._verify, self._mapping)
            return
        device = torch.device(tag)
        targets = [torch.empty(size, dtype=torch.uint8, device=device) for size in self.loader.sizes(ids)]
        if reads and device.type != "meta":
            staging.upload(self.loader.staged(ids, self._verify), targets, [torch.uint8] * len(ids))
        for id, target in zip(ids, targets, strict=True):
            self.slots[id] = target.untyped_storage()


def _apply_function(
    function: DeviceMap,
    is_claimed: Callable[[str], bool],
    movable: dict[int, str],
    reader: _Reader,
    saved: list[str],
    file: str,
) -> Iterator[tuple[int, str]]:
    """Calls a `map_location` function on each storage, and yields the storage's id and new device.

    As in torch.load, the function sees each storage on the CPU with its values. So does the deserializer of
    a device that `is_claimed`.
    """
    checked = {"cpu"}
    for batch in _batches(list(movable), reader.loader.sizes(list(movable))):
        reader.read("cpu", batch)
        for id in batch:
            storage = reader.slots[id]
            answer = function._answer(storage, movable[id])
            if isinstance(answer, str) and is_claimed(answer):
                answer = compat.untyped_storage(torch.serialization.default_restore_location(storage, answer))  # type: ignore[no-untyped-call]
            elif isinstance(answer, str):
                if answer not in checked:
                    refusals.require_devices([answer], saved, file)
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
