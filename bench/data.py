"""Makes the checkpoints that the suites share. torch.save writes each once, with storages tagged cuda:3."""

import multiprocessing
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

Shapes = dict[str, tuple[int, ...]]


def large(folder: Path) -> Path:
    """Returns the file L, which has 1 GiB in 290 tensors with the sizes of a transformer's."""
    return _cached(folder / "L.pt", _transformer_shapes)


def many(folder: Path) -> Path:
    """Returns the file M, which has 50,000 tensors of 16 values."""
    return _cached(folder / "M.pt", _tiny_shapes)


def very_many(folder: Path) -> Path:
    """Returns the file XM, which has ten times as many tensors as M."""
    return _cached(folder / "XM.pt", partial(_tiny_shapes, 500_000))


def huge(folder: Path) -> Path:
    """Returns the file XL, which has 10 GiB. The tensor "big" takes 4.5 GiB of that."""
    path = folder / "XL.pt"
    if not path.exists():
        _in_a_process(_write_huge, path)
    return path


def large_program(folder: Path, ending: str) -> Path:
    """Returns a program with the tensors of L. It is exported for the ending ".pt2", or traced."""
    path = folder / f"L-program{ending}"
    if not path.exists():
        _in_a_process(_write_program, path, _transformer_shapes())
    return path


def as_safetensors(source: Path) -> Path:
    """Returns a file with the same tensors that the safetensors library wrote."""
    path = source.with_suffix(".safetensors")
    if not path.exists():
        _in_a_process(_write_safetensors, path, source)
    return path


def module_for(source: Path, device: str) -> "torch.nn.Module":
    """Returns a module whose parameters have the file's keys and shapes, and are all ones."""
    import torch

    model = torch.nn.Module()
    for key, tensor in torch.load(source, map_location="meta").items():
        *parents, name = key.split(".")
        owner = model
        for parent in parents:
            if not hasattr(owner, parent):
                owner.add_module(parent, torch.nn.Module())
            owner = getattr(owner, parent)
        owner.register_parameter(name, torch.nn.Parameter(torch.ones_like(tensor, device=device)))
    return model


def _write_safetensors(path: Path, source: Path) -> None:
    import safetensors.torch
    import torch

    safetensors.torch.save_file(torch.load(source, map_location="cpu"), path)
    os.sync()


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


def _tiny_shapes(count: int = 50_000) -> Shapes:
    return {f"blocks.{i // 10}.part{i % 10}.weight": (4, 4) for i in range(count)}


def _cached(path: Path, shapes: Callable[[], Shapes]) -> Path:
    if not path.exists():
        _in_a_process(_write_random, path, shapes())
    return path


def _in_a_process(write: Callable[..., None], path: Path, *args: object) -> None:
    """Writes the file in a child process, because PyTorch cannot unregister the hook that tags storages."""
    writer = multiprocessing.get_context("spawn").Process(target=write, args=(path, *args))
    writer.start()
    writer.join()
    if writer.exitcode != 0:
        raise RuntimeError(f"could not write {path}")


def _write_random(path: Path, shapes: Shapes) -> None:
    import torch

    torch.manual_seed(0)
    _save({name: torch.rand(shape) for name, shape in shapes.items()}, path)


def _write_program(path: Path, shapes: Shapes) -> None:
    import torch
    from torch.jit._trace import trace

    class Summing(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.weights = torch.nn.ParameterList(torch.rand(shape) for shape in shapes.values())

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return torch.stack([weight.sum() + torch.ones(1, device=x.device) for weight in self.weights]) + x

    torch.manual_seed(0)
    unfinished = path.with_stem("partial")
    if path.suffix == ".pt2":
        torch.export.save(torch.export.export(Summing(), (torch.ones(1),)), unfinished)
    else:
        trace(Summing(), torch.ones(1), check_trace=False).save(str(unfinished))  # type: ignore[no-untyped-call]
    unfinished.rename(path)
    os.sync()


def _write_huge(path: Path) -> None:
    """Writes XL. The other tensors borrow the memory of "big", but each is saved as its own storage."""
    import torch

    torch.manual_seed(0)
    big = torch.rand(9 * 2**27)
    _save({"big": big} | {f"w{i}": torch.from_numpy(big.numpy()[i : i + 2**27]) for i in range(11)}, path)


def _save(state: dict[str, Any], path: Path) -> None:
    import torch

    torch.serialization.register_package(0, lambda storage: "cuda:3", lambda storage, tag: None)
    unfinished = path.with_suffix(".partial")
    torch.save(state, unfinished)
    unfinished.rename(path)
    os.sync()
