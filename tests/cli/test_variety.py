"""Ordinary variety in names, inputs and spellings, through the command and through Python."""

import os
import subprocess
from pathlib import Path

import pytest
import safetensors.torch
import torch

import tensorferry
from support import assert_same, edited, ferry, listing, load, load_tags, refused, save

STATE = {"poids à gauche": torch.arange(3.0), "層": torch.ones(2)}
NAMES = [
    "my model (1).pt",
    "modèle été.pt",
    "モデル.pt",
    "-dash.pt",
    "100% 'a' \"b\" {}.pt",
    os.fsdecode(b"mod\xe8le.pt"),
]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.posix
def test_file_names(name):
    os.mkdir("mes modèles")
    os.rename(save(STATE, "plain.pt", "cuda:3"), name)
    ferry("edit", "--to", "cpu", "-o", f"mes modèles/{name}", "--", name)
    tensorferry.save(tensorferry.load(Path("mes modèles", name)), name)
    with open(name, "rb") as file:
        assert_same(torch.load(file), STATE)


def test_shards_under_a_name_with_spaces_and_accents():
    ferry("convert", save(STATE, "in.pt"), "mes modèles/été 1.safetensors", "--max-shard-size", "1B")
    assert_same(tensorferry.load("mes modèles"), STATE)


@pytest.mark.parametrize(
    "write", [save, lambda state, file: save(state, file, legacy=True), safetensors.torch.save_file]
)
@pytest.mark.posix
def test_a_pipe_as_input(write):
    write(STATE, "in.bin")
    for line in (
        "cat in.bin | ferry convert /dev/stdin out.pt",
        "cat in.bin | ferry convert - out.pt",
        "ferry convert <(cat in.bin) out.pt",
        "cat in.bin | ferry edit - --to cpu -o /dev/stdout | cat >out.pt",
    ):
        subprocess.run(["bash", "-o", "pipefail", "-c", f"rm -f out.pt; {line}"], check=True)
        assert_same(dict(torch.load("out.pt")), STATE)


@pytest.mark.parametrize(
    ("typed", "dtype"),
    [
        ("bf16", "bfloat16"),
        ("torch.float16", "float16"),
        ("FP16", "float16"),
        ("half", "float16"),
        ("f64", "float64"),
    ],
)
def test_spellings_of_a_dtype(typed, dtype):
    assert {row["dtype"] for row in listing(edited(save(STATE, "in.pt"), "--cast", typed)).values()} == {
        dtype
    }
    for moved in (tensorferry.to(torch.ones(1), typed), tensorferry.to(torch.ones(1), "cpu", typed)):
        assert moved.dtype == getattr(torch, dtype)


WAYS_TO_NAME_A_DEVICE = {
    "device": lambda typed: typed,
    "dict": lambda typed: {"cpu": typed},
    "DeviceMap": lambda typed: tensorferry.DeviceMap(typed),
    "function": lambda typed: lambda storage, saved: typed,
}


@pytest.mark.parametrize("way", WAYS_TO_NAME_A_DEVICE)
def test_a_device_is_written_only_as_pytorch_spells_it(way):
    tensorferry.save(STATE, "out.pt", map_location=WAYS_TO_NAME_A_DEVICE[way]("CUDA:0"))
    assert set(load_tags("out.pt").values()) == {"cuda:0"}
    for saver in (tensorferry.save, tensorferry.save_async):
        with pytest.raises(tensorferry.ArgumentError, match=r"Did you mean cuda:0\?"):
            saver(STATE, "wrong.pt", map_location=WAYS_TO_NAME_A_DEVICE[way]("gpu0"))
    assert os.listdir() == ["out.pt"]


@pytest.mark.parametrize("option", ["--to={}", "--map=cpu={}", "--place=層={}"])
@pytest.mark.parametrize("typed", ["gpu0", "GPU:0", "cuda0", "cuda_0", "cdua:0", "cuda: 0", "cuda:00", "0"])
def test_a_mistyped_device_gets_its_spelling(option, typed):
    assert "Did you mean cuda:0?" in refused(save(STATE, "in.pt"), option.format(typed), status=2)


@pytest.mark.parametrize("option", [b"--rename=w=caf\xe9", b'--rename=w="caf\\xe9"', b"--strip-prefix=\xe5"])
@pytest.mark.posix
def test_a_key_is_never_made_of_bytes_that_are_not_text(option):
    save({"w": torch.ones(1), **STATE}, "in.pt")
    assert "UTF-8" in refused("in.pt", os.fsdecode(option), status=2)
    assert list(load(edited("in.pt", "--rename", "w=café"))) == ["café", *STATE]
