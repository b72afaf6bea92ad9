"""Leaves entries out of a module's state dict, and keeps loading strict for the rest.

The hooks are plain objects in the module's own hook tables, so they hold under any parent or wrapper and
survive copies. When loading, each fills in the live tensors for what it left out. PyTorch then finds every
key, and copies those onto themselves.
"""

import contextvars
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from tensorferry import _core
from tensorferry._arguments import selector_list
from tensorferry._errors import ArgumentError, Error, warn
from tensorferry._fingerprints import FINGERPRINTS_KEY, decode, encode, fingerprint
from tensorferry._live.hooks import Handle
from tensorferry._torch import compat

_EXTRA_STATE = "_extra_state"
_COMPILED = "_orig_mod."

_keeps_frozen = contextvars.ContextVar("keeps_frozen", default=False)


def exclude(module: nn.Module, *selectors: str) -> Handle:
    """Makes the selected entries of the state dict neither saved nor required.

    Selectors name keys as the module's own `state_dict()` has them: "best_image", "decoder.*_image". An older
    checkpoint that still has those entries loads, whatever their shape, and their values are ignored.
    """
    module, exclusion = _unwrapped(module), _Exclusion(selector_list(selectors))
    if not exclusion.selectors:
        raise ArgumentError(
            "exclude was given no selector.", remedy="Name what to leave out, such as 'best_image'."
        )
    _require_matches(module, exclusion.selectors)
    selects, parameters = _matcher(exclusion.selectors), _parameters(module)
    saved = {id(parameter) for name, parameter in parameters.items() if not selects(name)}
    if lost := [name for name, p in parameters.items() if p.requires_grad and id(p) not in saved]:
        remedy = "For a frozen part, use exclude_frozen."
        warn([f"What training learns in {_listed(lost)} will not be saved. {remedy}"])
    return _install(module, exclusion)


def exclude_frozen(module: nn.Module) -> Handle:
    """Saves a fingerprint in place of each frozen parameter. Loading checks it against the live parameter.

    Call it once the module has been given its pretrained weights and they are frozen, as at the end of
    `__init__`. Only a parameter that is frozen now, and still has these values when the module is saved, is
    left out. So whatever is trained from here on is saved, even if it is frozen again. Calling it again
    changes nothing.
    """
    module = _unwrapped(module)
    # Lightning's `setup` runs once per stage. A later call must not take trained values for pretrained ones.
    earlier = (found.baseline for found in _exclusions(module) if isinstance(found, _FrozenExclusion))
    baseline = next(filter(None, earlier), None) or _frozen_fingerprints(module)
    if not baseline:
        problem = f"This {type(module).__name__} has no frozen parameters with values, so nothing is left out"
        warn([f"{problem}. Freeze them first."])
    return _install(module, _FrozenExclusion(baseline))


def has_exclusions(module: nn.Module) -> bool:
    return any(map(_exclusions, module.modules()))


def exclusion_test(module: nn.Module) -> Callable[[str, torch.Tensor], bool] | None:
    """Returns a test of whether the module's own exclusions leave out a key, or None if it has none.

    The test runs no hook and reads no values, so it assumes that a frozen parameter is unchanged.
    """
    if not (exclusions := _exclusions(module)):
        return None
    selects = _matcher([s for one in exclusions if isinstance(one, _Exclusion) for s in one.selectors])
    frozen = {key for one in exclusions if isinstance(one, _FrozenExclusion) for key in one.baseline}

    def is_excluded(key: str, tensor: torch.Tensor) -> bool:
        return selects(key) or (_uncompiled(key) in frozen and not (tensor.requires_grad or tensor.is_meta))

    return is_excluded


def state_with_frozen(module: nn.Module) -> dict[str, Any]:
    """The module's own tensors by key, for all that a checkpoint may bring values for."""
    token = _keeps_frozen.set(True)
    try:
        return module.state_dict(keep_vars=True)
    finally:
        _keeps_frozen.reset(token)


class LeftOut(NamedTuple):
    keys: set[str]  # Those that exclusions account for, in the module or in the checkpoint.
    unexpected: list[str]  # Those that have a fingerprint, but no parameter.


def find_left_out(
    module: nn.Module, offered: Collection[str], read: Callable[[str], torch.Tensor]
) -> LeftOut:
    """Checks a checkpoint's fingerprints as loading does, given its keys and a way to read one value."""
    keys: set[str] = set()
    unexpected: list[str] = []
    for prefix, owner in _owners(module):
        for exclusion in _exclusions(owner):
            if isinstance(exclusion, _Exclusion):
                own = [prefix + name for name in _tensors(owner)]
                keys.update(exclusion.selected([*offered, *own], prefix))
            elif (entry := prefix + FINGERPRINTS_KEY) in offered and entry not in keys:
                recorded, live = decode(read(entry)), _parameters(owner, prefix)
                needed = _needed(recorded, prefix, live, {*offered, *keys})
                _require_same(needed, live)
                keys.update([entry, *needed])
                unexpected += [prefix + name for name in recorded if prefix + name not in live]
    return LeftOut(keys, unexpected)


class _Exclusion:
    def __init__(self, selectors: list[str]) -> None:
        self.selectors = selectors

    def selected(self, keys: Collection[str], prefix: str) -> list[str]:
        selects = _matcher(self.selectors)
        return [key for key in keys if key.startswith(prefix) and selects(key.removeprefix(prefix))]

    def save(self, module: nn.Module, state: dict[str, Any], prefix: str, metadata: object) -> None:
        for key in self.selected(state, prefix):
            del state[key]

    def load(self, module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
        self.save(module, state, prefix, None)
        selects = _matcher(self.selectors)
        # With assign=True, an entry that is tied to a saved one would otherwise keep its old values.
        tied = {id(t): state[prefix + name] for name, t in _tensors(module).items() if prefix + name in state}
        for lead, owner in _owners(module):
            for name, tensor in compat.own_tensors(owner).items():
                if name not in compat.unsaved_buffers(owner) and selects(lead + name):
                    state[prefix + lead + name] = tied.get(id(tensor), _writable(owner, name, tensor))
            if type(owner).set_extra_state is not nn.Module.set_extra_state and selects(lead + _EXTRA_STATE):
                state[prefix + lead + _EXTRA_STATE] = owner.get_extra_state()


class _FrozenExclusion:
    def __init__(self, baseline: dict[str, str]) -> None:
        self.baseline = baseline
        self._displaced: weakref.WeakValueDictionary[str, torch.Tensor] = weakref.WeakValueDictionary()

    def __reduce__(self) -> tuple[type, tuple[dict[str, str]]]:
        return type(self), (self.baseline,)

    def save(self, module: nn.Module, state: dict[str, Any], prefix: str, metadata: object) -> None:
        if _keeps_frozen.get():
            return
        frozen = {n: p for n, p in _parameters(module).items() if not p.requires_grad and prefix + n in state}
        unchanged = {name: digest for name, p in frozen.items() if (digest := self._original(name, p))}
        if not unchanged:
            return
        for name in unchanged:
            del state[prefix + name]
        entry = encode(decode(state.get(prefix + FINGERPRINTS_KEY)) | unchanged)
        # load_from_checkpoint moves the model to the device of the first entry, which this may be.
        state[prefix + FINGERPRINTS_KEY] = entry.to(frozen[next(iter(unchanged))].device)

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
        recorded, live = decode(state.pop(prefix + FINGERPRINTS_KEY, None)), _parameters(module, prefix)
        unexpected += [prefix + name for name in recorded if prefix + name not in live]
        needed = _needed(recorded, prefix, live, state)
        values = {key: self._displaced.get(digest, live[key]) for key, digest in needed.items()}
        _require_same(needed, values)
        if hollow := [key for key, value in values.items() if value.is_meta]:
            warn([f"{_listed(hollow)} stay on meta unchecked: the checkpoint has only their fingerprints."])
        for key, parameter in live.items():
            if isinstance(state.get(key), torch.Tensor):
                self._set_aside(key.removeprefix(prefix), parameter, state[key])
        state.update(values)

    def _original(self, name: str, tensor: torch.Tensor) -> str | None:
        """Its fingerprint, if unchanged. It is read each time, since `.data` changes without a trace."""
        digest = self.baseline.get(_uncompiled(name))
        return digest if digest is not None and fingerprint(tensor) == digest else None

    def _set_aside(self, name: str, parameter: torch.Tensor, incoming: torch.Tensor) -> None:
        """Keeps pretrained values that a checkpoint overwrites, for as long as that checkpoint is in memory.

        It may hold a second state dict with only their fingerprints. WeightAveraging first loads the average,
        whose frozen weights have drifted by rounding, and then the current model.
        """
        if incoming is parameter or self._original(name, incoming):
            return
        if digest := self._original(name, parameter):
            self._displaced[digest] = values = parameter.detach().to("cpu", copy=True)
            weakref.finalize(incoming, id, values)  # It holds its arguments until then.


def _frozen_fingerprints(module: nn.Module) -> dict[str, str]:
    # A gradient shows that it was trained before it was frozen.
    frozen = {n: p for n, p in _parameters(module).items() if not p.requires_grad and p.grad is None}
    return {_uncompiled(name): digest for name, p in frozen.items() if (digest := fingerprint(p))}


def _needed(
    recorded: dict[str, str], prefix: str, live: Collection[str], present: Collection[str]
) -> dict[str, str]:
    """The fingerprints, by key, of the live parameters that the checkpoint has no values for."""
    by_key = {prefix + name: digest for name, digest in recorded.items()}
    return {key: digest for key, digest in by_key.items() if key in live and key not in present}


def _require_same(digests: dict[str, str], live: dict[str, torch.Tensor]) -> None:
    """It raises, and does not report to PyTorch, so that nothing more is loaded."""
    checkable = [key for key in digests if not live[key].is_meta]
    if changed := [key for key in checkable if fingerprint(live[key]) != digests[key]]:
        raise Error(
            f"The checkpoint was saved beside other frozen weights than this module has: {_listed(changed)}.",
            remedy="It holds only their fingerprints. "
            "Build the module with the same pretrained weights and dtype.",
        )


def _require_matches(module: nn.Module, selectors: list[str]) -> None:
    # A buffer that is still None, or an attribute that an older checkpoint saved, is a fair thing to name.
    attributes = [prefix + name for prefix, owner in _owners(module) for name in _names(owner)]
    names = dict.fromkeys([*state_with_frozen(module), *attributes])
    for selector in selectors:
        if not any(map(_matcher([selector]), names)):
            paths = [_core.path_text([name]) for name in names]
            _core.fail_no_match(f"this {type(module).__name__}", selector, paths)


def _writable(owner: nn.Module, name: str, tensor: torch.Tensor) -> torch.Tensor:
    """A buffer that was assigned under inference_mode, as in validation, cannot be copied onto itself."""
    if tensor.is_inference() and not (isinstance(tensor, nn.Parameter) or torch.is_inference_mode_enabled()):
        setattr(owner, name, tensor := tensor.clone())
    return tensor


def _exclusions(module: nn.Module) -> list[_Exclusion | _FrozenExclusion]:
    owners = (getattr(hook, "__self__", None) for hook in compat.hooks_before_loading(module))
    return [owner for owner in owners if isinstance(owner, _Exclusion | _FrozenExclusion)]


def _install(module: nn.Module, exclusion: _Exclusion | _FrozenExclusion) -> Handle:
    handles = compat.add_state_hooks(module, exclusion.save, exclusion.load)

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
        elif (inner := compat.compiled_module(module)) is not None:
            module = inner
        else:
            return module


def _uncompiled(key: str) -> str:
    """A submodule may be compiled after the exclusion was made, which lengthens its keys."""
    return key.replace(_COMPILED, "")


def _matcher(selectors: list[str]) -> Callable[[str], bool]:
    starts = [_core.Match(selector) for selector in selectors]

    def selects(key: str) -> bool:
        matches = (start.step(spelling) for start in starts for spelling in {key, _uncompiled(key)})
        return not key.endswith(FINGERPRINTS_KEY) and any(match and match.selected for match in matches)

    return selects


def _owners(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    return (
        (f"{name}." if name else "", owner) for name, owner in module.named_modules(remove_duplicate=False)
    )


def _names(module: nn.Module) -> list[str]:
    parameters, buffers, _ = compat.module_tables(module)
    plain = [
        name
        for name, value in vars(module).items()
        if not name.startswith("_") and (value is None or isinstance(value, torch.Tensor))
    ]
    return [*parameters.keys(), *buffers.keys(), *plain]


def _parameters(module: nn.Module, prefix: str = "") -> dict[str, torch.Tensor]:
    return {prefix + name: parameter for name, parameter in module.named_parameters(remove_duplicate=False)}


def _tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    return _parameters(module) | dict(module.named_buffers(remove_duplicate=False))


def _listed(names: list[str], most: int = 20) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
