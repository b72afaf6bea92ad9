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

    Use the result in a `with` statement, or call its `close` when you are done.

    Args:
        f: A path, a folder, an index of shards, a URL, or a binary file object, which has to stay open.
    """
    pending.wait_for(f)
    with opened(f, lasting=True) as document:
        return Checkpoint(document, f if hasattr(f, "read") else None)


class Checkpoint:
    """Represents a checkpoint that `ferry.open` has opened. You can browse, edit, compare and save it.

    Its structure is in memory, and its tensor data is read only when it is needed. Index it by path, as in
    `checkpoint["state_dict/fc.weight"]`, to get an `Item`.

    Methods that read tensor data take a function `progress`. It is called now and then with the bytes done
    and the bytes in all, and may raise an exception to cancel the work.
    """

    __module__ = "tensorferry"

    def __init__(self, document: _core.Document, stream: object = None) -> None:
        if not isinstance(document, _core.Document):
            raise TypeError("A Checkpoint is made by ferry.open(f).")
        self._open_document: _core.Document | None = document
        self._name, self._stream = document.name, stream

    @property
    def name(self) -> str:
        """This is the name that error messages use for the checkpoint."""
        return self._name

    @property
    def format(self) -> str:
        """This is the input's format, as `ferry ls --json` prints it."""
        return self._document.format

    @property
    def is_sharded(self) -> bool:
        """This is True if the input is an index or a folder, with its data in other files."""
        return self._document.is_sharded

    @property
    def warnings(self) -> list[str]:
        """There is a sentence here for each problem that is not an error.

        They name parts of the input that were skipped, and values that a cast has turned into infinities in
        the data that was read so far.
        """
        return self._document.warnings()

    @property
    def root(self) -> Item:
        """This is the top-level value that was saved, which is usually a dict."""
        return Item(self._document.root())

    def inventory(self, selectors: Selectors = ()) -> Inventory:
        """Lists the tensors that the selectors select, or all of them, as `ferry ls` does."""
        with new_warnings(self._document):
            return Inventory(self._document.inventory(selector_list(selectors)))

    def statistics(self, selectors: Selectors = (), *, progress: Progress = None) -> Inventory:
        """Lists tensors as `inventory` does, and reads their data to fill in `TensorRow.statistics`."""
        with new_warnings(self._document):
            return Inventory(self._document.statistics(selector_list(selectors), progress))

    def tree(self, selectors: Selectors = (), *, depth: int | None = None, all: bool = False) -> Tree:
        """Lists all values, tensors or not, with the size of each subtree, as `ferry show` does.

        Args:
            selectors: If any are given, the tree starts at what they select.
            depth: The number of levels. By default it goes as deep as about a hundred rows allow.
            all: If True, long containers are listed in full, and `depth` has no default limit.
        """
        with new_warnings(self._document):
            return Tree(
                self._document.tree(selector_list(selectors), optional_count("depth", depth), bool(all))
            )

    def devices(self) -> list[str]:
        """Returns the devices that its tensors and stored `torch.device` values name, sorted."""
        return self._document.devices()

    def device_report(self) -> DeviceReport:
        """Reports what is on which device, what is out of place and how to fix it, like `ferry devices`."""
        with new_warnings(self._document):
            return self._document.device_report()._with_tensors(self._document.inventory())

    def save_html(self, f: File) -> DeviceReport:
        """Writes the page of `ferry devices --html` to a path or a URL, and returns the report that it shows.

        The write is atomic. It never replaces the input. It replaces another file that is not empty only if
        the name ends in `.html` or `.htm`.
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
        """Changes the checkpoint in memory, as `ferry edit` does. Call `save` to write the result.

        `set` applies first, and `untie` before anything moves or is cast. The rest apply in the order below.
        Selectors and paths name values as they were before any was removed or renamed. A device or a dtype is
        a string or PyTorch's own object. After a failure the checkpoint is unchanged.

        Args:
            keep: Selectors. If any are given, only what they select remains.
            drop: Selectors of what to remove.
            place: A dict from selectors to the devices for what they select. It takes precedence over `map`.
            map: One device for every tensor, or a dict from saved devices to new ones.
            cast: The dtype for floating-point tensors: float64, float32, float16 or bfloat16. A dict gives a
                dtype to each selector, and a later one wins, as in `{"**": "bfloat16", "**/*.bias":
                "float32"}`.
            compact: If True, each storage is cut down to the part that its tensors use.
            rename: A dict from selectors to the new name of their last key or dotted prefix. A `*` in the new
                name stands for what the `*` in the old one matched.
            strip_prefix: Text to cut from the start of the keys of tensors, such as "module.".
            root: The path of the value that becomes the whole checkpoint.
            state_dict: If True, a program or a whole pickled module is replaced by its `state_dict()`.
                `strip_prefix` then applies to the keys of the result.
            set: A dict from paths to their new values, which JSON has to be able to hold. The path
                `<metadata>/KEY` names an entry of the safetensors metadata.
            map_strings: If True, strings such as "cuda:3" and types such as `torch.cuda.FloatTensor` change
                along with the devices that they name.
            untie: If True, tensors that share a storage each get their own.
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
        """Puts back, in memory, the weights that `ferry.exclude_frozen` left out, and returns their paths.

        The file holds a fingerprint of each such weight. This looks in the `pretrained` files for the tensor
        with that fingerprint, under any name and perhaps after a cast. If one is not found, it raises an
        error and the checkpoint is unchanged.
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
            format: The format to write. By default a name that ends in `.safetensors` gives safetensors.
                Otherwise a joblib file stays one, unless the name has a torch ending such as `.pt`, and
                anything else becomes a torch file.
            durable: If True, the call returns only once the file would survive a power cut.
            max_shard_size: If given, shards of at most this size, such as "2GB", are written into the folder
                `f`.
            dry_run: If True, the output is planned, checked and reported, but not written.
            progress: A function that is called with the bytes done and the bytes in all.
            reflink: If True, large unchanged storages share their blocks on disk with the input, where the
                file system can do that. They are not verified, but keep their checksums.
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
            no_strays: If True, no tensor may be on another device than the weights that it belongs with.
            finite: If True, no tensor or numpy array may hold a NaN or an infinity.
            weights_only: If True, stock `torch.load(weights_only=True)` has to accept the file. After an
                edit, that is the torch file that `save` would write.
            ignore: Selectors of what is exempt from `only`, `no_strays` and `finite`.
            progress: A function that is called with the bytes done and the bytes in all.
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
        """Compares this checkpoint with another, as `ferry diff` does.

        The result calls this checkpoint `a` and the other `b`. As in `torch.isclose`, a number differs if
        `abs(a - b) > atol + rtol * abs(b)`.

        Args:
            other: An open checkpoint or a file, in any format.
            selectors: If any are given, only what they select is compared.
            atol: The absolute tolerance.
            rtol: The relative tolerance.
            progress: A function that is called with the bytes done and the bytes in all.
            root_a: The path of the part of this checkpoint to compare, such as "state_dict". The selectors
                and the paths of the result start there.
            root_b: The path of the part of `other` to compare.
        """
        check_root(root_a)
        check_root(root_b)
        b = other if isinstance(other, Checkpoint) else open(other)
        return self._document.diff(
            b._document, selector_list(selectors), atol, rtol, progress, root_a, root_b
        )

    def close(self) -> None:
        """Closes the input. An `Item` that still exists keeps it open until that item is gone."""
        self._open_document = self._stream = None

    @property
    def _document(self) -> _core.Document:
        if self._open_document is None:
            raise ArgumentError(f"{self._name} is closed.", remedy="Open it again.")
        return self._open_document

    def __reduce__(self) -> NoReturn:
        raise TypeError("An open Checkpoint cannot be copied or pickled. Open the file again.")

    def __enter__(self) -> Self:
        """Returns the checkpoint, for use in a `with` statement."""
        return self

    def __exit__(self, *_: object) -> None:
        """Closes the checkpoint."""
        self.close()

    def __getitem__(self, path: str | int) -> Item:
        """Returns the item at a path, or at a position of the top-level list."""
        return self.root[path]

    def __contains__(self, path: str | int) -> bool:
        """Returns True if there is an item at this path."""
        return path in self.root

    def __iter__(self) -> Iterator[Item]:
        """Iterates over the items that the top-level value holds."""
        return iter(self.root)

    def __repr__(self) -> str:
        return f"<Checkpoint {self._name}: {'closed' if self._open_document is None else self.format}>"
