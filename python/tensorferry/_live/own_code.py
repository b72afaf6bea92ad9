"""Once the tensors have moved, runs the code by which objects move themselves."""

from typing import Any

import torch

from tensorferry._live import own_movers
from tensorferry._live.changes import Changes
from tensorferry._live.move import Move, Settled, mark_moving
from tensorferry._live.plan import Plan
from tensorferry._live.walk import Node, Walk
from tensorferry._torch import compat


class OwnCode:
    def __init__(self, plan: Plan, changes: Changes, move: Move) -> None:
        self._plan, self._changes, self._move = plan, changes, move

    def run_movers(self, nodes: list[Node], staying: set[Node]) -> set[Node]:
        """Runs registered movers and `to` methods. Returns the nodes that those have taken care of."""
        classes = {type(node.obj) for node in nodes}
        movers = {cls: mover for cls in classes if (mover := own_movers.registered_mover(cls))}
        with_to = set(filter(own_movers.has_own_to, classes))
        delegated: set[Node] = set()
        outdated: set[Node] = set()
        successors: dict[Node, object] = {}
        for node in nodes:
            cls = type(node.obj)
            if cls in movers:
                inside, mover = [node], movers[cls]
            elif cls in with_to and node not in delegated:
                inside = list(node.below())
                mover = self._own_to(inside, staying)
            else:
                continue
            if mover is None:
                continue
            if (successor := self._run(mover, node.obj)) is not None:
                successors[node] = successor
                outdated.update(inner for inner in inside if cls not in movers and not inner.is_module)
            if cls in movers or self._move.device is not None:
                delegated.update(inside)
        self._changes.replace(successors)
        # An object whose `to` made a new one holds the moved tensors too, so its records have to follow.
        return delegated - outdated

    def _own_to(self, inside: list[Node], staying: set[Node]) -> own_movers.Mover | None:
        """None if nothing in the object has moved, or if its `to` would move what has to stay."""
        held = [place.node for node in inside for place in node.children]
        tensors = [node for node in held if issubclass(type(node.obj), torch.Tensor)]
        if self._plan.requests.keys().isdisjoint(tensors) or not staying.isdisjoint(inside + tensors):
            return None
        # Such methods often cast integers too.
        may_cast = all(node.obj.dtype.is_floating_point for node in tensors)
        return lambda obj, move: own_movers.call_own_to(obj, move.device, move.dtype if may_cast else None)

    def _run(self, mover: own_movers.Mover, original: object) -> Any:
        """Returns the object that is to take its place, if the mover made one."""
        obj = self._changes.latest(original)
        self._changes.guard_attributes(obj)
        with mark_moving([obj]):
            result = mover(obj, self._move)
        return None if result is obj or result is self._changes.latest(obj) else result

    def run_apply_overrides(self, walk: Walk, modules: list[Node], exempt: set[Node]) -> None:
        """Some modules, such as RNNs and metrics, keep records that only their `_apply` brings up to date."""
        overriding = [node.obj for node in modules if node not in exempt and compat.overrides_apply(node.obj)]
        if not overriding:
            return
        settled = Settled(self._plan.request, {id(self._changes.latest(node.obj)) for node in walk.tensors})
        reached: set[int] = set()
        for module in overriding:
            if id(module) in reached:
                continue
            for inner in module.modules():
                self._changes.guard_attributes(inner)
                reached.add(id(inner))
            compat.convert_tensors(module, settled)
