"""Adapts `get_model_state_dict`, `set_model_state_dict` and the functions that are built on them.

They take each key of a state dict for an attribute of the model, and each parameter for a key. An entry of
fingerprints is no attribute, and what is excluded has no key.
"""

import contextvars
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist
from torch import nn

from tensorferry import _core, _exclude
from tensorferry._core import FINGERPRINTS_KEY
from tensorferry._fingerprints import decode, encode

State = dict[str, Any]

_is_absent = contextvars.ContextVar[Callable[[str], bool] | None]("is_absent", default=None)
"""While a state dict is being set, this tells the model's keys that it leaves out."""


def adapt(library: Any) -> None:
    def names(model: nn.Module, key: str) -> set[str]:
        """Returns what the library calls a key, which is without the prefixes of DDP and torch.compile."""
        return set(library._get_fqns(model, key))

    library._get_model_state_dict = _getting(library._get_model_state_dict, names)
    library._load_model_state_dict = _setting(library._load_model_state_dict, names)
    library._iterate_valid_model_state = _hiding_absent(library._iterate_valid_model_state)


def _entry_keys(model: nn.Module) -> list[str]:
    """Returns the keys that entries of fingerprints may have, and makes each name an attribute."""
    owners = dict(_exclude.frozen_owners(model))
    for owner in owners.values():
        vars(owner).setdefault(FINGERPRINTS_KEY, None)
    return [prefix + FINGERPRINTS_KEY for prefix in owners]


def _getting(get: Callable[..., State], names: Callable[..., set[str]]) -> Callable[..., State]:
    @functools.wraps(get)
    def get_with_exclusions(model: nn.Module, info: Any) -> State:
        if _exclude.excludable_test(model) is None:
            return get(model, info)
        entries, with_frozen = _entry_keys(model), copy.copy(info)
        with_frozen.ignore_frozen_params = False
        state = get(model, with_frozen)
        if info.ignore_frozen_params:
            frozen = [key for key, parameter in model.named_parameters() if not parameter.requires_grad]
            for name in {name for key in frozen for name in names(model, key)}:
                state.pop(name, None)
        for name in state.keys() & {name for key in entries for name in names(model, key)}:
            recorded = decode(state[name])
            if (plain := {_core.uncompiled_key(key): digest for key, digest in recorded.items()}) != recorded:
                state[name] = encode(plain).to(state[name].device)
        return state

    return get_with_exclusions


def _setting(set_state: Callable[..., Any], names: Callable[..., set[str]]) -> Callable[..., Any]:
    @functools.wraps(set_state)
    def set_with_exclusions(model: nn.Module, state_dict: State, info: Any) -> Any:
        if not info.handle_model or (is_excludable := _exclude.excludable_test(model)) is None:
            return set_state(model, state_dict, info)
        state = copy.copy(state_dict)
        present = [(key, name) for key in _entry_keys(model) for name in names(model, key) if name in state]
        known: list[Any] = [set(state), {key: decode(state.pop(name)) for key, name in present}]
        if info.broadcast_from_rank0:  # Only that rank has the state dict, and all check the fingerprints.
            dist.broadcast_object_list(known, src=0)
        given, entries = known
        state.update({key: encode(entry) for key, entry in entries.items()})
        token = _is_absent.set(lambda key: is_excludable(key) and given.isdisjoint(names(model, key)))
        try:
            return set_state(model, state, info)
        finally:
            _is_absent.reset(token)

    return set_with_exclusions


def _hiding_absent(iterate: Callable[..., Iterator[tuple[str, Any]]]) -> Callable[..., Any]:
    """Keeps the library from demanding or supplying what is absent, so that the exclusions' hooks decide."""

    @functools.wraps(iterate)
    def iterate_present(*args: Any, **kwargs: Any) -> Iterator[tuple[str, Any]]:
        is_absent = _is_absent.get()
        return (item for item in iterate(*args, **kwargs) if is_absent is None or not is_absent(item[0]))

    return iterate_present
