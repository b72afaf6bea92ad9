"""Decides which operands of the failed operation are on the wrong device."""

from dataclasses import dataclass, replace

import torch

from tensorferry._explain.context import ErrorContext, HeldTensor
from tensorferry._explain.operands import ExpressionReader, Operand, devices_of, without_cpu_scalars
from tensorferry._explain.origins import Origin, OriginFinder, Suspect, with_user_name
from tensorferry._explain.source import Frame
from tensorferry._explain.tracing import Tracer
from tensorferry._explain.wording import named_devices


@dataclass(frozen=True)
class Diagnosis:
    suspects: list[Suspect]
    # An operand that is on the right device, or None if the operands could not be found.
    other: Operand | None = None

    @property
    def is_sure(self) -> bool:
        return self.other is not None and not any(suspect.guessed for suspect in self.suspects)


def diagnose(context: ErrorContext, message: str, tracer: Tracer | None) -> Diagnosis:
    in_source, frame = _source_operands(context)
    traced = _traced_operands(message, tracer, in_source)
    if not (traced or in_source):
        if candidates := _candidates(context, message):
            return Diagnosis(_distinct(context, candidates))
        in_source, frame = _operands_with_a_call(context, message)
        if not in_source:
            return Diagnosis([])
    wrong, other = _split_operands(context, traced or in_source)
    finder = OriginFinder(context, tracer)
    suspects = [found for one in wrong for found in finder.suspects(one, None if traced else frame)]
    if all(suspect.guessed or suspect.origin is Origin.UNKNOWN for suspect in suspects):
        suspects = _stray_weights_behind(context, wrong[0], suspects) or suspects
    # The tracer has the actual tensors, but the source code has better names for them.
    other = next((found for found in in_source if traced and found.device == other.device), other)
    if frame is None:
        other = with_user_name(context, other)
    return Diagnosis(
        _distinct(context, suspects), Operand(other.within, other.device) if other.within else other
    )


def _traced_operands(message: str, tracer: Tracer | None, in_source: list[Operand]) -> list[Operand]:
    """Returns the operands that the tracer saw fail, with the order and the names of the source code."""
    traced = without_cpu_scalars(tracer.operands_of(message)) if tracer else []
    if len(devices_of(traced)) < 2:
        return []
    ordered: dict[Operand, Operand] = {}
    for name in (name for name in in_source if not name.within):
        if seen := next((seen for seen in traced if seen.shares_memory(name)), None):
            ordered.setdefault(
                seen, replace(seen, text=name.text, tensor=name.tensor, variable=name.variable)
            )
    return [*ordered.values(), *(seen for seen in traced if seen not in ordered)]


def diagnose_host_operands(context: ErrorContext, tracer: Tracer | None) -> Diagnosis:
    """Finds the CPU tensors that were given to something that takes only tensors on a device."""
    if not context.user_frames:
        return Diagnosis([])
    frame, finder = context.user_frames[-1], OriginFinder(context, tracer)
    operands = [found for found in ExpressionReader(frame).operands() if found.device.type == "cpu"]
    return Diagnosis(_distinct(context, [found for one in operands for found in finder.suspects(one, frame)]))


def _source_operands(context: ErrorContext) -> tuple[list[Operand], Frame | None]:
    """Returns the operands of the innermost expression that mixes devices, and its frame if it is user code.

    PyTorch often raises from a helper, so its callers are searched too, up to the first frame of user code.
    """
    for frame in reversed(context.frames):
        operands = without_cpu_scalars(ExpressionReader(frame).operands())
        if len(devices_of(operands)) > 1:
            return operands, frame if frame.is_user_code else None
        if frame.is_user_code:
            break
    return [], None


def _operands_with_a_call(context: ErrorContext, message: str) -> tuple[list[Operand], Frame | None]:
    """Places the result of the line's one unknown call on the device that no known operand accounts for."""
    if not context.user_frames:
        return [], None
    reader = ExpressionReader(frame := context.user_frames[-1])
    known, calls = reader.operands(), reader.unknown_calls()
    others = named_devices(message) - {str(device) for device in devices_of(known)}
    if len(devices_of(known)) != 1 or len(calls) != 1 or len(others) != 1:
        return [], None
    return [*known, Operand(calls[0], torch.device(others.pop()), guessed=True)], frame


def _stray_weights(context: ErrorContext, device: torch.device) -> list[HeldTensor]:
    """Returns the running model's stray weights on the device."""
    held = context.held_by(context.running[0][1]) if context.running else []
    return [
        h for h in held if h.row.role == "parameter" and h.operand.device == device and context.is_stray(h)
    ]


def _stray_weights_behind(context: ErrorContext, operand: Operand, guesses: list[Suspect]) -> list[Suspect]:
    """Blames a stray layer for a value on its device, if the source points to nothing that is held."""
    if any(guess.origin is Origin.HELD for guess in guesses):
        return []
    through = with_user_name(context, operand)
    return [
        Suspect(Origin.HELD, h.operand, through, True) for h in _stray_weights(context, operand.device)[:1]
    ]


def _split_operands(context: ErrorContext, operands: list[Operand]) -> tuple[list[Operand], Operand]:
    """Returns the operands that are on the wrong device, and one that is on the right device."""
    held_operands = {operand: held for operand in operands if (held := context.held(operand))}
    strays = {operand: held for operand, held in held_operands.items() if context.is_stray(held)}
    for held in strays.values():
        well_placed = [operand for operand in operands if str(operand.device) == held.row.belongs_on]
        if well_placed:
            return [operand for operand in strays if operand.device != well_placed[0].device], well_placed[0]
    home = _expected_device(context, operands)
    # A value that no model holds may have come out of a stray layer, into one that is where it belongs.
    if all(operand.device != home for operand in held_operands) and (layer := _stray_weights(context, home)):
        home = next((one.device for one in held_operands if str(one.device) == layer[0].row.belongs_on), home)
    other = next(operand for operand in operands if operand.device == home)
    return [operand for operand in operands if operand.device != home], other


def _expected_device(context: ErrorContext, operands: list[Operand]) -> torch.device:
    """Picks the right device. An accelerator is preferred, since a forgotten tensor is usually on the CPU."""
    accelerators = [device for device in devices_of(operands) if device.type not in ("cpu", "meta")]
    return context.main_device(accelerators) or next(iter(accelerators), torch.device("cpu"))


def _candidates(context: ErrorContext, message: str) -> list[Suspect]:
    """Guesses the suspects when the operands are unknown.

    They are the strays on the devices that the message names, with those of the running module first, and
    then the inputs that are not on a device of the weights.
    """
    devices = named_devices(message)
    strays = [held for held in context.held_tensors if context.is_stray(held)]
    strays = [held for held in strays if held.row.device in devices or not devices]
    running = context.running[-1][1] if context.running else None
    strays.sort(key=lambda held: held.module is not running)
    suspects = [Suspect(Origin.HELD, held.operand, guessed=True) for held in strays]
    finder = OriginFinder(context, None)
    for given in context.inputs if context.weight_devices else ():
        if given.device not in context.weight_devices and not given.is_cpu_scalar:
            suspects += [replace(found, guessed=True) for found in finder.suspects(given, None)]
    return suspects


def _distinct(context: ErrorContext, suspects: list[Suspect]) -> list[Suspect]:
    """Keeps one suspect per tensor, and ranks them: known origin, then certainty, then held tensors."""
    ordered = sorted(
        suspects, key=lambda one: (one.origin is Origin.UNKNOWN, one.guessed, one.origin is not Origin.HELD)
    )
    by_identity: dict[object, Suspect] = {}
    for suspect in ordered:
        operand, held = suspect.operand, context.held(suspect.operand)
        identity = held.place.node if held else (operand.text, operand.created_at, operand.placed_at)
        by_identity.setdefault(identity, suspect)
    return list(by_identity.values())
