"""Loads a checkpoint for resuming, onto the CPU, and takes what hooks keep of it to the run's device.

Lightning copies weights and optimizer state into tensors that it places itself, so those need no device. But
it hands callbacks their state as it was loaded. A tensor of theirs therefore moves only when it is handed
over, and the checkpoint itself never holds device memory.
"""

import copy
import gc
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from tensorferry._io.files import File
from tensorferry._live.conversion import storage_id, views_a_storage
from tensorferry._live.to import to
from tensorferry._loading.load import load
from tensorferry._stack import calls_of
from tensorferry._torch import compat, host

_PLACED_BY_LIGHTNING = ("state_dict", "optimizer_states", "loops", "current_model_state", "averaging_state")


def load_for_resuming(path: File, weights_only: bool | None) -> Any:
    # Lightning tells a plugin nothing about who is loading, so its callers are asked.
    connectors = [
        call["self"] for call in calls_of("resume_start") if hasattr(call.get("self"), "resume_end")
    ]
    strategies = [call for call in calls_of("load_checkpoint") if hasattr(call.get("self"), "root_device")]
    if not connectors and not strategies:
        return load(path, "auto", weights_only=weights_only)
    saved = _SavedDevices()
    checkpoint = load(path, saved.keep_on_host, weights_only=weights_only)
    if not isinstance(checkpoint, dict):
        return checkpoint
    if connectors:
        _prepare_for_trainer(checkpoint, saved, connectors[0])
    elif call := next((call for call in strategies if isinstance(call.get("state"), dict)), None):
        _prepare_for_fabric(checkpoint, saved, call["state"], call["self"].root_device)
    return checkpoint


class _SavedDevices:
    """Remembers which of a checkpoint's storages were on an accelerator."""

    def __init__(self) -> None:
        self._accelerated: set[int] = set()

    def keep_on_host(self, storage: torch.UntypedStorage, location: str) -> torch.UntypedStorage:
        if host.is_accelerator(location):
            self._accelerated.add(getattr(storage, compat.STORAGE_IDENTITY))
        return storage

    def was_on_accelerator(self, tensor: torch.Tensor) -> bool:
        if not views_a_storage(tensor):
            return bool(self._accelerated) and not tensor.is_meta
        return storage_id(tensor) in self._accelerated

    def belongs_on_device(self, tensor: torch.Tensor) -> bool:
        """True for what was on the device of the run that saved it, even if that was the CPU."""
        if self._accelerated:
            return self.was_on_accelerator(tensor)
        may_be_generator_state = tensor.dtype == torch.uint8 and tensor.ndim == 1
        return not (may_be_generator_state or tensor.is_meta)

    def copy_onto(self, device: torch.device, value: Any) -> Any:
        """Returns a deep copy, whose tensors and stored devices have followed the run to `device`."""
        parts = list(_parts(value))
        tensors = [part for part in parts if isinstance(part, torch.Tensor) and self.belongs_on_device(part)]
        devices = [
            part for part in parts if isinstance(part, torch.device) and host.is_accelerator(part.type)
        ]
        copies: dict[int, Any] = dict.fromkeys(map(id, devices), device)
        if device.type != "cpu":
            copies.update(zip(map(id, tensors), to(list(tensors), device), strict=True))
        return copy.deepcopy(value, copies)


class _CallbackState(dict[Any, Any]):
    """A callback's state on the CPU. The deep copy that Lightning gives the callback is on the device."""

    def __init__(self, state: dict[Any, Any], saved: _SavedDevices, device: torch.device) -> None:
        super().__init__(state)
        self._state, self._saved, self._device = state, saved, device

    def __deepcopy__(self, memo: object) -> Any:
        state = copy.copy(self._state)  # It may be of a subclass, and have attributes such as `_metadata`.
        state.clear()
        state.update(self)
        return self._saved.copy_onto(self._device, state)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def _prepare_for_trainer(checkpoint: dict[str, Any], saved: _SavedDevices, connector: Any) -> None:
    device = connector.trainer.strategy.root_device
    others = [value for key, value in checkpoint.items() if key not in _PLACED_BY_LIGHTNING]
    tensors = [part for part in _parts(others) if isinstance(part, torch.Tensor)]
    watched = [weakref.ref(tensor) for tensor in tensors if saved.was_on_accelerator(tensor)]
    callbacks = checkpoint.get("callbacks") or {}
    for key, state in callbacks.items():
        if isinstance(state, dict):
            callbacks[key] = _CallbackState(state, saved, device)

    def resume_end() -> None:
        """Lightning lets go of the checkpoint here. What is still alive, `on_load_checkpoint` has kept."""
        del connector.resume_end
        connector.resume_end()
        if any(reference() is not None for reference in watched):
            gc.collect()
        for tensor in (reference() for reference in watched):
            if tensor is not None and views_a_storage(tensor):
                tensor.data = tensor.data.to(device)

    if watched and device.type != "cpu":
        connector.resume_end = resume_end


def _prepare_for_fabric(
    checkpoint: dict[str, Any], saved: _SavedDevices, state: dict[str, Any], device: torch.device
) -> None:
    """Fabric assigns the entries of `state` that cannot load themselves, so those are moved."""
    for key in state.keys() & checkpoint.keys():
        if not hasattr(state[key], "load_state_dict"):
            checkpoint[key] = saved.copy_onto(device, checkpoint[key])


def _parts(root: Any) -> Iterator[Any]:
    """Yields everything that a loaded value holds, once each. It does not look into tensors."""
    seen, pending = set(), [root]
    while pending:
        if id(value := pending.pop()) in seen:
            continue
        seen.add(id(value))
        yield value
        if isinstance(value, Mapping):
            pending += value.values()
        elif isinstance(value, list | tuple | set):
            pending += value
        elif not isinstance(value, torch.Tensor | type):
            pending += getattr(value, "__dict__", {}).values()
