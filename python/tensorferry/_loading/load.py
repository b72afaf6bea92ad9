"""Implements `load`, which opens a checkpoint, edits it and then builds its objects."""

import codecs
import contextlib
import pickle
from collections.abc import Mapping
from typing import Any, Literal

from tensorferry import _core
from tensorferry._arguments import Selectors, check_root, selector_list, selector_pairs
from tensorferry._device_map import Device, DeviceMap, MapLocation, device_tag
from tensorferry._errors import ArgumentError, Error, UnsafeFileError, warn
from tensorferry._io import pending
from tensorferry._io.files import File, is_path, local_file, opened
from tensorferry._loading import shared_mapping
from tensorferry._loading.materialise import Options, materialise
from tensorferry._torch import serialization
from tensorferry._torch.dtensors import own_rank
from tensorferry._torch.serialization import FORCE_NO_WEIGHTS_ONLY, FORCE_WEIGHTS_ONLY

_UNPICKLER_ARGUMENTS = ("errors", "fix_imports", "buffers")


def load(
    f: File,
    map_location: MapLocation = None,
    pickle_module: Any = None,
    *,
    keep: Selectors = (),
    drop: Selectors = (),
    root: str | None = None,
    place: Mapping[str, Device] | None = None,
    unknown: Literal["error", "placeholder"] = "error",
    mmap: bool | None = None,
    verify: bool = True,
    weights_only: bool | None = None,
    encoding: str = "utf-8",
    **pickle_load_args: Any,
) -> Any:
    """Returns what `torch.load` would, with checksums verified and without running the file's code.

    Args:
        f: A path, a URL or a binary file object. It may have any supported format except a TorchScript or
            `.pt2` program.
        map_location: A device, a dict of devices, a function of a storage and its saved device, or "auto".
        pickle_module: A module to unpickle with, such as dill. It implies `weights_only=False`.
        keep: Selectors. If any are given, only what they select is loaded.
        drop: Selectors of what to leave out.
        root: The path of the value to return in place of the whole checkpoint.
        place: A dict from selectors to devices. It takes precedence over `map_location`.
        unknown: With "placeholder", an untrusted class gives a `Placeholder` and not an error.
        mmap: If True, CPU tensors are memory-mapped from the file. With `verify=False`, their data is then
            read on first use.
        verify: If True, the checksums of all data that is loaded are checked.
        weights_only: False imports and calls whatever the file names. Use it only on files that you trust.
        encoding: The encoding of the strings in a file from Python 2.
        **pickle_load_args: Further arguments of the unpickler, which need `weights_only=False`.
    """
    if unknown not in ("error", "placeholder"):
        raise ArgumentError(f"unknown={unknown!r} is not an option.", remedy="Pass 'error' or 'placeholder'.")
    imports = _imports(weights_only, pickle_module, unknown)
    has_own_unpickler = _has_own_unpickler(pickle_module, pickle_load_args, imports)
    check_root(root)
    _check_encoding(encoding)
    kept, dropped = selector_list(keep), selector_list(drop)
    places = selector_pairs("place", place, "{'encoder': 'cpu'}")
    selects = bool(kept or dropped or places) or root is not None
    if has_own_unpickler and selects:
        raise ArgumentError(
            "keep=, drop=, root= and place= cannot be combined with pickle_module or its arguments.",
            remedy="Load the whole file, and pick from the result.",
        )
    device_map = map_location if isinstance(map_location, DeviceMap) else DeviceMap(map_location)
    maps = serialization.maps_by_default() if mmap is None else bool(mmap)
    pending.wait_for(f)
    if not has_own_unpickler:
        with contextlib.suppress(_NeedsUnpicklerError), opened(f) as document:
            if imports and document.holds_code_from_dill():
                _leave_to_unpickler(document, selects)
            if serialization.assumes_big_endian():
                document.assume_big_endian()
            saved = document.devices()
            rules = [(selector, device_tag(device, saved)) for selector, device in places]
            if selects or not (
                map_location is None or (isinstance(map_location, str) and saved == [map_location])
            ):
                native = device_map._native(saved)
                warn(document.edit(keep=kept, drop=dropped, place=rules, map=native, root=root).warnings)
            if unknown == "error":
                _check_rank_parts(document, imports)
            if maps and serialization.shares_mappings():
                shared_mapping.record(f)
            options = Options(
                "import" if imports else unknown,
                maps,
                verify,
                encoding,
                data=_data_wanted(),
                may_have_changed=lambda: (
                    (maps and serialization.shares_mappings()) or shared_mapping.is_recorded(f)
                ),
            )
            try:
                function = device_map if device_map._is_function else None
                return materialise(document, saved, options, function, last_use=True)
            except UnsafeFileError as error:
                if weights_only is not None and not weights_only and not imports:
                    error.add_note(f"weights_only=False has no effect while {FORCE_WEIGHTS_ONLY} is set.")
                raise
    with local_file(f) as local:
        if verify and _data_wanted() == "read":
            _verify(local)
        return serialization.stock_load(
            local,
            device_map._for_pytorch(),
            pickle_module,
            weights_only=False,
            mmap=mmap if is_path(local) else False,
            encoding=encoding,
            **pickle_load_args,
        )


def _check_rank_parts(document: _core.Document, imports: bool) -> None:
    """Another rank's shards are refused. With `weights_only=False` they load, as they do in PyTorch."""
    try:
        _core.refuse_rank_parts(document, own_rank())
    except Error as error:
        if not imports:
            raise
        warn([f"{error.cause} To save the whole state, call tensorferry.distributed.save on every rank."])


def _imports(weights_only: bool | None, pickle_module: object, unknown: str) -> bool:
    """Decides as PyTorch does whether the file may import and call what it names."""
    forbids, allows = serialization.is_set(FORCE_WEIGHTS_ONLY), serialization.is_set(FORCE_NO_WEIGHTS_ONLY)
    if forbids and allows:
        raise ArgumentError(
            f"{FORCE_WEIGHTS_ONLY} and {FORCE_NO_WEIGHTS_ONLY} contradict each other.", remedy="Unset one."
        )
    imports = pickle_module is not None if weights_only is None else not weights_only
    if imports and unknown == "placeholder":
        raise ArgumentError(
            "weights_only=False imports every class, and unknown='placeholder' imports none.",
            remedy="Pass one of them.",
        )
    if pickle_module is not None and (forbids or not imports):
        raise ArgumentError(
            "A pickle_module runs whatever the file names, which weights_only rules out.",
            remedy=f"Leave it out. If you trust the file, unset {FORCE_WEIGHTS_ONLY}."
            if forbids
            else "Leave it out. If you trust the file, pass weights_only=False.",
        )
    if allows and weights_only is None and not imports and unknown == "error":
        warn([f"{FORCE_NO_WEIGHTS_ONLY} is forcing weights_only=False, so the file's code is run."])
        return True
    return imports and not forbids


def _has_own_unpickler(pickle_module: object, arguments: dict[str, Any], imports: bool) -> bool:
    """True if the caller has chosen how the file's own bytes are unpickled, which only PyTorch does."""
    if pickle_module is not None and pickle_module is not pickle:
        return True
    for name in arguments:
        if name not in _UNPICKLER_ARGUMENTS:
            raise TypeError(f"load() got an unexpected keyword argument {name!r}")
        if not imports:
            raise ArgumentError(
                f"{name}= is an argument of Python's unpickler, which runs whatever the file names.",
                remedy="Leave it out. If you trust the file, pass weights_only=False.",
            )
    return bool(arguments)


class _NeedsUnpicklerError(Exception):
    """Leaves the block of `opened`, so that a file object goes back to the checkpoint's start."""


def _leave_to_unpickler(document: _core.Document, selects: bool) -> None:
    """dill finishes functions and classes with calls whose results it discards, which a graph lacks."""
    if not selects and document.format in ("torch-zip", "torch-legacy"):
        raise _NeedsUnpicklerError
    warn([f"dill wrote {document.name}, so its functions and classes may be incomplete."])


def _verify(f: File) -> None:
    """Checks the checksums of a file that PyTorch is about to load. The engine may fail to open it."""
    is_open = False
    try:
        with contextlib.suppress(_NeedsUnpicklerError), opened(f) as document:
            is_open = True
            document.require_intact()
            raise _NeedsUnpicklerError
    except Error as error:
        if is_open:
            raise
        warn([f"The checksums were not checked, because {error.cause}"])


def _data_wanted() -> Literal["read", "skip", "fake"]:
    return "fake" if serialization.in_fake_mode() else "skip" if serialization.skips_data() else "read"


def _check_encoding(encoding: str) -> None:
    try:
        codecs.lookup("ascii" if encoding == "bytes" else encoding)
    except (LookupError, TypeError):
        raise ArgumentError(
            f"encoding={encoding!r} is not an encoding.",
            remedy="Pass one such as 'utf-8' or 'latin1', or 'bytes'.",
        ) from None
