"""Carries out a plan. Every new value is made before any tensor is touched."""

from functools import partial

import torch

from tensorferry._live.changes import Changes
from tensorferry._live.conversion import Job, batches, convert, storage_id
from tensorferry._live.plan import Plan, is_trainable_leaf
from tensorferry._live.walk import Walk
from tensorferry._torch import compat


def move_tensors(walk: Walk, plan: Plan, changes: Changes) -> None:
    jobs = [(node.obj, request) for node, request in plan.requests.items()]
    jobs += [(tensor, plan.request) for tensor in _bases_outside(walk, plan)]
    leaves = {id(tensor): (tensor, tensor.grad) for tensor, _ in jobs if is_trainable_leaf(tensor)}
    values: dict[int, torch.Tensor] = {}
    try:
        with torch.inference_mode(False), torch.no_grad():
            for batch in batches(jobs):
                values.update(_converted(walk, batch))
            for identity, (leaf, _) in leaves.items():
                changes.set_data(leaf, values[identity])
            others = [node for node in plan.requests if id(node.obj) not in leaves]
            changes.replace({n: _replacement(n.obj, values[id(n.obj)], plan.bases.get(n)) for n in others})
            for leaf, grad in leaves.values():
                if grad is not None:  # A gradient has to match its parameter, whatever the plan says.
                    moved = plan.request.apply(changes.current(grad))
                    changes.assign(partial(setattr, leaf, "grad"), None, moved)
    finally:
        values.clear()  # An out-of-memory traceback must not keep the finished copies alive.


def _bases_outside(walk: Walk, plan: Plan) -> list[torch.Tensor]:
    """Returns the bases of views that the walk did not find. They have to move with their views."""
    return list({id(base): base for base in plan.bases.values() if walk.find(base) is None}.values())


def _converted(walk: Walk, batch: list[Job]) -> dict[int, torch.Tensor]:
    try:
        return {id(tensor): new for (tensor, _), new in zip(batch, convert(batch), strict=True)}
    except Exception as error:
        node = walk.find(batch[0][0])
        error.add_note(f"tensorferry could not move {node.preferred.path if node else 'the base of a view'}.")
        raise


def _replacement(old: torch.Tensor, values: torch.Tensor, base: torch.Tensor | None) -> torch.Tensor:
    """Builds the replacement of a tensor that need not keep its identity. `base` has been moved already."""
    if compat.is_wrapper(old):
        return values
    new = values
    with torch.set_grad_enabled(old.grad_fn is not None):
        if base is not None and storage_id(base) == storage_id(values):
            new = base.as_strided(values.shape, values.stride(), values.storage_offset())
        if type(new) is torch.Tensor and type(old) is not torch.Tensor:
            new = new.as_subclass(type(old))
    vars(new).update(vars(old) | vars(new))
    return new
