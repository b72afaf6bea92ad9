"""Puts moved things in their places, in a way that can be undone."""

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
        self._successors: dict[int, tuple[object, object]] = {}  # The old object is kept, so that its id is.

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()

    def forget(self) -> None:
        """Lets go of all that was replaced."""
        self._undo.clear()
        self._successors.clear()

    def latest(self, obj: Any) -> Any:
        while id(obj) in self._successors:
            obj = self._successors[id(obj)][1]
        return obj

    def assign(self, put: containers.Put, old: object, new: object) -> None:
        put(new)
        self._undo.append(partial(put, old))

    def guard_attributes(self, obj: object) -> None:
        """For before running an object's own code, which may set any of its attributes."""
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

    def replace(self, successors: dict[Node, object]) -> None:
        """Makes all that holds each node's object hold its successor, rebuilding tuples on the way up."""
        olds = {node: self.latest(node.obj) for node in successors}
        for node, new in successors.items():
            self._successors[id(olds[node])] = olds[node], new
        self._repoint(olds)

    def catch_up(self, nodes: list[Node]) -> set[Node]:
        """Does the same for those of `nodes` that have a successor already, and returns them."""
        olds = {node: node.obj for node in nodes if id(node.obj) in self._successors}
        self._repoint(dict(olds))
        return set(olds)

    def _repoint(self, olds: dict[Node, object]) -> None:
        for node in _immutable_holders(olds):
            old = olds[node] = self.latest(node.obj)
            self._successors[id(old)] = old, containers.rebuilt(old, self.latest)
        refilled: dict[Node, None] = {}
        for node, old in olds.items():
            for place in node.places:
                if place.put is not None:
                    self.assign(place.put, old, self.latest(old))
                elif place.holder and _can_be_refilled(place.holder, place.link):
                    refilled[place.holder] = None
        for holder in refilled:
            self._undo.append(containers.refill(self.latest(holder.obj), self.latest))


def _can_be_refilled(holder: Node, link: Link) -> bool:
    return link is not Link.GRADIENT and not containers.is_immutable(holder.obj)


def _immutable_holders(nodes: dict[Node, object]) -> list[Node]:
    """Those that hold any of the nodes, directly or through each other, with the inner ones first."""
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
            holders = (place.holder for place in node.places if place.put is None)
            pending += [
                (holder, False) for holder in holders if holder and containers.is_immutable(holder.obj)
            ]
    return order[::-1]
