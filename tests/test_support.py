"""The judges must be able to say no, or every test that relies on them passes for nothing."""

import argparse
import collections

import pytest
import torch
from hypothesis import given

from support import assert_same, load, load_tags, save
from support.strategies import states

ONES = torch.ones(2, 2)


def with_attribute(obj, **attributes):
    vars(obj).update(attributes)
    return obj


def quantized(scale):
    return torch.quantize_per_tensor(torch.zeros(2), scale, 0, torch.qint8)


DIFFERENT = {
    "type": (1, True),
    "float bits": (0.0, -0.0),
    "key order": ({"a": 1, "b": 1}, {"b": 1, "a": 1}),
    "key type": ({1: 0}, {"1": 0}),
    "length": ([1], [1, 1]),
    "set": ({1}, {2}),
    "dtype": (ONES, ONES.view(torch.int32)),
    "tensor bits": (torch.tensor(0.0), torch.tensor(-0.0)),
    "strides": (ONES, ONES.t()),
    "storage size": (ONES[0], torch.ones(2)),
    "tie": ([ONES, ONES], [ONES, ONES.detach()]),
    "view": ([ONES, ONES.detach()], [ONES, ONES.clone()]),
    "shared list": ([[]] * 2, [[], []]),
    "parameter": (ONES, torch.nn.Parameter(ONES, requires_grad=False)),
    "requires_grad": (ONES, ONES.detach().requires_grad_()),
    "metadata": (collections.OrderedDict(), with_attribute(collections.OrderedDict(), _metadata={})),
    "attribute": (argparse.Namespace(a=1), argparse.Namespace(a=2)),
    "deque": (collections.deque([1]), collections.deque([2])),
    "conjugate": (torch.tensor(1j), torch.tensor(1j).conj()),
    "sparse": (ONES.to_sparse(), (2 * ONES).to_sparse()),
    "quantized": (quantized(1.0), quantized(2.0)),
    "nested": (torch.nested.nested_tensor([ONES]), torch.nested.nested_tensor([2 * ONES])),
}


@pytest.mark.parametrize("difference", DIFFERENT)
def test_assert_same_notices(difference):
    one, other = DIFFERENT[difference]
    assert_same(one, one)
    for pair in ((one, other), (other, one)):
        with pytest.raises(AssertionError):
            assert_same(*pair)


@given(states())
def test_assert_same_accepts_what_torch_reads_back(state):
    assert_same(load(save(state, "state.pt", "cuda:3")), state)


@pytest.mark.parametrize("legacy", [False, True])
def test_tags_are_real(legacy):
    save({"a": torch.ones(1), "b": [torch.ones(1)]}, "in.pt", "cuda:99", {"b": "cpu"}, legacy=legacy)
    assert load_tags("in.pt") == {"a": "cuda:99", "b/0": "cpu"}
    with pytest.raises(RuntimeError, match="CUDA"):
        torch.load("in.pt", weights_only=False)
