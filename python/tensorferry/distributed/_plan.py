"""Joins the entries of all ranks into the one object that the file will hold. The first rank does this."""

import copy
import io
from collections.abc import Container as Known
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from tensorferry._torch.dtensors import Shard
from tensorferry._torch.shard_rows import SharedTensor
from tensorferry.distributed._entries import Array, Container, Entry, Signature, Value
from tensorferry.distributed._state import SCALARS, Path, like_tuple


class StandIn:
    """Takes the place of a shared tensor while the rest is pickled. The extension knows this class's name."""

    def __init__(self, number: int) -> None:
        self.number = number

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return StandIn, (self.number,)


@dataclass(slots=True)
class Offer:
    """An entry as it is sent to the first rank. It holds no data of an `Array`."""

    path: Path
    signature: Signature
    content: Any


@dataclass(slots=True)
class Planned:
    """Tells every rank what the file has at one path."""

    signature: Signature
    rank: int  # The file takes the entry of this rank.
    number: int | None = None  # This is an `Array`'s position among the shared tensors.


@dataclass(slots=True)
class _Parcel:
    """Carries a value to the first rank, on whose CPU its tensors arrive."""

    saved: bytes


def tie_of(shard: Shard) -> Hashable:
    """Empty views of one buffer all look alike, so they count as tied only if they are one object."""
    return shard.identity if shard.local.numel() > 0 else id(shard.tensor)


def offers(entries: dict[Path, Entry], known: Known[Path], rank: int, *, sent: bool) -> list[Offer]:
    """Returns the entries whose paths are not `known`."""
    made = []
    ties: dict[Hashable, int] = {}
    for path, entry in entries.items():
        signature, content = entry.signature, entry.value
        if path in known:
            continue
        if isinstance(signature, Array):
            if sent and signature.sharding is not None and signature.sharding.ranks[0] != rank:
                continue  # One rank speaks for the whole mesh.
            flags = isinstance(content.tensor, nn.Parameter), content.tensor.requires_grad
            tensor = SharedTensor(signature.dtype, signature.shape, *flags)
            content = ties.setdefault(tie_of(content), len(ties)), tensor
        elif isinstance(signature, Container):
            content = _emptied(content)
        elif sent and type(content) not in SCALARS:
            torch.save(content, stream := io.BytesIO())
            content = _Parcel(stream.getvalue())
        made.append(Offer(path, signature, content))
    return made


def _emptied(container: Any) -> Any:
    """Keeps the class and the attributes, such as a state dict's `_metadata`."""
    if isinstance(container, tuple):
        return like_tuple(container, [None] * len(container))
    empty = copy.copy(container)
    empty.clear()
    return empty


class Plan:
    """Holds the union of the ranks' dicts. Where several have a path, the earliest rank's entry is taken."""

    def __init__(self) -> None:
        self.paths: dict[Path, Planned] = {}
        self.tensors: list[SharedTensor] = []
        self._contents: dict[Path, Any] = {}
        self._children: dict[Path, list[Path]] = {}

    def add(self, rank: int, offered: list[Offer]) -> None:
        numbers: dict[int, StandIn] = {}
        for offer in offered:
            if offer.path in self.paths or not self._has_room_for(offer.path):
                continue
            planned, content = Planned(offer.signature, rank), offer.content
            if isinstance(offer.signature, Array):
                tie, tensor = content
                if tie not in numbers:
                    numbers[tie] = StandIn(len(self.tensors))
                    self.tensors.append(tensor)
                content, planned.number = numbers[tie], numbers[tie].number
            elif isinstance(offer.signature, Value) and isinstance(content, _Parcel):
                content = torch.load(io.BytesIO(content.saved), "cpu", weights_only=False)
            self.paths[offer.path], self._contents[offer.path] = planned, content
            if offer.path:
                self._children.setdefault(offer.path[:-1], []).append(offer.path)

    def _has_room_for(self, path: Path) -> bool:
        if not path:
            return True
        parent = self.paths[path[:-1]].signature if path[:-1] in self.paths else None
        return isinstance(parent, Container) and (parent.length is None or path[-1] in range(parent.length))

    def build(self, path: Path = ()) -> Any:
        """Returns the object to pickle, with a `StandIn` for each shared tensor."""
        content, signature = self._contents[path], self.paths[path].signature
        if not isinstance(signature, Container):
            return content
        children = {child[-1]: self.build(child) for child in self._children.get(path, ())}
        if signature.length is None:
            for key, child in children.items():
                content[key] = child
            return content
        items = [children.get(position) for position in range(signature.length)]
        if isinstance(content, tuple):
            return like_tuple(content, items)
        content.extend(items)
        return content
