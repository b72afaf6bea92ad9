"""Implements `save_async`, which takes a snapshot and then writes it on a background thread.

`_io.pending` runs the saves in order, and explains why a signal handler can always save too.
"""

import logging
import os
from collections.abc import Callable
from concurrent.futures import Future

from tensorferry import _core
from tensorferry._arguments import Selectors
from tensorferry._device_map import MapLocation
from tensorferry._io import pending
from tensorferry._io.files import File, Resolved, anchored, check_output, display_name, write_document
from tensorferry._saving.capture import capture
from tensorferry._system import after_fork_in_child

_MAX_SNAPSHOTS = 2
"""One snapshot is written while the next waits. Further saves block, or a slow disk would fill the memory."""

_idle_buffers: list[_core.SnapshotBuffer] = []

after_fork_in_child(_idle_buffers.clear)


def save_async(
    obj: object, f: File, *, drop: Selectors = (), map_location: MapLocation = None
) -> Future[None]:
    """Saves as `ferry.save` does, but in the background, and returns a future.

    It first copies the data to host memory, so later changes to `obj` cannot reach the file. Saves complete
    in the order of their calls, and pending ones finish at exit. A failed write is raised by the future's
    `result()`, and also logged to the logger "tensorferry" in case nobody calls that.
    """
    check_output(f)
    target = anchored(f)
    pending.wait_for_all(but=_MAX_SNAPSHOTS - 1)
    document = capture(obj, drop, map_location)
    try:
        buffer = _idle_buffers.pop()
    except IndexError:
        buffer = _core.SnapshotBuffer()
    buffer.take(document)

    def write() -> None:
        try:
            write_document(document, target, durable=True)
        finally:
            buffer.mark_reclaimable()
            _idle_buffers[:] = [buffer]

    return after_pending_saves(write, target)


def after_pending_saves(work: Callable[[], None], f: Resolved) -> Future[None]:
    """Runs `work` on the file `f` in the background, after all the saves that are now pending."""
    name = os.fsdecode(display_name(f))

    def log(error: BaseException) -> None:
        logging.getLogger("tensorferry").error("The background save to %s failed: %s", name, error)

    return pending.submit(work, f, log)
