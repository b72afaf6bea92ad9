"""Whatever is called clean, equal or moved is so, and an output that would mislead comes with a warning."""

import json
import os
import pickle
import shlex
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as st_numpy

import tensorferry
from support import ferry, load_tags, save

STATE = {"w": torch.ones(2)}


def warnings_of(*args):
    return ferry(*args).stderr


def test_an_edit_names_the_device_strings_that_it_left():
    save(STATE | {"config": {"device": "cuda:3", "backend": "cuda", "other": "cuda:1"}}, "in.pt", "cuda:3")
    said = warnings_of("edit", "in.pt", "--map", "cuda:3=cuda:0", "-o", "out.pt")
    assert "1 device string: config/device (cuda:3)" in said
    said = warnings_of("edit", "in.pt", "--map", "cuda:3=cpu", "-o", "out.pt")
    assert "2 device strings: config/device (cuda:3) and config/backend (cuda)" in said
    assert "Nothing to fix" not in ferry("devices", "out.pt").stdout
    assert warnings_of("edit", "in.pt", "--cast", "f16", "-o", "out.pt") == ""
    with pytest.warns(UserWarning, match="config/device"):
        tensorferry.open("in.pt").edit(map="cpu")


def test_a_cuda_tensor_type_is_no_all_clear():
    save(STATE | {"type": torch.cuda.FloatTensor, "name": "torch.cuda.HalfTensor"}, "in.pt")
    assert "Nothing to fix" not in ferry("devices", "in.pt").stdout
    assert "type (cuda) and name (cuda)" in warnings_of("edit", "in.pt", "--to", "cpu", "-o", "out.pt")


def test_an_edit_names_the_device_values_that_it_left():
    save(STATE | {"cache": {torch.device("cuda:3"): 1}}, "key.pt", "cuda:3")
    assert "cache/" in warnings_of("edit", "key.pt", "--to", "cpu", "-o", "out.pt")
    save(STATE | {"on": torch.device("cpu")}, "cpu.pt")
    assert "on (cpu)" in warnings_of("edit", "cpu.pt", "--to", "cuda:0", "-o", "out.pt")


def test_rng_state_on_a_gpu_is_warned_of_and_the_advice_keeps_it_home():
    save(
        STATE | {"rng": {"cuda": [torch.zeros(16, dtype=torch.uint8)]}, "mask": torch.ones(4).byte()}, "in.pt"
    )
    command = ["edit", "in.pt", "--to", "cuda:0", "-o", "out.pt"]
    said = warnings_of(*command)
    assert "RNG state rng/cuda/0 is" in said
    assert warnings_of(*command, *shlex.split(said[said.index("--place") :].rstrip(".\n"))) == ""
    assert load_tags("out.pt") == {"w": "cuda:0", "rng/cuda/0": "cpu", "mask": "cuda:0"}


def test_a_move_into_safetensors_is_warned_of():
    save(STATE, "in.pt", "cuda:3")
    assert "records no devices" in warnings_of("edit", "in.pt", "--to", "cuda:0", "-o", "out.safetensors")
    assert warnings_of("edit", "in.pt", "--to", "cpu", "-o", "out.safetensors") == ""
    assert warnings_of("convert", "in.pt", "out.safetensors") == ""


@pytest.mark.parametrize(
    "name", ["m.onnx", "m.GGUF", "m.npz", "m.pt2", "m.ptl", "m.pt.gz", "m.h5", "m.joblib"]
)
def test_a_name_that_promises_another_format(name):
    assert f"{name} is a torch zip file, although its name promises" in warnings_of(
        "convert", save(STATE, "a.pt"), name
    )
    assert zipfile.is_zipfile(name)


@pytest.mark.parametrize("name", ["m.pth.tar", "m.pkl", "m.ckpt", "m", "m.zip"])
def test_the_usual_names_of_torch_files_are_no_promise(name):
    assert warnings_of("convert", save(STATE, "a.pt"), name) == ""


def test_safetensors_that_become_bin_shards():
    safetensors.torch.save_file(STATE, "in.safetensors")
    command = ["convert", "in.safetensors", "--max-shard-size", "1KB"]
    assert "--format safetensors" in warnings_of(*command, "a/")
    assert warnings_of(*command, "b/", "--format", "safetensors") == ""
    assert "--format safetensors" in warnings_of("convert", "b", "c/", "--max-shard-size", "1KB")
    assert warnings_of("convert", "b", "b/", "--max-shard-size", "1KB") == ""


@pytest.mark.parametrize("target", ["snapshots/main", "snapshots/main/pytorch_model.bin"])
@pytest.mark.posix
def test_a_blob_of_the_hubs_cache(target):
    os.makedirs("snapshots/main")
    os.mkdir("blobs")
    os.symlink("../../" + save(STATE, "blobs/" + "ab" * 32), "snapshots/main/pytorch_model.bin")
    assert "blob of the Hugging Face cache" in warnings_of("edit", target, "--cast", "f16", "--in-place")
    assert warnings_of("edit", target, "--cast", "f16", "-o", "out.pt") == ""


def test_no_verdict_covers_a_second_save():
    Path("in.pt").write_bytes(Path(save(STATE, "one.pt", legacy=True)).read_bytes() * 2)
    for command in (["devices"], ["verify"], ["diff", "one.pt"]):
        report = ferry(*command, "in.pt").stdout
        assert "Not examined: the last" in report
        assert "Nothing to fix" not in report
        assert "No value differs." not in report
    assert json.loads(ferry("diff", "one.pt", "in.pt", "--json").stdout)["unexamined"]


def test_diff_names_the_metadata_that_it_does_not_compare():
    safetensors.torch.save_file(STATE, "a.safetensors", {"alpha": "1", "rank": "8"})
    safetensors.torch.save_file(STATE, "b.safetensors", {"alpha": "2", "rank": "8"})
    assert tensorferry.open("a.safetensors").diff("b.safetensors").unexamined == [
        "the metadata alpha (it may differ)"
    ]
    assert tensorferry.open("a.safetensors").diff("a.safetensors").unexamined == []


def changes(a, b, protocols=(5, 2), **options):
    Path("a.pkl").write_bytes(pickle.dumps({"x": a}, protocols[0]))
    Path("b.pkl").write_bytes(pickle.dumps({"x": b}, protocols[1]))
    return [c for c in tensorferry.open("a.pkl").diff("b.pkl", **options).changes if c.kind != "nans"]


DTYPES = st.one_of(
    st_numpy.scalar_dtypes(), st_numpy.unicode_string_dtypes(), st.just(np.dtype([("a", "i2"), ("b", "S3")]))
)


@given(
    st_numpy.arrays(DTYPES, st_numpy.array_shapes(min_dims=0, min_side=0)), st.integers(2, 5), st.randoms()
)
def test_how_an_array_was_pickled_is_no_difference(array, protocol, random):
    axes = random.sample(range(array.ndim), array.ndim)
    rearranged = array.transpose(axes).copy().transpose(np.argsort(axes))
    assert changes(rearranged, array, (5, protocol)) == []


def test_numpy_values_are_compared():
    base = np.arange(6.0).reshape(2, 3)
    (change,) = changes(base, np.asfortranarray(base + (base == 4) / 2))
    assert (change.path, change.kind, change.numbers.differing, change.numbers.max_abs) == (
        "x",
        "values",
        1,
        0.5,
    )
    assert changes(base, base + 1e-9, atol=1e-6) == []
    assert changes(base, base.astype(">f8")) == []
    assert [c.kind for c in changes(base, base.astype("f4"))] == ["dtype"]
    assert [c.kind for c in changes(base, base.reshape(3, 2))] == ["shape"]
    assert [c.kind for c in changes(np.float32(1), np.float32(2))] == ["values"]
    assert [c.kind for c in changes(np.array(["a", "b"]), np.array(["a", "c"]))] == ["value"]
    assert [c.kind for c in changes(np.array([1], "M8[D]"), np.array([1], "M8[s]"))] == ["dtype"]
    assert [c.kind for c in changes(np.zeros(1, [("a", "i4")]), np.zeros(1, [("b", "i4")]))] == ["dtype"]


def test_numpy_1_and_2_pickle_the_same_values():
    content = pickle.dumps({"x": np.arange(3), "objects": np.array([None, 1])}, 2)
    Path("a.pkl").write_bytes(content.replace(b"numpy._core", b"numpy.core"))
    Path("b.pkl").write_bytes(content.replace(b"numpy.core", b"numpy._core"))
    ferry("diff", "a.pkl", "b.pkl")
