"""Leaves entries out of a module's state dict, and keeps loading strict for the rest.

The hooks are plain objects in the module's own hook tables, so they hold under any parent or wrapper and
survive copies. When loading, each hook adds the module's live tensors under the keys that it left out.
PyTorch then finds every key, and copies those tensors onto themselves.
"""

import contextvars
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from tensorferry import _core
from tensorferry._arguments import selector_list
from tensorferry._core import FINGERPRINTS_KEY
from tensorferry._errors import ArgumentError, warn
from tensorferry._fingerprints import decode, encode, fingerprint, is_known_to_differ, stamp
from tensorferry._live.hooks import Handle
from tensorferry._loading.rows import Exclusion
from tensorferry._torch import compat

_EXTRA_STATE = "_extra_state"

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
    selects, parameters = _core.KeySelectors(exclusion.selectors).selects, _parameters(module)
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
    first = next(filter(None, earlier), None)
    baseline = first or _frozen_fingerprints(module)
    if not baseline:
        problem = f"This {type(module).__name__} has no frozen parameters with values, so nothing is left out"
        warn([f"{problem}. Freeze them first."])
    exclusion = _FrozenExclusion(baseline)
    if first is None:
        exclusion.stamp(_parameters(module))
    return _install(module, exclusion)


def exclusion_test(module: nn.Module) -> Callable[[str, torch.Tensor], bool] | None:
    """Returns a test of whether the module's own exclusions leave out a key, or None if it has none.

    The test runs no hook, and hashes a frozen parameter only if there is a sign that it has changed.
    """
    if not (exclusions := _exclusions(module)):
        return None
    selectors = [s for one in exclusions if isinstance(one, _Exclusion) for s in one.selectors]
    selects = _core.KeySelectors(selectors).selects
    frozen = [one for one in exclusions if isinstance(one, _FrozenExclusion)]

    def is_excluded(key: str, tensor: torch.Tensor) -> bool:
        is_frozen = not tensor.requires_grad and any(one.seems_unchanged(key, tensor) for one in frozen)
        return is_frozen or selects(key)

    return is_excluded


def state_with_frozen(module: nn.Module) -> dict[str, Any]:
    """Returns the state dict with its frozen parameters, since a checkpoint may have values for them."""
    token = _keeps_frozen.set(True)
    try:
        return module.state_dict(keep_vars=True)
    finally:
        _keeps_frozen.reset(token)


def find_left_out(module: nn.Module, document: _core.Document, strict: bool) -> _core.LeftOut:
    """Returns the keys that the module's exclusions account for. It raises if the frozen weights differ."""
    exclusions = [
        Exclusion(prefix, exclusion.selectors if isinstance(exclusion, _Exclusion) else None)
        for prefix, owner in _submodules(module)
        for exclusion in _exclusions(owner)
    ]
    if not exclusions:
        return _core.LeftOut()
    parameters = _parameters(module)

    def differs(key: str, digest: str) -> bool:
        return is_known_to_differ(parameters[key], digest)

    return _core.find_left_out(
        document, exclusions, list(_tensors(module)), list(parameters), differs, strict
    )


class _Exclusion:
    def __init__(self, selectors: list[str]) -> None:
        self.selectors = selectors

    def save(self, module: nn.Module, state: dict[str, Any], prefix: str, metadata: object) -> None:
        selects = _core.KeySelectors(self.selectors).selects
        for key in [key for key in state if key.startswith(prefix) and selects(key.removeprefix(prefix))]:
            del state[key]

    def load(self, module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
        self.save(module, state, prefix, None)
        selects = _core.KeySelectors(self.selectors).selects
        # With assign=True, an entry that is tied to a saved one would otherwise keep its old values.
        tied = {id(t): state[prefix + name] for name, t in _tensors(module).items() if prefix + name in state}
        for path, owner in _submodules(module):
            for name, tensor in compat.own_tensors(owner).items():
                if name not in compat.unsaved_buffers(owner) and selects(path + name):
                    state[prefix + path + name] = tied.get(id(tensor), _writable(owner, name, tensor))
            if type(owner).set_extra_state is not nn.Module.set_extra_state and selects(path + _EXTRA_STATE):
                state[prefix + path + _EXTRA_STATE] = owner.get_extra_state()


class _FrozenExclusion:
    def __init__(self, baseline: dict[str, str]) -> None:
        self.baseline = baseline
        self._overwritten: weakref.WeakValueDictionary[str, torch.Tensor] = weakref.WeakValueDictionary()
        self._stamps: dict[str, object] = {}

    def __reduce__(self) -> tuple[type, tuple[dict[str, str]]]:
        return type(self), (self.baseline,)

    def stamp(self, parameters: dict[str, torch.Tensor]) -> None:
        """Records that the parameters have their baseline's values at this moment."""
        named = {_core.uncompiled_key(name): parameter for name, parameter in parameters.items()}
        self._stamps = {name: stamp(named[name]) for name in self.baseline}

    def seems_unchanged(self, name: str, tensor: torch.Tensor) -> bool:
        known = self._stamps.get(_core.uncompiled_key(name))
        return (known is not None and known == stamp(tensor)) or bool(
            self._unchanged_fingerprint(name, tensor)
        )

    def save(self, module: nn.Module, state: dict[str, Any], prefix: str, metadata: object) -> None:
        if _keeps_frozen.get():
            return
        frozen = {n: p for n, p in _parameters(module).items() if not p.requires_grad and prefix + n in state}
        unchanged = {n: digest for n, p in frozen.items() if (digest := self._unchanged_fingerprint(n, p))}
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
        values: dict[str, torch.Tensor] = {}

        def differs(key: str, digest: str) -> bool:
            values[key] = self._overwritten.get(digest, live[key])
            return is_known_to_differ(values[key], digest)

        # This raises instead of adding to `errors`, so that PyTorch loads nothing more.
        present = [key for key in live if key in state]
        unexpected += _core.check_fingerprints(recorded, prefix, list(live), present, differs).unexpected
        if on_meta := [key for key, value in values.items() if value.is_meta]:
            warn([f"{_listed(on_meta)} stay on meta unchecked: the checkpoint has only their fingerprints."])
        for key, parameter in live.items():
            if isinstance(state.get(key), torch.Tensor):
                self._keep_if_overwritten(key.removeprefix(prefix), parameter, state[key])
        state.update(values)

    def _unchanged_fingerprint(self, name: str, tensor: torch.Tensor) -> str | None:
        """Returns the baseline's fingerprint if the tensor still has it.

        The tensor is hashed each time, since a write through `.data` leaves no other trace.
        """
        digest = self.baseline.get(_core.uncompiled_key(name))
        return digest if digest is not None and fingerprint(tensor) == digest else None

    def _keep_if_overwritten(self, name: str, parameter: torch.Tensor, incoming: torch.Tensor) -> None:
        """Keeps pretrained values that a checkpoint overwrites, for as long as that checkpoint is in memory.

        The checkpoint may hold a second state dict with only their fingerprints. WeightAveraging first loads
        the average, whose frozen weights have drifted by rounding, and then the current model.
        """
        if incoming is parameter or self._unchanged_fingerprint(name, incoming):
            return
        if digest := self._unchanged_fingerprint(name, parameter):
            self._overwritten[digest] = values = parameter.detach().to("cpu", copy=True)
            weakref.finalize(incoming, id, values)  # This keeps `values` alive until `incoming` dies.


def _frozen_fingerprints(module: nn.Module) -> dict[str, str]:
    # A gradient shows that a parameter was trained before it was frozen.
    frozen = {n: p for n, p in _parameters(module).items() if not p.requires_grad and p.grad is None}
    # The entry is JSON, so a parameter whose name is not valid Unicode is saved whole.
    named = {name: p for name, p in frozen.items() if name.encode(errors="replace").decode() == name}
    return {_core.uncompiled_key(name): digest for name, p in named.items() if (digest := fingerprint(p))}


def _require_matches(module: nn.Module, selectors: list[str]) -> None:
    # A selector may name a buffer that is still None, or an attribute that an older checkpoint saved.
    attributes = [prefix + name for prefix, owner in _submodules(module) for name in _attribute_names(owner)]
    names = dict.fromkeys([*state_with_frozen(module), *attributes])
    _core.KeySelectors(selectors).require_matches(f"this {type(module).__name__}", list(names))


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
    """Returns the model inside DDP and torch.compile, so that selectors and exclusions are its own."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"Expected a module first, not {type(module).__name__}.")
    while True:
        if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
            module = module.module
        elif (inner := compat.compiled_module(module)) is not None:
            module = inner
        else:
            return module


def _submodules(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yields the module and all that are below it, each with the prefix of its keys."""
    return (
        (f"{name}." if name else "", owner) for name, owner in module.named_modules(remove_duplicate=False)
    )


def _attribute_names(module: nn.Module) -> list[str]:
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
