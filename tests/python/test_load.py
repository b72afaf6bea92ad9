"""`load` returns what torch.load returns, from any format and any kind of file."""

import collections
import concurrent.futures
import gc
import gzip
import io
import mmap
import os
import pickle
import signal
import time
import zipfile
from pathlib import Path

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

import tensorferry as ferry
from support import FIXTURES, assert_same, device_tags, load, save
from support.archives import flip_bit, records, write_zip
from support.processes import held_memory
from support.states import training_state
from support.strategies import CLASSIC_DTYPES, devices, random_tensor, states

both_containers = pytest.mark.parametrize("legacy", [False, True], ids=["zip", "legacy"])
MIB = 2**20


def saved_bytes(state, **options):
    return save(state, io.BytesIO(), **options).getvalue()


# Formats


@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
@both_containers
def test_every_protocol(protocol, legacy):
    state = training_state() | {"values": [None, True, -(2**70), 1e-300, "é層\ud800", (), b"\xff", 1j]}
    save(state, "in.pt", legacy=legacy, pickle_protocol=protocol)
    assert_same(ferry.load("in.pt"), load("in.pt"))


@pytest.mark.parametrize("protocol", range(6))
def test_plain_pickle(protocol):
    state = {"w": torch.arange(6.0).reshape(2, 3), "more": [torch.arange(3), "text"]}
    with device_tags(state, "cuda:3"):
        Path("in.pkl").write_bytes(pickle.dumps(state, protocol))
    assert_same(ferry.load("in.pkl", "cpu"), state)


@pytest.mark.parametrize("mapped", [False, True])
def test_safetensors(mapped):
    state = {str(dtype): random_tensor((2, 3), dtype) for dtype in CLASSIC_DTYPES if not dtype.is_complex}
    state |= {"empty": torch.empty(0, 2), "one": torch.tensor(1.0)}
    safetensors.torch.save_file(state, "in.bin")
    assert_same(dict(sorted(ferry.load("in.bin", mmap=mapped).items())), dict(sorted(state.items())))


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_rezipped_records_are_compressed_or_unaligned(compression, mapped):
    state = training_state()
    write_zip("in.pt", records(save(state, "saved.pt")), compression=compression)
    assert_same(ferry.load("in.pt", mmap=mapped), state)


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize(
    "name",
    [
        *("big_endian.pt", "t11_dtypes.pt", "t11_training_cuda3.pth.tar"),
        *("t110_meta.pt", "t110_quantized.pt", "t110_training_cuda3.pth.tar"),
    ],
)
def test_files_from_other_versions_and_hosts(name, mapped):
    assert_same(ferry.load(FIXTURES / name, "cpu", mmap=mapped), load(FIXTURES / name))


def test_legacy_storage_views_stay_shared():
    source = FIXTURES / "handmade_legacy_storage_views_cuda2.pt"
    loaded = ferry.load(source, "cpu")
    assert_same(loaded, load(source), layout=False)
    assert loaded["view"].data_ptr() == loaded["whole"][3:].data_ptr()


def test_torchscript_points_to_its_own_loader():
    with pytest.raises(
        ferry.Error, match=r"torchscript\.pt is a TorchScript(?s:.*)torch\.jit\._serialization\.load"
    ):
        ferry.load(FIXTURES / "torchscript.pt")


# Tensors


def matrix():
    return torch.tensor([[1.0, 0, 0, 2], [0, 0, 3, 0]])


def test_training_resumes_from_loaded_tensors():
    def step(state):
        weight = state["weight"]
        optimizer = torch.optim.SGD([weight], lr=0.1)
        (weight * weight).sum().backward()
        optimizer.step()
        return weight

    save({"weight": torch.nn.Parameter(matrix())}, "in.pt")
    assert_same(step(ferry.load("in.pt")), step(torch.load("in.pt")))


def test_saving_one_loaded_tensor_writes_only_that_one():
    loaded = ferry.load(save({"small": torch.ones(1), "large": torch.ones(MIB)}, "in.pt"))
    assert len(saved_bytes(loaded["small"])) < 4096


@given(states(), devices, st.booleans())
def test_random_state_agrees_with_torch(state, device, mapped):
    Path("in.pt").unlink(missing_ok=True)  # The last example may still be mapped.
    save(state, "in.pt", device)
    assert_same(ferry.load("in.pt", "cpu", mmap=mapped), torch.load("in.pt", "cpu", weights_only=False))


@given(states(CLASSIC_DTYPES), st.integers(2, 5))
def test_random_legacy_state_agrees_with_torch(state, protocol):
    content = saved_bytes(state, legacy=True, pickle_protocol=protocol)
    assert_same(ferry.load(io.BytesIO(content)), load(io.BytesIO(content)))


# File objects


class Watched(io.RawIOBase):
    """A seekable stream that is no file, and counts what is read."""

    def __init__(self, content):
        self.inner, self.count = io.BytesIO(content), 0
        self.seek, self.tell, self.seekable = self.inner.seek, self.inner.tell, self.inner.seekable

    def read(self, size=-1):
        data = self.inner.read(size)
        self.count += len(data)
        return data


@pytest.mark.parametrize("name", [str, Path, os.fsencode])
def test_kinds_of_path(name):
    assert_same(ferry.load(name(save(matrix(), "modèle 1.pt"))), matrix())


@both_containers
@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize("kind", ["memory", "file", "unbuffered", "gzip", "custom"])
def test_file_object_at_an_offset(kind, mapped, legacy):
    state = training_state()
    content = b"a header" + saved_bytes(state, legacy=legacy)
    Path("in.bin").write_bytes(gzip.compress(content) if kind == "gzip" else content)
    openers = {
        "memory": lambda: io.BytesIO(content),
        "file": lambda: Path("in.bin").open("rb"),  # noqa: SIM115
        "unbuffered": lambda: io.FileIO("in.bin"),
        "gzip": lambda: gzip.GzipFile("in.bin"),
        "custom": lambda: Watched(content),
    }
    with openers[kind]() as stream:
        assert stream.read(8) == b"a header"
        loaded = ferry.load(stream, mmap=mapped)
        assert stream.read() == b""
    assert_same(loaded, state)


@both_containers
def test_pipe(legacy):
    state = training_state()
    source, sink = os.pipe()
    os.write(sink, saved_bytes(state, legacy=legacy))
    os.close(sink)
    with open(source, "rb") as stream:
        assert_same(ferry.load(stream), state)


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("write", [lambda value: saved_bytes(value, legacy=True), pickle.dumps])
def test_two_saves_in_one_stream(write, on_disk):
    first, second = {"a": matrix()}, [torch.arange(3)]
    Path("in.pt").write_bytes(content := write(first) + write(second))
    with open("in.pt", "rb") if on_disk else io.BytesIO(content) as stream:
        assert_same([ferry.load(stream), ferry.load(stream)], [first, second])
    with pytest.warns(UserWarning, match="more bytes, perhaps another save"):
        assert_same(ferry.load("in.pt"), first)


def test_zip_saves_in_one_stream_load_in_turn():
    stream = io.BytesIO(b"".join(saved_bytes(word) for word in ("first", "second", "third")))
    assert [ferry.load(stream) for _ in range(3)] == ["first", "second", "third"]


def test_tensors_do_not_alias_a_stream():
    stream = io.BytesIO(content := saved_bytes(matrix()))
    ferry.load(stream, mmap=True).zero_()
    assert stream.getvalue() == content == saved_bytes(matrix())


def test_error_of_a_stream_reaches_the_caller():
    class Failing(Watched):
        def read(self, size=-1):
            if self.count > MIB:
                raise ConnectionResetError("gone")
            return super().read(size)

    with pytest.raises(ConnectionResetError, match="gone"):
        ferry.load(Failing(saved_bytes([torch.ones(4 * MIB) for _ in range(3)])))


@pytest.mark.parametrize(
    ("file", "error", "text"),
    [
        ("absent.pt", FileNotFoundError, "absent.pt"),
        (".", ferry.Error, "folder"),
        (io.StringIO(), TypeError, "'rb'"),
        (None, TypeError, "path or a file object"),
        (b"PK\3\4\0", ValueError, "BytesIO"),
        (io.BytesIO(), ferry.Error, "empty"),
    ],
)
def test_what_is_no_checkpoint(file, error, text):
    with pytest.raises(error, match=text):
        ferry.load(file)


def test_stream_that_was_not_rewound():
    with pytest.raises(ferry.Error, match=r"seek\(0\)"):
        ferry.load(save(matrix(), io.BytesIO()))


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"unknown": "skip"}, "'error' or 'placeholder'"),
        ({"unknown": "placeholder", "weights_only": False}, "one of them"),
        ({"encoding": "utf8x"}, "not an encoding"),
        ({"keep": [0]}, "not a selector"),
        ({"keep": "state_dicts"}, r"state_dicts(?s:.*)state_dict\b"),
        ({"root": 0}, "not a path"),
        ({"root": "model"}, "model"),
        ({"place": "cpu"}, "dict"),
        ({"place": {0: "cpu"}}, "not a selector"),
    ],
)
def test_wrong_arguments(options, text):
    with pytest.raises(ferry.ArgumentError, match=text):
        ferry.load(save(training_state(), "in.pt"), **options)


# Mapping


def is_mapped(tensor, file):
    lines = [
        line for line in Path("/proc/self/maps").read_text().splitlines() if str(Path(file).resolve()) in line
    ]
    ranges = [[int(end, 16) for end in line.split()[0].split("-")] for line in lines]
    return any(start <= tensor.data_ptr() < end for start, end in ranges)


def test_mmap_is_private_and_outlives_the_name():
    save(matrix(), "in.pt")
    assert not is_mapped(ferry.load("in.pt"), "in.pt")
    loaded = ferry.load("in.pt", mmap=True)
    assert is_mapped(loaded, "in.pt")
    loaded.add_(1)
    assert_same(ferry.load("in.pt"), matrix())
    os.remove("in.pt")
    assert_same(loaded, matrix() + 1)
    del loaded
    assert str(Path("in.pt").resolve()) not in Path("/proc/self/maps").read_text()


def test_mmap_follows_torchs_option_to_write_through():
    save(matrix(), "in.pt")
    with torch.serialization.set_default_mmap_options(mmap.MAP_SHARED):
        ferry.load("in.pt", mmap=True).add_(1)
    assert_same(torch.load("in.pt"), matrix() + 1)


# Checksums and selections


@pytest.mark.parametrize("options", [{}, {"mmap": True}, {"map_location": lambda storage, _: storage}])
def test_damage_names_the_tensor(options):
    save({"good": matrix(), "model": {"bad.weight": matrix()}}, "in.pt")
    flip_bit("in.pt", "data/1")
    with pytest.raises(ferry.DamagedFileError, match=r"in\.pt(?s:.*)model/bad\.weight") as caught:
        ferry.load("in.pt", **options)
    assert "good" not in str(caught.value)
    assert_same(ferry.load("in.pt", verify=False, **options), torch.load("in.pt"))
    assert_same(ferry.load("in.pt", drop="model", **options), {"good": matrix()})


@both_containers
def test_truncated_file(legacy):
    Path("in.pt").write_bytes(saved_bytes(torch.ones(1000), legacy=legacy)[:-1000])
    with pytest.raises(ferry.DamagedFileError, match=r"in\.pt"):
        ferry.load("in.pt")


def test_file_saved_without_checksums():
    torch.serialization.set_crc32_options(False)
    try:
        save(matrix(), "in.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert_same(ferry.load("in.pt"), matrix())


@both_containers
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"keep": "model/head"}, lambda small: {"model": {"head.w": small}}),
        ({"keep": ["**/head.*", "epoch"]}, lambda small: {"model": {"head.w": small}, "epoch": 1}),
        (
            {"drop": ["**/body", "log/0"]},
            lambda small: {"model": {"head.w": small}, "log": [None, 2], "epoch": 1},
        ),
        ({"root": "model", "drop": "model/body"}, lambda small: {"head.w": small}),
        ({"root": "model/head.w"}, lambda small: small),
    ],
)
def test_selections_read_only_what_they_need(options, expected, legacy):
    state = {
        "model": {"body.w": torch.ones(MIB), "head.w": matrix()},
        "log": [torch.ones(MIB), 2],
        "epoch": 1,
    }
    stream = Watched(saved_bytes(state, legacy=legacy))
    assert_same(ferry.load(stream, **options), expected(matrix()))
    assert stream.count < MIB


def test_root_keeps_metadata_for_load_state_dict():
    state = training_state()
    loaded = ferry.load(save(state, "in.pt"), root="state_dict")
    assert type(loaded) is collections.OrderedDict
    assert_same(loaded, state["state_dict"])


# Resources


@pytest.mark.parametrize(("count", "size"), [(8, 8 * MIB), (2048, 32 * 1024)])
def test_memory_returns_as_tensors_die(count, size):
    save([torch.full((size // 4,), float(i)) for i in range(count)], "in.pt")
    ferry.load("in.pt")
    gc.disable()  # It must not take a collection.
    try:
        loaded = ferry.load("in.pt")
        full = held_memory()
        survivor = loaded[count // 2]
        del loaded
        assert full - held_memory() > 48 * MIB
        assert survivor.eq(count // 2).all()
        del survivor
        assert full - held_memory() > 60 * MIB
    finally:
        gc.enable()


def test_no_descriptor_stays_open():
    save(matrix(), "in.pt")
    before = os.listdir("/proc/self/fd")
    loaded = [ferry.load("in.pt"), ferry.load("in.pt", mmap=True)]
    assert os.listdir("/proc/self/fd") == before
    assert_same(loaded, [matrix(), matrix()])


def test_threads():
    state = training_state() | {"large": torch.rand(2 * MIB)}
    content = Path(save(state, "in.pt")).read_bytes()
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        for loaded in pool.map(lambda i: ferry.load(Watched(content) if i % 2 else "in.pt"), range(18)):
            assert_same(loaded, state)
    assert gc.isenabled()


def test_ctrl_c_stops_the_reading():
    class Slow(Watched):
        interrupted = False

        def read(self, size=-1):
            if self.count > MIB:
                if not self.interrupted:
                    self.interrupted = True
                    signal.raise_signal(signal.SIGINT)
                time.sleep(0.2)
            return super().read(size)

    stream = Slow(content := saved_bytes([torch.ones(MIB) for _ in range(32)]))
    with pytest.raises(KeyboardInterrupt):
        ferry.load(stream)
    assert stream.count < len(content) / 2
    assert stream.tell() == 0
    assert gc.isenabled()
