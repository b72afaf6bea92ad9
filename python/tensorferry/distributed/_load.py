"""Implements `load`, in five steps: open, match, judge, fill and verify, and set the other values."""

import contextlib
import functools
import operator
import os
from collections.abc import Hashable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from tensorferry import _core
from tensorferry._arguments import check_root
from tensorferry._errors import Error, UnsafeFileError, warn
from tensorferry._io import pending
from tensorferry._io.files import File, display_name, opened
from tensorferry._loading.empty_weights import real_weights
from tensorferry._loading.load_into import KeyReport
from tensorferry._loading.materialise import Options, materialise
from tensorferry._loading.module_memory import advice_for_meta, left_on_meta, with_data
from tensorferry._loading.shards import ShardStreams, shard_device
from tensorferry._torch.dtensors import ShardFinder
from tensorferry.distributed._match import Extra, Match, rooted_at
from tensorferry.distributed._ranks import Ranks
from tensorferry.distributed._state import holds_live_values, is_streamed, listed, path_text


def load(
    state: object,
    f: File,
    *,
    root: str | None = None,
    strict: bool = True,
    group: "dist.ProcessGroup | None" = None,
) -> KeyReport:
    """Fills the state in place from a file in any format, of which each rank reads only its own shards.

    Every rank of the group calls this, and if one fails, they all raise. Keys and shapes are checked before
    anything changes. The ranks verify the checksums together, once they have filled the tensors.

    Args:
        state: Dicts, lists and tuples of DTensors, tensors, other values and objects with a
            `load_state_dict`, such as modules and optimizers. A tensor on `meta` gets its memory here.
        f: A path, a URL or a binary file object.
        root: The path within the file that `state` stands for, such as "model".
        strict: False allows missing keys, and unexpected ones in a module or an optimizer.
        group: The process group, if it is not the default one. It has to include every DTensor's mesh.

    Returns:
        A report of the paths that the file lacks, and of the file's keys that no rank has loaded.
    """
    name = os.fsdecode(display_name(f))
    ranks = Ranks(group, f"loading {name}", "The state may be partly loaded.")
    with contextlib.ExitStack() as stack, torch.no_grad(), real_weights():
        loading = _Loading(name, strict)

        def open_file() -> int:
            if not isinstance(state, dict | list) and not holds_live_values(state):
                raise TypeError(
                    f"load takes a state to fill and then a file, not {type(state).__name__} first."
                )
            check_root(root)
            pending.wait_for(f)
            return loading.open(stack.enter_context(opened(f)), root)

        # A state_dict() may be a collective, which no rank may enter while another cannot open the file.
        ranks.step(open_file, lambda contents: _require_same_file(contents, ranks, name))
        asked = ranks.step(lambda: loading.match(state), lambda bits: functools.reduce(operator.or_, bits))
        ranks.together(lambda: loading.judge(asked))
        ranks.step(loading.fill, loading.verify)
        ranks.together(loading.finish)
    warn(loading.warnings())
    return loading.report


def _require_same_file(contents: list[int], ranks: Ranks, name: str) -> None:
    for rank, content in zip(ranks.members, contents, strict=True):
        if content != contents[0]:
            raise Error(
                f"What rank {ranks.own} finds in {name} is not what rank {rank} has opened.",
                remedy="Give every rank the same file, and wait until no save is replacing it.",
            )


class _Loading:
    """One rank's side of a load. Its methods are the steps, in their order."""

    _document: _core.Document
    _match: Match
    _streams: ShardStreams
    _skipped: list[Extra]
    report: KeyReport

    def __init__(self, name: str, strict: bool) -> None:
        self._name, self._strict = name, strict

    def open(self, document: _core.Document, root: str | None) -> int:
        """Returns a number for the file's content."""
        content, tree = _core.content_number(document), _core.FileTree(document)
        warn(document.edit(root=root).warnings)
        if tree.is_model:
            warn(document.edit(state_dict=True).warnings)
        _core.refuse_rank_parts(document, None)
        _core.unwrap_whole_dtensors(document)
        self._document = document
        return content

    def match(self, state: object) -> int:
        """Returns the set of nodes that this rank loads, as bits."""
        self._match = Match(self._document, state, self._strict)
        bits = bytearray(max(self._match.asked) // 8 + 1)
        for node in self._match.asked:
            bits[node // 8] |= 1 << node % 8
        return int.from_bytes(bits, "little")

    def judge(self, asked: int) -> None:
        """Raises unless the file fits. Another rank may want what this one lacks, as in a pipeline."""
        match = self._match
        self._skipped = [extra for extra in match.extras if not asked >> extra.node & 1]
        unused = [extra.path for extra in self._skipped]
        unused += [(*path, key) for path, left_out in match.left_out.items() for key in left_out.unexpected]
        self.report = KeyReport(self._missing(), list(map(path_text, unused)))
        unexpected = [extra for extra in self._skipped if extra.within in ("module", "optimizer")]
        if match.problems or (self._strict and (self.report.missing_keys or unexpected)):
            raise self._misfit(unexpected)
        self._streams = ShardStreams(match.targets, functools.partial(_core.ShardReader, self._document))
        if match.wanted:
            match.built = self._build(match.wanted)

    def _missing(self) -> list[str]:
        """A tensor that is tied to one with a value is not missing, nor is BatchNorm's counter."""
        finder, missing = ShardFinder(), self._match.missing
        filled = {finder.find(t.tensor, t.key).identity for t in self._match.targets} if missing else set()
        return [
            path_text(path)
            for path, value in missing
            if not (is_streamed(value) and finder.find(value, path_text(path)).identity in filled)
            and not _core.is_batch_counter(str(path[-1]))
        ]

    def _misfit(self, unexpected: list[Extra]) -> Error:
        sections = {"Wrong shapes or types": list(self._match.problems.values())}
        if self._strict:
            sections["Missing from the file"] = self.report.missing_keys
            sections["Not in the state"] = [path_text(extra.path) for extra in unexpected]
        lines = []
        for title, found in sections.items():
            lines += [f"{title} ({len(found)}):", *(f"  {line}" for line in found)] if found else []
        remedy = "\n".join([*lines, *self._advice(unexpected)])
        return Error(f"{self._name} does not fit the state, which is unchanged.", remedy=remedy)

    def _advice(self, unexpected: list[Extra]) -> Iterator[str]:
        match = self._match
        paths = [*match.problems, *(path for path, _ in match.missing), *(one.path for one in self._skipped)]
        if any(path and str(path[-1]).endswith(_core.FINGERPRINTS_KEY) for path in paths):
            yield (
                "The file and the state do not leave out the same frozen weights. Give the module its "
                "pretrained weights, call ferry.exclude_frozen on it, and pass the module itself in place "
                "of its state dict."
            )
        elif match.problems:
            yield "Build the state with the sizes that it had when the file was saved."
        elif any(extra.within == "optimizer" for extra in unexpected):
            yield (
                "An optimizer that has taken no step has no state to fill, and its state_dict() has other "
                "keys than get_state_dict gives. Pass the optimizer itself, which takes either kind."
            )
        else:
            if not match.targets:
                if keys := listed([path_text(extra.path) for extra in self._skipped if len(extra.path) == 1]):
                    yield f"The file has {keys}. If the state is under one of them, name it with root=."
                yield "If DDP or torch.compile wraps the module, pass the module inside."
            yield "Pass strict=False to load only the keys that both have."

    def _build(self, wanted: dict[str, int]) -> Any:
        document, tree = self._document, _core.FileTree(self._document)
        try:
            with rooted_at(tree, tree.add_dict(list(wanted), list(wanted.values()))):
                document.set_devices(dict.fromkeys(document.storage_devices(movable=True), "cpu"))
                return materialise(document, [], Options())
        except UnsafeFileError as error:
            error.add_note(
                "Those arguments are ferry.load's. Here, allow the classes or leave out those keys."
            )
            raise

    def fill(self) -> bytes:
        self._allocate()
        self._streams.fill()
        return self._streams.reader.report()

    def _allocate(self) -> None:
        """Gives memory to the tensors on meta. Each stays the same object, so optimizers and ties hold."""
        match, finder = self._match, ShardFinder()
        device = shard_device(target.tensor for target in match.targets) or "cpu"
        tensors = [target.tensor for target in match.targets]
        tensors += [
            value for _, value in match.missing if isinstance(value, torch.Tensor) and is_streamed(value)
        ]
        on_meta = {id(t): (t, finder.find(t, "a tensor").identity) for t in tensors if t.is_meta}
        filled = {on_meta[id(target.tensor)][1] for target in match.targets if target.tensor.is_meta}
        memory: dict[Hashable, torch.Tensor] = {}
        replaced = []  # They are kept so that the identities of their storages are not used again.
        for tensor, identity in on_meta.values():
            if identity in filled:
                if identity not in memory:
                    home = match.homes.get(id(tensor))
                    place = device if home is None or home.is_meta else home.device
                    memory[identity] = torch.empty_like(tensor, device=place)
                replaced.append(with_data(tensor, memory[identity].detach()))
                vars(replaced[-1]).update(vars(tensor))
                torch.utils.swap_tensors(tensor, replaced[-1])  # type: ignore[no-untyped-call]

    def verify(self, reports: list[bytes]) -> None:
        try:
            _core.check_shard_reports(self._document, reports)
        except Error as error:
            raise type(error)(
                f"{error.cause} The state's tensors have been overwritten, so do not use them.",
                remedy=error.remedy,
            ) from None

    def finish(self) -> None:
        self._match.finish()

    def warnings(self) -> Iterator[str]:
        if not self._match.targets and holds_live_values([value for _, value in self._match.missing]):
            yield f"{self._name} has none of the state's tensors. Use strict=True to see why."
        if self._strict and (skipped := [path_text(e.path) for e in self._skipped if e.within == "dict"]):
            yield (
                f"No rank has loaded {listed(skipped)} of {self._name}. Add those keys to the state, or pass "
                "strict=False if that is intended."
            )
        for path, module in self._match.modules.items():
            if names := left_on_meta(module):
                yield (
                    f"{self._name} has no values for {listed(names)} of {path_text(path)}, still on meta. "
                    + advice_for_meta(module, names, self._match.left_out[path].keys)
                )
