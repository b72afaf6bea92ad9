"""Turns every form of `map_location` into the engine's device map or into a function of storages."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch

from tensorferry import _core
from tensorferry._errors import ArgumentError
from tensorferry._torch import compat, host

Device: TypeAlias = str | int | torch.device
MapLocation: TypeAlias = Device | Mapping[Any, Device | None] | Callable[[Any, str], Any] | None


def device_tag(device: object, present: Sequence[str] = ()) -> str:
    """Returns PyTorch's name for a device.

    `present` are the devices that a file names. They are accepted even if their backend is unknown here.
    """
    if isinstance(device, torch.device):
        return _core.parse_device(str(device), [device.type])
    if isinstance(device, int) and not isinstance(device, bool):
        device = f"{host.accelerator_type()}:{device}"
    if isinstance(device, bytes):
        device = device.decode()
    if not isinstance(device, str):
        raise ArgumentError(
            f"{device!r} is not a device.",
            remedy="Give a string such as 'cuda:0', a torch.device or an index.",
        )
    return _core.parse_device(device, [*present, compat.custom_backend()])


class DeviceMap:
    """Says which device each storage goes to. Both `ferry.load` and `torch.load` take it as `map_location`.

    Args:
        spec: A device, a dict from saved devices to new ones, a function of a storage and its saved device,
            or "auto". With "auto", devices that this host has are kept, and the others are mapped onto its
            accelerators or else the CPU. With None, every storage stays on its saved device.
    """

    def __init__(self, spec: MapLocation = None) -> None:
        if isinstance(spec, DeviceMap):
            spec = spec._spec
        if not (
            spec is None or callable(spec) or isinstance(spec, str | bytes | int | torch.device | Mapping)
        ):
            raise ArgumentError(
                f"{spec!r} is not a device map.",
                remedy="Give a device, a dict of devices, a function or 'auto'.",
            )
        self._spec: Any = dict(spec) if isinstance(spec, Mapping) else spec

    def __repr__(self) -> str:
        return f"DeviceMap({self._spec!r})"

    def __call__(self, storage: Any, location: str) -> Any:
        """Moves a storage that was saved on the device `location`. `torch.load` calls this."""
        answer = self._answer(storage, location) if self._is_function else self._native([location])(location)
        if not isinstance(answer, str):
            return answer
        host.require([answer], [location], "the checkpoint")
        return torch.serialization.default_restore_location(storage, answer)  # type: ignore[no-untyped-call]

    @property
    def _is_function(self) -> bool:
        return callable(self._spec)

    def _for_pytorch(self) -> Any:
        """Returns it for stock `torch.load`, which refuses a function if the file has a wrapper tensor."""
        spec = self._spec
        if isinstance(spec, dict) and all(
            isinstance(device, str) for pair in spec.items() for device in pair
        ):
            return spec if all(":" in key or key == "cpu" for key in spec) else self
        return spec if spec is None or (isinstance(spec, str | torch.device) and spec != "auto") else self

    def _answer(self, storage: torch.UntypedStorage, location: str) -> torch.UntypedStorage | str:
        """Calls the user's function, and returns a device or a storage that the function has moved itself."""
        answer = self._spec(storage, location)
        if torch.is_storage(answer):
            return compat.untyped_storage(answer)
        if not (answer is None or isinstance(answer, str | bytes | int | torch.device)):
            raise ArgumentError(
                f"The map_location function returned a {type(answer).__name__}.",
                remedy="Return a storage, a device, or None to keep the saved device.",
            )
        return location if answer is None else device_tag(answer, [location])

    def _native(self, present: list[str]) -> _core.Map:
        """Returns the engine's map for a checkpoint with these devices. For a function it moves nothing."""
        spec = self._spec
        if spec is None or self._is_function:
            return _core.Map()
        if isinstance(spec, dict):
            return _core.Map.pairs(_pairs(spec, present))
        if spec != "auto":
            return _core.Map.to(device_tag(spec, present))
        accelerators = [tag for tag in present if host.is_accelerator(tag)]
        devices = host.describe() if accelerators else None
        return _core.Map.pairs([(tag, devices.fold(tag)) for tag in accelerators] if devices else [])


def _pairs(spec: dict[Any, Any], present: list[str]) -> list[tuple[str, str]]:
    pairs = []
    for key, value in spec.items():
        sources = [device_tag(key, present)]
        if isinstance(key, int):  # It means that index of whichever accelerator the file was saved on.
            sources = [tag for tag in present if tag.endswith(f":{key}")] or sources
        if value is not None:
            pairs += [(source, device_tag(value, present)) for source in sources]
        else:  # None keeps the saved device, even where a key with no index would match it.
            pairs += [(source, source) for source in sources if ":" in source]
    return pairs
