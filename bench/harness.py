"""Times a job against a peer in interleaved runs, so that both see the host in the same state."""

import gc
import math
import os
import re
import statistics
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

MIB = 2**20

Command = Sequence[str | Path]


@dataclass(frozen=True)
class Contender:
    name: str
    run: Callable[[], float]  # Does the job once, and returns the seconds that count.


@dataclass(frozen=True)
class Memory:
    measure: Callable[[], int]  # Does the job once more, untimed, and returns its peak in bytes.
    limit: int | None = None
    peer: Callable[[], int] | None = None  # Returns the peer's peak.
    most: float | None = None  # A limit in another form: the most of our peak divided by the peer's.


@dataclass(frozen=True)
class Job:
    ours: Contender
    peer: Contender
    target: float | None  # The minimum of the peer's time divided by ours, or None if there is no target.
    memory: Memory | None = None
    most_behind: float | None = None  # A target in another form: the seconds by which ours may be slower.
    rounds: int | None = None  # If set, the job is so long that each side runs only this often, unwarmed.
    rivals: tuple[Contender, ...] = ()  # The fastest of these and `peer` counts as the peer.
    floor: Contender | None = None  # A bare program that only moves the same bytes.
    most_of_floor: float | None = None  # A further target: the most of our time divided by the floor's.
    either_will_do: bool = False  # If true, meeting `target` or `most_of_floor` is enough.


@dataclass(frozen=True)
class Result:
    job: Job
    times: dict[Contender, list[float]]
    peak: int | None
    peer_peak: int | None = None

    @property
    def rivals(self) -> list[Contender]:
        """Returns the peer and the other rivals, fastest first."""
        return sorted(
            (self.job.peer, *self.job.rivals), key=lambda rival: statistics.median(self.times[rival])
        )

    @property
    def ours(self) -> list[float]:
        return self.times[self.job.ours]

    @property
    def peer(self) -> list[float]:
        return self.times[self.rivals[0]]

    @property
    def of_floor(self) -> float | None:
        """Compares the best runs. A bare program does not adapt to slow memory, so its median is no floor."""
        return min(self.ours) / min(self.times[self.job.floor]) if self.job.floor else None

    @property
    def ratio(self) -> float:
        return statistics.median(self.peer) / statistics.median(self.ours)

    @property
    def met(self) -> bool:
        limit = self.job.memory.limit if self.job.memory else None
        if self.job.memory and self.job.memory.most and self.peer_peak is not None:
            limit = int(self.job.memory.most * self.peer_peak)
        behind = statistics.median(self.ours) - statistics.median(self.peer)
        if self.job.most_behind is not None and behind > self.job.most_behind:
            return False
        is_fast = [
            self.ratio >= (self.job.target or 0),
            (self.of_floor or 0) <= (self.job.most_of_floor or math.inf),
        ]
        return (any if self.job.either_will_do else all)(is_fast) and (
            limit is None or (self.peak or 0) <= limit
        )


def measure(job: Job, rounds: int) -> Result:
    """Runs each side once untimed to warm the caches, and then times them, in an order that changes."""
    order = [job.ours, job.peer, *job.rivals, *([job.floor] if job.floor else [])]
    times: dict[Contender, list[float]] = {contender: [] for contender in order}
    for contender in [] if job.rounds else order:
        contender.run()
    for _ in range(job.rounds or rounds):
        for contender in order:
            times[contender].append(contender.run())
        order.append(order.pop(0))
    return Result(
        job,
        times,
        job.memory.measure() if job.memory else None,
        job.memory.peer() if job.memory and job.memory.peer else None,
    )


def processes(name: str, *commands: Command, output: Path | None = None) -> Contender:
    """Times whole processes, run one after another. Their `output` is removed outside the timing."""

    def run() -> float:
        discard(output)
        start = time.perf_counter()
        for command in commands:
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        seconds = time.perf_counter() - start
        discard(output)
        return seconds

    return Contender(name, run)


def call(name: str, work: Callable[[], Any], output: Path | None = None) -> Contender:
    """Times a function call. Its result is freed and its `output` is removed outside the timing."""

    def run() -> float:
        gc.collect()
        start = time.perf_counter()
        result = work()
        seconds = time.perf_counter() - start
        if hasattr(result, "result"):
            result.result()
        del result
        discard(output)
        return seconds

    return Contender(name, run)


def peak_anonymous_memory(command: Command, output: Path | None = None) -> int:
    """Returns a command's peak anonymous memory: its heap, stacks, and anonymous or shared-memory mappings.

    The kernel keeps no peak of this, and its peak of all resident memory counts a mapped input, which is
    only page cache. So this polls without sleeping, and can miss a peak that lasts under a time slice.
    """
    peak = 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        status = Path(f"/proc/{process.pid}/status")
        while process.poll() is None:
            kib = re.findall(r"^Rss(?:Anon|Shmem):\s+(\d+) kB", status.read_text(), re.MULTILINE)
            peak = max(peak, 1024 * sum(map(int, kib)))
    discard(output)
    if process.returncode != 0:
        raise subprocess.CalledProcessError(process.returncode, command)
    if peak == 0:
        raise RuntimeError(f"{command} ended before its memory could be read")
    return peak


def discard(output: Path | None) -> None:
    """Removes an output and waits for the disk, so that no run pays for the one before it."""
    if output is not None and output.exists():
        output.unlink()
        os.sync()


def synced(save: Callable[[Any, Path], None], state: object, path: Path) -> None:
    save(state, path)
    with path.open("rb") as file:
        os.fsync(file.fileno())


def set_cache(file: Path, *, cold: bool) -> None:
    """Takes a file out of the page cache, or brings it in."""
    with file.open("rb", buffering=0) as stream:
        if cold:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        buffer = bytearray(2**22)
        while not cold and stream.readinto(buffer):
            pass
