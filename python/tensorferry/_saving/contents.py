"""Walks an object that is about to be pickled, and predicts the paths that it will have in the file.

The walk cannot see through a custom `__reduce__` or `__getstate__`, so the engine makes the final decision on
what a selector selects. The walk only keeps dropped objects from being pickled, and finds the path of an
object that cannot be pickled.
"""

import gc
import pickle
import types
from collections import deque
from collections.abc import Iterator
from typing import Any, TypeAlias

import torch

from tensorferry import _core
from tensorferry._placeholder import Placeholder

Step: TypeAlias = str | int | tuple[str]

_PLAIN = (type(None), bool, int, float, complex, str, bytes)
_BY_NAME = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType)


def key_step(key: object, position: int) -> Step:
    if key is None or isinstance(key, bool):
        return (str(key),)
    return key if type(key) is str or type(key) is int else (f"value {position}",)


def _children(obj: Any) -> Iterator[tuple[Step, Any]]:
    if isinstance(obj, _PLAIN + _BY_NAME):
        return
    if isinstance(obj, Placeholder):
        attributes = [item for part in obj._attributes() for item in part.items()]
    else:
        try:
            state: Any = object.__getstate__(obj)  # This is `__dict__`, or a pair of that and the slots.
        except TypeError:
            state = getattr(obj, "__dict__", None)
        attributes = [
            item for part in (state if isinstance(state, tuple) else [state]) for item in (part or {}).items()
        ]
    if isinstance(obj, dict):
        yield from ((key_step(key, i), value) for i, (key, value) in enumerate(dict.items(obj)))
    elif isinstance(obj, tuple) and type(obj) is not tuple:
        yield ("args",), tuple(obj)
    elif isinstance(obj, list | tuple | set | frozenset | deque):
        yield from enumerate(obj)
    yield from ((name, value) for name, value in attributes if isinstance(name, str))


def _is_constant(obj: object) -> bool:
    """Returns True for a value that always pickles, and that other objects' pickles may need too."""
    if isinstance(obj, type | types.FunctionType) or (
        isinstance(obj, types.BuiltinFunctionType) and isinstance(obj.__self__, types.ModuleType)
    ):
        try:
            return bool(pickle.dumps(obj))
        except (pickle.PicklingError, AttributeError, TypeError):
            return False
    return type(obj) in (*_PLAIN, torch.dtype, torch.layout, torch.qscheme) or (
        type(obj) is tuple and not obj
    )


def find_dropped(root: object, selectors: list[str]) -> tuple[list[object], set[str]]:
    """Returns the objects that the selectors select, and the selectors that match inside those objects."""
    dropped: dict[int, object] = {}
    hidden: set[str] = set()
    # A dropped object's child may also be kept at another path, so it can be visited twice.
    seen: dict[tuple[int, bool], object] = {}
    pending = [(root, _core.Matches(selectors), False)]
    while pending:
        obj, matches, within = pending.pop()
        if within:
            hidden.update(matches.ending)
        elif matches.ending and obj is not root and not _is_constant(obj):
            dropped[id(obj)], within = obj, True
        if matches.can_go_on and (id(obj), within) not in seen:
            seen[id(obj), within] = obj
            pending += [(child, following, within) for child, following in _follow(obj, matches)]
    return list(dropped.values()), hidden


def _follow(obj: object, matches: _core.Matches) -> list[tuple[object, _core.Matches]]:
    """Returns the children in which a selector can still match, from the last to the first."""
    return [(child, stepped) for step, child in _children(obj) if (stepped := matches.step(step))][::-1]


def sections_selected(root: dict[Any, Any], selectors: list[str]) -> dict[str, set[Any]]:
    """Returns, for each selector, the keys of `root` under which it selects something."""
    start = _core.Matches(selectors)
    found: dict[str, set[Any]] = {selector: set() for selector in selectors}
    for position, (key, value) in enumerate(root.items()):
        matches = start.step(key_step(key, position))
        for selector in {*start.ending, *(_ending_within(value, matches) if matches else ())}:
            found[selector].add(key)
    return found


def _ending_within(root: object, start: _core.Matches) -> Iterator[str]:
    seen: dict[int, object] = {}
    pending = [(root, start)]
    while pending:
        obj, matches = pending.pop()
        yield from matches.ending
        if matches.can_go_on and id(obj) not in seen:
            seen[id(obj)] = obj
            pending += _follow(obj, matches)


def paths_to(root: object, wanted: object, omitted: list[object]) -> list[str]:
    """Returns the paths of `wanted`, or else of the objects that refer to it, such as a class's instances."""
    exact: list[list[Step]] = []
    near: list[list[Step]] = []
    skipped, seen = set(map(id, omitted)), {}
    pending: list[tuple[object, list[Step]]] = [(root, [])]
    while pending:
        obj, steps = pending.pop()
        if obj is wanted:
            exact.append(steps)
        elif id(obj) not in skipped and type(obj) not in _PLAIN:
            if any(part is wanted for part in gc.get_referents(obj)):
                near.append(steps)
            if id(obj) not in seen:
                seen[id(obj)] = obj
                pending += [(child, [*steps, step]) for step, child in reversed(list(_children(obj)))]
    return [_core.path_text(steps) for steps in exact or near if steps]
