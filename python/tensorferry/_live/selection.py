"""Finds the live objects that `skip` selects. The engine does the matching, as it does in a file."""

import contextlib
from collections.abc import Iterator
from functools import partial

from tensorferry import _core
from tensorferry._live import boundaries
from tensorferry._live.bookkeeping import number_optimizer_state
from tensorferry._live.layers import PlainLayers
from tensorferry._live.mover import walk_for_move
from tensorferry._live.own_way import own_way
from tensorferry._live.plan import is_trainable_leaf
from tensorferry._live.walk import Depth, Link, Node, Place, Walk

_MAX_PATHS_FOR_HINT = 100_000
_MAX_LISTED_ITEMS = 1000


@contextlib.contextmanager
def walk_with_skipped(
    obj: object, selectors: list[str], layers: PlainLayers
) -> Iterator[tuple[Walk, set[Node]]]:
    """Yields a walk that has kept out of what is selected, and the selected nodes with their descendants.

    A selector without a match raises ArgumentError. Without selectors, the walk leaves `layers` out.
    """
    if not selectors:
        with contextlib.closing(layers), layers.walk(partial(walk_for_move, obj)) as walk:
            yield walk, set()
        return
    with walk_for_move(obj, _Guide(selectors).depth_of) as walk:
        skipped = _select(obj, walk, selectors)
        if not (skipped and _has_loose_parameters(walk, skipped)):
            yield walk, skipped
            return
    # An optimizer has parameters of modules that the walk has not seen, so those may be among the skipped.
    with walk_for_move(obj) as walk:
        yield walk, _select(obj, walk, selectors)


class _Guide:
    """Keeps a walk out of what the selectors select."""

    def __init__(self, selectors: list[str], *, only_searching: bool = False) -> None:
        self._states: dict[Node | None, _core.Matches | None] = {None: _core.Matches(selectors)}
        self._selected: set[Node | None] = set()
        self._only_searching = only_searching

    def depth_of(self, node: Node) -> Depth:
        origin, step = node.first.segment()
        before = self._states[origin]
        states = before if step is None or before is None else before.step(step)
        self._states[node] = states
        if node.first.holder in self._selected or (states and states.ending):
            self._selected.add(node)
            return Depth.RELEVANT if _is_within_reach_of_an_owner(node) else Depth.NOTHING
        # The path of a submodule's attribute starts at the outermost module.
        may_match = states or (node.first.link is Link.SUBMODULE and before)
        if self._only_searching:
            is_outside = node.first.holder is not None and boundaries.is_infrastructure(type(node.obj))
            return Depth.EVERYTHING if may_match and not is_outside else Depth.NOTHING
        # Listing every child is quicker than searching one that turns out to be selected.
        is_large = isinstance(node.obj, dict | list | tuple) and len(node.obj) > _MAX_LISTED_ITEMS
        return Depth.EVERYTHING if may_match and not is_large else Depth.RELEVANT


def _is_within_reach_of_an_owner(node: Node) -> bool:
    """True if a holder's own moving code may convert what the node holds, which then has to be known."""
    place = node.first
    while (holder := place.holder) is not None:
        way = own_way(holder.obj)
        if holder.is_module:
            return way is not None and place.link is Link.ATTRIBUTE and place.name in way.names_in(holder.obj)
        if way is not None:
            return True
        place = holder.first
    return False


def _has_loose_parameters(walk: Walk, skipped: set[Node]) -> bool:
    return any(
        node not in skipped and is_trainable_leaf(node.obj) and all(p.link is Link.ITEM for p in node.places)
        for node in walk.tensors
        if node.first.link is Link.ITEM
    )


def _select(obj: object, walk: Walk, selectors: list[str]) -> set[Node]:
    number_optimizer_state(walk)
    selected: set[Node] = set()
    subtrees, matched = _matches(walk, selectors)
    for selector in selectors:
        if selector not in matched and not _matches_anything(obj, selector):
            paths = [place.path for place in walk.places[:_MAX_PATHS_FOR_HINT]]
            _core.fail_no_match(f"this {type(obj).__name__}", selector, paths)
    for top in subtrees:
        if top not in selected:
            selected.update(top.subtree())
    return selected


def _matches_anything(obj: object, selector: str) -> bool:
    """Also looks where a move need not: inside what else is skipped, and at data that has no tensors."""
    # A wildcard has to match something that holds data, since listing every number and string takes long.
    everything = None if "*" in selector else _core.Sieve(lambda _: (_core.Contents.RELEVANT, False, []), [])
    with walk_for_move(obj, _Guide([selector], only_searching=True).depth_of, everything) as walk:
        number_optimizer_state(walk)
        return bool(_matches(walk, [selector])[0])


def _matches(walk: Walk, selectors: list[str]) -> tuple[list[Node], set[str]]:
    """Returns the selected nodes, and the selectors that select any."""
    states: dict[Node | None, tuple[_core.Matches | None, bool]] = {None: (_core.Matches(selectors), False)}
    found, matched = [], set()
    for place in walk.places:
        origin, step = place.segment()
        state, is_selected = states[origin]
        if state is not None and step is not None:
            state = state.step(step)
        ending = state.ending if state else []
        is_selected = is_selected or bool(ending)
        if place.node.first is place:
            states[place.node] = state, is_selected
        if is_selected and not _is_cycle(place):
            found.append(place.node)
            matched.update(ending)
    return found, matched


def _is_cycle(place: Place) -> bool:
    """True if the place refers to an object that encloses it, which makes a cycle."""
    holder = None if place.node.first is place or not place.node.children else place.holder
    while holder is not None and holder is not place.node:
        holder = holder.first.holder
    return holder is not None
