"""Times `ferry::load` in C++ against `torch::pickle_load`, which reads only a plain dict on the CPU."""

import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

import data
from harness import Contender, Job


def jobs(folder: Path) -> Iterator[Job]:
    program = os.environ.get("FERRY_TIME_LOAD")
    if not program:
        raise SystemExit(
            "The libtorch suite needs the program bench/time_load.cpp: run it with `make bench`."
        )
    plain = folder / "L_cpu.pt"
    contents: set[str] = set()

    def loading(name: str, side: str) -> Contender:
        def run() -> float:
            if not plain.exists():
                subprocess.run(
                    ["ferry", "edit", data.large(folder), "--map", "cuda:3=cpu", "-o", plain],
                    check=True,
                    stdout=subprocess.DEVNULL,
                )
            seconds, loaded = subprocess.check_output([program, side, plain], text=True).split(" ", 1)
            contents.add(loaded)
            if len(contents) > 1:
                raise RuntimeError(f"the two sides loaded different tensors: {contents}")
            return float(seconds)

        return Contender(name, run)

    try:
        yield Job(loading("ferry::load L", "ferry"), loading("torch::pickle_load", "torch"), 3)
    finally:
        plain.unlink(missing_ok=True)
