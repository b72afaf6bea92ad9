"""ferry.save, judged by what stock PyTorch and safetensors read back."""

import argparse
import ast
import collections
import contextlib
import copy
import errno
import functools
import gc
import gzip
import io
import multiprocessing
import os
import pickle
import resource
import signal
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import support
import tensorferry as ferry
from support import assert_same, strategies

Point = collections.namedtuple("Point", "x y")


class Subclass(torch.Tensor):
    pass


class Slotted:
    __slots__ = ("junk", "weight")

    def __init__(self, weight, junk):
        self.weight, self.junk = weight, junk


class Temporaries:
    """Its state is made anew for each pickling, so that addresses are free to be reused."""

    def __init__(self, value):
        self.value = value

    def __getstate__(self):
        return {"value": torch.tensor(float(self.value))}


class Tripwire:
    def __reduce__(self):
        pytest.fail("a dropped value was pickled")


def through_torch(obj, **options):
    torch.save(obj, "torch.pt")
    return torch.load("torch.pt", **options)


def through_ferry(obj, **options):
    ferry.save(obj, "f.pt", durable=False, **options)
    return torch.load("f.pt", weights_only=False)


def with_attributes(tensor):
    tensor.note, tensor.other = "kept", torch.ones(2)
    return tensor


def trained():
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(5, 3)).sum().backward()
    optimizer.step()
    return model, optimizer


def grid():
    return torch.arange(16.0).reshape(4, 4)


SAFE = {
    "views": lambda: [base := grid(), base, base[1:], base.t(), base[0].expand(2, 4), base[:0], base[1, 1]],
    "parameters": lambda: [p := nn.Parameter(grid()), p, p.data, nn.Parameter(grid(), requires_grad=False)],
    "not a leaf": lambda: grid().requires_grad_() * 2,
    "lazy bits": lambda: [z := torch.randn(3, dtype=torch.complex64), z.conj(), z.clone().conj().imag],
    "channels_last": lambda: torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
    "attributes": lambda: [with_attributes(grid()), with_attributes(nn.Parameter(grid()))],
    "coo": lambda: [grid().to_sparse(), torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], (3,))],
    "compressed": lambda: [grid().to_sparse_csr(), grid().to_sparse_csc(), grid().to_sparse_bsr((2, 2))],
    "per tensor": lambda: [
        torch.quantize_per_tensor(grid(), 0.5, 1, dtype)
        for dtype in (torch.qint8, torch.quint8, torch.qint32)
    ],
    "per channel": lambda: torch.quantize_per_channel(grid(), grid()[1], torch.arange(4), 0, torch.qint8),
    "meta": lambda: [grid().to("meta"), nn.Parameter(grid().to("meta"))],
    "storages": lambda: [t := grid(), t.storage(), torch.ones(3, dtype=torch.uint8).untyped_storage()],
    "from numpy": lambda: torch.from_numpy(np.arange(6.0)[::2]),
    "state dicts": lambda: [part.state_dict() for part in trained()],
    "values": lambda: [
        torch.Size([2]),
        torch.int8,
        torch.device("cuda:1"),
        {1, 2},
        b"\xff",
        1j,
        2**80,
        "\ud800",
    ],
    "counter": lambda: [collections.Counter("aab"), bytearray(b"ab")],
    "no tensor": lambda: None,
}
ANY = {
    "subclass": lambda: with_attributes(grid().as_subclass(Subclass)),
    "wrapper": lambda: TwoTensor(grid(), grid() + 1),
    "jagged": lambda: torch.nested.nested_tensor([torch.ones(2), torch.zeros(3)], layout=torch.jagged),
    "module and optimizer": trained,
    "nested": lambda: torch.nested.nested_tensor([torch.ones(2), torch.zeros(3)]),
    "numpy": lambda: [np.arange(6).reshape(2, 3).T, np.float32(2), np.array([grid(), None], dtype=object)],
    "objects": lambda: [Point(grid(), 2), Slotted(grid(), 1), argparse.Namespace(a=grid()), Path("a"), len],
    "containers": lambda: [
        *(collections.deque([grid()], 3), collections.defaultdict(list, a=[1]), frozenset([1]), range(3)),
        {grid(): 1, (1, 2): b"", None: ...},
    ],
    "temporaries": lambda: [Temporaries(float(i)) for i in range(50)],
}
DTYPES = sorted({value for value in vars(torch).values() if isinstance(value, torch.dtype)}, key=str)


@pytest.mark.parametrize("kind", SAFE)
def test_default_torch_load_opens_it(kind):
    obj = SAFE[kind]()
    ferry.save(obj, "f.pt")
    assert_same(torch.load("f.pt"), through_torch(obj))


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("kind", ANY)
def test_anything_that_torch_saves(kind, protocol):
    obj = ANY[kind]()
    assert_same(through_ferry(obj, pickle_protocol=protocol), through_torch(obj, weights_only=False))


def test_every_dtype_that_torch_saves():
    compared = 0
    for dtype in (dtype for dtype in DTYPES if not str(dtype).startswith("torch.q")):
        tensor = strategies.random_tensor((2, 4), dtype)
        try:
            expected = through_torch(tensor)
        except (KeyError, pickle.UnpicklingError):  # PyTorch cannot store every dtype that it names.
            continue
        ferry.save(tensor, "f.pt", durable=False)
        assert_same(torch.load("f.pt"), expected)
        compared += 1
    assert compared >= len(strategies.CLASSIC_DTYPES + strategies.NEWER_DTYPES)


@given(strategies.states())
def test_random_state_comes_back_from_torch_load(state):
    ferry.save(state, "f.pt", durable=False)
    assert_same(torch.load("f.pt"), through_torch(state))


def test_a_whole_lstm_still_runs():
    lstm, x = nn.LSTM(2, 3), torch.randn(4, 2)
    assert torch.equal(through_ferry(lstm)(x)[0], lstm(x)[0])


def test_cycles_through_objects_and_tuples():
    holder = argparse.Namespace(weight=grid(), items=[])
    holder.itself = holder
    holder.items.append((holder.items, holder))
    assert_same(through_ferry(holder), holder)


def test_torch_can_map_the_file():
    state = {"a": grid(), "b": torch.arange(3), "c": torch.ones(0)}
    ferry.save(state, "f.pt")
    assert_same(torch.load("f.pt", mmap=True), state)


@pytest.mark.parametrize(
    ("drop", "gone"),
    [("a/junk", "a"), ("*/junk", "abc"), ("**/junk", "abc"), (["a/junk", "c/junk"], "ac")],
)
def test_dropped_values_are_never_pickled(drop, gone):
    def junk(name):
        return Tripwire() if name in gone else 1

    obj = {
        "a": {"weight": grid(), "junk": junk("a")},
        "b": argparse.Namespace(weight=grid(), junk=junk("b")),
        "c": Slotted(grid(), junk("c")),
    }
    loaded = through_ferry(obj, drop=drop)
    has_junk = ["junk" in loaded["a"], hasattr(loaded["b"], "junk"), hasattr(loaded["c"], "junk")]
    assert has_junk == [name not in gone for name in "abc"]
    assert_same([loaded["a"]["weight"], loaded["b"].weight, loaded["c"].weight], [grid(), grid(), grid()])


def test_drop_leaves_the_input_alone_and_the_data_out():
    state = {"model": trained()[0].state_dict(), "items": [torch.ones(2**20), grid()]}
    before = copy.deepcopy(state)
    loaded = through_ferry(state, drop=["model/1", "items/0"])
    assert_same(state, before)
    assert list(loaded["model"]) == ["0.weight", "0.bias"]
    assert_same(loaded["items"], [None, grid()])
    assert os.path.getsize("f.pt") < 2**16


@pytest.mark.parametrize("shared", [[1], grid(), (), torch.float32, collections.OrderedDict, torch.Tensor])
def test_a_value_dropped_at_one_path_stays_wherever_else_it_is_used(shared):
    kept = {
        "b": shared,
        "meta": grid().to("meta"),
        "ordered": collections.OrderedDict(a=with_attributes(grid())),
    }
    assert_same(through_ferry({"a": shared, **kept}, drop="a"), kept)


def test_drop_reaches_into_what_a_dropped_object_shares():
    shared = {"junk": Tripwire(), "n": 1}
    assert through_ferry({"a": [shared], "b": shared}, drop=["a", "**/junk"]) == {"b": {"n": 1}}


def test_a_selector_may_match_only_within_what_another_drops():
    assert through_ferry({"a": {"junk": Tripwire()}, "b": 1}, drop=["a", "a/junk"]) == {"b": 1}


def test_a_selector_that_matches_nothing_offers_the_nearest_path():
    with pytest.raises(ferry.ArgumentError, match=r"(?s)optimiser.*optimizer"):
        ferry.save({"optimizer": {"lr": grid()}, "model": grid()}, "f.pt", drop="optimiser")
    assert os.listdir() == []


def local_instance():
    class Local:
        pass

    return Local()


def module_with(junk):
    model = nn.Sequential(nn.Linear(2, 2))
    model[0].junk = junk
    return model


def tensor_with(junk):
    tensor = grid()
    tensor.junk = junk
    return tensor


@pytest.mark.parametrize(
    "junk",
    [
        threading.Lock(),
        lambda: 0,
        local_instance(),
        collections.defaultdict(lambda: 0),
        functools.partial(lambda: 0),
    ],
    ids=["lock", "lambda", "local class", "defaultdict", "partial"],
)
@pytest.mark.parametrize(
    "holder",
    [
        lambda junk: {"a/b": [0, junk]},
        lambda junk: {None: junk, (1, 2): junk},
        lambda junk: [[shared := {"junk": junk}], shared],
        lambda junk: Point(1, junk),
        lambda junk: collections.deque([junk]),
        module_with,
        tensor_with,
    ],
)
def test_an_unpicklable_value_comes_with_the_drop_that_works(junk, holder):
    obj = {"kept": grid(), "holder": holder(junk)}
    with pytest.raises((TypeError, AttributeError, pickle.PicklingError)) as caught:
        ferry.save(obj, "f.pt")
    assert os.listdir() == []
    note = caught.value.__notes__[-1]
    assert "could not be saved is at holder/" in note
    drop = ast.literal_eval(note.partition("drop=")[2].removesuffix("."))
    assert_same(through_ferry(obj, drop=drop)["kept"], grid())


def test_a_tensor_whose_storage_was_freed_is_refused_and_can_be_dropped():
    obj = {"freed": grid(), "kept": grid()}
    obj["freed"].untyped_storage().resize_(0)
    with pytest.raises(ferry.Error, match="storage was freed"):
        ferry.save(obj, "f.pt")
    assert_same(through_ferry(obj, drop="freed"), {"kept": grid()})


@pytest.mark.parametrize(
    ("map_location", "tags"),
    [
        (None, ["cpu", "cuda:3"]),
        ("cpu", ["cpu", "cpu"]),
        (torch.device("cuda:1"), ["cuda:1", "cuda:1"]),
        ({"cuda:3": "cuda:0"}, ["cpu", "cuda:0"]),
        ({"cuda": torch.device("cpu"), "cpu": "mps:0"}, ["mps:0", "cpu"]),
        ({3: "xpu:1", "cpu": None}, ["cpu", "xpu:1"]),
        (lambda storage, tag: storage, ["cpu", "cpu"]),
        (lambda storage, tag: torch.device("cuda:2") if tag == "cpu" else None, ["cuda:2", "cuda:3"]),
        (ferry.DeviceMap({"cuda": "cuda:0"}), ["cpu", "cuda:0"]),
    ],
)
def test_map_location_changes_only_the_tags(map_location, tags):
    state = {"a": grid(), "b": torch.arange(3)}
    with support.device_tags(state, place={"b": "cuda:3"}):
        ferry.save(state, "f.pt", map_location=map_location, durable=False)
    assert list(support.load_tags("f.pt").values()) == tags
    assert_same(support.load("f.pt"), state)


def test_map_location_that_is_misspelled_or_matches_nothing():
    with pytest.raises(ferry.ArgumentError, match="cdua"):
        ferry.save(grid(), "f.pt", map_location="cdua:0")
    with pytest.warns(UserWarning, match="cuda:1") as caught:
        ferry.save(grid(), "f.pt", map_location={"cuda:1": "cpu"})
    assert caught[0].filename == __file__


def test_a_safetensors_name_writes_safetensors():
    state = {"a": grid().t(), "b": nn.Parameter(grid()), "c": torch.arange(6)[2:], "d": torch.tensor(True)}
    ferry.save({**state, "step": Tripwire()}, Path("f.safetensors"), drop="step")
    loaded = safetensors.torch.load_file("f.safetensors")
    assert_same(
        {key: loaded[key] for key in state},
        {k: t.detach().contiguous() for k, t in state.items()},
        layout=False,
    )
    assert len(loaded) == len(state)


def test_what_safetensors_cannot_hold_is_named():
    with pytest.raises(ferry.Error, match="adjacency"):
        ferry.save({"adjacency": grid().to_sparse()}, "f.safetensors")
    assert os.listdir() == []


class Keeper:
    """Has only `write`, returns nothing, and keeps what it is given."""

    def __init__(self):
        self.blocks = []

    def write(self, block):
        self.blocks.append(block)


class Sipper(io.BytesIO):
    def write(self, block):
        return super().write(block[:100_000])


def test_file_objects():
    state = {"a": torch.randn(3 * 2**20), "b": grid()}
    keeper, sipper = Keeper(), Sipper()
    with open("plain.pt", "wb") as plain, gzip.open("f.gz", "wb", compresslevel=0) as zipped:
        plain.write(b"header")
        for f in (plain, zipped, keeper, sipper):
            ferry.save(state, f)
        written = Path("plain.pt").read_bytes().removeprefix(b"header")
    for data in (
        written,
        gzip.decompress(Path("f.gz").read_bytes()),
        b"".join(keeper.blocks),
        sipper.getvalue(),
    ):
        assert_same(torch.load(io.BytesIO(data)), state)


def test_targets_that_cannot_be_written():
    with pytest.raises(TypeError, match="mode 'wb'"):
        ferry.save(grid(), io.StringIO())
    with pytest.raises(TypeError, match="path or a file object"):
        ferry.save("f.pt", {"a": grid()})
    with pytest.raises(FileNotFoundError, match="absent"):
        ferry.save(grid(), "absent/f.pt")
    os.mkdir("folder")
    with pytest.raises(IsADirectoryError, match="folder"):
        ferry.save(grid(), "folder")
    closed = io.BytesIO()
    closed.close()
    with pytest.raises(ValueError, match="closed"):
        ferry.save(grid(), closed)


@pytest.mark.parametrize("load", [torch.load, ferry.load])
def test_saving_over_the_file_that_the_tensors_are_mapped_from(load):
    weight = torch.randn(2**18)
    torch.save({"weight": weight}, "f.pt")
    mapped = load("f.pt", mmap=True)
    ferry.save({"first": grid(), **mapped}, "f.pt")
    assert_same(torch.load("f.pt"), {"first": grid(), "weight": weight})
    assert torch.equal(mapped["weight"], weight)


def test_a_save_that_runs_out_of_room_leaves_the_old_file():
    torch.save(grid(), "f.pt")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(OSError, match=r"f\.pt") as caught:
            ferry.save(torch.ones(2**20), "f.pt")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG
    assert os.listdir() == ["f.pt"]
    assert_same(torch.load("f.pt"), grid())


def is_writing():
    """True while this process has a file of the working folder open."""
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(f"/proc/self/fd/{descriptor}").startswith(os.getcwd() + "/"):
                return True
    return False


def test_ctrl_c_from_a_thread_that_runs_meanwhile_leaves_the_old_file():
    torch.save(grid(), "f.pt")
    over = threading.Event()

    def interrupt():  # It sees the open file only if the write has released the GIL.
        while not over.is_set():
            if is_writing():
                return os.kill(os.getpid(), signal.SIGINT)

    block = np.ones(2**24, np.uint8)
    gigabytes = [torch.from_numpy(block) for _ in range(128)]
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(interrupt)
        try:
            with pytest.raises(KeyboardInterrupt):
                ferry.save(gigabytes, "f.pt")
        finally:
            over.set()
            signal.signal(signal.SIGINT, handler)
    assert os.listdir() == ["f.pt"]
    assert_same(torch.load("f.pt"), grid())


def test_threads_that_save_to_one_path_leave_one_whole_file():
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda i: ferry.save([i, torch.full((2**18,), i)], "f.pt", durable=False), range(16)))
    winner, tensor = torch.load("f.pt")
    assert torch.equal(tensor, torch.full((2**18,), winner))
    assert os.listdir() == ["f.pt"]
    assert gc.isenabled()


def test_a_forked_child_can_save():
    tensor = torch.randn(2**22)
    ferry.save(tensor, "parent.pt")
    child = multiprocessing.get_context("fork").Process(
        target=ferry.save, args=(tensor, "child.pt"), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0
    assert_same(torch.load("child.pt"), tensor)


@pytest.mark.parametrize(
    ("suffix", "options", "format"),
    [
        (".pt", {}, "torch-zip"),
        (".safetensors", {}, "safetensors"),
        (".pt", {"_use_new_zipfile_serialization": False}, "torch-legacy"),
    ],
)
def test_the_handle_of_a_temporary_file_sees_the_save(suffix, options, format):
    with tempfile.NamedTemporaryFile(dir=".", suffix=suffix) as file:
        ferry.save(state := {"w": torch.arange(3)}, file.name, **options)
        assert ferry.inspect(file.name).format == format
        assert_same(ferry.load(file), state)


def test_an_empty_file_that_is_not_open_is_replaced():
    Path("a.pt").touch()
    os.link("a.pt", "link")
    ferry.save(torch.ones(1), "a.pt")
    assert os.path.getsize("link") == 0 < os.path.getsize("a.pt")
