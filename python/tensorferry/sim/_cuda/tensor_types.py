"""Provides `torch.cuda.FloatTensor` and its kin on a build of PyTorch without CUDA, which refuses its own."""

from typing import Any

import torch

from tensorferry.sim._cuda.patching import private


class _TensorType(type):
    """Each class has the name that `Tensor.type` takes, and wraps the one that PyTorch has."""

    original: Any

    def __call__(cls, *args: Any, device: Any = None) -> Any:
        return torch.empty(0, dtype=cls.original.dtype, device=device or "cuda").new(*args)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, cls.original)

    def __getattr__(cls, name: str) -> Any:
        return getattr(cls.original, name)


def install() -> None:
    if private._C._has_cuda:
        return
    types = {}
    for original in private._tensor_classes:
        if original.is_cuda and not original.is_sparse:
            name = f"torch.cuda.{original.__name__}"
            types[name] = _TensorType(name, (), {"original": original})
            setattr(torch.cuda, original.__name__, types[name])
    set_default = private.set_default_tensor_type
    is_on_cuda = False

    def set_default_tensor_type(kind: Any, /) -> None:
        nonlocal is_on_cuda
        ours = types.get(kind, kind)
        if isinstance(ours, _TensorType):
            torch.set_default_dtype(ours.dtype)
            torch.set_default_device("cuda")
        else:
            set_default(kind)
            if is_on_cuda:
                torch.set_default_device(None)
        is_on_cuda = isinstance(ours, _TensorType)

    private.set_default_tensor_type = set_default_tensor_type
