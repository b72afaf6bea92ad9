"""Finds the operand that is on the wrong device, and follows it back to where it came from."""

import enum
import re
from dataclasses import dataclass, field

import torch

from tensorferry._explain.operands import Operand, Reader, tensors_in
from tensorferry._explain.scene import Scene
from tensorferry._explain.source import Frame, is_library_code
from tensorferry._explain.tracing import Tracer
from tensorferry._live.conversion import storage_id, views_a_storage

_MOST_STEPS_BACK = 8


class Origin(enum.Enum):
    HELD = enum.auto()  # By a model or an optimizer.
    INPUT = enum.auto()
    MADE = enum.auto()
    SENT = enum.auto()
    UNKNOWN = enum.auto()


@dataclass(frozen=True)
class Suspect:
    origin: Origin
    operand: Operand
    through: str | None = None  # The later value that was computed from it, and took part in the operation.
    guessed: bool = False  # The link between the two was read from the source, not watched.


@dataclass
class Diagnosis:
    suspects: list[Suspect] = field(default_factory=list)
    other: Operand | None = None  # An operand that is where the weights are.
    saw_operands: bool = True


def diagnose(scene: Scene, error: BaseException, tracer: Tracer | None) -> Diagnosis:
    written = _written_operands(scene)
    watched = tracer.operands_of(error) if tracer else []
    # The source has the names. The tracer knows the very tensors.
    operands = [next((w for w in written if w.tensor is seen.tensor), seen) for seen in watched] or written
    operands = (
        [operand for operand in operands if not operand.is_number]
        if _devices([o for o in operands if not o.is_number])[1:]
        else operands
    )
    if len(_devices(operands)) < 2:
        return _from_strays(scene, str(error), operands)

    strays = [operand for operand in operands if (held := scene.held(operand.tensor)) and held[1].belongs_on]
    devices = _devices(operands)
    home = scene.home(set(devices)) or next(
        (device for device in devices if device.type != "cpu"), devices[0]
    )
    wrong = strays or [operand for operand in operands if operand.device != home]
    others = [operand for operand in operands if operand.device != wrong[0].device]
    follower = _Follower(scene, tracer)
    suspects = [suspect for operand in wrong for suspect in follower.origins(operand)]
    return Diagnosis(_distinct(scene, suspects), next((o for o in others if o.device == home), others[0]))


def _devices(operands: list[Operand]) -> list[torch.device]:
    return list(dict.fromkeys(operand.device for operand in operands))


def _written_operands(scene: Scene) -> list[Operand]:
    """Those of the innermost expression. PyTorch often raises from a helper, so then those of its caller."""
    innermost: list[Operand] = []
    for frame in reversed(scene.frames):
        if frame.expression is not None:
            operands = Reader(frame).operands(frame.expression)
        else:
            operands = [
                operand for name, value in frame.variables.items() for operand in tensors_in(value, name, 1)
            ]
        if len(_devices(operands)) > 1:
            return operands
        innermost = innermost or operands
        if not is_library_code(frame.code):
            break
    return innermost


def _from_strays(scene: Scene, message: str, operands: list[Operand]) -> Diagnosis:
    """Without the operands, whatever is out of place on a device that the message names is a candidate."""
    named = [held for held in scene.strays if re.search(rf"\b{re.escape(held[1].device)}\b", message)]
    suspects = [
        Suspect(Origin.HELD, Operand(row.path, place.node.obj.device, place.node.obj))
        for place, row in named or scene.strays
    ]
    running = scene.running[-1][1] if scene.running else None
    nearby = [
        s
        for s in suspects
        if (held := scene.held(s.operand.tensor))
        and (module := held[0].node.module)
        and module.obj is running
    ]
    if (
        not suspects
        and operands
        and (
            home := scene.home({torch.device(tag) for tag in re.findall(r"\b(?:cpu|[a-z]+:\d+)\b", message)})
        )
    ):
        follower = _Follower(scene, None)
        suspects = [
            suspect for operand in operands if operand.device != home for suspect in follower.origins(operand)
        ]
    return Diagnosis(_distinct(scene, nearby or suspects), saw_operands=False)


def _distinct(scene: Scene, suspects: list[Suspect]) -> list[Suspect]:
    known = [suspect for suspect in suspects if suspect.origin is not Origin.UNKNOWN] or suspects
    by_identity: dict[object, Suspect] = {}
    for suspect in known:
        operand, held = suspect.operand, scene.held(suspect.operand.tensor)
        by_identity.setdefault(
            held[0]
            if held
            else id(operand.tensor)
            if operand.tensor is not None
            else (operand.text, operand.made),
            suspect,
        )
    return list(by_identity.values())


def _same_memory(a: torch.Tensor | None, b: torch.Tensor | None) -> bool:
    if a is None or b is None or a is b:
        return a is not None and a is b
    return views_a_storage(a) and views_a_storage(b) and a.numel() > 0 and storage_id(a) == storage_id(b)


class _Follower:
    def __init__(self, scene: Scene, tracer: Tracer | None) -> None:
        self._scene, self._tracer = scene, tracer
        self._users = [frame for frame in scene.frames if not is_library_code(frame.code)]

    def origins(self, operand: Operand) -> list[Suspect]:
        if (origin := self._plain_origin(operand)) is not None:
            return [Suspect(*origin)]
        name, frame = self._users_name(operand)
        traced = self._tracer.sources(operand.tensor) if self._tracer and operand.tensor is not None else []
        sources = traced or (self._read_back(name, frame) if frame else [])
        suspects = [
            Suspect(*found, name.text, guessed=not traced)
            for source in sources
            if (found := self._plain_origin(source))
        ]
        return suspects or [Suspect(Origin.UNKNOWN, name)]

    def _plain_origin(self, operand: Operand) -> tuple[Origin, Operand] | None:
        if operand.made or operand.sent:
            return Origin.MADE if operand.made else Origin.SENT, operand
        if self._scene.held(operand.tensor):
            return Origin.HELD, operand
        if (given := self._as_input(operand)) is not None:
            return Origin.INPUT, given
        return None

    def _as_input(self, operand: Operand) -> Operand | None:
        """The operand under the caller's name for it, if it was passed to the outermost module."""
        if not self._scene.running:
            return None
        entry = self._scene.running[0][0]
        passed = [
            found for name in entry.parameters for found in tensors_in(entry.variables.get(name), name, 4)
        ]
        if not any(_same_memory(found.tensor, operand.tensor) for found in passed):
            return None
        # The caller's name, or else that of the parameter in the user's own forward.
        frames = self._scene.frames
        callers = [frame for frame in self._users if frames.index(frame) < frames.index(entry)]
        named = Reader(callers[-1]).operands(callers[-1].expression) if callers else []
        for frame in self._users[len(callers) :]:
            named += [
                found
                for name in frame.parameters
                if name != "self"
                for found in tensors_in(frame.variables.get(name), name)
            ]
        return next((found for found in named if _same_memory(found.tensor, operand.tensor)), operand)

    def _users_name(self, operand: Operand) -> tuple[Operand, Frame | None]:
        """What the operand is called in the outermost of the user's frames that has it, and that frame."""
        name, where = operand, self._users[-1] if self._users else None
        for frame in reversed(self._users):
            written = Reader(frame).operands(frame.expression)
            same = next((found for found in written if _same_memory(found.tensor, operand.tensor)), None)
            if same is None:
                return (
                    (name, where)
                    if name is not operand and name.variable not in (where.parameters if where else ())
                    else (Operand(name.text, operand.device, operand.tensor), frame)
                )
            name, where = same, frame
            if same.variable not in frame.parameters or frame.assignment(same.variable or "", frame.line):
                break
        return name, where

    def _read_back(self, operand: Operand, frame: Frame) -> list[Operand]:
        """Follows variables through the assignments above. A value without a name came from the line itself."""
        reader = Reader(frame)
        pending = (
            [(operand, frame.line)]
            if operand.variable
            else [(found, frame.line) for found in reader.operands(frame.expression)]
        )
        sources = []
        for _ in range(_MOST_STEPS_BACK):
            earlier = []
            for found, line in pending:
                if found.device != operand.device:
                    continue
                if self._plain_origin(found):
                    sources.append(found)
                elif (
                    found.variable
                    and (assignment := frame.assignment(found.variable, line))
                    and assignment.value
                ):
                    earlier += [(source, assignment.lineno) for source in reader.sources(assignment.value)]
                elif found.variable in frame.parameters and (index := self._users.index(frame)) > 0:
                    caller = self._users[index - 1]
                    sources += self._read_back(Operand(found.text, found.device), caller)
            pending = earlier[:20]
        return sources
