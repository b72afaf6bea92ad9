from pathlib import Path

import pytest
import safetensors.torch
import torch

from support import ferry, save


def state():
    tied = torch.full((64,), 1.5)
    return {"embed": tied, "head": tied, "sound": torch.full((64,), 2.5), "norm": torch.full((64,), 3.5)}


def damaged(file, *keys):
    """Saves `state()` with one bit flipped in each of those tensors."""
    content = bytearray(Path(save(state(), file)).read_bytes())
    for key in keys:
        content[content.index(state()[key].numpy().tobytes()) + 9] ^= 1
    Path(file).write_bytes(content)
    return file


def test_a_sound_file_is_ok():
    done = ferry("verify", save(state(), "a.pt"))
    assert done.stdout == "a.pt: ok, 768 B of tensor data matches its checksums\n"
    assert done.stderr == ""


def test_each_damaged_tensor_is_named_and_no_other():
    done = ferry("verify", damaged("a.pt", "embed", "norm"), status=1)
    verdict, *rows = done.stdout.splitlines()
    assert verdict == "a.pt: damaged"
    assert [row.split()[0] for row in rows] == ["embed", "head", "norm"]
    assert all("checksum" in row for row in rows)
    assert "backup" in done.stderr


def test_the_advice_to_drop_the_damaged_tensor_works():
    assert "--drop" in ferry("verify", damaged("a.pt", "norm"), status=1).stderr
    ferry("edit", "a.pt", "--drop", "norm", "-o", "rest.pt")
    assert list(torch.load("rest.pt")) == ["embed", "head", "sound"]


def save_with_crc_off(file):
    torch.serialization.set_crc32_options(False)
    try:
        save(state(), file)
    finally:
        torch.serialization.set_crc32_options(True)


@pytest.mark.parametrize(
    "write",
    [
        lambda file: save(state(), file, legacy=True),
        lambda file: safetensors.torch.save_file({"w": torch.ones(3)}, file),
        save_with_crc_off,
    ],
)
def test_a_file_with_no_checksums_says_so(write):
    write("a.bin")
    output = ferry("verify", "a.bin").stdout
    assert "no checksums" in output
    assert ": ok" not in output


def test_every_file_is_checked_even_after_a_bad_one():
    done = ferry("verify", "absent.pt", damaged("bad.pt", "norm"), save(state(), "good.pt"), status=1)
    assert "absent.pt" in done.stderr
    assert "bad.pt: damaged" in done.stdout
    assert "good.pt: ok" in done.stdout


def test_a_truncated_file_fails_even_without_checksums():
    file = Path(save(state(), "a.pt", legacy=True))
    file.write_bytes(file.read_bytes()[:-10])
    assert "truncated" in ferry("verify", file, status=1).stderr
