"""Updates `device` and `_device` attributes after a move. Other stored devices are settings, and stay."""

from typing import Any

import torch
from torch import nn

from tensorferry._live.containers import instance_dict
from tensorferry._live.conversion import Request

DEVICE_ATTRIBUTES = ("device", "_device")


def device_attributes(obj: object, request: Request) -> dict[str, Any]:
    """Returns the new value of each attribute that records the object's device or dtype."""
    fields = instance_dict(obj)
    updates: dict[str, Any] = {}
    for name in DEVICE_ATTRIBUTES:
        old = dict.get(fields, name)
        if old is not None and request.device is not None and _is_outdated(old, request.device):
            updates[name] = str(request.device) if isinstance(old, str) else request.device
    # A Lightning module stores its dtype in `_dtype`, next to `_device`.
    stores_dtype = "_device" in fields and isinstance(dict.get(fields, "_dtype"), torch.dtype)
    if request.dtype is not None and stores_dtype and isinstance(obj, nn.Module):
        updates["_dtype"] = request.dtype
    return updates


def _is_outdated(value: object, device: torch.device) -> bool:
    if not isinstance(value, torch.device | str):
        return False
    try:
        stored = torch.device(value)
    except RuntimeError:
        return False
    # Code compares a bare "cuda" with that string, or passes it to autocast, so it stays while it is right.
    is_bare = stored.index is None and stored.type == device.type
    return not is_bare or torch.empty(0, device=stored).device != device
