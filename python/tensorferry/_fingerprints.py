"""Hashes frozen parameters, and converts the entry that holds their fingerprints to and from a tensor.

The engine defines the format, which docs/training.md describes. The hashing uses hashlib, since that is
faster than the engine's portable SHA-256.
"""

import ctypes
import hashlib

import torch
from torch.nn.parameter import is_lazy

from tensorferry import _core
from tensorferry._live.conversion import views_a_storage
from tensorferry._loading.module_memory import was_freed
from tensorferry._torch import compat

_CHUNK_BYTES = 16 * 2**20


def fingerprint(tensor: torch.Tensor) -> str | None:
    """Returns a digest that ignores device and strides, or None if the values cannot be read as bytes."""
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
    return not tensor.is_meta and fingerprint(tensor) != digest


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
