"""Times loading in C++ against `torch::pickle_load`, which reads only a plain dict on the CPU."""

import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

import data
from harness import MIB, Contender, Job, Memory, peak_anonymous_memory


def jobs(folder: Path) -> Iterator[Job]:
    program = os.environ.get("FERRY_TIME_LOAD")
    if not program:
        raise SystemExit(
            "The libtorch suite needs the program bench/time_load.cpp: run it with `make bench`."
        )
    plain = folder / "L_cpu.pt"
    contents: dict[str, str] = {}

    def loading(name: str, side: str, verb: str = "load") -> Contender:
        def run() -> float:
            if not plain.exists():
                subprocess.run(
                    ["ferry", "edit", data.large(folder), "--map", "cuda:3=cpu", "-o", plain],
                    check=True,
                    stdout=subprocess.DEVNULL,
                )
            seconds, loaded = subprocess.check_output([program, side, verb, plain], text=True).split(" ", 1)
            if contents.setdefault(verb, loaded) != loaded:
                raise RuntimeError(f"the two sides loaded different tensors: {contents[verb]} and {loaded}")
            return float(seconds)

        return Contender(name, run)

    try:
        yield Job(loading("ferry::load L", "ferry"), loading("torch::pickle_load", "torch"), 3)
        yield Job(
            loading("ferry::load_into L", "ferry", "load_into"),
            loading("torch::pickle_load, copy_", "torch", "load_into"),
            None,
            # The module itself takes 1024 MiB of this.
            Memory(lambda: peak_anonymous_memory([program, "ferry", "load_into", plain]), 1280 * MIB),
        )
    finally:
        plain.unlink(missing_ok=True)
