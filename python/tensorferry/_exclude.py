"""Leaves entries out of a module's state dict, and keeps loading strict for the rest.

The hooks are plain objects in the module's own hook tables, so they hold under any parent or wrapper and
survive copies. When loading, each hook adds the module's live tensors under the keys that it left out.
PyTorch then finds every key, and copies those tensors onto themselves.
"""

import contextvars
import importlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import nn

from tensorferry import _core
from tensorferry._arguments import selector_list
from tensorferry._core import FINGERPRINTS_KEY
from tensorferry._errors import ArgumentError, warn
from tensorferry._fingerprints import (
    decode,
    encode,
    fingerprint,
    has_fingerprint,
    is_known_to_differ,
    stamp,
)
from tensorferry._live.hooks import Handle
from tensorferry._loading.module_memory import is_plain
from tensorferry._loading.rows import Exclusion
from tensorferry._stack import calls_of
from tensorferry._torch import compat
from tensorferry._torch.dtensors import is_dtensor

_EXTRA_STATE = "_extra_state"

_keeps_frozen = contextvars.ContextVar("keeps_frozen", default=False)


def exclude(module: nn.Module, *selectors: str) -> Handle:
    """Leaves entries out of a module's state dict, so that they are neither saved nor needed for loading.

    Selectors name keys as the module's own `state_dict()` has them, such as `"best_image"` or
    `"decoder.*_image"`. An older checkpoint that still has those entries loads, whatever their shape, and
    their values are ignored. The returned handle undoes the exclusion.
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
    """Leaves frozen parameters out of a module's state dict, and saves a short hash of each in its place.

    Loading checks that hash, which is called a fingerprint, against the module's own parameter.

    Call it once the module has been given its pretrained weights and they are frozen, as at the end of
    `__init__`. Only a parameter that is frozen now, and still has these values when the module is saved, is
    left out. So whatever is trained from here on is saved, even if it is frozen again. Calling it again
    changes nothing.

    If the parameters are sharded, every rank has to make this call, and later each one that saves or loads.
    """
    compat.reshard(module := _unwrapped(module))
    # Lightning's `setup` runs once per stage. A later call must not take trained values for pretrained ones.
    earlier = _frozen_exclusions(module)
    first = next(filter(None, (found.baseline for found in earlier)), None)
    baseline = first or _frozen_fingerprints(module)
    if not baseline:
        problem = f"This {type(module).__name__} has no frozen parameters with values, so nothing is left out"
        warn([f"{problem}. Freeze them first."])
    exclusion = _FrozenExclusion(baseline, earlier[0].pretrained if earlier else None)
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
    frozen = _frozen_exclusions(module)

    def is_excluded(key: str, tensor: torch.Tensor) -> bool:
        is_frozen = not tensor.requires_grad and any(one.seems_unchanged(key, tensor) for one in frozen)
        return is_frozen or selects(key)

    return is_excluded


def excludable_test(module: nn.Module) -> Callable[[str], bool] | None:
    """Returns a test of whether an exclusion at any depth may leave out a key, or None if there is none."""
    tests = [
        (prefix, one.may_leave_out()) for prefix, owner in _submodules(module) for one in _exclusions(owner)
    ]

    def is_excludable(name: str) -> bool:
        key = _key(name)
        return any(key.startswith(prefix) and test(key.removeprefix(prefix)) for prefix, test in tests)

    return is_excludable if tests else None


def frozen_owners(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yields each module that `exclude_frozen` was called on, with the prefix of its keys."""
    return ((prefix, owner) for prefix, owner in _submodules(module) if _frozen_exclusions(owner))


def keep_pretrained(module: nn.Module, average: nn.Module) -> None:
    """Keeps the pretrained values that copying the parameters of `average` into `module` would change."""
    incoming = dict(zip(map(id, module.parameters()), average.parameters(), strict=False))
    for _, owner in frozen_owners(module):
        exclusion = _frozen_exclusions(owner)[-1]
        for name, parameter in _parameters(owner).items():
            exclusion.keep_if_overwritten(
                name, parameter, incoming.get(id(parameter), parameter), lasting=True
            )


def warn_of_export(exporter: object, keys: list[str]) -> None:
    """Warns that `exporter.save_pretrained` lacks these weights, unless it saves only a PEFT adapter."""
    if keys and not hasattr(exporter, "peft_config"):
        message = (
            f"Because of exclude_frozen, save_pretrained is writing only fingerprints of {_listed(keys, 3)}, "
            "so from_pretrained would leave those weights random. To export the model, first call remove() "
            "on the handle that exclude_frozen returned, or afterwards run: "
            "ferry edit FOLDER --in-place --restore-frozen PRETRAINED"
        )
        warn([message])


def state_with_frozen(module: nn.Module) -> dict[str, Any]:
    """Returns the state dict with its frozen parameters, since a checkpoint may have values for them."""
    token = _keeps_frozen.set(True)
    try:
        return module.state_dict(keep_vars=True)
    finally:
        _keeps_frozen.reset(token)


def parameter_names(module: nn.Module) -> dict[int, str]:
    """Returns the first name of each parameter by its id, without what wrappers such as DDP add."""
    compat.reshard(module := _unwrapped(module))
    return {id(parameter): _core.uncompiled_key(_key(name)) for name, parameter in module.named_parameters()}


def find_left_out(module: nn.Module, document: _core.Document, strict: bool) -> _core.LeftOut:
    """Returns the keys that the module's exclusions account for. It raises if the frozen weights differ."""
    exclusions = [
        Exclusion(prefix, exclusion.selectors if isinstance(exclusion, _Exclusion) else None)
        for prefix, owner in _submodules(module)
        for exclusion in _exclusions(owner)
    ]
    if not exclusions:
        return _core.LeftOut()
    compat.reshard(module)
    parameters = _parameters(module)

    def differs(key: str, digest: str) -> bool:
        return is_known_to_differ(parameters[key], digest)

    return _core.find_left_out(
        document, exclusions, list(_tensors(module)), list(parameters), differs, strict
    )


class _Adapting:
    def __new__(cls, *_: object) -> Self:
        importlib.import_module("tensorferry._adapters")  # Unlike `__init__`, this also runs for a pickle.
        return super().__new__(cls)


class _Exclusion(_Adapting):
    def __init__(self, selectors: list[str]) -> None:
        self.selectors = selectors

    def may_leave_out(self) -> Callable[[str], bool]:
        return _core.KeySelectors(self.selectors).selects

    def save(self, module: nn.Module, state: dict[str, Any], prefix: str, metadata: object) -> None:
        selects = _core.KeySelectors(self.selectors).selects
        for key in [key for key in state if key.startswith(prefix) and selects(key.removeprefix(prefix))]:
            del state[key]

    def load(self, module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
        compat.reshard(module)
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


class _FrozenExclusion(_Adapting):
    def __init__(self, baseline: dict[str, str], pretrained: dict[str, torch.Tensor] | None = None) -> None:
        self.baseline = baseline
        # These two hold overwritten values by their fingerprints. See `keep_if_overwritten`.
        self.pretrained = {} if pretrained is None else pretrained
        self._overwritten: weakref.WeakValueDictionary[str, torch.Tensor] = weakref.WeakValueDictionary()
        self._stamps: dict[str, object] = {}

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), (self.baseline, self.pretrained) if self.pretrained else (self.baseline,)

    def __deepcopy__(self, memo: object) -> Self:
        """A model and its average share the pretrained values that either has lost."""
        return type(self)(self.baseline, self.pretrained)

    def may_leave_out(self) -> Callable[[str], bool]:
        return lambda name: _core.uncompiled_key(name) in self.baseline

    def stamp(self, parameters: dict[str, torch.Tensor]) -> None:
        """Records that the parameters have their baseline's values at this moment."""
        named = {_core.uncompiled_key(name): parameter for name, parameter in parameters.items()}
        self._stamps = {name: stamp(named[name]) for name in self.baseline}

    def seems_unchanged(self, name: str, tensor: torch.Tensor) -> bool:
        if is_dtensor(tensor):  # Hashing it would need the other ranks.
            return self.may_leave_out()(name)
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
        for call in calls_of("save_pretrained")[:1]:
            warn_of_export(call.get("self"), [prefix + name for name in unchanged])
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
        compat.reshard(module)
        recorded, live = decode(state.pop(prefix + FINGERPRINTS_KEY, None)), _parameters(module, prefix)
        values: dict[str, torch.Tensor] = {}

        def differs(key: str, digest: str) -> bool:
            values[key] = live[key]
            if not is_known_to_differ(live[key], digest):
                return False
            values[key] = self.pretrained.get(digest, self._overwritten.get(digest, live[key]))
            return values[key] is live[key] or is_known_to_differ(values[key], digest)

        # This raises instead of adding to `errors`, so that PyTorch loads nothing more.
        present = [key for key in live if key in state]
        unexpected += _core.check_fingerprints(recorded, prefix, list(live), present, differs).unexpected
        if on_meta := [key for key, value in values.items() if value.is_meta]:
            warn([f"{_listed(on_meta)} stay on meta unchecked: the checkpoint has only their fingerprints."])
        for key, parameter in live.items():
            if isinstance(state.get(key), torch.Tensor):
                self.keep_if_overwritten(key.removeprefix(prefix), parameter, state[key])
        state.update(values)

    def _unchanged_fingerprint(self, name: str, tensor: torch.Tensor) -> str | None:
        """Returns the baseline's fingerprint if the tensor still has it.

        The tensor is hashed each time, since a write through `.data` leaves no other trace.
        """
        digest = self.baseline.get(_core.uncompiled_key(name))
        return digest if digest is not None and has_fingerprint(tensor, digest) else None

    def keep_if_overwritten(
        self, name: str, parameter: torch.Tensor, incoming: torch.Tensor, *, lasting: bool = False
    ) -> None:
        """Keeps a host copy of pretrained values that `incoming` is about to overwrite.

        A weight average has frozen weights that have drifted by rounding. The other state dicts of its run
        have only fingerprints, so the copy then stays. Otherwise it lives as long as `incoming` does.
        """
        digest = self.baseline.get(_core.uncompiled_key(name))
        if digest is None or digest in self.pretrained or incoming is parameter:
            return
        if is_dtensor(parameter) or is_dtensor(incoming):
            return
        if has_fingerprint(incoming, digest) or not has_fingerprint(parameter, digest):
            return
        values = parameter.detach().to("cpu", copy=True)
        if lasting or _is_rounding_of(incoming, values):
            self.pretrained[digest] = values
        else:
            self._overwritten[digest] = values
            weakref.finalize(incoming, id, values)  # This keeps `values` alive until `incoming` dies.


def _is_rounding_of(tensor: torch.Tensor, exact: torch.Tensor) -> bool:
    """Errors of 16-bit floats add up over many steps, so the bound is wide. It applies to every element."""
    is_alike = is_plain(tensor) and (tensor.dtype, tensor.shape) == (exact.dtype, exact.shape)
    if not is_alike or tensor.is_meta or not exact.is_floating_point():
        return False
    return torch.allclose(tensor.cpu().float(), exact.float(), rtol=0.5, atol=torch.finfo(exact.dtype).tiny)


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


def _frozen_exclusions(module: nn.Module) -> list[_FrozenExclusion]:
    return [one for one in _exclusions(module) if isinstance(one, _FrozenExclusion)]


def _install(module: nn.Module, exclusion: _Exclusion | _FrozenExclusion) -> Handle:
    handles = compat.add_state_hooks(module, exclusion.save, exclusion.load)

    def remove() -> None:
        for handle in handles:
            handle.remove()

    return Handle(remove)


def _unwrapped(module: nn.Module) -> nn.Module:
    """Returns the model inside wrappers such as DDP, so that selectors and exclusions are its own."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"Expected a module first, not {type(module).__name__}.")
    while True:
        if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
            module = module.module
        elif (inner := compat.compiled_module(module)) is not None:
            module = inner
        elif compat.CHECKPOINTED_MODULE in dict(module.named_children()):
            module = module.get_submodule(compat.CHECKPOINTED_MODULE)
        else:
            return module


def _key(name: str) -> str:
    """Returns what a state dict calls the tensor that has this dotted name."""
    return name.replace(f"{compat.CHECKPOINTED_MODULE}.", "")


def _submodules(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yields the module and all that are below it, each with the prefix of its keys."""
    return (
        (_key(f"{name}.") if name else "", owner)
        for name, owner in module.named_modules(remove_duplicate=False)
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
    return {
        prefix + _key(name): parameter for name, parameter in module.named_parameters(remove_duplicate=False)
    }


def _tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    return _parameters(module) | {
        _key(n): buffer for n, buffer in module.named_buffers(remove_duplicate=False)
    }


def _listed(names: list[str], most: int = 20) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
