"""`load_into`: streams a state dict into the tensors that a module already has."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from tensorferry import _core
from tensorferry._arguments import Selectors, check_root, selector_list, selector_pairs
from tensorferry._device_map import Device, device_tag
from tensorferry._errors import ArgumentError, DeviceError, Error, warn
from tensorferry._exclude import find_left_out, state_with_frozen
from tensorferry._io import pending
from tensorferry._io.files import File, opened
from tensorferry._loading import special_tensors
from tensorferry._loading.dry_run import dry_run_load
from tensorferry._loading.empty_weights import real_weights
from tensorferry._loading.fillers import Filler, PlainFiller, Stream, gets_new_memory
from tensorferry._loading.materialise import Options, materialise
from tensorferry._loading.module_memory import TensorRegistry, advice_for_meta, left_on_meta
from tensorferry._loading.rows import StateSlot
from tensorferry._loading.shards import ShardFiller, accept_dtensors, shard_device
from tensorferry._torch import compat, host, serialization

_FILLERS: list[Callable[[_core.StateReader], Filler]] = [PlainFiller, ShardFiller]
"""The first of these that takes a tensor fills it."""


class KeyReport(NamedTuple):
    """Lists the keys that did not match in a load. It is a named tuple, as `load_state_dict` returns."""

    missing_keys: list[str]
    """These keys of the module got no value."""
    unexpected_keys: list[str]
    """These keys of the file were not loaded, because the module does not have them."""


KeyReport.__module__ = "tensorferry"  # Pickles name the public path, which never moves.


def load_into(
    module: nn.Module,
    f: File,
    *,
    root: str | None = None,
    device: Device | None = None,
    strict: bool = True,
    keep: Selectors = (),
    drop: Selectors = (),
    rename: Mapping[str, str] | None = None,
    mismatched: Literal["error", "skip"] = "error",
) -> KeyReport:
    """Does what `module.load_state_dict(load(f))` does, without a second copy of the weights.

    Keys, shapes and checksums are checked before anything changes. Tied weights stay tied. Only a
    submodule with load hooks or loading code of its own gets a copy of its values, for that code to work on.

    Selectors name the file's own paths, whatever `root` and `rename` are. A key that `keep`, `drop` or
    `mismatched` leaves out is among the result's `missing_keys`, and `strict` does not object to it.

    Args:
        module: The module to fill. If it was built under `ferry.empty_weights` or on `meta`, it gets its
            memory here.
        f: A path, a URL or a binary file object. If it holds a program or a whole pickled module, the state
            dict of that is loaded.
        root: The path of the state dict within the file, such as "state_dict" or "state_dict/encoder".
        device: Where the module ends up. By default its tensors stay, and those on `meta` go to the CPU.
        strict: False allows missing and unexpected keys.
        keep: Selectors. If any are given, only what they select is loaded.
        drop: Selectors of what not to load.
        rename: A dict from selectors to the new name of their last key or dotted prefix.
        mismatched: With "skip", a tensor of another shape is not loaded, and gives only a warning.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"load_into takes a module and then a file, not {type(module).__name__} first.")
    target = None if device is None else device_tag(device)
    if target == "meta":
        raise ArgumentError("device='meta' could hold no values.", remedy="Name a real device.")
    if mismatched not in ("error", "skip"):
        raise ArgumentError(f"mismatched={mismatched!r} is not an option.", remedy="Pass 'error' or 'skip'.")
    check_root(root)
    renames = selector_pairs("rename", rename, "{'encoder': 'backbone'}")
    selector_list([name for _, name in renames])
    if any(not selector or not str(name).strip(".") for selector, name in renames):
        raise ArgumentError(
            "rename cannot take a prefix off all keys, or put one on them.",
            remedy="To take one off, name it as in root='module'. To put one on, load into that submodule.",
        )
    edits = {"root": root, "keep": selector_list(keep), "drop": selector_list(drop), "rename": renames}
    pending.wait_for(f)
    with opened(f, read_twice=True) as document, torch.no_grad(), real_weights():
        _require_device(target, document)
        if serialization.assumes_big_endian():
            document.assume_big_endian()
        found = _find_state(module, document, edits, strict)
        loading = _Loading(module, document, strict, found, mismatched == "skip")
        loading.allocate(target)
        loading.fill()
    warn([*found.warnings, *_warnings(module, document.name, loading)])
    return loading.report


def _find_state(
    module: nn.Module, document: _core.Document, edits: dict[str, Any], strict: bool
) -> _core.FoundState:
    if document.format != "torchscript":
        return _core.find_state(document, keys=[], unsaved=[], **edits)
    saved = module.state_dict(keep_vars=True)
    unsaved = [key for key, _ in module.named_buffers(remove_duplicate=False) if key not in saved]
    found = _core.find_state(document, keys=list(saved), unsaved=unsaved, **edits)
    if found.warnings and strict and isinstance(module, torch.jit.ScriptModule):
        raise Error(
            f"{found.warnings[0]} A scripted module would keep its old ones, so it is unchanged.",
            remedy="Load the whole program in its place, or pass strict=False for the state dict alone.",
        )
    return found


def _require_device(device: str | None, document: _core.Document) -> None:
    try:
        host.require([device or "cpu"], document.devices(), document.name)
    except DeviceError as error:  # Its remedy advises map_location, which is an argument of `load`.
        remedy = "Pass one of this host's devices as device=, or leave it out."
        raise DeviceError(error.cause, remedy=remedy) from None


class _Loading:
    """One call of `load_into`. Every check of the file comes before the first change to the module."""

    def __init__(
        self,
        module: nn.Module,
        document: _core.Document,
        strict: bool,
        found: _core.FoundState,
        skips_mismatched: bool,
    ) -> None:
        state = state_with_frozen(module)  # This comes first, since it makes FSDP put its shards in place.
        accept_dtensors(document, state.values())
        self._module, self._document, self._registry = module, document, TensorRegistry(module)
        self._strict, self._found, self._skips_mismatched = strict, found, skips_mismatched
        self.left_out = find_left_out(module, document, strict)
        excluded = set(self.left_out.keys)
        self.expected = {k: v for k, v in state.items() if k not in excluded}
        self._custom = _prefixes(module, compat.customises_loading)
        # Such code may move, change or discard the values under its prefix, so it has to get real copies.
        self._intercepted = _prefixes(module, compat.intercepts_loading)
        try:
            reader = _core.StateReader(document, self._slots(), strict, found)
        except Error:
            if not self._prepare_for_custom_loading():
                raise
            return
        may_be_resized = any(key.startswith(self._intercepted) for key, _ in reader.mismatched)
        if may_be_resized and self._prepare_for_custom_loading():
            return
        self._prepare(reader)
        custom_code_decides = any(key.startswith(self._custom) for keys in self.report for key in keys)
        if custom_code_decides and not self._dry_run():
            for key in self._extras:
                del self._built[key]

    def _slots(self, unchecked: tuple[str, ...] = ()) -> list[StateSlot]:
        slots = []
        for key, value in self.expected.items():
            own = value in self._registry
            fixed = own and not is_lazy(value) and not key.startswith(unchecked)
            shape, tie = list(value.shape) if fixed else None, id(value) if own else 0
            slots.append(StateSlot(key, shape, tie, skips_mismatched=self._skips_mismatched))
        return slots + [StateSlot(key, optional=True) for key in self.left_out.keys]

    def _prepare_for_custom_loading(self) -> bool:
        """Returns True if the module's own loading code accepts a file whose keys or shapes do not match."""
        if not self._custom:
            return False
        try:
            self._prepare(
                _core.StateReader(self._document, self._slots(self._intercepted), False, self._found)
            )
        except Error:
            return False
        has_meta = any(isinstance(value, torch.Tensor) and value.is_meta for value in self._built.values())
        return not has_meta and self._dry_run() and not (self._strict and any(self.report))

    def _prepare(self, reader: _core.StateReader) -> None:
        """Verifies what will be streamed, and builds the rest."""
        self._reader, self.mismatched = reader, reader.mismatched
        self.report = KeyReport(reader.missing, reader.unexpected)
        self._fillers = [make(reader) for make in _FILLERS]
        built, self._absent_counters = [], []
        for index, (key, value) in enumerate(self.expected.items()):
            if reader.has_value(index):
                if not self._offer_to_fillers(index, key, value):
                    built.append(index)
            elif _core.is_batch_counter(key) and value in self._registry and value.is_meta:
                self._absent_counters.append(value)
        for filler in self._fillers:
            filler.verify()
        self._streams = [stream for filler in self._fillers for stream in filler.streams]
        self._extras = [key for key in self.report.unexpected_keys if key.startswith(self._intercepted)]
        self._built: Any = None
        if built or self._custom:
            reader.narrow(built, self._extras)
            self._built = materialise(self._document, [], Options())
            self._extras = [key for key in self._extras if key in self._built]

    def _offer_to_fillers(self, index: int, key: str, value: Any) -> bool:
        """Returns True if a filler takes the module's tensor."""
        if value not in self._registry or not (dtype := self._reader.streamed_dtype(index)):
            return False
        stream, intercepted = (
            Stream(index, key, value, getattr(torch, dtype)),
            key.startswith(self._intercepted),
        )
        for filler in self._fillers:
            if filler.takes(stream, intercepted):
                filler.streams.append(stream)
                return True
        return False

    def _dry_run(self) -> bool:
        """Corrects the report by what the module's own loading code does. Returns False if that fails."""
        state = copy.copy(self._built)
        for stream in self._streams:
            state[stream.key] = torch.empty(
                self._reader.streamed_shape(stream.index), dtype=stream.dtype, device="meta"
            )
        if (outcome := dry_run_load(self._module, state)) is None:
            return False
        missing, unexpected = outcome
        still_missing, offered = set(missing), set(self._extras)
        self.report = KeyReport(
            [key for key in self.report.missing_keys if key in still_missing],
            [key for key in self.report.unexpected_keys if key not in offered] + unexpected,
        )
        return True

    def _check_special_tensors(self, device: str) -> dict[str, torch.Tensor]:
        """Returns the values that replace the module's tensors. It raises if any other cannot be copied."""
        replacements, refused, cause = {}, {}, None
        for key, value in (self._built or {}).items():
            target: Any = self.expected.get(key)
            if target not in self._registry or not special_tensors.is_special(value, target):
                continue
            if special_tensors.takes_the_place_of(value, target):
                replacements[key] = special_tensors.replacement(value, target, device)
            elif failure := special_tensors.copy_failure(value, target, device):
                refused[key], cause = (value, target), cause or failure
        # The module's own loading code may convert such values.
        if refused and not (all(key.startswith(self._intercepted) for key in refused) and self._dry_run()):
            raise special_tensors.refusal(self._document.name, refused) from cause
        return replacements

    def allocate(self, device: str | None) -> None:
        """Moves the module to `device`, and gives memory to what will be filled but has none."""
        replacements = self._check_special_tensors(device or "cpu")
        missing = {*self.report.missing_keys, *self._reader.skipped}
        filled = [
            value for key, value in self.expected.items() if key not in missing and value in self._registry
        ]
        home = device or shard_device(filled) or "cpu"
        replaced = {id(self.expected[key]) for key in replacements}
        empty = [value for value in filled if gets_new_memory(value) and id(value) not in replaced]
        memory = self._registry.new_memory(empty, home)
        for filler in self._fillers:
            filler.fill_new(memory)
        if device is not None:
            self._registry.move(device)
        self._registry.adopt(memory)
        for key, value in replacements.items():
            self._registry.adopt({id(self.expected[key]): value})
            self._built[key] = value
            if not key.startswith(self._custom):  # Not every subclass can be copied onto itself.
                del self._built[key]
        for stream in self._streams:
            if is_lazy(tensor := self._registry.current(stream.tensor)):
                tensor.materialize(tuple(self._reader.streamed_shape(stream.index)))
        self._registry.adopt(self._registry.new_memory(filled, home))
        for counter in self._absent_counters:
            self._registry.current(counter).zero_()
        for stream in self._streams:
            stream.tensor = self._registry.current(stream.tensor)

    def fill(self) -> None:
        for filler in self._fillers:
            filler.fill()
        self._reader.require_unchanged_input()
        if self._built is not None:
            self._run_load_state_dict()
        self.report.missing_keys.extend(self._reader.skipped)
        self.report.unexpected_keys.extend(self.left_out.unexpected)

    def _run_load_state_dict(self) -> None:
        """Runs hooks and sets extra state. Streamed tensors are copied onto themselves, which is free."""
        self._built.update({stream.key: stream.tensor for stream in self._streams})
        missing = self._module.load_state_dict(self._built, strict=False).missing_keys
        discarded = [key for key in missing if key in self._built]
        if discarded and self._strict:
            raise Error(
                f"The module's load hooks discarded {', '.join(discarded)} of {self._document.name}. "
                "The rest is loaded.",
                remedy="Pass strict=False if that is intended.",
            )
        self.report.missing_keys.extend(discarded)


def _prefixes(module: nn.Module, chosen: Callable[[nn.Module], bool]) -> tuple[str, ...]:
    children = module.named_modules(remove_duplicate=False)
    return tuple(f"{name}." if name else "" for name, child in children if chosen(child))


def _warnings(module: nn.Module, file: str, loading: _Loading) -> Iterator[str]:
    missing = set(loading.report.missing_keys)
    if missing and all(key in missing or _core.is_batch_counter(key) for key in loading.expected):
        yield f"{file} has none of the module's keys, so nothing was loaded. Use strict=True to see why."
    if loading.mismatched:
        lines = [f"{key}: {shapes}" for key, shapes in loading.mismatched]
        yield "\n  ".join([f"These tensors of {file} have other shapes, so they were not loaded:", *lines])
    if names := left_on_meta(module):
        advice = advice_for_meta(module, names, loading.left_out.keys)
        yield f"{file} has no values for {', '.join(names)}, still on meta. {advice}"
