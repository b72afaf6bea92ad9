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
from tensorferry._errors import ArgumentError, DamagedFileError, DeviceError, Error, warn
from tensorferry._exclude import LeftOut, find_left_out, has_exclusions, state_with_frozen
from tensorferry._io import pending
from tensorferry._io.files import File, opened
from tensorferry._loading.dry_run import dry_run_load
from tensorferry._loading.materialise import Options, materialise
from tensorferry._loading.module_memory import Homes, is_plain, left_on_meta, was_freed
from tensorferry._torch import compat, host, staging


class KeyReport(NamedTuple):
    """What `strict=False` let pass, as `load_state_dict` reports it."""

    missing_keys: list[str]
    unexpected_keys: list[str]


KeyReport.__module__ = "tensorferry"  # Pickles name the public path, which never moves.


def load_into(
    module: nn.Module, f: File, *, root: str | None = None, device: Device | None = None, strict: bool = True
) -> KeyReport:
    """`module.load_state_dict(load(f))` without a second copy of the weights.

    Keys, shapes and checksums are checked before anything changes. Tied weights stay tied. Only a
    submodule with load hooks or loading code of its own gets a copy of its values, for that code to work on.

    Args:
        module: It may have been built on `meta`, and then gets its memory here.
        f: A path or a binary file object.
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
        _require(target, document)
        lead = _lead(document, root)
        document.edit([], [], root, [], _core.Map.to("cpu"))
        loading = _Loading(module, document, strict, lead)
        loading.allocate(target)
        loading.fill()
    warn(_cautions(module, document.name, loading))
    return loading.report


def _require(device: str | None, document: _core.Document) -> None:
    try:
        host.require([device or "cpu"], document.devices(), document.name)
    except DeviceError as error:  # Its remedy advises map_location, which is an argument of `load`.
        remedy = "Pass one of this host's devices as device=, or leave it out."
        raise DeviceError(error.cause, remedy=remedy) from None


def _lead(document: _core.Document, root: str | None) -> str:
    """How a longer path goes on from `root`, which names a container or else the start of dotted keys."""
    if not root or not document.matches(root):
        return ""
    return f"{root}/" if document.matches(f"{root}/*") else f"{root}."


@dataclass
class _Stream:
    """A tensor of the module that the file's values go straight into."""

    index: int  # Among the keys of the module's state dict.
    key: str
    tensor: Any
    dtype: torch.dtype  # The file's.


class _Loading:
    """Making one does all that can fail because of the file, and changes nothing."""

    def __init__(self, module: nn.Module, document: _core.Document, strict: bool, lead: str) -> None:
        self._module, self._document, self._homes = module, document, Homes(module)
        self._strict = strict
        self._left_out = _left_out(module, document, lead)
        if strict and self._left_out.unexpected:
            raise Error(
                f"{document.name} has fingerprints of {', '.join(self._left_out.unexpected)}, "
                "which the module lacks.",
                remedy="Pass strict=False if that is intended.",
            )
        self.expected = {k: v for k, v in state_with_frozen(module).items() if k not in self._left_out.keys}
        self._custom = _prefixes(module, compat.customises_loading)
        # Such code may move, change or discard the values under its prefix, so it has to get real copies.
        self._intercepted = _prefixes(module, compat.intercepts_loading)
        try:
            self._state = _core.State(document, self._slots(), strict, lead)
        except Error:
            if not self._prepare_adapted():
                raise
            return
        self._prepare()
        disputed = any(key.startswith(self._custom) for keys in self.report for key in keys)
        if disputed and not self._dry_run():
            for key in self._extras:
                del self._built[key]

    def _slots(self, unchecked: tuple[str, ...] = ()) -> list[tuple[str, list[int] | None, int, bool]]:
        slots = []
        for key, value in self.expected.items():
            own = value in self._homes
            fixed = own and not is_lazy(value) and not key.startswith(unchecked)
            slots.append(
                (key, list(value.shape) if fixed else None, id(value) if own else 0, _is_counter(key))
            )
        return slots + [(key, None, 0, True) for key in self._left_out.keys]

    def _prepare_adapted(self) -> bool:
        """False unless the module's own loading code makes a file fit whose keys or shapes do not."""
        if not self._custom:
            return False
        try:
            self._state = _core.State(self._document, self._slots(self._intercepted), False, "")
            self._prepare()
        except Error:
            return False
        hollow = any(isinstance(value, torch.Tensor) and value.is_meta for value in self._built.values())
        return not hollow and self._dry_run() and not (self._strict and any(self.report))

    def _prepare(self) -> None:
        """Verifies what will be streamed, and builds the rest."""
        self.report = KeyReport(self._state.missing, self._state.unexpected)
        self._streams, built = [], []
        self._counters = []  # Those that the file lacks.
        offers = zip(self.expected.items(), self._state.offers()[: len(self.expected)], strict=True)
        for index, ((key, value), offer) in enumerate(offers):
            if offer and self._takes_bytes(key, value):
                self._streams.append(_Stream(index, key, value, getattr(torch, offer)))
            elif offer is not None:
                built.append(index)
            elif _is_counter(key) and value in self._homes and value.is_meta:
                self._counters.append(value)
        self._state.verify([stream.index for stream in self._streams])
        self._extras = [key for key in self.report.unexpected_keys if key.startswith(self._intercepted)]
        self._built: Any = None
        if built or self._custom:
            self._state.narrow(built, self._extras)
            self._built = materialise(self._document, [], Options())
            self._extras = [key for key in self._extras if key in self._built]

    def _takes_bytes(self, key: str, value: Any) -> bool:
        if value not in self._homes or not (is_lazy(value) or is_plain(value)):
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
        """Corrects the report by what the module's own loading code does. False if that fails."""
        state = copy.copy(self._built)
        for stream in self._streams:
            state[stream.key] = torch.empty(
                self._state.shape(stream.index), dtype=stream.dtype, device="meta"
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
            self._homes.move(device)
        for stream in self._streams:
            if is_lazy(tensor := self._homes.current(stream.tensor)):
                tensor.materialize(tuple(self._state.shape(stream.index)))
        missing = set(self.report.missing_keys)
        filled = [
            value for key, value in self.expected.items() if key not in missing and value in self._homes
        ]
        self._homes.allocate(filled, device or "cpu")
        for counter in self._counters:
            self._homes.current(counter).zero_()
        for stream in self._streams:
            stream.tensor = self._homes.current(stream.tensor)

    def fill(self) -> None:
        direct, staged, strided = [], [], []
        # Of two keys for one tensor the last wins, as in load_state_dict.
        for stream in {id(stream.tensor): stream for stream in self._streams}.values():
            tensor = stream.tensor
            if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
                strided.append(stream)
            elif tensor.is_cpu and tensor.dtype == stream.dtype:
                direct.append(stream)
            else:
                staged.append(stream)
        torch.autograd.graph.increment_version([stream.tensor for stream in direct])
        self._state.read([stream.index for stream in direct], [stream.tensor.data_ptr() for stream in direct])
        self._upload(staged, [stream.tensor for stream in staged])
        for stream in strided:  # Such as channels_last: through a contiguous copy of that one tensor.
            contiguous = stream.tensor.new_empty(stream.tensor.shape)
            self._upload([stream], [contiguous])
            stream.tensor.copy_(contiguous)
        if self._built is not None:
            self._hand_over()
        self.report.unexpected_keys.extend(self._left_out.unexpected)

    def _hand_over(self) -> None:
        """Runs hooks and sets extra state, on a whole state dict: copying a tensor onto itself is free."""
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
            windows = self._state.windows([stream.index for stream in streams])
            staging.upload(windows, [t.detach().view(-1) for t in tensors], [s.dtype for s in streams])


def _left_out(module: nn.Module, document: _core.Document, lead: str) -> LeftOut:
    """The keys that `exclude` and `exclude_frozen` account for. It fails if the frozen weights differ."""
    if not has_exclusions(module):
        return LeftOut(set(), [])

    def read(key: str) -> torch.Tensor:
        entry = _core.State(document, [(key, None, 0, False)], False, lead)
        if not (dtype := entry.offers()[0]):
            raise DamagedFileError(
                f"{key} of {document.name} is not a tensor.", remedy="Load the file as it was saved."
            )
        tensor = torch.empty(entry.shape(0), dtype=getattr(torch, dtype), device="cpu")
        entry.verify([0])
        entry.read([0], [tensor.data_ptr()])
        return tensor

    try:
        offered = _core.State(document, [], False, lead).unexpected
    except Error:  # It is no state dict, which matching it with the module's keys explains better.
        return LeftOut(set(), [])
    return find_left_out(module, set(offered), read)


def _prefixes(module: nn.Module, chosen: Callable[[nn.Module], bool]) -> tuple[str, ...]:
    children = module.named_modules(remove_duplicate=False)
    return tuple(f"{name}." if name else "" for name, child in children if chosen(child))


def _is_counter(key: str) -> bool:
    """BatchNorm's counter is missing from files that are older than it, and PyTorch accepts those."""
    return key.rpartition(".")[2] == "num_batches_tracked"


def _cautions(module: nn.Module, file: str, loading: _Loading) -> Iterator[str]:
    missing = set(loading.report.missing_keys)
    if missing and all(key in missing or _is_counter(key) for key in loading.expected):
        yield f"{file} has none of the module's keys, so nothing was loaded. Use strict=True to see why."
    if names := left_on_meta(module):
        remedy = "Give them values before the module runs, as its __init__ would have on a real device."
        yield f"{file} has no values for {', '.join(names)}, still on meta. {remedy}"
