"""Collects the models, optimizers and helpers that were in use when an error was raised."""

import itertools
from collections import Counter
from collections.abc import Container, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import nn

from tensorferry._explain import holders
from tensorferry._explain.comprehensions import restore_variables
from tensorferry._explain.operands import Operand, tensors_in
from tensorferry._explain.source import Frame, callers_of
from tensorferry._explain.values import is_a, is_module, weights_of
from tensorferry._inventory import TensorRow
from tensorferry._live.audit import inventory_of, named_roots
from tensorferry._live.conversion import storage_id, views_a_storage
from tensorferry._live.deliberate import find_deliberate
from tensorferry._live.walk import Depth, Link, Node, Place, Walk


@dataclass(frozen=True, eq=False)
class HeldTensor:
    """A tensor that a model, an optimizer or a helper holds, with its row in the audit."""

    place: Place
    row: TensorRow

    @property
    def operand(self) -> Operand:
        tensor = self.place.node.obj
        return Operand(self.row.path, tensor.device, tensor)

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
        for frame, callee in itertools.zip_longest(frames, frames[1:]):
            if frame.is_user_code:
                restore_variables(frame, callee)
        self.frames = _enclosing_calls(frames[0]) + frames if frames else []
        self.user_frames = [frame for frame in self.frames if frame.is_user_code]
        selves = [(frame, frame.variables.get("self")) for frame in self.frames]
        self.running: list[tuple[Frame, Any]] = [pair for pair in selves if is_module(pair[1])]
        """The modules whose methods were running, outermost first."""
        variables = [pair for frame in self.user_frames for pair in holders.variables_of(frame)]
        models = [value for _, value in variables if holders.is_model_or_optimizer(value)]
        self._names = holders.best_names(self.user_frames)
        given = list(given)
        running_objects = [obj for _, obj in selves if holders.is_model_or_optimizer(obj)]
        groups = holders.groups_of(self.user_frames, [obj for _, obj in selves])
        # The model may not be running at all, as in a backward pass, so the user's variables count too.
        owners = _outermost([*given, *groups, *running_objects, *([] if given else models)])
        roots = self._roots(owners)
        taken = {id(obj) for obj in owners}
        self.helpers = [obj for obj in holders.helpers_in(self.user_frames) if id(obj) not in taken]
        """The objects that may hold tensors for a model, such as its moving average."""
        with Walk(roots) as walk:
            self.helpers = _outermost(
                [obj for obj in self.helpers if walk.find(obj) is None], apart_from=taken
            )
        self._walk = Walk([*roots, *((self._label(obj), obj) for obj in self.helpers)])
        inventory, places = inventory_of(self._walk)
        self.held_tensors = [HeldTensor(*pair) for pair in zip(places, inventory.tensors, strict=True)]
        self._by_id: dict[int, HeldTensor] = {}
        self._by_storage: dict[int, HeldTensor] = {}
        for held in sorted(self.held_tensors, key=lambda held: not held.place.is_registered):
            tensor = held.place.node.obj
            self._by_id.setdefault(id(tensor), held)
            if views_a_storage(tensor):
                self._by_storage.setdefault(storage_id(tensor), held)

    def _roots(self, owners: list[object]) -> list[tuple[str | None, object]]:
        roots = named_roots((self._names.get(id(obj)), obj) for obj in owners)
        # With several models and none running, the first one's paths also start with its variable's name.
        is_ambiguous = not self.running and sum(map(is_module, owners)) > 1
        if is_ambiguous or (roots and holders.is_container(roots[0][1]) and id(roots[0][1]) in self._names):
            roots[0] = (self._names.get(id(roots[0][1])), roots[0][1])
        return roots

    def _label(self, helper: object) -> str:
        name = self._names.get(id(helper), "self")
        return type(helper).__name__ if name == "self" else name

    def is_stray(self, held: HeldTensor) -> bool:
        """Agrees with `audit`, unless the model's inputs show that a weight is on its device on purpose."""
        row = held.row
        if row.role == "parameter" and row.belongs_on == "cpu":
            return held.operand.device not in {given.device for given in self.inputs}
        return row.belongs_on is not None

    def overruled_stray(self, blamed: HeldTensor) -> HeldTensor | None:
        """Returns the weight that `audit` calls a stray, if the model's inputs put the blame on another."""
        if blamed.row.belongs_on is not None or blamed.row.device != "cpu":
            return None
        strays = (held for held in self.held_tensors if held.row.belongs_on and held.root is blamed.root)
        return next((held for held in strays if not self.is_stray(held)), None)

    def is_in_helper(self, held: HeldTensor) -> bool:
        return any(held.root is helper for helper in self.helpers)

    def left_by(self, held: HeldTensor) -> str | None:
        """Returns the name of the code that would keep `ferry.to` from moving the tensor, if there is any."""
        return self._deliberate.get(held.place.node)

    @cached_property
    def _deliberate(self) -> dict[Node, str]:
        return find_deliberate(self._walk)

    def held_by(self, holder: object) -> list[HeldTensor]:
        node = self._walk.find(holder)
        inside = set(node.subtree()) if node else set()
        return [held for held in self.held_tensors if held.place.holder in inside]

    def expression_of(self, holder: object) -> str | None:
        node = self._walk.find(holder)
        return self.expression_for(node.first) if node else None

    def expression_for(self, place: Place) -> str | None:
        """Returns Python source that names the place, or None if only a path can."""
        parts = []
        while (holder := place.holder) is not None:
            name = place.name
            if place.link is Link.ITEM and is_a(holder.obj, dict | list) and type(name) in (str, int):
                parts.append(f"[{name!r}]")
            elif (
                place.link is not Link.ITEM
                and isinstance(name, str)
                and (name.isidentifier() or name.isdigit())
            ):
                parts.append(f"[{name}]" if name.isdigit() else f".{name}")
            else:
                return None
            place = holder.first
        return self.variable_for(place.node.obj) + "".join(reversed(parts))

    def held(self, operand: Operand) -> HeldTensor | None:
        """Looks up the operand among the held tensors. A view is matched by its storage."""
        tensor = operand.tensor
        if tensor is None:
            return None
        if id(tensor) in self._by_id or not views_a_storage(tensor):
            return self._by_id.get(id(tensor))
        return self._by_storage.get(storage_id(tensor))

    @cached_property
    def inputs(self) -> list[Operand]:
        """The tensors that were passed to the outermost running module."""
        return passed_to(self.running[0][0]) if self.running else []

    @cached_property
    def weight_devices(self) -> set[torch.device]:
        """The devices of the parameters that are not strays."""
        weights = [held for held in self.held_tensors if held.row.role == "parameter"]
        return {held.operand.device for held in weights if not self.is_stray(held)}

    def variable_for(self, obj: object) -> str:
        """Returns the user's variable name for a holder, or a generic name."""
        return self._names.get(id(obj), "optimizer" if is_a(obj, torch.optim.Optimizer) else "model")

    def module_name(self, module: nn.Module) -> str:
        node = self._walk.find(module)
        return node.first.path if node and node.first.holder else type(module).__name__

    def main_device(self, among: list[torch.device]) -> torch.device | None:
        """Returns the one of these devices that has most of the innermost module's weights.

        A module that has no weights on them is skipped. The models that were not running are tried last.
        """
        modules = [module for _, module in reversed(self.running)]
        modules += [place.node.obj for place in self._walk.roots if is_module(place.node.obj)]
        for module in modules:
            counts = Counter(weight.device for weight in weights_of(module) if weight.device in among)
            if counts:
                return counts.most_common(1)[0][0]
        return None

    def caller_of(self, frame: Frame) -> Frame | None:
        """Returns the nearest frame of user code above `frame`."""
        above = self.frames[: self.frames.index(frame)]
        return next((caller for caller in reversed(above) if caller.is_user_code), None)


def passed_to(frame: Frame) -> list[Operand]:
    return [found for name in frame.parameters for found in tensors_in(frame.variables.get(name), name, 5)]


def _enclosing_calls(frame: Frame) -> list[Frame]:
    """Returns the frames that the traceback lacks because the error was caught inside a module.

    They start at the caller of the outermost module. The list is empty if no module encloses `frame`.
    """
    callers = callers_of(frame)
    for index, caller in enumerate(callers):
        if caller.code.co_varnames[:1] == ("self",) and is_module(caller.variables.get("self")):
            return callers[max(index - 1, 0) :]
    return []


def _outermost(objs: list[object], apart_from: Container[int] = ()) -> list[object]:
    """Drops the objects that another one holds, so that each tensor has the path that `audit` gives it."""
    walks: list[Walk] = []
    for obj in objs:
        if not any(walk.find(obj) for walk in walks):
            new = Walk(
                [(None, obj)], depth_of=lambda n: Depth.NOTHING if id(n.obj) in apart_from else Depth.RELEVANT
            )
            kept = [new if new.find(walk.roots[0].node.obj) else walk for walk in walks]
            walks = list(dict.fromkeys([*kept, new]))
    return [walk.roots[0].node.obj for walk in walks]
