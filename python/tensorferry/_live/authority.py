"""Decides which tensors an object's own moving code speaks for, and what becomes of those that it left.

An "owner" is an object whose class has its own way of moving. That code speaks for all that the owner holds,
with one exception: a module's plain attributes, which `Module.to` never sees. Only the module's own class
speaks for those, and only for the ones that it sets or names. The others were merely forgotten, and follow
the module's weights. docs/moving.md states the rule for users.
"""

import itertools
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import nn

from tensorferry._live import placement
from tensorferry._live.conversion import NO_CHANGE, Request
from tensorferry._live.own_way import OwnWay, class_way, own_way
from tensorferry._live.walk import Link, Node, Place, Walk

_REGISTERED = (Link.PARAMETER, Link.BUFFER)


@dataclass(frozen=True, slots=True)
class Scope:
    """What holds for an object, because of the path on which it was reached."""

    request: Request  # What happens to the things in it that no owner speaks for.
    speaker: Node | None = None  # The owner that speaks for it.
    unasked: Request = NO_CHANGE  # The part of the move that the speaker has no way of doing.
    is_meant: bool = False  # True if the speaker can only have left it on purpose.
    is_inside_owner: bool = False


@dataclass
class Verdicts:
    due: dict[Node, Request] = field(default_factory=dict)
    """The outermost owners whose code has yet to run. Nothing inside them has been judged."""
    scopes: dict[Node, Scope] = field(default_factory=dict)


def has_owners(walk: Walk) -> bool:
    return any(map(class_way, walk.classes)) or any(own_way(node.obj) for node in walk.modules)


class Judge:
    """Goes through a walk from its roots. A path on which no owner speaks is preferred."""

    def __init__(
        self, walk: Walk, *, done: dict[int, Request], exempt: set[Node], left_to_apply: frozenset[int]
    ) -> None:
        """`done` has the ids of the owners whose code has run, and what each was asked for.

        `exempt` nodes are not owners. `left_to_apply` has the ids of modules whose `_apply` the caller runs.
        """
        self._walk, self._done, self._exempt, self._left_to_apply = walk, done, exempt, left_to_apply
        self._verdicts = Verdicts()

    def run(self, request: Request) -> Verdicts:
        scopes, ranks = self._verdicts.scopes, dict[Node, int]()
        pending = deque((place, Scope(request)) for place in self._walk.roots)
        while pending:
            place, scope = pending.popleft()
            node = place.node
            if node.is_tensor:  # Its registered place decides, and an owner's claim beats any other path.
                rank = 2 * (place.link in _REGISTERED) + (scope.speaker is not None)
                if rank > ranks.get(node, -1):
                    if node not in ranks:
                        pending += [(inner, Scope(scope.request)) for inner in node.children]
                    scopes[node], ranks[node] = scope, rank
            elif node not in scopes and (
                place.link is Link.SUBMODULE or node.first.link is not Link.SUBMODULE
            ):
                scopes[node] = scope = self._enter(node, scope)
                if node not in self._verdicts.due:
                    for inner in reversed(list(self._children(node, scope))):
                        (pending.append if inner[1].speaker else pending.appendleft)(inner)
        return self._verdicts

    def _enter(self, node: Node, scope: Scope) -> Scope:
        way = None if node in self._exempt else own_way(node.obj)
        if way is not None and id(node.obj) in self._done:
            unasked = NO_CHANGE if node.is_module else way.unasked(self._done[id(node.obj)])
            scope = Scope(scope.request, node, unasked, is_meant=node.is_module, is_inside_owner=True)
        elif way is not None and scope.speaker is None and id(node.obj) not in self._left_to_apply:
            self._verdicts.due[node] = scope.request
        elif way is not None and not scope.unasked.is_empty:
            self._verdicts.due[node] = scope.unasked
        elif issubclass(type(node.obj), torch.optim.Optimizer):
            return Scope(scope.request)  # Its state follows its parameters.
        if not node.is_module:
            return scope
        if scope.speaker is not None:
            scope = replace(scope, request=_done_to_weights(node.obj, scope))
        if (
            way is not None
            and id(node.obj) not in self._done
            and self._needs_its_to(node, way, scope.request)
        ):
            self._verdicts.due.setdefault(node, scope.request)
        return scope

    def _needs_its_to(self, node: Node, way: OwnWay, request: Request) -> bool:
        """True if a module's `to` has work to do that its parent, which calls only `_apply`, missed."""
        if not way.has_to or (node.first.holder is None and id(node.obj) in self._left_to_apply):
            return False
        names = way.names_in(node.obj)
        held = (place.node for place in node.children if place.link is Link.ATTRIBUTE and place.name in names)
        tensors = (inner.obj for top in held for inner in top.subtree() if inner.is_tensor)
        return any(request.changes(tensor) and not isinstance(tensor, nn.Parameter) for tensor in tensors)

    def _children(self, node: Node, scope: Scope) -> Iterator[tuple[Place, Scope]]:
        speaker = scope.speaker
        if node.is_module:
            yield from self._children_of_module(node, scope)
        elif speaker is node and (way := own_way(node.obj)):
            names, meant = way.names_in(node.obj), replace(scope, is_meant=True)
            yield from ((place, meant if place.name in names else scope) for place in node.children)
        else:  # Naming a container says nothing about each thing in it.
            is_pending = speaker is not None and id(speaker.obj) in self._left_to_apply
            inner = replace(scope, is_meant=False) if scope.is_meant and not is_pending else scope
            yield from ((place, inner) for place in node.children)

    def _children_of_module(self, node: Node, scope: Scope) -> Iterator[tuple[Place, Scope]]:
        way = None if node in self._exempt else own_way(node.obj)
        is_movable = placement.has_move_hooks(node.obj)  # It has asked for its attributes to follow.
        forgotten = Scope(scope.request, is_inside_owner=scope.is_inside_owner and not is_movable)
        names = way.names_in(node.obj) if way else set()
        asked = self._done.get(id(node.obj))
        unasked = way.unasked(asked) if way and asked else scope.unasked
        for place in node.children:
            if place.link not in (*_REGISTERED, Link.SUBMODULE):
                is_named = place.name in names
                is_own = way is not None and (is_named or (not is_movable and way.sets(place.name)))
                own = Scope(scope.request, node, unasked, is_named, is_inside_owner=True)
                yield place, own if is_own else forgotten
            elif way and place.name in way.named and (scope.speaker or id(node.obj) in self._left_to_apply):
                yield place, replace(scope, speaker=node, is_meant=True)
            else:
                yield place, scope


def _done_to_weights(module: nn.Module, scope: Scope) -> Request:
    """Returns the part of the request that the speaker has done to the module, or was not asked for."""
    request = scope.request

    def tensors() -> Iterator[torch.Tensor]:
        return itertools.chain(nn.Module.parameters(module), nn.Module.buffers(module))

    def reached(values: Iterator[object], wanted: object) -> bool:
        first = next(values, wanted)
        return first == wanted or wanted in values

    moved = request.device and reached((tensor.device for tensor in tensors()), request.device)
    cast = request.dtype and reached((t.dtype for t in tensors() if t.is_floating_point()), request.dtype)
    return Request(
        request.device if moved else scope.unasked.device,
        request.dtype if cast else scope.unasked.dtype,
        request.non_blocking,
    )
