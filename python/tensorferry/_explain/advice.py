"""Explains why a tensor is on the wrong device, and what to do about it."""

from tensorferry._explain.context import ErrorContext, HeldTensor
from tensorferry._explain.operands import Operand
from tensorferry._explain.origins import Origin, Suspect
from tensorferry._live import placement
from tensorferry._live.walk import Link


def advise(context: ErrorContext, suspect: Suspect, other: Operand | None) -> list[str]:
    operand, held = suspect.operand, context.held(suspect.operand)
    target = _target(context, held, other)
    if suspect.origin is Origin.SPLIT:
        reason = f"The model is split over several devices, and this comes from its part on {operand.device}."
        return [reason, _move_hint(operand, target)]
    if held:
        return _for_held(context, held, target)
    if suspect.origin is Origin.INPUT:
        reason = f"It was passed to {type(context.running[0][1]).__name__} without being moved."
        if (name := operand.variable) not in (None, "self", operand.text):
            return [reason, f"Move the batch first: {name} = ferry.to({name}, {target})."]
        return [reason, _move_hint(operand, target)]
    if suspect.origin in (Origin.CREATED, Origin.PLACED):
        return _for_new(suspect, other, target)
    return ["tensorferry found no model or optimizer that holds it.", _move_hint(operand, target)]


def _target(context: ErrorContext, held: HeldTensor | None, other: Operand | None) -> str:
    """Returns the device that the tensor should be on, as Python source for a hint."""
    if other:
        return f'"{other.device}"'
    if held and held.row.belongs_on:
        return f'"{held.row.belongs_on}"'
    return f'"{next(iter(context.weight_devices))}"' if len(context.weight_devices) == 1 else "device"


def _move_hint(operand: Operand, target: str) -> str:
    if operand.text.isidentifier():
        return f"Move it first: {operand.text} = {operand.text}.to({target})."
    return f"Move it with .to({target}) before it is used."


def _for_new(suspect: Suspect, other: Operand | None, target: str) -> list[str]:
    operand = suspect.operand
    if operand.created_at:
        reason = "made with no device"
        # The other operand's name means nothing in another function.
        is_here = suspect.through is None and other is not None and other.text.isidentifier()
        device = f"{other.text}.device" if other and is_here else target
        takes_device = not any(name in operand.text for name in ("from_numpy(", "Tensor("))
        remedy = f"Make it with device={device}." if takes_device else f"Move it there with .to({device})."
    else:
        reason, remedy = f"put on {operand.device}", f"Put it on {target} instead."
    if suspect.through is None:
        return [f"It was {reason}.", remedy]
    verb = "seems to come" if suspect.guessed else "comes"
    return [f"It {verb} from a tensor {reason} in {operand.created_at or operand.placed_at}", remedy]


def _for_held(context: ErrorContext, held: HeldTensor, target: str) -> list[str]:
    place, row, module = held.place, held.row, held.module
    move = f"ferry.to({context.variable_for(held.root)}, {target})"
    remedy = f"Move the model with {move}"
    if row.device == "meta":
        return ["It has no values, so no move can help.", "Load it, or make it again on a real device."]
    if row.role == "optimizer_state":
        return ["It is optimizer state, which Module.to() does not move.", f"Move it with {move}."]
    if row.role == "gradient":
        return ["It is a gradient that did not follow its parameter.", "Clear it with zero_grad()."]
    if module is None:
        return ["No module holds it, so Module.to() does not move it.", f"Move it with {move}."]
    if _was_never_moved(context, held):
        return [f"All the weights of {type(held.root).__name__} are on {row.device}.", remedy + "."]
    if place.is_registered:
        cause = "added after the model was moved, or moved on its own"
        return [f"It is a registered {row.role}, so it was {cause}.", remedy + "."]
    if place.link in (Link.PARAMETER, Link.BUFFER):
        reason = f"Its {type(module).__name__} is not a registered submodule, so Module.to() left it behind."
        return [reason, f"Hold it in an nn.ModuleList or nn.ModuleDict, or move the model with {move}."]
    if placement.has_move_hooks(module):
        reason = "It is a plain attribute that was set after the model was moved."
        return [reason, f"Make it on the module's device, or move the model again with {move}."]
    reason = "It is a plain attribute, so Module.to() left it behind."
    return [reason, f"{remedy}, or make {type(module).__name__} a ferry.Movable."]


def _was_never_moved(context: ErrorContext, held: HeldTensor) -> bool:
    registered = [other for other in context.held_tensors if other.place.is_registered]
    return {other.row.device for other in registered if other.root is held.root} == {held.row.device}
