"""Finds where an operand came from, using the tracer's records or else the source code."""

import ast
import enum
from dataclasses import dataclass, replace

from tensorferry._explain.context import ErrorContext, passed_to
from tensorferry._explain.operands import ExpressionReader, Operand, text_of
from tensorferry._explain.source import Frame
from tensorferry._explain.tracing import Tracer

_MAX_STEPS_BACK = 200


class Origin(enum.Enum):
    HELD = enum.auto()  # A model, an optimizer or a helper holds it.
    INPUT = enum.auto()
    CREATED = enum.auto()  # A factory made it without a `device`.
    PLACED = enum.auto()  # It was explicitly put on its device.
    SPLIT = enum.auto()  # It comes from a part of the model that is on another accelerator.
    UNKNOWN = enum.auto()


@dataclass(frozen=True)
class Suspect:
    origin: Origin
    operand: Operand
    through: Operand | None = None  # The value that was computed from it and took part in the operation.
    guessed: bool = False

    @property
    def shown(self) -> Operand:
        """The operand to name in the note. A tensor made on an earlier line is named by its variable."""
        is_new = self.origin in (Origin.CREATED, Origin.PLACED)
        return self.through if is_new and self.through else self.operand


def operands_in_user_code(context: ErrorContext, operand: Operand) -> list[Operand]:
    """Returns the operands on the user's line that correspond to an operand inside PyTorch.

    There are several if the line computed it from several tensors, and none if it cannot be matched.
    """
    if not context.user_frames:
        return []
    frame = context.user_frames[-1]
    written = ExpressionReader(frame).operands()
    if same := [found for found in written if not found.within and found.shares_memory(operand)]:
        return same[:1]
    below = context.frames[context.frames.index(frame) + 1 :]
    # Unless the line passed this very tensor, it was computed inside what the line called.
    if below and not any(found.shares_memory(operand) for found in passed_to(below[0])):
        return []
    computed = [found for found in written if found.within or found.tensor is None]
    computed = [found for found in computed if found.device == operand.device]
    return computed if len({found.within or found.text for found in computed}) == 1 else []


def with_user_name(context: ErrorContext, operand: Operand) -> Operand:
    """Renames an operand inside PyTorch to what the user's code calls it, or else adds its module's name."""
    if names := operands_in_user_code(context, operand):
        first = names[0]
        variable = None if first.within else first.variable
        return replace(operand, text=first.within or first.text, variable=variable, within=None)
    if context.running and not context.running[-1][0].is_user_code:
        text = f"{operand.within or operand.text} inside {context.module_name(context.running[-1][1])}"
        return replace(operand, text=text, variable=None, within=None)
    return replace(operand, variable=None)


class OriginFinder:
    def __init__(self, context: ErrorContext, tracer: Tracer | None) -> None:
        self._context, self._tracer = context, tracer
        self._steps = 0

    def suspects(self, operand: Operand, frame: Frame | None) -> list[Suspect]:
        """Returns the operand's likely origins. `frame` is the user frame that it was found in, if any."""
        name = operand if frame else with_user_name(self._context, operand)
        if self._is_from_other_part(operand):
            return [Suspect(Origin.SPLIT, Operand(name.within, name.device) if name.within else name)]
        found = self._direct_origin(operand)
        calls = [] if frame else operands_in_user_code(self._context, operand)
        # An input of one of PyTorch's modules has no name of the user's if the line itself computed it.
        is_unnamed = bool(calls) and not any(
            call.shares_memory(operand) and not call.within for call in calls
        )
        if found and not (
            found.origin is Origin.INPUT and is_unnamed and not self._context.running[0][0].is_user_code
        ):
            return [found]
        if len(calls) == 1 and not calls[0].within and (made := self._direct_origin(calls[0])):
            return [made]  # It was made on the failing line itself.
        if found:
            return [replace(found, operand=name)]
        self._steps = 0
        found_earlier = self._traced(operand) or self._from_source(operand, frame)
        if not found_earlier:
            return [Suspect(Origin.UNKNOWN, name, guessed=operand.guessed)]
        return [replace(suspect, through=name) for suspect in found_earlier]

    def _is_from_other_part(self, operand: Operand) -> bool:
        devices = self._context.weight_devices
        if operand.device.type == "cpu" or operand.device not in devices or len(devices) < 2:
            return False
        held = self._context.held(operand)
        return (
            not self._context.is_stray(held) if held else not (operand.placed_at or self._as_input(operand))
        )

    def _direct_origin(self, operand: Operand) -> Suspect | None:
        """Returns a suspect if the operand is itself an origin: created, moved, held or passed in."""
        if operand.created_at or operand.placed_at:
            return Suspect(
                Origin.CREATED if operand.created_at else Origin.PLACED, operand, guessed=operand.guessed
            )
        held, given = self._context.held(operand), self._as_input(operand)
        # A helper that supplies the model's input, such as a replay buffer, is right to keep it on the CPU.
        if held and not (given and self._context.is_in_helper(held)):
            return Suspect(Origin.HELD, operand, guessed=operand.guessed)
        return Suspect(Origin.INPUT, given, guessed=operand.guessed) if given else None

    def _as_input(self, operand: Operand) -> Operand | None:
        """Returns the operand under the caller's or the parameter's name, if it is an input of the model."""
        given = next((found for found in self._context.inputs if found.shares_memory(operand)), None)
        if given is None:
            return None
        entry = self._context.running[0][0]
        names = []
        if caller := self._context.caller_of(entry):
            names += [
                found for found in ExpressionReader(caller).operands() if found.variable not in caller.starred
            ]
        for frame in self._context.frames[self._context.frames.index(entry) :]:
            for name in (name for name in frame.parameters if name not in frame.starred):
                names += ExpressionReader(frame).sources(ast.Name(name, ast.Load()))
        return next((found for found in names if found.shares_memory(operand)), given)

    def _traced(self, operand: Operand) -> list[Suspect]:
        if self._tracer is None:
            return []
        # The search stops at a held tensor or an input, even if that was itself computed while tracing.
        known = [*(held.operand for held in self._context.held_tensors), *self._context.inputs]
        stops = self._tracer.ancestors(operand, known)
        before = [source for stop in stops for source in self._tracer.sources(stop)]
        sources = [source for source in self._tracer.sources(operand) if source not in before]
        return [found for source in stops + sources if (found := self._direct_origin(source))]

    def _from_source(self, operand: Operand, frame: Frame | None) -> list[Suspect]:
        if frame is not None:
            return self._follow(operand, frame, frame.line)
        if not self._context.user_frames:
            return []
        frame = self._context.user_frames[-1]
        if names := operands_in_user_code(self._context, operand):
            return [suspect for name in names for suspect in self._follow(name, frame, frame.line)]
        return _as_guesses(self._follow_all(ExpressionReader(frame).operands(), operand, frame, frame.line))

    def _follow_all(self, sources: list[Operand], like: Operand, frame: Frame, line: int) -> list[Suspect]:
        """Follows back each of the sources that is on the same device as `like`."""
        same_device = [source for source in sources if source.device == like.device]
        same_device = [source for source in same_device if not source.is_cpu_scalar] or same_device
        return [suspect for source in same_device for suspect in self._follow(source, frame, line)]

    def _follow(self, operand: Operand, frame: Frame, line: int) -> list[Suspect]:
        """Follows a variable through the assignments above the line, and a parameter into the caller."""
        self._steps += 1
        if found := self._direct_origin(operand):
            return [found]
        if operand.weight is not None:
            found = self._direct_origin(Operand(operand.text, operand.device, operand.weight))
            return _as_guesses([found] if found else [])
        if operand.variable is None or self._steps > _MAX_STEPS_BACK:
            return []
        if frame.bindings(operand.variable, line):
            return self._follow_assignment(operand, frame, line)
        caller = self._context.caller_of(frame)
        return (
            self._follow_argument(operand, caller) if caller and operand.variable in frame.parameters else []
        )

    def _follow_argument(self, operand: Operand, caller: Frame) -> list[Suspect]:
        passed = [found for found in ExpressionReader(caller).operands() if found.device == operand.device]
        passed = [found for found in passed if found.shares_memory(operand)][:1] or passed
        suspects = self._follow_all(passed, operand, caller, caller.line)
        return suspects if len(passed) == 1 else _as_guesses(suspects)

    def _follow_assignment(self, operand: Operand, frame: Frame, line: int) -> list[Suspect]:
        *earlier, last = frame.bindings(operand.variable or "", line)
        if last.value is None:
            return []
        sources = ExpressionReader(frame).sources(last.value)
        suspects = self._follow_all(sources, operand, frame, last.line)
        # The result is certain only for a direct call such as `mask = torch.ones(n)` that is the variable's
        # one binding. Otherwise a branch could have left another value.
        is_only = not earlier and operand.variable not in frame.parameters
        is_call = [source.text for source in sources if source.tensor is None] == [text_of(last.value)]
        return suspects if is_only and is_call else _as_guesses(suspects)


def _as_guesses(suspects: list[Suspect]) -> list[Suspect]:
    return [replace(suspect, guessed=True) for suspect in suspects]
