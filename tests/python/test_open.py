"""`ferry.open`. PyTorch judges what it reads and writes, and the command what it reports."""

import argparse
import collections
import gc
import io
import json
import os
import pickle
import shutil
import threading
from pathlib import Path

import fsspec
import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

import tensorferry as ferry
from support import command, strategies, tagged
from support.archives import flip_bit
from support.compare import assert_same
from support.manual import ROOT
from support.processes import run_python


@pytest.fixture(autouse=True)
def _example(_work_in_a_fresh_folder):
    shutil.copyfile(ROOT / "examples/model.ckpt", "model.ckpt")


def opened(obj, **options):
    torch.save(obj, "file.pt", **options)
    return ferry.open("file.pt")


def as_tensor(item):
    data, dtype = item.read(), getattr(torch, item.tensor.dtype)
    return (torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)).view(
        item.tensor.shape
    )


def test_every_verb_works_without_torch():
    run_python("""
import sys
sys.modules["torch"] = None
import tensorferry as ferry
with ferry.open("model.ckpt") as checkpoint:
    assert checkpoint["epoch"].value == 1 and len(checkpoint["state_dict/encoder.0.bias"].read()) == 64
    assert checkpoint.device_report().strays and not checkpoint.verify().damage
    checkpoint.edit(root="state_dict", map="cpu", cast="bf16")
    checkpoint.save("shards", format="safetensors", max_shard_size="5KB")
    assert checkpoint.diff("shards").equal and len(checkpoint.inventory()) == 10
""")


def test_a_star_import_leaves_the_built_in_open():
    run_python("from tensorferry import *; open('notes.txt', 'w').close()")


@pytest.mark.parametrize("protocol", [2, 5])
def test_plain_values_are_what_was_saved(protocol):
    values = {
        "none": None, "flag": True, "int": -3, "seed": 2**64 - 1, "float": 0.25, "text": "caf\u00e9",
        "bytes": b"\0\xff", "a/b": 1, "*": 2, "": 3, 7: "int key", "7": "text key",
    }  # fmt: skip
    checkpoint = opened(values, pickle_protocol=protocol)
    assert_same([item.value for item in checkpoint], list(values.values()))
    assert [item.key for item in checkpoint] == list(values)
    assert [checkpoint[item.path].value for item in checkpoint] == list(values.values())
    assert checkpoint[7].value == "int key"
    assert "seed" in checkpoint
    assert "seed/0" not in checkpoint


def test_objects_are_browsed_without_being_built():
    loop = [1]
    loop.append(loop)
    settings = argparse.Namespace(lr=0.1, device=torch.device("cuda:3"), dtype=torch.float16, sizes=(4, 5))
    checkpoint = opened({"args": settings, "loop": loop, "state": torch.nn.Linear(1, 1).state_dict()})
    assert (checkpoint["args"].kind, checkpoint["args"].type_name) == ("object", "argparse.Namespace")
    assert [checkpoint[f"args/{path}"].value for path in ("lr", "device", "sizes/1")] == [0.1, "cuda:3", 5]
    assert checkpoint["args/dtype"].type_name == "torch.float16"
    assert (checkpoint["loop"].same_as, checkpoint["loop/1"].same_as) == (None, "loop")
    assert checkpoint["loop/1/1/1/0"].value == 1
    assert [item.key for item in checkpoint["state"]] == ["weight", "bias"]
    assert checkpoint['state/_metadata/""/version'].value == 1
    assert repr(checkpoint["state/weight"]) == "<Item state/weight: float32 [1, 1] on cpu>"


@given(st.data(), st.booleans())
def test_any_view_reads_as_pytorch_sees_it(data, legacy):
    base = data.draw(strategies.tensors(strategies.CLASSIC_DTYPES))
    view = data.draw(strategies.views(base))
    item = opened({"base": base, "view": view}, _use_new_zipfile_serialization=not legacy)["view"]
    info = item.tensor
    assert (info.shape, info.strides, info.offset) == (view.shape, view.stride(), view.storage_offset())
    assert_same(as_tensor(item), view.detach().resolve_conj().resolve_neg(), layout=False)


def test_a_buffer_of_the_callers_is_filled():
    matrix = torch.arange(6.0).view(2, 3)
    checkpoint = opened({"t": matrix.T, "z": torch.tensor([1 + 2j]).conj()})
    assert checkpoint["t"].read(np.empty((3, 2), np.float32)).tolist() == matrix.T.tolist()
    assert checkpoint["t"].read_storage() == matrix.numpy().tobytes()
    assert as_tensor(checkpoint["z"]).tolist() == [1 - 2j]
    with pytest.raises(ferry.Error, match="does not hold its values"):
        checkpoint["z"].read_storage()
    with pytest.raises(ferry.ArgumentError, match="needs a buffer of 24 bytes, not of 48"):
        checkpoint["t"].read(np.empty(12, np.float32))
    with pytest.raises(BufferError):
        checkpoint["t"].read(bytes(24))


def test_a_file_from_a_big_endian_host_reads_little_endian():
    file = ROOT / "tests/fixtures/big_endian.pt"
    for key, expected in torch.load(file).items():
        assert_same(as_tensor(ferry.open(file)[key]), expected, layout=False)


def test_what_has_no_plain_values_is_refused_by_name():
    quantized = torch.quantize_per_tensor(torch.ones(2), 0.5, 0, torch.qint8)
    checkpoint = opened(
        {
            "sparse": torch.eye(2).to_sparse(),
            "quantized": quantized,
            "meta": torch.empty(2**45, device="meta"),
        }
    )
    for item in checkpoint:
        assert item.tensor.kind == item.key
        with pytest.raises(ferry.Error, match=f"{item.key} of file.pt is a {item.key} tensor"):
            item.read()
    with pytest.raises(ferry.Error, match="not a plain value"):
        _ = checkpoint.root.value


def test_damage_is_reported_and_never_read_or_saved():
    torch.save({"good": torch.ones(4), "bad": torch.ones(4)}, "file.pt")
    flip_bit("file.pt", "data/1")
    checkpoint = ferry.open("file.pt")
    report = checkpoint.verify()
    assert [damage.paths for damage in report.damage] == [["bad"]]
    assert as_tensor(checkpoint["good"]).tolist() == [1] * 4
    for use in (
        checkpoint["bad"].read,
        lambda: checkpoint.save("out.pt"),
        lambda: checkpoint.diff(checkpoint),
    ):
        with pytest.raises(ferry.DamagedFileError, match="the data of bad is wrong"):
            use()
    assert not os.path.exists("out.pt")
    with pytest.raises(TypeError, match="neither true nor false"):
        bool(report)


def test_the_reports_are_those_of_the_command():
    checkpoint = ferry.open("model.ckpt")
    report = checkpoint.device_report()
    assert f"{report}\n" == command.ferry("devices", "model.ckpt").stdout
    assert report.to_json() == command.ferry("devices", "model.ckpt", "--json").stdout
    assert pickle.loads(pickle.dumps(report)) == report
    assert (
        checkpoint.inventory("state_dict").to_json()
        == command.ferry("ls", "model.ckpt", "state_dict", "--json").stdout
    )
    other = command.edited("model.ckpt", "--cast", "bf16", "--drop", "epoch")
    diff = checkpoint.diff(other, atol=1e-4)
    assert not diff.equal
    assert f"{diff}\n" == command.ferry("diff", "model.ckpt", other, "--atol", 1e-4, status=1).stdout
    assert [change.kind for change in diff.changes] == [
        row["change"] for row in json.loads(diff.to_json())["changes"]
    ]


@pytest.mark.parametrize("number", range(3))
def test_a_fix_does_what_its_command_does(number):
    checkpoint = ferry.open("model.ckpt")
    fix = checkpoint.device_report().fixes[number]
    assert os.system(fix.command) == 0
    checkpoint.edit(**fix.edits)
    checkpoint.save("out.pt")
    assert Path("out.pt").read_bytes() == Path(fix.command.split()[-1]).read_bytes()
    assert not checkpoint.device_report().strays


def test_no_command_names_a_file_that_has_been_edited_since():
    checkpoint = ferry.open("model.ckpt")
    checkpoint.edit(root="state_dict")
    assert checkpoint.device_report().fixes[0].command == "ferry edit FILE --place worst_image=cuda:3 -o OUT"


def test_edits_are_those_of_the_command():
    checkpoint = ferry.open("model.ckpt")
    report = checkpoint.edit(
        keep="state_dict",
        drop=["state_dict/*_image"],
        place={"state_dict/decoder": torch.device("cpu")},
        map={"cuda": "cuda:0"},
        cast=torch.float16,
        compact=True,
        rename={"state_dict/encoder": "backbone"},
        root="state_dict",
    )
    assert [(move.source, move.target, move.tensors) for move in report.moves] == [
        ("cuda:3", "cpu", 4),
        ("cuda:3", "cuda:0", 4),
    ]
    assert checkpoint.devices() == ["cpu", "cuda:0"]
    assert checkpoint.save("mine.pt").nbytes == os.path.getsize("mine.pt")
    flags = (
        "--keep state_dict --drop state_dict/*_image --place state_dict/decoder=cpu --map cuda=cuda:0 "
        "--cast half --compact --rename state_dict/encoder=backbone --root state_dict"
    )
    assert Path("mine.pt").read_bytes() == Path(command.edited("model.ckpt", *flags.split())).read_bytes()
    assert tagged.load("mine.pt")["backbone.0.weight"].dtype == torch.float16


def test_warnings_are_raised_and_reported():
    checkpoint = opened({"w": torch.tensor([1e9])})
    with pytest.warns(UserWarning, match="Nothing in file.pt is on cuda:5"):
        assert checkpoint.edit(map={"cuda:5": "cpu"}, cast="fp16").warnings
    assert not checkpoint.warnings
    checkpoint["w"].read()
    assert "overflowed" in checkpoint.warnings[0]
    with pytest.warns(UserWarning, match="overflowed"):
        checkpoint.save(io.BytesIO())


@pytest.mark.parametrize("kind", ["bytes", "file", "stream", "url"])
def test_any_kind_of_file_is_read_after_open_returns(kind):
    data = Path("model.ckpt").read_bytes()
    fsspec.filesystem("memory").pipe("/open/model.ckpt", data)
    with open("model.ckpt", "rb") as file:
        sources = {
            "bytes": lambda: io.BytesIO(bytes(bytearray(data))),
            "file": lambda: file,
            "stream": lambda: io.BufferedReader(io.BytesIO(data)),
            "url": lambda: "memory://open/model.ckpt",
        }
        item = ferry.open(sources[kind]())["state_dict/encoder.0.weight"]
    gc.collect()
    assert torch.equal(
        as_tensor(item), torch.load("model.ckpt", map_location="cpu")["state_dict"]["encoder.0.weight"]
    )


def test_a_url_that_is_replaced_while_it_is_open_is_never_mixed():
    ferry.save({"w": torch.zeros(2**22)}, "memory://open/replaced.safetensors")
    checkpoint = ferry.open("memory://open/replaced.safetensors")
    ferry.save({"w": torch.ones(2**22 + 1)}, "memory://open/replaced.safetensors")
    with pytest.raises(ferry.Error, match="was replaced"):
        checkpoint.save("out.pt")
    assert not os.path.exists("out.pt")


def test_it_saves_to_streams_and_urls_and_a_dry_run_touches_neither():
    state = {"w": torch.arange(4.0)}
    checkpoint, stream, url = opened(state), io.BytesIO(), "memory://open/new.safetensors"
    for target in (stream, url):
        with pytest.warns(UserWarning, match="does not check that .* can be written"):
            checkpoint.save(target, dry_run=True)
    with pytest.raises(ferry.ArgumentError, match="cannot be written to one stream"):
        checkpoint.save(stream, max_shard_size=100)
    assert stream.getvalue() == b""
    assert not fsspec.filesystem("memory").exists(url)
    assert checkpoint.save(stream, format="safetensors").path is None
    assert checkpoint.save(url).format == "safetensors"
    assert fsspec.filesystem("memory").cat(url) == stream.getvalue()
    assert_same(safetensors.torch.load(stream.getvalue()), state)


def test_a_part_of_the_input_is_not_overwritten():
    report = opened(collections.OrderedDict(a=torch.ones(99), b=torch.ones(99))).save(
        "out", max_shard_size=400
    )
    assert (report.shards, report.path) == (2, "out/pytorch_model.bin.index.json")
    before = {file: file.read_bytes() for file in Path("out").iterdir()}
    for part in before:
        with pytest.raises(ferry.Error, match="is a part of the sharded input"):
            ferry.open("out").save(part)
    assert before == {file: file.read_bytes() for file in Path("out").iterdir()}


def test_progress_can_cancel_and_cannot_edit():
    checkpoint, callers = ferry.open("model.ckpt"), set()

    def stop(done, total):
        callers.add(threading.current_thread())
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        checkpoint.save("out.pt", progress=stop)
    assert callers == {threading.current_thread()}
    with pytest.raises(ferry.Error, match="edited and used at the same time"):
        checkpoint.save("out.pt", progress=lambda *_: checkpoint.edit(drop="state_dict"))
    assert os.listdir() == ["model.ckpt"]


def test_closing_releases_the_file():
    gc.collect()
    before = len(os.listdir("/dev/fd"))
    with ferry.open("model.ckpt") as checkpoint:
        assert len(os.listdir("/dev/fd")) == before + 1
    assert len(os.listdir("/dev/fd")) == before
    with pytest.raises(ferry.ArgumentError, match="is closed"):
        checkpoint.verify()


@pytest.mark.parametrize(
    ("use", "words"),
    [
        (lambda c: c["state_dict/encoder.0.wieght"], "state_dict/encoder.0.weight"),
        (lambda c: c["state_dict/*"], "wildcard"),
        (lambda c: c[1.5], "is not a path"),
        (lambda c: c.edit(map="gpu0"), "Did you mean cuda:0"),
        (lambda c: c.edit(map="cuda:3=cuda:0"), "Write a type"),
        (lambda c: c.edit(map="auto"), "only ferry.load"),
        (lambda c: c.edit(cast="int8"), "Choose float64"),
        (lambda c: c.edit(rename=["a", "b"]), "is not a dict"),
        (lambda c: c.save("out", max_shard_size=-1), "is not a size"),
        (lambda c: c.save("out", max_shard_size=0), "0 bytes"),
        (lambda c: c.save("out", format="onnx"), "Choose 'torch'"),
        (lambda c: c.diff(c, atol=float("nan")), "is not a tolerance"),
    ],
)
def test_a_mistake_has_a_cause_and_a_remedy(use, words):
    with pytest.raises(ferry.ArgumentError, match=words) as raised:
        use(ferry.open("model.ckpt"))
    for error in (raised.value, pickle.loads(pickle.dumps(raised.value))):
        assert error.cause
        assert error.remedy
        assert str(error) == "\n  ".join([error.cause, *error.remedy.splitlines()])


def test_a_failure_of_the_system_has_them_too():
    with pytest.raises(FileNotFoundError) as raised:
        ferry.open("absent.pt")
    assert raised.value.cause == "cannot open absent.pt: No such file or directory."
    assert raised.value.remedy.startswith("Check the spelling")


@pytest.mark.parametrize(
    "dtype",
    [torch.float16, torch.bfloat16, torch.float32, torch.int32, torch.int64, torch.bool, torch.complex64],
)
def test_a_buffer_of_another_type_is_refused(dtype):
    tensor = torch.ones(8, dtype=dtype)
    item = opened({"t": tensor})["t"]
    for name in (
        "float16",
        "float32",
        ">f4",
        "float64",
        "int32",
        "int64",
        "int8",
        "bool",
        "complex64",
        "object",
    ):
        out = np.empty(tensor.nbytes // np.dtype(name).itemsize, name)
        if name == item.tensor.dtype:
            assert item.read(out).tolist() == tensor.tolist()
        else:
            with pytest.raises(ferry.ArgumentError, match="cannot hold"):
                item.read(out)


def test_an_item_is_not_taken_for_its_value_or_its_path():
    checkpoint = ferry.open("model.ckpt")
    item = checkpoint["epoch"]
    for use in (bool, lambda item: checkpoint.edit(drop=item), lambda item: checkpoint.edit(keep=item)):
        with pytest.raises(TypeError, match="Use its `value` or its `path`"):
            use(item)
    checkpoint.edit(drop=item.path)
    assert "epoch" not in checkpoint
    assert repr(item) == "<Item from before an edit>"


@pytest.mark.parametrize("opened_by", ["path", "the same object", "another object", "folder"])
def test_the_input_is_not_overwritten_as_an_open_file(opened_by):
    opened({"a": torch.ones(99), "b": torch.ones(99)}).save("out", max_shard_size=400)
    shard = Path("out/pytorch_model-00001-of-00002.bin")
    before = shard.read_bytes()
    with shard.open("r+b") as file, shard.open("rb") as other:
        checkpoint = ferry.open(
            {"path": shard, "the same object": file, "another object": other, "folder": "out"}[opened_by]
        )
        file.seek(0)
        with pytest.raises(ferry.Error, match="is the input"):
            checkpoint.save(file)
    assert shard.read_bytes() == before


def test_a_part_of_the_input_is_known_from_another_folder():
    opened({"a": torch.ones(99), "b": torch.ones(99)}).save("out", max_shard_size=400)
    checkpoint = ferry.open("out")
    os.chdir("out")
    with pytest.raises(ferry.Error, match="save to their folder with a largest shard size"):
        checkpoint.save("pytorch_model-00001-of-00002.bin")
    assert checkpoint.save(".", max_shard_size="1MB").shards == 1
    assert ferry.open(".").diff("../file.pt").equal


def test_a_view_is_verified_again_once_its_file_has_been_written_to():
    values = torch.arange(100.0)
    checkpoint = opened({"a": values[:4], "b": values[50:54]})
    os.utime("file.pt", (0, 0))  # The test is quicker than the clock of a file system.
    checkpoint["a"].read()
    torch.save({"a": values.neg_()[:4], "b": values[50:54]}, "file.pt")
    with pytest.raises(ferry.DamagedFileError):
        checkpoint["b"].read()


@pytest.mark.parametrize("options", [{"format": "safetensors"}, {"max_shard_size": "1MB"}])
def test_the_advice_to_choose_a_root_works(options):
    checkpoint = ferry.open("model.ckpt")
    with pytest.raises(ferry.Error, match=r"--root state_dict \(in a program, edit the root"):
        checkpoint.save("out", **options)
    checkpoint.edit(root="state_dict")
    assert checkpoint.diff(checkpoint.save("out", **options).path).equal
