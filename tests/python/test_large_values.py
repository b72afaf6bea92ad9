"""Replay buffers, large arrays and bytes, long lists of selectors, and many small loads."""

import collections
import gc
import gzip
import io
import pickle
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import tensorferry
from support import assert_same, ferry, paths, save

Transition = collections.namedtuple("Transition", ["state", "action", "reward", "done"])

STATES = {
    "floats": lambda i: [i / 2, 1.5, 2.5, 3.5] * 4,
    "arrays": lambda i: np.full(4, i, "f"),
    "tensors": lambda i: torch.full((4,), float(i)) if i % 500 == 0 else [[i]] * 16,
}
BUFFERS = {
    "tuples": lambda rows: [tuple(row) for row in rows],
    "dicts": lambda rows: [row._asdict() for row in rows],
    "a deque of namedtuples": lambda rows: collections.deque(rows, maxlen=10**7),
}


@pytest.mark.parametrize(
    ("buffer", "state"), [("tuples", "arrays"), ("dicts", "tensors"), ("a deque of namedtuples", "floats")]
)
def test_a_replay_buffer_whose_paths_are_not_all_listed(buffer, state):
    """It has over 100,000 paths, from which on the engine passes over plain data."""
    replay = BUFFERS[buffer](Transition(STATES[state](i), i % 2, i / 3, False) for i in range(5200))
    weights = {"fc.weight": torch.ones(2, 3), "fc.bias": torch.zeros(2)}
    tensorferry.save({"replay": replay, "model": weights, "run": {"lr": [0.1], "on": "cuda:3"}}, "a.pt")

    assert_same(tensorferry.load("a.pt", weights_only=False)["replay"], replay)
    assert_same(tensorferry.load("a.pt", root="model"), weights)
    assert tensorferry.load("a.pt", keep="**/lr") == {"run": {"lr": [0.1]}}
    kept = list(tensorferry.load("a.pt", keep="replay/5000", weights_only=False)["replay"])
    assert_same(kept, [None] * 5000 + [replay[5000]] + [None] * 199)

    assert paths("a.pt")[-2:] == ["model/fc.weight", "model/fc.bias"]
    assert "run/on" in ferry("devices", "a.pt").stdout
    ferry("edit", "a.pt", "--keep", "model", "-o", "b.pt")
    assert_same(torch.load("b.pt"), {"model": weights})


def large_values():
    random = np.random.default_rng(0)
    shared = random.bytes(3000)
    frozen = random.random(500)
    frozen.flags.writeable = False
    return {
        "frames": random.integers(0, 256, (5, 300, 1000), np.uint8),
        "fortran": np.asfortranarray(random.random((30, 40))),
        "transposed": random.random((8, 9, 10)).transpose(1, 0, 2),
        "swapped": np.arange(1000, dtype=">i4"),
        "records": np.ones(300, [("a", "f4"), ("b", "u1", 3)]),
        "dates": np.arange(400).astype("M8[s]"),
        "scalar": np.str_("x" * 1000),
        "frozen": frozen,
        "around the threshold": [random.bytes(size) for size in (3, 4, 680, 700, 1023, 1024, 65_537)],
        "ascii": b"a" * 5000,
        "mutable": bytearray(random.bytes(5000)),
        "twice": [shared, shared],
        "key": {shared: 1},
    }


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_large_values_pass_through_every_route(protocol):
    values = large_values()
    torch.save(values, "theirs.pt", pickle_protocol=protocol)
    torch.save(values, "legacy.pt", pickle_protocol=protocol, _use_new_zipfile_serialization=False)
    Path("plain.pkl").write_bytes(pickle.dumps(values, protocol))
    tensorferry.save(values, "ours.pt", pickle_protocol=protocol)
    ferry("convert", "theirs.pt", "converted.pt")
    expected = pickle.loads(pickle.dumps(values, protocol))
    for name in ("ours.pt", "converted.pt"):
        assert_same(torch.load(name, weights_only=False), expected)
    for file in (
        "theirs.pt",
        "legacy.pt",
        "plain.pkl",
        "ours.pt",
        io.BytesIO(Path("theirs.pt").read_bytes()),
    ):
        loaded = tensorferry.load(file)
        assert_same(loaded, expected)
        assert loaded["twice"][0] is loaded["twice"][1]
        assert loaded["frames"].flags.owndata
        assert loaded["frames"].flags.writeable


def test_a_flipped_bit_in_a_streamed_array_is_noticed():
    torch.save({"replay": np.zeros(5 * 2**20, np.uint8)}, "a.pt")
    with open("a.pt", "r+b") as file:
        file.seek(2**20)
        file.write(b"\1")
    with pytest.raises(tensorferry.DamagedFileError, match=r"data\.pkl"):
        tensorferry.load("a.pt")


def test_an_array_whose_data_has_another_size_is_damage():
    data = pickle.dumps(np.zeros(2000, np.uint8), 4).replace(b"M\xd0\x07\x85", b"M\xd1\x07\x85")
    with pytest.raises(tensorferry.DamagedFileError, match="2000 bytes are no array of shape"):
        tensorferry.load(io.BytesIO(data))


def test_a_background_save_keeps_the_values_of_its_call():
    state = {"array": np.ones(5000, np.uint8), "bytes": bytearray(5000)}
    saving = tensorferry.save_async(state, "a.pt")
    state["array"][:], state["bytes"][0] = 2, 2
    saving.result()
    assert_same(tensorferry.load("a.pt"), {"array": np.ones(5000, np.uint8), "bytes": bytearray(5000)})


def test_python_holds_one_copy_of_an_array_and_none_of_a_dropped_one():
    size = 6 * 2**20
    torch.save({"replay": np.full(size, 200, np.uint8), "w": torch.ones(3)}, "a.pt")
    state = tensorferry.load("a.pt")
    for work, most in [
        (lambda: tensorferry.load("a.pt"), 1.2),
        (lambda: tensorferry.load("a.pt", keep="w"), 0.2),
        (lambda: tensorferry.save(state, "b.pt"), 1.2),
        (lambda: tensorferry.save(state, "b.pt", drop="replay"), 0.2),
    ]:
        tracemalloc.start()
        try:
            work()
            assert tracemalloc.get_traced_memory()[1] < most * size
        finally:
            tracemalloc.stop()


def test_a_compressed_replay_buffer_is_within_the_limits():
    state = {"replay": [None] * 200_000, "frames": np.zeros(2**20, np.uint8)}
    torch.save(state, "a.pt")
    Path("a.pt.gz").write_bytes(gzip.compress(Path("a.pt").read_bytes()))
    with zipfile.ZipFile("a.pt") as stored, zipfile.ZipFile("b.pt", "w", zipfile.ZIP_DEFLATED) as deflated:
        for name in stored.namelist():
            deflated.writestr(name, stored.read(name))
    for name in ("a.pt.gz", "b.pt"):
        loaded = tensorferry.load(name)
        assert loaded["replay"] == state["replay"]
        assert np.array_equal(loaded["frames"], state["frames"])


def test_long_lists_of_selectors():
    state = {f"layers.{i}.{name}": torch.tensor(i) for i in range(300) for name in ("weight", "bias")}
    save(state, "a.pt")
    odd = {key: value for key, value in state.items() if value % 2}
    for pattern in ("layers.{}", "layers.{}.*", "*.{}.*", "**/layers.{}"):
        assert_same(tensorferry.load("a.pt", keep=[pattern.format(i) for i in range(1, 300, 2)]), odd)
        tensorferry.save(state, "b.pt", drop=[pattern.format(i) for i in range(0, 300, 2)])
        assert_same(torch.load("b.pt"), odd)
    placed = tensorferry.load("a.pt", place=dict.fromkeys(odd, "meta"))
    assert [key for key, value in placed.items() if value.is_meta] == list(odd)


def mappings_and_addresses():
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    return np.array([len(Path("/proc/self/maps").read_text().splitlines()), pages * 4096 // 2**20])


def test_a_kept_tensor_pins_nothing_of_its_load():
    torch.save({"label": torch.tensor(3), "mask": torch.ones(5000), "image": torch.zeros(2**19)}, "a.pt")
    tensorferry.load("a.pt")
    before = mappings_and_addresses()
    kept = [tensorferry.load("a.pt")[key] for key in ("label", "mask") * 75]
    mappings, mib = mappings_and_addresses() - before
    assert mappings < 40
    assert mib < 200
    assert [tensor.sum() for tensor in kept[-2:]] == [3, 5000]
