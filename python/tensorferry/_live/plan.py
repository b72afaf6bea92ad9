"""Decides what a move does to each tensor. Its errors and warnings name what cannot move properly."""

import sys
from dataclasses import dataclass, field, replace

import torch
from torch import nn

from tensorferry._errors import Error
from tensorferry._live.bookkeeping import Bookkeeping
from tensorferry._live.containers import instance_dict
from tensorferry._live.conversion import CPU, NO_CHANGE, Request, moves_itself, storage_id, views_a_storage
from tensorferry._live.walk import Link, Node, Walk
from tensorferry._loading.module_memory import was_freed
from tensorferry._torch import compat

SKIP = Request()
"""The request of a tensor that the caller has exempted. It is recognised by its identity."""


@dataclass
class Plan:
    request: Request
    requests: dict[Node, Request] = field(default_factory=dict)
    """The target of each tensor that changes."""
    bases: dict[Node, torch.Tensor] = field(default_factory=dict)
    """Maps each view of a trainable tensor to that tensor."""
    bases_outside: list[torch.Tensor] = field(default_factory=list)
    """The bases that the walk did not find. They have to move with their views."""
    sharing: list[list[torch.Tensor]] = field(default_factory=list)
    """The groups of changing tensors that view one storage."""
    freed: list[Node] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def changes_weights_of(self, module: Node, *, device: bool = False) -> bool:
        """True if a parameter or a buffer of the module changes, or with `device`, changes its device."""
        pending, seen = [module], set()
        while pending:
            for place in pending.pop().children:
                node = place.node
                if place.link is Link.SUBMODULE and node not in seen:
                    seen.add(node)
                    pending.append(node)
                elif place.link in (Link.PARAMETER, Link.BUFFER):
                    request = self.requests.get(node, NO_CHANGE)
                    if (request.without_dtype if device else request).changes(node.obj):
                        return True
        return False


def list_paths(nodes: list[Node], limit: int = 8) -> str:
    paths = ", ".join(node.preferred.path for node in nodes[:limit])
    return paths if len(nodes) <= limit else f"{paths} and {len(nodes) - limit} more"


def is_trainable_leaf(tensor: torch.Tensor) -> bool:
    """True for a tensor that some optimizer may hold, and that therefore has to keep its identity."""
    cls = type(tensor)
    if cls is nn.Parameter or (
        cls is not torch.Tensor and (isinstance(tensor, nn.Parameter) or nn.parameter.is_lazy(tensor))
    ):
        return True
    return tensor.requires_grad and tensor.is_leaf and trainable_base(tensor) is None


def trainable_base(tensor: torch.Tensor) -> torch.Tensor | None:
    """Returns the trainable tensor that this is a view of, if the view can be rebuilt from it."""
    base = compat.view_base(tensor) if views_a_storage(tensor) else None
    if base is None or not (isinstance(base, nn.Parameter) or (base.requires_grad and base.is_leaf)):
        return None
    plain = base.dtype == tensor.dtype and not tensor.is_conj() and not tensor.is_neg()
    return base if plain and views_a_storage(base) and storage_id(base) == storage_id(tensor) else None


def make_plan(
    walk: Walk,
    request: Request,
    bookkeeping: Bookkeeping,
    exceptions: dict[Node, Request],
    known_bases: dict[int, torch.Tensor],
) -> Plan:
    """Plans `request` for every tensor but the `exceptions`, which have requests of their own.

    `known_bases` maps the id of a view to its trainable base, for when that has moved already.
    """
    plan, targets = Plan(request), dict(exceptions)
    sharing: dict[int, list[Node]] = {}
    bases: dict[Node, torch.Tensor] = {}
    for node in walk.tensors:
        tensor = node.obj
        if not views_a_storage(tensor):
            continue
        if type(tensor) is not nn.Parameter and type(tensor) is not torch.Tensor and moves_itself(tensor):
            continue
        if compat.view_base(tensor) is not None:
            base = known_bases.get(id(tensor), trainable_base(tensor))
            if base is not None:
                bases[node] = base
        storage = tensor.untyped_storage()
        sharing.setdefault(getattr(storage, compat.STORAGE_IDENTITY), []).append(node)
        if storage.nbytes() == 0 and was_freed(tensor):
            plan.freed.append(node)
    _follow_parameters(walk, request, bookkeeping, bases, targets)
    for node in bookkeeping.keeps_dtype:
        targets[node] = targets.get(node, request).without_dtype
    for node in bookkeeping.keeps_device:
        targets[node] = replace(targets.get(node, request), device=None)
    for node in bookkeeping.on_host:
        returns = targets.get(node, request).device is not None and not node.obj.is_meta
        targets[node] = Request(CPU) if returns else NO_CHANGE
    for node in walk.tensors:
        if (own := targets.get(node, request)).changes(node.obj):
            plan.requests[node] = own
    plan.bases = {node: base for node, base in bases.items() if node in plan.requests}
    outside = {id(base): base for base in plan.bases.values() if walk.find(base) is None}
    plan.bases_outside = [base for base in outside.values() if request.changes(base)]
    _group_by_storage(plan, sharing)
    _warn_of_computed_values(plan)
    _warn_of_shared_arrays(plan)
    return plan


def _follow_parameters(
    walk: Walk,
    request: Request,
    bookkeeping: Bookkeeping,
    bases: dict[Node, torch.Tensor],
    targets: dict[Node, Request],
) -> None:
    """Sends optimizer state, gradients and views wherever their parameter goes, unless they are skipped."""
    if not targets:
        return
    pairs = [*bookkeeping.parameter_of.items(), *((node, walk.find(base)) for node, base in bases.items())]
    pairs += [
        (place.node, node) for node in targets for place in node.children if place.link is Link.GRADIENT
    ]
    for node, parameter in pairs:
        if parameter is None or parameter not in targets or targets.get(node) is SKIP:
            continue
        own = targets[parameter]
        device, dtype = own.device_for(parameter.obj), own.dtype_for(parameter.obj)
        # The parameter may have arrived already, or may be staying behind.
        targets[node] = (
            SKIP
            if own is SKIP
            else Request(
                device if device == request.device else None,
                dtype if dtype == request.dtype else None,
                request.non_blocking,
            )
        )


def _group_by_storage(plan: Plan, sharing: dict[int, list[Node]]) -> None:
    outside = {storage_id(base): base for base in plan.bases_outside}
    for identity, nodes in sharing.items():
        if len(nodes) == 1 and identity not in outside:
            continue
        changing = [node.obj for node in nodes if node in plan.requests]
        plan.sharing.append(changing + ([outside[identity]] if identity in outside else []))
        nodes = [node for node in nodes if node.obj.numel() > 0]
        if len({plan.requests.get(node, NO_CHANGE).sharing_key(node.obj) for node in nodes}) > 1:
            plan.warnings.append(
                f"{list_paths(nodes)} no longer share memory, because they are not all moved alike."
            )


def refuse_missing_data(plan: Plan) -> None:
    if plan.request.needs_values and (empty := [node for node in plan.requests if node.obj.is_meta]):
        raise Error(
            f"Nothing was moved, because there are no values to move in {list_paths(empty)}, on meta.",
            remedy="Fill the module with ferry.load_into or Module.to_empty "
            "first, or exempt them with skip=.",
        )
    if freed := [node for node in plan.freed if node in plan.requests]:
        raise Error(
            f"Nothing was moved, because the memory of {list_paths(freed)} has been freed, as sharding does.",
            remedy="Gather the values first, or exempt them with skip=.",
        )


def _warn_of_computed_values(plan: Plan) -> None:
    computed = [
        node
        for node in plan.requests
        if node.obj.grad_fn is not None and node not in plan.bases and not is_recomputed(node)
    ]
    if computed:
        plan.warnings.append(
            "Values that were computed from parameters cannot be rebuilt, and are now constants: "
            f"{list_paths(computed)}. Compute them in forward or in an on_move hook, or store them detached."
        )


def _warn_of_shared_arrays(plan: Plan) -> None:
    """A tensor that was made from a numpy array, or has given one, can no longer be resized."""
    if (numpy := sys.modules.get("numpy")) is None:
        return
    parted = []
    for node in plan.requests:
        tensor, holder = node.obj, node.first.holder
        if holder is None or node.first.link is not Link.ATTRIBUTE or not views_a_storage(tensor):
            continue
        if tensor.is_cpu and not (storage := tensor.untyped_storage()).resizable():
            memory = range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())
            arrays = (value for value in instance_dict(holder.obj).values() if type(value) is numpy.ndarray)
            if any(array.ctypes.data in memory for array in arrays):
                parted.append(node)
    if parted:
        plan.warnings.append(
            f"{list_paths(parted)} no longer share memory with the numpy arrays beside them. "
            "If those are written to, exempt the tensors with skip=."
        )


def is_recomputed(node: Node) -> bool:
    """True for a tensor that weight_norm, spectral_norm or pruning computes again before each forward."""
    holder, name = node.first.holder, node.first.name
    return holder is not None and holder.is_module and compat.is_recomputed(holder.obj, name)
