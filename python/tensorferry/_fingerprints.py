"""Fingerprints of frozen parameters, and the state dict entry that holds them. docs/training.md has the format."""

import ctypes
import hashlib
import json

import torch

from tensorferry._errors import DamagedFileError, Error
from tensorferry._live.conversion import views_a_storage

FINGERPRINTS_KEY = "_frozen_fingerprints"

_VERSION = 1
_CHUNK_BYTES = 16 * 2**20


def fingerprint(tensor: torch.Tensor) -> str | None:
    """The same on every device and for any strides. None for a tensor whose values cannot be read as bytes."""
    if (
        not views_a_storage(tensor)
        or tensor.is_meta
        or (tensor.numel() > 0 and tensor.untyped_storage().nbytes() == 0)
    ):
        return None
    digest = hashlib.sha256(f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}".encode())
    values = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    for chunk in values.split(_CHUNK_BYTES // values.itemsize) if len(values) else ():
        on_host = chunk.cpu()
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
            f"The state dict's entry {FINGERPRINTS_KEY} cannot be read: {error}.\n  Load it as it was saved, with its values."
        ) from error
    if version != _VERSION:
        raise Error(
            f"The state dict's entry {FINGERPRINTS_KEY} has the unknown version {version!r}.\n  Update tensorferry."
        )
    return fingerprints
