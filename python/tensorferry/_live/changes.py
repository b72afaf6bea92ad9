"""Replaces objects in everything that holds them, and keeps a log so that a failed move can be undone."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch

from tensorferry._live import containers
from tensorferry._live.walk import Link, Node
from tensorferry._torch import compat

T = TypeVar("T")


class Changes:
    """Each undo step is logged before its change, and is harmless if it runs twice or the change never came.

    That is what makes a move safe against a KeyboardInterrupt between any two instructions.
    """

    def __init__(self) -> None:
        self._undo: list[tuple[Any, ...]] = []  # Each step is a function and its arguments.
        # This maps an old object's id to (old, new). Holding the old object stops its id from being reused.
        self._replacements: dict[int, tuple[object, object]] = {}

    def on_undo(self, function: Callable[..., object], *args: object) -> None:
        self._undo.append((function, *args))

    def undo(self) -> None:
        while self._undo:
            with contextlib.suppress(KeyboardInterrupt):  # A second Ctrl-C must not end the undoing.
                while self._undo:
                    function, *args = self._undo[-1]
                    function(*args)
                    self._undo.pop()

    def clear(self) -> None:
        """Drops the undo log, and with it the references to the objects that were replaced."""
        self._undo.clear()
        self._replacements.clear()

    def current(self, obj: Any) -> Any:
        """Returns the object that has replaced `obj`, or `obj` itself if none has."""
        while id(obj) in self._replacements:
            obj = self._replacements[id(obj)][1]
        return obj

    def record(self, old: object, new: T) -> T:
        """Remembers, for later walks of this move, that `new` replaces `old`. Returns `new`."""
        self._replacements[id(old)] = old, new
        return new

    def assign(self, setter: containers.Setter, old: object, new: object) -> None:
        self._undo.append((setter, old))
        setter(new)

    def set_attributes(self, obj: object, values: dict[str, Any]) -> None:
        """Sets attributes in the object's `__dict__`, without running its code."""
        fields = containers.instance_dict(obj)
        for name, value in values.items():
            self.on_undo(
                *(
                    (dict.__setitem__, fields, name, fields[name])
                    if name in fields
                    else (dict.pop, fields, name, None)
                )
            )
            dict.__setitem__(fields, name, value)

    def snapshot_attributes(self, obj: object) -> None:
        """Records an object's attributes for `undo`. Call it before running user code that may set them."""
        self.on_undo(containers.snapshot(obj))

    def set_data(self, tensor: torch.Tensor, data: torch.Tensor) -> None:
        """Gives a tensor other values and keeps its identity, class and hooks. It loses its gradient."""
        if tensor.grad is not None:
            self._undo.append((setattr, tensor, "grad", tensor.grad))
            tensor.grad = None
        if compat.can_assign_data(tensor, data):
            self._undo.append((setattr, tensor, "data", tensor.data))
            tensor.data = data
            return
        other = data.detach().requires_grad_(tensor.requires_grad)
        self.on_undo(compat.restore_contents, tensor, other, compat.contents_identity(tensor))
        compat.exchange_contents(tensor, other)

    def replace(self, replacements: dict[Node, object]) -> None:
        """Puts each node's replacement wherever its object is held. Enclosing tuples are rebuilt."""
        olds = {node: self.current(node.obj) for node in replacements}
        for node, new in replacements.items():
            self.record(olds[node], new)
        self._update_holders(olds)

    def reuse_replacements(self, nodes: list[Node]) -> set[Node]:
        """Does what `replace` does for the nodes that this move has replaced elsewhere, and returns them."""
        if not self._replacements:
            return set()
        olds = {node: node.obj for node in nodes if id(node.obj) in self._replacements}
        self._update_holders(dict(olds))
        return set(olds)

    def _update_holders(self, olds: dict[Node, object]) -> None:
        for node in _immutable_holders(olds):
            old = olds[node] = self.current(node.obj)
            self.record(old, containers.rebuilt(old, self.current))
        refilled: dict[Node, None] = {}
        for node, old in olds.items():
            for place in node.places:
                if place.setter is not None:
                    self.assign(place.setter, old, self.current(old))
                elif place.holder and _can_be_refilled(place.holder, place.link):
                    refilled[place.holder] = None
        for holder in refilled:
            self.snapshot_attributes(self.current(holder.obj))
            containers.refill(self.current(holder.obj), self.current)


def _can_be_refilled(holder: Node, link: Link) -> bool:
    return link is not Link.GRADIENT and not containers.is_immutable(holder.obj)


def _immutable_holders(nodes: dict[Node, object]) -> list[Node]:
    """Returns the immutable objects that hold the nodes, directly or through each other, innermost first."""
    order: list[Node] = []
    seen: set[Node] = set()
    pending = [(node, False) for node in nodes if len(node.places) > 1 or node.first.setter is None]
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


def tensor_snapshot(tensor: torch.Tensor) -> Callable[[], None]:
    """Returns a function that takes back whatever `Module._apply` may do to the tensor in place."""
    attributes = containers.snapshot(tensor)
    if torch.nn.parameter.is_lazy(tensor):
        return partial(setattr, tensor, "data", tensor.data)
    identity, data = compat.contents_identity(tensor), tensor.data
    grad = tensor.grad if tensor.is_leaf else None
    restore_grad = None if grad is None else tensor_snapshot(grad)

    def restore() -> None:
        if tensor.is_leaf:
            tensor.grad = None
        if compat.contents_identity(tensor) != identity:
            compat.exchange_contents(tensor, data.detach().requires_grad_(tensor.requires_grad))
        elif not compat.is_wrapper(tensor) and (tensor.device, tensor.dtype) != (data.device, data.dtype):
            tensor.data = data
        attributes()
        if restore_grad is not None:
            restore_grad()
            tensor.grad = grad

    return restore
