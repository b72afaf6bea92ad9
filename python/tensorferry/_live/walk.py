"""Walks a graph of Python objects for `to`, `audit` and `explain`, without recursion and in linear time.

Each object that the walk finds becomes a `Node`. Each reference to it becomes a `Place`, and the object that
has the reference is the place's holder. A tensor is "registered" if it is a parameter or a buffer that
`Module.to` reaches.
"""

from __future__ import annotations

import enum
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import torch
from torch import nn

from tensorferry import _core
from tensorferry._live import boundaries, containers
from tensorferry._live.containers import Child, Setter
from tensorferry._saving.contents import Step
from tensorferry._torch import compat

_PLAIN_CONTAINERS = frozenset({dict, list, tuple, set, OrderedDict})


class Link(enum.Enum):
    """The kind of reference from a holder to its child."""

    ROOT = enum.auto()
    PARAMETER = enum.auto()
    BUFFER = enum.auto()
    SUBMODULE = enum.auto()
    ATTRIBUTE = enum.auto()
    ITEM = enum.auto()
    GRADIENT = enum.auto()


@dataclass(slots=True, eq=False)
class Place:
    """One reference to an object. Each place has its own path."""

    holder: Node | None
    link: Link
    name: Step | None  # The key, index or attribute name in the holder. A root may have none.
    setter: Setter | None
    node: Node = field(init=False)

    def segment(self) -> tuple[Node | None, Step | None]:
        """Returns the object at which the path's last segment starts, and that segment.

        Submodule names are joined by dots into one segment, as in a state dict.
        """
        names, holder = [self.name], self.holder
        while holder is not None and holder.first.link is Link.SUBMODULE and isinstance(self.name, str):
            names.append(holder.first.name)
            holder = holder.first.holder
        return holder, self.name if len(names) == 1 else ".".join(map(str, reversed(names)))

    @property
    def path(self) -> str:
        steps: list[Step] = []
        place: Place | None = self
        while place is not None:
            start, step = place.segment()
            if step is not None:
                steps.append(step)
            place = None if start is None else start.first
        return _core.path_text(steps[::-1])

    @property
    def is_registered(self) -> bool:
        """True if `Module.to` on the model finds the tensor at this place."""
        in_table = self.link in (Link.PARAMETER, Link.BUFFER)
        return in_table and self.holder is not None and self.holder.registered


@dataclass(slots=True, eq=False)
class Node:
    """One object. Its children are listed once, under `first`, the place at which the walk found it."""

    obj: Any
    first: Place
    module: Node | None  # The nearest module that encloses it.
    is_module: bool
    registered: bool = False  # True for an outermost module and for its submodules at any depth.
    places: list[Place] = field(default_factory=list)
    children: list[Place] = field(default_factory=list)

    @property
    def preferred(self) -> Place:
        """The place to name in messages: a registered one if there is any, or else the first."""
        return next((place for place in self.places if place.is_registered), self.first)

    def subtree(self) -> Iterator[Node]:
        """Yields this node, and the nodes whose first path leads through it."""
        pending = [self]
        while pending:
            yield (node := pending.pop())
            pending += [place.node for place in node.children if place.node.first is place]


@dataclass(frozen=True, slots=True)
class _TypeInfo:
    opaque: bool
    never_entered: bool
    infrastructure: bool
    items: Callable[[Any], Iterator[Child]] | None
    slots: list[Any]


class Walk:
    """`nodes` and `places` are depth first, except that a submodule is always found at its registered path.

    Nodes and places form reference cycles. Leaving a `with` block breaks those, so that the objects can be
    freed without waiting for the garbage collector.
    """

    def __init__(
        self, roots: Iterable[tuple[str | None, object]], opaque: Callable[[type], bool] | None = None
    ) -> None:
        """Each root may have a name, which starts its paths. The walk does not enter `opaque` types."""
        self.nodes: list[Node] = []
        self.places: list[Place] = []
        self.tensors: list[Node] = []
        self.roots: list[Place] = []
        self._by_id: dict[int, Node] = {}
        self._type_infos: dict[type, _TypeInfo] = {}
        self._opaque = opaque
        for name, root in roots:
            self.roots.append(self._link(None, Link.ROOT, name, root, None))
        pending = self.roots[::-1]
        while pending:
            place = pending.pop()
            self.places.append(place)
            if place.node.first is place:
                self._expand(place.node)
                pending += place.node.children[::-1]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for place in self.places:
            del place.node
        for node in self.nodes:
            node.obj = None
            node.places.clear()
            node.children.clear()

    def find(self, obj: object) -> Node | None:
        return self._by_id.get(id(obj))

    def _type_info(self, cls: type) -> _TypeInfo:
        if (info := self._type_infos.get(cls)) is None:
            is_opaque = self._opaque is not None and self._opaque(cls)
            never, infrastructure = boundaries.is_never_entered(cls), boundaries.is_infrastructure(cls)
            info = _TypeInfo(
                opaque=is_opaque,
                never_entered=never and not is_opaque,
                infrastructure=infrastructure and not is_opaque,
                items=containers.item_lister(cls),
                slots=containers.slots_of(cls),
            )
            self._type_infos[cls] = info
        return info

    def _link(
        self, holder: Node | None, link: Link, name: Step | None, obj: object, setter: Setter | None
    ) -> Place:
        place = Place(holder, link, name, setter)
        node = self._by_id.get(id(obj))
        if node is None:
            module = holder if holder is None or holder.is_module else holder.module
            node = self._by_id[id(obj)] = Node(obj, place, module, containers.is_module(obj))
        place.node = node
        node.places.append(place)
        if holder is not None:
            holder.children.append(place)
        if node.first is place and link is not Link.SUBMODULE and node.is_module:
            self._link_registered(node)
        return place

    def _link_registered(self, top: Node) -> None:
        top.registered = top.module is None
        pending = [top]
        while pending:
            node = pending.pop()
            if self._type_info(type(node.obj)).opaque:
                continue
            links = Link.PARAMETER, Link.BUFFER, Link.SUBMODULE
            for table, link in zip(compat.module_tables(node.obj), links, strict=True):
                for name, child in list(table.items()):
                    if child is not None:
                        self._link(node, link, name, child, partial(table.__setitem__, name))
            for place in reversed(node.children):
                if place.link is Link.SUBMODULE and place.node.first is place:
                    place.node.registered = top.registered
                    pending.append(place.node)

    def _expand(self, node: Node) -> None:
        self.nodes.append(node)
        obj, cls = node.obj, type(node.obj)
        info = self._type_info(cls)
        if info.never_entered or info.opaque or boundaries.is_shared_function(obj):
            return
        if issubclass(cls, torch.Tensor):
            self._expand_tensor(node)
            return
        if info.items is not None:
            self._add(node, Link.ITEM, info.items(obj))
        attributes = containers.attributes(obj, info.slots)
        if node.is_module:
            attributes = (child for child in attributes if child[0] not in compat.MODULE_TABLES)
        self._add(node, Link.ATTRIBUTE, attributes)

    def _expand_tensor(self, node: Node) -> None:
        self.tensors.append(node)
        tensor = node.obj
        if nn.parameter.is_lazy(tensor):
            return
        if (tensor.is_leaf or tensor.retains_grad) and tensor.grad is not None:
            self._link(node, Link.GRADIENT, "grad", tensor.grad, None)
        # A wrapper subclass keeps its data in its attributes, and moves those itself.
        if not compat.is_wrapper(tensor):
            attributes = containers.attributes(tensor, [])
            self._add(node, Link.ATTRIBUTE, ((name, value, None) for name, value, _ in attributes))

    def _add(self, node: Node, link: Link, children: Iterable[Child]) -> None:
        for name, value, setter in children:
            cls = type(value)
            info = self._type_infos.get(cls) or self._type_info(cls)
            is_empty = cls in _PLAIN_CONTAINERS and not value and not containers.instance_dict(value)
            if not (info.never_entered or info.infrastructure or is_empty):
                self._link(node, link, name, value, setter)
