"""Replaces objects in everything that holds them, and keeps a log so that a failed move can be undone."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from tensorferry._live import containers
from tensorferry._live.walk import Link, Node
from tensorferry._torch import compat


class Changes:
    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []
        # This maps an old object's id to (old, new). Holding the old object stops its id from being reused.
        self._replacements: dict[int, tuple[object, object]] = {}

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()

    def clear(self) -> None:
        """Drops the undo log, and with it the references to the objects that were replaced."""
        self._undo.clear()
        self._replacements.clear()

    def current(self, obj: Any) -> Any:
        """Returns the object that has replaced `obj`, or `obj` itself if none has."""
        while id(obj) in self._replacements:
            obj = self._replacements[id(obj)][1]
        return obj

    def assign(self, setter: containers.Setter, old: object, new: object) -> None:
        setter(new)
        self._undo.append(partial(setter, old))

    def snapshot_attributes(self, obj: object) -> None:
        """Records an object's attributes for `undo`. Call it before running user code that may set them."""
        self._undo.append(containers.snapshot(obj))

    def set_data(self, tensor: torch.Tensor, data: torch.Tensor) -> None:
        """Gives a tensor other values and keeps its identity, class, attributes and hooks."""
        if tensor.grad is not None:
            self.assign(partial(setattr, tensor, "grad"), tensor.grad, None)
        if compat.can_assign_data(tensor, data):
            self.assign(partial(setattr, tensor, "data"), tensor.data, data)
            return
        other = data.detach().requires_grad_(tensor.requires_grad)
        compat.exchange_contents(tensor, other)
        self._undo.append(partial(compat.exchange_contents, tensor, other))

    def replace(self, replacements: dict[Node, object]) -> None:
        """Puts each node's replacement wherever its object is held. Enclosing tuples are rebuilt."""
        olds = {node: self.current(node.obj) for node in replacements}
        for node, new in replacements.items():
            self._replacements[id(olds[node])] = olds[node], new
        self._update_holders(olds)

    def reuse_replacements(self, nodes: list[Node]) -> set[Node]:
        """Does what `replace` does for the nodes that this move has replaced elsewhere, and returns them."""
        olds = {node: node.obj for node in nodes if id(node.obj) in self._replacements}
        self._update_holders(dict(olds))
        return set(olds)

    def _update_holders(self, olds: dict[Node, object]) -> None:
        for node in _immutable_holders(olds):
            old = olds[node] = self.current(node.obj)
            self._replacements[id(old)] = old, containers.rebuilt(old, self.current)
        refilled: dict[Node, None] = {}
        for node, old in olds.items():
            for place in node.places:
                if place.setter is not None:
                    self.assign(place.setter, old, self.current(old))
                elif place.holder and _can_be_refilled(place.holder, place.link):
                    refilled[place.holder] = None
        for holder in refilled:
            self._undo.append(containers.refill(self.current(holder.obj), self.current))


def _can_be_refilled(holder: Node, link: Link) -> bool:
    return link is not Link.GRADIENT and not containers.is_immutable(holder.obj)


def _immutable_holders(nodes: dict[Node, object]) -> list[Node]:
    """Returns the immutable objects that hold the nodes, directly or through each other, innermost first."""
    order: list[Node] = []
    seen: set[Node] = set()
    pending = [(node, False) for node in nodes]
    while pending:
        node, finished = pending.pop()
        if finished:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            if node not in nodes:
                pending.append((node, True))
            holders = (place.holder for place in node.places if place.setter is None)
            pending += [
                (holder, False) for holder in holders if holder and containers.is_immutable(holder.obj)
            ]
    return order[::-1]
