"""Runs registered movers, `to` methods and overrides of `_apply`, after the tensors have moved."""

from typing import Any

import torch

from tensorferry._live import custom_movers
from tensorferry._live.changes import Changes
from tensorferry._live.move import ConvertUnseen, Move, mark_moving
from tensorferry._live.plan import Plan
from tensorferry._live.walk import Node, Walk
from tensorferry._torch import compat


class CustomCode:
    def __init__(self, plan: Plan, changes: Changes, move: Move) -> None:
        self._plan, self._changes, self._move = plan, changes, move

    def run_movers(self, nodes: list[Node], skipped: set[Node]) -> set[Node]:
        """Runs registered movers and `to` methods. Returns the nodes that those have taken care of."""
        classes = {type(node.obj) for node in nodes}
        movers = {cls: mover for cls in classes if (mover := custom_movers.registered_mover(cls))}
        with_to = set(filter(custom_movers.has_to_method, classes))
        delegated: set[Node] = set()
        outdated: set[Node] = set()
        replacements: dict[Node, object] = {}
        for node in nodes:
            cls = type(node.obj)
            if cls in movers:
                inside, mover = [node], movers[cls]
            elif cls in with_to and node not in delegated:
                inside = list(node.subtree())
                mover = self._mover_for_to_method(inside, skipped)
            else:
                continue
            if mover is None:
                continue
            if (replacement := self._run(mover, node.obj)) is not None:
                replacements[node] = replacement
                outdated.update(inner for inner in inside if cls not in movers and not inner.is_module)
            if cls in movers or self._move.device is not None:
                delegated.update(inside)
        self._changes.replace(replacements)
        # If `to` returned a new object, the old one also holds moved tensors, so its `device` must follow.
        return delegated - outdated

    def _mover_for_to_method(
        self, inside: list[Node], skipped: set[Node]
    ) -> custom_movers.MoverFunction | None:
        """Returns a mover that calls the object's `to`, unless nothing moved or a part is skipped."""
        held = [place.node for node in inside for place in node.children]
        tensors = [node for node in held if issubclass(type(node.obj), torch.Tensor)]
        if self._plan.requests.keys().isdisjoint(tensors) or not skipped.isdisjoint(inside + tensors):
            return None
        # Such methods often cast integers too.
        may_cast = all(node.obj.dtype.is_floating_point for node in tensors)
        return lambda obj, move: custom_movers.call_to_method(
            obj, move.device, move.dtype if may_cast else None
        )

    def _run(self, mover: custom_movers.MoverFunction, original: object) -> Any:
        """Runs the mover, and returns the object's replacement if the mover made one."""
        obj = self._changes.current(original)
        self._changes.snapshot_attributes(obj)
        with mark_moving([obj]):
            result = mover(obj, self._move)
        return None if result is obj or result is self._changes.current(obj) else result

    def run_apply_overrides(self, walk: Walk, modules: list[Node], exempt: set[Node]) -> None:
        """Runs each override of `_apply`. RNNs and metrics, for example, update their own state in it."""
        overriding = [node.obj for node in modules if node not in exempt and compat.overrides_apply(node.obj)]
        if not overriding:
            return
        convert = ConvertUnseen(
            self._plan.request, {id(self._changes.current(node.obj)) for node in walk.tensors}
        )
        reached: set[int] = set()
        for module in overriding:
            if id(module) in reached:
                continue
            for inner in module.modules():
                self._changes.snapshot_attributes(inner)
                reached.add(id(inner))
            compat.convert_tensors(module, convert)
