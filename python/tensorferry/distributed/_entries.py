"""Lists what one rank has to save, in a form that can be compared with what the other ranks have."""

import collections
import hashlib
import pickle
import types
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from tensorferry._errors import Error
from tensorferry._fingerprints import fingerprint
from tensorferry._torch import compat, staging
from tensorferry._torch.dtensors import Shard, ShardFinder, Sharding, is_dtensor, is_sharded_tensor
from tensorferry.distributed._state import (
    SCALARS,
    Path,
    has_plain_keys,
    holds_live_values,
    is_stateful,
    is_streamed,
    path_text,
)

_PLAIN_DICTS = (dict, collections.OrderedDict, collections.defaultdict)


@dataclass(frozen=True, slots=True)
class Container:
    """A dict, whose keys may differ between ranks, or a list or tuple of a fixed length."""

    length: int | None


@dataclass(frozen=True, slots=True)
class Array:
    """A DTensor or a dense tensor. Its values are compared by their checksums, as they are written."""

    dtype: str
    shape: tuple[int, ...]
    sharding: Sharding | None


@dataclass(frozen=True, slots=True)
class Value:
    """Anything else. It is pickled whole."""

    digest: Hashable


Signature = Container | Array | Value


@dataclass(slots=True)
class Entry:
    signature: Signature
    value: Any  # For an `Array` this is a `Shard`.


def list_entries(state: object) -> dict[Path, Entry]:
    """Returns each container before what it holds. A Stateful object is replaced by its state dict."""
    entries: dict[Path, Entry] = {}
    finder = ShardFinder()

    def add(value: Any, path: Path, ancestors: tuple[int, ...]) -> None:
        children: Iterable[tuple[Hashable, object]] = ()
        is_new = id(value) not in ancestors
        if is_new and is_stateful(value):
            return add(value.state_dict(), path, (*ancestors, id(value)))
        if is_dtensor(value) or (is_streamed(value) and not value.is_meta and not vars(value)):
            entries[path] = _array(finder.find(value, path_text(path)), path)
        elif is_new and _is_merged_by_key(value):
            entries[path], children = Entry(Container(None), value), value.items()
        elif is_new and isinstance(value, list | tuple) and holds_live_values(value):
            entries[path], children = Entry(Container(len(value)), value), enumerate(value)
        else:
            entries[path] = Entry(Value(_digest(value, path)), value)
        for key, child in children:
            add(child, (*path, key), (*ancestors, id(value)))
        return None

    add(state, (), ())
    return entries


def _is_merged_by_key(value: object) -> bool:
    if not isinstance(value, dict) or not has_plain_keys(value):
        return False
    return type(value) in _PLAIN_DICTS or holds_live_values(value)


def _array(shard: Shard, path: Path) -> Entry:
    if shard.local.is_meta:
        raise Error(
            f"{path_text(path)} is a DTensor on meta, which has no values to save.",
            remedy="Load or initialise the model first.",
        )
    dtype = str(shard.local.dtype).removeprefix("torch.")
    return Entry(Array(dtype, tuple(shard.tensor.shape), shard.sharding), shard)


def _digest(value: object, path: Path) -> Hashable:
    if type(value) in SCALARS and (type(value) is not str or len(value) < 64):
        return (
            value.hex() if type(value) is float else (type(value).__name__, value)
        )  # A NaN equals no float.
    hashed = hashlib.sha256()
    try:
        _DigestPickler(types.SimpleNamespace(write=hashed.update), path).dump(value)
    except Error:
        raise
    except Exception as error:
        error.add_note(f"The value that could not be saved is at {path_text(path)}.")
        raise
    return hashed.digest()


class _DigestPickler(pickle.Pickler):
    """Writes the same bytes for equal values, whatever a rank's hash seed, interned strings and GPU are."""

    def __init__(self, file: Any, path: Path) -> None:
        super().__init__(file, protocol=4)
        self._path = path

    def persistent_id(self, value: Any) -> object:
        if type(value) is str:
            return value.encode(errors="surrogatepass")
        if type(value) in (set, frozenset):
            return sorted(repr(_digest(member, self._path)) for member in value)
        if isinstance(value, torch.device):
            return value.type.encode()
        if isinstance(value, torch.UntypedStorage | torch.TypedStorage):
            return ascii(fingerprint(staging.as_bytes(compat.untyped_storage(value)))).encode()
        if is_sharded_tensor(value):
            raise Error(
                f"{path_text(self._path)} holds a ShardedTensor, and only DTensors can be saved in shards.",
                remedy="Shard the model with fully_shard, or give FullyShardedDataParallel a device_mesh.",
            )
        if is_dtensor(value):
            raise Error(
                f"{path_text(self._path)} holds a DTensor where its shards could not be joined or loaded.",
                remedy="Keep DTensors in lists, tuples and dicts with plain keys, or give the object that "
                "holds them the methods state_dict and load_state_dict.",
            )
        return None
