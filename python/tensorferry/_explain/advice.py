"""Explains why a tensor is on the wrong device, and what to do about it."""

import ast
from dataclasses import replace

from torch.fx import GraphModule

from tensorferry._explain import holders
from tensorferry._explain.context import ErrorContext, HeldTensor
from tensorferry._explain.operands import Operand
from tensorferry._explain.origins import Origin, Suspect
from tensorferry._explain.values import is_a
from tensorferry._live import boundaries, placement
from tensorferry._live.own_way import own_way
from tensorferry._live.plan import is_trainable_leaf
from tensorferry._live.walk import Link, Node, Place


def advise(context: ErrorContext, suspect: Suspect, other: Operand | None) -> list[str]:
    operand, held = suspect.operand, context.held(suspect.operand)
    target = _target(context, held, other)
    if not held and suspect.origin is not Origin.INPUT and (graph := _running_graph(context)):
        reason = "Tracing or exporting wrote its device into the graph, and Module.to() does not change that."
        return [reason, f"Move the exported graph with ferry.to({graph}, {target})."]
    if suspect.origin is Origin.SPLIT:
        reason = f"The model is split over several devices, and this comes from its part on {operand.device}."
        return [reason, _move_hint(context, operand, target)]
    if operand.device.type == "meta":
        return for_meta(context, held, target)
    if held and suspect.origin is not Origin.INPUT:
        return _for_held(context, held, suspect.through or operand, target)
    if suspect.origin is Origin.INPUT:
        reason = f"It was passed to {type(context.running[0][1]).__name__} without being moved."
        if (name := operand.variable) not in (None, "self", operand.text):
            return [reason, f"Move the batch first: {name} = ferry.to({name}, {target})."]
        return [reason, _move_hint(context, operand, target)]
    if suspect.origin in (Origin.CREATED, Origin.PLACED):
        return _for_new(suspect, other, target)
    return ["tensorferry found no model or optimizer that holds it.", _move_hint(context, operand, target)]


def _running_graph(context: ErrorContext) -> str | None:
    """Returns the user's name for the FX graph whose generated code failed, if that is what happened."""
    last = context.user_frames[-1].variables.get("self") if context.user_frames else None
    return context.expression_of(last) if is_a(last, GraphModule) else None


def _target(context: ErrorContext, held: HeldTensor | None, other: Operand | None) -> str:
    """Returns the device that the tensor should be on, as Python source for a hint."""
    if other:
        return f'"{other.device}"'
    if held and held.row.belongs_on:
        return f'"{held.row.belongs_on}"'
    return f'"{next(iter(context.weight_devices))}"' if len(context.weight_devices) == 1 else "device"


def in_its_place(operand: Operand, call: str) -> str:
    """Advises calling a method on the operand where it is used, which leaves the original as it is."""
    text = operand.within or operand.text
    try:
        is_atom = isinstance(
            ast.parse(text, mode="eval").body, ast.Name | ast.Attribute | ast.Subscript | ast.Call
        )
    except SyntaxError:
        return f"Call .{call} on it before it is used."
    return f"Write {text if is_atom else f'({text})'}.{call} there in place of {text}."


def _is_written(context: ErrorContext, operand: Operand) -> bool:
    return bool(context.user_frames) and operand.variable in context.user_frames[-1].written


def _move_hint(context: ErrorContext, operand: Operand, target: str) -> str:
    """A copy cures the error, but if the code writes into it, the original silently goes stale."""
    text = operand.text
    if operand.tensor is not None and not operand.within and is_trainable_leaf(operand.tensor):
        return f"It is trained, and a copy would not be, so move it in place with ferry.to({text}, {target})."
    frame = context.user_frames[-1] if context.user_frames else None
    # An input of the model has the name that the caller gave it.
    can_be_assigned = text.isidentifier() and (not frame or text not in frame.names or frame.is_local(text))
    if frame and _is_written(context, operand):
        is_borrowed = text in frame.parameters or text in frame.loop_variables
        if is_borrowed or (text.isidentifier() and not can_be_assigned):
            return (
                f"It is changed in place, so a copy here would not do. Put it on {target} where it is made."
            )
    elif not can_be_assigned:
        return in_its_place(operand, f"to({target})")
    return f"Move it first: {text} = {text}.to({target})."


def for_meta(context: ErrorContext, held: HeldTensor | None, target: str) -> list[str]:
    reason = "It has no values, so no move can help."
    if held is None or not held.row.saved:
        return [reason, f"No checkpoint has it, so make it again with device={target}."]
    model = context.variable_for(held.root)
    return [reason, f"Load the weights with ferry.load_into({model}, path, device={target})."]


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


def _for_held(context: ErrorContext, held: HeldTensor, operand: Operand, target: str) -> list[str]:
    place, row, module = held.place, held.row, held.module
    name = context.variable_for(held.root)
    move = f"ferry.to({name}, {target})"
    if isinstance(held.root, tuple) or (own_way(held.root) and not holders.is_model_or_optimizer(held.root)):
        move = f"{name} = {move}"  # These come back as new objects, or may.
    remedy = f"Move the model with {move}"
    is_split = len({device for device in context.weight_devices if device.type != "cpu"}) > 1
    if is_split and module is not None and (part := context.expression_for(_smallest_part(place))):
        move = f"ferry.to({part}, {target})"  # The rest of the model is on other devices on purpose.
        move = move if place.link is Link.PARAMETER else f"{part} = {move}"
        remedy = f"Move it with {move}"
    if code := context.left_by(held):
        return [
            f"{code[0].upper()}{code[1:]} leaves it there, and so does ferry.to.",
            _for_left(context, held, operand, target),
        ]
    if row.role == "optimizer_state":
        return ["It is optimizer state, which Module.to() does not move.", f"Move it with {move}."]
    if row.role == "gradient":
        return ["It is a gradient that did not follow its parameter.", "Clear it with zero_grad()."]
    if module is None:
        if boundaries.is_infrastructure(type(held.root)) and (part := context.expression_for(_entry(place))):
            move = f"{part} = ferry.to({part}, {target})"  # A trainer holds much that should stay.
        when = f", before {operand.variable} is taken from it" if _is_alias(context, operand, name) else ""
        return ["No module holds it, so Module.to() does not move it.", f"Move it with {move}{when}."]
    if holders.is_container(held.root) and _module_node(place).first.link is Link.ITEM:
        return [f"Its {type(module).__name__} was not moved.", f"Move all of them with {move}."]
    if _was_never_moved(context, held):
        return [f"All the weights of {type(held.root).__name__} are on {row.device}.", remedy + "."]
    if place.is_registered and (overruled := context.overruled_stray(held)):
        reason = (
            f"ferry.audit calls {overruled.row.path} the stray, since most of the weights are on the CPU. "
            f"But the input is on {overruled.row.device} too."
        )
        return [reason, remedy + "."]
    if place.is_registered:
        cause = "added after the model was moved, or moved on its own"
        return [f"It is a registered {row.role}, so it was {cause}.", remedy + "."]
    way = own_way(module)
    is_its_state = way is not None and way.has_apply and _entry(place).name in way.names_in(module)
    if is_its_state and module is held.root:
        return [f"This {type(module).__name__} was not moved.", f"Move it with {move}."]
    if place.link in (Link.PARAMETER, Link.BUFFER) or (is_its_state and not _module_node(place).registered):
        reason = f"Its {type(module).__name__} is not a registered submodule, so Module.to() left it behind."
        return [reason, f"Hold it in an nn.ModuleList or nn.ModuleDict, or move the model with {move}."]
    if placement.has_move_hooks(module) or is_its_state:
        reason = "It is a plain attribute that was set after the model was moved."
        return [reason, f"Make it on the module's device, or move the model again with {move}."]
    reason = "It is a plain attribute, so Module.to() left it behind."
    return [reason, f"{remedy}, or make {type(module).__name__} a ferry.Movable."]


def _is_alias(context: ErrorContext, operand: Operand, holder: str) -> bool:
    """True for a variable that an earlier line set to the tensor. Moving the holder does not update it."""
    frame, name = context.user_frames[-1] if context.user_frames else None, operand.variable
    if frame is None or name in (None, holder) or name != operand.text or name in frame.loop_variables:
        return False
    if operand.tensor is not None and is_trainable_leaf(operand.tensor):  # It moves in place.
        return False
    return holder in frame.variables and bool(frame.bindings(operand.text, frame.line))


def _for_left(context: ErrorContext, held: HeldTensor, operand: Operand, target: str) -> str:
    """Advises on a tensor that its holder may well need on the CPU, and so moves the least that cures."""
    place = held.place
    if place.link is Link.PARAMETER and (layer := context.expression_of(held.module)):
        move = f"ferry.to(list({layer}.parameters()), {target})"
        return f"Give that layer its input on the CPU, or move its weights with {move}."
    if not _is_written(context, operand) and operand.variable is not None:
        if operand.within and operand.within.startswith(f"{operand.text}["):
            operand = replace(operand, within=None)
        return in_its_place(operand, f"to({target})")
    expression = context.expression_for(place) or context.expression_for(_entry(place)) or held.row.path
    return f"Move it yourself: {expression} = ferry.to({expression}, {target})."


def _entry(place: Place) -> Place:
    """Returns the attribute under which the nearest module, or else the root, holds the place."""
    while place.holder is not None and not place.holder.is_module and place.holder.first.holder is not None:
        place = place.holder.first
    return place


def _smallest_part(place: Place) -> Place:
    """Returns the place of a weight's layer, or of the attribute that holds any other tensor."""
    return place.holder.first if place.link is Link.PARAMETER and place.holder else _entry(place)


def _module_node(place: Place) -> Node:
    holder = _entry(place).holder
    assert holder is not None
    return holder


def _was_never_moved(context: ErrorContext, held: HeldTensor) -> bool:
    registered = [other for other in context.held_tensors if other.place.is_registered]
    return {other.row.device for other in registered if other.root is held.root} == {held.row.device}
