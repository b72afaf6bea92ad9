"""Applies a run's settings to this process."""

import atexit
import os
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
    if settings.current().owner == settings.NEXT_PROCESS:
        settings.update(owner=os.getpid())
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
            _simulate(gpus, wanted)
    if wanted.redirects:
        from tensorferry._run import redirect

        redirect.install(wanted)
    if wanted.patches_io:
        entry_points.divert(None)


def _simulate(gpus: int, wanted: settings.Settings) -> None:
    """Where no GPU can be simulated, a map that avoids CUDA is still enough for many programs."""
    try:
        tensorferry.sim.enable(gpus, wanted.memory, device_type="cuda")
    except Error as error:
        if wanted.is_strict:
            raise
        settings.update(gpus=0)
        if not wanted.avoids_cuda:
            other_way = "To run the program on the CPU without simulated GPUs, use ferry run --map cuda=cpu."
            raise Error(error.cause, remedy=f"{error.remedy}\n{other_way}") from None
        reason = error.cause.splitlines()[0].rstrip(":.")
        print(f"ferry: running without a simulated GPU ({reason}).", file=sys.stderr)


def _set_up_or_exit(torch: object) -> None:
    try:
        set_up()
    except Error as error:
        # A program could take an exception for a missing PyTorch, and carry on without it.
        raise SystemExit(f"ferry: {error}") from None


def _print_report() -> None:
    if lines := report.finish():
        print(*lines, sep="\n", file=sys.__stderr__)
