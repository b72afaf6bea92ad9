"""Finds out what the conversion function that is passed to `Module._apply` does.

Its effect on a CPU float32 tensor cannot tell `.cpu()`, `.float()`, `share_memory()` and `to_empty()` apart,
so this module records which calls the function makes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from tensorferry._live.conversion import Request

_CASTS = ("half", "bfloat16", "float", "double", "type")
_CALLS_WITH_A_TARGET = ("to", "type", "empty_like")


@dataclass(frozen=True)
class Effect:
    request: Request
    discards_values: bool  # This is true of `to_empty`.
    shares_memory: bool


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[str, list[Any]]] = []

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        self.calls.append((getattr(func, "__name__", ""), [*args[1:], *(kwargs or {}).values()]))
        return func(*args, **kwargs or {})


def effect_of(convert: Callable[[torch.Tensor], torch.Tensor]) -> Effect:
    probe = torch.empty(0, dtype=torch.float32, device="cpu")
    with _Recorder() as recorder, torch.no_grad():
        result = convert(probe)
    names = {name for name, _ in recorder.calls}
    given = [value for name, values in recorder.calls if name in _CALLS_WITH_A_TARGET for value in values]
    # `type` also takes a tensor class or its name, which implies a device.
    names_a_device = any(isinstance(value, torch.device | str | type(torch.FloatTensor)) for value in given)
    names_a_dtype = any(isinstance(value, torch.dtype) for value in given)
    moves = not result.is_cpu or "cpu" in names or names_a_device
    casts = result.dtype != probe.dtype or not names.isdisjoint(_CASTS) or names_a_dtype
    request = Request(
        device=result.device if moves else None,
        dtype=result.dtype if casts and result.dtype.is_floating_point else None,
        non_blocking=any(value is True for value in given),
    )
    return Effect(request, discards_values="empty_like" in names, shares_memory="share_memory_" in names)
