"""Implements `save`, which captures a live object as a document, edits that and then writes it."""

import pickle
from typing import Any

from tensorferry._arguments import Selectors, selector_list
from tensorferry._device_map import MapLocation
from tensorferry._errors import ArgumentError
from tensorferry._io import pending
from tensorferry._io.files import File, check_output, in_place_if_empty, write_document
from tensorferry._saving import pytorch_writer
from tensorferry._saving.capture import capture


def save(
    obj: object,
    f: File,
    pickle_module: Any = None,
    pickle_protocol: int = 2,
    _use_new_zipfile_serialization: bool = True,
    _disable_byteorder_record: bool = False,
    *,
    drop: Selectors = (),
    map_location: MapLocation = None,
    durable: bool = True,
) -> None:
    """Writes what `torch.save` would, atomically: a path holds its old content or the whole new one.

    Args:
        obj: Anything that `torch.save` takes. It is not changed.
        f: A path, a URL or a binary file object. A name that ends in `.safetensors` gives safetensors.
        pickle_module: A module to pickle with in place of `pickle`, such as dill.
        pickle_protocol: The protocol that objects are asked to pickle for. The file itself uses protocol
            2, unless another argument needs PyTorch's own writer.
        _use_new_zipfile_serialization: False writes the format of PyTorch 1.5 and earlier.
        _disable_byteorder_record: This is passed on to PyTorch's writer.
        drop: Selectors of what to leave out. What they select need not be picklable.
        map_location: The devices that the file records, in any form that `ferry.load` takes. No tensor moves.
        durable: If True, the call returns only once the file would survive a power cut.
    """
    check_output(f)
    pending.wait_for(f)
    options = pytorch_writer.Options(
        pickle_module or pickle, pickle_protocol, _use_new_zipfile_serialization, _disable_byteorder_record
    )
    reason = options.reason_for_pytorch()
    if reason is None:
        document = capture(obj, drop, map_location, pickle_protocol)
        with in_place_if_empty(f, only_if_open=True) as target:
            write_document(document, target, durable=durable)
    elif selector_list(drop) or map_location is not None or pytorch_writer.names_safetensors(f):
        raise ArgumentError(
            f"{reason} needs PyTorch's own writer, which has no drop=, map_location= or safetensors.",
            remedy="Leave out one or the other.",
        )
    else:
        with in_place_if_empty(f, only_if_open=True) as target:
            pytorch_writer.write(obj, target, options, durable=durable)
