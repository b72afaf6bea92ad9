"""The tensors that do not simply go where the weights go: optimizer state, and what the host keeps track of."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from tensorferry._live.containers import instance_dict
from tensorferry._live.walk import Node, Walk

_RNG_NAME = re.compile(r"(?<![a-z])(rng|random_?states?|gen(erator)?_states?)(?![a-z])", re.IGNORECASE)
_CPU_RNG_BYTES = len(torch.Generator().get_state())

# An optimizer's scalars have a dtype of their own. The first two live on the CPU unless the step runs wholly
# on the device, since reading them would otherwise wait for it.
_HOST_SCALARS = ("step", "mu_product")
_SCALARS = (*_HOST_SCALARS, "eta", "mu")


@dataclass
class Bookkeeping:
    on_host: set[Node] = field(default_factory=set)  # Neither moved nor cast.
    uncast: set[Node] = field(default_factory=set)
    parameter_of: dict[Node, Node | None] = field(default_factory=dict)  # For optimizer state.


def find_bookkeeping(walk: Walk) -> Bookkeeping:
    found = Bookkeeping()
    for node in walk.nodes:
        cls = type(node.obj)
        if issubclass(cls, torch.optim.Optimizer | dict):
            _note_optimizer(walk, node.obj if issubclass(cls, dict) else instance_dict(node.obj), found)
        elif issubclass(cls, torch.optim.lr_scheduler.LRScheduler):
            for name in ("base_lrs", "_last_lr"):
                for rate in _tensors(walk, instance_dict(node.obj).get(name)):
                    _note_scalar(rate, found, stays=not _is_capturable(node.obj))
        elif issubclass(cls, PackedSequence):
            found.on_host.update(_tensors(walk, node.obj.batch_sizes))
    found.on_host.update(node for node in walk.tensors if _is_rng_state(node))
    return found


def _is_capturable(scheduler: object) -> bool:
    groups = instance_dict(instance_dict(scheduler).get("optimizer")).get("param_groups", ())
    return any(group.get("capturable") for group in groups)


def _tensors(walk: Walk, value: object) -> Iterator[Node]:
    """The tensor, or those in a list."""
    for item in value if isinstance(value, list | tuple) else [value]:
        if isinstance(item, torch.Tensor) and (node := walk.find(item)) is not None:
            yield node


def _note_scalar(node: Node, found: Bookkeeping, *, stays: bool) -> None:
    (found.on_host if stays and node.obj.is_cpu else found.uncast).add(node)


def _note_optimizer(walk: Walk, fields: dict[Any, Any], found: Bookkeeping) -> None:
    """`fields` are an optimizer's attributes, or perhaps its state dict, which has the same layout."""
    state, groups = dict.get(fields, "state"), dict.get(fields, "param_groups")
    if (
        not isinstance(state, dict)
        or not isinstance(groups, list)
        or not all(isinstance(g, dict) for g in groups)
    ):
        return
    indices: dict[int, int] = {}
    for group in groups:
        for name, value in group.items():
            for setting in _tensors(walk, value) if name != "params" else ():
                _note_scalar(setting, found, stays=not group.get("capturable"))
        on_device = group.get("fused") or group.get("capturable")
        for parameter in group.get("params", ()):
            values = state.get(parameter)
            indices[id(values) if values else id(parameter)] = len(indices)
            for name, value in values.items() if isinstance(values, dict) else ():
                for node in _tensors(walk, value):
                    found.parameter_of[node] = walk.find(parameter)
                    if name in _SCALARS and node.obj.numel() == 1:
                        _note_scalar(node, found, stays=name in _HOST_SCALARS and not on_device)
    # As in the state dict, a parameter's state goes by the parameter's number.
    for place in holder.children if (holder := walk.find(state)) else ():
        if (
            isinstance(place.name, tuple)
            and id(place.node.obj) in indices
            and isinstance(place.node.obj, dict)
        ):
            place.name = indices[id(place.node.obj)]


def _is_rng_state(node: Node) -> bool:
    tensor = node.obj
    if tensor.dtype != torch.uint8 or not tensor.is_cpu or tensor.dim() != 1:
        return False
    return len(tensor) == _CPU_RNG_BYTES or _RNG_NAME.search(node.first.path) is not None
