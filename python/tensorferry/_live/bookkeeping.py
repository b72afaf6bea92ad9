"""The tensors that do not simply go where the weights go: optimizer state, and the host's own records."""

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
    settings: set[Node] = field(default_factory=set)  # An optimizer's, such as a learning rate.
    parameter_of: dict[Node, Node | None] = field(default_factory=dict)  # For optimizer state.


def find_bookkeeping(walk: Walk) -> Bookkeeping:
    found = Bookkeeping()
    for state, groups in _optimizers(walk):
        for group in groups:
            _note_group(walk, group, state, found)
    for node in walk.nodes:
        cls = type(node.obj)
        if issubclass(cls, torch.optim.lr_scheduler.LRScheduler):
            for name in ("base_lrs", "_last_lr"):
                for rate in _tensors(walk, instance_dict(node.obj).get(name)):
                    found.settings.add(rate)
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


def _optimizers(walk: Walk) -> Iterator[tuple[dict[Any, Any], list[dict[str, Any]]]]:
    """The state and the groups of each optimizer, and of each optimizer's state dict."""
    for node in walk.nodes:
        if issubclass(type(node.obj), (dict, torch.optim.Optimizer)):
            fields = node.obj if isinstance(node.obj, dict) else instance_dict(node.obj)
            state, groups = dict.get(fields, "state"), dict.get(fields, "param_groups")
            if isinstance(state, dict) and isinstance(groups, list) and all(map(_is_group, groups)):
                yield state, groups


def _is_group(group: object) -> bool:
    return isinstance(group, dict) and isinstance(group.get("params"), list)


def _note_group(walk: Walk, group: dict[str, Any], state: dict[Any, Any], found: Bookkeeping) -> None:
    for name in group.keys() - {"params"}:
        for setting in _tensors(walk, group[name]):
            found.settings.add(setting)
            _note_scalar(setting, found, stays=not group.get("capturable"))
    on_device = group.get("fused") or group.get("capturable")
    for parameter in group["params"]:
        if not isinstance(values := state.get(parameter), dict):
            continue
        for name, value in values.items():
            for node in _tensors(walk, value):
                found.parameter_of[node] = walk.find(parameter)
                if name in _SCALARS and node.obj.numel() == 1:
                    _note_scalar(node, found, stays=name in _HOST_SCALARS and not on_device)


def number_optimizer_state(walk: Walk) -> None:
    """Names a parameter's state by the parameter's number, as the state dict does."""
    for state, groups in _optimizers(walk):
        parameters = [parameter for group in groups for parameter in group["params"]]
        numbers = {id(state[key]): number for number, key in enumerate(parameters) if key in state}
        holder = walk.find(state)
        for place in holder.children if holder else ():
            if isinstance(place.name, tuple) and id(place.node.obj) in numbers:
                place.name = numbers[id(place.node.obj)]


def _is_rng_state(node: Node) -> bool:
    tensor = node.obj
    if tensor.dtype != torch.uint8 or not tensor.is_cpu or tensor.dim() != 1:
        return False
    return len(tensor) == _CPU_RNG_BYTES or _RNG_NAME.search(node.first.path) is not None
