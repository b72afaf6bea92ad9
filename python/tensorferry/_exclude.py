"""Leaves entries out of a module's state dict, and keeps loading strict for the rest.

The hooks are plain objects in the module's own hook tables, so they hold under any parent or wrapper and
survive copies. When loading, each fills in the live tensors for what it left out. PyTorch then finds every
key, and copies those onto themselves.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from tensorferry import _compat, _core
from tensorferry._arguments import selector_list
from tensorferry._errors import ArgumentError, Error, warn
from tensorferry._fingerprints import FINGERPRINTS_KEY, decode, encode, fingerprint
from tensorferry._live.hooks import Handle

_EXTRA_STATE = "_extra_state"


def exclude(module: nn.Module, *selectors: str) -> Handle:
    """Makes the selected entries of the state dict neither saved nor required.

    Selectors name keys as the module's own `state_dict()` has them: "best_image", "decoder.*_image". An older
    checkpoint that still has those entries loads, whatever their shape, and their values are ignored.
    """
    module, exclusion = _unwrapped(module), _Exclusion(selector_list(selectors))
    if not exclusion.selectors:
        raise ArgumentError("exclude was given no selector.\n  Name what to leave out, such as 'best_image'.")
    # A buffer that is still None, or an attribute that an older checkpoint saved, is a fair thing to name.
    names = [
        *module.state_dict(),
        *(prefix + name for prefix, owner in _owners(module) for name in _names(owner)),
    ]
    for selector in exclusion.selectors:
        if not any(map(_matcher([selector]), names)):
            paths = [_core.path_text([name]) for name in dict.fromkeys(names)]
            _core.fail_no_match(f"this {type(module).__name__}", selector, paths)
    selects = _matcher(exclusion.selectors)
    if trainable := [
        name for name, parameter in _parameters(module).items() if parameter.requires_grad and selects(name)
    ]:
        warn(
            [
                f"What training learns in {_listed(trainable)} will not be saved. For a frozen part, use exclude_frozen."
            ]
        )
    return _install(module, exclusion)


def exclude_frozen(module: nn.Module) -> Handle:
    """Saves a fingerprint in place of each frozen parameter. Loading checks it against the live parameter.

    Call it once the module has been given its pretrained weights and they are frozen, as at the end of
    `__init__`. Only a parameter that is frozen now, and still has these values when the module is saved, is
    left out. So whatever is trained from here on is saved, even if it is frozen again.
    """
    module = _unwrapped(module)
    # A gradient shows that it was trained before it was frozen.
    frozen = {
        name: parameter
        for name, parameter in _parameters(module).items()
        if not parameter.requires_grad and parameter.grad is None
    }
    baseline = {name: digest for name, parameter in frozen.items() if (digest := fingerprint(parameter))}
    if not baseline:
        warn(
            [
                f"This {type(module).__name__} has no frozen parameters with values, so nothing is left out. Freeze them first."
            ]
        )
    return _install(module, _FrozenExclusion(baseline))


class _Exclusion:
    def __init__(self, selectors: list[str]) -> None:
        self.selectors = selectors

    def save(self, module: nn.Module, state: dict[str, Any], prefix: str, metadata: object) -> None:
        selects = _matcher(self.selectors)
        for key in [key for key in state if key.startswith(prefix) and selects(key.removeprefix(prefix))]:
            del state[key]

    def load(self, module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
        self.save(module, state, prefix, None)
        selects = _matcher(self.selectors)
        for lead, owner in _owners(module):
            for name, tensor in _compat.own_tensors(owner).items():
                if name not in _compat.unsaved_buffers(owner) and selects(lead + name):
                    state[prefix + lead + name] = tensor
            if type(owner).set_extra_state is not nn.Module.set_extra_state and selects(lead + _EXTRA_STATE):
                state[prefix + lead + _EXTRA_STATE] = owner.get_extra_state()


class _FrozenExclusion:
    def __init__(self, baseline: dict[str, str]) -> None:
        self.baseline = baseline

    def save(self, module: nn.Module, state: dict[str, Any], prefix: str, metadata: object) -> None:
        # The values are read each time: a change through `.data` leaves no other trace.
        unchanged = {
            name: self.baseline[name]
            for name, parameter in _parameters(module).items()
            if prefix + name in state
            and name in self.baseline
            and not parameter.requires_grad
            and fingerprint(parameter) == self.baseline[name]
        }
        for name in unchanged:
            del state[prefix + name]
        if unchanged:
            state[prefix + FINGERPRINTS_KEY] = encode(
                decode(state.get(prefix + FINGERPRINTS_KEY)) | unchanged
            )

    def load(
        self,
        module: nn.Module,
        state: dict[str, Any],
        prefix: str,
        metadata: object,
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        recorded, live = decode(state.pop(prefix + FINGERPRINTS_KEY, None)), _parameters(module)
        unexpected += [prefix + name for name in recorded if name not in live]
        needed = [name for name in recorded if name in live and prefix + name not in state]
        hollow = [prefix + name for name in needed if live[name].is_meta]
        if changed := [
            prefix + name
            for name in needed
            if not live[name].is_meta and fingerprint(live[name]) != recorded[name]
        ]:
            # Raised and not reported, since strict=False must not let it pass.
            raise Error(
                f"The checkpoint was saved beside other frozen weights than this module has: {_listed(changed)}.\n"
                "  It holds only their fingerprints. Build the module with the same pretrained weights, in the same dtype."
            )
        if hollow:
            warn(
                [
                    f"The checkpoint has only fingerprints of {_listed(hollow)}, which are on meta and cannot be checked."
                ]
            )
        state.update({prefix + name: live[name] for name in needed})


def _install(module: nn.Module, exclusion: _Exclusion | _FrozenExclusion) -> Handle:
    handles = _compat.add_state_hooks(module, exclusion.save, exclusion.load)

    def remove() -> None:
        for handle in handles:
            handle.remove()

    return Handle(remove)


def _unwrapped(module: nn.Module) -> nn.Module:
    """The model inside DDP and torch.compile, so that selectors and exclusions are the model's own."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"Expected a module first, not {type(module).__name__}.")
    while True:
        if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
            module = module.module
        elif (inner := _compat.compiled_module(module)) is not None:
            module = inner
        else:
            return module


def _matcher(selectors: list[str]) -> Callable[[str], bool]:
    starts = [_core.Match(selector) for selector in selectors]
    return lambda key: (
        not key.endswith(FINGERPRINTS_KEY)
        and any((match := start.step(key)) is not None and match.selected for start in starts)
    )


def _owners(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    return (
        (f"{name}." if name else "", owner) for name, owner in module.named_modules(remove_duplicate=False)
    )


def _names(module: nn.Module) -> list[str]:
    parameters, buffers, _ = _compat.module_tables(module)
    plain = [
        name
        for name, value in vars(module).items()
        if not name.startswith("_") and (value is None or isinstance(value, torch.Tensor))
    ]
    return [*parameters.keys(), *buffers.keys(), *plain]


def _parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    return dict(module.named_parameters(remove_duplicate=False))


def _listed(names: list[str], most: int = 20) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
