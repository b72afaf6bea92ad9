"""Decides what a move does to each tensor. Its errors and warnings name what cannot move properly."""

from collections import defaultdict
from dataclasses import dataclass, field, replace

import torch
from torch import nn

from tensorferry._errors import Error
from tensorferry._live.bookkeeping import find_bookkeeping
from tensorferry._live.conversion import Request, storage_id, views_a_storage
from tensorferry._live.walk import Link, Node, Walk
from tensorferry._loading.module_memory import was_freed
from tensorferry._torch import compat

_DISTRIBUTED_WRAPPERS = ("DistributedDataParallel", "FullyShardedDataParallel")


@dataclass
class Plan:
    request: Request
    requests: dict[Node, Request] = field(default_factory=dict)
    """The target of each tensor that changes."""
    bases: dict[Node, torch.Tensor] = field(default_factory=dict)
    """Maps each view of a trainable tensor to that tensor."""
    warnings: list[str] = field(default_factory=list)


def list_paths(nodes: list[Node], limit: int = 8) -> str:
    paths = ", ".join(node.preferred.path for node in nodes[:limit])
    return paths if len(nodes) <= limit else f"{paths} and {len(nodes) - limit} more"


def is_trainable_leaf(tensor: torch.Tensor) -> bool:
    """True for a tensor that some optimizer may hold, and that therefore has to keep its identity."""
    if isinstance(tensor, nn.Parameter) or nn.parameter.is_lazy(tensor):
        return True
    return tensor.requires_grad and tensor.is_leaf and trainable_base(tensor) is None


def trainable_base(tensor: torch.Tensor) -> torch.Tensor | None:
    """Returns the trainable tensor that this is a view of, if the view can be rebuilt from it."""
    base = compat.view_base(tensor) if views_a_storage(tensor) else None
    if base is None or not (isinstance(base, nn.Parameter) or (base.requires_grad and base.is_leaf)):
        return None
    plain = base.dtype == tensor.dtype and not tensor.is_conj() and not tensor.is_neg()
    return base if plain and views_a_storage(base) and storage_id(base) == storage_id(tensor) else None


def make_plan(walk: Walk, request: Request, skipped: set[Node]) -> Plan:
    bookkeeping = find_bookkeeping(walk)
    # State, gradients and views belong with their parameter, so they are skipped with it.
    skipped = skipped | {node for node, parameter in bookkeeping.parameter_of.items() if parameter in skipped}
    skipped |= {place.node for node in skipped for place in node.children if place.link is Link.GRADIENT}
    plan = Plan(request)
    for node in walk.tensors:
        own = replace(request, dtype=None) if node in bookkeeping.keeps_dtype else request
        if node in skipped or node in bookkeeping.on_host or not own.changes(node.obj):
            continue
        if (base := trainable_base(node.obj)) is not None:
            if walk.find(base) in skipped:
                continue
            plan.bases[node] = base
        plan.requests[node] = own
    _refuse_missing_data(plan)
    _refuse_distributed_wrappers(walk, plan)
    _warn_of_computed_values(plan)
    _warn_of_separated_views(walk, plan)
    return plan


def _refuse_missing_data(plan: Plan) -> None:
    if plan.request.needs_values and (empty := [node for node in plan.requests if node.obj.is_meta]):
        raise Error(
            f"Nothing was moved, because there are no values to move in {list_paths(empty)}, on meta.",
            remedy="Fill the module with ferry.load_into or Module.to_empty "
            "first, or exempt them with skip=.",
        )
    if freed := [node for node in plan.requests if views_a_storage(node.obj) and was_freed(node.obj)]:
        raise Error(
            f"Nothing was moved, because the memory of {list_paths(freed)} has been freed, as sharding does.",
            remedy="Gather the values first, or exempt them with skip=.",
        )


def _refuse_distributed_wrappers(walk: Walk, plan: Plan) -> None:
    for node in walk.nodes:
        if not node.is_module:
            continue
        names = [base.__name__ for base in type(node.obj).__mro__ if base.__name__ in _DISTRIBUTED_WRAPPERS]
        if names and any(walk.find(parameter) in plan.requests for parameter in node.obj.parameters()):
            raise Error(
                f"Nothing was moved, because {node.first.path} is a {names[0]}, "
                "which would silently stop synchronising gradients.",
                remedy="Move the module inside it, and then wrap that again.",
            )


def _warn_of_computed_values(plan: Plan) -> None:
    computed = [
        node
        for node in plan.requests
        if node not in plan.bases and node.obj.grad_fn is not None and not is_recomputed(node)
    ]
    if computed:
        plan.warnings.append(
            "Values that were computed from parameters cannot be rebuilt, and are now constants: "
            f"{list_paths(computed)}. Compute them in forward or in an on_move hook, or store them detached."
        )


def is_recomputed(node: Node) -> bool:
    """True for a tensor that weight_norm, spectral_norm or pruning computes again before each forward."""
    holder, name = node.first.holder, node.first.name
    return holder is not None and holder.is_module and compat.is_recomputed(holder.obj, name)


def _warn_of_separated_views(walk: Walk, plan: Plan) -> None:
    sharing: dict[int, list[Node]] = defaultdict(list)
    for node in walk.tensors:
        if views_a_storage(node.obj) and node.obj.numel() > 0:
            sharing[storage_id(node.obj)].append(node)

    for nodes in sharing.values():
        if len(nodes) > 1 and len({plan.requests.get(n, Request()).sharing_key(n.obj) for n in nodes}) > 1:
            plan.warnings.append(
                f"{list_paths(nodes)} no longer share memory, because they are not all moved alike."
            )
