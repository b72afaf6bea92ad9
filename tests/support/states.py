"""Fixed states that the tests of several front ends save."""

import torch

from support.strategies import random_tensor
from support.tagged import load, save


def training_state():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.BatchNorm1d(3))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.rand(5, 4)).sum().backward()
    optimizer.step()
    return {"epoch": 3, "state_dict": model.state_dict(), "optimizer": optimizer.state_dict()}


def tensor_of_each_dtype():
    """Of each that this PyTorch can save and load, other than the quantized ones."""
    state = {}
    for dtype in {value for value in vars(torch).values() if isinstance(value, torch.dtype)}:
        if not str(dtype).startswith(("torch.qint", "torch.quint")):
            try:
                load(save(tensor := random_tensor((2, 3), dtype), "probe.pt"))
            except KeyError:  # The sub-byte integers have a name, but no storage type.
                continue
            state[str(dtype)] = tensor
    assert len(state) >= 20
    return state
