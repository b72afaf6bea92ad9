"""Runs an owner's own moving code as a part of a move, so that ties hold and a failure can be undone.

The code sees the tensors as they were. When it converts one, it is given the value that the move would have
made, which keeps the tensor's aliases and views. Skipped tensors and integers are given back unchanged.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from tensorferry._live import placement
from tensorferry._live.authority import Scope
from tensorferry._live.changes import Changes, tensor_snapshot
from tensorferry._live.containers import snapshot
from tensorferry._live.conversion import (
    NO_CHANGE,
    Request,
    autograd_off,
    moves_itself,
    storage_id,
    views_a_storage,
)
from tensorferry._live.layers import PlainLayers
from tensorferry._live.move import mark_moving
from tensorferry._live.own_way import own_way
from tensorferry._live.plan import Plan, is_trainable_leaf
from tensorferry._live.tensors import Converter, replacement
from tensorferry._live.walk import Link, Node, Walk
from tensorferry._torch import compat

_CONVERSIONS = frozenset(
    getattr(torch.Tensor, name) for name in ("to", "cpu", "cuda", "half", "bfloat16", "float", "double")
)
_PROBE = torch.int16  # Hardly any code casts to this, so a probe that keeps it was not asked for a dtype.


class OwnCode:
    """The record of what owners' code has done in one move."""

    def __init__(self, converter: Converter, changes: Changes) -> None:
        self._converter, self._changes = converter, changes
        self.done: dict[int, Request] = {}
        """Maps the id of each owner that has been dealt with, and of its replacement, to its request."""
        self.ran: set[int] = set()
        """The ids among those whose code has run. The others held nothing that had to change."""
        self.converted: dict[int, torch.Tensor] = {}
        """The tensors that the code has converted, by id."""
        self.results: dict[int, tuple[torch.Tensor, Scope]] = {}
        """What those conversions gave, by id, each with the scope of the owner whose code it was."""
        self._speaking = Scope(NO_CHANGE)
        self.put_back: dict[int, Request] = {}
        """The ids of the tensors that the move has to convert after all, with what the code asked for."""
        self._stand_ins: dict[object, tuple[Node, torch.Tensor, Request]] = {}

    def run(
        self, walk: Walk, layers: PlainLayers, plan: Plan, due: dict[Node, Request], skipped: set[Node]
    ) -> bool:
        """Runs the code of the owners that are due, and returns whether any ran."""
        self.done.update({id(node.obj): request for node, request in due.items()})
        changing = _holders_of(plan.requests)
        owners = [
            node
            for node, request in due.items()
            if not request.is_empty and (node.is_module or node in changing)
        ]
        if not owners:
            return False
        inside = _reachable(owners)
        restores = {
            node: tensor_snapshot(node.obj) if node.is_tensor else snapshot(node.obj) for node in inside
        }
        for restore in restores.values():
            self._changes.on_undo(restore)
        hooked = [node.obj for node in inside if placement.has_move_hooks(node.obj)]
        mode = _Conversions(self, walk, plan, skipped)
        self._changes.on_undo(compat.leave_function_mode, mode)
        results: dict[Node, object] = {}
        wrappers = [(n.obj, dict(vars(n.obj))) for n in inside if n.is_tensor and compat.is_wrapper(n.obj)]
        with (
            layers.left_to_own_code(restores, mode, self._changes),
            mark_moving([*hooked, *(node.obj for node in owners)]),
            mode,
        ):
            for node in owners:
                result = self._call(node, due[node])
                self.ran |= {id(node.obj), id(result)}
                if result is not None and result is not node.obj:
                    results[node], self.done[id(result)] = result, due[node]
        for tensor, attributes in wrappers:  # `Module._apply` swaps a wrapper's attributes for its copy's.
            vars(tensor).update(attributes | vars(tensor))
        for node in (node for node in inside if node in skipped):
            restores[node]()
        self._changes.replace(results)
        return True

    def _call(self, owner: Node, request: Request) -> object:
        if (way := own_way(owner.obj)) is None:
            return None
        self._speaking = Scope(request, owner, way.unasked(request), is_meant=True, is_inside_owner=True)
        try:
            return way.call(owner.obj, request)
        except Exception as error:
            if owner.first.holder is not None and not hasattr(error, "__notes__"):
                path = owner.first.path
                error.add_note(f"{way} raised this for {path}. To move the rest, pass skip={path!r}.")
            raise

    def note_conversion(self, tensor: torch.Tensor, result: torch.Tensor) -> None:
        self.converted[id(tensor)] = tensor
        self.results[id(result)] = result, self._speaking

    def value_for(self, node: Node, request: Request, *, keeps_identity: bool) -> torch.Tensor:
        """Returns the result of a conversion that the code has asked for."""
        with autograd_off():
            try:
                values = self._converter.remembered(node.obj, request)
            except Exception as error:
                error.add_note(f"tensorferry could not move {node.preferred.path}.")
                raise
            if not keeps_identity:
                return replacement(node.obj, values)
            self._stand_ins[_view_key(values)] = node, (stand_in := values.detach()), request
            return stand_in

    def restore_identities(self, before: Walk, walk: Walk) -> bool:
        """Puts trainable tensors and their views back where the code stored copies. Returns True if it did.

        The move then converts them in its own way, so that optimizers and autograd still reach them.
        """
        originals: dict[Node, object] = {}
        for node in walk.tensors if self._stand_ins else ():
            tensor = node.obj
            if before.find(tensor) is not None or not views_a_storage(tensor):
                continue
            old, stand_in, request = self._stand_ins.get(_view_key(tensor), (None, None, None))
            is_stand_in = tensor is stand_in or isinstance(tensor, nn.Parameter)
            if (
                old is not None
                and request is not None
                and is_stand_in
                and not _was_only_copied(old, request, walk)
            ):
                originals[node], self.put_back[id(old.obj)] = old.obj, request
        self._stand_ins.clear()
        self._changes.replace(originals)
        return bool(originals)

    def clear(self) -> None:
        self.converted.clear()
        self.results.clear()
        self._stand_ins.clear()


class _Conversions(TorchFunctionMode):
    def __init__(self, record: OwnCode, walk: Walk, plan: Plan, skipped: set[Node]) -> None:
        super().__init__()
        self._record, self._walk, self._plan, self._skipped = record, walk, plan, skipped

    def __exit__(self, *_: object) -> None:
        compat.leave_function_mode(self)  # An interrupt in a plain layer may have left it already.

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        node = self._walk.find(args[0]) if func in _CONVERSIONS and args else None
        if (
            node is None
            or kwargs.get("copy")
            or kwargs.get("memory_format")
            or nn.parameter.is_lazy(node.obj)
        ):
            return func(*args, **kwargs)
        result = self._converted(node, func, args, kwargs)
        self._record.note_conversion(node.obj, result)
        return result

    def _converted(self, node: Node, func: Any, args: Any, kwargs: Any) -> Any:
        tensor, move = node.obj, self._plan.request
        if node in self._skipped:
            return tensor
        if moves_itself(tensor):
            return func(*args, **kwargs)
        probe = func(torch.empty(0, dtype=_PROBE, device=tensor.device), *args[1:], **kwargs)
        dtype = None if probe.dtype is _PROBE else probe.dtype
        if func is not torch.Tensor.to and not tensor.is_floating_point():  # As in `mask.float()`.
            return func(*args, **kwargs)
        is_computed = tensor.grad_fn is not None and node not in self._plan.bases
        if dtype not in (None, move.dtype, tensor.dtype) or is_computed or not views_a_storage(tensor):
            return func(*args, **kwargs)
        request = Request(probe.device, dtype, move.non_blocking)
        if not request.changes(tensor):
            return tensor
        keeps_identity = node in self._plan.bases or is_trainable_leaf(tensor)
        return self._record.value_for(node, request, keeps_identity=keeps_identity)


def _view_key(tensor: torch.Tensor) -> object:
    return storage_id(tensor), tensor.storage_offset(), tensor.shape, tensor.stride()


def _was_only_copied(node: Node, request: Request, after: Walk) -> bool:
    """True for a parameter that its module still has unchanged, so that its converted values are a copy."""
    places = [place for place in node.places if place.link is Link.PARAMETER]
    places = [place for place in places if place.holder and after.find(place.holder.obj)]
    tables = (compat.module_tables(place.holder.obj)[0] for place in places if place.holder)
    kept = [table.get(place.name) is node.obj for table, place in zip(tables, places, strict=True)]
    return bool(kept) and all(kept) and request.changes(node.obj)


def _reachable(tops: Iterable[Node]) -> list[Node]:
    found = list(tops)
    seen = set(found)
    for node in found:
        for place in node.children:
            if place.node not in seen:
                seen.add(place.node)
                found.append(place.node)
    return found


def _holders_of(nodes: Iterable[Node]) -> set[Node]:
    """Returns the nodes, and all that hold one of them at any depth."""
    pending = list(nodes)
    found = set(pending)
    while pending:
        for place in pending.pop().places:
            if place.holder is not None and place.holder not in found:
                found.add(place.holder)
                pending.append(place.holder)
    return found
