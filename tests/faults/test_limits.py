"""Input beyond a limit, or with a false size, is refused in bounded memory. `make bench` times that."""

import re
import resource
from pathlib import Path

import pytest
import torch

import tensorferry
from support import ferry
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
    "2.0 GiB outside tensors": ["one huge string", "many strings"],
    "larger than 2.0 GiB": ["pickle that inflates too far"],
    "20,000,000 values": ["values", "values, deflated", "items", "paths"],
    "100,000,000 opcodes": ["opcodes", "opcodes, deflated"],
    "copies its own values": ["strings copied from one"],
    "10,000 levels": ["nesting"],
    "16 others": ["nested class"],
    "paths of its tensors": ["length of paths"],
    "128 dimensions": ["dimensions"],
    "20,000,000 records": ["zip records"],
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


def test_a_large_pickle_is_measured_and_then_read_whole():
    text = "long" * 2**25
    torch.save({"text": text, "w": torch.ones(2)}, "in.pt")
    assert tensorferry.load("in.pt")["text"] == text


def test_saving_beyond_a_limit_warns_and_loses_nothing():
    with pytest.warns(UserWarning, match="only torch.load will open it"):
        tensorferry.save([None] * 20_000_001, "out.pt")
    assert len(torch.load("out.pt", weights_only=False)) == 20_000_001
