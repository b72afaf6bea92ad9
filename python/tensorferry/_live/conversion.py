"""Makes the moved values of tensors, changing nothing yet. Tensors that shared memory share it again."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import nn

from tensorferry import _compat


@dataclass(frozen=True)
class Request:
    """What was asked for. None leaves that as it is."""

    device: torch.device | None = None
    dtype: torch.dtype | None = None
    non_blocking: bool = False

    def device_for(self, tensor: torch.Tensor) -> torch.device:
        return tensor.device if self.device is None else self.device

    def dtype_for(self, tensor: torch.Tensor) -> torch.dtype:
        return self.dtype if self.dtype is not None and tensor.dtype.is_floating_point else tensor.dtype

    def changes(self, tensor: torch.Tensor) -> bool:
        return tensor.device != self.device_for(tensor) or tensor.dtype != self.dtype_for(tensor)

    def apply(self, tensor: torch.Tensor) -> torch.Tensor:
        device, dtype = self.device_for(tensor), self.dtype_for(tensor)
        if device.type == "cpu" and not tensor.is_cpu and dtype != tensor.dtype:
            return tensor.to(device).to(dtype)  # A cast on the way would take memory on the device.
        if dtype == tensor.dtype:
            return tensor.to(device, non_blocking=self.non_blocking)
        return tensor.to(device, dtype, non_blocking=self.non_blocking)


def views_a_storage(tensor: torch.Tensor) -> bool:
    """True if it is nothing but sizes and strides over a storage, and its class has no `to` of its own."""
    if nn.parameter.is_lazy(tensor) or type(tensor).to is not torch.Tensor.to or _compat.is_wrapper(tensor):
        return False
    return (
        tensor.layout == torch.strided
        and not tensor.is_quantized
        and not tensor.is_nested
        and _compat.has_storage(tensor)
    )


def storage_id(tensor: torch.Tensor) -> int:
    return int(getattr(tensor.untyped_storage(), _compat.STORAGE_IDENTITY))


def convert(jobs: Iterable[tuple[torch.Tensor, Request]]) -> dict[int, torch.Tensor]:
    """By the id of each tensor, its moved values, detached. Call it without grad."""
    results: dict[int, torch.Tensor] = {}
    sharing: dict[object, list[tuple[torch.Tensor, Request]]] = defaultdict(list)
    for tensor, request in jobs:
        if views_a_storage(tensor):
            # Bytes can be moved whatever their dtypes, but only cast as one.
            dtype = request.dtype_for(tensor)
            cast = None if dtype == tensor.dtype else (tensor.dtype, dtype)
            sharing[storage_id(tensor), request.device_for(tensor), cast].append((tensor, request))
        elif nn.parameter.is_lazy(tensor):
            results[id(tensor)] = request.apply(tensor.data)
        else:
            results[id(tensor)] = request.apply(tensor).detach()
    for group in sharing.values():
        with _compat.subclasses_disabled():
            tensors = [tensor.detach() for tensor, _ in group]
            moved = _convert_views(tensors, group[0][1])
        results.update({id(tensor): new for (tensor, _), new in zip(group, moved, strict=True)})
    return results


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    """The bytes of its storage from its first to its last."""
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)) + 1
    first = int(tensor.storage_offset())
    return first * tensor.itemsize, (first + reach) * tensor.itemsize


def _convert_views(tensors: list[torch.Tensor], request: Request) -> list[torch.Tensor]:
    first = tensors[0]
    spans = [_span(tensor) for tensor in tensors if tensor.numel() > 0]
    if not spans or (len(tensors) == 1 and first.is_contiguous()):
        return [request.apply(tensor) for tensor in tensors]
    # Only the part of the storage that they use is moved.
    widest = max(tensor.itemsize for tensor in tensors)
    begin, end = min(span[0] for span in spans) // widest * widest, max(span[1] for span in spans)
    unit = first.dtype if request.dtype_for(first) != first.dtype else torch.uint8
    flat = torch.empty(0, dtype=unit, device=first.device)
    flat.set_(first.untyped_storage(), begin // unit.itemsize, ((end - begin) // unit.itemsize,), (1,))
    storage = request.apply(flat).untyped_storage()
    moved = []
    for tensor in tensors:
        offset = tensor.storage_offset() - begin // tensor.itemsize if tensor.numel() > 0 else 0
        view = torch.empty(0, dtype=request.dtype_for(tensor), device=storage.device)
        view.set_(storage, offset, tensor.shape, tensor.stride())
        if bits := {
            name: True for name, is_set in (("conj", tensor.is_conj()), ("neg", tensor.is_neg())) if is_set
        }:
            _compat.set_lazy_bits(view, bits)
        moved.append(view)
    return moved
