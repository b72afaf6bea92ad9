"""Streams the file's dense values into a module's tensors. Each kind of tensor has a filler of its own."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from tensorferry import _core
from tensorferry._errors import Error
from tensorferry._loading.module_memory import is_plain, was_freed
from tensorferry._torch import staging


@dataclass
class Stream:
    """A tensor of the module that the file's values go straight into."""

    index: int  # This is its position among the keys of the module's state dict.
    key: str
    tensor: Any  # If it is on meta, one with memory takes its place between `verify` and `fill`.
    dtype: torch.dtype  # The values have this dtype in the file.


class Filler(ABC):
    """Fills one kind of tensor. What no filler takes is built whole, and goes to `load_state_dict`."""

    def __init__(self, reader: _core.StateReader) -> None:
        self.reader = reader
        self.streams: list[Stream] = []

    @abstractmethod
    def takes(self, stream: Stream, intercepted: bool) -> bool:
        """Returns True for its kind of tensor. If `intercepted`, the module's own code wants the value."""

    @abstractmethod
    def verify(self) -> None:
        """Raises if `streams` cannot be filled. The module is still unchanged."""

    def fill_new(self, memory: dict[int, torch.Tensor]) -> None:  # noqa: B027
        """May fill the memory that is about to replace tensors on meta. The module is still unchanged."""

    @abstractmethod
    def fill(self) -> None:
        """Reads the values of `streams` into their tensors."""


class PlainFiller(Filler):
    """Fills the tensors whose values are simply the elements of their storages."""

    def takes(self, stream: Stream, intercepted: bool) -> bool:
        if is_lazy(stream.tensor):
            return True
        if not is_plain(stream.tensor):
            return False
        if was_freed(stream.tensor):
            raise Error(
                f"The module's {stream.key} has no memory to load into: "
                "its storage was freed, as under FSDP.",
                remedy="Gather the module's parameters first.",
            )
        return not intercepted

    def verify(self) -> None:
        self.reader.verify([stream.index for stream in self.streams if not gets_new_memory(stream.tensor)])

    def fill_new(self, memory: dict[int, torch.Tensor]) -> None:
        """Damage can spoil nothing in new memory, so its values are read only once."""
        new = [replace(s, tensor=memory[id(s.tensor)]) for s in self.streams if id(s.tensor) in memory]
        self.streams = [stream for stream in self.streams if id(stream.tensor) not in memory]
        self.reader.verify([stream.index for stream in self.streams if gets_new_memory(stream.tensor)])
        self.reader.verify_on_reading([stream.index for stream in new])
        fill_streams(self.reader, new)

    def fill(self) -> None:
        fill_streams(self.reader, self.streams)


def gets_new_memory(tensor: torch.Tensor) -> bool:
    """True for a tensor on meta whose shape is known. A lazy one gets its memory later."""
    return tensor.is_meta and not is_lazy(tensor)


def fill_streams(reader: _core.StateReader | _core.ShardReader, streams: list[Stream]) -> None:
    """Reads the values at the streams' indices into their plain tensors."""
    direct, staged, strided = [], [], []
    # If two keys name one tensor, the last wins, as in load_state_dict.
    for stream in {id(stream.tensor): stream for stream in streams}.values():
        tensor = stream.tensor
        if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
            strided.append(stream)
        elif tensor.is_cpu and tensor.dtype == stream.dtype:
            direct.append(stream)
        else:
            staged.append(stream)
    torch.autograd.graph.increment_version([stream.tensor for stream in direct])
    reader.read([stream.index for stream in direct], [stream.tensor.data_ptr() for stream in direct])
    _upload(reader, staged, [stream.tensor for stream in staged])
    for stream in strided:  # A tensor such as a channels_last one is filled through a contiguous copy.
        contiguous = stream.tensor.new_empty(stream.tensor.shape)
        _upload(reader, [stream], [contiguous])
        stream.tensor.copy_(contiguous)


def _upload(
    reader: _core.StateReader | _core.ShardReader, streams: list[Stream], tensors: list[torch.Tensor]
) -> None:
    if streams:
        staged = reader.staged([stream.index for stream in streams])
        staging.upload(staged, [t.detach().view(-1) for t in tensors], [s.dtype for s in streams])
