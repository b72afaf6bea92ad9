"""Times the user's case, one job in a fresh process, against the fastest rival and against the floor."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file

import data
import loaders
import tensorferry
from floors import floor
from fresh import fresh, in_a_process, timed
from harness import Command, Contender, Job, discard, processes, set_cache, synced
from loaders import RIVALS, Loader

Saver = Callable[[object, Path], None]
quick_save: Saver = partial(tensorferry.save, durable=False)


def load_once(load: Loader, file: Path, cold: bool) -> float:
    set_cache(file, cold=cold)
    return timed(partial(load, file))


def load_again(load: Loader, file: Path, times: int) -> float:
    load_once(load, file, cold=False)
    return statistics.median(timed(partial(load, file)) for _ in range(times))


def stock_load_into(module: torch.nn.Module, file: Path) -> None:
    module.load_state_dict(torch.load(file, "cpu", mmap=True))


def fill_module(load_into: Callable[[torch.nn.Module, Path], object], file: Path, cold: bool) -> float:
    module = data.module_for(file, "cpu")
    set_cache(file, cold=cold)
    return timed(partial(load_into, module, file))


def save_once(save: Saver, source: Path, out: Path) -> float:
    state = loaders.ours(source)
    seconds = timed(partial(save, state, out))
    discard(out)
    return seconds


def per_call(work: Callable[[], object], output: Path | None = None) -> float:
    """Returns the median of many calls that are too short to time alone."""
    times = []
    for _ in range(300):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
        if output:
            output.unlink()
    return statistics.median(times)


def bare_write(path: Path, content: bytes) -> None:
    with path.open("wb", buffering=0) as file:
        file.write(content)


def save_from_device(save: Saver, out: Path) -> float:
    import tensorferry.sim

    tensorferry.sim.enable()
    state = {f"layers.{i}.weight": torch.ones(4, 4, device="sim:0") for i in range(10_000)}
    save({"warm": state["layers.0.weight"]}, out)
    seconds = timed(partial(save, state, out))
    discard(out)
    return seconds


def save_per_tensor(source: Path, out: Path) -> float:
    """Returns the time for 50,000 of the file's tensors."""
    state = loaders.ours(source)
    seconds = timed(partial(tensorferry.save, state, out))
    discard(out)
    return seconds * 50_000 / len(state)


def loading(folder: Path) -> Iterator[Job]:
    large = data.large(folder)
    for cold in (False, True):
        for file, kind in ((large, "torch zip"), (data.as_safetensors(large), "safetensors")):
            peer, *others = (
                fresh(name, partial(load_once, load, file, cold))
                for name, load in RIVALS[file.suffix].items()
            )
            yield Job(
                fresh(
                    f"load L, {'cold' if cold else 'warm'}, {kind}",
                    partial(load_once, loaders.ours, file, cold),
                ),
                peer,
                target=1 if cold else 1.6,
                rivals=tuple(others),
                floor=floor("load", file, cold=cold),
                most_of_floor=1.1,
                either_will_do=not cold,
            )
    yield Job(
        fresh("load L, repeated", partial(load_again, loaders.ours, large, 3)),
        fresh("torch.load, mapped and cloned", partial(load_again, loaders.torch_mapped, large, 3)),
        target=1.2,
        floor=floor("fill", large),
    )
    for cold in (False, True):
        yield Job(
            fresh(
                f"load_into L, {'cold' if cold else 'warm'}",
                partial(fill_module, tensorferry.load_into, large, cold),
            ),
            fresh("load_state_dict, mapped", partial(fill_module, stock_load_into, large, cold)),
            target=1.2 if cold else 1,
            floor=floor("fill", large, cold=cold),
        )


def small_files(folder: Path) -> Iterator[Job]:
    """One tensor is the hardest case, since PyTorch pays more for each further one."""
    file, out = folder / "small.pt", folder / "out.pt"
    torch.save({"weight": torch.rand(2**18)}, file)
    yield Job(
        fresh("load 1 MB", partial(per_call, partial(loaders.ours, file))),
        fresh("torch.load", partial(per_call, partial(loaders.torch_load, file))),
        target=1.5,
        floor=fresh("the floor", partial(per_call, file.read_bytes)),
    )
    for name, size in (("1 KB", 2**10), ("1 MB", 2**20)):
        yield Job(
            fresh(f"save {name}, durable=False", partial(save_small, quick_save, size, out)),
            fresh("torch.save", partial(save_small, torch.save, size, out)),
            target=1,
            floor=fresh("the floor", partial(per_call, partial(bare_write, out, os.urandom(size)), out)),
        )


def save_small(save: Saver, size: int, out: Path) -> float:
    return per_call(partial(save, {"weight": torch.rand(size // 4)}, out), out)


def warmed(source: Path, contender: Contender) -> Contender:
    def run() -> float:
        set_cache(source, cold=False)
        return contender.run()

    return Contender(contender.name, run)


def writing(folder: Path) -> Iterator[Job]:
    large, out = data.large(folder), folder / "out.pt"
    yield Job(
        fresh("save L", partial(save_once, tensorferry.save, large, out)),
        fresh("torch.save, fsync", partial(save_once, partial(synced, torch.save), large, out)),
        target=None,
        rivals=(fresh("safetensors, fsync", partial(save_once, partial(synced, save_file), large, out)),),
        floor=floor("save", large, output=out),
        most_of_floor=1.15,
    )
    converted = folder / "out.safetensors"
    commands: list[tuple[Command, Path]] = [
        (["ferry", "convert", large, converted], converted),
        (["ferry", "edit", large, "--to", "cpu", "-o", out], out),
    ]
    for command, output in commands:
        yield Job(
            warmed(large, processes(f"ferry {command[1]} L", command, output=output)),
            warmed(
                large,
                processes(
                    "cp, then sync", ["cp", "--reflink=never", large, output], ["sync", output], output=output
                ),
            ),
            target=None,
            floor=floor("copy", large, output=output),
            most_of_floor=1.15,
        )
    yield Job(
        fresh("save 10,000 tensors from sim", partial(save_from_device, quick_save, out)),
        fresh("torch.save", partial(save_from_device, torch.save, out)),
        target=5,
        floor=bare_floor(10_000, out),
    )
    yield Job(
        fresh("save 500,000 tensors, per 50,000", partial(save_per_tensor, data.very_many(folder), out)),
        fresh("save 50,000", partial(save_per_tensor, data.many(folder), out)),
        target=0.85,
        floor=bare_floor(50_000, out),
    )


def bare_floor(tensors: int, out: Path) -> Contender:
    """Writes the values of that many tiny tensors, as one block."""
    return Contender("the floor", partial(per_call, partial(bare_write, out, os.urandom(64 * tensors)), out))


def remapping(folder: Path) -> Iterator[Job]:
    """Constant time would give 1x, and time that grows with the data 0.125x."""
    large, eighth, out = data.large(folder), folder / "L-eighth.pt", folder / "out.pt"
    has_reflinks = (
        subprocess.run(["cp", "--reflink=always", large, out], capture_output=True, check=False).returncode
        == 0
    )
    discard(out)
    if not has_reflinks:
        print(
            f"(no row for --reflink, since {folder} is not on a file system with reflinks)", file=sys.stderr
        )
        return
    in_a_process(partial(save_an_eighth, large, eighth))
    os.sync()

    def remap(name: str, source: Path) -> Contender:
        return processes(name, ["ferry", "edit", source, "--to", "cpu", "--reflink", "-o", out], output=out)

    clone = processes("the floor", ["cp", "--reflink=always", large, out], ["sync", out], output=out)
    yield Job(
        remap("remap L with --reflink", large), remap("an eighth of each tensor", eighth), 0.5, floor=clone
    )


def save_an_eighth(source: Path, out: Path) -> None:
    torch.save({key: tensor.chunk(8)[0].clone() for key, tensor in loaders.ours(source).items()}, out)


def jobs(folder: Path) -> Iterator[Job]:
    for group in (loading, small_files, writing, remapping):
        yield from group(folder)
