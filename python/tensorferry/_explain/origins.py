"""Follows an operand back to where it came from: as the tracer saw it, or else as the source suggests."""

import ast
import enum
from dataclasses import dataclass, replace

from tensorferry._explain.context import ErrorContext, passed_to
from tensorferry._explain.operands import Operand, Reader, text_of
from tensorferry._explain.source import Frame
from tensorferry._explain.tracing import Tracer

_MOST_STEPS_BACK = 200


class Origin(enum.Enum):
    HELD = enum.auto()  # By a model or an optimizer.
    INPUT = enum.auto()
    MADE = enum.auto()  # By a factory that was given no device.
    SENT = enum.auto()  # To its device, on purpose.
    SPLIT = enum.auto()  # From the part of a model that is on another accelerator.
    UNKNOWN = enum.auto()


@dataclass(frozen=True)
class Suspect:
    origin: Origin
    operand: Operand
    through: Operand | None = None  # The value that was computed from it and took part in the operation.
    guessed: bool = False


def users_name(context: ErrorContext, operand: Operand) -> list[Operand]:
    """What the user's line calls an operand of PyTorch's. Several if it is computed there, or none."""
    if not context.users:
        return []
    frame = context.users[-1]
    written = Reader(frame).operands()
    if same := [found for found in written if not found.within and found.shares_memory(operand)]:
        return same[:1]
    below = context.frames[context.frames.index(frame) + 1 :]
    # Unless the line passed this very tensor, it was computed inside what the line called.
    if below and not any(found.shares_memory(operand) for found in passed_to(below[0])):
        return []
    computed = [found for found in written if found.within or found.tensor is None]
    computed = [found for found in computed if found.device == operand.device]
    return computed if len({found.within or found.text for found in computed}) == 1 else []


def named(context: ErrorContext, operand: Operand) -> Operand:
    """An operand of PyTorch's, under the name that means most to the user."""
    if names := users_name(context, operand):
        first = names[0]
        variable = None if first.within else first.variable
        return replace(operand, text=first.within or first.text, variable=variable, within=None)
    if context.running and not context.running[-1][0].is_users:
        text = f"{operand.within or operand.text} inside {context.module_name(context.running[-1][1])}"
        return replace(operand, text=text, variable=None, within=None)
    return replace(operand, variable=None)


class Follower:
    def __init__(self, context: ErrorContext, tracer: Tracer | None) -> None:
        self._context, self._tracer = context, tracer
        self._steps = 0

    def suspects(self, operand: Operand, frame: Frame | None) -> list[Suspect]:
        """`frame` is the user's frame whose expression has the operand, if one does."""
        name = operand if frame else named(self._context, operand)
        if self._is_from_other_part(operand):
            return [Suspect(Origin.SPLIT, Operand(name.within, name.device) if name.within else name)]
        if found := self._plain(operand):
            return [found]
        calls = [] if frame else users_name(self._context, operand)
        if len(calls) == 1 and not calls[0].within and (found := self._plain(calls[0])):
            return [found]  # Made on the failing line itself.
        self._steps = 0
        found_earlier = self._traced(operand) or self._read(operand, frame)
        if not found_earlier:
            return [Suspect(Origin.UNKNOWN, name, guessed=operand.guessed)]
        return [replace(suspect, through=name) for suspect in found_earlier]

    def _is_from_other_part(self, operand: Operand) -> bool:
        devices = self._context.weight_devices
        if operand.device.type == "cpu" or operand.device not in devices or len(devices) < 2:
            return False
        held = self._context.held(operand)
        return not held.is_stray if held else not (operand.sent or self._as_input(operand))

    def _plain(self, operand: Operand) -> Suspect | None:
        """If the operand has no past to look into."""
        if operand.made or operand.sent:
            return Suspect(Origin.MADE if operand.made else Origin.SENT, operand, guessed=operand.guessed)
        if self._context.held(operand):
            return Suspect(Origin.HELD, operand, guessed=operand.guessed)
        if given := self._as_input(operand):
            return Suspect(Origin.INPUT, given, guessed=operand.guessed)
        return None

    def _as_input(self, operand: Operand) -> Operand | None:
        """If it was passed to the outermost module: under the caller's name, or else the parameter's."""
        given = next((found for found in self._context.inputs if found.shares_memory(operand)), None)
        if given is None:
            return None
        entry = self._context.running[0][0]
        names = []
        if caller := self._context.caller_of(entry):
            names += [found for found in Reader(caller).operands() if found.variable not in caller.starred]
        for frame in self._context.frames[self._context.frames.index(entry) :]:
            for name in (name for name in frame.parameters if name not in frame.starred):
                names += Reader(frame).sources(ast.Name(name, ast.Load()))
        return next((found for found in names if found.shares_memory(operand)), given)

    def _traced(self, operand: Operand) -> list[Suspect]:
        if self._tracer is None:
            return []
        # An attribute or a batch that was itself made while tracing is still the place to stop at.
        known = [*(held.operand for held in self._context.everything), *self._context.inputs]
        stops = self._tracer.ancestors(operand, known)
        before = [source for stop in stops for source in self._tracer.sources(stop)]
        sources = [source for source in self._tracer.sources(operand) if source not in before]
        return [found for source in stops + sources if (found := self._plain(source))]

    def _read(self, operand: Operand, frame: Frame | None) -> list[Suspect]:
        if frame is not None:
            return self._read_back(operand, frame, frame.line)
        if not self._context.users:
            return []
        frame = self._context.users[-1]
        if names := users_name(self._context, operand):
            return [suspect for name in names for suspect in self._read_back(name, frame, frame.line)]
        return _doubted(self._read_all(Reader(frame).operands(), operand, frame, frame.line))

    def _read_all(self, sources: list[Operand], like: Operand, frame: Frame, line: int) -> list[Suspect]:
        """Those of the sources that are on the same device."""
        near = [source for source in sources if source.device == like.device]
        near = [source for source in near if not source.is_number] or near
        return [suspect for source in near for suspect in self._read_back(source, frame, line)]

    def _read_back(self, operand: Operand, frame: Frame, line: int) -> list[Suspect]:
        """Follows a variable through the assignments above the line, and a parameter into the caller."""
        self._steps += 1
        if found := self._plain(operand):
            return [found]
        if operand.weight is not None:
            found = self._plain(Operand(operand.text, operand.device, operand.weight))
            return _doubted([found] if found else [])
        if operand.variable is None or self._steps > _MOST_STEPS_BACK:
            return []
        if frame.bindings(operand.variable, line):
            return self._read_assignment(operand, frame, line)
        caller = self._context.caller_of(frame)
        return self._read_argument(operand, caller) if caller and operand.variable in frame.parameters else []

    def _read_argument(self, operand: Operand, caller: Frame) -> list[Suspect]:
        passed = [found for found in Reader(caller).operands() if found.device == operand.device]
        passed = [found for found in passed if found.shares_memory(operand)][:1] or passed
        suspects = self._read_all(passed, operand, caller, caller.line)
        return suspects if len(passed) == 1 else _doubted(suspects)

    def _read_assignment(self, operand: Operand, frame: Frame, line: int) -> list[Suspect]:
        *earlier, last = frame.bindings(operand.variable or "", line)
        if last.value is None:
            return []
        sources = Reader(frame).sources(last.value)
        suspects = self._read_all(sources, operand, frame, last.line)
        # Only `mask = torch.ones(n)`, with no other value that a branch could have left, is beyond doubt.
        is_only = not earlier and operand.variable not in frame.parameters
        is_call = [source.text for source in sources if source.tensor is None] == [text_of(last.value)]
        return suspects if is_only and is_call else _doubted(suspects)


def _doubted(suspects: list[Suspect]) -> list[Suspect]:
    return [replace(suspect, guessed=True) for suspect in suspects]
