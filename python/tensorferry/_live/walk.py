"""The one walk behind `to`, `audit` and `explain`. It is iterative, and linear in the number of objects."""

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
from tensorferry._live.containers import Child, Put
from tensorferry._saving.contents import Step
from tensorferry._torch import compat

_PLAIN_CONTAINERS = frozenset({dict, list, tuple, set, OrderedDict})


class Link(enum.Enum):
    """How a holder holds something."""

    ROOT = enum.auto()
    PARAMETER = enum.auto()
    BUFFER = enum.auto()
    SUBMODULE = enum.auto()
    ATTRIBUTE = enum.auto()
    ITEM = enum.auto()
    GRADIENT = enum.auto()


@dataclass(slots=True, eq=False)
class Place:
    """One reference, and so one path."""

    holder: Node | None
    link: Link
    name: Step | None  # Within the holder. A root may have none.
    put: Put | None
    node: Node = field(init=False)

    def segment(self) -> tuple[Node | None, Step | None]:
        """The path's last segment, and the object that it starts from. Through submodules it is dotted."""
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
        """True if `Module.to` on the model finds it here."""
        in_table = self.link in (Link.PARAMETER, Link.BUFFER)
        return in_table and self.holder is not None and self.holder.registered


@dataclass(slots=True, eq=False)
class Node:
    """One object. Its contents are listed under the path of `first`."""

    obj: Any
    first: Place
    module: Node | None  # The nearest module above it.
    is_module: bool
    registered: bool = False  # A model, or a module that a model reaches through its submodules.
    places: list[Place] = field(default_factory=list)
    children: list[Place] = field(default_factory=list)

    @property
    def best(self) -> Place:
        """The place to name it by."""
        return next((place for place in self.places if place.is_registered), self.first)

    def below(self) -> Iterator[Node]:
        """Itself and the objects whose first path leads through it."""
        pending = [self]
        while pending:
            yield (node := pending.pop())
            pending += [place.node for place in node.children if place.node.first is place]


@dataclass(frozen=True, slots=True)
class _Kind:
    opaque: bool
    never_entered: bool
    surrounding: bool
    items: Callable[[Any], Iterator[Child]] | None
    slots: list[Any]


class Walk:
    """`nodes` and `places` are depth first, except that a submodule is always found at its registered path.

    They refer to each other. A `with` block parts them at its end, so that what they hold is freed at once.
    """

    def __init__(
        self, roots: Iterable[tuple[str | None, object]], opaque: Callable[[type], bool] | None = None
    ) -> None:
        """Each root has a name for its paths to start with, or none. `opaque` types are not looked into."""
        self.nodes: list[Node] = []
        self.places: list[Place] = []
        self.tensors: list[Node] = []
        self.roots: list[Place] = []
        self._by_id: dict[int, Node] = {}
        self._kinds: dict[type, _Kind] = {}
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

    def _kind(self, cls: type) -> _Kind:
        if (kind := self._kinds.get(cls)) is None:
            claimed = self._opaque is not None and self._opaque(cls)
            never, surrounding = boundaries.is_never_entered(cls), boundaries.is_surrounding(cls)
            kind = _Kind(
                opaque=claimed,
                never_entered=never and not claimed,
                surrounding=surrounding and not claimed,
                items=containers.item_lister(cls),
                slots=containers.slots_of(cls),
            )
            self._kinds[cls] = kind
        return kind

    def _link(
        self, holder: Node | None, link: Link, name: Step | None, obj: object, put: Put | None
    ) -> Place:
        place = Place(holder, link, name, put)
        node = self._by_id.get(id(obj))
        if node is None:
            module = holder if holder is None or holder.is_module else holder.module
            node = self._by_id[id(obj)] = Node(obj, place, module, containers.is_module(obj))
        place.node = node
        node.places.append(place)
        if holder is not None:
            holder.children.append(place)
        if node.first is place and link is not Link.SUBMODULE and node.is_module:
            self._claim_submodules(node)
        return place

    def _claim_submodules(self, top: Node) -> None:
        top.registered = top.module is None
        pending = [top]
        while pending:
            node = pending.pop()
            if self._kind(type(node.obj)).opaque:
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
        kind = self._kind(cls)
        if kind.never_entered or kind.opaque or boundaries.is_shared_function(obj):
            return
        if issubclass(cls, torch.Tensor):
            self._expand_tensor(node)
            return
        if kind.items is not None:
            self._add(node, Link.ITEM, kind.items(obj))
        attributes = containers.attributes(obj, kind.slots)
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
        for name, value, put in children:
            cls = type(value)
            kind = self._kinds.get(cls) or self._kind(cls)
            is_empty = cls in _PLAIN_CONTAINERS and not value and not containers.instance_dict(value)
            if not (kind.never_entered or kind.surrounding or is_empty):
                self._link(node, link, name, value, put)
