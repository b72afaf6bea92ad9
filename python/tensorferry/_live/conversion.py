"""The target of a move, and the facts about a tensor that decide how it is copied there."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import nn

from tensorferry._torch import compat


@dataclass(frozen=True, slots=True)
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
        if self.dtype is not None and tensor.dtype != self.dtype and tensor.dtype.is_floating_point:
            return True
        return self.device is not None and tensor.device != self.device

    def narrows(self, tensor: torch.Tensor) -> bool:
        """True if the tensor is cast to a dtype that cannot hold every value of its own."""
        dtype = self.dtype_for(tensor)
        return dtype != tensor.dtype and dtype.itemsize <= tensor.dtype.itemsize

    @property
    def without_dtype(self) -> "Request":
        return Request(self.device, None, self.non_blocking)

    def sharing_key(self, tensor: torch.Tensor) -> object:
        """Returns equal keys for views that can still share a storage. A cast separates different dtypes."""
        dtype = self.dtype_for(tensor)
        return self.device_for(tensor), None if dtype == tensor.dtype else (tensor.dtype, dtype)

    def apply(self, tensor: torch.Tensor) -> torch.Tensor:
        device, dtype = self.device_for(tensor), self.dtype_for(tensor)
        if dtype == tensor.dtype:
            return tensor.to(device, non_blocking=self.non_blocking)
        if not tensor.is_cpu and device == CPU:
            return tensor.to(device).to(dtype)  # Casting during the copy would take device memory.
        return tensor.to(device, dtype, non_blocking=self.non_blocking)


CPU = torch.device("cpu")
NO_CHANGE = Request()


def autograd_off() -> contextlib.AbstractContextManager[object]:
    """Returns a context in which new tensors have no history, and are no inference tensors.

    It enters `inference_mode` only if it has to. If a KeyboardInterrupt keeps that from ending, it ends when
    the traceback is freed, and then brings back the grad mode of long ago.
    """
    if not torch.is_inference_mode_enabled():
        return torch.no_grad()
    stack = contextlib.ExitStack()
    stack.enter_context(torch.inference_mode(False))
    stack.enter_context(torch.no_grad())
    return stack


def views_a_storage(tensor: torch.Tensor) -> bool:
    """True for an ordinary strided view of a storage whose class does not override `to`."""
    cls = type(tensor)
    is_subclass = cls is not nn.Parameter and cls is not torch.Tensor
    if is_subclass and (
        nn.parameter.is_lazy(tensor) or cls.to is not torch.Tensor.to or compat.is_wrapper(tensor)
    ):
        return False
    return (
        tensor.layout is torch.strided
        and not tensor.is_quantized
        and not tensor.is_nested
        and compat.has_storage(tensor)
    )


def moves_itself(tensor: torch.Tensor) -> bool:
    """True for a subclass whose own code decides what becomes of its attributes and inner tensors."""
    cls = type(tensor)
    if cls is nn.Parameter or cls is torch.Tensor or nn.parameter.is_lazy(tensor):
        return False
    if cls.to is not torch.Tensor.to or compat.is_wrapper(tensor):
        return True
    intercepts = any(
        "__torch_function__" in vars(base) for base in cls.__mro__ if base not in nn.Parameter.__mro__
    )
    return intercepts and any(issubclass(type(value), torch.Tensor) for value in vars(tensor).values())


def storage_id(tensor: torch.Tensor) -> int:
    return int(getattr(tensor.untyped_storage(), compat.STORAGE_IDENTITY))


def view_of(
    memory: torch.Tensor, dtype: torch.dtype, offset: int, shape: Sequence[int], strides: Sequence[int]
) -> torch.Tensor:
    """Returns a tensor on the storage of `memory`, which may still be the target of a non-blocking copy.

    `set_` would ask for the storage's address, which a simulated GPU takes for reading it too early.
    """
    return memory.as_strided([0], [1], 0).view(dtype).as_strided(shape, strides, offset).data


def span(tensor: torch.Tensor) -> tuple[int, int]:
    """Returns the range of bytes that the tensor covers in its storage, as (begin, end)."""
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)) + 1
    first = int(tensor.storage_offset())
    return first * tensor.itemsize, (first + reach) * tensor.itemsize
