"""Turns a live object into a document whose storages borrow the live memory. The object is never changed."""

import io
import pickle
from typing import Any

import torch

from tensorferry import _core
from tensorferry._arguments import Selectors, selector_list
from tensorferry._collector import collector_paused
from tensorferry._device_map import DeviceMap, MapLocation
from tensorferry._errors import ArgumentError, Error, warn
from tensorferry._saving.contents import find_dropped, paths_to
from tensorferry._torch import compat, serialization
from tensorferry._torch.staging import DeviceCopier, Downloader

_PLAIN_BACKENDS = ("cuda", "sim")
"""Other backends may lack storages, or attach metadata of their own to a tensor."""


class TorchFacts:
    """Tells the extension, which does not link PyTorch, what it needs to know about PyTorch."""

    tensor, parameter, strided = torch.Tensor, torch.nn.Parameter, torch.strided
    storages = (torch.UntypedStorage, torch.TypedStorage)
    storage_identity, backward_hooks = compat.STORAGE_IDENTITY, compat.BACKWARD_HOOKS

    def __init__(self) -> None:
        self.cpu_is_cpu = compat.tags_cpu_storages_as_cpu()
        self.downloader = Downloader()

    @staticmethod
    def split(storage: Any) -> tuple[torch.UntypedStorage, torch.dtype | None]:
        dtype = storage.dtype if isinstance(storage, torch.TypedStorage) else None
        return compat.untyped_storage(storage), dtype

    def admit(self, tensor: torch.Tensor) -> tuple[DeviceCopier, str, _core.DeviceStorages] | None:
        """Returns the copier, tag and storages of a device whose tensors are saved as the CPU's are."""
        if tensor.device.type not in _PLAIN_BACKENDS or serialization.has_added_taggers():
            return None
        copier, storages = self.downloader.of(tensor.device)
        return copier, torch.serialization.location_tag(tensor.untyped_storage()), storages

    def locate(self, storage: torch.UntypedStorage) -> tuple[str, _core.DeviceStorages | None]:
        """Returns the storage's tag and, unless it is in host memory, the storages that it has joined."""
        if storage.device.type == "meta":
            raise Error(
                "A storage on meta has no values to save.",
                remedy="Save the tensor that views it, or drop it.",
            )
        joined = None if storage.device.type == "cpu" else self.downloader.add(storage)
        return torch.serialization.location_tag(storage), joined


class _Pickler(pickle.Pickler):
    """This subclass exists because some versions of Python let `persistent_id` be set only on one."""


def capture(obj: object, drop: Selectors, map_location: MapLocation, protocol: int = 2) -> _core.Document:
    if serialization.skips_data():
        raise ArgumentError(
            "This kind of save writes the tensors' values, which skip_data would leave out.",
            remedy="Use ferry.save, or leave the skip_data block first.",
        )
    device_map, selectors, facts = DeviceMap(map_location), selector_list(drop), TorchFacts()
    omitted, hidden = find_dropped(obj, selectors) if selectors else ([], set())
    warnings: list[str] = []
    while True:
        captured = _core.Capture(facts, omitted)
        document = captured.finish(_pickled(obj, captured, omitted, protocol))
        if not selectors and map_location is None:
            break
        invisible = set(document.unmatched(list(hidden))) if hidden else set()
        visible = [selector for selector in selectors if selector not in invisible]
        native = _core.Map() if map_location is None else device_map._native(document.devices())
        warnings = document.edit(drop=visible, map=native).warnings
        # An object that is dropped at one path and kept at another has to be pickled after all.
        needed = {id(kept) for kept in captured.still_needed(document)}
        if not needed:
            break
        omitted = [candidate for candidate in omitted if id(candidate) not in needed]
    warn(warnings)
    document.set_zip_style(serialization.storage_alignment(), serialization.writes_checksums())
    if device_map._is_function:
        _apply_function(device_map, document)
    facts.downloader.synchronize()
    return document


def _pickled(obj: object, captured: _core.Capture, omitted: list[object], protocol: int) -> bytes:
    stream = io.BytesIO()
    # The pickle is only read by the engine, which takes persistent ids as numbers from protocol 1 on.
    pickler = _Pickler(stream, protocol if protocol < 0 else max(protocol, 2), fix_imports=False)
    pickler.persistent_id = captured.identify  # type: ignore[method-assign]
    try:
        with collector_paused():
            pickler.dump(obj)
    except Exception as error:
        if isinstance(error, RuntimeError) and type(captured.latest) is torch.Tensor:
            # PyTorch may know a better reason, as for a ZeroTensor.
            captured.latest.__reduce_ex__(2)  # type: ignore[no-untyped-call]
        if paths := paths_to(obj, captured.latest, omitted):
            error.add_note(
                f"The value that could not be saved is at {', '.join(paths)}. "
                f"Leave it out with drop={paths[0] if len(paths) == 1 else paths!r}."
            )
        raise
    return stream.getvalue()


def _apply_function(function: DeviceMap, document: _core.Document) -> None:
    answers = {}
    for id, tag in document.storage_devices(movable=True).items():
        if (storage := document.owner(id)) is not None:
            answer = function._answer(storage, tag)
            answers[id] = answer if isinstance(answer, str) else str(answer.device)
    document.set_devices(answers)
