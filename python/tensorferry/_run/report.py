"""Says at the end of a run which GPUs were simulated, and how much memory each needed.

Under a launcher the GPUs are used by child processes, which may be killed. So all the processes map one small
file, in which the backend keeps each peak up to date. Its first number is the count of simulated GPUs.
"""

import contextlib
import ctypes
import functools
import mmap
import os
import tempfile
from typing import Any

from tensorferry import _core
from tensorferry._run import settings

_Numbers = ctypes.c_uint64 * (1 + 64)  # The backend has at most 64 devices.


def create() -> None:
    """Makes this process the owner of a new report."""
    descriptor, path = tempfile.mkstemp(prefix="ferry-run-")
    with open(descriptor, "wb") as file:
        file.write(_Numbers())
    settings.update(report=path, owner=os.getpid())


@functools.cache
def _numbers() -> Any:
    # There is no file outside `ferry run`, or for a child that outlives the run.
    with contextlib.suppress(FileNotFoundError), open(settings.current().report or "", "r+b") as file:
        return _Numbers.from_buffer(mmap.mmap(file.fileno(), 0))
    return _Numbers()


def record_simulation(count: int) -> None:
    _numbers()[0] = max(_numbers()[0], count)


def peak_address(gpu: int) -> int:
    return ctypes.addressof(_numbers()) + (1 + gpu) * ctypes.sizeof(ctypes.c_uint64)


def remove() -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(settings.current().report or "")


def finish() -> list[str]:
    """Ends the report and returns it. It is empty on real GPUs, and in any process but its owner."""
    current = settings.current()
    if current.owner != os.getpid():
        return []
    # Windows could not remove the file if it were mapped here.
    count, *peaks = _Numbers()
    with contextlib.suppress(FileNotFoundError), open(current.report or "", "rb") as file:
        count, *peaks = _Numbers.from_buffer_copy(file.read())
    remove()
    settings.update(owner=None)
    if not (count := count or current.gpus or 0):
        return []
    limit = f", with a limit of {_core.human_size(current.memory)}" if current.memory is not None else ""
    lines = [f"tensorferry: {count} {'GPU was' if count == 1 else 'GPUs were'} simulated on the CPU{limit}."]
    if not any(peaks):
        return [*lines, "  Warning: no GPU was used, so this run has tested nothing about devices."]
    usage = [f"peak memory {_core.human_size(peak)}" if peak else "not used" for peak in peaks[:count]]
    return lines + [f"  cuda:{gpu}  {text}" for gpu, text in enumerate(usage)]
