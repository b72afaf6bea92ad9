"""Walks a graph of Python objects for `to`, `audit` and `explain`, without recursion and in linear time.

Each object that the walk finds becomes a `Node`. Each reference to it becomes a `Place`, and the object that
has the reference is the place's holder. A tensor is "registered" if it is a parameter or a buffer that
`Module.to` reaches.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import nn

from tensorferry import _core
from tensorferry._core import Contents, Sieve
from tensorferry._live import boundaries, containers
from tensorferry._live.containers import Filter, Lister, Setter
from tensorferry._live.conversion import moves_itself
from tensorferry._live.custom_movers import registered_mover
from tensorferry._live.device_attributes import DEVICE_ATTRIBUTES
from tensorferry._saving.contents import Step
from tensorferry._torch import compat

_PLAIN_TENSORS = (torch.Tensor, nn.Parameter)


class Depth(enum.Enum):
    """How much of an object's contents a walk lists."""

    NOTHING = enum.auto()  # A module's parameters, buffers and submodules are listed even so.
    RELEVANT = enum.auto()  # The children that lead to a tensor, or to something else that a move changes.
    EVERYTHING = enum.auto()  # Every child that holds anything.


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
    node: Node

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


class Node:
    """One object. Its children are listed once, under `first`, the place at which the walk found it."""

    __slots__ = ("children", "first", "is_module", "is_tensor", "module", "obj", "places", "registered")

    obj: Any
    first: Place
    places: list[Place]
    children: list[Place]
    module: Node | None  # The nearest module that encloses it.
    is_module: bool
    is_tensor: bool
    registered: bool  # True for an outermost module and for its submodules at any depth.

    @property
    def preferred(self) -> Place:
        """The place to name in messages: a registered one if there is any, or else the first."""
        return next((place for place in self.places if place.is_registered), self.first)

    def path_of(self, name: str) -> str:
        """Returns the path that an attribute of this object has."""
        return Place(self, Link.ATTRIBUTE, name, None, self).path

    def subtree(self) -> Iterator[Node]:
        """Yields this node, and the nodes whose first path leads through it."""
        pending = [self]
        while pending:
            yield (node := pending.pop())
            pending += [place.node for place in node.children if place.node.first is place]


@dataclass(frozen=True, slots=True)
class _TypeInfo:
    is_tensor: bool
    is_module: bool
    is_entered: bool
    items: Lister | None
    slots: list[Any]


def new_sieve() -> Sieve:
    """Returns the engine's search for children that are worth a visit. Walks may share one."""
    return Sieve(_describe, DEVICE_ATTRIBUTES)


def _describe(cls: type) -> tuple[Contents, bool, list[Any]]:
    if registered_mover(cls) is not None or issubclass(cls, torch.Tensor | nn.Module):
        return Contents.RELEVANT, False, []
    if boundaries.is_never_entered(cls) or boundaries.is_infrastructure(cls):
        return Contents.NOTHING, False, []
    getters = [slot.__get__ for slot in containers.slots_of(cls)]
    return containers.contents_of(cls), cls.__dictoffset__ != 0, getters


class Walk:
    """`nodes` and `places` are depth first, except that a submodule is always found at its registered path.

    Nodes and places form reference cycles. Leaving a `with` block breaks those, so that the objects can be
    freed without waiting for the garbage collector.
    """

    def __init__(
        self,
        roots: Iterable[tuple[str | None, object]],
        opaque: Callable[[type], bool] | None = None,
        depth_of: Callable[[Node], Depth] | None = None,
        sieve: Sieve | None = None,
        omits: Callable[[Node, str, object], bool] | None = None,
    ) -> None:
        """Each root may have a name, which starts its paths. The walk does not enter `opaque` types.

        It leaves out a submodule if `omits(parent, name, submodule)` is true.
        """
        self.nodes: list[Node] = []
        self.places: list[Place] = []
        self.roots: list[Place] = []
        # These three divide the nodes among them.
        self.tensors: list[Node] = []
        self.modules: list[Node] = []
        self.others: list[Node] = []
        self._by_id: dict[int, Node] = {}
        self._type_infos: dict[type, _TypeInfo] = {}
        self._opaque, self._depth_of, self._omits = opaque, depth_of, omits
        self._sieve = sieve or new_sieve()
        self._relevant, self._everything = Filter(self._sieve, True), Filter(self._sieve, False)
        for name, root in roots:
            self.roots.append(self._link(None, Link.ROOT, name, root, None))
        pending = self.roots[::-1]
        while pending:
            self.places.append(place := pending.pop())
            if (node := place.node).first is place:
                self.nodes.append(node)
                if node.is_tensor:
                    self._expand_tensor(node)
                else:
                    self._expand(node)
                if node.children:
                    pending += node.children[::-1]
        self._sieve.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for node in self.nodes:
            del node.obj, node.first, node.places, node.children

    def find(self, obj: object) -> Node | None:
        return self._by_id.get(id(obj))

    @property
    def classes(self) -> Iterable[type]:
        """The classes of the nodes."""
        return self._type_infos.keys()

    def _type_info(self, cls: type) -> _TypeInfo:
        is_opaque = self._opaque is not None and self._opaque(cls)
        info = self._type_infos[cls] = _TypeInfo(
            is_tensor=issubclass(cls, torch.Tensor),
            is_module=issubclass(cls, nn.Module),
            is_entered=not (is_opaque or boundaries.is_never_entered(cls)),
            items=containers.item_lister(cls),
            slots=containers.slots_of(cls),
        )
        return info

    def _link(
        self, holder: Node | None, link: Link, name: Step | None, obj: Any, setter: Setter | None
    ) -> Place:
        known = self._by_id.get(id(obj))
        place = Place(holder, link, name, setter, node := known or Node())
        if holder is not None:
            holder.children.append(place)
        if known is not None:
            known.places.append(place)
            return place
        info = self._type_infos.get(type(obj)) or self._type_info(type(obj))
        self._by_id[id(obj)] = node
        node.obj, node.first, node.places, node.children = obj, place, [place], []
        node.module = holder if holder is None or holder.is_module else holder.module
        node.is_tensor, node.registered = info.is_tensor, False
        node.is_module = info.is_module and compat.is_initialised(obj)
        if node.is_module and link is not Link.SUBMODULE:
            self._link_registered(node)
        return place

    def _link_registered(self, top: Node) -> None:
        links = Link.PARAMETER, Link.BUFFER, Link.SUBMODULE
        pending = [top]
        while pending:
            node = pending.pop()
            node.registered = top.module is None
            if not self._type_infos[type(node.obj)].is_entered:
                continue
            tables = compat.module_tables(node.obj)
            for table, link in zip(tables, links, strict=True):
                omits = self._omits if link is Link.SUBMODULE else None
                for name, child in table.items():
                    if child is not None and not (omits and omits(node, name, child)):
                        self._link(node, link, name, child, partial(table.__setitem__, name))
            if tables[-1]:
                pending += [p.node for p in reversed(node.children) if p.node.is_module and p.node.first is p]

    def _expand(self, node: Node) -> None:
        (self.modules if node.is_module else self.others).append(node)
        obj, only = node.obj, self._relevant
        if self._depth_of is not None:
            if (depth := self._depth_of(node)) is Depth.NOTHING:
                return
            only = self._everything if depth is Depth.EVERYTHING else only
        info = self._type_infos[type(obj)]
        if not info.is_entered or (not node.is_module and boundaries.is_shared_function(obj)):
            return
        if info.items is not None:
            for name, value, setter in info.items(obj, only):
                self._link(node, Link.ITEM, name, value, setter)
        ignored = compat.MODULE_TABLES if node.is_module else ()
        for name, value, setter in containers.attributes(obj, info.slots, only, ignored):
            self._link(node, Link.ATTRIBUTE, name, value, setter)

    def _expand_tensor(self, node: Node) -> None:
        self.tensors.append(node)
        tensor = node.obj
        is_plain = type(tensor) in _PLAIN_TENSORS
        if not is_plain and (nn.parameter.is_lazy(tensor) or not self._type_infos[type(tensor)].is_entered):
            return
        if (tensor.is_leaf or tensor.retains_grad) and tensor.grad is not None:
            self._link(node, Link.GRADIENT, "grad", tensor.grad, None)
        if tensor.__dict__ and (is_plain or not moves_itself(tensor)):
            for name, value, _ in containers.attributes(tensor, [], self._relevant):
                self._link(node, Link.ATTRIBUTE, name, value, None)
