"""Decides which operands of the failed operation are on the wrong device."""

from dataclasses import dataclass, replace

import torch

from tensorferry._explain.context import ErrorContext
from tensorferry._explain.operands import Operand, Reader, devices_of, without_numbers
from tensorferry._explain.origins import Follower, Origin, Suspect, named
from tensorferry._explain.source import Frame
from tensorferry._explain.tracing import Tracer
from tensorferry._explain.wording import named_devices


@dataclass(frozen=True)
class Diagnosis:
    suspects: list[Suspect]
    other: Operand | None = None  # An operand that is on the right device. None if they were not seen.

    @property
    def is_sure(self) -> bool:
        return self.other is not None and not any(suspect.guessed for suspect in self.suspects)


def diagnose(context: ErrorContext, message: str, tracer: Tracer | None) -> Diagnosis:
    written, frame = _written_operands(context)
    watched = _watched_operands(message, tracer, written)
    if not (watched or written):
        return Diagnosis(_distinct(context, _candidates(context, message)))
    wrong, other = _sides(context, watched or written)
    follower = Follower(context, tracer)
    suspects = [found for one in wrong for found in follower.suspects(one, None if watched else frame)]
    # The tracer knows the very tensors, but the source has the better names.
    other = next((found for found in written if watched and found.device == other.device), other)
    if frame is None:
        other = named(context, other)
    return Diagnosis(
        _distinct(context, suspects), Operand(other.within, other.device) if other.within else other
    )


def _watched_operands(message: str, tracer: Tracer | None, written: list[Operand]) -> list[Operand]:
    """In the order of the source, and under its names."""
    watched = without_numbers(tracer.operands_of(message)) if tracer else []
    if len(devices_of(watched)) < 2:
        return []
    ordered: dict[Operand, Operand] = {}
    for name in (name for name in written if not name.within):
        if seen := next((seen for seen in watched if seen.shares_memory(name)), None):
            ordered.setdefault(seen, replace(seen, text=name.text, tensor=name.tensor))
    return [*ordered.values(), *(seen for seen in watched if seen not in ordered)]


def _written_operands(context: ErrorContext) -> tuple[list[Operand], Frame | None]:
    """Those of the innermost expression that has two devices, and its frame if that is the user's.

    PyTorch often raises from a helper, which is why the callers count too.
    """
    for frame in reversed(context.frames):
        operands = without_numbers(Reader(frame).operands())
        if len(devices_of(operands)) > 1:
            return operands, frame if frame.is_users else None
        if frame.is_users:
            break
    return [], None


def _sides(context: ErrorContext, operands: list[Operand]) -> tuple[list[Operand], Operand]:
    """The operands at fault, and one that is not."""
    strays = {operand: held for operand in operands if (held := context.held(operand)) and held.is_stray}
    for held in strays.values():
        at_home = [operand for operand in operands if str(operand.device) == held.row.belongs_on]
        if at_home:
            return [operand for operand in strays if operand.device != at_home[0].device], at_home[0]
    home = _home(context, operands)
    other = next(operand for operand in operands if operand.device == home)
    return [operand for operand in operands if operand.device != home], other


def _home(context: ErrorContext, operands: list[Operand]) -> torch.device:
    """The accelerator that has the weights. The CPU is where things get left behind."""
    accelerators = [device for device in devices_of(operands) if device.type not in ("cpu", "meta")]
    return context.home(accelerators) or next(iter(accelerators), torch.device("cpu"))


def _candidates(context: ErrorContext, message: str) -> list[Suspect]:
    """Without the operands: what is out of place on a device that the message names, the nearest first."""
    devices = named_devices(message)
    strays = [held for held in context.everything if held.is_stray]
    strays = [held for held in strays if held.row.device in devices or not devices]
    running = context.running[-1][1] if context.running else None
    strays.sort(key=lambda held: held.module is not running)
    suspects = [Suspect(Origin.HELD, held.operand, guessed=True) for held in strays]
    follower = Follower(context, None)
    for given in context.inputs if context.weight_devices else ():
        if given.device not in context.weight_devices and not given.is_number:
            suspects += [replace(found, guessed=True) for found in follower.suspects(given, None)]
    return suspects


def _distinct(context: ErrorContext, suspects: list[Suspect]) -> list[Suspect]:
    """One for each tensor. Those that are beyond doubt come first, and then those that a model holds."""
    ordered = sorted(
        suspects, key=lambda one: (one.origin is Origin.UNKNOWN, one.guessed, one.origin is not Origin.HELD)
    )
    by_identity: dict[object, Suspect] = {}
    for suspect in ordered:
        operand, held = suspect.operand, context.held(suspect.operand)
        identity = held.place.node if held else (operand.text, operand.made, operand.sent)
        by_identity.setdefault(identity, suspect)
    return list(by_identity.values())
