"""Hashes frozen parameters, and converts the entry that holds their fingerprints to and from a tensor.

The engine defines the format, which docs/training.md describes. The hashing uses hashlib, since that is
faster than the engine's portable SHA-256.

The fingerprint of a DTensor is that of the whole tensor, whatever the number of ranks. So every rank of its
mesh has to ask for it, in the same order.
"""

import ctypes
import hashlib
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from tensorferry import _core
from tensorferry._live.conversion import views_a_storage
from tensorferry._loading.module_memory import was_freed
from tensorferry._torch import compat
from tensorferry._torch.dtensors import is_dtensor

_CHUNK_BYTES = 16 * 2**20

_known_shards: set[tuple[str, object]] = set()
"""Each pair is the fingerprint of a tensor that was gathered, and what identified this rank's shard of it."""


def fingerprint(tensor: torch.Tensor) -> str | None:
    """Returns a digest that ignores device and strides, or None if the values cannot be read as bytes."""
    if is_dtensor(tensor):
        return _gathered_fingerprint(tensor, _shard_identity(tensor))
    if not _is_readable(tensor):
        return None
    header = _core.fingerprint_header(str(tensor.dtype).removeprefix("torch."), list(tensor.shape))
    digest = hashlib.sha256(header.encode())
    values = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    step = _CHUNK_BYTES // values.itemsize
    for start in range(0, len(values), step):
        on_host = values[start : start + step].cpu()
        digest.update((ctypes.c_char * on_host.nbytes).from_address(on_host.data_ptr()))
    return digest.hexdigest()[: _core.FINGERPRINT_DIGITS]


def has_fingerprint(tensor: Any, digest: str) -> bool:
    """A DTensor is not gathered again while every rank has the shard that it had the last time."""
    if not is_dtensor(tensor):
        return fingerprint(tensor) == digest
    if (shard := _shard_identity(tensor)) is None:
        return False
    mesh = tensor.device_mesh
    unknown = torch.tensor([(digest, shard) not in _known_shards], dtype=torch.int32, device=mesh.device_type)
    for group in mesh.get_all_groups():
        torch.distributed.all_reduce(unknown, torch.distributed.ReduceOp.MAX, group)
    return not unknown.item() or _gathered_fingerprint(tensor, shard) == digest


def _shard_identity(tensor: Any) -> object:
    """Returns the place and the values of this rank's shard, or None if it is no plain part of the whole."""
    mesh = tensor.device_mesh
    if mesh.get_coordinate() is None or any(placement.is_partial() for placement in tensor.placements):
        return None
    digest = fingerprint(tensor.detach().to_local())
    return digest and (digest, tuple(mesh.shape), tuple(mesh.get_coordinate()), tensor.placements)


def _gathered_fingerprint(tensor: Any, shard: object) -> str | None:
    if shard is None:
        return None
    # An offloaded parameter is on the CPU, which the mesh's backend may not serve.
    if digest := fingerprint(tensor.detach().to(tensor.device_mesh.device_type).full_tensor()):
        _known_shards.add((digest, shard))
    return digest


def stamp(tensor: torch.Tensor) -> object:
    """Returns something that is quick to get, and that nearly any change of the tensor's values changes.

    A write through `.data` does not count as a new version, so a few of the values are part of it.
    """
    if not _is_readable(tensor):
        return None
    rows = [slice(None, None, max(1, size // 4)) for size in tensor.shape]
    sample = tensor.detach()[tuple(rows)].cpu().resolve_conj().resolve_neg().flatten()
    values = bytes(sample.clone(memory_format=torch.contiguous_format).view(torch.uint8).tolist())
    return tensor.dtype, tensor.shape, compat.version_of(tensor), values


def _is_readable(tensor: torch.Tensor) -> bool:
    return not is_lazy(tensor) and views_a_storage(tensor) and not tensor.is_meta and not was_freed(tensor)


def is_known_to_differ(tensor: torch.Tensor, digest: str) -> bool:
    """A tensor on meta has no values to compare, so callers warn about it instead."""
    return not tensor.is_meta and not has_fingerprint(tensor, digest)


def encode(fingerprints: dict[str, str]) -> torch.Tensor:
    """The entry is a tensor because much of the code that handles state dicts accepts nothing else."""
    text = _core.encode_fingerprints(list(fingerprints.items()))
    return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8).clone()


def decode(entry: torch.Tensor | None) -> dict[str, str]:
    if entry is None:
        return {}
    try:
        # A script that casts a whole state dict keeps the values of these small integers.
        data = bytes(entry.to("cpu", torch.uint8).tolist())
    except (TypeError, AttributeError, RuntimeError):
        data = b""  # It is no tensor with values. The engine refuses it like any other unreadable entry.
    return _core.decode_fingerprints(data)
