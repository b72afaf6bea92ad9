"""Extends a plain `.to()` to the unregistered tensors of a Movable or hooked module, and calls its hooks.

PyTorch implements `.to()`, `.half()` and the like by passing a conversion function to `Module._apply`, which
reaches only parameters and buffers. The outermost Movable or hooked module does the rest, also for the
modules inside it.
"""

import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import nn

from tensorferry._errors import warn
from tensorferry._live.changes import Changes
from tensorferry._live.conversion import storage_id, views_a_storage
from tensorferry._live.layers import PlainLayers
from tensorferry._live.move import mark_moving, moving_ids
from tensorferry._live.mover import Mover, walk_for_move
from tensorferry._live.placement import has_move_hooks, store_placement
from tensorferry._live.plan import is_recomputed, list_paths
from tensorferry._live.probe import effect_of
from tensorferry._live.to_empty import RegisteredViews
from tensorferry._live.walk import Depth, Link, Node, Walk, new_sieve
from tensorferry._torch import compat

Convert: TypeAlias = Callable[[torch.Tensor], torch.Tensor]


class _ApplyCall:
    """Records what one `.to()` has done so far.

    PyTorch visits a module once for each of its parents, and siblings may share unregistered data.
    """

    def __init__(self, convert: Convert) -> None:
        self.effect = effect_of(convert)
        self._sieve = new_sieve()
        self._layers = PlainLayers(self.effect.request, self._sieve)
        self._finished: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._finished_holders: dict[int, object] = {}  # A dict or a list cannot be weakly referenced.
        self._moved: dict[int, tuple[weakref.ref[torch.Tensor], weakref.ref[torch.Tensor]]] = {}

    def has_finished(self, obj: object) -> bool:
        return id(obj) in self._finished_holders or id(obj) in self._finished

    def finish(self, modules: list[nn.Module], holders: list[object], hooked: list[nn.Module]) -> None:
        """Records what has been moved, and then calls the hooks that are due."""
        self._finished.update({id(module): module for module in modules})
        self._finished_holders.update({id(holder): holder for holder in holders})
        for module in hooked:  # `_apply` is not undone if a hook fails, so neither is this.
            store_placement(module, self.effect.request)
        with Mover(self.effect.request) as mover:
            mover.call_hooks(hooked)

    def plain_modules(self, module: nn.Module) -> list[nn.Module]:
        """Returns the module and its submodules if `_apply` misses nothing in them, or else []."""
        modules = self._layers.whole(module)
        buffers = (buffer for each in modules for buffer in compat.module_tables(each)[1].values())
        return [] if self._moved and any(id(buffer) in self._moved for buffer in buffers) else modules

    def walk(self, module: nn.Module) -> Walk:
        """Walks the module, but not the data that an earlier walk of this call has been through."""
        return walk_for_move(module, self._depth_of, self._sieve)

    def _depth_of(self, node: Node) -> Depth:
        return Depth.NOTHING if self.has_finished(node.obj) else Depth.RELEVANT

    def record_replacements(self, walk: Walk, changes: Changes) -> None:
        for node in walk.tensors:
            if (new := changes.current(node.obj)) is not node.obj:
                self._moved[id(node.obj)] = weakref.ref(node.obj), weakref.ref(new)

    def known_replacements(self, walk: Walk) -> dict[Node, object]:
        pairs = {node: self._moved[id(node.obj)] for node in walk.tensors if id(node.obj) in self._moved}
        return {node: new() for node, (old, new) in pairs.items() if old() is node.obj and new() is not None}


_calls: weakref.WeakKeyDictionary[Convert, _ApplyCall] = weakref.WeakKeyDictionary()


def _call_of(convert: Convert) -> _ApplyCall:
    """Returns the record of the `.to()` that made this conversion function.

    Each `.to()` creates a local function that lives as long as the call, and so identifies it. Any other
    function may be used for many calls, so it gets a new record each time.
    """
    if "<locals>" not in getattr(convert, "__qualname__", ""):
        return _ApplyCall(convert)
    if convert not in _calls:
        _calls[convert] = _ApplyCall(convert)
    return _calls[convert]


def apply_and_move(
    module: nn.Module, original: Callable[..., Any], convert: Convert, *args: Any, **kwargs: Any
) -> Any:
    """Runs `original(convert, ...)`, which is the module's usual `_apply`, and moves what that misses."""

    def apply() -> Any:
        return original(convert, *args, **kwargs)

    if id(module) in moving_ids.get():
        return apply()
    call = _call_of(convert)
    if call.has_finished(module):  # A second `to_empty` would discard what its hook has made.
        return module if call.effect.discards_values else apply()
    if call.effect.shares_memory:
        _share_memory(module)
    if call.effect.request.is_empty:
        return apply()
    recurse = args[0] if args else kwargs.get("recurse", True)
    if recurse and not call.effect.discards_values and (modules := call.plain_modules(module)):
        with mark_moving(modules):
            result = apply()
        call.finish(modules, [], hooked=[module] if has_move_hooks(module) else [])
        return result
    return _move_with_apply(module, call, apply, recurse=recurse)


def _move_with_apply(module: nn.Module, call: _ApplyCall, apply: Callable[[], Any], *, recurse: bool) -> Any:
    request = call.effect.request
    with call.walk(module) as walk, Mover(request) as mover:
        had_meta = request.needs_values and any(node.obj.is_meta for node in walk.tensors)
        skipped = _nodes_to_skip(walk, call, recurse=recurse)
        modules = [node.obj for node in walk.nodes if node.is_module and node not in skipped]
        known = call.known_replacements(walk)
        mover.changes.replace(known)
        if call.effect.discards_values:
            views = RegisteredViews(walk)
            with mark_moving(modules):
                result = apply()
            skipped |= views.restore(mover.changes)
        else:
            skipped |= _left_to_apply(walk)
        with_hooks = mover.run(walk, skipped, within_apply=True)
        holders = [n.obj for n in walk.others if n not in skipped and mover.changes.current(n.obj) is n.obj]
        call.record_replacements(walk, mover.changes)
    if not call.effect.discards_values:  # The old unregistered tensors have been freed, which makes room.
        with mark_moving(modules):
            result = apply()
    call.finish(modules, holders, with_hooks)
    if had_meta:
        _warn_of_meta_tensors(module)
    return result


def _nodes_to_skip(walk: Walk, call: _ApplyCall, *, recurse: bool) -> set[Node]:
    """Returns the nodes to skip: already moved, outside `recurse`, or on meta."""
    subtrees = [node for node in walk.nodes if call.has_finished(node.obj)]
    if not recurse:
        subtrees += [place.node for place in walk.nodes[0].children if place.link is Link.SUBMODULE]
    if call.effect.discards_values:  # An unregistered meta module may get a `to_empty` of its own later.
        subtrees += [
            node for node in walk.nodes if node.is_module and not node.registered and _is_meta(node.obj)
        ]
    skipped: set[Node] = set()
    for top in subtrees:
        if top not in skipped:
            skipped.update(top.subtree())
    if call.effect.request.needs_values:  # A hook may be about to create their values.
        skipped.update(node for node in walk.tensors if node.obj.is_meta)
    return skipped


def _is_meta(module: nn.Module) -> bool:
    return any(parameter.is_meta for parameter in module.parameters())


def _left_to_apply(walk: Walk) -> set[Node]:
    """Returns the parameters and buffers that have no aliases or views, and so can be left to `_apply`.

    `_apply` moves one tensor at a time, which takes less memory but breaks ties.
    """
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


def _warn_of_meta_tensors(module: nn.Module) -> None:
    with walk_for_move(module) as walk:
        unregistered = [
            node for node in walk.tensors if not node.preferred.is_registered and not is_recomputed(node)
        ]
        if empty := [node for node in unregistered if node.obj.is_meta]:
            problem = f"{type(module).__name__} has no values for {list_paths(empty)}, still on meta."
            warn([f"{problem} Make them again in on_move."])
