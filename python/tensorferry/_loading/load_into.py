"""`load_into`: streams a state dict into the tensors that a module already has."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from tensorferry import _core
from tensorferry._device_map import Device, device_tag
from tensorferry._errors import ArgumentError, DeviceError, Error, warn
from tensorferry._exclude import find_left_out, state_with_frozen
from tensorferry._io import pending
from tensorferry._io.files import File, opened
from tensorferry._loading.dry_run import dry_run_load
from tensorferry._loading.materialise import Options, materialise
from tensorferry._loading.module_memory import TensorRegistry, is_plain, left_on_meta, was_freed
from tensorferry._loading.rows import StateSlot
from tensorferry._torch import compat, host, staging


class KeyReport(NamedTuple):
    """The missing and unexpected keys that `strict=False` allowed, as `load_state_dict` reports them."""

    missing_keys: list[str]
    unexpected_keys: list[str]


KeyReport.__module__ = "tensorferry"  # Pickles name the public path, which never moves.


def load_into(
    module: nn.Module, f: File, *, root: str | None = None, device: Device | None = None, strict: bool = True
) -> KeyReport:
    """Does what `module.load_state_dict(load(f))` does, without a second copy of the weights.

    Keys, shapes and checksums are checked before anything changes. Tied weights stay tied. Only a
    submodule with load hooks or loading code of its own gets a copy of its values, for that code to work on.

    Args:
        module: It may have been built on `meta`, and then gets its memory here.
        f: A path or a binary file object. Of a program or a whole pickled module, the state dict is taken.
        root: The path of the state dict within the file, such as "state_dict" or "state_dict/encoder".
        device: Where the module ends up. By default its tensors stay, and those on `meta` go to the CPU.
        strict: False allows missing and unexpected keys. Wrong shapes are always an error.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"load_into takes a module and then a file, not {type(module).__name__} first.")
    target = None if device is None else device_tag(device)
    if target == "meta":
        raise ArgumentError("device='meta' could hold no values.", remedy="Name a real device.")
    pending.wait_for(f)
    with opened(f) as document, torch.no_grad():
        _require_device(target, document)
        found = _find_state(module, document, root, strict)
        loading = _Loading(module, document, strict, found)
        loading.allocate(target)
        loading.fill()
    warn([*found.warnings, *_warnings(module, document.name, loading)])
    return loading.report


def _find_state(
    module: nn.Module, document: _core.Document, root: str | None, strict: bool
) -> _core.FoundState:
    if document.format != "torchscript":
        return _core.find_state(document, root, [], [])
    saved = module.state_dict(keep_vars=True)
    unsaved = [key for key, _ in module.named_buffers(remove_duplicate=False) if key not in saved]
    found = _core.find_state(document, root, list(saved), unsaved)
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


@dataclass
class _Stream:
    """A tensor of the module that the file's values go straight into."""

    index: int  # This is its position among the keys of the module's state dict.
    key: str
    tensor: Any
    dtype: torch.dtype  # The values have this dtype in the file.


class _Loading:
    """One call of `load_into`. The constructor makes every check of the file, and changes nothing."""

    def __init__(
        self, module: nn.Module, document: _core.Document, strict: bool, found: _core.FoundState
    ) -> None:
        self._module, self._document, self._registry = module, document, TensorRegistry(module)
        self._strict, self._found = strict, found
        self._left_out = find_left_out(module, document, strict)
        excluded = set(self._left_out.keys)
        self.expected = {k: v for k, v in state_with_frozen(module).items() if k not in excluded}
        self._custom = _prefixes(module, compat.customises_loading)
        # Such code may move, change or discard the values under its prefix, so it has to get real copies.
        self._intercepted = _prefixes(module, compat.intercepts_loading)
        try:
            self._reader = _core.StateReader(document, self._slots(), strict, found)
        except Error:
            if not self._prepare_for_custom_loading():
                raise
            return
        self._prepare()
        custom_code_decides = any(key.startswith(self._custom) for keys in self.report for key in keys)
        if custom_code_decides and not self._dry_run():
            for key in self._extras:
                del self._built[key]

    def _slots(self, unchecked: tuple[str, ...] = ()) -> list[StateSlot]:
        slots = []
        for key, value in self.expected.items():
            own = value in self._registry
            fixed = own and not is_lazy(value) and not key.startswith(unchecked)
            slots.append(StateSlot(key, list(value.shape) if fixed else None, id(value) if own else 0))
        return slots + [StateSlot(key, optional=True) for key in self._left_out.keys]

    def _prepare_for_custom_loading(self) -> bool:
        """Returns True if the module's own loading code accepts a file whose keys or shapes do not match."""
        if not self._custom:
            return False
        try:
            self._reader = _core.StateReader(
                self._document, self._slots(self._intercepted), False, self._found
            )
            self._prepare()
        except Error:
            return False
        has_meta = any(isinstance(value, torch.Tensor) and value.is_meta for value in self._built.values())
        return not has_meta and self._dry_run() and not (self._strict and any(self.report))

    def _prepare(self) -> None:
        """Verifies what will be streamed, and builds the rest."""
        self.report = KeyReport(self._reader.missing, self._reader.unexpected)
        self._streams, built = [], []
        self._absent_counters = []
        for index, (key, value) in enumerate(self.expected.items()):
            if (dtype := self._reader.streamed_dtype(index)) and self._can_stream_into(key, value):
                self._streams.append(_Stream(index, key, value, getattr(torch, dtype)))
            elif self._reader.has_value(index):
                built.append(index)
            elif _core.is_batch_counter(key) and value in self._registry and value.is_meta:
                self._absent_counters.append(value)
        self._reader.verify([stream.index for stream in self._streams])
        self._extras = [key for key in self.report.unexpected_keys if key.startswith(self._intercepted)]
        self._built: Any = None
        if built or self._custom:
            self._reader.narrow(built, self._extras)
            self._built = materialise(self._document, [], Options())
            self._extras = [key for key in self._extras if key in self._built]

    def _can_stream_into(self, key: str, value: Any) -> bool:
        if value not in self._registry or not (is_lazy(value) or is_plain(value)):
            return False
        if is_lazy(value):
            return True
        if was_freed(value):
            raise Error(
                f"The module's {key} has no memory to load into: its storage was freed, as under FSDP.",
                remedy="Gather the module's parameters first.",
            )
        return not key.startswith(self._intercepted)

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

    def allocate(self, device: str | None) -> None:
        """Moves the module to `device`, and gives memory to what will be filled but has none."""
        if device is not None:
            self._registry.move(device)
        for stream in self._streams:
            if is_lazy(tensor := self._registry.current(stream.tensor)):
                tensor.materialize(tuple(self._reader.streamed_shape(stream.index)))
        missing = set(self.report.missing_keys)
        filled = [
            value for key, value in self.expected.items() if key not in missing and value in self._registry
        ]
        self._registry.allocate(filled, device or "cpu")
        for counter in self._absent_counters:
            self._registry.current(counter).zero_()
        for stream in self._streams:
            stream.tensor = self._registry.current(stream.tensor)

    def fill(self) -> None:
        direct, staged, strided = [], [], []
        # If two keys name one tensor, the last wins, as in load_state_dict.
        for stream in {id(stream.tensor): stream for stream in self._streams}.values():
            tensor = stream.tensor
            if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
                strided.append(stream)
            elif tensor.is_cpu and tensor.dtype == stream.dtype:
                direct.append(stream)
            else:
                staged.append(stream)
        torch.autograd.graph.increment_version([stream.tensor for stream in direct])
        self._reader.read(
            [stream.index for stream in direct], [stream.tensor.data_ptr() for stream in direct]
        )
        self._upload(staged, [stream.tensor for stream in staged])
        for stream in strided:  # A tensor such as a channels_last one is filled through a contiguous copy.
            contiguous = stream.tensor.new_empty(stream.tensor.shape)
            self._upload([stream], [contiguous])
            stream.tensor.copy_(contiguous)
        self._reader.require_unchanged_input()
        if self._built is not None:
            self._run_load_state_dict()
        self.report.unexpected_keys.extend(self._left_out.unexpected)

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

    def _upload(self, streams: list[_Stream], tensors: list[torch.Tensor]) -> None:
        if streams:
            staged = self._reader.staged([stream.index for stream in streams])
            staging.upload(staged, [t.detach().view(-1) for t in tensors], [s.dtype for s in streams])


def _prefixes(module: nn.Module, chosen: Callable[[nn.Module], bool]) -> tuple[str, ...]:
    children = module.named_modules(remove_duplicate=False)
    return tuple(f"{name}." if name else "" for name, child in children if chosen(child))


def _warnings(module: nn.Module, file: str, loading: _Loading) -> Iterator[str]:
    missing = set(loading.report.missing_keys)
    if missing and all(key in missing or _core.is_batch_counter(key) for key in loading.expected):
        yield f"{file} has none of the module's keys, so nothing was loaded. Use strict=True to see why."
    if names := left_on_meta(module):
        remedy = "Give them values before the module runs, as its __init__ would have on a real device."
        yield f"{file} has no values for {', '.join(names)}, still on meta. {remedy}"
