"""Input beyond a limit, or with a false size, is refused in bounded memory. `make bench` times that."""

import re
import resource
from pathlib import Path

import pytest
import torch

import tensorferry
from support import assert_same, ferry
from support.beyond_limits import BEYOND_LIMITS, FALSE_SIZES


def refusal(write, memory):
    write(Path("in.pt"))
    try:
        done = ferry(
            "verify",
            "in.pt",
            status=1,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (memory, memory)),
        )
    finally:
        Path("in.pt").unlink()
    return done.stdout + done.stderr


LIMIT_OF = {
    "a string of 4.0 GiB": ["one huge string"],
    "too much for its compressed size": ["many strings, deflated", "pickle that inflates too far"],
    "1,000,000,000 opcodes": ["opcodes"],
    "too many for its compressed size": [
        "opcodes, deflated",
        "opcodes, gzipped",
        "values, deflated",
        "paths, deflated",
    ],
    "copies its own values": ["strings copied from one"],
    "10,000 levels": ["nesting"],
    "16 others": ["nested class"],
    "paths of its tensors": ["length of paths"],
    "128 dimensions": ["dimensions"],
    "50,000,000 records": ["zip records"],
    "256.0 GiB": ["inflated size"],
    "100,000,000 bytes": ["safetensors header", "index"],
    "nested too deeply": ["nesting of an index", "nesting of code", "nesting of a graph"],
    "code is larger than 512": ["code"],
    "1,000,000 devices": ["devices in code"],
}


@pytest.mark.parametrize("name", BEYOND_LIMITS)
def test_beyond_a_limit(name):
    (limit,) = (words for words, names in LIMIT_OF.items() if name in names)
    assert re.search(f"in.pt is beyond a limit: .*{limit}", refusal(BEYOND_LIMITS[name], 2**30))


@pytest.mark.parametrize("name", FALSE_SIZES)
def test_a_false_size_is_never_allocated(name):
    message = refusal(FALSE_SIZES[name], 2**26)
    assert "in.pt is damaged" in message or "in.pt is truncated" in message


def test_nesting_just_below_the_limit():
    Path("in.pt").write_bytes(b"\x80\x02" + b"](" * 9_999 + b"N" + b"e" * 9_999 + b".")
    ferry("convert", "in.pt", "out.pt")
    ferry("diff", "in.pt", "out.pt")
    value, depth = tensorferry.load("out.pt"), 0
    while value is not None:
        (value,), depth = value, depth + 1
    assert depth == 9_999


def test_a_long_string_is_read_whole():
    text = "long" * 2**25
    torch.save({"text": text, "w": torch.ones(2)}, "in.pt")
    assert tensorferry.load("in.pt")["text"] == text


@pytest.mark.parametrize("format", ["torch", "pickle"])
def test_saving_beyond_a_limit_warns_and_loses_nothing(format):
    """Each of the tensor's paths holds the long key. PyTorch has no limit on that."""
    state = {"k" * 2**20: [torch.ones(1)] * 1025}
    with pytest.warns(UserWarning, match="paths of its tensors.*only torch.load will open it"):
        tensorferry.save(state, "out.pt")
    assert [len(value) for value in torch.load("out.pt").values()] == [1025]
    assert f"only {format}.load" in ferry("convert", "out.pt", "again", "--format", format).stderr


def test_saving_too_deep_a_value_warns():
    Path("in.pt").write_bytes(b"\x80\x02N" + b"\x85" * 10_001 + b".")
    assert "nested more than 10,000" in ferry("convert", "in.pt", "out.pt").stderr


def within(resource_kind, limit):
    return {"preexec_fn": lambda: resource.setrlimit(resource_kind, (limit, limit))}


def test_bytes_of_any_size_are_never_held():
    size = 5 * 2**30
    with open("in.pkl", "wb") as file:
        file.write(b"\x80\x04}(Vstep\nK\7Vreplay\n\x8e" + size.to_bytes(8, "little"))
        file.seek(size, 1)
        file.write(b"u.")
    little = within(resource.RLIMIT_AS, 2**28)
    ferry("edit", "in.pkl", "--keep", "step", "-o", "out.pt", **little)
    assert torch.load("out.pt") == {"step": 7}
    planned = ferry("edit", "in.pkl", "--dry-run", "--format", "torch", **little)
    assert "5.0 GiB" in planned.stdout
    assert "torch.load needs weights_only=False" in planned.stderr


@pytest.mark.parametrize("format", ["torch", "safetensors"])
def test_more_shards_than_descriptors(format):
    state = {f"w{i}": torch.full((4,), float(i)) for i in range(200)}
    torch.save(state, "in.pt")
    few = within(resource.RLIMIT_NOFILE, 128)
    ferry("convert", "in.pt", "out", "--max-shard-size", "16B", "--format", format, **few)
    ferry("convert", "out", "out", "--max-shard-size", "16B", "--cast", "float64", **few)
    assert len(list(Path("out").iterdir())) == 201
    ferry("convert", "out", "whole.pt", "--cast", "float32", **few)
    assert_same(torch.load("whole.pt"), state)
    for mmap in (False, True):
        assert_same(tensorferry.load("out", mmap=mmap), {key: value.double() for key, value in state.items()})


def test_a_folder_of_more_files_than_descriptors():
    Path("samples").mkdir()
    for i in range(100):
        torch.save({"label": torch.tensor(i)}, f"samples/sample{i}.pt")
    assert "100 tensors" in ferry("ls", "samples", **within(resource.RLIMIT_NOFILE, 64)).stdout
