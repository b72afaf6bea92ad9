"""Times `load`, `save` and `save_async` within one process, against PyTorch and safetensors."""

import mmap
import os
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

import data
import tensorferry
from harness import MIB, Contender, Job, Memory, call, discard, peak_anonymous_memory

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


def with_warm_memory(job: Job, size: int) -> Job:
    """Makes both sides touch memory first, so that a virtual machine has it ready, as bare metal would."""

    def warmed(contender: Contender) -> float:
        with mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS) as memory:
            memory.madvise(mmap.MADV_HUGEPAGE)
            memory[:: mmap.PAGESIZE] = bytes(len(range(0, size, mmap.PAGESIZE)))
        return contender.run()

    ours = Contender(f"{job.ours.name}, warm memory", partial(warmed, job.ours))
    return Job(ours, replace(job.peer, run=partial(warmed, job.peer)), target=None)


def extra_memory(statements: tuple[str, str], source: Path, out: Path) -> int:
    before, after = (
        peak_anonymous_memory([sys.executable, "-c", f"{PRELUDE}{code}; time.sleep(0.1)", source, out], out)
        for code in (statements[0], "; ".join(statements))
    )
    return max(after - before, 0)


def synced(save: Callable[[Any, Path], None], state: object, path: Path) -> None:
    save(state, path)
    with path.open("rb") as file:
        os.fsync(file.fileno())


def disk_alone(source: Path, out: Path) -> float:
    """Writes as many bytes as `source` has from one buffer, with direct I/O, and waits for the disk."""
    block = mmap.mmap(-1, 4 * MIB, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    block.madvise(mmap.MADV_HUGEPAGE)
    block.write(os.urandom(len(block)))
    start = time.perf_counter()
    descriptor = os.open(out, os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
    os.posix_fallocate(descriptor, 0, source.stat().st_size)
    for _ in range(source.stat().st_size // len(block)):
        os.write(descriptor, block)
    os.fsync(descriptor)
    os.close(descriptor)
    seconds = time.perf_counter() - start
    discard(out)
    return seconds


def owned_safetensors(path: Path) -> dict[str, torch.Tensor]:
    """Loads and copies the tensors, because `load_file` only maps the file and reads nothing yet."""
    return {name: tensor.clone() for name, tensor in safetensors.torch.load_file(path).items()}


def jobs(folder: Path) -> Iterator[Job]:
    out = folder / "out.pt"
    for source, load_target, save_target in ((data.large(folder), 5, 3), (data.many(folder), 10, 5)):
        size, large = source.stem, source.stem == "L"
        state = torch.load(source, map_location="cpu")
        as_safetensors = source.with_suffix(".safetensors")
        if not as_safetensors.exists():
            synced(safetensors.torch.save_file, state, as_safetensors)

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
        their_save = partial(synced, safetensors.torch.save_file, state, out)
        yield from (load, after_idling(load))
        if large:
            yield with_warm_memory(load, 2 * source.stat().st_size)
        yield Job(
            load.ours, call("safetensors, owned", partial(owned_safetensors, as_safetensors)), target=None
        )
        yield from (save, after_idling(save))
        yield Job(save.ours, call("safetensors, fsync", their_save, out), target=None)
        if large:
            # A durable save cannot beat the disk. These jobs show the disk's own time, and a save that does
            # not wait for it.
            yield Job(save.ours, Contender("the disk alone", partial(disk_alone, source, out)), target=None)
            quick = call("save L, durable=False", partial(tensorferry.save, state, out, durable=False), out)
            yield Job(quick, torch_save, target=1)
            pause = Job(
                call("save_async L, pause", partial(tensorferry.save_async, state, out), out), torch_save, 6
            )
            yield from (pause, after_idling(pause))
