"""Runs the steps of a move in order, and undoes them all if one fails.

A move makes a plan, converts the tensors, runs the objects' custom move code, updates their `device`
attributes, and finally calls the hooks.
"""

from collections.abc import Iterable
from typing import Any, Self

import torch
from torch import nn

from tensorferry._collector import collector_paused
from tensorferry._errors import warn
from tensorferry._live import custom_movers, placement
from tensorferry._live.changes import Changes
from tensorferry._live.conversion import Request
from tensorferry._live.custom_code import CustomCode
from tensorferry._live.device_attributes import update_device_attributes
from tensorferry._live.move import Move, mark_moving, moving_ids
from tensorferry._live.plan import make_plan
from tensorferry._live.tensors import move_tensors
from tensorferry._live.walk import Node, Walk


def walk_for_move(obj: object) -> Walk:
    # A registered mover may call `move(obj)` on its own object, which then moves by the usual rules.
    delegated_class = type(obj) if id(obj) in moving_ids.get() else None

    def is_opaque(cls: type) -> bool:
        return cls is not delegated_class and custom_movers.registered_mover(cls) is not None

    return Walk([(None, obj)], is_opaque)


class Mover:
    """One move. Use it in a `with` block, which undoes everything if it fails."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self.changes = Changes()
        self._hooks_called: dict[int, nn.Module] = {}
        self._finished = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None:
            with torch.inference_mode(False), torch.no_grad():
                self.changes.undo()
        # A hook may store its Move, which refers to this object and must not keep old tensors alive.
        self.changes.clear()
        self._hooks_called.clear()
        self._finished = True

    def run(self, walk: Walk, skipped: set[Node], left_to_caller: Iterable[Node] = ()) -> list[nn.Module]:
        """Moves everything but `skipped`, and returns the modules whose hooks are due, innermost first.

        The caller runs the `_apply` of the modules in `left_to_caller`.
        """
        with collector_paused():
            skipped = skipped | self.changes.reuse_replacements(walk.tensors)
            plan = make_plan(walk, self._request, skipped)
            warn(plan.warnings)
            move_tensors(walk, plan, self.changes)

        already_moving = moving_ids.get()
        nodes = [node for node in walk.nodes if node not in skipped and id(node.obj) not in already_moving]
        modules = [node for node in nodes if node.is_module]
        custom_code = CustomCode(
            plan, self.changes, Move(self._request.device, self._request.dtype, self._move)
        )
        with mark_moving(node.obj for node in modules):
            delegated = custom_code.run_movers(nodes, skipped)
            custom_code.run_apply_overrides(walk, modules, delegated.union(left_to_caller))
        for node in nodes:
            if node not in delegated:
                update_device_attributes(node.obj, self._request, self.changes)
        return [node.obj for node in reversed(modules) if placement.has_move_hooks(node.obj)]

    def call_hooks(self, modules: list[nn.Module]) -> None:
        for module in modules:
            if id(module) in self._hooks_called:
                continue
            self._hooks_called[id(module)] = module
            self.changes.snapshot_attributes(module)
            placement.store_placement(module, self._request)
            device = self._request.device or placement.device_of(module)
            dtype = self._request.dtype or placement.dtype_of(module)
            with mark_moving([module]):
                placement.call_hooks(module, Move(device, dtype, self._move))

    def _move(self, obj: Any) -> Any:
        """Implements `Move.__call__`. It joins this move while that lasts, and later starts a new one."""
        if self._finished:
            with Mover(self._request) as mover:
                return mover._move(obj)
        with walk_for_move(self.changes.current(obj)) as walk:
            self.call_hooks(self.run(walk, set()))
        return self.changes.current(obj)
