"""Times a file with ten times the tensors or bytes against ten runs on a smaller one. Linear is 1x."""

import subprocess
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

import data
import tensorferry
from harness import MIB, Command, Contender, Job, Memory, call, discard, peak_anonymous_memory, processes

NEARLY_LINEAR = 0.5


def ten_times(name: str, once: Contender) -> Contender:
    return Contender(f"{name} ten times", lambda: sum(once.run() for _ in range(10)))


def require_that_torch_reads_back(command: Command, source: Path, out: Path) -> None:
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    written, original = (torch.load(file, "cpu", mmap=True)["big"] for file in (out, source))
    if written.nbytes <= 2**32 or not torch.equal(written, original):
        raise RuntimeError(f"torch.load does not find the tensor of over 4 GiB in {out}")
    discard(out)


def jobs(folder: Path) -> Iterator[Job]:
    many, very_many, out = data.many(folder), data.very_many(folder), folder / "out.pt"

    def edit(source: Path) -> Command:
        return ["ferry", "edit", source, "--to", "cpu", "-o", out]

    def contenders(source: Path) -> Iterator[Contender]:
        yield processes(f"ferry ls {source.stem}", ["ferry", "ls", source])
        yield processes(f"ferry edit {source.stem}", edit(source), output=out)
        yield call(f"load {source.stem}", partial(tensorferry.load, source, "cpu"))
        yield call(
            f"save {source.stem}", partial(tensorferry.save, tensorferry.load(source, "cpu"), out), out
        )

    for larger, smaller in zip(contenders(very_many), contenders(many), strict=True):
        yield Job(larger, ten_times("M", smaller), NEARLY_LINEAR)

    huge = data.huge(folder)

    def check_and_measure() -> int:
        require_that_torch_reads_back(edit(huge), huge, out)
        return peak_anonymous_memory(edit(huge), out)

    yield Job(
        processes("ferry edit XL", edit(huge), output=out),
        ten_times("L", processes("ferry edit L", edit(data.large(folder)), output=out)),
        NEARLY_LINEAR,
        Memory(check_and_measure, 64 * MIB),
    )
