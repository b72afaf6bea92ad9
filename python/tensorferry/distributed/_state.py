"""What `save` and `load` agree on about the form of a state."""

from collections.abc import Hashable, Iterable
from typing import Any, TypeAlias

import torch

from tensorferry import _core
from tensorferry._loading.module_memory import is_plain
from tensorferry._saving.contents import key_step
from tensorferry._torch.dtensors import is_dtensor, is_sharded_tensor

Path: TypeAlias = tuple[Hashable, ...]
"""The keys and positions that lead from the root of a state to one of its values."""

SCALARS = (type(None), bool, int, float, str)


def is_stateful(value: object) -> bool:
    """True for a module, an optimizer or whatever else has both methods of PyTorch's `Stateful`."""
    methods = (getattr(type(value), name, None) for name in ("state_dict", "load_state_dict"))
    return all(map(callable, methods))


def is_streamed(value: Any) -> bool:
    """True for a tensor whose elements go straight between its memory and the file."""
    is_tensor = isinstance(value, torch.Tensor) and not is_sharded_tensor(value)
    return is_tensor and (is_dtensor(value) or is_plain(value))


def has_plain_keys(mapping: dict[Any, Any]) -> bool:
    """True if each key is still equal to itself after it has been to another rank or into a file."""
    parts = (part for key in mapping for part in (key if type(key) is tuple else (key,)))
    return all(type(part) in SCALARS for part in parts)


def holds_live_values(value: object) -> bool:
    """True if dicts, lists and tuples lead from `value` to something that has to be filled in place."""
    pending, seen = [value], set()
    while pending:
        if type(found := pending.pop()) in SCALARS or id(found) in seen:
            continue
        seen.add(id(found))
        if is_streamed(found) or is_stateful(found) or is_optimizer_state(found):
            return True
        if isinstance(found, dict | list | tuple):
            pending += found.values() if isinstance(found, dict) else found
    return False


def is_optimizer_state(value: object) -> bool:
    return isinstance(value, dict) and isinstance(value.get("state"), dict) and "param_groups" in value


def like_tuple(old: tuple[Any, ...], items: Iterable[Any]) -> tuple[Any, ...]:
    made: tuple[Any, ...] = getattr(type(old), "_make", type(old))(items)
    return made


def path_text(path: Path) -> str:
    steps = [(repr(key),) if isinstance(key, float | tuple) else key_step(key, 0) for key in path]
    return _core.path_text(steps) if steps else "the state"


def listed(names: list[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
