"""`load_into`: streams a state dict into the tensors that a module already has."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from tensorferry import _compat, _core, _host, _pending, _staging
from tensorferry._device_map import Device, device_tag
from tensorferry._errors import ArgumentError, warn
from tensorferry._files import File, opened
from tensorferry._materialise import Options, materialise


class KeyReport(NamedTuple):
    """What `strict=False` let pass, as `load_state_dict` reports it."""

    missing_keys: list[str]
    unexpected_keys: list[str]


def load_into(
    module: nn.Module, f: File, *, root: str | None = None, device: Device | None = None, strict: bool = True
) -> KeyReport:
    """`module.load_state_dict(load(f))` without a second copy of the weights.

    Keys, shapes and checksums are checked before anything changes. Tied weights stay tied.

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
        raise ArgumentError("device='meta' could hold no values.\n  Name a real device.")
    _pending.wait_for(f)
    with opened(f) as document, torch.no_grad():
        saved = document.devices()
        _host.require([target or "cpu"], saved, document.name)
        document.edit([], [], root, [], _core.Map.to("cpu"))
        loading = _Loading(module, document, strict, root or "")
        loading.check()
        loading.allocate(target)
        loading.fill()
    if names := _left_on_meta(module):
        remedy = "Give them values before the module runs, as its __init__ would have on a real device."
        warn([f"{document.name} has no values for {', '.join(names)}, still on meta. {remedy}"])
    return KeyReport(loading.state.missing, loading.state.unexpected)


@dataclass
class _Entry:
    """A key of the module's state dict that the file has a value for."""

    index: int
    key: str
    value: Any  # The module's.
    dtype: torch.dtype | None  # The file's, if its values can be streamed straight into `value`.


class _Loading:
    def __init__(self, module: nn.Module, document: _core.Document, strict: bool, root: str) -> None:
        self._module, self._document = module, document
        self._owners: dict[int, list[tuple[nn.Module, str]]] = defaultdict(list)
        for owner in module.modules():
            for name, tensor in _compat.own_tensors(owner).items():
                self._owners[id(tensor)].append((owner, name))
        self._expected = module.state_dict(keep_vars=True)
        self.state = _core.State(
            document, [self._slot(*item) for item in self._expected.items()], strict, root
        )
        offers = zip(self._expected.items(), self.state.offers(), strict=True)
        self._entries = [
            _Entry(index, key, value, getattr(torch, offer) if offer and self._takes_bytes(value) else None)
            for index, ((key, value), offer) in enumerate(offers)
            if offer is not None
        ]
        self._streamed = list({id(e.value): e for e in self._entries if e.dtype is not None}.values())
        self._built: Any = None

    def _slot(self, key: str, value: Any) -> tuple[str, list[int] | None, int, bool]:
        own = id(value) in self._owners
        shape = list(value.shape) if own and not nn.parameter.is_lazy(value) else None
        # BatchNorm's counter is missing from files that are older than it, and PyTorch accepts those.
        return key, shape, id(value) if own else 0, key.rpartition(".")[2] == "num_batches_tracked"

    def _takes_bytes(self, value: Any) -> bool:
        if id(value) not in self._owners:
            return False
        plain = type(value) in (torch.Tensor, nn.Parameter) and value.layout == torch.strided
        return nn.parameter.is_lazy(value) or (plain and not value.is_quantized and not value.is_nested)

    def check(self) -> None:
        """Does all that can fail because of the file."""
        self.state.verify([entry.index for entry in self._streamed])
        built = [entry.index for entry in self._entries if entry.dtype is None]
        if built or any(map(_compat.customises_loading, self._module.modules())):
            self.state.narrow(built)
            self._built = materialise(self._document, [], Options())

    def allocate(self, device: str | None) -> None:
        """Gives memory to tensors on meta that will be filled, and moves the others to `device`."""
        fresh: dict[int, torch.Tensor] = {}
        for entry in self._entries:
            old = entry.value
            if nn.parameter.is_lazy(old) and entry.dtype is not None:
                old.materialize(tuple(self.state.shape(entry.index)))
            if id(old) in self._owners and id(old) not in fresh and old.is_meta:
                fresh[id(old)] = _like(old, torch.empty_like(old, device=device or "cpu"))
        for key, old in self._expected.items():
            if (
                key.endswith("num_batches_tracked")
                and id(old) in self._owners
                and id(old) not in fresh
                and old.is_meta
            ):
                fresh[id(old)] = torch.zeros_like(old, device=device or "cpu")
        for identity, new in fresh.items():
            for owner, name in self._owners[identity]:
                setattr(owner, name, new)
        places = [self._owners.get(id(entry.value)) for entry in self._entries]
        if device is not None:
            moved: dict[int, torch.Tensor] = {}  # So that a buffer with two owners stays one tensor.

            def move(tensor: torch.Tensor) -> torch.Tensor:
                if id(tensor) not in self._owners or isinstance(tensor, nn.Parameter) or tensor.is_meta:
                    return tensor if tensor.is_meta else tensor.to(device)
                if id(tensor) not in moved:
                    moved[id(tensor)] = tensor.to(device)
                return moved[id(tensor)]

            _compat.convert_tensors(self._module, move)
        for entry, place in zip(self._entries, places, strict=True):
            if place:
                entry.value = getattr(*place[0])

    def fill(self) -> None:
        direct, staged, strided = [], [], []
        for entry in self._streamed:
            tensor = entry.value
            if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg() or not _has_memory(tensor):
                strided.append(entry)
            elif tensor.is_cpu and tensor.dtype == entry.dtype:
                direct.append(entry)
            else:
                staged.append(entry)
        self.state.read([entry.index for entry in direct], [entry.value.data_ptr() for entry in direct])
        torch.autograd.graph.increment_version([entry.value for entry in direct])
        self._upload(staged, [entry.value for entry in staged])
        for entry in strided:  # Such as channels_last: through a contiguous copy of that one tensor.
            copy = torch.empty(entry.value.shape, dtype=entry.value.dtype, device=entry.value.device)
            self._upload([entry], [copy])
            entry.value.copy_(copy)
        if self._built is not None:
            # Hooks and extra state see a whole state dict. Copying a tensor onto itself costs nothing.
            self._built.update({entry.key: entry.value for entry in self._entries if entry.dtype is not None})
            self._module.load_state_dict(self._built, strict=False)

    def _upload(self, entries: list[_Entry], tensors: list[torch.Tensor]) -> None:
        if entries:
            windows = self.state.windows([entry.index for entry in entries])
            _staging.upload(
                windows, [t.detach().view(-1) for t in tensors], [e.dtype for e in entries if e.dtype]
            )


def _has_memory(tensor: torch.Tensor) -> bool:
    """False if the storage was freed, as FSDP does. PyTorch then raises, where a raw write would crash."""
    return (
        tensor.untyped_storage().nbytes() >= (int(tensor.storage_offset()) + tensor.numel()) * tensor.itemsize
    )


def _like(old: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    new = nn.Parameter(data, old.requires_grad) if isinstance(old, nn.Parameter) else data
    if type(new) is type(old) and type(old) in (torch.Tensor, nn.Parameter):
        vars(new).update(vars(old))
    return new


def _left_on_meta(module: nn.Module) -> list[str]:
    return [
        f"{prefix}.{name}".lstrip(".")
        for prefix, owner in module.named_modules()
        for name, value in (vars(owner) | _compat.own_tensors(owner)).items()
        if isinstance(value, torch.Tensor) and value.is_meta
    ]
