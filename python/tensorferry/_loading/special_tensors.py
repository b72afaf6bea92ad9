"""Checks the loads in which the file or the module has more than a plain tensor, such as a quantized one."""

from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from tensorferry._errors import Error
from tensorferry._loading.module_memory import is_plain
from tensorferry._torch import compat

_MAX_LISTED = 5


def takes_the_place_of(value: torch.Tensor, target: torch.Tensor) -> bool:
    """True if `value` becomes the module's tensor, as with `assign=True`, and is not copied into it.

    A wrapper subclass is more than its values, and a tensor on meta has nothing that would be lost.
    """
    fits = type(target) is type(value) or is_plain(target)
    return compat.is_wrapper(value) and target.is_meta and fits


def replacement(value: torch.Tensor, target: torch.Tensor, device: str) -> torch.Tensor:
    """Returns `value` on the device, and as a parameter if `target` is one."""
    moved = value if value.device == torch.device(device) else value.to(device)
    if not isinstance(target, nn.Parameter):
        return moved
    return nn.Parameter(moved, target.requires_grad and (moved.is_floating_point() or moved.is_complex()))


def is_special(value: Any, target: torch.Tensor) -> bool:
    """True if copying `value` into `target` could fail although their shapes agree."""
    if not isinstance(value, torch.Tensor) or is_lazy(target) or value.shape != target.shape:
        return False
    return not (is_plain(value) and is_plain(target))


def copy_failure(value: torch.Tensor, target: torch.Tensor, device: str) -> Exception | None:
    """Copies `value` into a scratch tensor like `target`, and returns the error if that fails."""
    try:
        scratch = torch.empty_like(target, device=device) if target.is_meta else target.detach().clone()
    except Exception as error:  # A tensor with memory may take a copy although it cannot be cloned.
        return error if target.is_meta else None
    try:
        swaps = torch.__future__.get_swap_module_params_on_conversion()
        scratch.module_load(value) if swaps else scratch.copy_(value)  # type: ignore[no-untyped-call]
    except Exception as error:  # A subclass raises whatever it likes.
        return error
    return None


def refusal(file: str, pairs: dict[str, tuple[torch.Tensor, torch.Tensor]]) -> Error:
    """Returns the error for keys whose value, the first of each pair, cannot go into the module's tensor."""
    lines = [f"Tensors that cannot be copied ({len(pairs)}):"]
    for key, (value, target) in list(pairs.items())[:_MAX_LISTED]:
        other = " with other settings" if _kind(value) == _kind(target) else ""
        lines.append(f"  {key}: {_kind(value)} in the file, but {_kind(target)}{other} in the module")
    if len(pairs) > _MAX_LISTED:
        lines.append(f"  and {len(pairs) - _MAX_LISTED} more")
    values = [value for value, _ in pairs.values()]
    if all(map(compat.is_wrapper, values)):
        lines.append(
            "Build the module under ferry.empty_weights() without quantizing it, so that it takes the file's "
            "tensors as they are."
        )
    elif all(map(is_plain, values)):
        lines.append("Load the file first, and then quantize or convert the module.")
    else:
        lines.append("Build the module as it was when the file was saved.")
    return Error(f"{file} does not fit the module, which is unchanged.", remedy="\n".join(lines))


def _kind(tensor: torch.Tensor) -> str:
    if is_plain(tensor):
        return "a plain tensor"
    if type(tensor) not in (torch.Tensor, nn.Parameter):
        return type(tensor).__name__
    return f"a {tensor.dtype if tensor.is_quantized else tensor.layout} tensor"
