"""Provides the copies between GPUs on which `DataParallel` and `torch.cuda.comm` are built."""

from collections.abc import Sequence

import torch

from tensorferry.sim._cuda.patching import answer, binding, private

Tensors = Sequence[torch.Tensor]


def _broadcast(tensor: torch.Tensor, devices: Sequence[int]) -> list[torch.Tensor]:
    return [tensor.cuda(device) for device in devices]


def _broadcast_coalesced(
    tensors: Tensors, devices: Sequence[int], buffer_size: int
) -> list[list[torch.Tensor]]:
    if any(tensor.get_device() != devices[0] for tensor in tensors):
        raise RuntimeError(f"All tensors must be on devices[0]: {devices[0]}")
    with torch.no_grad():
        copies = [[tensor.to(device, copy=True) for tensor in tensors] for device in devices[1:]]
    return [list(tensors), *copies]


def _scatter(
    tensor: torch.Tensor, devices: Sequence[int], sizes: Sequence[int] | None, dim: int, streams: object
) -> list[torch.Tensor]:
    chunks = tensor.chunk(len(devices), dim) if sizes is None else tensor.split_with_sizes(list(sizes), dim)
    return [chunk.cuda(device) for chunk, device in zip(chunks, devices, strict=False)]


def _gather(tensors: Tensors, dim: int, destination: int | None) -> torch.Tensor:
    device = {-1: "cpu", None: "cuda"}.get(destination, f"cuda:{destination}")
    return torch.cat([tensor.to(device) for tensor in tensors], dim)


def _copy_each(targets: Tensors, sources: Tensors) -> list[torch.Tensor]:
    return [target.copy_(source) for target, source in zip(targets, sources, strict=True)]


def _scatter_out(tensor: torch.Tensor, out: Tensors, dim: int, streams: object) -> list[torch.Tensor]:
    return _copy_each(out, tensor.split_with_sizes([part.size(dim) for part in out], dim))


def install() -> None:
    for function in (_broadcast, _broadcast_coalesced, _scatter, _scatter_out, _gather):
        binding(function.__name__)(function)
    binding("_broadcast_out")(lambda tensor, out: _copy_each(out, [tensor] * len(out)))
    binding("_gather_out")(lambda tensors, out, dim: out.copy_(_gather(tensors, dim, out.get_device())))
    # Sums are then made by plain copies and additions.
    private.cuda.nccl.is_available = answer(False)
    private.cuda.nccl.version = answer((2, 27, 0))
