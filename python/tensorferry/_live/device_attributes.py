"""Updates `device` and `_device` attributes after a move. Other stored devices are settings, and stay."""

from functools import partial

import torch
from torch import nn

from tensorferry._live.changes import Changes
from tensorferry._live.containers import instance_dict
from tensorferry._live.conversion import Request


def update_device_attributes(obj: object, request: Request, changes: Changes) -> None:
    fields = instance_dict(obj)
    if not fields or issubclass(type(obj), torch.Tensor):
        return
    updates: dict[str, object] = {}
    for name in ("device", "_device"):
        old = dict.get(fields, name)
        if request.device is not None and _names_a_device(old):
            updates[name] = str(request.device) if isinstance(old, str) else request.device
    # A Lightning module stores its dtype in `_dtype`, next to `_device`.
    stores_dtype = "_device" in fields and isinstance(dict.get(fields, "_dtype"), torch.dtype)
    if request.dtype is not None and stores_dtype and isinstance(obj, nn.Module):
        updates["_dtype"] = request.dtype
    for name, new in updates.items():
        changes.assign(partial(dict.__setitem__, fields, name), fields[name], new)


def _names_a_device(value: object) -> bool:
    if not isinstance(value, torch.device | str):
        return False
    try:
        torch.device(value)
    except RuntimeError:
        return False
    return True
