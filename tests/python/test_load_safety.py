"""What `load` builds without being asked, what it refuses, and that a crafted file gets nothing run."""

import argparse
import collections
import enum
import fractions
import io
import pathlib
import pickle
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

import tensorferry as ferry
from support import FIXTURES, assert_same, load, save


class Config:
    def __init__(self):
        self.weight = torch.ones(2)


class Colour(enum.Enum):
    RED = 1


class Call:
    """Pickles as whatever it is given."""

    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


def load_bytes(content, **options):
    return ferry.load(io.BytesIO(content), **options)


# Allowlisted values


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_allowlisted_classes(protocol):
    namespace = argparse.Namespace(lr=0.1, out=Path("a/b"), weight=torch.ones(1))
    namespace.me = namespace
    state = {
        "namespace": namespace,
        "paths": [Path(), pathlib.PurePosixPath("/a"), pathlib.PureWindowsPath("C:/a")],
        "sets": [{1, 2}, frozenset({("a", 1)}), set()],
        "defaults": [collections.defaultdict(factory, a=1) for factory in (list, int, dict, set, None)],
        "counter": collections.Counter("aab"),
        "bytes": [b"", b"\xff", bytearray(b"\x80")],
        "torch": [torch.Size([2]), torch.Size(), torch.device("cuda", 1), torch.bfloat16, torch.sparse_csr],
        "names": [torch.per_tensor_affine, torch.Tensor, torch.FloatTensor, float, np.float32, np.bool_],
    }
    assert_same(ferry.load(save(state, "in.pt", pickle_protocol=protocol)), load("in.pt"))


def test_path_from_windows_or_a_newer_python():
    assert load_bytes(b"\x80\x02cpathlib\nWindowsPath\nVC:/a\n\x85R.") == pathlib.PureWindowsPath("C:/a")
    assert load_bytes(b"\x80\x02cpathlib._local\nPosixPath\nV/a\n\x85R.") == Path("/a")


NUMPY = {
    "plain": np.arange(6.0).reshape(2, 3),
    "every number": [np.ones(2, code) for code in "?bBhHiIlLefdFD"],
    "fortran": np.asfortranarray(np.arange(6).reshape(2, 3)),
    "permuted": np.arange(24).reshape(2, 3, 4).transpose(1, 0, 2),
    "strided": np.arange(10)[::3],
    "empty": [np.empty((0, 3)), np.array(1.5), np.array([""])],
    "big-endian": [np.arange(3, dtype=">i4"), np.array([1j], ">c8"), np.array(["é"], ">U1")],
    "strings": [np.array(["a", "é層"]), np.array([b"a", b"\xff\0b"])],
    "times": [np.array(["2020-01-02", "NaT"], "M8[ns]"), np.array([3], "m8[15m]"), np.array([], "M8")],
    "structured": np.array([(1, (2.0, 3.0), ("x",))], [("a", ">i2"), ("b", "f4", 2), ("c", [("d", "U2")])]),
    "aligned": np.zeros(2, np.dtype([(("title", "a"), "i4"), ("b", "i4")], align=True)),
    "scalars": [np.float64(0.1), np.int8(-1), np.True_, np.str_("é"), np.str_(""), np.bytes_(b"x")],
    "time scalars": [np.datetime64("2020-01-02"), np.timedelta64(3, "s")],
    "dtypes": [np.dtype("f2"), np.dtype(">u8"), np.dtype("V3"), np.dtype("i4", metadata={"a": 1})],
    "random state": np.random.RandomState(0).get_state(),
}


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("name", NUMPY)
def test_numpy(name, protocol):
    assert_same(ferry.load(save(NUMPY[name], "in.pt", pickle_protocol=protocol)), load("in.pt"))


def test_numpy_arrays_are_writable_and_stay_tied():
    array = np.zeros(3)
    first, second = ferry.load(save([array, array], "in.pt"))
    first += 1
    assert second.tolist() == [1, 1, 1]
    assert first.flags.owndata


def test_numpy_1_file():
    source = FIXTURES / "t11_python_objects.pt"
    assert_same(ferry.load(source, lambda storage, _: storage), load(source))


PYTHON_2_ARRAY = (
    b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\0\x85U\1b\x87R(K\1K\1\x85"
    b"cnumpy\ndtype\nU\2f4K\0K\1\x87R(K\3U\1<NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\0tb\x89U\4%btb"
)


@pytest.mark.parametrize("value", [-1.5, 2.0], ids=["binary", "ascii"])
@pytest.mark.parametrize("encoding", ["utf-8", "latin1", "bytes"])
def test_python_2_array(encoding, value):
    content = b"\x80\x02" + PYTHON_2_ARRAY % struct.pack("<f", value) + b"."
    assert_same(load_bytes(content, encoding=encoding), np.array([value], "f4"))


@pytest.mark.parametrize("encoding", ["utf-8", "latin1", "bytes"])
def test_python_2_text(encoding):
    content = b"\x80\x02]U\2\xc3\xa9a."
    assert load_bytes(content, encoding=encoding) == pickle.loads(content, encoding=encoding)


@pytest.mark.parametrize("value", [np.array([None]), np.zeros(1, [("a", "O")]), np.ma.array([1])])
def test_numpy_with_objects_or_a_subclass_is_refused(value):
    with pytest.raises(ferry.UnsafeFileError, match=r"numpy\S* at x"):
        ferry.load(save({"x": value}, "in.pt"))


def test_numpy_dtype_that_hides_its_objects():
    function, args, state = np.dtype([("a", "O")]).__reduce__()
    lying = Call(function, args, (*state[:7], 0))
    function, args, _ = np.zeros(1).__reduce__()
    save(Call(function, args, (1, (1,), lying, False, b"A" * 8)), "in.pt")
    for unknown in ("error", "placeholder"):
        with pytest.raises(ferry.UnsafeFileError):
            ferry.load("in.pt", unknown=unknown)


def test_numpy_array_with_too_little_data():
    function, args, _ = np.zeros(1).__reduce__()
    with pytest.raises(ferry.DamagedFileError, match=r"in\.pt.*numpy"):
        ferry.load(save(Call(function, args, (1, (99,), np.dtype("f8"), False, b"A" * 8)), "in.pt"))


# Other classes


def test_unknown_classes_are_listed_with_paths_and_remedies():
    state = {"w": torch.ones(1), "a": {"cfg": Config()}, "b": [Config(), fractions.Fraction(1, 2)], "c": len}
    with pytest.raises(pickle.UnpicklingError) as caught:
        ferry.load(save(state, "in.pt"))
    assert caught.type is ferry.UnsafeFileError
    for text in ("in.pt", "Config at a/cfg.*b/0", "fractions.Fraction at b/1", "builtins.len at c"):
        assert caught.match(text)
    for remedy in ("drop=", 'unknown="placeholder"', "add_safe_globals", "weights_only=False"):
        assert caught.match(remedy)
    assert_same(ferry.load("in.pt", drop=["a", "b", "c"]), {"w": state["w"]})
    assert_same(ferry.load("in.pt", root="a/cfg/weight"), torch.ones(2))


def test_class_that_is_only_an_argument_has_a_path():
    with pytest.raises(ferry.UnsafeFileError, match=r"collections\.defaultdict at x(?s:.*)Config"):
        ferry.load(save({"x": collections.defaultdict(Config)}, "in.pt"))


def test_all_that_a_tensor_needs_is_listed_at_once(monkeypatch):
    monkeypatch.setattr(torch.serialization, "get_safe_globals", list)  # PyTorch 2.6 allows them by itself.
    jagged = torch.nested.nested_tensor([torch.ones(2)], layout=torch.jagged)
    with pytest.raises(ferry.UnsafeFileError, match=r"NestedTensor at x\n.*_rebuild_njt at x\n"):
        ferry.load(save({"x": jagged, "y": TwoTensor(torch.ones(1), torch.ones(1))}, "in.pt"))
    with pytest.raises(ferry.UnsafeFileError, match="TwoTensor at y\n"):
        ferry.load("in.pt")


def test_safe_globals_are_honoured_while_they_last():
    save({"config": Config(), "colour": Colour.RED, "class": Config}, "in.pt")
    with torch.serialization.safe_globals([Config, Colour]):
        assert_same(ferry.load("in.pt"), torch.load("in.pt"))
    with pytest.raises(ferry.UnsafeFileError):
        ferry.load("in.pt")


def test_safe_global_under_another_name():
    with torch.serialization.safe_globals([(Config, "gone.Old")]):
        assert type(load_bytes(b"\x80\x02cgone\nOld\n)\x81.")) is Config


def test_whole_module():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU())
    for legacy in (False, True):
        save(model, "in.pt", "cuda:3", legacy=legacy)
        assert_same(ferry.load("in.pt", "cpu", weights_only=False), model)
        with torch.serialization.safe_globals([type(module) for module in model.modules()]):
            assert_same(ferry.load("in.pt", "cpu"), model)


def test_class_that_cannot_be_imported():
    with pytest.raises(ModuleNotFoundError, match=r'(?s)gone\.Old.*unknown="placeholder"'):
        load_bytes(b"\x80\x02cgone\nOld\n)\x81.", weights_only=False)


def test_torchs_switch_that_forbids_imports(monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "1")
    assert_same(ferry.load(save([torch.ones(1)], "in.pt"), weights_only=False), [torch.ones(1)])
    with pytest.raises(ferry.UnsafeFileError, match="TORCH_FORCE_WEIGHTS_ONLY_LOAD"):
        ferry.load(save(Config(), "in.pt"), weights_only=False)


# Crafted files


def shared_config():
    return Config


MARK = b"}Vmarked\nK\1s"
TARGETS = {
    b"ctorch._utils\n_rebuild_tensor_v2\n": torch._utils._rebuild_tensor_v2,
    b"ctorch.serialization\n_get_layout\n": torch.serialization._get_layout,
    b"cargparse\nNamespace\n": argparse.Namespace,
    b"ctorch\nTensor\n": torch.Tensor,
    b"ccollections\nCounter\n": collections.Counter,
    b"cmine\nConfig\n": Config,
    b"cmine\nshared\n": shared_config,
    b"cmine\nshared\n)R": Config,
    b"cmine\nColour\nK\1\x85R": Colour.RED,
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "change",
    [MARK + b"b", b"N" + MARK + b"\x86b", b"Vmarked\nK\1s", b"K\1a"],
    ids=["dict", "slots", "item", "append"],
)
@pytest.mark.parametrize("unknown", ["error", "placeholder"])
def test_nothing_that_exists_is_altered(target, change, unknown):
    allowed = [(Config, "mine.Config"), (shared_config, "mine.shared"), (Colour, "mine.Colour")]
    with torch.serialization.safe_globals(allowed), pytest.raises(ferry.Error):
        load_bytes(b"\x80\x02" + target + change + b".", unknown=unknown)
    assert not hasattr(TARGETS[target], "marked")


@pytest.mark.parametrize("name", ["__class__", "__dict__", "__setstate__", "__reduce_ex__"])
def test_special_attributes_are_not_set(name):
    for value in (
        Call(argparse.Namespace, (), (None, {name: dict})),
        with_attributes(torch.ones(1), {name: dict}),
    ):
        with pytest.raises(ferry.UnsafeFileError):
            ferry.load(save(value, "in.pt"))


def with_attributes(tensor, attributes):
    function, args = tensor.__reduce_ex__(2)
    return Call(torch._tensor._rebuild_from_type_v2, (function, torch.Tensor, args, attributes))


def sparse(indices):
    return Call(
        torch._utils._rebuild_sparse_tensor, (torch.sparse_coo, (indices, torch.ones(1), (4,), False))
    )


def test_sparse_indices_are_checked():
    with pytest.raises(ferry.DamagedFileError, match="sparse"):
        ferry.load(save(sparse(torch.tensor([[99]])), "in.pt"))


def test_checked_indices_cannot_be_overwritten_through_an_attribute():
    indices = torch.tensor([[0]])
    with pytest.raises(ferry.UnsafeFileError):
        ferry.load(save([sparse(indices), with_attributes(indices, {"real": 99})], "in.pt"))


@pytest.mark.parametrize(
    "changed",
    [
        {"sizes": torch.tensor([[2], [99]])},
        {"offsets": torch.tensor([0, -1])},
        {"offsets": torch.tensor([0])},
        {"offsets": torch.tensor([0]).expand(2)},
        {"values": torch.ones(1).expand(4)},
        {"sizes": with_attributes(torch.tensor([[2], [2]]), {"dim": int}), "offsets": torch.tensor([0, 99])},
    ],
)
def test_nested_tensors_are_checked(changed):
    parts = {"values": torch.ones(4), "sizes": torch.tensor([[2], [2]])}
    parts |= {"strides": torch.tensor([[1], [1]]), "offsets": torch.tensor([0, 2])}
    rebuild = torch._utils._rebuild_nested_tensor
    assert ferry.load(save(Call(rebuild, tuple(parts.values())), "in.pt")).is_nested
    with pytest.raises(ferry.DamagedFileError, match="nested"):
        ferry.load(save(Call(rebuild, tuple((parts | changed).values())), "in.pt"))


def test_view_beyond_its_storage():
    function, (storage, _, *rest) = torch.ones(4).__reduce_ex__(2)
    with pytest.raises(ferry.DamagedFileError, match="beyond its storage"):
        ferry.load(save(Call(function, (storage, 1, *rest)), "in.pt"))


@pytest.mark.parametrize("key", [b")" + b"\x85" * 5000, b")" + b"2\x86" * 60], ids=["deep", "wide"])
def test_key_that_would_crash_or_hang_hashing(key):
    with pytest.raises(ferry.Error, match="keys"):
        load_bytes(b"\x80\x02}" + key + b"Ns.")
