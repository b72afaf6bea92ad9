"""Finds the live tensors that do not simply follow the weights, such as step counters and RNG state.

The rule is the engine's, in src/inventory/bookkeeping.h. This module only tells it what holds each tensor.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from tensorferry._core import Holder, Treatment, treatment_of
from tensorferry._live.containers import instance_dict
from tensorferry._live.walk import Node, Walk
from tensorferry._torch import compat

_Fields: TypeAlias = dict[Any, Any]
_LABELS = (torch.device, torch.dtype, str)


class _Optimizer(NamedTuple):
    """The parts of an optimizer, or of its state dict."""

    state: _Fields
    groups: list[_Fields]
    defaults: Any
    is_custom: bool  # PyTorch's own optimizers keep their state in the dtype of its parameter.


@dataclass
class Bookkeeping:
    on_host: set[Node] = field(default_factory=set)
    """The tensors that belong on the CPU, and are not cast."""
    keeps_dtype: set[Node] = field(default_factory=set)
    """The tensors that are moved, but not cast."""
    keeps_device: set[Node] = field(default_factory=set)
    """The entries of a cache that has one for each device."""
    precise: set[Node] = field(default_factory=set)
    """The optimizer state that may be more precise than its parameter on purpose, such as master weights."""
    settings: set[Node] = field(default_factory=set)
    """The settings in the state dict of an optimizer or a scheduler, such as a learning rate."""
    parameter_of: dict[Node, Node | None] = field(default_factory=dict)
    """Maps each tensor of optimizer state to its parameter, or to None if the walk did not find that."""

    def classify(self, node: Node, holder: Holder, name: object, group: _Fields | None = None) -> bool:
        """Records the engine's answer, and returns whether the tensor is bookkeeping.

        `group` is the optimizer's parameter group that the tensor belongs to, if any.
        """
        tensor = node.obj
        if nn.parameter.is_lazy(tensor) or tensor.is_nested:
            return False
        is_uint8 = tensor.dtype is torch.uint8
        # RNG state may be named anywhere along its path. Paths are too slow to build for every tensor.
        name = node.first.path if is_uint8 and tensor.dim() == 1 else name
        treatment = treatment_of(
            holder=holder,
            name=name if isinstance(name, str) else "",
            elements=tensor.numel(),
            dimensions=tensor.dim(),
            is_uint8=is_uint8,
            on_cpu=tensor.is_cpu,
            fused=bool(group and group.get("fused")),
            capturable=bool(group and group.get("capturable")),
        )
        if treatment is Treatment.FOLLOWS_WEIGHTS:
            return False
        (self.on_host if treatment is Treatment.STAYS_ON_HOST else self.keeps_dtype).add(node)
        return True


def find_bookkeeping(walk: Walk) -> Bookkeeping:
    found = Bookkeeping()
    for optimizer in _optimizers(walk):
        _classify_optimizer(walk, optimizer, found)
    for node in walk.others:
        cls = type(node.obj)
        if issubclass(cls, torch.optim.lr_scheduler.LRScheduler):
            _classify_scheduler(walk, instance_dict(node.obj), found)
        elif issubclass(cls, dict) and compat.is_scheduler_state(node.obj):
            _classify_scheduler(walk, node.obj, found)
        elif issubclass(cls, PackedSequence):
            for sizes in _tensors(walk, node.obj.batch_sizes):
                found.classify(sizes, Holder.HOST_DATA, "batch_sizes")
        elif issubclass(cls, dict) and node.module is not None and node.children:
            _classify_cache(walk, node.obj, found)
    for node in walk.tensors:
        # Elsewhere only RNG state is bookkeeping, so most tensors need no question to the engine.
        if node.obj.dtype is torch.uint8 and not issubclass(type(node.obj), nn.Parameter):
            in_module = node.module is not None or node.preferred.is_registered
            found.classify(node, Holder.MODULE if in_module else Holder.OTHER, node.first.name)
    return found


def number_optimizer_state(walk: Walk) -> None:
    """Renames each parameter's state in the walk to the parameter's number, which its state dict uses too."""
    for state, groups, *_ in _optimizers(walk):
        parameters = [parameter for group in groups for parameter in group["params"]]
        numbers = {id(state[key]): number for number, key in enumerate(parameters) if key in state}
        holder = walk.find(state)
        for place in holder.children if holder else ():
            if isinstance(place.name, tuple) and id(place.node.obj) in numbers:
                place.name = numbers[id(place.node.obj)]


def _optimizers(walk: Walk) -> Iterator[_Optimizer]:
    for node in walk.others:
        if issubclass(type(node.obj), (dict, torch.optim.Optimizer)):
            fields = node.obj if isinstance(node.obj, dict) else instance_dict(node.obj)
            state, groups = dict.get(fields, "state"), dict.get(fields, "param_groups")
            if isinstance(state, dict) and isinstance(groups, list) and all(map(_is_group, groups)):
                step = getattr(type(node.obj), "step", torch.optim.SGD.step)
                is_custom = not str(step.__module__).startswith("torch.optim.")
                yield _Optimizer(state, groups, dict.get(fields, "defaults"), is_custom)


def _is_group(group: object) -> bool:
    return isinstance(group, dict) and isinstance(group.get("params"), list)


def _classify_optimizer(walk: Walk, optimizer: _Optimizer, found: Bookkeeping) -> None:
    for group in optimizer.groups:
        for name, node in _named_tensors(walk, {key: group[key] for key in group.keys() - {"params"}}):
            found.settings.add(node)
            found.classify(node, Holder.OPTIMIZER_SETTINGS, name, group)
        for parameter in group["params"]:
            for name, node in _named_tensors(walk, optimizer.state.get(parameter)):
                found.parameter_of[node] = walk.find(parameter)
                is_bookkeeping = found.classify(node, Holder.OPTIMIZER_STATE, name, group)
                if optimizer.is_custom and not is_bookkeeping and _is_precise(node.obj, name, parameter):
                    found.precise.add(node)
    for name, node in _named_tensors(walk, optimizer.defaults):
        if node not in found.settings:  # A group that shares the tensor has decided already.
            found.classify(node, Holder.OPTIMIZER_SETTINGS, name, optimizer.defaults)


def _is_precise(state: torch.Tensor, name: object, parameter: torch.Tensor) -> bool:
    is_counter = state.dim() == 0 and parameter.dim() > 0
    return is_counter or state.itemsize > parameter.itemsize or (isinstance(name, str) and "master" in name)


def _classify_cache(walk: Walk, cache: _Fields, found: Bookkeeping) -> None:
    """An entry that is filed under its own device or dtype would be found under the wrong one if it moved."""
    for key, value in dict.items(cache):
        if type(key) is str and key != "cpu" and ":" not in key:
            continue
        labels = [part for part in (key if type(key) is tuple else [key]) if type(part) in _LABELS]
        for node in _tensors(walk, value) if labels else ():
            if node.obj.device in labels or str(node.obj.device) in labels:
                found.keeps_device.add(node)
            if node.obj.dtype in labels:
                found.keeps_dtype.add(node)


def _classify_scheduler(walk: Walk, scheduler: _Fields, found: Bookkeeping) -> None:
    # A state dict does not lead to its optimizer, which may be capturable and need the rates on the device.
    groups = instance_dict(dict.get(scheduler, "optimizer")).get("param_groups", [{"capturable": True}])
    capturable = next((group for group in groups if group.get("capturable")), None)
    for name, node in _named_tensors(walk, scheduler):
        if found.classify(node, Holder.SCHEDULER, name, capturable):
            found.settings.add(node)


def _named_tensors(walk: Walk, fields: object) -> Iterator[tuple[object, Node]]:
    """Yields the tensors among a dict's values, each with its key. Anything but a dict has none."""
    for name, value in dict.items(fields) if isinstance(fields, dict) else ():
        for node in _tensors(walk, value):
            yield name, node


def _tensors(walk: Walk, value: object) -> Iterator[Node]:
    """Yields the value's node if it is a tensor, or the nodes of its tensors if it is a list or a tuple."""
    for item in value if isinstance(value, list | tuple) else [value]:
        if isinstance(item, torch.Tensor) and (node := walk.find(item)) is not None:
            yield node
