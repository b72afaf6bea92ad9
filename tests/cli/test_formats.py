"""Every container format and kind of tensor is listed as it is, and rewritten with the same meaning."""

import argparse
import collections
import json
import os
import pickle
import pickletools
import resource
import struct
import sys
import types
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch.testing._internal.two_tensor import TwoTensor

from support import (
    FIXTURES,
    assert_same,
    device_tags,
    edited,
    ferry,
    listing,
    load,
    load_tags,
    paths,
    refused,
    save,
    tensors_in,
)
from support.archives import records, write_zip
from support.states import tensor_of_each_dtype, training_state
from support.strategies import CLASSIC_DTYPES, random_tensor

both_containers = pytest.mark.parametrize("legacy", [False, True], ids=["zip", "legacy"])


def format_of(file):
    return json.loads(ferry("ls", file, "--json").stdout)["format"]


def facts(file):
    return {path: (row["dtype"], row["shape"], row["device"]) for path, row in listing(file).items()}


def facts_of(state, device):
    return {path: (str(t.dtype)[6:], list(t.shape), device) for path, t in tensors_in(state).items()}


def on_cpu(file, **options):
    """Moves `file` to the CPU and opens it with stock torch.load, which fails here if a GPU tag is left."""
    return torch.load(edited(file, "--to", "cpu"), **options)


@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
@both_containers
def test_every_protocol_becomes_one_that_default_torch_load_opens(protocol, legacy):
    state = training_state()
    state["values"] = [
        None,
        True,
        -1,
        255,
        2**16,
        -(2**31),
        2**47,
        -(2**70),
        1e-300,
        "é層\n",
        (),
        (1, 2, 3, 4),
    ]
    save(state, "in.pt", "cuda:3", legacy=legacy, pickle_protocol=protocol)
    assert format_of("in.pt") == ("torch-legacy" if legacy else "torch-zip")
    assert facts("in.pt") == facts_of(state, "cuda:3")
    assert_same(on_cpu("in.pt"), state)


@pytest.mark.parametrize("protocol", range(6))
def test_plain_pickle_with_nested_storages(protocol):
    state = {"w": torch.arange(6.0).reshape(2, 3), "more": [torch.arange(3), "a\\b\né層", 2**80, 0.1, True]}
    with device_tags(state, "cuda:3", {"more": "cuda:1"}):
        Path("in.pkl").write_bytes(pickle.dumps(state, protocol))
    assert format_of("in.pkl") == "pickle"
    assert facts("in.pkl") == {"w": ("float32", [2, 3], "cuda:3"), "more/0": ("int64", [3], "cuda:1")}
    assert_same(on_cpu("in.pkl"), state)


class Embedded:
    """Pickles as a storage does outside torch.save."""

    def __reduce__(self):
        with device_tags({}, "cuda:3"):
            return torch.arange(3, dtype=torch.uint8).untyped_storage().__reduce__()


@both_containers
def test_a_storage_embedded_in_a_saved_file(legacy):
    save({"inner": Embedded()}, "in.pt", legacy=legacy)
    assert facts("in.pt") == {"inner": ("uint8", [3], "cuda:3")}
    assert on_cpu("in.pt")["inner"].tolist() == [0, 1, 2]


def test_every_dtype_that_torch_saves():
    state = tensor_of_each_dtype()
    save(state, "in.pt", "cuda:3")
    assert facts("in.pt") == facts_of(state, "cuda:3")
    assert {path: row["nbytes"] for path, row in listing("in.pt").items()} == {
        k: t.nbytes for k, t in state.items()
    }
    assert_same(on_cpu("in.pt"), state)


def test_legacy_file_of_a_newer_dtype_which_torch_cannot_read_itself():
    state = {"u16": random_tensor((2, 3), torch.uint16)}
    assert_same(on_cpu(save(state, "in.pt", "cuda:0", legacy=True)), state)


@both_containers
def test_views_and_ties(legacy):
    base = torch.arange(24.0).reshape(4, 6)
    state = {
        "base": base,
        "tied": base,
        "t": base.t(),
        "column": base[:, 2],
        "one": base[3, 5],
        "none": base[4:],
    }
    state |= {"broadcast": base[1].expand(5, 6), "own": base.clone(), "empty": torch.empty(0, 3)}
    save(state, "in.pt", "cuda:3", legacy=legacy)
    assert facts("in.pt") == facts_of(state, "cuda:3")
    rows = listing("in.pt")
    assert [path for path in rows if rows[path]["storage"] != rows["base"]["storage"]] == ["own", "empty"]
    assert_same(on_cpu("in.pt"), state)


def test_one_storage_under_several_dtypes():
    raw = random_tensor((8,), torch.uint32)
    state = {"u32": raw, "u16": raw.view(torch.uint16)[3:], "f8": raw.view(torch.float8_e5m2)}
    assert_same(on_cpu(save(state, "in.pt", "cuda:3")), state)


class Subclass(torch.Tensor):
    pass


def annotated(tensor):
    tensor.note = "kept"
    return tensor


def matrix():
    return torch.tensor([[1.0, 0, 0, 2], [0, 0, 3, 0]])


def per_channel():
    return torch.quantize_per_channel(
        matrix(), torch.tensor([0.5, 0.25]), torch.tensor([0, 1]), 0, torch.qint8
    )


def ragged(layout):
    return torch.nested.nested_tensor([torch.ones(2, 3), torch.zeros(4, 3)], layout=layout)


KINDS = {
    "parameter": ("dense", lambda: torch.nn.Parameter(matrix())),
    "frozen parameter": ("dense", lambda: torch.nn.Parameter(matrix(), requires_grad=False)),
    "parameter with attributes": ("dense", lambda: annotated(torch.nn.Parameter(matrix()))),
    "tensor with attributes": ("dense", lambda: annotated(matrix().requires_grad_())),
    "subclass": ("dense", lambda: matrix().as_subclass(Subclass)),
    "conjugate": ("dense", lambda: torch.tensor([1 + 2j]).conj()),
    "coo": ("sparse", lambda: matrix().to_sparse()),
    "uncoalesced coo": ("sparse", lambda: torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (4,))),
    "csr": ("sparse", lambda: matrix().to_sparse_csr()),
    "csc": ("sparse", lambda: matrix().to_sparse_csc()),
    "bsr": ("sparse", lambda: matrix().to_sparse_bsr((1, 2))),
    "bsc": ("sparse", lambda: matrix().to_sparse_bsc((1, 2))),
    "quint8": ("quantized", lambda: torch.quantize_per_tensor(matrix(), 0.5, 1, torch.quint8)),
    "qint32": ("quantized", lambda: torch.quantize_per_tensor(matrix(), 0.5, 1, torch.qint32)),
    "quint4x2": ("quantized", lambda: torch.quantize_per_tensor(matrix(), 0.5, 1, torch.quint4x2)),
    "per channel": ("quantized", per_channel),
    "strided nested": ("nested", lambda: ragged(torch.strided)),
    "jagged nested": ("nested", lambda: ragged(torch.jagged)),
    "meta": ("meta", lambda: torch.empty(2, 4, device="meta")),
    "wrapper": ("wrapper", lambda: TwoTensor(matrix(), -matrix())),
}


@pytest.mark.parametrize("name", KINDS)
def test_kind_of_tensor(name):
    kind, make = KINDS[name]
    tensor = make()
    if name == "strided nested":  # Its sizes and strides are tensors too, but never leave the host.
        save({"x": tensor}, "in.pt", place={"x": "cuda:3"})
    else:
        save({"x": tensor}, "in.pt", "cpu" if kind == "wrapper" else "cuda:3")
    row = listing("in.pt")["x"]
    assert (row["kind"], row["dtype"]) == (kind, str(tensor.dtype)[6:])
    assert row["device"] == {"meta": "meta", "wrapper": "cpu"}.get(kind, "cuda:3")
    if kind != "nested":
        assert row["shape"] == list(tensor.shape)
    assert_same(on_cpu("in.pt", weights_only=False), load("in.pt"))


def test_wrapper_records_its_own_device_which_moves_too():
    save({"x": TwoTensor(matrix(), -matrix())}, "in.pt")
    out = edited("in.pt", "--to", "cuda:1")
    assert {row["device"] for row in listing(out).values()} == {"cuda:1"}
    assert load(out)["x"].device == torch.device("cuda:1")


def test_distributed_tensor():
    source = FIXTURES / "dtensor_rank0.pt"
    assert listing(source)["rows"]["kind"] == "wrapper"
    if torch.__version__ < "2.14":
        pytest.skip("this PyTorch is older than the file")
    assert_same(load(edited(source, "--to", "cpu"))["rows"].to_local(), load(source)["rows"].to_local())


@both_containers
def test_bare_storage(legacy):
    tensor = torch.arange(4.0)
    save({"storage": tensor.storage(), "tensor": tensor[1:]}, "in.pt", "cuda:3", legacy=legacy)
    assert listing("in.pt")["storage"]["kind"] == "storage"
    assert_same(on_cpu("in.pt"), load("in.pt"))


@pytest.mark.parametrize(
    ("root", "listed"), [(torch.ones(2), ["<root>"]), ([torch.ones(2)], ["0"]), ({"a": 1}, [])]
)
def test_roots_other_than_a_dict_of_tensors(root, listed):
    assert paths(save(root, "in.pt", "cuda:0")) == listed
    assert_same(on_cpu("in.pt"), root)


REZIPPED = {
    "stored": {},
    "deflated": {"compression": zipfile.ZIP_DEFLATED},
    "zip64": {"zip64": True},
    "accented folder": {"folder": "modèle v1/"},
    "no folder": {"folder": ""},
}


@pytest.mark.parametrize("how", REZIPPED)
def test_rezipped(how):
    state = training_state() | {"large": torch.arange(3_000_000, dtype=torch.int32) % 7}
    contents = records(save(state, "saved.pt", "cuda:3"))
    write_zip("in.pt", dict(sorted(contents.items(), reverse=True)), **REZIPPED[how])
    assert facts("in.pt") == facts_of(state, "cuda:3")
    assert_same(on_cpu("in.pt", mmap=True), state)


def test_rezipped_by_a_file_manager():
    state = training_state()
    contents = {
        "__MACOSX/model/._data.pkl": b"\0\5\26\7",
        "model/": b"",
        "model/data/": b"",
        "model/.DS_Store": b"\0",
    }
    contents |= {f"model/{name}": content for name, content in records(save(state, "saved.pt")).items()}
    assert_same(on_cpu(write_zip("in.pt", contents, folder="", compression=zipfile.ZIP_DEFLATED)), state)


@pytest.mark.parametrize(
    "name",
    [
        "big_endian.pt",
        "t11_dtypes.pt",
        "t11_training_cuda3.pth.tar",
        "t110_meta.pt",
        "t110_quantized.pt",
        "t110_training_cuda3.pth.tar",
    ],
)
def test_files_from_other_versions_and_hosts(name):
    source = FIXTURES / name
    assert {path: row["device"] for path, row in listing(source).items()} == load_tags(source)
    assert_same(on_cpu(source), load(source))


def test_old_file_with_numpy_values_and_a_device():
    source = FIXTURES / "t11_python_objects.pt"
    assert_same(on_cpu(source, weights_only=False), load(source) | {"device": torch.device("cpu")})


def test_legacy_storage_views():
    source = FIXTURES / "handmade_legacy_storage_views_cuda2.pt"
    moved = on_cpu(source)
    assert_same(moved, load(source), layout=False)
    assert moved["view"].data_ptr() == moved["whole"][3:].data_ptr()


def test_python_2_file():
    """Python 2 wrote byte strings, `_rebuild_tensor`, and an OrderedDict as a call on a list of pairs."""
    system = {
        "protocol_version": 1001,
        "little_endian": True,
        "type_sizes": {"short": 2, "int": 4, "long": 4},
    }
    head = [pickle.dumps(value, 2) for value in (torch.serialization.MAGIC_NUMBER, 1001, system)]
    storage = b"(U\x07storagectorch\nFloatStorage\nU\x0242U\x06cuda:1\x8a\x01\x02NtQ"
    tensor = b"ctorch._utils\n_rebuild_tensor\n(" + storage + b"\x8a\x00\x8a\x01\x02\x85\x8a\x01\x01\x85tR"
    body = b"\x80\x02ccollections\nOrderedDict\n]](U\x01w" + tensor + b"ea\x85R."
    Path("in.pt").write_bytes(
        b"".join([*head, body, b"\x80\x02]U\x0242a.", struct.pack("<qff", 2, 1.5, 2.5)])
    )
    assert facts("in.pt") == {"w": ("float32", [2], "cuda:1")}
    assert_same(on_cpu("in.pt"), load("in.pt"))


@pytest.mark.parametrize(
    ("name", "device"), [("xla_from_cpu_tensor.pt", "xla:0"), ("xla_from_numpy.pt", "xla:1")]
)
def test_tensors_of_a_backend_without_storages(name, device):
    assert facts(FIXTURES / name)["w"] == ("float32", [2, 3], device)
    assert_same(on_cpu(FIXTURES / name)["w"], torch.arange(1.0, 7.0).reshape(2, 3))


def test_safetensors_is_told_by_its_content():
    state = {str(dtype): random_tensor((2, 3), dtype) for dtype in CLASSIC_DTYPES if not dtype.is_complex}
    state |= {
        "f8": random_tensor((3,), torch.float8_e4m3fn),
        "empty": torch.empty(0, 2),
        "one": torch.tensor(1.0),
    }
    safetensors.torch.save_file(state, "in.bin", metadata={"format": "pt"})
    assert format_of("in.bin") == "safetensors"
    assert facts("in.bin") == facts_of(state, "cpu")
    assert_same(dict(sorted(on_cpu("in.bin").items())), dict(sorted(state.items())))


@pytest.mark.parametrize("name", ["torchscript.pt", "t110_torchscript.pt"])
def test_torchscript_is_listed_and_rewritten(name):
    assert format_of(FIXTURES / name) == "torchscript"
    assert ("float32", [2, 3], "cpu") in facts(FIXTURES / name).values()
    assert format_of(edited(FIXTURES / name, "--to", "cuda:1")) == "torchscript"
    assert ("float32", [2, 3], "cuda:1") in facts("out.pt").values()


def test_second_save_in_one_file_is_never_lost():
    with open("in.pt", "wb") as file:
        save({"first": torch.ones(2)}, file, legacy=True)
        save({"second": torch.ones(2)}, file, legacy=True)
    assert paths("in.pt") == ["first"]
    assert "in.pt" in refused("in.pt", "--to", "cpu")


@pytest.mark.parametrize("protocol", [2, 5])
def test_identity_and_cycles_survive(protocol):
    shared, ring, node = [torch.ones(2)], [], argparse.Namespace(w=torch.zeros(1))
    node.me, through_a_tuple = node, (ring, 1)
    ring.append(through_a_tuple)
    state = {"a": shared, "b": shared, "node": node, "tuple": through_a_tuple}
    state["self"] = state
    assert paths(save(state, "in.pt", "cuda:3", pickle_protocol=protocol)) == ["a/0", "node/w"]
    assert_same(on_cpu("in.pt", weights_only=False), state)


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_standard_library_and_numpy_values_survive(protocol):
    state = {
        "bytes": [b"", b"\xff\0a", bytearray(b"\x80")],
        "sets": [{1, 2}, frozenset("a"), set()],
        "collections": [
            collections.defaultdict(list, a=[1]),
            collections.Counter("aab"),
            collections.deque([1], 3),
        ],
        "numbers": [1j, float("nan"), -0.0, 2**3000, range(3)],
        "numpy": [np.arange(6.0).reshape(2, 3), np.asfortranarray(np.eye(2, 3)), np.float32(0.5)],
        "keys": {None: 1, (1, "a"): 2, 0.5: 3, int: 4, torch.float16: 5, b"k": 6},
        "other": [Path("a/b"), "\ud800", torch.nn.Linear(2, 2), torch.nn.functional.relu],
    }
    save(state, "in.pt", "cuda:3", pickle_protocol=protocol)
    assert_same(on_cpu("in.pt", weights_only=False), load("in.pt"))


USER_CODE = """
class Slotted:
    __slots__ = ("w",)

class Stateful:
    def __getstate__(self): return [self.w]
    def __setstate__(self, state): self.w = state[0]

class Called:
    def __init__(self, w): self.w = w
    def __reduce__(self): return Called, (self.w,)

class Keyword:
    def __new__(cls, *, size): return super().__new__(cls)
    def __getnewargs_ex__(self): return (), {"size": 1}

class Items(list):
    class Inner(dict): pass
"""


@pytest.mark.parametrize("protocol", [2, 4])
def test_unknown_classes_survive(protocol, monkeypatch):
    user = types.ModuleType("user_code")
    exec(USER_CODE, vars(user))
    monkeypatch.setitem(sys.modules, "user_code", user)
    state = {"slotted": user.Slotted(), "stateful": user.Stateful(), "called": user.Called(None)}
    state |= {"keyword": user.Keyword(size=1), "items": user.Items([user.Items.Inner(w=torch.ones(1))])}
    for size, holder in enumerate(state.values()):
        holder.w = torch.ones(size)
    save(state, "in.pt", "cuda:3", pickle_protocol=protocol)
    expected = ["slotted/w", "stateful/<state>/0", "called/<args>/0", "keyword/w", "items/0/w", "items/w"]
    assert sorted(paths("in.pt")) == sorted(expected)
    assert_same(on_cpu("in.pt", weights_only=False), state)


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_nothing_is_executed():
    save({"w": torch.ones(1), "trap": MakesAFolder()}, "in.pt")
    for command in ("ls", "devices", "verify"):
        ferry(command, "in.pt")
    out = edited("in.pt", "--to", "cpu")
    assert not Path("ran").exists()
    load(out)
    assert Path("ran").exists(), "the call should have been written back"


def test_deep_nesting_needs_no_deep_stack():
    depth = 9_000
    Path("in.pkl").write_bytes(b"\x80\x02" + b"]" * depth + b"a" * (depth - 1) + b".")
    ferry("edit", "in.pkl", "--to", "cpu", "-o", "out.pt", preexec_fn=small_stack)
    opcodes = collections.Counter(op.name for op, _, _ in pickletools.genops(records("out.pt")["data.pkl"]))
    assert opcodes["EMPTY_LIST"] == depth


def small_stack():
    resource.setrlimit(resource.RLIMIT_STACK, (2**17, 2**17))
