"""Runs the steps of a move in order, and undoes them all if one fails.

A move makes a plan, runs the objects' own moving code from the outside in, converts the tensors that are left
to it, runs the registered movers, updates `device` attributes, and finally calls the hooks.
"""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import torch
from torch import nn

from tensorferry._collector import collector_paused
from tensorferry._core import Sieve
from tensorferry._errors import warn
from tensorferry._live import libraries, placement  # noqa: F401 (Importing the table registers it.)
from tensorferry._live.authority import Judge, Scope, has_owners
from tensorferry._live.bookkeeping import Bookkeeping, find_bookkeeping, number_optimizer_state
from tensorferry._live.changes import Changes
from tensorferry._live.containers import instance_dict
from tensorferry._live.conversion import NO_CHANGE, Request
from tensorferry._live.custom_movers import Preparation, registered_mover, replacing_mover
from tensorferry._live.device_attributes import device_attributes
from tensorferry._live.layers import PlainLayers
from tensorferry._live.leftovers import Leftovers, left_on_purpose
from tensorferry._live.move import Move, mark_moving, moving_ids
from tensorferry._live.own_code import OwnCode
from tensorferry._live.plan import SKIP, Plan, make_plan, refuse_missing_data
from tensorferry._live.tensors import Converter, move_tensors
from tensorferry._live.walk import Depth, Link, Node, Walk

_WEIGHTS = (Link.PARAMETER, Link.BUFFER)


def walk_for_move(
    obj: object,
    depth_of: Callable[[Node], Depth] | None = None,
    sieve: Sieve | None = None,
    omits: Callable[[Node, str, object], bool] | None = None,
) -> Walk:
    # A registered mover may call `move(obj)` on its own object, which then moves by the usual rules.
    delegated_class = type(obj) if id(obj) in moving_ids.get() else None

    def is_opaque(cls: type) -> bool:
        return cls is not delegated_class and replacing_mover(cls) is not None

    with collector_paused():
        return Walk([(None, obj)], is_opaque, depth_of, sieve, omits)


class Mover:
    """One move. Use it in a `with` block, which undoes everything if it fails."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self.changes = Changes()
        self._hooks_called: dict[int, nn.Module] = {}
        self._finished = False

    def __enter__(self) -> Self:
        # A KeyboardInterrupt can keep a `with` block from ending.
        self.changes.on_undo(moving_ids.set, moving_ids.get())
        self.changes.on_undo(torch.set_grad_enabled, torch.is_grad_enabled())
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None:
            self.changes.undo()
        # A hook may store its Move, which refers to this object and must not keep old tensors alive.
        self.changes.clear()
        self._hooks_called.clear()
        self._finished = True

    def run(
        self, walk: Walk, skipped: set[Node], layers: PlainLayers | None = None, *, within_apply: bool = False
    ) -> list[nn.Module]:
        """Moves everything but `skipped`, and returns the modules whose hooks are due, innermost first.

        `layers` are those that the walk has left out. With `within_apply`, the caller runs the `_apply` of
        the registered modules.
        """
        move = Move(self._request.device, self._request.dtype, self._move)
        with _Pass(self._request, self.changes, walk, layers, skipped, within_apply) as this:
            with collector_paused():
                this.move_tensors()
            this.run_movers(move)
            return this.finish()

    def call_hooks(self, modules: list[nn.Module]) -> None:
        for module in modules:
            if id(module) in self._hooks_called:
                continue
            self._hooks_called[id(module)] = module
            self.changes.set_attributes(module, placement.attributes_after(self._request))
            if not placement.is_listening(module):
                continue
            self.changes.snapshot_attributes(module)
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


class _Pass(contextlib.ExitStack):
    """The part of a move that covers one object. It walks again whenever other code has changed that."""

    def __init__(
        self,
        request: Request,
        changes: Changes,
        walk: Walk,
        layers: PlainLayers | None,
        skipped: set[Node],
        within_apply: bool,
    ) -> None:
        super().__init__()
        self._request, self._changes, self._first_walk, self._walk = request, changes, walk, walk
        self._skipped = skipped | changes.reuse_replacements(walk.tensors)
        self._left_to_apply = frozenset(id(n.obj) for n in walk.modules if within_apply and n.registered)
        self._layers = layers or PlainLayers(request)
        self._converter = Converter()
        self._own_code = OwnCode(self._converter, changes)
        self._bases: dict[int, torch.Tensor] = {}
        self._scopes: dict[Node, Scope] = {}
        self._exceptions: dict[Node, Request] = {}
        self.callback(self._converter.clear)
        self.callback(self._own_code.clear)

    def move_tensors(self) -> None:
        plan, bookkeeping = self._first_plan()
        if self._prepare(plan):
            self._walk_again()
            plan, bookkeeping = self._first_plan()
        refuse_missing_data(plan)
        self._bases = {id(node.obj): base for node, base in plan.bases.items()}
        self._converter.expect(plan)
        # This is judged before any owner's code has cast a parameter.
        precise = [node.obj for node in self._walk.tensors if node in bookkeeping.precise]
        if has_owners(self._walk):
            self._run_own_code(plan)
            bookkeeping = find_bookkeeping(self._walk)
        plan = self._final_plan(plan, bookkeeping, precise)
        warn(plan.warnings)
        move_tensors(plan, self._converter, self._changes)
        self._layers.convert(self._changes)

    def _first_plan(self) -> tuple[Plan, Bookkeeping]:
        """Plans the move as if no object had a way of its own."""
        bookkeeping = find_bookkeeping(self._walk)
        exceptions = dict.fromkeys(self._skipped, SKIP)
        # A tensor subclass may have a registered mover.
        if classes := {cls for cls in self._walk.classes if replacing_mover(cls)}:
            exceptions |= {node: SKIP for node in self._walk.tensors if type(node.obj) in classes}
        self._exceptions = exceptions
        return make_plan(self._walk, self._request, bookkeeping, exceptions, self._bases), bookkeeping

    def _prepare(self, plan: Plan) -> bool:
        """Lets the table of libraries refuse or prepare the move. Returns True if the walk is out of date."""
        movers = {cls: registered_mover(cls) for cls in self._walk.classes}
        steps = {cls: mover.prepare for cls, mover in movers.items() if isinstance(mover, Preparation)}
        nodes = (
            [n for n in self._walk.nodes if type(n.obj) in steps and n not in self._skipped] if steps else []
        )
        return any([steps[type(node.obj)](node, plan, self._changes) for node in nodes])  # noqa: C419

    def _walk_again(self) -> None:
        skipped = {id(node.obj) for node in self._skipped}

        def depth_of(node: Node) -> Depth:
            return Depth.NOTHING if id(node.obj) in skipped else Depth.RELEVANT

        root = self._changes.current(self._walk.roots[0].node.obj)
        walk = partial(walk_for_move, root, depth_of if skipped else None)
        self._walk = self.enter_context(self._layers.walk(walk) if self._layers else walk())
        self._skipped = {node for node in self._walk.nodes if id(node.obj) in skipped} if skipped else set()

    def _run_own_code(self, plan: Plan) -> None:
        while True:
            walk, moving = self._walk, moving_ids.get()
            movers = {cls for cls in walk.classes if replacing_mover(cls)}
            exempt = {
                node
                for node in (*walk.modules, *walk.others)
                if node in self._skipped or id(node.obj) in moving or type(node.obj) in movers
            }
            judge = Judge(walk, done=self._own_code.done, exempt=exempt, left_to_apply=self._left_to_apply)
            verdicts = judge.run(self._request)
            self._scopes = verdicts.scopes
            if not verdicts.due:
                return
            if self._own_code.run(walk, self._layers, plan, verdicts.due, self._skipped):
                self._walk_again()
                if self._own_code.restore_identities(walk, self._walk):
                    self._walk_again()
                plan = self._first_plan()[0]

    def _final_plan(self, first: Plan, bookkeeping: Bookkeeping, precise: list[torch.Tensor]) -> Plan:
        """Plans what is left to do, once the owners' code has run."""
        request, leftovers, claimed = self._request, Leftovers(), []
        may_narrow = request.dtype is not None and request.dtype is not torch.float64
        everywhere = Scope(request)
        for node in filter(None, map(self._walk.find, precise)):
            if request.narrows(node.obj) and node not in self._exceptions:
                bookkeeping.keeps_dtype.add(node)
                leftovers.uncast.append(node)
        for node in self._walk.tensors if self._scopes or may_narrow else ():
            if node in self._exceptions or (not self._scopes and node.first.link in _WEIGHTS):
                continue
            scope = self._scopes.get(node, everywhere)
            if scope.speaker is None and scope.is_inside_owner and id(node.obj) in self._own_code.results:
                scope = self._scopes[node] = self._own_code.results[id(node.obj)][1]  # It was not forgotten.
            if id(node.obj) in self._own_code.put_back:
                leftovers.requests[node] = self._own_code.put_back[id(node.obj)]
            elif scope.speaker is None:
                leftovers.judge_forgotten(node, scope, bookkeeping)
            elif id(scope.speaker.obj) in self._left_to_apply and scope.is_meant:
                leftovers.requests[node] = SKIP
            else:
                leftovers.judge_claimed(node, scope)
                claimed.append(node)
        plan = first
        if self._scopes or leftovers.uncast:
            plan = make_plan(
                self._walk, request, bookkeeping, leftovers.requests | self._exceptions, self._bases
            )
            self._converter.expect(plan)
        for node in claimed:
            if not (
                node in bookkeeping.on_host
                or node in bookkeeping.keeps_dtype
                or node.first.link is Link.GRADIENT
            ):
                is_new = self._first_walk.find(node.obj) is None
                was_handled = is_new or id(node.obj) in self._own_code.converted
                planned = plan.requests.get(node, NO_CHANGE)
                leftovers.note_if_left(node, self._scopes[node], planned, request, was_handled=was_handled)
        if leftovers.uncast or leftovers.rounded:
            number_optimizer_state(self._walk)
        plan.warnings += leftovers.warnings(request.dtype)
        return plan

    def run_movers(self, move: Move) -> None:
        movers = {cls: mover for cls in self._walk.classes if (mover := replacing_mover(cls))}
        if not movers:
            return
        nodes = [node for node in self._active(self._walk.nodes) if type(node.obj) in movers]
        results: dict[Node, object] = {}
        with mark_moving(node.obj for node in self._active(self._walk.modules)):
            for node in nodes:
                obj = self._changes.current(node.obj)
                self._changes.snapshot_attributes(obj)
                with mark_moving([obj]):
                    result = movers[type(node.obj)](obj, move)
                if result is not None and result is not obj and result is not self._changes.current(obj):
                    results[node] = result
                if move.device is not None:
                    with contextlib.suppress(TypeError):  # Not every object can be weakly referenced.
                        left_on_purpose[obj if result is None else result] = "its registered mover"
        self._changes.replace(results)

    def finish(self) -> list[nn.Module]:
        """Updates the `device` attributes, and returns the modules whose hooks are due."""
        movers = {cls for cls in self._walk.classes if replacing_mover(cls)}
        hooked, everywhere = [], Scope(self._request)
        for node in self._active([*self._walk.modules, *self._walk.others]):
            fields, scope = instance_dict(node.obj), self._scopes.get(node, everywhere)
            if node.is_module and placement.DEVICE in fields and not scope.request.is_empty:
                hooked.append(node.obj)
            if ("device" in fields or "_device" in fields) and type(node.obj) not in movers:
                speaker = None if node.is_module else scope.speaker
                has_run = speaker is not None and id(speaker.obj) in self._own_code.ran
                request = scope.unasked if has_run else scope.request
                self._changes.set_attributes(node.obj, device_attributes(node.obj, request))
        return hooked[::-1]

    def _active(self, nodes: list[Node]) -> list[Node]:
        moving = moving_ids.get()
        if not moving and not self._skipped:
            return nodes
        return [node for node in nodes if node not in self._skipped and id(node.obj) not in moving]
