"""Checkpoints held as bytes, pickles, joblib files and archives, judged by the libraries that read them."""

import gzip
import io
import json
import os
import pickle
import resource
import tarfile
import zipfile
from pathlib import Path

import joblib
import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorferry
from support import (
    FIXTURES,
    assert_same,
    device_tags,
    edited,
    ferry,
    listing,
    load,
    load_tags,
    paths,
    refused,
    save,
)
from support.archives import flip_bit, write_tar, write_zip


def weights(count=6):
    generator = torch.Generator().manual_seed(0)
    return {"weight": torch.randn(count, generator=generator), "steps": torch.arange(3)}


def saved(value, device="cuda:3", **options):
    return save(value, io.BytesIO(), device, **options).getvalue()


def pickled(value, device="cuda:3", protocol=4):
    with device_tags(value, device):
        return pickle.dumps(value, protocol)


def dumped(value, device="cuda:3", **options):
    stream = io.BytesIO()
    with device_tags(value, device):
        joblib.dump(value, stream, **options)
    return stream.getvalue()


def write(name, content):
    Path(name).write_bytes(content)
    return name


def torch_load(content):
    return torch.load(io.BytesIO(content), weights_only=False)


def joblib_load(content):
    return joblib.load(io.BytesIO(content))


def devices(file):
    return {path: row["device"] for path, row in listing(file).items()}


# How a file is written, how its own library reads it, and the options that keep its format.
KINDS = {
    "zip": (saved, torch_load, []),
    "legacy": (lambda value: saved(value, legacy=True), torch_load, []),
    "pickle": (pickled, pickle.loads, ["--format", "pickle"]),
    "pickle 2": (lambda value: pickled(value, protocol=2), pickle.loads, ["--format", "pickle"]),
    "joblib": (lambda value: dumped(value | {"classes": np.arange(3)}), joblib_load, []),
}


@pytest.mark.parametrize("count", [6, 100_000], ids=["small", "streamed"])
@pytest.mark.parametrize("inner", KINDS)
@pytest.mark.parametrize("outer", KINDS)
def test_a_nested_file_follows_the_map(outer, inner, count):
    write_outer, read_outer, options = KINDS[outer]
    write_inner, read_inner, _ = KINDS[inner]
    write("in", write_outer({"epochs": 3, "module_": write_inner(weights(count))}))
    assert devices("in") == {"module_/weight": "cuda:3", "module_/steps": "cuda:3"}

    assert ferry("edit", "in", "--to", "cpu", *options, "-o", "out").stderr == ""
    for result in (read_outer(Path("out").read_bytes()), tensorferry.load("in", "cpu")):
        assert result["epochs"] == 3
        module = read_inner(result["module_"])  # It would fail on a tag of cuda:3.
        assert_same({key: module[key] for key in weights()}, weights(count))
    assert tensorferry.open("in").diff("out").equal


@pytest.mark.parametrize("count", [6, 100_000])
def test_a_nested_file_that_no_edit_touches_keeps_its_bytes(count):
    inner = saved(weights(count), "cuda:1", legacy=True)
    save({"own": torch.ones(1), "inner": inner, "again": bytearray(inner)}, "in.pt", "cuda:3")
    result = torch.load(edited("in.pt", "--map", "cuda:3=cpu"), weights_only=True)
    assert result["inner"] == inner
    assert_same(result["again"], bytearray(inner))
    assert tensorferry.load("in.pt", {"cuda:3": "cpu"})["inner"] == inner


def test_a_map_function_reaches_nested_storages():
    write("in.pkl", pickled({"module_": saved(weights())}))
    loaded = tensorferry.load("in.pkl", lambda storage, tag: storage)
    assert_same(torch_load(loaded["module_"]), weights())


class WithExtraState(torch.nn.Linear):
    """Transformer Engine's layers keep their scales like this."""

    def get_extra_state(self):
        return saved(weights(), "cpu")

    def set_extra_state(self, state):
        self.received = state


def test_load_into_gives_extra_state_its_bytes():
    state = WithExtraState(2, 2).state_dict()
    tensorferry.load_into(module := WithExtraState(2, 2), save(state, "in.pt"))
    assert module.received == state["_extra_state"]
    assert torch.equal(module.weight, state["weight"])


def test_every_edit_reaches_into_a_nested_file():
    state = {"module.w": torch.arange(100.0)[:2], "junk": torch.ones(2), "on": torch.device("cuda:3")}
    write("in.pt", saved({"inner": saved(state)}))
    out = edited(
        "in.pt", "--to=cpu", "--drop=inner/junk", "--cast=f16", "--compact", "--strip-prefix=module."
    )
    result = torch_load(load(out)["inner"])
    assert_same(result, {"w": torch.arange(2.0).half(), "on": torch.device("cpu")})
    assert result["w"].untyped_storage().nbytes() == 4


def test_a_nested_program_moves_with_its_code():
    """e3nn keeps its generated code like this."""
    program = (FIXTURES / "traced_cuda3.pt").read_bytes()
    write("in.pt", saved({"code": program, "view": torch.ones(1000)[:1]}))
    assert "code/<code>" in ferry("devices", "in.pt").stdout
    ferry("edit", write("alone.pt", program), "--to", "cpu", "-o", "expected.pt")
    expected = Path("expected.pt").read_bytes()
    assert torch.load(edited("in.pt", "--to", "cpu", "--compact"))["code"] == expected
    assert tensorferry.load("in.pt", "cpu")["code"] == expected
    assert "would break" in refused("in.pt", "--cast", "f16", out="cast.pt")


def test_a_flipped_bit_in_a_pickle_that_is_too_large_to_hold():
    write("in.pt", saved({"module_": saved({"w": torch.zeros(17 * 2**20, dtype=torch.uint8)})}))
    flip_bit("in.pt", "data.pkl", 2**20)
    assert "checksum" in ferry("ls", "in.pt", status=1).stderr


def test_a_nested_file_can_be_the_root():
    write("in.pkl", pickled({"module_": saved(weights())}))
    ferry("convert", "in.pkl", "out.safetensors", "--root", "module_")
    assert_same(dict(sorted(safetensors.torch.load_file("out.safetensors").items(), reverse=True)), weights())


def test_the_suggested_fix_of_a_pickle_keeps_it_a_pickle():
    write("net.pkl", pickled({"module_": saved(weights())}))
    report = ferry("devices", "net.pkl").stdout
    assert "module_" in report
    assert ferry(*report.splitlines()[-1].split()[1:]).stderr == ""
    assert_same(torch_load(pickle.loads(Path("net-cpu.pkl").read_bytes())["module_"]), weights())


def wrapped(depth):
    content = saved(weights())
    for _ in range(depth):
        content = pickle.dumps({"k": content})
    return content


def test_nesting_up_to_the_limit_is_followed():
    ferry("edit", write("in.pkl", wrapped(8)), "--to", "cpu", "--format", "pickle", "--in-place")
    content = Path("in.pkl").read_bytes()
    for _ in range(8):
        content = pickle.loads(content)["k"]
    assert_same(torch_load(content), weights())


UNOPENED = {
    "deep": lambda: wrapped(8),
    "truncated": lambda: saved(weights())[:-30],
    "compressed": lambda: gzip.compress(saved(weights())),
    "after its end": lambda: saved(weights(), legacy=True) * 2,
}


@pytest.mark.parametrize("reason", UNOPENED)
def test_bytes_that_cannot_be_opened_are_named_and_kept(reason):
    inner = UNOPENED[reason]()
    write("in.pt", saved({"blob": inner}))
    report = ferry("devices", "in.pt").stdout
    assert "Nothing to fix" not in report
    assert "Not examined: the bytes at blob" in report
    assert reason in report
    assert reason in ferry("edit", "in.pt", "--to", "cpu", "-o", "out.pt").stderr
    assert load("out.pt")["blob"] == inner
    with pytest.warns(UserWarning, match=reason):
        assert tensorferry.load("in.pt", "cpu")["blob"] == inner


@pytest.mark.parametrize("legacy", [False, True])
def test_a_nested_checkpoint_that_pytorch_cannot_read_fails_verify(legacy):
    inner = saved(weights(), legacy=legacy)
    for broken in (inner[:-30], inner.replace(b"_rebuild_tensor_v2\n", b"_rebuild_tensor_v2\n\xff")):
        done = ferry("verify", write("in.pkl", pickle.dumps({"module_": broken})), status=1)
        assert "the bytes at module_" in done.stdout
        assert "--drop" not in done.stderr


def test_the_start_of_some_other_zip_file_is_no_damage():
    start = Path(write_zip("other.zip", {"notes": bytes(200)})).read_bytes()[:100]
    assert "Not examined" in ferry("verify", write("in.pkl", pickle.dumps({"start": start}))).stdout


def test_only_so_many_nested_files_are_opened():
    write("in.pkl", pickle.dumps([pickle.dumps([torch.device("cuda:1"), i]) for i in range(4097)]))
    report = json.loads(ferry("devices", "in.pkl", "--json").stdout)
    assert len(report["device_values"]) == 4096
    assert report["unexamined"] == ["the bytes at 4096 (only 4,096 such files are opened)"]


@pytest.mark.parametrize("count", [6, 100_000])
def test_an_array_or_a_key_that_looks_like_a_file_stays(count):
    inner = saved(weights(count))
    write("in.pt", saved({"array": np.frombuffer(inner, np.uint8), inner[:]: 1}))
    assert paths("in.pt") == []
    for result in (load(edited("in.pt", "--to", "cpu")), tensorferry.load("in.pt", "cpu")):
        assert result["array"].tobytes() == inner
        assert result[inner] == 1


@pytest.mark.parametrize("options", [[], ["--format", "pickle"]])
def test_damage_in_a_nested_file_never_gets_a_fresh_checksum(options):
    inner = bytearray(saved(weights(100_000)))
    inner[200_000] ^= 1
    write("in.pkl", pickled({"module_": bytes(inner)}))
    assert "module_/weight" in ferry("verify", "in.pkl", status=1).stdout
    assert "module_/weight" in refused("in.pkl", "--to", "cpu", "--cast", "f16", *options)
    with pytest.raises(tensorferry.DamagedFileError):
        tensorferry.load("in.pkl", "cpu")
    ferry("edit", "in.pkl", "-o", "copy", *options)
    assert "module_/weight" in ferry("verify", "copy", status=1).stdout


@pytest.mark.parametrize(("outer", "options"), [("pickle", []), ("pickle", ["--format=pickle"]), ("zip", [])])
@pytest.mark.native
def test_a_nested_file_streams(outer, options):
    write("in", KINDS[outer][0]({"module_": saved({"w": torch.zeros(48 * 2**20, dtype=torch.uint8)})}))
    limit = 72 * 2**20
    ferry(
        *["edit", "in", "--to", "cpu", "-o", "out", *options],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (limit, limit)),
    )
    assert devices("out") == {"module_/w": "cpu"}


def test_diff_looks_into_nested_files():
    write("a.pkl", pickled({"m": saved(weights())}))
    write("b.pkl", pickled({"m": saved(weights() | {"steps": torch.tensor([0, 1, 5])}, legacy=True)}))
    write("c.pkl", pickled({"m": weights()}))
    assert [(c.path, c.kind) for c in tensorferry.open("a.pkl").diff("b.pkl").changes] == [
        ("m/steps", "values")
    ]
    assert [(c.path, c.kind) for c in tensorferry.open("a.pkl").diff("c.pkl").changes] == [("m", "type")]


# Plain pickles and joblib


def test_a_plain_pickle_holds_every_kind_of_tensor():
    base = torch.arange(12.0)
    state = {
        "module": torch.nn.Linear(2, 2).state_dict(keep_vars=True),
        "base": base,
        "view": base[2:8:2],
        "new dtype": torch.ones(3, dtype=torch.float8_e4m3fn),
        "bfloat16": torch.ones(2, dtype=torch.bfloat16),
        "sparse": torch.eye(2).to_sparse(),
        "conjugate": torch.tensor([1 + 2j]).conj(),
        "empty": torch.zeros(0, 2),
        "values": [b"bytes", {1, 2}, np.arange(3), torch.device("cpu")],
    }
    save(state, "in.pt", "cuda:3")
    ferry("convert", "in.pt", "out.pkl", "--format", "pickle", "--to", "cpu")
    result = pickle.loads(Path("out.pkl").read_bytes())
    assert_same(result, state)
    assert result["view"].untyped_storage().data_ptr() == result["base"].untyped_storage().data_ptr()


def test_a_pickle_keeps_its_new_device():
    ferry(
        "edit", write("in.pkl", pickled(weights())), "--to", "cuda:1", "--format", "pickle", "-o", "out.pkl"
    )
    with pytest.raises(RuntimeError, match=r"(?i)cuda"):
        pickle.loads(Path("out.pkl").read_bytes().replace(b"cuda:1", b"cuda:9"))
    assert set(devices("out.pkl").values()) == {"cuda:1"}


def test_a_pickle_becomes_a_torch_file_with_a_warning():
    write("model.pkl", pickled(weights()))
    warning = ferry("edit", "model.pkl", "--to", "cpu", "--in-place").stderr
    assert "torch.load" in warning
    assert "--format pickle" in warning
    assert_same(torch.load("model.pkl"), weights())
    assert ferry("convert", write("b.pkl", pickled(weights())), "b.pt", "--format", "torch").stderr == ""


def arrays():
    return {
        "c": np.arange(12.0).reshape(3, 4),
        "fortran": np.asfortranarray(np.arange(6, dtype=np.int16).reshape(2, 3)),
        "large": np.arange(50_000, dtype=np.float32),
        "text": np.array(["a", "bcd"]),
        "dates": np.array(["2020-01-02"], "datetime64[D]"),
        "records": np.array([(1, 2.5)], [("a", "i4"), ("b", "f8")]),
        "empty": np.zeros((0, 3)),
        "no dimensions": np.array(7),
        "scalar": np.float32(2),
    }


def assert_same_arrays(found, expected):
    for key, value in expected.items():
        np.testing.assert_array_equal(found[key], value, strict=True)


@pytest.mark.parametrize(
    "options", [{}, {"protocol": 2}, {"compress": 3}, {"compress": ("gzip", 6)}], ids=str
)
def test_joblib_stays_joblib(options):
    objects = np.array([{"k": 1}, None], object)
    before = dumped(arrays() | weights() | {"objects": objects}, **options)
    write("model.pkl", before)
    assert json.loads(ferry("ls", "model.pkl", "--json").stdout)["format"] == "joblib"
    assert ferry("edit", "model.pkl", "--to", "cpu", "--in-place").stderr == ""
    result = joblib.load("model.pkl")
    assert_same_arrays(result, arrays() | {"objects": objects})
    assert_same(result["weight"], weights()["weight"])
    assert Path("model.pkl").read_bytes()[:1] == before[:1]
    ferry("diff", "model.pkl", write("before.pkl", before))
    assert_same_arrays(tensorferry.load("before.pkl", "cpu", drop="objects"), arrays())


def test_joblib_output_can_be_mapped():
    ferry("edit", write("in.joblib", dumped(arrays())), "--drop", "c", "-o", "out.joblib")
    large = joblib.load("out.joblib", mmap_mode="r")["large"]
    assert isinstance(large, np.memmap)
    assert large.offset % 16 == 0
    np.testing.assert_array_equal(large, arrays()["large"])


def test_a_mapped_array_in_a_joblib_file_loads_as_a_plain_one():
    np.save("a.npy", np.arange(4))
    joblib.dump({"x": np.load("a.npy", mmap_mode="r")}, "in.joblib")
    assert_same(tensorferry.load("in.joblib"), joblib.load("in.joblib"))


def test_joblib_converts_to_torch():
    done = ferry("convert", write("in.joblib", dumped(arrays() | weights())), "out.pt", "--to", "cpu")
    assert "--format joblib" in done.stderr
    assert_same_arrays(torch.load("out.pt", weights_only=False), arrays())


def test_a_joblib_file_without_arrays_is_known_by_its_name():
    assert ferry("edit", write("a.joblib", dumped(weights())), "--to", "cpu", "--in-place").stderr == ""
    assert_same(joblib.load("a.joblib"), weights())


@settings(max_examples=15)
@given(st.binary(min_size=1, max_size=40), st.integers(0, 3))
def test_any_bytes_survive_protocol_2(pattern, shift):
    state = {"x" * (shift + 1): torch.frombuffer(bytearray((pattern * 140_000)[:140_000]), dtype=torch.uint8)}
    with tensorferry.open(io.BytesIO(saved({"inner": saved(state)}))) as checkpoint:
        checkpoint.edit(map="cpu")
        checkpoint.save(out := io.BytesIO())
    assert_same(torch_load(torch_load(out.getvalue())["inner"]), state)


# Archives


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_a_nemo_file_opens_as_its_weights(mode):
    write_tar(
        "m.nemo", {"./model_config.yaml": b"layers: 2\n", "./model_weights.ckpt": saved(weights())}, mode
    )
    assert devices("m.nemo") == {"weight": "cuda:3", "steps": "cuda:3"}
    assert_same(tensorferry.load("m.nemo", "cpu"), weights())
    report = ferry("devices", "m.nemo").stdout
    assert "Not examined: model_config.yaml" in report
    assert "model_config.yaml" in ferry("convert", "m.nemo", "w.pt", "--to", "cpu").stderr
    assert_same(torch.load("w.pt"), weights())
    assert "promises a NeMo archive" in ferry("convert", "m.nemo", "n.nemo", "--format", "torch").stderr

    before = Path("m.nemo").read_bytes()
    assert "archive" in ferry("edit", "m.nemo", "--format", "safetensors", "--in-place", status=1).stderr
    assert Path("m.nemo").read_bytes() == before

    assert ferry(*report.splitlines()[-1].split()[1:]).stderr == ""
    assert "an archive like the input" in ferry("edit", "m.nemo", "--to", "cpu", "--in-place").stdout
    for name in ("m-cpu.nemo", "m.nemo"):
        members = tar_members(name, "r:gz" if mode == "w:gz" else "r:")
        assert list(members) == ["./model_config.yaml", "./model_weights.ckpt"]
        assert members["./model_config.yaml"] == b"layers: 2\n"
        assert_same(torch_load(members["./model_weights.ckpt"]), weights())


def tar_members(file, mode="r:"):
    with tarfile.open(file, mode) as archive:
        return {member.name: archive.extractfile(member).read() for member in archive}


@pytest.mark.parametrize("dialect", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_tar_is_written_back_with_each_checkpoint_in_its_own_format(dialect):
    long, program = "é" * 60 + "/model.safetensors", (FIXTURES / "traced_cuda3.pt").read_bytes()
    members = {
        long: safetensors.torch.save({"w": torch.ones(2), "junk": torch.ones(300)}),
        "notes.txt": b"hello",
        "optimizer.pt": saved(weights()),
        "a/net.pkl": pickled(weights()),
        "a/traced.pt": program,
    }
    write_tar("run.tar", members, dialect=dialect)
    edits = ["--to", "cpu", "--drop", "optimizer.pt", "--drop", "**/junk"]
    assert ferry("edit", "run.tar", *edits, "-o", "out.tar.gz").stderr == ""
    result = tar_members("out.tar.gz", "r:gz")
    assert list(result) == [long, "notes.txt", "a/net.pkl", "a/traced.pt"]
    assert_same(safetensors.torch.load(result[long]), {"w": torch.ones(2)})
    assert_same(pickle.loads(result["a/net.pkl"]), weights())
    ferry("edit", FIXTURES / "traced_cuda3.pt", "--to", "cpu", "-o", "traced.pt")
    assert result["a/traced.pt"] == Path("traced.pt").read_bytes()
    assert "promises an archive" in ferry("edit", "run.tar", "--root", "optimizer.pt", "-o", "one.tar").stderr
    assert "archive" in ferry("edit", "run.tar", "--rename", "a=b", "--in-place", status=1).stderr


@pytest.mark.parametrize("dialect", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_tar_of_several_checkpoints_is_a_dict(dialect):
    folder = "é" * 60
    members = {
        f"{folder}/model.safetensors": safetensors.torch.save({"w": torch.ones(2)}),
        f"{folder}/._model.safetensors": b"resource fork",
        "optimizer.pt.gz": gzip.compress(saved(weights())),
    }
    write_tar("run.tar", members, dialect=dialect)
    expected = {folder: {"model.safetensors": {"w": torch.ones(2)}}, "optimizer.pt.gz": weights()}
    assert_same(tensorferry.load("run.tar", "cpu"), expected)
    assert "Not examined" not in ferry("verify", "run.tar").stdout


def test_a_tar_without_a_checkpoint_says_what_it_holds():
    assert "notes.txt" in ferry("ls", write_tar("a.tar", {"notes.txt": b"hello"}), status=1).stderr


def test_a_gzip_file_stays_one_only_where_its_name_says_so():
    content = saved(weights(400_000))
    write("m.pt.gz", gzip.compress(content[:100], 1) + gzip.compress(content[100:], 1) + bytes(9))
    assert ferry("edit", "m.pt.gz", "--to", "cuda:1", "-o", "plain.pt").stderr == ""
    assert set(load_tags("plain.pt").values()) == {"cuda:1"}
    assert ferry("edit", "m.pt.gz", "--to", "cpu", "--in-place").stderr == ""
    with gzip.open("m.pt.gz") as stream:
        assert_same(torch.load(stream), weights(400_000))


def test_compressed_text_is_no_checkpoint_and_no_damage():
    message = ferry("ls", write("a.gz", gzip.compress(b"epoch,loss\n1,0.25\n")), status=1).stderr
    assert "what a.gz decompresses to is not a checkpoint" in message


@pytest.mark.parametrize(("folder", "method"), [("", zipfile.ZIP_STORED), ("agent/", zipfile.ZIP_DEFLATED)])
def test_a_stable_baselines3_file(folder, method):
    members = {
        "data": b'{"policy_class": {}}',
        "pytorch_variables.pth": saved({}),
        "policy.pth": saved(weights()),
        "policy.optimizer.pth": saved({"state": {0: {"exp_avg": torch.ones(6)}}}),
        "_stable_baselines3_version": b"2.3.0",
    }
    write_zip("agent.zip", members, folder=folder, compression=method)
    assert paths("agent.zip") == [
        "policy.pth/weight",
        "policy.pth/steps",
        "policy.optimizer.pth/state/0/exp_avg",
    ]
    ferry("convert", "agent.zip", "policy.pt", "--root", "policy.pth", "--to", "cpu")
    assert_same(torch.load("policy.pt"), weights())
    assert "promises an archive" in ferry("convert", "agent.zip", "one.zip", "--root", "policy.pth").stderr
    assert ferry("edit", "agent.zip", "--to", "cpu", "--in-place").stderr == ""
    with zipfile.ZipFile("agent.zip") as archive:
        assert archive.namelist() == [folder + name for name in members]
        assert archive.read(folder + "data") == members["data"]
        assert_same(torch_load(archive.read(folder + "policy.pth")), weights())


@pytest.mark.parametrize(
    "content", [b'{"policy_class"', weights()["weight"].numpy().tobytes()], ids=["text", "weights"]
)
def test_damage_in_a_zip_file_of_checkpoints_is_found_and_never_copied(content):
    members = {"data": b'{"policy_class": {}}', "policy.pth": saved(weights()), "other.pth": saved({})}
    intact = Path(write_zip("agent.zip", members, folder="")).read_bytes()
    write("agent.zip", intact.replace(content, content[:-1] + b"?"))
    ferry("verify", "agent.zip", status=1)
    assert "damaged" in refused("agent.zip", "--to", "cpu", out="cpu.zip")


def test_archives_are_limited():
    content = saved(weights())
    for _ in range(9):
        content = gzip.compress(content)
    assert "more than 8 files deep" in ferry("ls", write("deep.gz", content), status=1).stderr
    write("many.tar", tarfile.TarInfo("empty").tobuf() * 100_001 + bytes(1024))
    assert "more than 100,000 files" in ferry("ls", "many.tar", status=1).stderr
    os.remove("many.tar")
