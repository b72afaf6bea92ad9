"""Describes how a DTensor is spread over ranks. Nothing here imports DTensor's package, which is slow."""

import functools
import sys
import zlib
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tensorferry import _core
from tensorferry._errors import Error
from tensorferry._loading.module_memory import is_plain, was_freed
from tensorferry._torch import compat
from tensorferry._torch.shard_rows import MeshPlacement


def _is_instance(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_dtensor(value: object) -> bool:
    return _is_instance(value, "torch.distributed.tensor", "DTensor")


def is_sharded_tensor(value: object) -> bool:
    """True for the older kind of distributed tensor, which the first FSDP gives without a device mesh."""
    return _is_instance(value, "torch.distributed._shard.sharded_tensor", "ShardedTensor")


def own_rank() -> int | None:
    """Returns this process's rank in the default group, if there is one."""
    started = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.get_rank() if started else None


def mesh_device(dtensor: Any) -> torch.device:
    """Returns the device on which this rank keeps its shards of the DTensor's mesh."""
    kind: str = dtensor.device_mesh.device_type
    return torch.device(kind if kind == "cpu" else f"{kind}:{getattr(torch, kind).current_device()}")


class MeshAxis(NamedTuple):
    """One dimension of a mesh, with its placement."""

    position: int
    ranks: int
    dim: int  # It cuts this dimension of the tensor, or none if this is -1.
    split_factor: int
    reduction: str | None  # A Partial placement has this.


@dataclass(frozen=True)
class Sharding:
    """A DTensor's mesh and placements. It is equal on all ranks."""

    ranks: tuple[int, ...]
    axes: tuple[MeshAxis, ...]  # They are in the order in which they cut.

    @functools.cached_property
    def number(self) -> int:
        return zlib.crc32(repr(self).encode())

    @property
    def is_partial(self) -> bool:
        return any(axis.reduction for axis in self.axes)


@dataclass
class Shard:
    """What this rank holds of a DTensor, or of a plain tensor, which it holds whole."""

    tensor: Any
    local: torch.Tensor
    sharding: Sharding | None
    placements: list[MeshPlacement] | None  # It is None if this rank is not in the mesh.

    @property
    def identity(self) -> Hashable:
        """This is equal for tied tensors, even after `state_dict()` has detached each of them."""
        local = self.local
        storage = getattr(local.untyped_storage(), compat.STORAGE_IDENTITY)
        view = (local.storage_offset(), local.stride(), local.dtype, local.is_conj(), local.is_neg())
        return storage, view, self.tensor.shape, self.sharding and self.sharding.number


class ShardFinder:
    """Finds the shards of one state, whose tensors have only a few different shardings."""

    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[Sharding, list[MeshPlacement] | None]] = {}

    def find(self, tensor: Any, name: str) -> Shard:
        """Takes a DTensor or a plain tensor. It raises if the rank holds something other than its shard."""
        shard = self._of_dtensor(tensor, name) if is_dtensor(tensor) else Shard(tensor, tensor, None, [])
        if was_freed(shard.local):
            raise Error(
                f"{name} has no memory: its storage was freed, as FSDP does with gathered parameters.",
                remedy="Take the tensors from the module's state_dict().",
            )
        return shard

    def _of_dtensor(self, tensor: Any, name: str) -> Shard:
        order = compat.sharding_order(tensor)
        key = (id(tensor.device_mesh), tensor.placements, order, tensor.ndim)
        if key not in self._known:
            self._known[key] = _describe(tensor, order, name)
        sharding, placements = self._known[key]
        local = compat.local_tensor(tensor)
        if not is_plain(local):
            raise Error(
                f"{name} is a DTensor whose shards are of type {type(local).__name__}, not dense tensors.",
                remedy="Use a DTensor of plain values in its place, or use torch.distributed.checkpoint.",
            )
        if placements is not None:
            expected = _core.shard_shape(tensor.shape, placements)
            if list(local.shape) != expected and (local.numel() > 0 or 0 not in expected):
                raise Error(
                    f"{name} has the shape {list(tensor.shape)}, so its placements give this rank a shard of "
                    f"{expected}, but the rank holds one of {list(local.shape)}.",
                    remedy="Cut shards as torch.chunk does. If they are uneven, give DTensor.from_local the "
                    "whole shape and stride.",
                )
        return Shard(tensor, local, sharding, placements)


def _describe(tensor: Any, order: tuple[int, ...], name: str) -> tuple[Sharding, list[MeshPlacement] | None]:
    mesh = tensor.device_mesh
    axes = [_axis(tensor, position, name) for position in range(mesh.ndim)]
    axes.sort(key=lambda axis: order.index(axis.position) if axis.position in order else len(order))
    sharding, rank = Sharding(tuple(mesh.mesh.flatten().tolist()), tuple(axes)), own_rank()
    coordinate = mesh.get_coordinate()
    if coordinate is not None and int(mesh.mesh[tuple(coordinate)]) != (rank or 0):
        raise Error(
            f"{name} is the shard of rank {int(mesh.mesh[tuple(coordinate)])}, but this is rank {rank or 0}.",
            remedy="Do not pass a DTensor from one rank to another, by a file or otherwise.",
        )
    if coordinate is None:
        return sharding, None
    return sharding, [MeshPlacement(a.dim, a.ranks, coordinate[a.position], a.split_factor) for a in axes]


def _axis(tensor: Any, position: int, name: str) -> MeshAxis:
    placement, ranks = tensor.placements[position], tensor.device_mesh.size(position)
    if placement.is_replicate() or placement.is_partial():
        return MeshAxis(position, ranks, -1, 1, placement.reduce_op if placement.is_partial() else None)
    if type(placement).__name__ not in ("Shard", "_StridedShard"):
        raise Error(
            f"{name} has the placement {placement!r}, which is not one of PyTorch's own.",
            remedy="Call redistribute() with Shard and Replicate placements first.",
        )
    dim = placement.dim + tensor.ndim if placement.dim < 0 else placement.dim
    return MeshAxis(position, ranks, dim, int(getattr(placement, "split_factor", 1)), None)
