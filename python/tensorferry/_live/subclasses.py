"""Moves a tensor subclass that has its own way of moving, such as a DTensor or a quantized weight."""

import contextlib
from typing import Any

import torch

from tensorferry._errors import Error
from tensorferry._live.changes import Changes
from tensorferry._live.containers import slots_of
from tensorferry._live.conversion import Request
from tensorferry._torch import compat


def convert_subclass(tensor: torch.Tensor, request: Request) -> torch.Tensor:
    """Returns what the tensor's own `to` makes of it, with the attributes that this has dropped."""
    new = request.apply(tensor)
    if type(new) is torch.Tensor and not compat.is_wrapper(tensor):
        new = new.as_subclass(type(tensor))
    if new is not tensor and type(new) is type(tensor):
        for name in vars(tensor).keys() - vars(new).keys():
            value = vars(tensor)[name]
            vars(new)[name] = request.apply(value) if isinstance(value, torch.Tensor) else value
    return new


def parts_left_behind(old: torch.Tensor, new: torch.Tensor) -> list[str]:
    """Returns the names of the inner tensors that the subclass's `to` left on its old device."""
    if old.device == new.device:
        return []
    parts = _state_of(new).items()
    return [name for name, part in parts if isinstance(part, torch.Tensor) and part.device == old.device]


def adopt_state(tensor: torch.Tensor, new: torch.Tensor, path: str, changes: Changes) -> None:
    """Gives a tensor that keeps its identity the attributes and slots of its moved copy."""
    if compat.is_wrapper(tensor) and type(new) is not type(tensor):
        raise Error(
            f"Nothing was moved, because {path} is a {type(tensor).__name__}, and its own `to` turns it into "
            f"a {type(new).__name__}, which cannot take its place.",
            remedy="Exempt it with skip=, or move the model before making it.",
        )
    changes.snapshot_attributes(tensor)
    vars(tensor).update(vars(new))
    for slot in slots_of(type(new)):
        with contextlib.suppress(AttributeError):
            slot.__set__(tensor, slot.__get__(new))


def _state_of(tensor: torch.Tensor) -> dict[str, Any]:
    slots = {slot.__name__: getattr(tensor, slot.__name__, None) for slot in slots_of(type(tensor))}
    return vars(tensor) | slots
