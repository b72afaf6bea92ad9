"""The models and optimizers that were at work when an error was raised, and what they hold."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import nn

from tensorferry._explain.operands import Operand, tensors_in
from tensorferry._explain.source import Frame, callers_of
from tensorferry._explain.values import is_a, is_module, weights_of
from tensorferry._inventory import TensorRow
from tensorferry._live.audit import inventory_of, named_roots
from tensorferry._live.containers import instance_dict
from tensorferry._live.conversion import storage_id, views_a_storage
from tensorferry._live.walk import Place, Walk


@dataclass(frozen=True, eq=False)
class Held:
    """A tensor of a model or an optimizer."""

    place: Place
    row: TensorRow

    @property
    def operand(self) -> Operand:
        tensor = self.place.node.obj
        return Operand(self.row.path, tensor.device, tensor)

    @property
    def is_stray(self) -> bool:
        """Weights on an accelerator were put there, even if most of the model's are still on the CPU."""
        outvoted = self.row.role == "parameter" and self.row.belongs_on == "cpu"
        return self.row.belongs_on is not None and not outvoted

    @property
    def module(self) -> nn.Module | None:
        holder = self.place.holder
        node = holder if holder is None or is_module(holder.obj) else holder.module
        return node.obj if node else None

    @property
    def root(self) -> object:
        place = self.place
        while place.holder is not None:
            place = place.holder.first
        return place.node.obj


class ErrorContext:
    def __init__(self, frames: list[Frame], given: Iterable[object]) -> None:
        self.frames = _enclosing_calls(frames[0]) + frames if frames else []
        self.users = [frame for frame in self.frames if frame.is_users]
        selves = [(frame, frame.variables.get("self")) for frame in self.frames]
        self.running: list[tuple[Frame, Any]] = [pair for pair in selves if is_module(pair[1])]
        """The modules whose methods were running, outermost first."""
        variables = [pair for frame in self.users for pair in _variables(frame) if _is_subject(pair[1])]
        self._names = {id(value): name for name, value in reversed(variables)}
        given = list(given)
        at_work = [obj for _, obj in selves if _is_subject(obj)]
        # As in a backward pass, the model may be no more than a variable of the caller's.
        subjects = _outermost([*given, *at_work, *([] if given else [value for _, value in variables])])
        self._walk = Walk(self._roots(subjects))
        inventory, places = inventory_of(self._walk)
        self.everything = [Held(*pair) for pair in zip(places, inventory.tensors, strict=True)]
        self._by_id: dict[int, Held] = {}
        self._by_storage: dict[int, Held] = {}
        for held in sorted(self.everything, key=lambda held: not held.place.is_registered):
            tensor = held.place.node.obj
            self._by_id.setdefault(id(tensor), held)
            if views_a_storage(tensor):
                self._by_storage.setdefault(storage_id(tensor), held)

    def _roots(self, subjects: list[object]) -> list[tuple[str | None, object]]:
        roots = named_roots((self._names.get(id(obj)), obj) for obj in subjects)
        if not self.running and sum(map(is_module, subjects)) > 1:  # Nothing makes one of them "the" model.
            roots[0] = (self._names.get(id(roots[0][1])), roots[0][1])
        return roots

    def held(self, operand: Operand) -> Held | None:
        """The tensor's own place, or that of the tensor which it is a view of."""
        tensor = operand.tensor
        if tensor is None:
            return None
        if id(tensor) in self._by_id or not views_a_storage(tensor):
            return self._by_id.get(id(tensor))
        return self._by_storage.get(storage_id(tensor))

    @cached_property
    def inputs(self) -> list[Operand]:
        """What the outermost module was called with."""
        return passed_to(self.running[0][0]) if self.running else []

    @cached_property
    def weight_devices(self) -> set[torch.device]:
        """Where weights rightly are."""
        weights = [held for held in self.everything if held.row.role == "parameter" and not held.is_stray]
        return {held.operand.device for held in weights}

    def variable_for(self, obj: object) -> str:
        """What the user calls a model or an optimizer."""
        return self._names.get(id(obj), "optimizer" if is_a(obj, torch.optim.Optimizer) else "model")

    def module_name(self, module: nn.Module) -> str:
        node = self._walk.find(module)
        return node.first.path if node and node.first.holder else type(module).__name__

    def home(self, among: list[torch.device]) -> torch.device | None:
        """Which of these devices has most of the weights that were at work."""
        modules = [module for _, module in reversed(self.running)]
        modules += [place.node.obj for place in self._walk.roots if is_module(place.node.obj)]
        for module in modules:
            counts = Counter(weight.device for weight in weights_of(module) if weight.device in among)
            if counts:
                return counts.most_common(1)[0][0]
        return None

    def caller_of(self, frame: Frame) -> Frame | None:
        """The nearest of the user's frames above it."""
        above = self.frames[: self.frames.index(frame)]
        return next((caller for caller in reversed(above) if caller.is_users), None)


def passed_to(frame: Frame) -> list[Operand]:
    return [found for name in frame.parameters for found in tensors_in(frame.variables.get(name), name, 5)]


def _is_subject(value: object) -> bool:
    return is_module(value) or is_a(value, torch.optim.Optimizer)


def _enclosing_calls(frame: Frame) -> list[Frame]:
    """If the error was caught inside a module, the frames from the call of the outermost module down."""
    callers = callers_of(frame)
    for index, caller in enumerate(callers):
        if caller.code.co_varnames[:1] == ("self",) and is_module(caller.variables.get("self")):
            return callers[max(index - 1, 0) :]
    return []


def _variables(frame: Frame) -> list[tuple[str, object]]:
    """Its own, the globals that it uses, and the attributes of a `self` such as a trainer."""
    scope = frame.frame.f_globals
    found = [(name, value) for name, value in frame.variables.items() if name != "self"]
    found += [(name, scope[name]) for name in frame.code.co_names if name in scope]
    if not _is_subject(owner := frame.variables.get("self")):
        found += [(f"self.{name}", value) for name, value in instance_dict(owner).items()]
    return found


def _outermost(objs: list[object]) -> list[object]:
    """Without those that another one holds, so that each tensor has the path that `audit` gives it."""
    walks: list[Walk] = []
    for obj in objs:
        if not any(walk.find(obj) for walk in walks):
            new = Walk([(None, obj)])
            kept = [new if new.find(walk.roots[0].node.obj) else walk for walk in walks]
            walks = list(dict.fromkeys([*kept, new]))
    return [walk.roots[0].node.obj for walk in walks]
