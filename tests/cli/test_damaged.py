"""An ordinary accident gets exit status 1, a message with the file, cause and remedy, and no output."""

import io
import re
import tarfile
import zipfile
from pathlib import Path

import pytest
import safetensors.torch
import torch

from support import assert_same, edited, ferry, load, refused, save
from support.archives import flip_bit, records, write_zip

FILE = Path("input.bin")
STATE = {"first": torch.arange(1000.0), "second": torch.arange(500)}


def saved(**options):
    return save(STATE, io.BytesIO(), **options).getvalue()


def lfs_pointer():
    FILE.write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 19332096\n")


def without_record(name):
    contents = records(io.BytesIO(saved()))
    del contents[name]
    write_zip(FILE, contents)


def unzipped_folder():
    with zipfile.ZipFile(io.BytesIO(saved())) as archive:
        archive.extractall()
    Path("archive").rename(FILE)


def first_tar_format():
    with tarfile.open(FILE, "w") as archive:
        for name in ("sys_info", "pickle", "tensors", "storages"):
            archive.addfile(tarfile.TarInfo(name))


# How each comes about, and patterns for the cause and for what helps.
ACCIDENTS = {
    "lfs pointer": (lfs_pointer, ["LFS", "git lfs pull", r"19\.3 MB|18\.4 MiB"]),
    "html": (lambda: FILE.write_text("\n<!DOCTYPE html>\n<html><title>Sign in</title></html>"), ["HTML"]),
    "empty": (FILE.touch, ["empty"]),
    "truncated zip": (lambda: FILE.write_bytes(saved()[:5000]), ["truncated"]),
    "zip without its last byte": (lambda: FILE.write_bytes(saved()[:-1]), ["truncated"]),
    "truncated legacy data": (lambda: FILE.write_bytes(saved(legacy=True)[:-1]), ["truncated"]),
    "truncated legacy pickle": (lambda: FILE.write_bytes(saved(legacy=True)[:200]), ["truncated"]),
    "truncated safetensors data": (
        lambda: FILE.write_bytes(safetensors.torch.save(STATE)[:-1]),
        ["truncated"],
    ),
    "truncated safetensors header": (
        lambda: FILE.write_bytes(safetensors.torch.save(STATE)[:40]),
        ["truncated"],
    ),
    "zip around a checkpoint": (
        lambda: write_zip(FILE, {"model.pth": saved()}, folder=""),
        [r"model\.pth", "unzip|extract"],
    ),
    "unzipped folder": (unzipped_folder, ["folder|directory", "zip"]),
    "missing record": (lambda: without_record("data/1"), ["missing", "second"]),
    "tar": (first_tar_format, [r"\btar\b"]),
    "text": (lambda: FILE.write_text("epoch,loss\n1,0.25\n"), ["not a"]),
}


@pytest.mark.parametrize("accident", ACCIDENTS)
def test_accident(accident):
    happen, patterns = ACCIDENTS[accident]
    happen()
    message = refused(FILE, "--to", "cpu")
    cause, *remedy = message.splitlines()
    assert FILE.name in cause
    assert remedy, "the message should go on to say what to do"
    for pattern in patterns:
        assert re.search(pattern, message, re.IGNORECASE)


@pytest.mark.parametrize("command", ["ls", "devices", "verify"])
def test_every_command_explains_an_accident(command):
    lfs_pointer()
    done = ferry(command, FILE, status=1)
    assert "git lfs pull" in done.stderr


def test_absent_file():
    assert "absent.pt" in refused("absent.pt", "--to", "cpu")


@pytest.mark.parametrize("out", ["out.pt", "out.safetensors"])
@pytest.mark.parametrize(
    "compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED], ids=["stored", "deflated"]
)
def test_a_flipped_bit_is_never_given_a_fresh_checksum(compression, out):
    write_zip(FILE, records(io.BytesIO(saved())), compression=compression)
    flip_bit(FILE, "data/1", offset=300)
    message = refused(FILE, "--to", "cpu", out=out)
    assert FILE.name in message
    assert "second" in message
    assert "first" not in message.splitlines()[0]


@pytest.mark.parametrize(("out", "flag"), [("out.pt", "--compact"), ("out.safetensors", "--to=cpu")])
def test_a_flipped_bit_is_found_when_only_part_of_a_storage_is_copied(out, flag):
    save({"window": torch.arange(1000.0)[:10]}, FILE)
    flip_bit(FILE, "data/0", offset=5)
    assert "checksum" in refused(FILE, flag, out=out)


def test_a_flipped_bit_in_the_pickle_is_found():
    content = saved()
    FILE.write_bytes(content.replace(b"second", b"secomd"))
    assert "checksum" in ferry("ls", FILE, status=1).stderr


def test_a_record_shorter_than_its_storage():
    contents = records(io.BytesIO(saved()))
    write_zip(FILE, contents | {"data/1": contents["data/1"][:-8]})
    assert "second" in refused(FILE, "--to", "cpu")


def test_a_view_beyond_its_storage():
    contents = records(save({"window": torch.zeros(77)[:55]}, io.BytesIO()))
    assert contents["data.pkl"].count(b"K\x37") == 1  # The view's length, 55.
    write_zip(FILE, contents | {"data.pkl": contents["data.pkl"].replace(b"K\x37", b"K\x4e")})
    assert FILE.name in refused(FILE, "--to", "cpu", out="out.safetensors")


def test_a_file_saved_without_checksums_is_not_damaged():
    torch.serialization.set_crc32_options(False)
    try:
        save(STATE, FILE)
    finally:
        torch.serialization.set_crc32_options(True)
    out = edited(FILE, "--to", "cpu")
    assert_same(load(out), STATE)
    with zipfile.ZipFile(out) as archive:
        assert archive.testzip() is None
