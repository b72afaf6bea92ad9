"""Real PyTorch's half of the LibTorch tests. ctest runs `judge.py before DIR`, the C++ half, then `after`."""

import shutil
import sys
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import nn, optim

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
