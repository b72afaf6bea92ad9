"""Runs a function on several real ranks, which find each other through gloo on loopback.

One server process imports PyTorch once, has tests/faults/inject.cpp preloaded, and forks for each rank.
"""

import dataclasses
import datetime
import functools
import gc
import importlib
import inspect
import os
import pickle
import runpy
import signal
import tempfile
import traceback
import warnings
from pathlib import Path

TIMEOUT = 120


@dataclasses.dataclass
class Outcome:
    status: int
    result: object = None
    traceback: str = ""


def on_ranks(count, **options):
    """Makes a test of a function that takes the rank first. A warning that it does not expect fails it."""

    def decorate(work):
        def test(ranks, **arguments):
            ranks(count, work, **options, **arguments)

        rest = list(inspect.signature(work).parameters.values())[1:]
        fixture = inspect.Parameter("ranks", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        test.__signature__, test.__name__, test.work = (
            inspect.Signature([fixture, *rest]),
            work.__name__,
            work,
        )
        return test

    return decorate


def warm_up():
    """Imports what PyTorch would import at first use in each fork."""
    for name in ("_dynamo", "distributed.checkpoint.state_dict", "distributed.tensor.parallel", "testing"):
        importlib.import_module(f"torch.{name}")
    package = importlib.import_module("tensorferry")
    for name in package.__all__:
        getattr(package, name)
    importlib.import_module("tensorferry.distributed")
    gc.freeze()


_definitions = functools.cache(runpy.run_path)


def run_ranks(count, file, name, folder, *, backend="gloo", timeout=TIMEOUT, **arguments):
    """Calls the function `name` of `file` on each rank, in `folder`, and returns their outcomes."""
    work = _definitions(file)[name]
    with tempfile.TemporaryDirectory() as scratch:
        children = []
        for rank in range(count):
            if (child := os.fork()) == 0:
                try:
                    os.chdir(folder)
                    signal.alarm(2 * TIMEOUT)
                    _join(rank, count, backend, timeout, Path(scratch))
                    outcome = Outcome(0, getattr(work, "work", work)(rank, **arguments))
                except BaseException:
                    outcome = Outcome(1, traceback=f"rank {rank}: {traceback.format_exc()}")
                finally:
                    try:
                        Path(scratch, str(rank)).write_bytes(pickle.dumps(outcome))
                    finally:
                        os._exit(0)
            children.append(child)
        statuses = [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]
        return [
            Outcome(status) if status else pickle.loads(Path(scratch, str(rank)).read_bytes())
            for rank, status in enumerate(statuses)
        ]


def _join(rank, count, backend, timeout, scratch):
    import torch
    import torch.distributed as dist

    if backend == "nccl":
        importlib.import_module("tensorferry.sim").enable(devices=count, device_type="cuda")
        torch.cuda.set_device(rank)
    store = dist.FileStore(str(scratch / "store"), count)
    store.set(f"rank {rank}", "")
    store.wait([f"rank {other}" for other in range(count)])  # Starting does not count against `timeout`.
    limit = datetime.timedelta(seconds=timeout)
    dist.init_process_group(backend, store=store, rank=rank, world_size=count, timeout=limit)
    warnings.filterwarnings("error", category=UserWarning, module="<run_path>")
