"""Finds the live objects that a selector selects. The engine does the matching, as it does in a file."""

from tensorferry import _core
from tensorferry._live.bookkeeping import number_optimizer_state
from tensorferry._live.walk import Node, Place, Walk

_MAX_PATHS_FOR_HINT = 100_000


def select(walk: Walk, selectors: list[str], subject: str) -> set[Node]:
    """Returns the selected nodes and their descendants. A selector without a match raises ArgumentError."""
    if selectors:
        number_optimizer_state(walk)
    selected: set[Node] = set()
    for selector in selectors:
        subtrees = _matches(walk, selector)
        if not subtrees:
            paths = [place.path for place in walk.places[:_MAX_PATHS_FOR_HINT]]
            _core.fail_no_match(subject, selector, paths)
        for top in subtrees:
            if top not in selected:
                selected.update(top.subtree())
    return selected


def _matches(walk: Walk, selector: str) -> list[Node]:
    states: dict[Node | None, _core.Match | None] = {None: _core.Match(selector)}
    found = []
    for place in walk.places:
        origin, step = place.segment()
        state = states[origin]
        if state is not None and step is not None:
            state = state.step(step)
        if place.node.first is place:
            states[place.node] = state
        if state is not None and state.selected and not _is_cycle(place):
            found.append(place.node)
    return found


def _is_cycle(place: Place) -> bool:
    """True if the place refers to an object that encloses it, which makes a cycle."""
    holder = None if place.node.first is place or not place.node.children else place.holder
    while holder is not None and holder is not place.node:
        holder = holder.first.holder
    return holder is not None
