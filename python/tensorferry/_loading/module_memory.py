"""Gives a module's tensors memory on the right device, without untying any."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any, cast

import torch
from torch import nn

from tensorferry._live.conversion import storage_id, view_of
from tensorferry._torch import compat


class TensorRegistry:
    """Records where each parameter and buffer is registered. A tied one is registered in several places."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._places: dict[int, list[tuple[nn.Module, str]]] = defaultdict(list)
        self._originals: list[torch.Tensor] = []  # They are kept alive so that their ids are not reused.
        for owner in module.modules():
            for name, tensor in compat.own_tensors(owner).items():
                self._places[id(tensor)].append((owner, name))
                self._originals.append(tensor)

    def __contains__(self, value: object) -> bool:
        return id(value) in self._places

    def current(self, original: torch.Tensor) -> Any:
        """Returns the tensor itself, or the one that has replaced it."""
        return getattr(*self._places[id(original)][0])

    def move(self, device: str) -> None:
        """Works like `Module.to`, but tensors on meta stay there, and tied buffers stay tied."""
        buffers = {id(t): t.to(device) for t in self._module.buffers() if not t.is_meta}
        compat.convert_tensors(
            self._module, lambda t: t if t.is_meta else buffers[id(t)] if id(t) in buffers else t.to(device)
        )

    def new_memory(self, originals: Iterable[torch.Tensor], device: str) -> dict[int, torch.Tensor]:
        """Returns an uninitialised tensor by the id of each one that is on meta. It changes nothing."""
        on_meta = {id(t): self.current(t) for t in originals if self.current(t).is_meta}
        return dict(zip(on_meta, _empty_like(list(on_meta.values()), device), strict=True))

    def adopt(self, tensors: dict[int, torch.Tensor]) -> None:
        """Registers each new tensor in the places of the one that has its id."""
        for original, new in tensors.items():
            for owner, name in self._places[original]:
                setattr(owner, name, new)


def is_plain(tensor: torch.Tensor) -> bool:
    """Returns True if the tensor's values are simply elements of its storage."""
    dense = tensor.layout == torch.strided and not tensor.is_quantized and not tensor.is_nested
    return dense and type(tensor) in (torch.Tensor, nn.Parameter)


def was_freed(tensor: torch.Tensor) -> bool:
    """Returns True if a plain tensor's storage was emptied, as FSDP does. Writing to it would crash."""
    return tensor.numel() > 0 and not tensor.is_meta and tensor.untyped_storage().nbytes() == 0


def with_data(old: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    """Returns `data` with the attributes of `old`, and as a Parameter if `old` is one."""
    new: Any = nn.Parameter(data, old.requires_grad) if isinstance(old, nn.Parameter) else data
    if type(data) is torch.Tensor:  # Operations on a subclass of Parameter give plain tensors too.
        new.__class__ = type(old)
        vars(new).update(vars(old))
    return cast(torch.Tensor, new)


def left_on_meta(module: nn.Module) -> list[str]:
    names = []
    for prefix, owner in module.named_modules():
        own = compat.own_tensors(owner)
        for name, value in (vars(owner) | own).items():
            derived = name not in own and compat.is_recomputed(owner, name)
            if isinstance(value, torch.Tensor) and value.is_meta and not derived:
                names.append(f"{prefix}.{name}".lstrip("."))
    return names


def advice_for_meta(module: nn.Module, names: list[str], left_out: Iterable[str]) -> str:
    """Says how the tensors with these names get values. Exclusions account for those that are `left_out`."""
    parameters = {name for name, _ in module.named_parameters(remove_duplicate=False)}.intersection(names)
    excluded = parameters.intersection(left_out)
    lines = []
    if not parameters.issuperset(names):
        lines.append("Build the module under ferry.empty_weights(), which puts only parameters there.")
    if excluded:
        lines.append("Load the pretrained weights first, since the file leaves them out.")
    if parameters - excluded:
        lines.append("Initialise each new layer, as with layer.to_empty(device=...).reset_parameters().")
    return " ".join(lines)


def _empty_like(tensors: list[torch.Tensor], device: str) -> list[torch.Tensor]:
    """Returns uninitialised tensors that share storages in the same way as `tensors` do."""
    keys = [storage_id(tensor) if is_plain(tensor) else None for tensor in tensors]
    users = Counter(keys)
    storages: dict[Any, torch.Tensor] = {}
    made = []
    for old, key in zip(tensors, keys, strict=True):
        if key is None or users[key] == 1:
            data = torch.empty_like(old, device=device)
        else:
            if key not in storages:
                size = old.untyped_storage().nbytes()
                storages[key] = torch.empty(size, dtype=torch.uint8, device=device)
            data = view_of(storages[key], old.dtype, int(old.storage_offset()), old.shape, old.stride())
        made.append(with_data(old, data))
    return made
