"""Compares the peak memory of loads and saves with PyTorch's, for replay buffers and for large values.

Each side runs in a fresh process, and its peak is counted from just before the call. FERRY_BENCH_SCALE=0.01
makes every input a hundred times smaller.
"""

import collections
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import tensorferry
from harness import MIB, Contender, Job, Memory

SCALE = float(os.environ.get("FERRY_BENCH_SCALE", "1"))
TRANSITIONS = int(5_000_000 * SCALE)
LARGE = int(1024 * MIB * SCALE)
RANDOM = np.random.default_rng(0)

Transition = collections.namedtuple("Transition", ["state", "action", "reward", "next_state", "done"])


def transitions(count: int, state: Callable[[], Any]) -> Iterator[Transition]:
    return (Transition(state(), i % 2, RANDOM.random(), state(), False) for i in range(count))


def small_array() -> object:
    return RANDOM.random(4, np.float32)


BUFFERS: dict[str, Callable[[], Any]] = {
    "5M tuples of arrays": lambda: [tuple(row) for row in transitions(TRANSITIONS, small_array)],
    "5M dicts of floats": lambda: [row._asdict() for row in transitions(TRANSITIONS, RANDOM.random)],
    "a deque of 5M namedtuples of floats": lambda: collections.deque(transitions(TRANSITIONS, RANDOM.random)),
    "500k tuples of tensors": lambda: [
        tuple(row) for row in transitions(TRANSITIONS // 10, partial(torch.rand, 4))
    ],
}
LARGE_VALUES: dict[str, Callable[[], Any]] = {
    "a 1 GiB array": lambda: RANDOM.integers(0, 256, LARGE, np.uint8),
    "1 GiB of bytes": lambda: RANDOM.bytes(LARGE),
    "1 GiB of frames": lambda: [RANDOM.integers(0, 256, (84, 84), np.uint8) for _ in range(LARGE // 84**2)],
}
LOADS: dict[str, Callable[[str], Any]] = {
    "load": partial(tensorferry.load, weights_only=False),
    "load(keep=)": partial(tensorferry.load, keep="weights"),
    "torch.load": partial(torch.load, weights_only=False),
}
SAVES: dict[str, Callable[..., None]] = {
    "save": partial(tensorferry.save, durable=False),
    "torch.save": torch.save,
}


def resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def child(verb: str, value: str, protocol: str, file: str) -> None:
    """Prints the seconds that the call takes, and how far it raises the resident memory."""
    work: Callable[[], Any]
    if verb in SAVES:
        state = {"weights": torch.ones(3), "replay": (BUFFERS | LARGE_VALUES)[value]()}
        work = partial(SAVES[verb], state, file, pickle_protocol=int(protocol))
    else:
        work = partial(LOADS[verb], file)
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    before, start = resident("VmRSS"), time.perf_counter()
    result = work()
    print(time.perf_counter() - start, resident("VmHWM") - before, flush=True)
    os._exit(0 if result or verb in SAVES else 1)  # Freeing millions of objects would take seconds.


@dataclass
class Side:
    verb: str
    value: str
    protocol: int
    file: Path
    peak: int = 0

    def run(self) -> float:
        code = "import sys, suites.memory; suites.memory.child(*sys.argv[1:])"
        command = [sys.executable, "-c", code, self.verb, self.value, str(self.protocol), str(self.file)]
        seconds, peak = subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True).split()
        self.peak = int(peak)
        return float(seconds)


def job(ours: Side, peer: Side, most: float) -> Job:
    """Our peak may be `most` times the peer's."""
    name = f"{ours.verb} {ours.value}, protocol {ours.protocol}"
    memory = Memory(lambda: ours.peak, peer=lambda: peer.peak, most=most)
    return Job(Contender(name, ours.run), Contender(peer.verb, peer.run), None, memory, rounds=1)


def jobs(folder: Path) -> Iterator[Job]:
    file, out = folder.resolve() / "replay.pt", folder.resolve() / "out.pt"
    inputs = [(value, 2, 2.0) for value in BUFFERS]
    inputs += [(value, protocol, 1.2) for value in LARGE_VALUES for protocol in (2, 4)]
    for value, protocol, most in inputs:
        side = partial(Side, value=value, protocol=protocol)
        yield job(side("save", file=out), side("torch.save", file=file), most)
        if not file.exists():
            side("torch.save", file=file).run()
        yield job(side("load", file=file), side("torch.load", file=file), most)
        if value in LARGE_VALUES and protocol == 2:
            yield job(side("load(keep=)", file=file), side("torch.load", file=file), 0.1)
        file.unlink()
        out.unlink(missing_ok=True)
