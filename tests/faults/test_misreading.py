"""Small files of every format, cut at every length and with every byte flipped.

Each gives an error that names a file and a remedy, or loads: with the right values, if it has checksums.
"""

import gzip
import io
import json
import os
import pickle
import shutil
import zipfile
from pathlib import Path

import joblib
import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import tensorferry as ferry
from support import FIXTURES, assert_same, tensors_in
from support.archives import records, write_tar, write_zip

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
FLIPS = (0x01, 0x02, 0x10, 0xFF)


def flat():
    return {"weight": torch.arange(6.0).reshape(2, 3) + 1, "count": torch.tensor(7)}


def single():
    return {"weight": flat()["weight"]}


def nested():
    state = flat()
    return {"epoch": 3, "state_dict": state, "views": [state["weight"].t(), "é", 0.5]}


def unusual():
    quantized = torch.quantize_per_tensor(torch.ones(2), 0.5, 1, torch.qint8)
    return [torch.eye(2).to_sparse(), quantized, torch.nn.Parameter(torch.ones(1)), torch.device("cpu")]


def save_legacy(state, file):
    torch.save(state, file, _use_new_zipfile_serialization=False)


def save_deflated(state, file):
    torch.save(state, file)
    write_zip(file, records(file), compression=zipfile.ZIP_DEFLATED)


def save_sharded(state, folder):
    os.mkdir(folder)
    for key, value in state.items():
        torch.save({key: value}, f"{folder}/{key}.bin")
    Path(folder, "model.index.json").write_text(json.dumps({"weight_map": {k: f"{k}.bin" for k in state}}))


def save_distributed(state, folder):
    dcp.save(state, checkpoint_id=folder)


def torch_bytes(state):
    torch.save(state, stream := io.BytesIO())
    return stream.getvalue()


def save_gzip(state, file):
    Path(file).write_bytes(gzip.compress(pickle.dumps(state)))


def save_joblib(state, file):
    joblib.dump(state | {"array": np.arange(3)}, file)


def save_tar(state, file):
    """Leaves out the padding after the first block of zeros, since nothing reads it."""
    content = pickle.dumps(state)
    write_tar(file, {"é.pkl": content})
    os.truncate(file, 4 * 512 + -(-len(content) // 512) * 512)


def save_stable_baselines(state, file):
    write_zip(file, {"policy.pth": torch_bytes(state)}, folder="")


def save_nested(state, file):
    Path(file).write_bytes(pickle.dumps({"inner": pickle.dumps(state)}))


def save_slices(state, folder):
    dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter(folder, save_distributed=True))


# The state, how it is saved, the file within a folder that is damaged, and whether checksums cover that.
CASES = {
    "zip": (nested, torch.save, "", True),
    "zip by ferry": (nested, ferry.save, "", True),
    "deflated zip": (nested, save_deflated, "", True),
    "legacy": (nested, save_legacy, "", False),
    "legacy, unusual tensors": (unusual, save_legacy, "", False),
    "pickle": (flat, lambda state, file: Path(file).write_bytes(pickle.dumps(state)), "", False),
    "safetensors": (flat, safetensors.torch.save_file, "", False),
    "index": (flat, save_sharded, "model.index.json", True),  # Every key and name in it is checked.
    "shard": (flat, save_sharded, "weight.bin", True),
    "distributed metadata": (flat, save_distributed, ".metadata", False),
    "gzip": (single, save_gzip, "", True),
    "joblib": (single, save_joblib, "", False),
    "tar": (single, save_tar, "", False),
    "stable-baselines3": (single, save_stable_baselines, "", True),
    "nested": (single, save_nested, "", False),
    "safetensors slices": (flat, save_slices, "shard-00001-model-00001-of-00001.safetensors", False),
    "distributed shard": (flat, save_distributed, "__0_0.distcp", True),
}


def damaged(file, flips):
    """Gives the file each damage in turn, and yields its description and whether it is a cut."""
    whole = file.read_bytes()
    with file.open("r+b", buffering=0) as stream:
        for position, byte in enumerate(whole):
            for bits in flips:
                os.pwrite(stream.fileno(), bytes([byte ^ bits]), position)
                yield f"byte {position} ^ {bits:#x}", False
            os.pwrite(stream.fileno(), bytes([byte]), position)
        for length in reversed(range(len(whole))):
            stream.truncate(length)
            yield f"cut at {length}", True


def is_refused(read, judge):
    try:
        result = read("input")
    except ferry.Error as error:
        message = str(error)
    else:
        judge(result)
        return False
    cause, _, remedy = message.partition("\n")
    assert "input" in cause
    assert remedy.strip()
    return True


def sweep(read, file, judge, record_property, flips=FLIPS):
    refusals = []
    for damage, is_cut in damaged(file, flips):
        try:
            refusals.append(is_refused(read, judge))
            assert refusals[-1] or not is_cut
        except Exception as error:
            error.add_note(damage)
            raise
    record_property("damaged", len(refusals))
    record_property("refused", sum(refusals))


@pytest.mark.parametrize("case", CASES)
def test_every_cut_and_flip(case, record_property):
    make, save, member, has_checksums = CASES[case]
    save(make(), "input")

    def judge(loaded):
        if has_checksums:
            assert_same(dict(sorted(loaded.items())), dict(sorted(make().items())))
        for tensor in tensors_in(loaded).values():
            if isinstance(tensor, torch.Tensor):
                tensor.clone()  # A view beyond its storage would crash here.

    judge(ferry.load("input", "cpu"))
    sweep(lambda file: ferry.load(file, "cpu"), Path("input", member), judge, record_property)


def test_every_cut_and_flip_of_torchscript(record_property):
    shutil.copyfile(FIXTURES / "torchscript.pt", "input")
    expected = ferry.inspect("input").tensors

    def judge(inventory):
        assert inventory.tensors == expected

    sweep(ferry.inspect, Path("input"), judge, record_property)


@pytest.mark.parametrize("name", ["program_lite.ptl", "program_small.pt2"])
def test_every_cut_and_flip_of_a_program(name, record_property):
    """What is not refused is written with the same records as the intact program."""
    shutil.copyfile(FIXTURES.parent.parent / "fuzz/seeds" / name, "input")

    def moved(file):
        checkpoint, output = ferry.open(file), io.BytesIO()
        checkpoint.edit(map="cuda:1")
        checkpoint.save(output)
        return records(output)

    expected = moved("input")

    def judge(written):
        assert written == expected

    sweep(moved, Path("input"), judge, record_property, flips=(0x01,))
