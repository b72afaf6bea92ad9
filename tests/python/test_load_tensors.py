"""`load` builds every dtype and kind of tensor as torch.load does."""

import pytest
import torch
from torch.nested._internal.nested_tensor import NestedTensor, _rebuild_njt
from torch.testing._internal.two_tensor import TwoTensor

import tensorferry as ferry
from support import assert_same, load, save
from support.states import tensor_of_each_dtype
from support.strategies import random_tensor


def test_every_dtype_that_torch_saves():
    state = {
        name: [tensor.dtype, tensor, random_tensor((4,), tensor.dtype)[1:]]
        for name, tensor in tensor_of_each_dtype().items()
    }
    assert_same(ferry.load(save(state, "in.pt")), load("in.pt"))


class Subclass(torch.Tensor):
    pass


def annotated(tensor):
    tensor.note = ["kept", torch.ones(1)]
    return tensor


def matrix():
    return torch.tensor([[1.0, 0, 0, 2], [0, 0, 3, 0]])


def ragged(layout):
    return torch.nested.nested_tensor([torch.ones(2, 3), torch.zeros(4, 3)], layout=layout)


KINDS = {
    "parameter": lambda: torch.nn.Parameter(matrix()),
    "frozen parameter": lambda: torch.nn.Parameter(matrix(), requires_grad=False),
    "parameter with attributes": lambda: annotated(torch.nn.Parameter(matrix())),
    "tensor with attributes": lambda: annotated(matrix()),
    "requires grad": lambda: annotated(matrix().requires_grad_()),
    "buffer": lambda: torch.nn.Buffer(matrix()),
    "subclass": lambda: annotated(matrix().as_subclass(Subclass)),
    "transposed": lambda: matrix().t(),
    "channels last": lambda: torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last),
    "odd strides of size one": lambda: matrix().as_strided((1, 8, 1), (5, 1, 7)),
    "overlapping": lambda: matrix().as_strided((4, 5), (1, 1)),
    "broadcast": lambda: matrix().expand(3, 2, 4),
    "empty": lambda: torch.empty(0, 3),
    "scalar": lambda: torch.tensor(1.5),
    "conjugate": lambda: torch.tensor([1 + 2j]).conj(),
    "negative": lambda: torch.tensor([1 + 2j]).conj().imag,
    "coo": lambda: matrix().to_sparse(),
    "coo parameter": lambda: torch.nn.Parameter(matrix().to_sparse()),
    "uncoalesced coo": lambda: torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (4,)),
    "csr": lambda: matrix().to_sparse_csr(),
    "csc": lambda: matrix().to_sparse_csc(),
    "bsr": lambda: matrix().to_sparse_bsr((1, 2)),
    "bsc": lambda: matrix().to_sparse_bsc((1, 2)),
    "quint8": lambda: torch.quantize_per_tensor(matrix(), 0.5, 1, torch.quint8),
    "qint32": lambda: torch.quantize_per_tensor(matrix(), 0.5, 1, torch.qint32),
    "quint4x2": lambda: torch.quantize_per_tensor(matrix(), 0.5, 1, torch.quint4x2),
    "per channel": lambda: torch.quantize_per_channel(
        matrix(), torch.tensor([0.5, 0.25]), torch.tensor([0, 1]), 0, torch.qint8
    ),
    "strided nested": lambda: ragged(torch.strided),
    "transposed nested": lambda: ragged(torch.strided).transpose(1, 2),
    "jagged nested": lambda: ragged(torch.jagged),
    "meta": lambda: torch.empty(2, 4, device="meta"),
    "meta parameter": lambda: torch.nn.Parameter(torch.empty(2, 4, device="meta")),
    "wrapper": lambda: TwoTensor(matrix(), -matrix()),
    "typed storage": lambda: matrix().storage(),
    "untyped storage": lambda: matrix().untyped_storage(),
}


def trusting(*wanted):
    """Leaving `safe_globals` would also forbid what PyTorch had allowed by itself."""
    return torch.serialization.safe_globals(list(set(wanted) - set(torch.serialization.get_safe_globals())))


@pytest.mark.parametrize("name", KINDS)
def test_kind_of_tensor(name):
    expected = load(save({"x": KINDS[name]()}, "in.pt"))
    with trusting(Subclass, TwoTensor, NestedTensor, _rebuild_njt):
        assert_same(ferry.load("in.pt"), expected)
        assert_same(ferry.load("in.pt", mmap=True), expected)
        assert_same(ferry.load("in.pt", lambda storage, _: storage), expected)
        with torch.device("meta"):  # A default device is for new tensors.
            under_a_default = ferry.load("in.pt")
        assert_same(under_a_default, expected)
    assert_same(ferry.load("in.pt", weights_only=False), expected)
