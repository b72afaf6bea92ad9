"""The ways to get a file's tensors into the caller's own memory. What a loader only lends is cloned."""

from collections.abc import Callable, Iterable
from pathlib import Path

import fastsafetensors
import runai_model_streamer
import safetensors.torch
import torch
import torch.utils.serialization.config

import tensorferry

State = dict[str, torch.Tensor]
Loader = Callable[[Path], State]

# These are imported at first use, which has to be off the clock too.
_IMPORTED = tensorferry.load, tensorferry.load_into, tensorferry.save


def _cloned(pairs: Iterable[tuple[str, torch.Tensor]]) -> State:
    return {name: tensor.clone() for name, tensor in pairs}


def ours(path: Path) -> State:
    return tensorferry.load(path, "cpu")  # type: ignore[no-any-return]


def torch_load(path: Path) -> State:
    return torch.load(path, "cpu")  # type: ignore[no-any-return]


def torch_mapped(path: Path) -> State:
    return _cloned(torch.load(path, "cpu", mmap=True).items())


def safetensors_mapped(path: Path) -> State:
    return _cloned(safetensors.torch.load_file(path).items())


def safetensors_pread(path: Path) -> State:
    return safetensors.torch.load_file(path, backend="pread")


def runai(path: Path) -> State:
    with runai_model_streamer.SafetensorsStreamer() as streamer:
        streamer.stream_file(str(path))
        return _cloned(streamer.get_tensors())


def fast_safetensors(path: Path) -> State:
    with fastsafetensors.fastsafe_open(str(path), nogds=True, device="cpu") as file:
        return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


RIVALS: dict[str, dict[str, Loader]] = {
    ".pt": {"torch.load, mapped and cloned": torch_mapped, "torch.load": torch_load},
    ".safetensors": {
        "safetensors, mapped and cloned": safetensors_mapped,
        "safetensors, pread": safetensors_pread,
        "runai-model-streamer": runai,
        "fastsafetensors": fast_safetensors,
    },
}
