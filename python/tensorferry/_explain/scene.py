"""The models and optimizers that were at work when an error was raised, and what they hold."""

from collections import Counter
from collections.abc import Iterable

import torch
from torch import nn

from tensorferry._explain.source import Frame, is_library_code
from tensorferry._inventory import TensorRow
from tensorferry._live.audit import inventory_of, named_roots
from tensorferry._live.conversion import storage_id, views_a_storage
from tensorferry._live.walk import Place, Walk

Held = tuple[Place, TensorRow]


class Scene:
    def __init__(self, frames: list[Frame], given: Iterable[object]) -> None:
        self.frames = frames
        self.running = [
            (frame, obj) for frame in frames if isinstance(obj := frame.variables.get("self"), nn.Module)
        ]
        """The modules whose methods were running, outermost first."""
        self._names = {
            id(value): name
            for frame in reversed(frames)
            if not is_library_code(frame.code)
            for name, value in frame.variables.items()
            if name != "self"
        }
        self._walk = Walk(named_roots((self._names.get(id(obj)), obj) for obj in self._subjects(list(given))))
        inventory, places = inventory_of(self._walk)
        self._held: dict[int, list[Held]] = {}
        self._by_storage: dict[int, Held] = {}
        for held in zip(places, inventory.tensors, strict=True):
            tensor = held[0].node.obj
            self._held.setdefault(id(tensor), []).append(held)
            if views_a_storage(tensor):
                self._by_storage.setdefault(storage_id(tensor), held)
        self.strays = [
            held for held in zip(places, inventory.tensors, strict=True) if held[1].belongs_on is not None
        ]

    def _subjects(self, given: list[object]) -> list[object]:
        kinds = (nn.Module, torch.optim.Optimizer)
        found = [obj for frame in self.frames if isinstance(obj := frame.variables.get("self"), kinds)]
        if not given:  # As in a backward pass, the model may be no more than a variable of the caller's.
            users = [frame for frame in self.frames if not is_library_code(frame.code)]
            found += [
                value
                for frame in users
                for value in frame.variables.values()
                if issubclass(type(value), kinds)
            ]
        subjects = list({id(obj): obj for obj in given + found}.values())
        for index, obj in enumerate(subjects):  # An outer model takes the place of its submodule.
            outer = [
                other
                for other in subjects
                if isinstance(other, nn.Module) and any(obj is inner for inner in other.modules())
            ]
            subjects[index] = max(outer, key=lambda module: len(list(module.modules())), default=obj)
        return list({id(obj): obj for obj in subjects}.values())

    def held(self, tensor: torch.Tensor | None) -> Held | None:
        """The tensor's own place, or that of the tensor which it is a view of."""
        if tensor is None:
            return None
        if places := self._held.get(id(tensor)):
            return next((held for held in places if held[0].is_registered), places[0])
        return (
            self._by_storage.get(storage_id(tensor))
            if views_a_storage(tensor) and tensor.numel() > 0
            else None
        )

    def variable_for(self, place: Place) -> str:
        """What the user calls the object that the place is in."""
        while place.holder is not None:
            place = place.holder.first
        return self._names.get(
            id(place.node.obj), "optimizer" if isinstance(place.node.obj, torch.optim.Optimizer) else "model"
        )

    def home(self, among: set[torch.device]) -> torch.device | None:
        """Which of these devices the weights that were at work are on."""
        modules = [module for _, module in reversed(self.running)]
        modules += [place.node.obj for place in self._walk.roots if isinstance(place.node.obj, nn.Module)]
        for module in modules:
            weights: Counter[torch.device] = Counter()
            for parameter in module.parameters():
                held = self.held(parameter)
                device = torch.device(held[1].belongs_on) if held and held[1].belongs_on else parameter.device
                weights[device] += held[1].nbytes + 1 if held else 1
            if device := next((device for device, _ in weights.most_common() if device in among), None):  # type: ignore[assignment]
                return device
        return None
