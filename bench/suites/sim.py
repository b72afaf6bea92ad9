"""Times a CNN's training step on sim, against the same step on the CPU.

Enabling sim cannot be undone, so both sides run in a child process.
"""

import copy
import functools
import multiprocessing
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from torch import nn

import tensorferry.sim
from harness import Contender, Job

STEPS = 20

# Each size is (channels, batch size, image side). The tiny CNN mostly measures the overhead per call.
SIZES = {"CNN": (32, 32, 32), "tiny CNN": (4, 4, 12)}


@functools.cache
def network(channels: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(3, channels, 3, padding=1), nn.BatchNorm2d(channels), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(channels, 2 * channels, 3, padding=1), nn.BatchNorm2d(2 * channels), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2 * channels, 10)),
    )


def seconds_per_step(device: str, channels: int, batch: int, side: int) -> float:
    model = copy.deepcopy(network(channels)).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    images, labels = torch.randn(batch, 3, side, side), torch.randint(10, (batch,))
    start = time.perf_counter()
    for _ in range(STEPS):
        optimizer.zero_grad()
        torch.autograd.backward(nn.functional.cross_entropy(model(images.to(device)), labels.to(device)))
        optimizer.step()
    return (time.perf_counter() - start) / STEPS


def jobs(folder: Path) -> Iterator[Job]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), tensorferry.sim.enable) as child:

        def on(name: str, device: str, size: tuple[int, int, int]) -> Contender:
            return Contender(name, lambda: child.submit(seconds_per_step, device, *size).result())

        for name, size in SIZES.items():
            yield Job(on(f"{name} step on sim:3", "sim:3", size), on("the CPU", "cpu", size), target=0.5)
