"""Times `ferry.to` against `Module.to` on a model of GPT-2's size, and its walk on few and many objects.

Enabling sim cannot be undone, so everything runs in a child process.
"""

import functools
import gc
import multiprocessing
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import nn

import tensorferry as ferry
import tensorferry.sim
from harness import Contender, Job

FEW, MANY = 10_000, 100_000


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


def jobs(folder: Path) -> Iterator[Job]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), tensorferry.sim.enable) as child:

        def timed(name: str, work: Callable[..., float], *args: object) -> Contender:
            return Contender(name, lambda: child.submit(work, *args).result())

        for target in ("sim:3", torch.bfloat16):
            ours = timed(f"ferry.to, GPT-2 to {target}", seconds_to_move, True, target)
            yield Job(ours, timed("Module.to", seconds_to_move, False, target), target=0.67)
        at_once = timed(f"ferry.to, {MANY:,} objects", seconds_for_many, MANY)
        yield Job(at_once, timed(f"{MANY // FEW} calls of {FEW:,}", seconds_for_many, FEW), target=0.5)
