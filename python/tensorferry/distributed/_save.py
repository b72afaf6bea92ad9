"""Implements `save`. The protocol, and why it is safe, is in src/ops/shared_save.h."""

import os
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from tensorferry import _core
from tensorferry._errors import ArgumentError, Error, warn
from tensorferry._io import files, pending
from tensorferry._saving.capture import capture
from tensorferry._torch import compat
from tensorferry._torch.dtensors import Shard
from tensorferry._torch.shard_rows import OwnShard
from tensorferry.distributed._entries import Array, Entry, Signature, list_entries
from tensorferry.distributed._plan import Offer, Plan, Planned, offers, tie_of
from tensorferry.distributed._ranks import Ranks
from tensorferry.distributed._state import Path, listed, path_text


def save(
    state: object, f: files.Path, *, group: "dist.ProcessGroup | None" = None, durable: bool = True
) -> None:
    """Writes the state of all ranks to one ordinary file, in which each DTensor is a whole CPU tensor.

    Every rank of the group calls this, and writes its own shards straight into the file. The path holds its
    old content or the whole new one, and if one rank fails, they all raise.

    Args:
        state: Dicts, lists and tuples of DTensors, tensors, other values and objects with a `state_dict`,
            such as modules and optimizers. The file has the keys of all ranks.
        f: A path on a file system that the ranks share. A name that ends in `.safetensors` gives safetensors.
        group: The process group, if it is not the default one. It has to include every DTensor's mesh.
        durable: If True, the call returns only once the file would survive a power cut.
    """
    name = os.fsdecode(files.display_name(f))
    ranks = Ranks(group, f"saving {name}", "The file holds its old content or the whole new one.")
    saving = _Saving(ranks, name, durable)
    try:
        warnings = saving.run(state, f)
    except BaseException:
        saving.abandon()
        raise
    warn(warnings)


@dataclass
class _Report:
    """What a rank sends once it has written its shards."""

    checksums: bytes = b""
    differing: list[Path] = field(default_factory=list)


class _Saving:
    """One rank's side of a save. The methods that take a list of reports run only on the first rank."""

    def __init__(self, ranks: Ranks, name: str, durable: bool) -> None:
        self._ranks, self._name, self._durable = ranks, name, durable
        self._target: _core.SharedTarget | None = None
        self._output: _core.SharedSave | None = None
        self._entries: dict[Path, Entry] = {}
        self._planned: dict[Path, Planned] = {}
        self._offsets: list[int] = []
        self._shards: list[tuple[OwnShard, Shard]] = []
        self._report = _Report()
        self._path = b""

    def run(self, state: object, f: files.Path) -> list[str]:
        ranks = self._ranks
        hidden_name, known = ranks.step(lambda: self._list(state, f), self._start)
        self._target = target = _core.SharedTarget(self._path, hidden_name, self._durable)
        self._planned, self._offsets = ranks.step(
            lambda: offers(self._entries, known, ranks.own, sent=True),
            lambda offered: self._plan(offered, target),
        )
        if any(_is_partial(planned.signature) for planned in self._planned.values()):
            # A reduction is a collective, which no rank may enter while another is about to raise.
            ranks.together(self._choose_shards)
        return ranks.step(lambda: self._write(target), self._commit)

    def abandon(self) -> None:
        self._output = None
        if self._target is not None:
            self._target.abandon()

    def _list(self, state: object, f: files.Path) -> bytes:
        # A state_dict() may be a collective, so it comes before what can fail on one rank alone.
        self._entries = list_entries(state)
        if not files.is_path(path := files.resolved(f)):
            raise ArgumentError(
                f"{self._name} is not a path, and ranks can write together only to a file system.",
                remedy="Save to a folder that all ranks share, and copy the file from there.",
            )
        files.check_output(path)
        pending.wait_for(path)
        self._path = os.fsencode(path)
        return os.path.basename(self._path)

    def _start(self, names: list[bytes]) -> tuple[str, set[Path]]:
        for rank, name in zip(self._ranks.members, names, strict=True):
            if name != names[0]:
                raise ArgumentError(
                    f"Rank {self._ranks.own} saves to {self._name}, but rank {rank} to {os.fsdecode(name)}.",
                    remedy="Give every rank the same path. Together they write one file.",
                )
        return _core.hidden_name(), set(self._entries)

    def _plan(
        self, offered: list[list[Offer]], target: _core.SharedTarget
    ) -> tuple[dict[Path, Planned], list[int]]:
        plan = Plan()
        offered[0] = offers(self._entries, (), self._ranks.own, sent=False)
        for rank, new in zip(self._ranks.members, offered, strict=True):
            plan.add(rank, new)
        self._output = _core.SharedSave(capture(plan.build(), (), None), plan.tensors, target)
        return plan.paths, self._output.offsets()

    def _choose_shards(self) -> None:
        """Compares this rank's entries with the plan, and lists the shards to write or to compare."""
        self._require_own_meshes()
        self._shards, self._report = [], _Report()
        ties: dict[int, set[Hashable]] = {}
        for path, planned in self._planned.items():
            entry = self._entries.get(path)
            if entry is None or not self._agrees(path, entry.signature, planned) or planned.number is None:
                continue
            shard: Shard = entry.value
            seen = ties.setdefault(planned.number, set())
            if shard.placements is None or tie_of(shard) in seen or (seen and shard.local.numel() == 0):
                continue
            if seen and shard.sharding is not None:
                raise self._mismatch(path, f"is tied to another tensor on rank {planned.rank}, but not here")
            if shard.sharding is None:
                copy = None if planned.rank == self._ranks.own else self._ranks.own
            else:
                copy = None if entry.signature == planned.signature else shard.sharding.ranks[0]
            seen.add(tie_of(shard))
            offset, shape = self._offsets[planned.number], tuple(shard.tensor.shape)
            self._shards.append((OwnShard(planned.number, offset, shape, shard.placements, copy), shard))

    def _require_own_meshes(self) -> None:
        own, members = self._ranks.own, set(self._ranks.members)
        for path, entry in self._entries.items():
            if _mesh(entry.signature) and not members.issuperset(_mesh(entry.signature)):
                raise ArgumentError(
                    f"{path_text(path)} has shards on ranks that are not in the group.",
                    remedy="Pass a group that includes its mesh, or none for the default group.",
                )
            if _mesh(entry.signature) and path not in self._planned:
                raise self._mismatch(path, f"is a DTensor on rank {own}, but missing on another rank")
        for path, planned in self._planned.items():
            found = self._entries[path].signature if path in self._entries else None
            if own in _mesh(planned.signature) and found != planned.signature:
                raise self._conflict(path, planned, _described(found) if found else "missing")

    def _agrees(self, path: Path, found: Signature, planned: Planned) -> bool:
        wanted = planned.signature
        if found == wanted:
            return True
        if not _mesh(found) and not _mesh(wanted):
            self._report.differing.append(path)
            return False
        if _is_copy(found, wanted):
            return True
        raise self._conflict(path, planned, _described(found))

    def _conflict(self, path: Path, planned: Planned, here: str) -> Error:
        there = f"{_described(planned.signature)} on rank {planned.rank}"
        return self._mismatch(path, f"is {there}, but {here} on rank {self._ranks.own}")

    def _mismatch(self, path: Path, problem: str) -> Error:
        return Error(
            f"{path_text(path)} {problem}, so {self._name} was not saved.",
            remedy="Give every rank of a DTensor's mesh that DTensor, under the same key.",
        )

    def _write(self, target: _core.SharedTarget) -> _Report:
        self._choose_shards()
        with torch.no_grad():
            values = [_reduced(shard).detach() for _, shard in self._shards]
        self._report.checksums = target.write(capture(values, (), None), [own for own, _ in self._shards])
        return self._report

    def _commit(self, reports: list[_Report]) -> list[str]:
        assert self._output is not None
        numbers = set(self._output.add_reports([report.checksums for report in reports]))
        paths = {path for report in reports for path in report.differing}
        differing = {p: one for p, one in self._planned.items() if p in paths or one.number in numbers}
        if sharded := [path_text(path) for path, planned in differing.items() if _mesh(planned.signature)]:
            raise Error(
                f"Ranks on different meshes have different values for {listed(sharded)}, so {self._name} "
                "was not saved.",
                remedy="Give different tensors different keys. For the optimizers of a pipeline's stages, "
                "get_state_dict does so, with flatten_optimizer_state_dict=True.",
            )
        warnings = self._output.commit()
        if differing:
            warnings.append(
                f"The ranks have different values for {listed([path_text(path) for path in differing])}, and "
                f"{self._name} holds only those of the first rank that has each. To keep every rank's, put "
                'the rank in the key, as in {"rng": {rank: torch.get_rng_state()}}.'
            )
        return warnings


def _mesh(signature: Signature) -> tuple[int, ...]:
    return signature.sharding.ranks if isinstance(signature, Array) and signature.sharding else ()


def _is_partial(signature: Signature) -> bool:
    return isinstance(signature, Array) and signature.sharding is not None and signature.sharding.is_partial


def _is_copy(found: Signature, stored: Signature) -> bool:
    """True for the same kind of DTensor on another mesh, as with tensor parallelism under DDP."""
    if not (isinstance(found, Array) and isinstance(stored, Array) and found.sharding and stored.sharding):
        return False
    alike = (found.dtype, found.shape, found.sharding.axes) == (
        stored.dtype,
        stored.shape,
        stored.sharding.axes,
    )
    return alike and set(found.sharding.ranks).isdisjoint(stored.sharding.ranks)


def _described(signature: Signature) -> str:
    if not isinstance(signature, Array):
        return "no tensor"
    kind = f"{signature.dtype} {list(signature.shape)}"
    if signature.sharding is None:
        return f"a plain {kind}"
    axes = sorted(signature.sharding.axes)
    placements = [
        f"Shard({a.dim})" if a.dim >= 0 else "Partial" if a.reduction else "Replicate" for a in axes
    ]
    ranks = listed([str(rank) for rank in signature.sharding.ranks])
    return f"a {kind} with [{', '.join(placements)}] over ranks {ranks}"


def _reduced(shard: Shard) -> torch.Tensor:
    """Returns the local values, once a Partial placement's pending reduction has been made on a copy."""
    if shard.sharding is None or not shard.sharding.is_partial:
        return shard.local
    from torch.distributed.tensor import Replicate

    placements: list[Any] = [Replicate() if one.is_partial() else one for one in shard.tensor.placements]
    return compat.local_tensor(shard.tensor.redistribute(placements=placements))
