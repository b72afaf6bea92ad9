"""Times `ferry.to` against `Module.to` on a model of GPT-2's size, on many small modules, and on plain data.

Enabling sim cannot be undone, so everything runs in a child process.
"""

import functools
import gc
import multiprocessing
import pickle
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Self

import torch
from torch import nn

import tensorferry as ferry
import tensorferry.sim
from harness import Contender, Job

FEW, MANY, MILLION = 10_000, 100_000, 1_000_000


@functools.cache
def gpt2() -> nn.Module:
    """Returns a model of 124 million parameters, with the head tied to the embedding."""
    tokens, head = nn.Embedding(50257, 768), nn.Linear(768, 50257, bias=False)
    head.weight = tokens.weight
    blocks = [nn.TransformerEncoderLayer(768, 12, 3072) for _ in range(12)]
    return nn.Sequential(tokens, nn.Embedding(1024, 768), *blocks, nn.LayerNorm(768), head)


def seconds_to_move(ours: bool, target: str | torch.dtype) -> float:
    model = ferry.to(gpt2(), "cpu", torch.float32)
    gc.collect()
    start = time.perf_counter()
    (ferry.to if ours else nn.Module.to)(model, target)
    return time.perf_counter() - start


def seconds_for_many(size: int) -> float:
    """Times moving MANY objects, `size` per call. If the walk is linear, `size` does not affect the time."""
    graphs = [
        [SimpleNamespace(entry={"pair": (torch.ones(1), index)}) for index in range(size // 4)]
        for _ in range(MANY // size)
    ]
    gc.collect()
    start = time.perf_counter()
    for graph in graphs:
        ferry.to(graph, torch.float64)
    return time.perf_counter() - start


def seconds_of(work: Callable[[], object]) -> float:
    gc.collect()
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


class Checked(nn.Sequential):
    """Overrides `to`, as the models of Hugging Face and Lightning do."""

    def to(self, dtype: torch.dtype) -> Self:  # type: ignore[override]
        return super().to(dtype)


@functools.cache
def many_modules() -> list[nn.Sequential]:
    return [nn.Sequential(*(nn.Linear(2, 2) for _ in range(100))) for _ in range(MANY // 100)]


def seconds_for_modules(ours: bool, root: type[nn.Sequential]) -> float:
    model = root(*many_modules()).float()
    return seconds_of(lambda: (ferry.to if ours else nn.Module.to)(model, torch.float16))


@functools.cache
def records() -> list[dict[str, object]]:
    return [{"id": index, "tags": [str(index)]} for index in range(MILLION)]


def seconds_for_records(ours: bool) -> float:
    data = records()
    if ours:
        return seconds_of(lambda: ferry.to(data, torch.float16))
    return seconds_of(lambda: pickle.dumps(data))


def seconds_with_skipped(size: int) -> float:
    """Times a move of FEW tensors beside `size` others, which are skipped."""
    state = {"weights": [torch.ones(2) for _ in range(FEW)], "replay": [torch.ones(2) for _ in range(size)]}
    return seconds_of(lambda: ferry.to(state, torch.float64, skip="replay"))


class Block(ferry.Movable, nn.Module):
    def __init__(self, shared: object) -> None:
        super().__init__()
        self.linear, self.shared = nn.Linear(2, 2), shared


def seconds_for_siblings(count: int) -> float:
    shared = {"vocabulary": {str(index): index for index in range(MANY)}}, [torch.ones(2) for _ in range(FEW)]
    return seconds_of(nn.Sequential(*(Block(shared) for _ in range(count))).double)


def jobs(folder: Path) -> Iterator[Job]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), tensorferry.sim.enable) as child:

        def timed(name: str, work: Callable[..., float], *args: object) -> Contender:
            return Contender(name, lambda: child.submit(work, *args).result())

        for target in ("sim:3", torch.bfloat16):
            ours = timed(f"ferry.to, GPT-2 to {target}", seconds_to_move, True, target)
            yield Job(ours, timed("Module.to", seconds_to_move, False, target), target=0.67)
        at_once = timed(f"ferry.to, {MANY:,} objects", seconds_for_many, MANY)
        yield Job(at_once, timed(f"{MANY // FEW} calls of {FEW:,}", seconds_for_many, FEW), target=0.5)
        for root, words in ((nn.Sequential, ""), (Checked, " under an override of `to`")):
            ours = timed(f"ferry.to, {MANY:,} modules{words}", seconds_for_modules, True, root)
            yield Job(ours, timed("Module.to", seconds_for_modules, False, root), target=0.4)
        ours = timed(f"ferry.to, {MILLION:,} records with no tensor", seconds_for_records, True)
        yield Job(ours, timed("pickle.dumps", seconds_for_records, False), target=1)
        ours = timed(f"ferry.to, skipping {MANY:,} tensors", seconds_with_skipped, MANY)
        yield Job(ours, timed("skipping one", seconds_with_skipped, 1), target=0.67)
        ours = timed("Module.to, 24 Movables that share data", seconds_for_siblings, 24)
        yield Job(ours, timed("one Movable", seconds_for_siblings, 1), target=0.5)
