"""Times loading, saving and moving with tensors on a real GPU. On a host that has none there are no rows."""

import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

import data
import tensorferry
from harness import Contender, Job, call


def finished(name: str, work: Callable[[], Any], output: Path | None = None) -> Contender:
    """Times a call until the GPU has done its part too."""

    def run() -> object:
        result = work()
        torch.cuda.synchronize()
        return result

    return call(name, run, output)


def file_jobs(label: str, source: Path, out: Path) -> Iterator[Job]:
    yield Job(
        finished(f"load {label} to cuda:0", lambda: tensorferry.load(source, "cuda:0")),
        finished("torch.load", lambda: torch.load(source, "cuda:0")),
        target=None,
    )
    state = tensorferry.load(source, "cuda:0")
    tensorferry.save(state, flat := out.with_suffix(".safetensors"), durable=False)
    yield Job(
        finished(f"load {label} as safetensors to cuda:0", lambda: tensorferry.load(flat, "cuda:0")),
        finished("safetensors", lambda: safetensors.torch.load_file(flat, "cuda:0")),
        target=None,
    )
    flat.unlink()
    yield Job(
        finished(f"save {label} from cuda:0", lambda: tensorferry.save(state, out, durable=False), out),
        finished("torch.save", lambda: torch.save(state, out), out),
        target=None,
    )


def jobs(folder: Path) -> Iterator[Job]:
    if not torch.cuda.is_available():
        print("There is no GPU, so nothing was measured.", file=sys.stderr)
        return
    yield from file_jobs("L", data.large(folder), folder / "out.pt")
    yield from file_jobs("M", data.many(folder), folder / "out.pt")
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(768, 12, batch_first=True), 12)
    yield Job(
        finished("to cuda:0 and back", lambda: tensorferry.to(tensorferry.to(model, "cuda:0"), "cpu")),
        finished("Module.to", lambda: model.to("cuda:0").to("cpu")),
        target=None,
    )
