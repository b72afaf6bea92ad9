"""Runs floor.cpp, a bare program that only moves a file's bytes, in whichever way is fastest on this host."""

import functools
import os
import subprocess
import sys
from pathlib import Path

from harness import Command, Contender, discard, set_cache

CORES = len(os.sched_getaffinity(0))
FROM_MEMORY = [("buffered", CORES), ("mapped", CORES), ("small", CORES)]
FROM_DISK = [("buffered", CORES), ("buffered", 8), ("direct", 4), ("direct", 16)]
TO_DISK = [("direct", 4), ("direct", 8), ("buffered", CORES)]
DISK_TO_DISK = [("direct", 4), ("mapped", 4), ("buffered", CORES), ("kernel", CORES)]


@functools.cache
def _program(folder: Path) -> Path:
    source, program = Path(__file__).with_name("floor.cpp"), folder / "floor"
    subprocess.run(
        [os.environ.get("CXX", "c++"), "-std=c++20", "-O2", "-pthread", source, "-o", program], check=True
    )
    return program


def floor(job: str, source: Path, *, cold: bool = False, output: Path | None = None) -> Contender:
    """Its first run tries each way twice, and all later ones take the fastest."""

    def run(way: tuple[str, int]) -> float:
        set_cache(source, cold=cold)
        files = [source, output] if output else [source]
        words: Command = [_program(source.parent), job, way[0], str(way[1]), *files]
        done = subprocess.run(words, capture_output=True, text=True, check=False)
        discard(output)
        return float(done.stdout or "inf")  # A file system may refuse one of the ways.

    @functools.cache
    def best() -> tuple[str, int]:
        ways = {"save": TO_DISK, "copy": DISK_TO_DISK}.get(job, FROM_DISK if cold else FROM_MEMORY)
        way = min(ways, key=lambda way: min(run(way), run(way)))
        print(f"(the floor of the next row is {way[0]}, on {way[1]} threads)", file=sys.stderr)
        return way

    return Contender("the floor", lambda: run(best()))
