"""Streams this rank's shards of a file's tensors into DTensors, for `load_into` and `distributed.load`."""

import itertools
import zlib
from collections.abc import Callable, Iterable

import torch

from tensorferry import _core
from tensorferry._errors import Error
from tensorferry._loading.fillers import Filler, Stream, fill_streams
from tensorferry._torch import compat
from tensorferry._torch.dtensors import Shard, ShardFinder, is_dtensor, mesh_device, own_rank
from tensorferry._torch.shard_rows import WantedShard

_SAME_ON_ALL_RANKS = ("avg", "max", "min")
"""These pending reductions give back a value that every rank holds. A sum needs zeros on all but one."""


class ShardStreams:
    """The constructor makes every check that needs no data, and changes nothing.

    A stream's tensor is a DTensor or a plain tensor, and its index tells `open_reader` where its values are.
    """

    def __init__(
        self, streams: list[Stream], open_reader: Callable[[list[WantedShard]], _core.ShardReader]
    ) -> None:
        finder = ShardFinder()
        found = [(stream, finder.find(stream.tensor, stream.key)) for stream in streams]
        # If two keys name one tensor, the last wins, as in load_state_dict.
        pairs = {shard.identity: (s, shard) for s, shard in found if shard.placements is not None}.values()
        self._streams = [stream for stream, _ in pairs]
        self._zeroed = [_holds_zeros(shard, stream.key) for stream, shard in pairs]
        self.reader = open_reader([_wanted(stream, shard) for stream, shard in pairs])

    def fill(self) -> None:
        """The streams' tensors must have memory by now."""
        own = [
            Stream(i, s.key, compat.local_tensor(s.tensor) if is_dtensor(s.tensor) else s.tensor, s.dtype)
            for i, s in enumerate(self._streams)
        ]
        fill_streams(self.reader, own)
        torch.autograd.graph.increment_version([s.tensor for s in self._streams if is_dtensor(s.tensor)])
        for stream in itertools.compress(own, self._zeroed):
            stream.tensor.zero_()
        self.reader.require_unchanged_input()


class ShardFiller(Filler):
    """Fills a module's DTensors. Its load hooks, such as FSDP's, get them once they are filled."""

    _shards: ShardStreams

    def takes(self, stream: Stream, intercepted: bool) -> bool:
        if not is_dtensor(stream.tensor):
            return False
        if (shape := self.reader.streamed_shape(stream.index)) != list(stream.tensor.shape):
            raise Error(
                f"{stream.key} is {shape} in the file, but {list(stream.tensor.shape)} in the module.",
                remedy="Build the module with the sizes that it had when the file was saved.",
            )
        return True

    def verify(self) -> None:
        self._shards = ShardStreams(
            self.streams, lambda wanted: _core.ShardReader.of_slots(self.reader, wanted)
        )
        self._shards.reader.verify_whole_tensors()

    def fill(self) -> None:
        self._shards.fill()


def _wanted(stream: Stream, shard: Shard) -> WantedShard:
    mesh = shard.sharding.number if shard.sharding else 0
    return WantedShard(stream.index, shard.placements or [], mesh, zlib.crc32(ascii(stream.key).encode()))


def _holds_zeros(shard: Shard, name: str) -> bool:
    zeros = False
    for axis, placement in zip(
        shard.sharding.axes if shard.sharding else (), shard.placements or (), strict=True
    ):
        if axis.reduction == "sum":
            zeros = zeros or placement.coordinate > 0
        elif axis.reduction not in (None, *_SAME_ON_ALL_RANKS):
            raise Error(
                f"{name} awaits the reduction {axis.reduction!r}, so a value cannot be loaded into it.",
                remedy="Load into a DTensor with Shard and Replicate placements.",
            )
    return zeros


def shard_device(tensors: Iterable[object]) -> str | None:
    """Returns the device for tensors that are on meta, if there is a DTensor to tell it."""
    return next((str(mesh_device(tensor)) for tensor in tensors if is_dtensor(tensor)), None)


def accept_dtensors(document: _core.Document, tensors: Iterable[object]) -> None:
    """Refuses a file of one rank's shards, unless they are this rank's and `tensors` are sharded too."""
    _core.refuse_rank_parts(document, own_rank() if any(map(is_dtensor, tensors)) else None)
    _core.unwrap_whole_dtensors(document)
