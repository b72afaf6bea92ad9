"""Applies a run's settings to this process."""

import atexit
import sys

import tensorferry.sim
from tensorferry._errors import Error
from tensorferry._imports import when_imported
from tensorferry._run import notes, report, settings
from tensorferry._torch import entry_points

has_started = False


def start() -> None:
    """Prepares a process that `ferry run` or one of its programs has started. It imports no PyTorch."""
    global has_started
    # Python reads the .pth files of a virtual environment twice.
    if has_started:
        return
    has_started = True
    if settings.current().report is not None:
        atexit.register(_print_report)
        notes.install()
    when_imported("torch", _set_up_or_exit)


def set_up() -> None:
    """Enables the simulation, the map and the patch. PyTorch has been imported."""
    import torch

    wanted = settings.current()
    # A program's own call of `enable` wins.
    if not tensorferry.sim._is_wanted:
        # Counting the real GPUs starts none of them, so the process can still fork.
        gpus = wanted.gpus if wanted.gpus is not None else int(torch.cuda.device_count() == 0)
        settings.update(gpus=gpus)
        if gpus:
            tensorferry.sim.enable(gpus, wanted.memory, device_type="cuda")
    if wanted.redirects:
        from tensorferry._run import redirect

        redirect.install(wanted)
    if wanted.patches_io:
        entry_points.divert(None)


def _set_up_or_exit(torch: object) -> None:
    try:
        set_up()
    except Error as error:
        # A program could take an exception for a missing PyTorch, and carry on without it.
        raise SystemExit(f"ferry: {error}") from None


def _print_report() -> None:
    if lines := report.finish():
        print(*lines, sep="\n", file=sys.__stderr__)
