"""Fingerprints of frozen parameters, and the entry that holds them. docs/training.md has the format."""

import ctypes
import hashlib
import json

import torch
from torch.nn.parameter import is_lazy

from tensorferry._errors import DamagedFileError, Error
from tensorferry._live.conversion import views_a_storage
from tensorferry._loading.module_memory import was_freed

FINGERPRINTS_KEY = "_frozen_fingerprints"

_VERSION = 1
_CHUNK_BYTES = 16 * 2**20


def fingerprint(tensor: torch.Tensor) -> str | None:
    """The same on every device and for any strides. None if the values cannot be read as bytes."""
    if is_lazy(tensor) or not views_a_storage(tensor) or tensor.is_meta or was_freed(tensor):
        return None
    digest = hashlib.sha256(f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}".encode())
    values = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    step = _CHUNK_BYTES // values.itemsize
    for start in range(0, len(values), step):
        on_host = values[start : start + step].cpu()
        digest.update((ctypes.c_char * on_host.nbytes).from_address(on_host.data_ptr()))
    return digest.hexdigest()[:32]


def encode(fingerprints: dict[str, str]) -> torch.Tensor:
    """A tensor, because all that handles state dicts takes tensors, and much takes nothing else."""
    text = json.dumps({"version": _VERSION, "sha256": fingerprints}, separators=(",", ":"))
    return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8).clone()


def decode(entry: torch.Tensor | None) -> dict[str, str]:
    if entry is None:
        return {}
    try:
        # Scripts that cast a whole state dict leave these small integers as they were.
        record = json.loads(bytes(entry.to("cpu", torch.uint8).tolist()))
        version, fingerprints = record["version"], dict(record.get("sha256", {}))
    except (ValueError, TypeError, KeyError, AttributeError, RuntimeError) as error:
        raise DamagedFileError(
            f"The state dict's entry {FINGERPRINTS_KEY} cannot be read: {error}.",
            remedy="Load it as it was saved, with its values.",
        ) from error
    if version != _VERSION:
        raise Error(
            f"The state dict's entry {FINGERPRINTS_KEY} has the unknown version {version!r}.",
            remedy="Update tensorferry.",
        )
    return fingerprints
