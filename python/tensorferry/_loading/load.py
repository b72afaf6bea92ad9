"""Implements `load`, which opens a checkpoint, edits it and then builds its objects."""

import codecs
import os
from collections.abc import Mapping
from typing import Any, Literal

from tensorferry._arguments import Selectors, check_root, selector_list, selector_pairs
from tensorferry._device_map import Device, DeviceMap, MapLocation, device_tag
from tensorferry._errors import ArgumentError, UnsafeFileError, warn
from tensorferry._io import pending
from tensorferry._io.files import File, opened
from tensorferry._loading.materialise import Options, materialise

_FORBID_IMPORTS = "TORCH_FORCE_WEIGHTS_ONLY_LOAD"


def load(
    f: File,
    map_location: MapLocation = None,
    *,
    keep: Selectors = (),
    drop: Selectors = (),
    root: str | None = None,
    place: Mapping[str, Device] | None = None,
    unknown: Literal["error", "placeholder"] = "error",
    mmap: bool | None = False,
    verify: bool = True,
    weights_only: bool | None = True,
    encoding: str = "utf-8",
) -> Any:
    """Returns what `torch.load` would, with checksums verified and without running the file's code.

    Args:
        f: A path or a binary file object, in any format that holds data.
        map_location: A device, a dict of devices, a function of a storage and its saved device, or "auto".
        keep: Selectors. If any are given, only what they select is loaded.
        drop: Selectors of what to leave out.
        root: The path to return in place of the whole checkpoint.
        place: A dict from selectors to devices. It wins over `map_location`.
        unknown: With "placeholder", an untrusted class gives a `Placeholder` and not an error.
        mmap: Map CPU tensors from the file. With `verify=False`, their data is then read on first use.
        verify: Check the checksums of all data that is loaded.
        weights_only: False imports and calls whatever the file names. Use it only on files that you trust.
        encoding: The encoding of the strings in a file from Python 2.
    """
    if unknown not in ("error", "placeholder"):
        raise ArgumentError(f"unknown={unknown!r} is not an option.", remedy="Pass 'error' or 'placeholder'.")
    trusts_file = weights_only is not None and not weights_only
    if trusts_file and unknown == "placeholder":
        raise ArgumentError(
            "weights_only=False imports every class, and unknown='placeholder' imports none.",
            remedy="Pass one of them.",
        )
    check_root(root)
    _check_encoding(encoding)
    places = selector_pairs("place", place, "{'encoder': 'cpu'}")
    overruled = trusts_file and os.environ.get(_FORBID_IMPORTS, "").lower() in ("1", "y", "yes", "true")
    options = Options("import" if trusts_file and not overruled else unknown, bool(mmap), verify, encoding)
    device_map = DeviceMap(map_location)
    pending.wait_for(f)
    with opened(f) as document:
        saved = document.devices()
        rules = [(selector, device_tag(device, saved)) for selector, device in places]
        report = document.edit(
            keep=selector_list(keep),
            drop=selector_list(drop),
            place=rules,
            map=device_map._native(saved),
            root=root,
        )
        warn(report.warnings)
        try:
            return materialise(document, saved, options, device_map if device_map._is_function else None)
        except UnsafeFileError as error:
            if overruled:
                error.add_note(f"weights_only=False has no effect while {_FORBID_IMPORTS} is set.")
            raise


def _check_encoding(encoding: str) -> None:
    try:
        codecs.lookup("ascii" if encoding == "bytes" else encoding)
    except (LookupError, TypeError):
        raise ArgumentError(
            f"encoding={encoding!r} is not an encoding.",
            remedy="Pass one such as 'utf-8' or 'latin1', or 'bytes'.",
        ) from None
