"""Reads the settings of `torch.serialization`, and reaches its own functions even while they are patched.

Like `compat`, this relies on names that PyTorch keeps private or has added lately.
"""

import importlib
import mmap
import os
import sys
import types
from typing import Any

import torch

from tensorferry._torch import entry_points

_torch: Any = torch
_serialization: Any = torch.serialization

FORCE_WEIGHTS_ONLY = "TORCH_FORCE_WEIGHTS_ONLY_LOAD"
FORCE_NO_WEIGHTS_ONLY = "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"

try:
    _config: Any = importlib.import_module("torch.utils.serialization.config")
except ModuleNotFoundError:  # PyTorch 2.6 has none of its settings.
    _config = types.SimpleNamespace(load=None, save=None)


stock_load, stock_save = entry_points.function("load").stock, entry_points.function("save").stock


def is_set(variable: str) -> bool:
    """Reads one of PyTorch's switches in the environment."""
    return os.environ.get(variable, "").lower() in ("1", "y", "yes", "true")


def maps_by_default() -> bool:
    return bool(getattr(_config.load, "mmap", False))


def shares_mappings() -> bool:
    if sys.platform == "win32":  # PyTorch has no such setting there.
        return False
    return bool(_serialization.get_default_mmap_options() == mmap.MAP_SHARED)


def assumes_big_endian() -> bool:
    """True if a zip file that records no byte order is to be read as big-endian."""
    return _serialization.get_default_load_endianness() is _serialization.LoadEndianness.BIG


def storage_alignment() -> int:
    return int(getattr(_config.save, "storage_alignment", 64))


def writes_checksums() -> bool:
    return bool(_serialization.get_crc32_options())


def skips_data() -> bool:
    """True while this thread is in `torch.serialization.skip_data`."""
    return bool(_serialization._serialization_tls.skip_data)


def in_fake_mode() -> bool:
    return _torch._guards.active_fake_mode() is not None


def meta_storage(size: int, offset: int | None, fake_device: str | None) -> torch.UntypedStorage:
    """Returns a storage without data that says where its data lies in the file, and what device it fakes."""
    storage: Any = _torch.UntypedStorage(size, device="meta")
    storage._checkpoint_offset, storage._fake_device = offset, fake_device
    return storage  # type: ignore[no-any-return]


def restore_fake_device(tensor: torch.Tensor) -> None:
    """In fake mode, puts a view of a `meta_storage` on the device that the storage fakes."""
    _torch._utils._restore_device_fake_mode(tensor)


def is_blocked(module: object) -> bool:
    """True for a module of which `add_safe_globals` can allow nothing."""
    return module in _torch._weights_only_unpickler._blocklisted_modules


def _added_by_others(column: int) -> list[Any]:
    functions = [package[column] for package in _serialization._package_registry]
    return [f for f in functions if getattr(getattr(f, "func", f), "__module__", "") != "torch.serialization"]


def has_added_taggers() -> bool:
    """True if another package may tag two storages of one device differently."""
    return bool(_added_by_others(1))


def added_deserializers() -> list[Any]:
    """Returns the deserializers that other packages have added with `register_package`."""
    return _added_by_others(2)
