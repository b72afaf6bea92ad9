"""Chooses what happens to the tensors that may be where they are, or as precise as they are, on purpose.

Where that cannot be told, the choice is the one that changes no result silently, and a warning names it.
"""

import dataclasses
import types
from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.distributions import Distribution, Transform
from torch.utils.weak import WeakIdKeyDictionary

from tensorferry._live import placement
from tensorferry._live.authority import Scope
from tensorferry._live.bookkeeping import Bookkeeping
from tensorferry._live.conversion import Request, views_a_storage
from tensorferry._live.own_way import accumulators_of, own_way
from tensorferry._live.plan import is_recomputed, list_paths, trainable_base
from tensorferry._live.walk import Link, Node
from tensorferry._loading.module_memory import was_freed

_PLAIN_HOLDERS = (list, set, frozenset, deque, types.SimpleNamespace, torch.Tensor)
_SHORTEST_SCHEDULE = 16  # Fewer values may be in order by chance.

left_on_purpose: Any = WeakIdKeyDictionary()
"""The storages that an owner's code, and the objects that a registered mover, were seen to leave behind.

`audit` runs no such code, so this is how it knows. It maps each storage to the name of that code.
"""


@dataclass
class Leftovers:
    requests: dict[Node, Request] = field(default_factory=dict)
    """The tensors that do not simply get the move's request."""
    left: dict[str, list[Node]] = field(default_factory=lambda: defaultdict(list))
    """The tensors that may have been forgotten, by the code that left them."""
    uncast: list[Node] = field(default_factory=list)
    rounded: list[Node] = field(default_factory=list)

    def judge_claimed(self, node: Node, scope: Scope) -> None:
        """Judges a tensor that an owner speaks for. It gets only what the owner could not be asked for."""
        assert scope.speaker is not None
        tensor, owner, request = node.obj, scope.speaker.obj, scope.unasked
        is_weight = any(place.link in (Link.PARAMETER, Link.BUFFER) for place in node.places)
        if request.narrows(tensor) and not (is_weight or is_batch(owner) or _is_safe(tensor, request)):
            request = request.without_dtype
            self.uncast.append(node)
        self.requests[node] = request

    def judge_forgotten(self, node: Node, scope: Scope, bookkeeping: Bookkeeping) -> None:
        """Judges a tensor that no owner speaks for. A cast is the only thing that can harm it silently."""
        tensor, request = node.obj, scope.request
        self.requests[node] = request
        if not request.narrows(tensor) or not _is_loose(node, bookkeeping):
            return
        if _is_expected_to_follow(node):
            keeps = tensor.numel() == 1 and _overflows(tensor, request)
        elif _is_added_to(node) or _is_double_on_purpose(node, request):
            keeps = True
        elif scope.is_inside_owner:
            keeps = not _is_safe(tensor, request)
        elif _is_exact(tensor, request):
            keeps = False
        elif not (keeps := _overflows(tensor, request) or _collapses(tensor, request)):
            self.rounded.append(node)
        if keeps:
            self.requests[node] = request.without_dtype
            self.uncast.append(node)

    def note_if_left(
        self, node: Node, scope: Scope, planned: Request, request: Request, *, was_handled: bool
    ) -> None:
        """Remembers and reports a claimed tensor that will not be where the move was asked to put it.

        `was_handled` is true if the owner's code made the tensor, or converted it.
        """
        assert scope.speaker is not None
        tensor, code = node.obj, str(own_way(scope.speaker.obj))
        is_behind = planned.device_for(tensor) != request.device_for(tensor)
        is_uncast = planned.dtype_for(tensor) != request.dtype_for(tensor) and scope.unasked.dtype is None
        if is_behind and views_a_storage(tensor):
            left_on_purpose[tensor.untyped_storage()] = code
        if (is_behind or is_uncast) and not (scope.is_meant or was_handled or is_recomputed(node)):
            self.left[code].append(node)

    def warnings(self, dtype: torch.dtype | None) -> list[str]:
        found = [
            f"{code} does not convert {list_paths(nodes)}, so ferry.to does not either. "
            "If that is an oversight, add them to it, or convert them in a ferry.register_mover function."
            for code, nodes in self.left.items()
        ]
        if self.uncast:
            found.append(
                f"{list_paths(self.uncast)} kept their dtype, because {dtype} may be too coarse for them and "
                "their holder does not cast them itself. To cast one, assign the result of its own `to`."
            )
        if self.rounded:
            found.append(
                f"{list_paths(self.rounded)} lost precision as {dtype}. Module.to does not cast plain "
                "attributes, so if one is precise on purpose, exempt it with skip=."
            )
        return found


def _is_loose(node: Node, bookkeeping: Bookkeeping) -> bool:
    """True for a tensor that something holds, and that is no weight and does not have to match one."""
    if node.first.holder is None or isinstance(node.obj, nn.Parameter) or is_recomputed(node):
        return False
    if issubclass(type(node.first.holder.obj), Distribution | Transform):  # Its parts need one dtype.
        return False
    if node in bookkeeping.parameter_of or node in bookkeeping.keeps_dtype or node in bookkeeping.on_host:
        return False
    is_plain = all(place.link in (Link.ATTRIBUTE, Link.ITEM) for place in node.places)
    return is_plain and _has_values(node.obj) and trainable_base(node.obj) is None


def _is_expected_to_follow(node: Node) -> bool:
    """True for a tensor of a Movable, and for data that only batches and containers hold."""
    if node.module is not None:
        return placement.has_move_hooks(node.module.obj)
    while (holder := node.first.holder) is not None:
        if not (is_batch(holder.obj) or issubclass(type(holder.obj), _PLAIN_HOLDERS)):
            return False
        node = holder
    return True


def _is_added_to(node: Node) -> bool:
    """True for a counter or a running sum. It may be exact now, but would soon stop growing."""
    holder = node.first.holder
    if holder is None or node.first.link is not Link.ATTRIBUTE:
        return False
    cls: Any = type(holder.obj)
    return node.first.name in accumulators_of(cls)


def _is_double_on_purpose(node: Node, request: Request) -> bool:
    """True for a float64 attribute of a module whose weights are not float64, and are yet to be cast."""
    if node.obj.dtype is not torch.float64 or node.module is None:
        return False
    weight = next(nn.Module.parameters(node.module.obj), None)
    return weight is not None and weight.dtype not in (torch.float64, request.dtype)


def is_batch(owner: object) -> bool:
    """True for a mapping, a named tuple or a dataclass. Those hold data, and not tables of their own."""
    cls = type(owner)
    is_mapping = hasattr(cls, "keys") and hasattr(cls, "__getitem__")
    return is_mapping or issubclass(cls, tuple) or dataclasses.is_dataclass(cls)


def _has_values(tensor: torch.Tensor) -> bool:
    return views_a_storage(tensor) and not tensor.is_meta and not was_freed(tensor)


def _is_safe(tensor: torch.Tensor, request: Request) -> bool:
    """True if the cast changes no value. A lone number does not count, since it may be a loss scale."""
    return tensor.numel() != 1 and _has_values(tensor) and _is_exact(tensor, request)


def _is_exact(tensor: torch.Tensor, request: Request) -> bool:
    values = tensor.detach().cpu()
    return torch.equal(values.to(request.dtype_for(tensor)).to(values.dtype), values)


def _collapses(tensor: torch.Tensor, request: Request) -> bool:
    """True if the cast turns an epsilon into 0, a decay into 1, or two steps of a schedule into one."""
    values = tensor.detach().cpu().squeeze()
    if values.itemsize < 2:
        return False
    rounded = values.to(request.dtype_for(tensor)).to(values.dtype)
    if values.dim() == 0:
        return rounded.item() in (0, 1)
    if values.dim() > 1 or len(values) < _SHORTEST_SCHEDULE:
        return not rounded.any()
    steps = values.diff()
    return bool(((steps > 0).all() or (steps < 0).all()) and not rounded.diff().all())


def _overflows(tensor: torch.Tensor, request: Request) -> bool:
    values = tensor.detach().cpu()
    if values.itemsize < 2 or request.dtype_for(tensor).itemsize < 2:  # 8-bit floats have few operators.
        return False
    return bool((values.to(request.dtype_for(tensor)).isinf() & values.isfinite()).any())
