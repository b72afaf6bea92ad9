"""Measures the installed product against its speed targets, and prints a Markdown table per suite.

Exits with status 1 if a target is missed.
"""

import argparse
import importlib
import importlib.metadata
import os
import pkgutil
import platform
import statistics
from pathlib import Path

import suites
from harness import MIB, Result, measure

COLUMNS = ["job", "ms", "against", "ms", "faster by", "target", "peak memory", "result"]


def milliseconds(seconds: list[float]) -> str:
    digits = 1 if statistics.median(seconds) < 0.1 else 0
    median, least, most = (f"{1000 * pick(seconds):.{digits}f}" for pick in (statistics.median, min, max))
    return f"{median} ({least} to {most})"


def cells(result: Result) -> list[str]:
    job = result.job
    limit = f", {job.memory.limit / MIB:.0f} MiB" if job.memory and job.memory.limit else ""
    target = (
        f"{job.target:.3g}x{limit}"
        if job.target
        else f"within {job.most_behind:g} s"
        if job.most_behind
        else f"{job.memory.most:g}x its memory"
        if job.memory and job.memory.most
        else ""
    )
    share = f", {(result.peak or 0) / result.peer_peak:.2f}x" if result.peer_peak else ""
    return [
        job.ours.name,
        milliseconds(result.ours),
        job.peer.name,
        milliseconds(result.peer),
        f"{result.ratio:.{2 if result.ratio < 10 else 0}f}x",
        target,
        "" if result.peak is None else f"{result.peak / MIB:.0f} MiB{share}",
        "" if not target else "met" if result.met else "MISSED",
    ]


def print_row(row: list[str]) -> None:
    print("| " + " | ".join(row) + " |", flush=True)


def main() -> int:
    names = [module.name for module in pkgutil.iter_modules(suites.__path__)]
    folder = Path(__file__).resolve().parent.parent / "build" / "bench"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", action="append", choices=names, help="default: all of them")
    parser.add_argument("--only", default="", metavar="TEXT", help="the jobs with TEXT in their name")
    parser.add_argument("--rounds", type=int, default=5, help="timed runs of each side (default: 5)")
    parser.add_argument("--folder", type=Path, default=folder, help="on the disk to measure; needs 27 GB")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)

    host = f"{len(os.sched_getaffinity(0))} {platform.machine()} cores"
    torch = f"PyTorch {importlib.metadata.version('torch')}"
    print(f"{host}, {torch}. Median (least to most) of {args.rounds} interleaved runs, warm page cache.")
    results = []
    for name in args.suite or names:
        print(f"\n## {name}\n")
        print_row(COLUMNS)
        print_row(["---"] * len(COLUMNS))
        for job in importlib.import_module(f"suites.{name}").jobs(args.folder):
            if args.only in job.ours.name:
                results.append(measure(job, args.rounds))
                print_row(cells(results[-1]))
    if not results:
        parser.error(f"no job has {args.only!r} in its name")
    return 0 if all(result.met for result in results) else 1


if __name__ == "__main__":
    raise SystemExit(main())
