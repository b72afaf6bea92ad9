"""`ferry.to`, which checks its arguments and runs one move."""

import contextlib
from typing import TypeVar

import torch

from tensorferry import _core
from tensorferry._arguments import Selectors, selector_list
from tensorferry._collector import collector_paused
from tensorferry._device_map import Device, device_tag
from tensorferry._errors import ArgumentError, DeviceError
from tensorferry._live.conversion import Request
from tensorferry._live.layers import PlainLayers
from tensorferry._live.mover import Mover
from tensorferry._live.selection import walk_with_skipped
from tensorferry._torch import host

T = TypeVar("T")


def to(
    obj: T,
    device_or_dtype: Device | torch.dtype | None = None,
    dtype: torch.dtype | str | None = None,
    *,
    skip: Selectors = (),
    non_blocking: bool = False,
) -> T:
    """Moves or casts every tensor that `obj` holds, and returns `obj`. A move that fails changes nothing.

    Modules, containers and other objects are changed in place, and Parameters keep their identity. Only a
    bare tensor or tuple, or an object whose own `to` makes a new one, comes back as another object.

    Args:
        obj: A module, an optimizer, a batch, a distribution, or anything that holds such things.
        device_or_dtype: The target device, or the dtype if the device stays the same.
        dtype: A floating point dtype, or its name such as "bf16". Only floats are cast.
        skip: Selectors for what stays unchanged. They match the paths that `ferry.audit` prints.
        non_blocking: If True, copies may be asynchronous, as in `Tensor.to`.
    """
    request, selectors = _request(device_or_dtype, dtype, non_blocking), selector_list(skip)
    layers = PlainLayers(request)
    with (
        collector_paused(),
        walk_with_skipped(obj, selectors, layers) as (walk, skipped),
        Mover(request) as mover,
    ):
        try:
            if not request.is_empty:
                mover.call_hooks(mover.run(walk, skipped, layers))
        except BaseException:
            mover.changes.undo()  # The Mover tries again, in case a second Ctrl-C keeps this from starting.
            raise
        moved: T = mover.changes.current(obj)
        return moved


def _request(
    device: Device | torch.dtype | None, dtype: torch.dtype | str | None, non_blocking: bool
) -> Request:
    if isinstance(device, str):
        with contextlib.suppress(ArgumentError):
            device = _named_dtype(device)
    if isinstance(dtype, str):
        dtype = _named_dtype(dtype)
    if isinstance(device, torch.dtype):
        if dtype is not None:
            raise ArgumentError(
                f"Both {device} and {dtype} were given as the dtype.",
                remedy="Give a device first, or one dtype.",
            )
        device, dtype = None, device
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise ArgumentError(
            f"{dtype!r} is not a floating point dtype.", remedy="Only floats are cast, as to torch.bfloat16."
        )
    return Request(None if device is None else _checked_device(device), dtype, non_blocking)


def _named_dtype(typed: str) -> torch.dtype:
    name = _core.parse_dtype(typed)
    if isinstance(dtype := getattr(torch, name, None), torch.dtype):
        return dtype
    raise ArgumentError(f"PyTorch {torch.__version__} has no dtype {name}.", remedy="Update PyTorch.")


def _checked_device(device: Device) -> torch.device:
    """Checks that the host has the device, and returns it with its index, as a tensor on it would."""
    tag = device_tag(device)
    if host.is_accelerator(tag) and not host.describe().has(tag):
        present = ", ".join(["cpu", *host.all_accelerators()])
        raise DeviceError(f"Nothing was moved, because this host has no {tag}.", remedy=f"It has {present}.")
    return torch.empty(0, device=tag).device
