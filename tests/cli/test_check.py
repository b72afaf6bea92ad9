import argparse
import collections
import gzip
import json
import math
import pickle
import shutil
import warnings
import zipfile
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import _weights_only_unpickler, nn

import tensorferry
from support import FIXTURES, ferry, save
from support.archives import flip_bit, records, write_zip
from support.states import tensor_of_each_dtype

ALL_RULES = ["--only", "cpu", "--no-strays", "--finite", "--weights-only"]


def checked(*args, status=1):
    report = json.loads(ferry("check", *args, "--json", status=status).stdout)
    assert report["passed"] == (status == 0)
    return report["files"]


def violations(*args):
    return [(found["rule"], found["path"]) for file in checked(*args) for found in file["violations"]]


def test_each_rule_fails_only_if_it_is_asked_for_and_names_the_path():
    weights = {"fc.weight": torch.tensor([1, math.nan]), "mask": torch.ones(1)}
    save({"model": weights, "args": argparse.Namespace()}, "a.pt", "cuda:3", {"model/mask": "cpu"})
    assert checked("a.pt", status=0)[0]["devices"] == ["cpu", "cuda:3"]
    checked("a.pt", "--only", "cuda", "--only", "cpu", status=0)
    assert violations("a.pt", "--only", "cuda:3") == [("only", "model/mask")]
    assert violations("a.pt", *ALL_RULES) == [
        ("only", "model/fc.weight"),
        ("no_strays", "model/mask"),
        ("finite", "model/fc.weight"),
        ("weights_only", "args"),
    ]
    text = ferry("check", "a.pt", *ALL_RULES, status=1).stdout
    assert (
        repr(tensorferry.open("a.pt").check(only="cpu", no_strays=True, finite=True, weights_only=True))
        + "\n"
        == text
    )
    for advice in (
        "--to DEVICE",
        "ferry devices FILE",
        "--ignore SELECTOR",
        "--drop PATH",
        "needs argparse.Namespace",
    ):
        assert advice in text
    ferry("edit", "a.pt", "--to", "cpu", "--drop", "args", "-o", "b.pt")
    assert ferry("check", "b.pt", *ALL_RULES, "--ignore", "**/fc", "--ignore", "absent").stdout.endswith(
        "1 file passed.\n"
    )


def test_devices_in_values_keys_and_code():
    gpu = torch.device("cuda:1")
    torch.save(
        {"device": gpu, "by_device": {gpu: 1}, "text": "cuda:2", "lazy": torch.empty(1, device="meta")},
        "a.pt",
    )
    assert {path for _, path in violations("a.pt", "--only", "cpu")} == {
        "device",
        "by_device/<value 0>",
        "lazy",
    }
    assert "text (text that names cuda:2" in checked("a.pt", "--only", "cpu")[0]["unexamined"][0]
    for name in ("traced_cuda3.pt", "exported_cuda3.pt2"):
        assert any(path.startswith("<code>") for _, path in violations(FIXTURES / name, "--only", "cpu"))
        ferry("edit", FIXTURES / name, "--to", "cpu", "-o", name)
        checked(name, "--only", "cpu", "--finite", status=0)


def test_finite_covers_arrays_and_says_what_it_passed_over():
    state = {
        "array": np.array([0, np.inf], ">f4"),
        "large": np.append(np.zeros(300_000), np.nan),
        "clean_part": torch.tensor([1, math.nan])[:1],
        "limit": math.inf,
        "loss": np.float64("nan"),
        "lazy": torch.empty(1, device="meta"),
        "callbacks": {
            "ModelCheckpoint": {"kth_value": torch.tensor(math.inf), "best": torch.tensor(math.nan)}
        },
        "scale": torch.tensor(math.inf),
    }
    torch.save(state, "a.pt")
    expected = ["array", "callbacks/ModelCheckpoint/best", "large", "scale"]
    assert sorted(path for _, path in violations("a.pt", "--finite")) == expected
    passed_over = sorted(part.split()[0] for part in checked("a.pt", "--finite")[0]["unexamined"])
    assert passed_over == ["callbacks/ModelCheckpoint/kth_value", "lazy", "limit", "loss"]


def test_one_row_per_file_and_nothing_stops_the_rest():
    Path("runs/deep").mkdir(parents=True)
    Path("empty").mkdir()
    state = {"w": torch.ones(99)}
    for name in ("good.pt", "flipped.pt", "deep/last.ckpt", "pytorch_model.bin"):
        torch.save(state, f"runs/{name}")
    safetensors.torch.save_file(state, "runs/model.safetensors")
    flip_bit("runs/flipped.pt", "data/0")
    Path("runs/cut.pt").write_bytes(Path("runs/good.pt").read_bytes()[:500])
    Path("runs/model.onnx").write_bytes(b"x")
    ferry("convert", "runs/good.pt", "runs/shards", "--max-shard-size", "1KB")
    files = checked("absent.pt", "runs", "empty")
    rows = {PureWindowsPath(f["name"]).as_posix(): [v["rule"] for v in f["violations"]] for f in files}
    assert rows == {
        "absent.pt": ["readable"],
        "runs/cut.pt": ["readable"],
        "runs/flipped.pt": ["checksums"],
        "runs/good.pt": [],
        "runs/model.safetensors": [],
        "runs/pytorch_model.bin": [],
        "runs/deep/last.ckpt": [],
        "runs/shards/pytorch_model.bin.index.json": [],
        "empty": ["readable"],
    }
    text = ferry("check", "runs", status=1).stdout
    for words in ("ok, no checksums", "Not examined: runs/model.onnx", "2 of 7 files failed."):
        assert words in text.replace("\\", "/")
    with pytest.warns(UserWarning, match="also holds"), tensorferry.open("runs") as folder:
        assert [file.name for file in folder.check().files] == list(rows)[1:-1]


class Tagged(torch.Tensor):
    pass


def stock_loads(file):
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.load(file, map_location="cpu", weights_only=True)
    except (OSError, pickle.UnpicklingError, RuntimeError, UnicodeDecodeError):
        return False
    return True


VALUES = [
    *(b"", b"ab", bytearray(b"ab"), {1}, frozenset([1]), 1j, range(3), 2**70, 2**3000, int, Path("a")),
    *(collections.Counter("a"), collections.defaultdict(list), collections.deque([1]), {int: 1}),
    *(np.ones(2), np.float32(1), torch.Size([1]), torch.strided, torch.FloatTensor),
    *(
        nn.Linear(1, 1),
        nn.Parameter(torch.ones(1)),
        torch.ones(1).as_subclass(Tagged),
        torch.eye(2).to_sparse(),
    ),
    *(torch.ones(1).untyped_storage(), pickle.dumps(nn.Linear(1, 1)), torch.empty(1, device="meta")),
]


@pytest.mark.parametrize(
    "options", [{}, {"pickle_protocol": 3}, {"pickle_protocol": 4}, {"legacy": True}], ids=str
)
def test_weights_only_agrees_with_pytorch(options):
    for value in [*VALUES, tensor_of_each_dtype()][: len(VALUES) + (not options)]:
        torch.save(
            {"value": value},
            "a.pt",
            pickle_protocol=options.get("pickle_protocol", 2),
            _use_new_zipfile_serialization="legacy" not in options,
        )
        checkpoint = tensorferry.open("a.pt")
        report = checkpoint.check(weights_only=True)
        assert report.passed == stock_loads("a.pt"), value
        if not options and not report.passed and not isinstance(value, int):
            assert report.files[0].classes == sorted(
                torch.serialization.get_unsafe_globals_in_checkpoint("a.pt")
            )
        checkpoint.edit()
        checkpoint.save("b.pt")
        assert checkpoint.check(weights_only=True).passed == stock_loads("b.pt"), value


def test_every_global_that_pytorch_allows_is_allowed():
    names = _weights_only_unpickler._get_allowed_globals()
    listed = b"".join(b"c%s\n%s\n" % tuple(name.encode().rsplit(b".", 1)) for name in names)
    torch.save({}, "a.pt")
    write_zip("b.pt", records("a.pt") | {"data.pkl": b"\x80\x02](" + listed + b"e."})
    assert stock_loads("b.pt")
    assert checked("b.pt", "--weights-only", status=0)


def test_files_that_torch_load_does_not_open():
    torch.save({"w": torch.ones(1)}, "a.pt")
    Path("a.pt.gz").write_bytes(gzip.compress(Path("a.pt").read_bytes()))
    Path("a.pkl").write_bytes(pickle.dumps({"w": torch.ones(1)}))
    shutil.copy(FIXTURES / "torchscript.pt", "script.pt")
    Path("longer.pt").write_bytes(Path("a.pt").read_bytes() + bytes(5000))
    for file in ("a.pt.gz", "a.pkl", "script.pt", "longer.pt"):
        assert not stock_loads(file)
        assert violations(file, "--weights-only") == [("weights_only", None)]


@pytest.mark.parametrize(
    ("folder", "extra", "lacks"),
    [("a/", "a/note", ""), ("", "", ""), ("a/b/", "", ""), ("a/", "__MACOSX/._a", ""), ("a/", "", "version")],
)
def test_weights_only_agrees_with_pytorch_on_files_that_were_zipped_again(folder, extra, lacks):
    torch.save({"w": torch.ones(1)}, "a.pt")
    with zipfile.ZipFile("b.pt", "w") as archive:
        for name, content in records("a.pt").items():
            if name != lacks:
                archive.writestr(folder + name, content)
        if extra:
            archive.writestr(extra, b"x")
    checked("b.pt", "--weights-only", status=0 if stock_loads("b.pt") else 1)
    ferry("edit", "b.pt", "-o", "c.pt")
    assert stock_loads("c.pt")


def test_weights_only_minds_the_name_as_torch_load_does():
    safetensors.torch.save_file({"w": torch.ones(1)}, "a.bin")
    torch.save({"w": torch.ones(1)}, "b.safetensors")
    assert not stock_loads("a.bin")
    for wrong, right in (("a.bin", "a.safetensors"), ("b.safetensors", "b.bin")):
        assert "rename it" in checked(wrong, "--weights-only")[0]["violations"][0]["cause"]
        checked(shutil.move(wrong, right), "--weights-only", status=0)


def test_the_advice_for_a_whole_module_or_a_program_works():
    torch.save(nn.Linear(1, 1), "module.pt")
    for file in ("module.pt", FIXTURES / "torchscript.pt"):
        assert "--state-dict" in ferry("check", file, "--weights-only", status=1).stdout
        ferry("edit", file, "--state-dict", "-o", "weights.pt")
        assert stock_loads("weights.pt")


@pytest.mark.parametrize("array", [np.ma.array([math.nan]), np.rec.array([(math.nan,)], dtype=[("x", "f4")])])
def test_an_array_that_is_not_read_gets_no_all_clear(array):
    torch.save({"scores": array, "counts": np.ma.array([1])}, "a.pt")
    (part,) = checked("a.pt", "--finite", status=0)[0]["unexamined"]
    assert part.startswith("scores (")


def test_verify_as_json():
    for name in ("good.pt", "bad.pt"):
        torch.save({"w": torch.ones(9)}, name)
    flip_bit("bad.pt", "data/0")
    report = json.loads(ferry("verify", "good.pt", "bad.pt", "absent.pt", "--json", status=1).stdout)
    good, bad, absent = report["files"]
    assert not report["passed"]
    assert (good["name"], good["damage"], good["checked_nbytes"]) == ("good.pt", [], 36)
    assert bad["damage"][0]["paths"] == ["w"]
    assert "No such file" in absent["error"]


@pytest.mark.parametrize("option", [["--only", "gpu0"], ["--ignore", '"open']])
def test_wrong_usage_is_not_a_failed_check(option):
    assert option[1] in ferry("check", "absent.pt", *option, status=2).stderr
