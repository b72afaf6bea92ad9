"""Times `load`, `save` and `save_async` within one process, against PyTorch and safetensors."""

import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import safetensors.torch
import torch

import data
import loaders
import tensorferry
from harness import MIB, Contender, Job, Memory, call, peak_anonymous_memory, synced

IDLE_SECONDS = 4

# To measure the memory of one call, each script runs with and without its last statement.
PRELUDE = "import sys, time, torch, tensorferry as ferry; ferry.load, ferry.save; "
LOAD = ("pass", "state = ferry.load(sys.argv[1], 'cpu')")
SAVE = ("state = ferry.load(sys.argv[1], 'cpu')", "ferry.save(state, sys.argv[2])")


def after_idling(job: Job) -> Job:
    """Makes both sides sleep first. A virtual machine gives up idle memory, and is slow to get it back."""

    def late(contender: Contender) -> float:
        time.sleep(IDLE_SECONDS)
        return contender.run()

    ours = Contender(f"{job.ours.name}, idle", partial(late, job.ours))
    return Job(ours, replace(job.peer, run=partial(late, job.peer)), target=1)


def extra_memory(statements: tuple[str, str], source: Path, out: Path) -> int:
    before, after = (
        peak_anonymous_memory([sys.executable, "-c", f"{PRELUDE}{code}; time.sleep(0.1)", source, out], out)
        for code in (statements[0], "; ".join(statements))
    )
    return max(after - before, 0)


def jobs(folder: Path) -> Iterator[Job]:
    out = folder / "out.pt"
    for source, load_target, save_target in ((data.large(folder), 5, 3), (data.many(folder), 10, 5)):
        size, large = source.stem, source.stem == "L"
        state = torch.load(source, map_location="cpu")
        load = Job(
            call(f"load {size}", partial(tensorferry.load, source, "cpu")),
            call("torch.load", partial(torch.load, source, "cpu")),
            load_target,
            Memory(partial(extra_memory, LOAD, source, out), int(1.1 * source.stat().st_size))
            if large
            else None,
        )
        torch_save = call("torch.save", partial(torch.save, state, out), out)
        save = Job(
            call(f"save {size}", partial(tensorferry.save, state, out), out),
            call("torch.save, fsync", partial(synced, torch.save, state, out), out) if large else torch_save,
            save_target,
            Memory(partial(extra_memory, SAVE, source, out), 64 * MIB) if large else None,
        )
        yield from (load, after_idling(load), save, after_idling(save))
        if large:
            pause = Job(
                call("save_async L, pause", partial(tensorferry.save_async, state, out), out), torch_save, 6
            )
            yield from (pause, after_idling(pause))
            continue
        their_load = partial(loaders.safetensors_mapped, data.as_safetensors(source))
        yield Job(load.ours, call("safetensors, mapped and cloned", their_load), target=None)
        their_save = partial(synced, safetensors.torch.save_file, state, out)
        yield Job(save.ours, call("safetensors, fsync", their_save, out), target=None)
