"""A deep comparison that accepts nothing which a program could tell apart."""

import copyreg
import struct
import types

import numpy as np
import torch

from support.walk import STORAGES, parts, storages

_BY_EQUALITY = (
    *(type(None), type(...), bool, int, str, bytes, range, slice, type, types.FunctionType),
    *(types.BuiltinFunctionType, torch.dtype, torch.device, torch.layout, torch.qscheme, np.dtype),
)


def assert_same(actual, expected, *, layout=True):
    """Compares types, order, bits, flags, attributes and which objects are one object.

    With `layout`, also strides, offsets, whole storages and which tensors share one.
    """
    _Comparison(layout).run(actual, expected)


def value_bytes(tensor):
    """A dense tensor's stored elements in row-major order. Many dtypes have no copy kernel, so use bytes."""
    if tensor.numel() == 0:
        return b""
    size = tensor.element_size()
    strides = (*(stride * size for stride in tensor.stride()), 1)
    raw = torch.empty(0, dtype=torch.uint8)
    raw.set_(tensor.untyped_storage(), tensor.storage_offset() * size, (*tensor.shape, size), strides)
    return raw.numpy().tobytes()


def _storage_bytes(storage):
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).cpu().numpy().tobytes()


class _Pairing:
    """Checks that identities on the two sides correspond one to one."""

    def __init__(self):
        self.forward, self.backward, self.alive = {}, {}, []

    def is_new(self, actual, expected, identity, where):
        a, e = identity(actual), identity(expected)
        new = a not in self.forward
        assert self.forward.setdefault(a, e) == e, f"{where}: shared, but should be separate"
        assert self.backward.setdefault(e, a) == a, f"{where}: separate, but should be shared"
        self.alive.append((actual, expected))
        return new


class _Comparison:
    def __init__(self, layout):
        self.layout = layout
        self.objects, self.storages = _Pairing(), _Pairing()
        self.pending = []

    def run(self, actual, expected):
        self.later(actual, expected, "")
        while self.pending:
            self.compare(*self.pending.pop())

    def later(self, actual, expected, where):
        self.pending.append((actual, expected, where))

    def compare(self, actual, expected, where):
        _equal(type(actual), type(expected), where)
        if isinstance(expected, (float, complex)):
            bits = [struct.pack("dd", number.real, number.imag) for number in (actual, expected)]
            assert bits[0] == bits[1], f"{where}: {actual!r}, not {expected!r}"
        elif isinstance(expected, _BY_EQUALITY):
            _equal(actual, expected, where)
        elif isinstance(expected, tuple):
            self.sequence(actual, expected, where)
        elif isinstance(expected, STORAGES):
            _equal(getattr(actual, "dtype", None), getattr(expected, "dtype", None), where)
            self.storage(storages(actual)[0], storages(expected)[0], where)
        elif self.objects.is_new(actual, expected, id, where):
            self.contents(actual, expected, where)
            self.mapping(_attributes(actual), _attributes(expected), where)

    def contents(self, actual, expected, where):
        if isinstance(expected, torch.Tensor):
            self.tensor(actual, expected, where)
        elif isinstance(expected, dict):
            _equal(
                getattr(actual, "default_factory", None), getattr(expected, "default_factory", None), where
            )
            self.mapping(actual, expected, where)
        elif isinstance(expected, list):
            self.sequence(actual, expected, where)
        elif isinstance(expected, (set, frozenset)):
            self.sequence(sorted(actual, key=repr), sorted(expected, key=repr), where)
        else:
            self.sequence(_reduced(actual), _reduced(expected), f"{where}/<reduce>")

    def sequence(self, actual, expected, where):
        _equal(len(actual), len(expected), f"{where} (length)")
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            self.later(*pair, f"{where}/{index}")

    def mapping(self, actual, expected, where):
        assert len(actual) == len(expected), f"{where}: keys {list(actual)}, not {list(expected)}"
        for (actual_key, value), (key, expected_value) in zip(actual.items(), expected.items(), strict=True):
            self.later(value, expected_value, f"{where}/{key}")
            self.later(actual_key, key, f"{where} (key)")

    def tensor(self, actual, expected, where):
        for fact in ("dtype", "layout", "device", "requires_grad", "is_nested"):
            _equal(getattr(actual, fact), getattr(expected, fact), f"{where} ({fact})")
        if expected.is_nested:
            for pair in zip(actual.unbind(), expected.unbind(), strict=True):
                self.dense(*pair, where)
            return
        _equal(actual.shape, expected.shape, f"{where} (shape)")
        if expected.layout == torch.sparse_coo:
            _equal(actual.is_coalesced(), expected.is_coalesced(), f"{where} (coalesced)")
        if expected.is_quantized:
            self.later(_quantizer(actual), _quantizer(expected), f"{where} (quantizer)")
        for pair in zip(parts(actual), parts(expected), strict=True):
            self.dense(*pair, where)

    def dense(self, actual, expected, where):
        facts = ["size", "is_conj", "is_neg"] + (["stride", "storage_offset"] if self.layout else [])
        for fact in facts:
            _equal(getattr(actual, fact)(), getattr(expected, fact)(), f"{where} ({fact})")
        if expected.is_meta:
            return
        if self.layout:
            self.storage(actual.untyped_storage(), expected.untyped_storage(), where)
        else:
            assert value_bytes(actual) == value_bytes(expected), f"{where}: values differ"

    def storage(self, actual, expected, where):
        # Empty storages have no memory to share, and PyTorch itself makes a new one for each use.
        if expected.nbytes() == 0 or self.storages.is_new(actual, expected, lambda s: s._cdata, where):
            _equal(actual.nbytes(), expected.nbytes(), f"{where} (storage size)")
            assert _storage_bytes(actual) == _storage_bytes(expected), f"{where}: values differ"


def _equal(actual, expected, where):
    assert actual == expected, f"{where}: {actual!r}, not {expected!r}"


def _attributes(obj):
    # A jagged tensor's are its parts and the symbols for its ragged size, which differ on every load.
    jagged = isinstance(obj, torch.Tensor) and obj.layout == torch.jagged
    return {} if jagged else getattr(obj, "__dict__", {})


def _reduced(obj):
    """What pickle would store for an object of any other class."""
    reducer = copyreg.dispatch_table.get(type(obj))
    reduced = reducer(obj) if reducer else obj.__reduce_ex__(2)
    if isinstance(reduced, str):
        return [reduced]
    return [*reduced[:3], *(list(items or ()) for items in reduced[3:5])]


def _quantizer(tensor):
    if tensor.qscheme() == torch.per_tensor_affine:
        return tensor.qscheme(), tensor.q_scale(), tensor.q_zero_point()
    scales, zero_points = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
    return tensor.qscheme(), scales.tolist(), zero_points.tolist(), tensor.q_per_channel_axis()
