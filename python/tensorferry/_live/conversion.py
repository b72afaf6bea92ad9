"""Copies tensors to a new device or dtype, so that views of one storage remain views of one storage."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import nn

from tensorferry._torch import compat


@dataclass(frozen=True)
class Request:
    """The target of a move. A device or dtype of None stays unchanged."""

    device: torch.device | None = None
    dtype: torch.dtype | None = None
    non_blocking: bool = False

    @property
    def is_empty(self) -> bool:
        return self.device is None and self.dtype is None

    @property
    def needs_values(self) -> bool:
        """True if the target is a real device, to which a meta tensor cannot move."""
        return self.device is not None and self.device.type != "meta"

    def device_for(self, tensor: torch.Tensor) -> torch.device:
        return tensor.device if self.device is None else self.device

    def dtype_for(self, tensor: torch.Tensor) -> torch.dtype:
        return self.dtype if self.dtype is not None and tensor.dtype.is_floating_point else tensor.dtype

    def changes(self, tensor: torch.Tensor) -> bool:
        return tensor.device != self.device_for(tensor) or tensor.dtype != self.dtype_for(tensor)

    def sharing_key(self, tensor: torch.Tensor) -> object:
        """Returns equal keys for views that can still share a storage. A cast separates different dtypes."""
        dtype = self.dtype_for(tensor)
        return self.device_for(tensor), None if dtype == tensor.dtype else (tensor.dtype, dtype)

    def apply(self, tensor: torch.Tensor) -> torch.Tensor:
        device, dtype = self.device_for(tensor), self.dtype_for(tensor)
        if device.type == "cpu" and not tensor.is_cpu and dtype != tensor.dtype:
            return tensor.to(device).to(dtype)  # Casting during the copy would take device memory.
        if dtype == tensor.dtype:
            return tensor.to(device, non_blocking=self.non_blocking)
        return tensor.to(device, dtype, non_blocking=self.non_blocking)


Job: TypeAlias = tuple[torch.Tensor, Request]


def views_a_storage(tensor: torch.Tensor) -> bool:
    """True for an ordinary strided view of a storage whose class does not override `to`."""
    if nn.parameter.is_lazy(tensor) or type(tensor).to is not torch.Tensor.to or compat.is_wrapper(tensor):
        return False
    return (
        tensor.layout == torch.strided
        and not tensor.is_quantized
        and not tensor.is_nested
        and compat.has_storage(tensor)
    )


def storage_id(tensor: torch.Tensor) -> int:
    return int(getattr(tensor.untyped_storage(), compat.STORAGE_IDENTITY))


def batches(jobs: Iterable[Job]) -> Iterable[list[Job]]:
    """Groups the jobs that have to be done together, because their tensors share a storage."""
    sharing: dict[object, list[Job]] = defaultdict(list)
    for tensor, request in jobs:
        key = (storage_id(tensor), request.sharing_key(tensor)) if views_a_storage(tensor) else id(tensor)
        sharing[key].append((tensor, request))
    return sharing.values()


def convert(batch: list[Job]) -> list[torch.Tensor]:
    """Returns the moved values, detached. Call it under `torch.no_grad`."""
    first, request = batch[0]
    if nn.parameter.is_lazy(first):
        return [request.apply(first.data)]
    if not views_a_storage(first):
        return [request.apply(first).detach()]
    with compat.subclasses_disabled():
        return _convert_views([tensor.detach() for tensor, _ in batch], request)


def view_of(
    storage: torch.UntypedStorage, dtype: torch.dtype, offset: int, like: torch.Tensor
) -> torch.Tensor:
    view = torch.empty(0, dtype=dtype, device=storage.device)
    return view.set_(storage, offset, like.shape, like.stride())


def span(tensor: torch.Tensor) -> tuple[int, int]:
    """Returns the range of bytes that the tensor covers in its storage, as (begin, end)."""
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)) + 1
    first = int(tensor.storage_offset())
    return first * tensor.itemsize, (first + reach) * tensor.itemsize


def _convert_views(tensors: list[torch.Tensor], request: Request) -> list[torch.Tensor]:
    first = tensors[0]
    spans = [span(tensor) for tensor in tensors if tensor.numel() > 0]
    if not spans or (len(tensors) == 1 and first.is_contiguous()):
        return [request.apply(tensor) for tensor in tensors]
    # Only the part of the storage that the tensors use is moved.
    widest = max(tensor.itemsize for tensor in tensors)
    begin, end = min(low for low, _ in spans) // widest * widest, max(high for _, high in spans)
    unit = first.dtype if request.dtype_for(first) != first.dtype else torch.uint8
    flat = torch.empty(0, dtype=unit, device=first.device)
    flat.set_(first.untyped_storage(), begin // unit.itemsize, ((end - begin) // unit.itemsize,), (1,))
    storage = request.apply(flat).untyped_storage()
    moved = []
    for tensor in tensors:
        offset = int(tensor.storage_offset()) - begin // tensor.itemsize if tensor.numel() > 0 else 0
        view = view_of(storage, request.dtype_for(tensor), offset, like=tensor)
        bits = {"conj": tensor.is_conj(), "neg": tensor.is_neg()}
        if any(bits.values()):
            compat.set_lazy_bits(view, {name: True for name in bits if bits[name]})
        moved.append(view)
    return moved
