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

COLUMNS = [
    "job",
    "ms",
    "against",
    "ms",
    "faster by",
    "floor, ms",
    "of floor",
    "target",
    "peak memory",
    "result",
]
USUAL = ["rivals", "command", "seeing"]


def milliseconds(seconds: list[float]) -> str:
    digits = sum(statistics.median(seconds) < bound for bound in (0.1, 0.002))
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
    if job.most_of_floor:
        joint = "" if not target else " or " if job.either_will_do else " and "
        target += f"{joint}{job.most_of_floor:g}x of floor"
    share = f", {(result.peak or 0) / result.peer_peak:.2f}x" if result.peer_peak else ""
    return [
        job.ours.name,
        milliseconds(result.ours),
        result.rivals[0].name,
        milliseconds(result.peer),
        f"{result.ratio:.{2 if result.ratio < 10 else 0}f}x",
        milliseconds(result.times[job.floor]) if job.floor else "",
        f"{result.of_floor:.2f}x" if job.floor else "",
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
    parser.add_argument("--suite", action="append", choices=names, help=f"default: {', '.join(USUAL)}")
    parser.add_argument("--all", action="store_true", help="every suite, which takes an hour and 27 GB")
    parser.add_argument("--only", default="", metavar="TEXT", help="the jobs with TEXT in their name")
    parser.add_argument("--rounds", type=int, default=5, help="timed runs of each side (default: 5)")
    parser.add_argument("--folder", type=Path, default=folder, help="on the disk to measure")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)

    host = f"{len(os.sched_getaffinity(0))} {platform.machine()} cores"
    torch = f"PyTorch {importlib.metadata.version('torch')}"
    print(f"{host}, {torch}. Median (least to most) of {args.rounds} interleaved runs.")
    results: list[Result] = []
    for name in names if args.all else args.suite or USUAL:
        print(f"\n## {name}\n")
        print_row(COLUMNS)
        print_row(["---"] * len(COLUMNS))
        first = len(results)
        for job in importlib.import_module(f"suites.{name}").jobs(args.folder):
            if args.only in job.ours.name:
                results.append(measure(job, args.rounds))
                print_row(cells(results[-1]))
        for result in (result for result in results[first:] if len(result.rivals) > 1):
            others = (f"{rival.name} {milliseconds(result.times[rival])}" for rival in result.rivals[1:])
            print(f"\nThe slower rivals of {result.job.ours.name}, in ms: {', '.join(others)}.")
    if not results:
        parser.error(f"no job has {args.only!r} in its name")
    return 0 if all(result.met for result in results) else 1


if __name__ == "__main__":
    raise SystemExit(main())
