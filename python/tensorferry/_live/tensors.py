"""Carries out a plan. Every new value is made before any tensor is touched."""

from functools import partial

import torch
from torch import nn

from tensorferry._errors import warn
from tensorferry._live import subclasses
from tensorferry._live.changes import Changes
from tensorferry._live.conversion import Request, autograd_off, moves_itself, storage_id, views_a_storage
from tensorferry._live.plan import Plan, is_trainable_leaf
from tensorferry._live.views import convert_views
from tensorferry._live.walk import Node
from tensorferry._torch import compat

_PLAIN = (torch.Tensor, nn.Parameter)


class Converter:
    """Makes the new values for one move. An object's own code and the move get the same ones.

    Call its methods under `torch.no_grad`.
    """

    def __init__(self) -> None:
        # This maps a tensor's id to all that share its storage, each with a view of the values it has now.
        self._sharers: dict[int, list[tuple[torch.Tensor, torch.Tensor]]] = {}
        # An entry holds the old tensor as well as its values, which stops the id from being reused.
        self._values: dict[tuple[object, ...], tuple[torch.Tensor, torch.Tensor]] = {}

    def expect(self, plan: Plan) -> None:
        """Learns which tensors share a storage. Call it before any of them changes."""
        with compat.subclasses_disabled():
            for tensors in plan.sharing:
                sharers = [(tensor, tensor.detach()) for tensor in tensors]
                for tensor in tensors:
                    self._sharers.setdefault(id(tensor), sharers)

    def clear(self) -> None:
        self._sharers.clear()
        self._values.clear()

    def remembered(self, tensor: torch.Tensor, request: Request) -> torch.Tensor:
        """Does what `convert` does, and returns the same object when it is asked again."""
        values = self.convert(tensor, request)
        self._values[_key(tensor, request)] = tensor, values
        return values

    def convert(self, tensor: torch.Tensor, request: Request) -> torch.Tensor:
        if self._values and (known := self._values.get(_key(tensor, request))) is not None:
            return known[1]
        if type(tensor) in _PLAIN and id(tensor) not in self._sharers:
            is_simple = tensor.layout is not torch.strided or tensor.is_contiguous()
            if is_simple or not views_a_storage(tensor):
                return request.apply(tensor)
        if nn.parameter.is_lazy(tensor):
            return request.apply(tensor.data)
        if moves_itself(tensor):
            return subclasses.convert_subclass(tensor, request)
        if not views_a_storage(tensor):
            return request.apply(tensor).detach()
        with compat.subclasses_disabled():
            sharers = self._sharers.get(id(tensor)) or [(tensor, tensor.detach())]
            key = request.sharing_key(tensor)
            batch = {id(old): (old, source) for old, source in sharers if request.sharing_key(source) == key}
            moved = convert_views([source for _, source in batch.values()], request)
            for (old, source), values in zip(batch.values(), moved, strict=True):
                self._values[id(old), request.device_for(source), request.dtype_for(source)] = old, values
            return self._values[_key(tensor, request)][1]


def _key(tensor: torch.Tensor, request: Request) -> tuple[object, ...]:
    return id(tensor), request.device_for(tensor), request.dtype_for(tensor)


def move_tensors(plan: Plan, converter: Converter, changes: Changes) -> None:
    values: dict[Node, torch.Tensor] = {}
    outside: list[tuple[torch.Tensor, torch.Tensor]] = []
    try:
        with autograd_off():
            _convert_all(plan, converter, values)
            outside += [(base, converter.convert(base, plan.request)) for base in plan.bases_outside]
            _put_in_place(plan, values, outside, changes)
    finally:  # An out-of-memory traceback must not keep the finished copies alive.
        values.clear()
        outside.clear()
        converter.clear()


def _convert_all(plan: Plan, converter: Converter, values: dict[Node, torch.Tensor]) -> None:
    for node, request in plan.requests.items():
        try:
            values[node] = converter.convert(node.obj, request)
        except Exception as error:
            error.add_note(f"tensorferry could not move {node.preferred.path}.")
            raise


def _put_in_place(
    plan: Plan,
    values: dict[Node, torch.Tensor],
    outside: list[tuple[torch.Tensor, torch.Tensor]],
    changes: Changes,
) -> None:
    others: list[Node] = []
    gradients = [(base, base.grad) for base, _ in outside if base.grad is not None]
    for base, new in outside:
        changes.set_data(base, new)
    for node, new in values.items():
        tensor = node.obj
        is_special = type(tensor) not in _PLAIN and moves_itself(tensor)
        if is_special and (left := subclasses.parts_left_behind(tensor, new)):
            paths = ", ".join(f"{node.preferred.path}/{name}" for name in left)
            warn([f"{type(tensor).__name__}'s own `to` leaves {paths} on {tensor.device}."])
        if new is tensor:
            continue
        if node in plan.bases or not is_trainable_leaf(tensor):
            others.append(node)
            continue
        if tensor.grad is not None:
            gradients.append((tensor, tensor.grad))
        changes.set_data(tensor, new)
        if is_special:
            subclasses.adopt_state(tensor, new, node.preferred.path, changes)
    changes.replace({node: replacement(node.obj, values[node], plan.bases.get(node)) for node in others})
    for leaf, grad in gradients:  # A gradient has to match its parameter, whatever the plan says.
        moved = Request(leaf.device, plan.request.dtype and leaf.dtype).apply(changes.current(grad))
        changes.assign(partial(setattr, leaf, "grad"), None, moved)


def replacement(old: torch.Tensor, values: torch.Tensor, base: torch.Tensor | None = None) -> torch.Tensor:
    """Builds the replacement of a tensor that need not keep its identity. `base` has been moved already."""
    if (type(old) is torch.Tensor and base is None and not old.__dict__) or moves_itself(old):
        return values
    new = values
    if base is not None and storage_id(base) == storage_id(values):
        with torch.set_grad_enabled(old.grad_fn is not None):
            new = base.as_strided(values.shape, values.stride(), values.storage_offset())
    if type(new) is torch.Tensor and type(old) is not torch.Tensor:
        with torch.set_grad_enabled(old.grad_fn is not None):
            new = new.as_subclass(type(old))
    vars(new).update(vars(old) | vars(new))
    return new
