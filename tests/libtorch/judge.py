"""Real PyTorch's half of the LibTorch tests. ctest runs `judge.py before DIR`, the C++ half, then `after`."""

import argparse
import shutil
import sys
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import nn, optim

import tensorferry as ferry

sys.path.insert(0, str(Path(__file__).parent.parent))
from support import programs

OPTIMIZERS = {
    "sgd": (optim.SGD, {"lr": 0.01, "momentum": 0.9, "weight_decay": 0.01}),
    "sgd_plain": (optim.SGD, {"lr": 0.01}),
    "adam": (optim.Adam, {"lr": 0.002, "betas": (0.8, 0.99)}),
    "adam_amsgrad": (optim.Adam, {"lr": 0.002, "amsgrad": True, "weight_decay": 0.01}),
    "adamw": (optim.AdamW, {"lr": 0.002, "weight_decay": 0.1}),
    "rmsprop": (optim.RMSprop, {"lr": 0.001, "alpha": 0.9}),
    "rmsprop_centered": (optim.RMSprop, {"lr": 0.0005, "centered": True, "momentum": 0.5}),
}


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.BatchNorm1d(8), nn.Linear(8, 2))


def groups(model, **last):
    parameters = list(model.parameters())
    return [{"params": parameters[:4]}, {"params": parameters[4:], **last}]


def train(model, optimizer, data, first, count):
    for step in range(first, first + count):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(data["x"][step]), data["y"][step]).backward()
        optimizer.step()


def tensor_kinds():
    grid = torch.arange(6.0).reshape(2, 3)
    scales, zeros = torch.tensor([0.5, 1.0]), torch.tensor([0, 1])
    return {
        "grid": grid,
        "column": grid[:, 1],
        "parameter": nn.Parameter(grid.clone()),
        "bfloat16": grid.bfloat16(),
        "coo": grid.to_sparse(),
        "csr": grid.to_sparse_csr(),
        "csc": grid.to_sparse_csc(),
        "bsr": grid.to_sparse_bsr((1, 3)),
        "per_tensor": torch.quantize_per_tensor(grid, 0.5, 1, torch.quint8),
        "per_channel": torch.quantize_per_channel(grid, scales, zeros, 0, torch.qint8),
        "conjugate": torch.tensor([1 + 2j]).conj(),
        "empty": torch.empty(0, 3),
        "meta": grid.to("meta"),
        "nested": torch.nested.nested_tensor([grid[0], grid[1, :2]]),
        "numpy_scalar": np.float64(0.25),
    }


# The module Odd of exclusions.h has the same buffers. A path needs quotes for all but the last three.
ODD_KEYS = ["a/b", "a*b", "a=b", 'a"b', "tab\t", "[0]", "<x>", " edge", "ab", "é", "_frozen_fingerprints_too"]
ODD_SELECTORS = [
    '"a/b"',
    '"a*b"',
    '"a=b"',
    r'"a\"b"',
    r'"tab\t"',
    '"[0]"',
    '"<x>"',
    '" edge"',
    "a*",
    "*b",
    "t*",
    "é",
]


def kept_by_exclude(selector):
    module = nn.Module()
    for key in ODD_KEYS:
        module.register_buffer(key, torch.ones(1))
    ferry.exclude(module, selector)
    return list(module.state_dict())


def save_frozen(folder):
    """Saves checkpoints that have fingerprints in place of the weights that net.pt and weights.pt hold."""
    model = network()
    model.load_state_dict(torch.load(folder / "net.pt"))
    model[0].requires_grad_(False)
    model[3].bias.data.fill_(7)
    ferry.exclude_frozen(model)
    state = model.state_dict()
    torch.save({"state_dict": state, "child.seen": 1}, folder / "frozen.pt")
    torch.save({key: value.double() for key, value in state.items()}, folder / "frozen_cast.pt")
    safetensors.torch.save_file(state, folder / "frozen.safetensors")
    torch.save(nn.ModuleDict({"child": model}).state_dict(), folder / "frozen_child.pt")

    # These end at every position in a block of SHA-256, and the last is hashed in pieces.
    weights = {
        f"bytes{size}": torch.randint(256, (size,), dtype=torch.uint8) for size in (*range(130), 2**20 + 3)
    }
    dtypes = (torch.float64, torch.float16, torch.bfloat16, torch.complex64, torch.int64, torch.bool)
    weights |= {f"dtype{i}": torch.randint(2, (2, 3)).to(dtype) for i, dtype in enumerate(dtypes)}
    weights |= {
        "scalar": torch.tensor(1.5),
        "transposed": torch.rand(3, 4).t(),
        "é\N{GRINNING FACE}/": torch.rand(1),
    }
    weights["conjugate"] = torch.tensor([1 + 2j]).conj()
    module = nn.ParameterDict(
        {key: nn.Parameter(value, requires_grad=False) for key, value in weights.items()}
    )
    ferry.exclude_frozen(module)
    assert list(module.state_dict()) == ["_frozen_fingerprints"]
    torch.save(weights, folder / "weights.pt")
    torch.save(module.state_dict(), folder / "weights_frozen.pt")


def save_programs(folder, model):
    torch.export.save(torch.export.export(model, (torch.ones(2, 4),)), folder / "net.pt2")
    sample = programs.SAMPLES["traced_cuda3.pt"]
    torch.save(
        {name: torch.tensor(sample[name]) for name in ("input", "output")}, folder / "traced_sample.pt"
    )
    norms = nn.Sequential(nn.LayerNorm(4), nn.LayerNorm(4)).eval()
    for version in (0, 1):
        norms[1].bias.data.fill_(version / 2)
        programs.freeze(programs.script(norms)).save(str(folder / f"program_twins{version}.pt"))
    layers = [nn.Linear(4, 4), nn.Linear(4, 4)]
    for version, order in enumerate((layers, layers[::-1])):
        frozen = programs.freeze(programs.script(nn.Sequential(*order).eval()))
        frozen.save(str(folder / f"program_swapped{version}.pt"))
    for kind in programs.MAKERS:
        for seed in (0, 1):
            programs.make(kind, folder / f"program_{kind}{seed}.pt", seed)


def before(folder):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    torch.manual_seed(0)
    data = {"x": torch.randn(25, 16, 4), "y": torch.randn(25, 16, 2)}
    torch.save(data, folder / "data.pt")
    torch.save(tensor_kinds(), folder / "kinds.pt")
    for name, (kind, settings) in OPTIMIZERS.items():
        model = network()
        optimizer = kind(groups(model, lr=settings["lr"] / 2), **settings)
        train(model, optimizer, data, 0, 5)
        begun = {"state_dict": model.state_dict(), "optimizer": optimizer.state_dict(), "step": 5}
        torch.save(begun, folder / f"{name}.begun_in_python")
        train(model, optimizer, data, 5, 20)
        torch.save(model.state_dict(), folder / f"{name}.ended_in_python")

    state = model.state_dict()
    torch.save(state, folder / "net.pt")
    torch.save(state, folder / "net_legacy.pt", _use_new_zipfile_serialization=False)
    safetensors.torch.save_file(state, folder / "net.safetensors")
    torch.save(model, folder / "net_whole.pt")
    torch.save({"model": nn.ModuleDict({"module": model}).state_dict()}, folder / "net_wrapped.pt")
    nested = nn.ModuleDict({"outer": nn.ModuleDict({"a/b": nn.ModuleDict({"inner": model})})})
    torch.save({"model": nested.state_dict()}, folder / "net_nested.pt")
    torch.save(nested, folder / "net_nested_whole.pt")
    torch.save(argparse.Namespace(**state), folder / "net_attributes.pt")

    shared = nn.Linear(2, 2)
    shared.register_buffer("unsaved", torch.ones(1), persistent=False)
    twice = nn.Sequential(shared, shared)
    vars(shared)["owner"] = twice
    torch.save({"whole": twice, "state": twice.state_dict()}, folder / "shared_whole.pt")

    torch.save(
        {"keys": ODD_KEYS, "kept": [(s, kept_by_exclude(s)) for s in ODD_SELECTORS]}, folder / "odd_keys.pt"
    )
    save_frozen(folder)
    save_programs(folder, model.eval())


def after(folder):
    data = torch.load(folder / "data.pt")
    for name, (kind, _) in OPTIMIZERS.items():
        begun = torch.load(folder / f"{name}.begun_in_cpp")
        model = network()
        optimizer = kind(groups(model), lr=1.0)
        model.load_state_dict(begun["state_dict"])
        optimizer.load_state_dict(begun["optimizer_states"][0])
        train(model, optimizer, data, begun["step"], 20)
        ended = torch.load(folder / f"{name}.ended_in_cpp")["state_dict"]
        print("resuming", name)
        torch.testing.assert_close(model.state_dict(), ended, rtol=0, atol=1e-6)

    expected = dict(torch.load(folder / "net.pt"))
    torch.testing.assert_close(
        safetensors.torch.load_file(folder / "cpp.safetensors"), expected, rtol=0, atol=0
    )
    values = torch.load(folder / "cpp_values.pt")
    grid, column = values.pop("grid"), values.pop("column")
    assert torch.equal(grid, torch.arange(6.0).reshape(2, 3))
    assert column.tolist() == [1, 4]
    assert column.untyped_storage().data_ptr() == grid.untyped_storage().data_ptr()
    assert values == {"name": "é", "list": [1, 2.5, True, None], "pair": (1, "b"), "sizes": [2, 3]}


if __name__ == "__main__":
    {"before": before, "after": after}[sys.argv[1]](Path(sys.argv[2]))
