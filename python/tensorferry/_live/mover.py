"""Moves all that an object holds. Every new value is made first, so a failure leaves nothing changed."""

import contextvars
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn

from tensorferry import _compat
from tensorferry._errors import warn
from tensorferry._live import containers, own_movers, placement
from tensorferry._live.changes import Changes
from tensorferry._live.conversion import Request, convert, storage_id
from tensorferry._live.plan import Plan, is_trainable_leaf, make_plan, refuse_valueless
from tensorferry._live.walk import Node, Walk

T = TypeVar("T")

under_way: contextvars.ContextVar[frozenset[int]] = contextvars.ContextVar("under_way", default=frozenset())
"""The ids of the objects whose own code a move is running. If that code moves them again, it is not rerun."""


class Move:
    """A move that has happened. Call it to convert anything else in the same way."""

    __module__ = "tensorferry"

    def __init__(
        self, device: torch.device | None, dtype: torch.dtype | None, convert: Callable[[Any], Any]
    ) -> None:
        self.device = device
        """Where the module is now. For a registered mover, None if only the dtype changes."""
        self.dtype = dtype
        """The dtype of its floats now. For a registered mover, None if only the device changes."""
        self._convert = convert

    def __call__(self, obj: T) -> T:
        return self._convert(obj)  # type: ignore[no-any-return]

    def __repr__(self) -> str:
        return f"Move(device={self.device!r}, dtype={self.dtype!r})"


class Settled:
    """The function for a module's own `_apply`, to which the tensors that the walk saw are already right."""

    def __init__(self, request: Request, settled: set[int]) -> None:
        self._request, self._settled = request, settled

    def __call__(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if id(tensor) in self._settled else self._request.apply(tensor)


def walk_for_move(obj: object) -> Walk:
    busy = id(obj) in under_way.get()  # A registered mover may hand its own object back to the usual rules.
    return Walk(
        [(None, obj)],
        lambda cls: own_movers.registered_mover(cls) is not None and not (busy and cls is type(obj)),
    )


class Mover:
    """One move. Use it in a `with` block, which undoes everything if it fails."""

    def __init__(self, request: Request) -> None:
        self.request, self.changes = request, Changes()

    def __enter__(self) -> "Mover":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None:
            with torch.no_grad():
                self.changes.undo()
        self.changes = Changes()  # A Move that a hook has kept must not keep the old tensors alive.

    def move(self, obj: Any) -> Any:
        walk = walk_for_move(obj := self.changes.latest(obj))
        self.notify(self.run(walk, set()))
        return self.changes.latest(obj)

    def run(self, walk: Walk, staying: set[Node], left_to_caller: Iterable[Node] = ()) -> list[nn.Module]:
        """Moves all but `staying`, and returns the modules to notify, inner ones first.

        The caller runs the `_apply` of the modules `left_to_caller`.
        """
        staying = staying | self.changes.catch_up(walk.tensors)
        plan = make_plan(walk, self.request, staying)
        refuse_valueless(plan)
        warn(plan.warnings)
        self._move_tensors(walk, plan)

        busy = under_way.get()
        nodes = [node for node in walk.nodes if node not in staying and id(node.obj) not in busy]
        modules = [node for node in nodes if issubclass(type(node.obj), nn.Module)]
        token = under_way.set(busy | {id(node.obj) for node in modules})
        try:
            delegated = self._run_own_movers(nodes, plan, staying)
            self._run_apply_overrides(walk, modules, delegated | set(left_to_caller))
        finally:
            under_way.reset(token)
        for node in nodes:
            if node not in delegated:
                self._update_records(node.obj)
        return [node.obj for node in reversed(modules) if placement.listens(node.obj)]

    def notify(self, modules: list[nn.Module]) -> None:
        for module in modules:
            self.changes.guard_attributes(module)
            placement.remember(module, self.request)
            device = self.request.device or placement.device_of(module)
            move = Move(device, self.request.dtype or placement.dtype_of(module), self.move)
            token = under_way.set(under_way.get() | {id(module)})
            try:
                placement.call_hooks(module, move)
            finally:
                under_way.reset(token)

    def _move_tensors(self, walk: Walk, plan: Plan) -> None:
        # A view holds its base, so that moves too, even if nothing else here leads to it.
        outside = {id(base): base for base in plan.bases.values() if walk.find(base) is None}
        outside |= {id(base.grad): base.grad for base in outside.values() if base.grad is not None}
        jobs = [(node.obj, request) for node, request in plan.requests.items()]
        jobs += [(tensor, self.request) for tensor in outside.values()]
        with torch.inference_mode(False), torch.no_grad():
            values = convert(jobs)
            leaves = [(tensor, tensor.grad) for tensor, _ in jobs if is_trainable_leaf(tensor)]
            for tensor, _ in leaves:
                self.changes.set_data(tensor, values[id(tensor)])
            kept = {id(tensor) for tensor, _ in leaves}
            self.changes.replace(
                {
                    node: _successor(node.obj, values[id(node.obj)], plan.bases.get(node))
                    for node in plan.requests
                    if id(node.obj) not in kept
                }
            )
            for tensor, grad in leaves:
                if grad is not None:
                    moved = values[id(grad)] if id(grad) in outside else self.changes.latest(grad)
                    self.changes.assign(
                        partial(setattr, tensor, "grad"),
                        None,
                        moved if moved is not grad else self.request.apply(grad),
                    )

    def _run_own_movers(self, nodes: list[Node], plan: Plan, staying: set[Node]) -> set[Node]:
        """Returns the nodes that their own code, or that of something around them, has taken care of."""
        delegated: set[Node] = set()
        successors: dict[Node, object] = {}
        ways: dict[type, tuple[own_movers.Mover | None, bool]] = {}
        for node in nodes:
            cls = type(node.obj)
            if cls not in ways:
                ways[cls] = own_movers.registered_mover(cls), own_movers.has_own_to(cls)
            mover, has_to = ways[cls]
            if mover is None and (not has_to or node in delegated):
                continue
            inside = list(node.below())
            tensors = [
                place.node
                for inner in inside
                for place in inner.children
                if isinstance(place.node.obj, torch.Tensor)
            ]
            if mover is None and (
                not any(tensor in plan.requests for tensor in tensors)
                or not staying.isdisjoint(inside + tensors)
            ):
                continue
            obj = self.changes.latest(node.obj)
            self.changes.guard_attributes(obj)
            token = under_way.set(under_way.get() | {id(obj)})
            try:
                if mover is not None:
                    result = mover(obj, Move(self.request.device, self.request.dtype, self.move))
                else:
                    may_cast = all(tensor.obj.dtype.is_floating_point for tensor in tensors)
                    result = own_movers.call_own_to(obj, self.request, may_cast=may_cast)
            finally:
                under_way.reset(token)
            if mover is not None or self.request.device is not None:
                delegated.update(inside)
            if result is not None and result is not obj and result is not self.changes.latest(obj):
                successors[node] = result
        self.changes.replace(successors)
        return delegated

    def _run_apply_overrides(self, walk: Walk, modules: list[Node], done: set[Node]) -> None:
        """Some modules, such as RNNs and metrics, keep records that only their `_apply` brings up to date."""
        settled = None
        for node in modules:
            if node in done or not _compat.overrides_apply(node.obj):
                continue
            settled = settled or Settled(
                self.request, {id(self.changes.latest(tensor.obj)) for tensor in walk.tensors}
            )
            for inner in node.obj.modules():
                self.changes.guard_attributes(inner)
                done.add(walk.find(inner) or node)
            _compat.convert_tensors(node.obj, settled)

    def _update_records(self, obj: object) -> None:
        """`device` and `_device` attributes follow. Other stored devices are settings."""
        fields = containers.instance_dict(obj)
        if not fields or isinstance(obj, torch.Tensor):
            return
        device, dtype = self.request.device, self.request.dtype
        for name in ("device", "_device") if device is not None else ():
            if isinstance(old := dict.get(fields, name), torch.device | str) and _names_a_device(old):
                self.changes.assign(
                    partial(dict.__setitem__, fields, name),
                    old,
                    str(device) if isinstance(old, str) else device,
                )
        # Lightning reports `dtype` from its own record.
        if (
            dtype is not None
            and isinstance(obj, nn.Module)
            and "_device" in fields
            and isinstance(fields.get("_dtype"), torch.dtype)
        ):
            self.changes.assign(partial(fields.__setitem__, "_dtype"), fields["_dtype"], dtype)


def _names_a_device(value: torch.device | str) -> bool:
    try:
        torch.device(value)
    except RuntimeError:
        return False
    return True


def _successor(old: torch.Tensor, values: torch.Tensor, base: torch.Tensor | None) -> torch.Tensor:
    """The tensor that takes the place of one without an identity to keep. `base` has been moved already."""
    new = values
    if base is not None and storage_id(base) == storage_id(values):
        with torch.set_grad_enabled(old.grad_fn is not None):
            new = base.as_strided(values.shape, values.stride(), values.storage_offset())
    if type(new) is not type(old) and type(new) is torch.Tensor and not _compat.is_wrapper(old):
        new = new.as_subclass(type(old))
    if not _compat.is_wrapper(old):
        vars(new).update(vars(old) | vars(new))
    return new
