"""Tracks the device, dtype and hooks of a Movable or hooked module, which may have no tensors to ask."""

import itertools
from typing import Any

import torch
from torch import nn

from tensorferry._live.conversion import Request

DEVICE, DTYPE, HOOKS = "_ferry_device", "_ferry_dtype", "_ferry_hooks"
"""The attributes of a Movable or hooked module. Pickled modules hold them, so their names are fixed."""


def has_move_hooks(obj: object) -> bool:
    """True for a Movable, and for a module that has hooks."""
    return issubclass(type(obj), nn.Module) and DEVICE in vars(obj)


def attributes_after(request: Request) -> dict[str, object]:
    both = (DEVICE, request.device), (DTYPE, request.dtype)
    return {name: value for name, value in both if value is not None}


def store_placement(module: object, request: Request) -> None:
    vars(module).update(attributes_after(request))


def device_of(module: nn.Module) -> torch.device:
    for tensor in itertools.chain(module.parameters(), module.buffers()):
        return tensor.device
    stored: torch.device = getattr(module, DEVICE)
    return stored


def dtype_of(module: nn.Module) -> torch.dtype:
    for tensor in itertools.chain(module.parameters(), module.buffers()):
        if tensor.dtype.is_floating_point:
            return tensor.dtype
    stored: torch.dtype = getattr(module, DTYPE)
    return stored


def is_listening(module: Any) -> bool:
    """False for a Movable with no hook but the `on_move` that it inherits, which does nothing."""
    inherited = getattr(type(module), "_ferry_idle_hook", None)
    return (
        inherited is None
        or HOOKS in vars(module)
        or getattr(module.on_move, "__func__", None) is not inherited
    )


def call_hooks(module: Any, move: object) -> None:
    if getattr(type(module), "_ferry_idle_hook", None):
        module.on_move(move)
    for hook in list(vars(module).get(HOOKS, ())):
        hook(module, move)
