"""The order of a move: plan, tensors, objects' own code, records, hooks. A failure undoes all of it."""

from collections.abc import Iterable
from typing import Any, Self

import torch
from torch import nn

from tensorferry._collector import collector_paused
from tensorferry._errors import warn
from tensorferry._live import own_movers, placement
from tensorferry._live.changes import Changes
from tensorferry._live.conversion import Request
from tensorferry._live.move import Move, mark_moving, under_way
from tensorferry._live.own_code import OwnCode
from tensorferry._live.plan import make_plan
from tensorferry._live.records import update_records
from tensorferry._live.tensors import move_tensors
from tensorferry._live.walk import Node, Walk


def walk_for_move(obj: object) -> Walk:
    # A registered mover may hand its own object back to the usual rules.
    handed_back = type(obj) if id(obj) in under_way.get() else None

    def is_opaque(cls: type) -> bool:
        return cls is not handed_back and own_movers.registered_mover(cls) is not None

    return Walk([(None, obj)], is_opaque)


class Mover:
    """One move. Use it in a `with` block, which undoes everything if it fails."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self.changes = Changes()
        self._notified: dict[int, nn.Module] = {}
        self._is_over = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None:
            with torch.inference_mode(False), torch.no_grad():
                self.changes.undo()
        # A Move that a hook has kept must keep nothing alive.
        self.changes.forget()
        self._notified.clear()
        self._is_over = True

    def run(self, walk: Walk, staying: set[Node], left_to_caller: Iterable[Node] = ()) -> list[nn.Module]:
        """Moves all but `staying`, and returns the modules to notify, inner ones first.

        The caller runs the `_apply` of the modules `left_to_caller`.
        """
        with collector_paused():
            staying = staying | self.changes.catch_up(walk.tensors)
            plan = make_plan(walk, self._request, staying)
            warn(plan.warnings)
            move_tensors(walk, plan, self.changes)

        busy = under_way.get()
        nodes = [node for node in walk.nodes if node not in staying and id(node.obj) not in busy]
        modules = [node for node in nodes if node.is_module]
        own_code = OwnCode(plan, self.changes, Move(self._request.device, self._request.dtype, self._move))
        with mark_moving(node.obj for node in modules):
            delegated = own_code.run_movers(nodes, staying)
            own_code.run_apply_overrides(walk, modules, delegated.union(left_to_caller))
        for node in nodes:
            if node not in delegated:
                update_records(node.obj, self._request, self.changes)
        return [node.obj for node in reversed(modules) if placement.listens(node.obj)]

    def notify(self, modules: list[nn.Module]) -> None:
        for module in modules:
            if id(module) in self._notified:
                continue
            self._notified[id(module)] = module
            self.changes.guard_attributes(module)
            placement.remember(module, self._request)
            device = self._request.device or placement.device_of(module)
            dtype = self._request.dtype or placement.dtype_of(module)
            with mark_moving([module]):
                placement.call_hooks(module, Move(device, dtype, self._move))

    def _move(self, obj: Any) -> Any:
        """Calling a Move. That is part of this move while it lasts, and later a move of its own."""
        if self._is_over:
            with Mover(self._request) as mover:
                return mover._move(obj)
        with walk_for_move(self.changes.latest(obj)) as walk:
            self.notify(self.run(walk, set()))
        return self.changes.latest(obj)
