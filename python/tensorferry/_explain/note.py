"""Formats a diagnosis as the note that is added to the exception."""

from torch import nn

from tensorferry import _core
from tensorferry._explain.advice import advise
from tensorferry._explain.context import ErrorContext
from tensorferry._explain.diagnosis import Diagnosis
from tensorferry._explain.operands import Operand
from tensorferry._explain.origins import Origin

_MAX_CANDIDATES = 8
_MAX_OTHER_SUSPECTS = 3
_TRACE_HINT = "Run it under ferry.explain(trace=True) to follow values back to their source."


def write_note(context: ErrorContext, diagnosis: Diagnosis, *, traced: bool) -> str:
    suspects = diagnosis.suspects
    where = location(context)
    if not suspects:
        headline = "tensorferry could not tell which tensor it is."
        lines = ["It could not see the operands, and found nothing out of place in a model or optimizer."]
    elif len(suspects) > 1 and (suspects[0].guessed or diagnosis.other is None):
        headline, lines = _candidates(context, diagnosis)
    else:
        headline, lines = _finding(context, diagnosis)
    is_settled = diagnosis.is_sure and suspects[0].origin is not Origin.UNKNOWN
    return joined(headline, where + lines + ([] if traced or is_settled else [_TRACE_HINT]))


def location(context: ErrorContext) -> list[str]:
    return [f"in {context.user_frames[-1].describe()}"] if context.user_frames else []


def write_gradient_note(node: str, index: str, expected: str, found: str) -> str:
    function = node.removesuffix("Backward")
    if function == node:  # The names of built-in nodes end in a number, as in AddBackward0.
        reason = f"That input of the forward pass was on {expected}."
        remedy = "Do not move a model or its tensors between the forward and the backward pass."
    else:
        node = f"{function}.backward"
        reason = f"Each gradient must be on the device of the matching input of {function}.forward."
        remedy = f'Return it with .to("{expected}").'
    return joined(
        f"Gradient {index} from {node} is on {found}; its input is on {expected}.", [reason, remedy]
    )


def _finding(context: ErrorContext, diagnosis: Diagnosis) -> tuple[str, list[str]]:
    first, *rest = diagnosis.suspects
    lines = []
    if first.through and first.origin in (Origin.HELD, Origin.INPUT):
        verb = "seems to come from it, but tensorferry is not sure" if first.guessed else "comes from it"
        lines.append(f"The operand, {first.through.text}, {verb}.")
    elif first.guessed and not first.through:
        lines.append("tensorferry could not see the operation itself, so it is not sure.")
    lines += advise(context, first, diagnosis.other)
    # A tensor that was made on an earlier line has no name of its own, so it is not listed.
    names = [_name(context, suspect.operand) for suspect in rest if suspect.shown is suspect.operand]
    if names:
        lines.append(f"Also out of place: {', '.join(_truncated(names, _MAX_OTHER_SUSPECTS))}.")
    headline = f"{describe(context, first.shown)}{_other_operand_clause(context, diagnosis.other)}."
    return headline, lines


def _candidates(context: ErrorContext, diagnosis: Diagnosis) -> tuple[str, list[str]]:
    suspects = diagnosis.suspects
    listed = _truncated([describe(context, suspect.operand) for suspect in suspects], _MAX_CANDIDATES)
    remedy = advise(context, suspects[0], diagnosis.other)[-1]
    lines = ["The candidates:", *(f"  {line}" for line in listed), f"If it is the first: {remedy}"]
    return (
        f"tensorferry is not sure which tensor it is{_other_operand_clause(context, diagnosis.other)}.",
        lines,
    )


def _truncated(items: list[str], most: int) -> list[str]:
    return items if len(items) <= most else [*items[:most], f"and {len(items) - most} more"]


def joined(headline: str, lines: list[str]) -> str:
    return "\n  ".join(_core.escaped(line) for line in [headline, *lines])


def _other_operand_clause(context: ErrorContext, other: Operand | None) -> str:
    return f"; the other operand, {_name(context, other)}, is on {other.device}" if other else ""


def _name(context: ErrorContext, operand: Operand) -> str:
    held = context.held(operand)
    return held.row.path if held else operand.text


def describe(context: ErrorContext, operand: Operand) -> str:
    held = context.held(operand)
    tensor = held.operand.tensor if held else operand.tensor
    if tensor is None or nn.parameter.is_lazy(tensor):
        return f"{_name(context, operand)} is on {operand.device}"
    shape = "nested" if tensor.is_nested else list(tensor.shape)
    dtype = str(tensor.dtype).removeprefix("torch.")
    return f"{_name(context, operand)} ({dtype} {shape}) is on {operand.device}"
