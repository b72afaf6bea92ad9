"""Puts a diagnosis into words."""

import torch

from tensorferry import _core
from tensorferry._explain.diagnosis import Diagnosis, Origin, Suspect
from tensorferry._explain.operands import Operand
from tensorferry._explain.scene import Held, Scene
from tensorferry._explain.source import describe_line, is_library_code
from tensorferry._live import placement
from tensorferry._live.walk import Link

_MOST_CANDIDATES = 8
_TRACE = "ferry.explain(trace=True) follows values back to their source."


def write_note(scene: Scene, diagnosis: Diagnosis, *, traced: bool) -> str:
    suspects, other = diagnosis.suspects, diagnosis.other
    users = [frame for frame in scene.frames if not is_library_code(frame.code)]
    where = [f"in {describe_line(users[-1].code, users[-1].line)}"] if users else []
    more = [] if traced else [_TRACE]
    if not suspects:
        return _joined(
            "tensorferry could not tell which tensor it is: all that the models hold is with their weights.",
            where + more,
        )

    first = suspects[0]
    beside = f"; the other operand, {_name(scene, other)}, is on {other.device}" if other else ""
    advice = _advice(scene, first, other)
    # Several operands of one operation are all at fault. Several sources of one operand are only candidates.
    sure = diagnosis.saw_operands and not any(suspect.guessed and len(suspects) > 1 for suspect in suspects)
    if not sure and len(suspects) > 1:
        listed = [
            f"  {_subject(scene, suspect.operand)} is on {suspect.operand.device}"
            for suspect in suspects[:_MOST_CANDIDATES]
        ]
        listed += (
            [f"  and {len(suspects) - _MOST_CANDIDATES} more"] if len(suspects) > _MOST_CANDIDATES else []
        )
        return _joined(
            f"tensorferry is not sure which tensor it is{beside}. The candidates:",
            listed + where + advice[-1:] + more,
        )

    lines = where
    if first.through:
        lines.append(f"{first.through} {'seems to come' if first.guessed else 'comes'} from it.")
    if not sure:
        lines.append(
            "tensorferry could not see the operands, so it is not sure, but this is the only tensor out of place."
        )
    if rest := [_name(scene, suspect.operand) for suspect in suspects[1:]]:
        extra = f" and {len(rest) - 3} more" if len(rest) > 3 else ""
        lines.append(f"Also out of place: {', '.join(rest[:3])}{extra}.")
    lines += advice + (more if first.origin is Origin.UNKNOWN else [])
    return _joined(f"{_subject(scene, first.operand)} is on {first.operand.device}{beside}.", lines)


def _joined(headline: str, lines: list[str]) -> str:
    return "\n  ".join(_core.escaped(line) for line in [headline, *lines])


def _name(scene: Scene, operand: Operand) -> str:
    held = scene.held(operand.tensor)
    return held[1].path if held else operand.text


def _subject(scene: Scene, operand: Operand) -> str:
    held = scene.held(operand.tensor)
    tensor = held[0].node.obj if held else operand.tensor
    if tensor is None:
        return operand.text
    shape = "nested" if tensor.is_nested else list(tensor.shape)
    return f"{_name(scene, operand)} ({str(tensor.dtype).removeprefix('torch.')} {shape})"


def _advice(scene: Scene, suspect: Suspect, other: Operand | None) -> list[str]:
    """Why it is there, then what to do."""
    operand, held = suspect.operand, scene.held(suspect.operand.tensor)
    home = str(other.device) if other else held[1].belongs_on if held else None
    target = f'"{home}"' if home else "device"
    if held:
        return _held_advice(scene, held, target)
    if suspect.origin is Origin.INPUT:
        remedy = f"Move the batch with ferry.to({operand.variable or 'batch'}, {target})"
        if home == "cpu":  # More likely the model was forgotten.
            remedy = f'Move the model with ferry.to(model, "{operand.device}")'
        return ["It was passed to the model, and is not on the device of the weights.", remedy + "."]
    if suspect.origin is Origin.MADE:
        like = other.variable if other and other.variable else None
        made = f" in {operand.made}" if suspect.through else "."
        return [
            f"It was made with no device{made}",
            f"Make it with device={f'{like}.device' if like else target}.",
        ]
    if suspect.origin is Origin.SENT:
        return [f"It was put there in {operand.sent}", f"Send it to {target} instead."]
    return ["No model or optimizer holds it.", f"Move it with .to({target})."]


def _held_advice(scene: Scene, held: Held, target: str) -> list[str]:
    place, row = held
    variable = scene.variable_for(place)
    if row.role in ("optimizer_state", "bookkeeping"):
        return [
            "It is optimizer state, which Module.to() does not move.",
            f"Move it with ferry.to({variable}, {target}).",
        ]
    remedy = f"Move the model with ferry.to({variable}, {target})"
    if row.role == "gradient":
        return [
            "It is a gradient that did not follow its parameter.",
            f"{remedy}, or clear it with zero_grad().",
        ]
    if place.is_registered:
        return [
            f"It is a registered {row.role}, so it was added, replaced or moved apart after the model was moved.",
            remedy + ".",
        ]
    module = (
        place.holder if place.holder and isinstance(place.holder.obj, torch.nn.Module) else place.node.module
    )
    if module is None:
        return ["No module holds it.", f"Move it with ferry.to({variable}, {target})."]
    if place.link in (Link.PARAMETER, Link.BUFFER):
        return [
            "Its module is not a registered submodule, so Module.to() left it behind.",
            f"Hold the module in an nn.ModuleList or nn.ModuleDict, or move it with ferry.to({variable}, {target}).",
        ]
    if placement.listens(module.obj):
        return [
            "It is a plain attribute that was set after the model was moved.",
            "Make it with device=self.device.",
        ]
    return [
        "It is a plain attribute, so Module.to() left it behind.",
        f"{remedy}, or make {type(module.obj).__name__} a ferry.Movable.",
    ]
