"""`ferry.open`: the engine's checkpoint, with the verbs of the command. Nothing here imports PyTorch."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Literal, NoReturn, Self, TypeAlias

from tensorferry import _core
from tensorferry._arguments import (
    Selectors,
    byte_size,
    check_root,
    json_text,
    optional_count,
    selector_list,
    selector_pairs,
)
from tensorferry._errors import ArgumentError, warn
from tensorferry._inventory import Inventory
from tensorferry._io import pending
from tensorferry._io.files import File, check_output, new_warnings, opened, write_document, write_page
from tensorferry._item import Item
from tensorferry._reports import CheckReport, DeviceReport, Diff, EditReport, SaveReport, VerifyReport
from tensorferry._tree import Tree

Progress: TypeAlias = Callable[[int, int], object] | None


def open(f: File) -> "Checkpoint":
    """Opens a checkpoint of any format without reading its tensor data. Nothing in it is ever run.

    Args:
        f: A path, a folder, an index of shards, a URL, or a binary file object, which has to stay open.
    """
    pending.wait_for(f)
    with opened(f, lasting=True) as document:
        return Checkpoint(document, f if hasattr(f, "read") else None)


class Checkpoint:
    """An open checkpoint: its structure is in memory, and its tensor data is read when it is needed.

    Index it by path, as in `checkpoint["state_dict/fc.weight"]`, for an `Item`. Each `progress` is called now
    and then with the bytes done and the bytes in all, and may raise to cancel.
    """

    __module__ = "tensorferry"

    def __init__(self, document: _core.Document, stream: object = None) -> None:
        if not isinstance(document, _core.Document):
            raise TypeError("A Checkpoint is made by ferry.open(f).")
        self._open_document: _core.Document | None = document
        self._name, self._stream = document.name, stream

    @property
    def name(self) -> str:
        """What messages call it."""
        return self._name

    @property
    def format(self) -> str:
        """The input's format, as `ferry ls --json` prints it."""
        return self._document.format

    @property
    def is_sharded(self) -> bool:
        """This is True if the input is an index or a folder, with its data in other files."""
        return self._document.is_sharded

    @property
    def warnings(self) -> list[str]:
        """Sentences on what was passed over in the input, and on overflows of a cast in the reads so far."""
        return self._document.warnings()

    @property
    def root(self) -> Item:
        """The object that was saved."""
        return Item(self._document.root())

    def inventory(self, selectors: Selectors = ()) -> Inventory:
        """Lists the tensors that the selectors select, or all of them, as `ferry ls` does."""
        with new_warnings(self._document):
            return Inventory(self._document.inventory(selector_list(selectors)))

    def statistics(self, selectors: Selectors = (), *, progress: Progress = None) -> Inventory:
        """Lists the same tensors, each with the `statistics` of its values, as `ferry ls --stats` does."""
        with new_warnings(self._document):
            return Inventory(self._document.statistics(selector_list(selectors), progress))

    def tree(self, selectors: Selectors = (), *, depth: int | None = None, all: bool = False) -> Tree:
        """Lists what it holds, tensors or not, with the size of each subtree, as `ferry show` does.

        Args:
            selectors: If any are given, the tree starts at what they select.
            depth: The number of levels. By default it goes as deep as about a hundred rows allow.
            all: Cut no container short, and set no default depth.
        """
        with new_warnings(self._document):
            return Tree(
                self._document.tree(selector_list(selectors), optional_count("depth", depth), bool(all))
            )

    def devices(self) -> list[str]:
        """Returns the devices that its tensors and stored `torch.device` values name, sorted."""
        return self._document.devices()

    def device_report(self) -> DeviceReport:
        """Says what is on which device, what is odd, and how to fix it, as `ferry devices` does."""
        with new_warnings(self._document):
            return self._document.device_report()._with_tensors(self._document.inventory())

    def save_html(self, f: File) -> DeviceReport:
        """Writes the page of `ferry devices --html` to a path or a URL, and returns the report that it shows.

        The write is atomic. It never replaces the input, nor another file with content unless the name ends
        in `.html` or `.htm`.
        """
        with new_warnings(self._document):
            return write_page(self._document, f)._with_tensors(self._document.inventory())

    def edit(
        self,
        *,
        keep: Selectors = (),
        drop: Selectors = (),
        place: Mapping[str, object] | None = None,
        map: object = None,
        cast: object = None,
        compact: bool = False,
        rename: Mapping[str, str] | None = None,
        strip_prefix: str | None = None,
        root: str | None = None,
        state_dict: bool = False,
        set: Mapping[str, object] | None = None,
        map_strings: bool = False,
        untie: bool = False,
    ) -> EditReport:
        """Changes the checkpoint in memory, as `ferry edit` does. After a failure it is unchanged.

        `set` applies first, and `untie` before anything moves or is cast. The rest apply in the order below,
        and all name the paths from before those. A device or a dtype is a string or PyTorch's own object.

        Args:
            keep: Selectors. If any are given, only what they select remains.
            drop: Selectors of what to remove.
            place: Selector to device. It wins over `map`.
            map: One device for every tensor, or a dict from saved devices to new ones.
            cast: The dtype for floats: float64, float32, float16 or bfloat16. A dict gives a dtype to each
                selector, and a later one wins, as in {"**": "bfloat16", "**/*.bias": "float32"}.
            compact: Cut storages down to what their views use.
            rename: Selector to the new name of its last key or dotted prefix. A `*` in the new name stands
                for what the `*` in the old one matched.
            strip_prefix: Text to cut from the start of the keys of tensors, such as "module.".
            root: The path that becomes the whole checkpoint.
            state_dict: Replace a program or a whole pickled module by its `state_dict()`.
                `strip_prefix` then applies to the keys of the result.
            set: Path to a value that JSON can hold. `<metadata>/KEY` names safetensors metadata.
            map_strings: Let strings such as "cuda:3", and types such as `torch.cuda.FloatTensor`, follow the
                move.
            untie: Give tensors that share memory each their own.
        """
        check_root(root)
        present = self.devices()

        def tag(device: object) -> str:
            return _core.parse_device(str(device), present)

        if callable(map) or map == "auto":
            raise ArgumentError(
                f"map={map!r} needs PyTorch, so only ferry.load takes it.",
                remedy="Pass a device, or a dict whose keys are among checkpoint.devices().",
            )
        if isinstance(map, Mapping):
            device_map = _core.Map.pairs([(tag(source), tag(target)) for source, target in map.items()])
        else:
            device_map = _core.Map() if map is None else _core.Map.to(tag(map))
        places = selector_pairs("place", place, "{'encoder': 'cpu'}")
        values = selector_pairs("set", set, "{'hyper_parameters/lr': 0.001}")
        casts = selector_pairs("cast", cast, "{'encoder': 'bfloat16'}") if isinstance(cast, Mapping) else []
        report = self._document.edit(
            keep=selector_list(keep),
            drop=selector_list(drop),
            place=[(selector, tag(device)) for selector, device in places],
            map=device_map,
            cast=None if cast is None or isinstance(cast, Mapping) else _core.parse_dtype(str(cast)),
            compact=bool(compact),
            rename=selector_pairs("rename", rename, "{'encoder': 'backbone'}"),
            strip_prefix=strip_prefix,
            root=root,
            state_dict=bool(state_dict),
            set=[(path, json_text(path, value)) for path, value in values],
            map_strings=bool(map_strings),
            cast_rules=[(selector, _core.parse_dtype(str(dtype))) for selector, dtype in casts],
            untie=bool(untie),
            review=True,
        )
        warn(report.warnings)
        return report

    def restore_frozen(self, *pretrained: "Checkpoint | File", progress: Progress = None) -> list[str]:
        """Puts back, in memory, the weights that `exclude_frozen` left out, and returns their paths.

        Each is the tensor of the `pretrained` files that has its fingerprint, under any name and perhaps
        after a cast. If one is not found, it raises and the checkpoint is unchanged.
        """
        sources = [source if isinstance(source, Checkpoint) else open(source) for source in pretrained]
        return self._document.restore_frozen([source._document for source in sources], progress)

    def save(
        self,
        f: File,
        *,
        format: Literal["torch", "safetensors", "pickle", "joblib"] | None = None,
        durable: bool = True,
        max_shard_size: int | str | None = None,
        dry_run: bool = False,
        progress: Progress = None,
        reflink: bool = False,
    ) -> SaveReport:
        """Writes the checkpoint, verifying the input's checksums. A path is replaced atomically.

        Args:
            f: A path, which may be the one that was opened, a URL or a binary file object.
            format: By default a name that ends in `.safetensors` gives safetensors. Otherwise joblib stays
                joblib, unless the name ends as torch files do, and anything else becomes torch.
            durable: Return only once the file would survive a power cut.
            max_shard_size: Write shards of at most this size, such as "2GB", into the folder `f`.
            dry_run: Plan the output, check that it could be written and report on it, but write nothing.
            progress: See the class.
            reflink: Share large unchanged storages with the input where the file system can. They are not
                verified, but keep their checksums.
        """
        if format not in (None, "torch", "safetensors", "pickle", "joblib"):
            raise ArgumentError(
                f"format={format!r} is not an output format.",
                remedy="Choose 'torch', 'safetensors', 'pickle' or 'joblib'.",
            )
        if f is self._stream:
            raise ArgumentError(
                f"{self._name} is the input, so writing to it would destroy data that is still needed.",
                remedy="Save to another file.",
            )
        check_output(f)
        pending.wait_for(f)
        return write_document(
            self._document,
            f,
            format=format,
            durable=bool(durable),
            max_shard_size=byte_size("max_shard_size", max_shard_size),
            dry_run=bool(dry_run),
            reflink=bool(reflink),
            progress=progress,
        )

    def verify(self, progress: Progress = None) -> VerifyReport:
        """Reads all tensor data of the input and reports every damaged piece, as `ferry verify` does."""
        return self._document.verify(progress)

    def check(
        self,
        *,
        only: object = (),
        no_strays: bool = False,
        finite: bool = False,
        weights_only: bool = False,
        ignore: Selectors = (),
        progress: Progress = None,
    ) -> CheckReport:
        """Verifies the checksums and applies the rules that are asked for, as `ferry check` does.

        Args:
            only: A device, or a list of them. No tensor or stored `torch.device` may name another.
            no_strays: No tensor may be away from the weights that it belongs with.
            finite: No tensor or numpy array may hold a NaN or an infinity.
            weights_only: Stock `torch.load(weights_only=True)` has to accept the file. After an edit, that is
                the torch file that `save` would write.
            ignore: Selectors of what is exempt from the first three rules.
            progress: See the class.
        """
        devices = only if isinstance(only, Iterable) and not isinstance(only, str) else [only]
        tags = [_core.parse_device(str(device), self.devices()) for device in devices]
        rules = bool(no_strays), bool(finite), bool(weights_only)
        return self._document.check(tags, *rules, selector_list(ignore), progress)

    def diff(
        self,
        other: "Checkpoint | File",
        selectors: Selectors = (),
        *,
        atol: float = 0.0,
        rtol: float = 0.0,
        progress: Progress = None,
        root_a: str | None = None,
        root_b: str | None = None,
    ) -> Diff:
        """Compares it, as `a`, with another checkpoint or file, as `ferry diff` does.

        A number differs if |a - b| > atol + rtol * |b|. With selectors, only what they select is compared.
        `root_a` and `root_b` choose a part of each side, such as "state_dict", at which all paths then start.
        """
        check_root(root_a)
        check_root(root_b)
        b = other if isinstance(other, Checkpoint) else open(other)
        return self._document.diff(
            b._document, selector_list(selectors), atol, rtol, progress, root_a, root_b
        )

    def close(self) -> None:
        """Lets go of the input. Items that are still alive keep it open until they are gone."""
        self._open_document = self._stream = None

    @property
    def _document(self) -> _core.Document:
        if self._open_document is None:
            raise ArgumentError(f"{self._name} is closed.", remedy="Open it again.")
        return self._open_document

    def __reduce__(self) -> NoReturn:
        raise TypeError("An open Checkpoint cannot be copied or pickled. Open the file again.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getitem__(self, path: str | int) -> Item:
        return self.root[path]

    def __contains__(self, path: str | int) -> bool:
        return path in self.root

    def __iter__(self) -> Iterator[Item]:
        return iter(self.root)

    def __repr__(self) -> str:
        return f"<Checkpoint {self._name}: {'closed' if self._open_document is None else self.format}>"
