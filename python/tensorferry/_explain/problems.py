"""Writes the note for each kind of device error. Most are mismatches, but some are about a single tensor."""

import ast
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from tensorferry._core import DeviceProblem
from tensorferry._explain import holders, wording
from tensorferry._explain.advice import advise, for_meta, in_its_place
from tensorferry._explain.context import ErrorContext, HeldTensor
from tensorferry._explain.diagnosis import diagnose, diagnose_host_operands
from tensorferry._explain.note import describe, joined, location, write_gradient_note, write_note
from tensorferry._explain.operands import ExpressionReader, Operand, tensors_in
from tensorferry._explain.origins import Origin, Suspect
from tensorferry._explain.source import is_library_file
from tensorferry._explain.tracing import Tracer
from tensorferry._explain.values import is_a
from tensorferry._live.containers import instance_dict
from tensorferry._live.walk import Link


def note_for(
    context: ErrorContext, problem: DeviceProblem, message: str, tracer: Tracer | None
) -> str | None:
    """Returns None if the error turns out not to be about a device after all."""
    if wording.is_from_replica(message):
        return _in_a_replica(context, message)
    if gradient := wording.bad_gradient(message):
        return write_gradient_note(*gradient)
    note = None
    match problem:
        case DeviceProblem.GENERATOR:
            return _generator(context, message)
        case DeviceProblem.RNG_STATE:
            return _rng_state(context)
        case DeviceProblem.NEEDS_HOST:
            note = _needs_host(context, message)
        case DeviceProblem.NO_VALUES:
            note = _no_values(context)
        case DeviceProblem.REPLICAS:
            note = _data_parallel(context)
        case DeviceProblem.STORAGE:
            note = _storage(context)
    if note is not None:
        return note
    diagnosis = diagnose(context, message, tracer)
    if problem is DeviceProblem.NEEDS_DEVICE and diagnosis.other is None:
        note = _needs_device(context, tracer)
    return note or write_note(context, diagnosis, traced=tracer is not None)


def _note(context: ErrorContext, headline: str, *lines: str) -> str:
    return joined(headline, [*location(context), *lines])


def _operands(context: ErrorContext, wanted: Callable[[torch.Tensor], bool]) -> list[Operand]:
    """Returns the wanted tensors of the innermost line of user code, or else of PyTorch's own lines."""
    for frame in [*context.user_frames[-1:], *reversed(context.frames)]:
        operands = ExpressionReader(frame).operands()
        if found := [one for one in operands if one.tensor is not None and wanted(one.tensor)]:
            return found
    return []


def _is_on_a_device(tensor: torch.Tensor) -> bool:
    return not (tensor.is_cpu or tensor.is_meta)


def _to_the_host(context: ErrorContext, operand: Operand) -> str:
    """Returns the advice that gives the failing operation a copy of the operand on the CPU."""
    frame = context.user_frames[-1] if context.user_frames else None
    for text, value in ExpressionReader(frame).arguments() if frame else ():
        if holders.is_container(value) and any(
            found.tensor is operand.tensor for found in tensors_in(value, "")
        ):
            return f'Write ferry.to({text}, "cpu") there in place of {text}.'
    return in_its_place(operand, "cpu()")


def _rng_state(context: ErrorContext) -> str | None:
    found = _operands(context, lambda tensor: tensor.dtype is torch.uint8 and _is_on_a_device(tensor))
    if not found:
        return None
    headline = f"{describe(context, found[0])}, but RNG state has to be on the CPU."
    reason = "A map_location or a .to() has sent it along with the weights. ferry.to brings it back."
    return _note(context, headline, reason, _to_the_host(context, found[0]))


def _needs_host(context: ErrorContext, message: str) -> str | None:
    found = _operands(context, _is_on_a_device)
    if "int64" in message or "indices" in message or "batch_sizes" in message:
        indices = [one for one in found if one.tensor is not None and not one.tensor.is_floating_point()]
        # Lengths that were computed on the line itself come from a mask or from the tokens.
        found = (
            [one for one in indices if one.tensor is not None and one.tensor.dim() <= 1]
            or indices
            or found[1:]
        )
    if not found and context.user_frames:  # The line itself may have made it.
        made = ExpressionReader(context.user_frames[-1]).operands()
        found = [one for one in made if one.tensor is None and one.device.type != "cpu"]
    if not found:
        return None
    headline = f"{describe(context, found[0])}, but this operation reads it on the CPU."
    return _note(context, headline, _to_the_host(context, found[0]))


def _needs_device(context: ErrorContext, tracer: Tracer | None) -> str | None:
    suspects = diagnose_host_operands(context, tracer).suspects
    if not suspects or (device := _accelerator(context)) is None:
        return None
    first = suspects[0]
    headline = f"{describe(context, first.shown)}, but this operation takes only tensors on {device.type}."
    return _note(context, headline, *advise(context, first, Operand("the device", device)))


def _accelerator(context: ErrorContext) -> torch.device | None:
    """Returns the accelerator that the weights are on, or else the current one."""
    devices = [device for device in context.weight_devices if device.type not in ("cpu", "meta")]
    if len(devices) == 1:
        return devices[0]
    kind = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    return kind and torch.device(kind.type, torch.accelerator.current_device_index())


def _no_values(context: ErrorContext) -> str | None:
    found = _operands(context, lambda tensor: tensor.is_meta)
    empty = [held for held in context.held_tensors if held.row.device == "meta"]
    if not (found or empty):
        return None
    operand = found[0] if found else empty[0].operand
    held = context.held(operand)
    others = len({one.place.node for one in empty}) - (held is not None)
    headline = describe(context, operand) + (f", as are {others} more." if others > 0 else ".")
    devices = [
        value for frame in context.frames for value in frame.variables.values() if is_a(value, torch.device)
    ]
    target = next((f'"{device}"' for device in reversed(devices) if str(device) != "meta"), "device")
    return _note(context, headline, *for_meta(context, held, target))


def _generator(context: ErrorContext, message: str) -> str | None:
    if (types := wording.generator_types(message)) is None:
        return None
    wanted, actual = types
    on_line = [one.device for frame in context.frames for one in ExpressionReader(frame).operands()]
    device = next((d for d in (*reversed(on_line), *context.weight_devices) if d.type == wanted), wanted)
    problem = f"is on {actual}, but the numbers are drawn on {device}."
    reason = "A generator cannot be moved, and one on another device gives other numbers."
    for name, generator in _named_generators(context, actual):
        new = f'torch.Generator("{device}").manual_seed({generator.initial_seed()})'
        return _note(context, f"The generator {name} {problem}", reason, f"Make a new one: {name} = {new}.")
    remedy = f'Pass generator=torch.Generator("{device}") to what draws them, such as a DataLoader.'
    return _note(context, f"A generator {problem}", reason, remedy)


def _named_generators(context: ErrorContext, device_type: str) -> list[tuple[str, torch.Generator]]:
    """Returns the user's names for the generator that was being used, from the outermost frame inwards."""
    used: list[Any] = [value for frame in context.frames for _, value in ExpressionReader(frame).arguments()]
    used = [value for value in used if is_a(value, torch.Generator) and value.device.type == device_type][-1:]
    named: list[tuple[str, Any]] = []
    for frame in context.user_frames:
        owner = frame.variables.get("self")
        prefix = context.expression_of(owner)
        named += (
            [(f"{prefix}.{name}", value) for name, value in instance_dict(owner).items()] if prefix else []
        )
        named += [pair for pair in holders.variables_of(frame) if pair[0] not in frame.loop_variables]
        named += ExpressionReader(frame).arguments()
    return [(name, used[0]) for name, value in named if used and value is used[0]]


def _running_data_parallel(context: ErrorContext) -> nn.Module | None:
    return next((module for _, module in reversed(context.running) if is_a(module, nn.DataParallel)), None)


def _data_parallel(context: ErrorContext) -> str | None:
    if (wrapper := _running_data_parallel(context)) is None:
        return None
    home = vars(wrapper)["src_device_obj"]
    inside = [held.operand for held in context.held_by(wrapper) if held.place.is_registered]
    if not (found := [one for one in inside if one.device != home]):
        return None
    headline = f"{describe(context, found[0])}, but DataParallel copies its module from {home}."
    return _note(
        context, headline, f'Move the model with ferry.to({context.expression_of(wrapper)}, "{home}").'
    )


def _in_a_replica(context: ErrorContext, message: str) -> str:
    """The replica's frames are gone, so the attribute is sought in the traceback that the message quotes."""
    wrapper = _running_data_parallel(context)
    lines = [line for file, line in wording.quoted_lines(message) if not is_library_file(file)]
    plain = [held for held in context.held_by(wrapper) if held.row.role == "unregistered"] if wrapper else []
    named = [held for held in plain if lines and f".{_attribute_of(held)}" in lines[-1]]
    reason = "DataParallel gives each device a copy of the parameters and buffers, and of nothing else."
    if not (named or plain):
        remedy = "In forward, make new tensors on the device of the input, and not on a fixed one."
        return _note(context, "A replica used a tensor that is on another replica's device.", reason, remedy)
    held = (named or plain)[0]
    name, doubt = _attribute_of(held), "" if named else " tensorferry is not sure that it is this one."
    remedy = "Move it where it is used, with .to(x.device) for an input x."
    if held.place.link is Link.ATTRIBUTE and held.place.holder and held.place.holder.registered:
        call = f'self.register_buffer("{name}", ..., persistent=False)'
        remedy = f"Make it with {call} in {type(held.module).__name__}."
    elif held.place.link in (Link.PARAMETER, Link.BUFFER):
        remedy = "Hold its module in an nn.ModuleList or nn.ModuleDict."
    return _note(context, f"{describe(context, held.operand)} in every replica.{doubt}", reason, remedy)


def _attribute_of(held: HeldTensor) -> object:
    """Returns the name of the attribute under which a registered module holds the tensor."""
    place = held.place
    while place.holder is not None and not place.holder.registered:
        place = place.holder.first
    return place.name


def _storage(context: ErrorContext) -> str | None:
    frame = context.user_frames[-1] if context.user_frames else None
    call = frame.expression if frame else None
    if not (frame and isinstance(call, ast.Call) and getattr(call.func, "attr", "") == "set_" and call.args):
        return None
    reader = ExpressionReader(frame)
    tensors, sources = reader.sources(call.func.value), reader.sources(call.args[0])  # type: ignore[attr-defined]
    storages = [value for _, value in reader.arguments() if is_a(value, torch.UntypedStorage)]
    devices = [source.device for source in (*storages, *sources)]  # type: ignore[attr-defined]
    if not (tensors and devices):
        return None
    headline = f"{describe(context, tensors[0])}; the storage that it is to view is on {devices[0]}."
    text = tensors[0].text
    remedy = f'Move it first: {text} = {text}.to("{devices[0]}").'
    if tensors[0].tensor is None:
        remedy = f'Make it with device="{devices[0]}".'
    elif context.held(tensors[0]):
        remedy = advise(context, Suspect(Origin.HELD, tensors[0]), Operand("the storage", devices[0]))[-1]
    return _note(context, headline, "set_ copies nothing, so both have to be on one device.", remedy)
