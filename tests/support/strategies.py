"""Hypothesis strategies for the state that people save. conftest.py makes every run draw the same cases."""

import collections
import math
import random

import torch
from hypothesis import strategies as st

CLASSIC_DTYPES = [
    *(torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.complex64, torch.complex128),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
]
# These are saved over untyped storages, which PyTorch cannot read back from its legacy format.
NEWER_DTYPES = [torch.uint16, torch.uint32, torch.uint64, torch.float8_e4m3fn, torch.float8_e5m2]

devices = st.sampled_from(["cpu", "cuda:0", "cuda:1", "cuda:3", "cuda:12", "mps:0", "xpu:1"])

# Mostly the characters that mean something in a path, and those that a terminal would obey.
awkward_text = st.text('ab01./*="\\[]<>- \n\x1bé層', max_size=5)
keys = st.one_of(st.sampled_from(["weight", "bias", "0", "layer.0.weight"]), awkward_text, st.integers(-2, 3))
scalars = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**70), 2**70),
    st.floats(),
    st.text(max_size=8),
    st.binary(min_size=1, max_size=8),
    st.sampled_from([torch.float16, torch.Size([2, 3]), torch.device("cpu"), "cuda:3"]),
)


def random_tensor(shape, dtype, seed=0):
    """Random bits, so that NaN payloads and signed zeros are among the values."""
    count = math.prod(shape)
    if count == 0:
        return torch.empty(shape, dtype=dtype)
    raw = torch.tensor(list(random.Random(seed).randbytes(count * dtype.itemsize)), dtype=torch.uint8)
    return (raw & 1 if dtype == torch.bool else raw).view(dtype).reshape(shape)


@st.composite
def tensors(draw, dtypes=(*CLASSIC_DTYPES, *NEWER_DTYPES)):
    """A contiguous tensor or Parameter that owns its storage."""
    shape = draw(st.lists(st.sampled_from([3, 1, 2, 5, 4, 0]), max_size=3))
    tensor = random_tensor(shape, draw(st.sampled_from(dtypes)), draw(st.integers(0, 2**16)))
    trainable = tensor.dtype in (torch.float32, torch.bfloat16) and draw(st.booleans())
    if draw(st.booleans()):
        return torch.nn.Parameter(tensor, requires_grad=trainable)
    return tensor.requires_grad_(trainable)


@st.composite
def views(draw, base):
    """Another tensor over `base`'s storage: sliced, permuted or broadcast."""
    view = base.detach()
    view = view[tuple(slice(draw(st.integers(0, n)), None, draw(st.integers(1, 2))) for n in view.shape)]
    view = view.permute(draw(st.permutations(range(view.dim()))))
    return view.expand(2, *view.shape) if draw(st.booleans()) else view


def _with_metadata(items):
    state = collections.OrderedDict(items)
    state._metadata = collections.OrderedDict({"": {"version": 1}})
    return state


def _containers(children):
    lists, dicts = st.lists(children, max_size=4), st.dictionaries(keys, children, max_size=4)
    return st.one_of(dicts, lists, lists.map(tuple), dicts.map(_with_metadata))


@st.composite
def states(draw, dtypes=(*CLASSIC_DTYPES, *NEWER_DTYPES), cycles=True):
    """A dict of nested containers with at least one tensor, and with ties, views and shared containers."""
    bases = draw(st.lists(tensors(dtypes), min_size=1, max_size=4))
    ties = st.sampled_from(bases)
    leaves = st.one_of(ties, ties.flatmap(views), scalars)
    state = draw(st.dictionaries(keys, st.recursive(leaves, _containers, max_leaves=8), max_size=4))
    state["bases"] = bases
    if draw(st.booleans()):
        state["again"] = draw(st.sampled_from(list(state.values())))
    if cycles and draw(st.booleans()):
        state["cycle"] = [state]
    return state
