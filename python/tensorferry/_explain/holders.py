"""Finds, among the variables of the user's frames, the objects that may hold the tensor."""

import itertools
from collections import deque

import torch

from tensorferry._explain.operands import tensors_in
from tensorferry._explain.source import Frame
from tensorferry._explain.values import elements, entries, is_a, is_module
from tensorferry._live import boundaries, containers
from tensorferry._live.conversion import storage_id, views_a_storage
from tensorferry._live.leftovers import is_batch

_MAX_GROUP = 1000
_MAX_TENSORS = 100_000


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

    A list, a dict or a dataclass may as well be a batch or a data set. So it counts only if the code writes
    into one of its tensors, or goes through it side by side with a model's weights.
    """
    if not frames:
        return []
    last = frames[-1]
    used = last.names | last.iterated()
    found = [frame.variables.get("self") for frame in frames]
    found = [obj for obj in found if _is_helper(obj) and (obj is found[-1] or not _is_around_a_model(obj))]
    for name, value in variables_of(last):
        if name in used and _is_helper(value) and not _is_data(value) and not _is_around_a_model(value):
            found.append(value)
    return found + _data_that_lasts(frames)


def _data_that_lasts(frames: list[Frame]) -> list[object]:
    """Finds those holders by their tensors' memory, so that aliases and arguments lead to them too."""
    last = frames[-1]
    names = (last.written | last.beside_weights) & (last.names | last.loop_variables)
    values = [(name, value) for name, value in variables_of(last) if name in names]
    memory = {key for name, value in values for key in _memory_of(value, name)}
    return [
        value
        for frame in (frames if memory else ())
        for name, value in variables_of(frame)
        if _is_data(value) and name not in frame.loop_variables and name not in frame.starred
        if not memory.isdisjoint(_memory_of(value, name))
    ]


def _memory_of(value: object, name: str) -> set[int]:
    tensors = (found.tensor for found in itertools.islice(tensors_in(value, name, 3), _MAX_TENSORS))
    return {storage_id(tensor) for tensor in tensors if tensor is not None and views_a_storage(tensor)}


def _is_data(value: object) -> bool:
    return is_container(value) or (_is_helper(value) and is_batch(value))


def _is_helper(value: object) -> bool:
    cls = type(value)
    is_other = (
        issubclass(cls, torch.Tensor) or is_model_or_optimizer(value) or boundaries.is_never_entered(cls)
    )
    return not is_other and (is_container(value) or containers.item_lister(cls) is None)


def _is_around_a_model(value: object) -> bool:
    return boundaries.is_infrastructure(type(value))
