"""Implements `save`, which captures a live object as a document, edits that and then writes it."""

from tensorferry._arguments import Selectors
from tensorferry._device_map import MapLocation
from tensorferry._io import pending
from tensorferry._io.files import File, check_output, write_document
from tensorferry._saving.capture import capture


def save(
    obj: object,
    f: File,
    *,
    drop: Selectors = (),
    map_location: MapLocation = None,
    durable: bool = True,
    pickle_protocol: int = 2,
) -> None:
    """Writes what `torch.save` would, atomically: a path holds its old content or the whole new one.

    Args:
        obj: Anything that `torch.save` takes. It is not changed.
        f: A path or a binary file object. A name that ends in `.safetensors` gives safetensors.
        drop: Selectors of what to leave out. What they select need not be picklable.
        map_location: Changes the devices that the file records. No tensor moves.
        durable: Return only once the file would survive a power cut.
        pickle_protocol: The protocol that objects are asked to pickle for. The file's own is always 2.
    """
    check_output(f)
    pending.wait_for(f)
    write_document(capture(obj, drop, map_location, pickle_protocol), f, durable=durable)
