"""Moves what `Module._apply` would miss of a Movable or hooked module, and then calls its hooks."""

import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import nn

from tensorferry._errors import warn
from tensorferry._live.conversion import Request, storage_id, views_a_storage
from tensorferry._live.mover import Mover, Settled, under_way, walk_for_move
from tensorferry._live.plan import is_recomputed, listed, trainable_base
from tensorferry._live.probe import intent_of
from tensorferry._live.walk import Link, Node, Walk

Convert: TypeAlias = Callable[[torch.Tensor], torch.Tensor]


class _Call(threading.local):
    """The modules that have heard of the current `.to()`. One with two parents is visited twice."""

    convert: Callable[[], object] = staticmethod(lambda: None)
    notified: weakref.WeakValueDictionary[int, nn.Module]

    def unnotified(self, convert: Convert, modules: list[nn.Module]) -> list[nn.Module]:
        if self.convert() is not convert:  # Each `.to()` makes a function of its own.
            self.notified = weakref.WeakValueDictionary()
            try:
                self.convert = weakref.ref(convert)
            except TypeError:
                self.convert = lambda: None
        fresh = [module for module in modules if id(module) not in self.notified]
        self.notified.update({id(module): module for module in fresh})
        return fresh


_call = _Call()


def follow_apply(module: nn.Module, convert: Convert, apply: Callable[[], Any]) -> Any:
    """`apply` runs the `_apply` that was asked for."""
    if isinstance(convert, Settled) or id(module) in under_way.get():
        return apply()
    intent = intent_of(convert)
    if intent.shares_memory:
        for node in walk_for_move(module).tensors:
            if views_a_storage(node.obj) and node.obj.is_cpu:
                node.obj.share_memory_()
    if intent.request.device is None and intent.request.dtype is None:
        return apply()

    walk = walk_for_move(module)
    own = [node for node in walk.nodes if node.registered]
    with Mover(intent.request) as mover:
        if intent.discards_values:
            result, staying = apply(), _follow_replacements(walk, mover)
            modules = mover.run(walk, staying, own)
        else:
            modules = mover.run(walk, _left_to_apply(walk), own)
    # Submodules that listen are notified from their own `_apply`, once their tensors are in place too.
    if not intent.discards_values:
        result = apply()
    with Mover(intent.request) as mover:
        mover.notify(_call.unnotified(convert, modules))
    if intent.discards_values:
        _warn_of_empty_extras(module, intent.request)
    return result


def _is_only_registered(node: Node) -> bool:
    return all(place.is_registered for place in node.places)


def _left_to_apply(walk: Walk) -> set[Node]:
    """`_apply` moves tensors one at a time, which takes less memory. Only those tied to extras need more."""
    plain = {node for node in walk.tensors if _is_only_registered(node)}
    gradients = {place.node for node in plain for place in node.children if place.link is Link.GRADIENT}
    shared = {
        storage_id(node.obj)
        for node in walk.tensors
        if node not in plain and node not in gradients and views_a_storage(node.obj)
    }
    return {node for node in plain if not (views_a_storage(node.obj) and storage_id(node.obj) in shared)}


def _follow_replacements(walk: Walk, mover: Mover) -> set[Node]:
    """After `to_empty`, points aliases and views at the new parameters. Returns what is not to be moved."""
    successors: dict[Node, Any] = {}
    for node in walk.tensors:
        if (place := node.best).is_registered and place.holder is not None:
            successors[node] = getattr(place.holder.obj, str(place.name))
    for node in walk.tensors:
        view, base = node.obj, trainable_base(node.obj)
        if node not in successors and base is not None and (owner := walk.find(base)) in successors:
            with torch.set_grad_enabled(view.grad_fn is not None):
                successors[node] = successors[owner].as_strided(
                    view.shape, view.stride(), view.storage_offset() - base.storage_offset()
                )
    mover.changes.replace({node: new for node, new in successors.items() if new is not node.obj})
    return {node for node in walk.tensors if node in successors or node.obj.is_meta}


def _warn_of_empty_extras(module: nn.Module, request: Request) -> None:
    if request.device is None or request.device.type == "meta":
        return
    tensors = walk_for_move(module).tensors
    if empty := [
        node
        for node in tensors
        if node.obj.is_meta and not node.best.is_registered and not is_recomputed(node)
    ]:
        warn(
            [
                f"{type(module).__name__} has no values for {listed(empty)}, still on meta. Make them again in on_move."
            ]
        )
