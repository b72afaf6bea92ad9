"""Asks a module's own loading code whether it takes a state dict, without changing the module.

Load hooks rename old keys, resize buffers and supply defaults, so keys and shapes alone cannot tell.
"""

import copy
import warnings
from typing import Any

import torch
from torch import nn

from tensorferry._loading.module_memory import is_plain, with_data
from tensorferry._torch import compat


def dry_run_load(module: nn.Module, state: dict[str, Any]) -> tuple[list[str], list[str]] | None:
    """Returns the missing and the unexpected keys, or None if loading fails or cannot be tried."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # PyTorch warns about each copy to meta.
            missing, unexpected = _copy_on_meta(module).load_state_dict(state, strict=False)
    except Exception:  # The caller then goes by keys and shapes, and reports what it finds.
        return None
    return missing, unexpected


def _copy_on_meta(module: nn.Module) -> nn.Module:
    """Returns a deep copy whose tensors are on meta."""
    replacements: dict[int, Any] = {
        id(value): with_data(value, torch.empty_like(value, device="meta"))
        for owner in module.modules()
        for value in (vars(owner) | compat.own_tensors(owner)).values()
        if isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value) and is_plain(value)
    }
    return copy.deepcopy(module, replacements)
