"""The finer rules for mixing devices. A real GPU and ATen's own table are the judges."""

import functools
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import torchgen
import yaml


def put(target, index, value=0.0):
    target[index] = value
    return target


def ones(*shape, on):
    return torch.ones(shape, device=on)


ACCEPTED = {
    "a CPU tensor is written at device indices": lambda d: put(torch.ones(3), torch.tensor([0], device=d)),
    "a CPU tensor is written at a device mask": lambda d: put(torch.ones(3), ones(3, on=d) > 0),
    "a CPU tensor is filled from a device scalar": lambda d: torch.ones(3).fill_(ones(on=d) - 1),
    "probabilities on the CPU": lambda d: ones(3, on=d).bernoulli_(torch.zeros(3)),
    "a CPU scalar is chosen": lambda d: torch.where(ones(3, on=d) < 0, ones(3, on=d), torch.tensor(0.0)),
    "CTC's targets and lengths on the CPU": lambda d: F.ctc_loss(
        torch.zeros(1, 1, 2, device=d),
        torch.ones(1, 1, dtype=torch.long),
        torch.tensor([1]),
        torch.tensor([1]),
    ),
    "each pair of a foreach on its own device": lambda d: torch._foreach_sub(
        pair := [ones(1, on=d), torch.ones(1)], pair
    )[0],
}

REFUSED = {
    "a CPU generator": lambda d: torch.randn(3, device=d, generator=torch.Generator()),
    "a device generator for a CPU tensor": lambda d: torch.randn(3, generator=torch.Generator(d)),
    "a device generator for a permutation": lambda d: torch.randperm(3, generator=torch.Generator(d)),
    "a CPU scalar is stacked": lambda d: torch.stack([ones(on=d), torch.tensor(1.0)]),
    "a CPU scalar is a mask": lambda d: ones(3, on=d).masked_fill(torch.tensor(True), 0),
    "values on the CPU": lambda d: put(ones(3, on=d), torch.tensor([0, 1]), torch.ones(2)),
    "lengths on the device": lambda d: torch.nn.utils.rnn.pack_padded_sequence(
        ones(2, 1, 1, on=d), torch.tensor([2], device=d)
    ),
}


@pytest.mark.parametrize("call", ACCEPTED.values(), ids=ACCEPTED)
def test_accepted(device, call):
    assert call(device).flatten()[0] == 0


@pytest.mark.parametrize("call", REFUSED.values(), ids=REFUSED)
def test_refused(device, call):
    with pytest.raises(RuntimeError, match=r"device|CPU"):
        call(device)


def test_indices_on_another_device_may_write_but_not_read(device, other_device):
    index = torch.tensor([0], device=other_device)
    assert put(ones(2, on=device), index).tolist() == [0, 1]
    with pytest.raises(RuntimeError, match="indices should be either on cpu or on the same device"):
        ones(2, on=device)[index]


@functools.cache
def binary_operators():
    """Yields the operators of two tensors that have a CUDA kernel, and whether that has a generated check."""
    table = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    found = {}
    for entry in yaml.load(table.read_text(), yaml.CSafeLoader):
        name, _, signature = entry["func"].partition("(")
        if signature == "Tensor self, Tensor other) -> Tensor" and "structured_delegate" in entry:
            found[name] = entry.get("device_check") != "NoCheck"
    return found


def test_a_cpu_scalar_is_refused_exactly_where_aten_generates_a_check(device, simulation):
    outcomes = {}
    for name in binary_operators():
        base, _, overload = name.partition(".")
        operator = getattr(getattr(torch.ops.aten, base), overload or "default")
        try:
            operator(ones(2, on=device), torch.tensor(1.0))
            outcomes[name] = False
        except RuntimeError as error:  # Those for integers fail later, for the dtype.
            outcomes[name] = "same device" in str(error)
    assert len(outcomes) > 30
    assert outcomes == binary_operators()
