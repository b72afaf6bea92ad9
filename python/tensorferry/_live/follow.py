"""Moves what `Module._apply` would miss of a Movable or hooked module, and then calls its hooks.

The outermost such module does this for all that are inside it.
"""

import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import nn

from tensorferry._errors import warn
from tensorferry._live.changes import Changes
from tensorferry._live.conversion import Request, storage_id, views_a_storage
from tensorferry._live.emptying import Ties
from tensorferry._live.move import Settled, mark_moving, under_way
from tensorferry._live.mover import Mover, walk_for_move
from tensorferry._live.plan import is_recomputed, listed
from tensorferry._live.probe import intent_of
from tensorferry._live.walk import Link, Node, Walk

Convert: TypeAlias = Callable[[torch.Tensor], torch.Tensor]


class _Call:
    """What one `.to()` has done so far. It visits a module once per parent, and siblings may share extras."""

    def __init__(self, convert: Convert) -> None:
        self.intent = intent_of(convert)
        self._finished: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._moved: dict[int, tuple[weakref.ref[torch.Tensor], weakref.ref[torch.Tensor]]] = {}

    def has_finished(self, obj: object) -> bool:
        return id(obj) in self._finished

    def finish(self, modules: list[nn.Module]) -> None:
        self._finished.update({id(module): module for module in modules})

    def note_successors(self, walk: Walk, changes: Changes) -> None:
        for node in walk.tensors:
            if (new := changes.latest(node.obj)) is not node.obj:
                self._moved[id(node.obj)] = weakref.ref(node.obj), weakref.ref(new)

    def known_successors(self, walk: Walk) -> dict[Node, object]:
        pairs = {node: self._moved[id(node.obj)] for node in walk.tensors if id(node.obj) in self._moved}
        return {node: new() for node, (old, new) in pairs.items() if old() is node.obj and new() is not None}


_calls: weakref.WeakKeyDictionary[Convert, _Call] = weakref.WeakKeyDictionary()


def _call_of(convert: Convert) -> _Call:
    """Each `.to()` makes a function of its own, which lives as long as the call. Others tell nothing."""
    if "<locals>" not in getattr(convert, "__qualname__", ""):
        return _Call(convert)
    if convert not in _calls:
        _calls[convert] = _Call(convert)
    return _calls[convert]


def follow_apply(
    module: nn.Module, original: Callable[..., Any], convert: Convert, *args: Any, **kwargs: Any
) -> Any:
    """Stands in for `original(convert, ...)`, the `_apply` that was asked for."""

    def apply() -> Any:
        return original(convert, *args, **kwargs)

    if isinstance(convert, Settled):
        return apply()
    call = _call_of(convert)
    if call.has_finished(module):  # Emptying it again would lose what its hook has made.
        return module if call.intent.discards_values else apply()
    if id(module) in under_way.get():
        return apply()
    if call.intent.shares_memory:
        _share_memory(module)
    if call.intent.request.is_empty:
        return apply()
    result = _follow(module, call, apply, recurse=args[0] if args else kwargs.get("recurse", True))
    _warn_of_empty_extras(module, call.intent.request)
    return result


def _follow(module: nn.Module, call: _Call, apply: Callable[[], Any], *, recurse: bool) -> Any:
    request = call.intent.request
    with walk_for_move(module) as walk, Mover(request) as mover:
        own = [node for node in walk.nodes if node.registered]
        staying = _out_of_reach(walk, call, recurse=recurse)
        modules = [node.obj for node in walk.nodes if node.is_module and node not in staying]
        known = call.known_successors(walk)
        mover.changes.replace(known)
        if call.intent.discards_values:
            ties = Ties(walk)
            with mark_moving(modules):
                result = apply()
            staying |= ties.restore(mover.changes)
        else:
            staying |= _left_to_apply(walk)
        listeners = mover.run(walk, staying, own)
        call.note_successors(walk, mover.changes)
    if not call.intent.discards_values:  # The old extras are gone by now, which leaves it more room.
        with mark_moving(modules):
            result = apply()
    call.finish(modules)
    with Mover(request) as mover:
        mover.notify(listeners)
    return result


def _out_of_reach(walk: Walk, call: _Call, *, recurse: bool) -> set[Node]:
    """What this call has seen to already, is not meant for, or has no values for."""
    tops = [node for node in walk.nodes if call.has_finished(node.obj)]
    if not recurse:
        tops += [place.node for place in walk.nodes[0].children if place.link is Link.SUBMODULE]
    if call.intent.discards_values:  # A module that it merely refers to may be emptied in its own turn.
        tops += [node for node in walk.nodes if node.is_module and not node.registered and _is_meta(node.obj)]
    staying: set[Node] = set()
    for top in tops:
        if top not in staying:
            staying.update(top.below())
    if call.intent.request.needs_values:  # A hook may be about to make them.
        staying.update(node for node in walk.tensors if node.obj.is_meta)
    return staying


def _is_meta(module: nn.Module) -> bool:
    return any(parameter.is_meta for parameter in module.parameters())


def _left_to_apply(walk: Walk) -> set[Node]:
    """`_apply` moves tensors one at a time, which takes less memory, but would part them from their ties."""
    storages = {node: storage_id(node.obj) for node in walk.tensors if views_a_storage(node.obj)}
    users = Counter(storages.values())
    return {
        node
        for node in walk.tensors
        if len(node.places) == 1 and node.first.is_registered
        if node not in storages or users[storages[node]] == 1
    }


def _share_memory(module: nn.Module) -> None:
    with walk_for_move(module) as walk:
        for node in walk.tensors:
            if views_a_storage(node.obj) and node.obj.is_cpu:
                node.obj.share_memory_()


def _warn_of_empty_extras(module: nn.Module, request: Request) -> None:
    if not request.needs_values:
        return
    with walk_for_move(module) as walk:
        extras = [node for node in walk.tensors if not node.best.is_registered and not is_recomputed(node)]
        if empty := [node for node in extras if node.obj.is_meta]:
            problem = f"{type(module).__name__} has no values for {listed(empty)}, still on meta."
            warn([f"{problem} Make them again in on_move."])
