"""Finds, among the variables of the user's frames, the objects that may hold the tensor."""

from collections import deque

import torch

from tensorferry._explain.source import Frame
from tensorferry._explain.values import elements, entries, is_a, is_module
from tensorferry._live import boundaries, containers
from tensorferry._live.leftovers import is_batch

_MAX_GROUP = 1000


def is_model_or_optimizer(value: object) -> bool:
    return is_module(value) or is_a(value, torch.optim.Optimizer)


def is_container(value: object) -> bool:
    return is_a(value, dict | list | tuple | deque)


def variables_of(frame: Frame) -> list[tuple[str, object]]:
    """Returns a frame's locals, the globals that it uses, and the attributes of a `self` like a trainer."""
    scope = frame.frame.f_globals
    found = [(name, value) for name, value in frame.variables.items() if name != "self"]
    found += [(name, scope[name]) for name in frame.code.co_names if name in scope]
    if not is_model_or_optimizer(owner := frame.variables.get("self")):
        found += [(f"self.{name}", value) for name, value in containers.instance_dict(owner).items()]
    return found


def best_names(frames: list[Frame]) -> dict[int, str]:
    """Maps the id of each variable's value to its outermost name. A loop's variable is the last resort."""
    names: dict[int, str] = {}
    for frame in frames:
        for name, value in variables_of(frame):
            if name not in frame.loop_variables:
                names.setdefault(id(value), name)
    for frame in frames:
        for name, value in frame.variables.items():
            if name in frame.loop_variables or not is_model_or_optimizer(value):
                names.setdefault(id(value), name)
    return names


def groups_of(frames: list[Frame], running: list[object]) -> list[object]:
    """Returns the lists and dicts from which a loop or a subscript took an object whose method is running."""
    wanted, groups = {id(obj) for obj in running if obj is not None and not is_a(obj, torch.Tensor)}, []
    for frame in frames:
        used = frame.iterated() | frame.names
        for name, value in variables_of(frame):
            if name.partition(".")[0] in used and name not in frame.starred and is_container(value):
                mapping = entries(value)
                members = list(dict.values(mapping)) if mapping is not None else elements(value) or []
                if not wanted.isdisjoint(map(id, members[:_MAX_GROUP])):
                    groups.append(value)
    return groups


def helpers_in(frames: list[Frame]) -> list[object]:
    """Returns the objects, other than models and optimizers, whose tensors last beyond the failing line.

    A plain list or dict may as well be a batch or a data set, so it counts only if the code writes into it.
    """
    if not frames:
        return []
    last = frames[-1]
    used = last.names | last.iterated()
    written = last.written | last.iterated(last.written)
    found = [frame.variables.get("self") for frame in frames]
    found = [obj for obj in found if _is_helper(obj) and (obj is found[-1] or not _is_around_a_model(obj))]
    for name, value in variables_of(last):
        if is_container(value):
            found += [value] if name in written and name not in last.loop_variables else []
        elif name in used and _is_helper(value) and not is_batch(value) and not _is_around_a_model(value):
            found.append(value)
    return found


def _is_helper(value: object) -> bool:
    cls = type(value)
    is_other = (
        issubclass(cls, torch.Tensor) or is_model_or_optimizer(value) or boundaries.is_never_entered(cls)
    )
    return not is_other and (is_container(value) or containers.item_lister(cls) is None)


def _is_around_a_model(value: object) -> bool:
    return boundaries.is_infrastructure(type(value))
