"""The checkpoints that the suites share, written once by real torch.save with every storage on cuda:3."""

import multiprocessing
import os
from collections.abc import Callable
from pathlib import Path

Shapes = dict[str, tuple[int, ...]]


def large(folder: Path) -> Path:
    """L: 1 GiB in 290 tensors, with the mix of sizes of a transformer."""
    return _made(folder / "L.pt", _transformer_shapes)


def many(folder: Path) -> Path:
    """M: 50,000 tensors of 16 values."""
    return _made(folder / "M.pt", _tiny_shapes)


def _transformer_shapes() -> Shapes:
    width = 896
    linears = {"qkv": (3, 1), "projection": (1, 1), "up": (4, 1), "down": (1, 4)}
    shapes: Shapes = {"tokens.weight": (40_240, width), "positions.weight": (1024, width)}
    for layer in range(24):
        for name, (outputs, inputs) in linears.items():
            shapes[f"layers.{layer}.{name}.weight"] = (outputs * width, inputs * width)
            shapes[f"layers.{layer}.{name}.bias"] = (outputs * width,)
        for name in ("norm1.weight", "norm1.bias", "norm2.weight", "norm2.bias"):
            shapes[f"layers.{layer}.{name}"] = (width,)
    return shapes


def _tiny_shapes() -> Shapes:
    return {f"blocks.{i // 10}.part{i % 10}.weight": (4, 4) for i in range(50_000)}


def _made(path: Path, shapes: Callable[[], Shapes]) -> Path:
    if not path.exists():
        # In a process of its own, since PyTorch cannot forget a way of tagging.
        writer = multiprocessing.get_context("spawn").Process(target=_write, args=(path, shapes()))
        writer.start()
        writer.join()
        if writer.exitcode != 0:
            raise RuntimeError(f"could not write {path}")
    return path


def _write(path: Path, shapes: Shapes) -> None:
    import torch

    torch.manual_seed(0)
    torch.serialization.register_package(0, lambda storage: "cuda:3", lambda storage, tag: None)
    partial = path.with_suffix(".partial")
    torch.save({name: torch.rand(shape) for name, shape in shapes.items()}, partial)
    partial.rename(path)
    os.sync()
