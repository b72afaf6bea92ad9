"""No command and no default load imports or calls what a file names, in whichever container it lies."""

import contextlib
import gzip
import json
import os
import pickle
import struct
import subprocess
import sys
from pathlib import Path

import joblib
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import tensorferry as ferry
from support.archives import write_tar, write_zip
from tensorferry.lightning import FerryIO

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TRAP = """
open("imported", "w").close()
def spring(*args): pass
class Trap:
    def __init__(self, *args): pass
"""


@pytest.fixture
def trap(monkeypatch, tmp_path):
    """A module that leaves a file behind when it is imported."""
    Path("trap.py").write_text(TRAP)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    yield Path("imported")
    sys.modules.pop("trap", None)


def in_bytes(body):
    return b"B" + struct.pack("<I", len(body) + 3) + b"\x80\x02" + body + b"."


SPRING = b"ctrap\nspring\n"
TENSOR = pickle.dumps(torch.ones(1), 2)[2:-1]
REBUILD_SUBCLASS = b"ctorch._tensor\n_rebuild_from_type_v2\n"
CALLS = {
    "global": SPRING,
    "stack global": b"Vtrap\nVspring\n\x93",
    "reduce": SPRING + b")R",
    "inst": b"(itrap\nTrap\n",
    "obj": b"(ctrap\nTrap\nK\1o",
    "newobj": b"ctrap\nTrap\n)\x81",
    "newobj_ex": b"ctrap\nTrap\n)}\x92",
    "discarded": SPRING + b")R0N",
    "as a key": b"}" + SPRING + b")RNs",
    "in a set": b"\x8f(" + SPRING + b")R\x90",
    "setter": b"cargparse\nNamespace\n)\x81q\0" + SPRING + b"h\0}\x86R0",
    "factory": b"ccollections\ndefaultdict\n" + SPRING + b"\x85R",
    "call of a result": b"cbuiltins\n__import__\nVtrap\n\x85R",
    "eval": b"cbuiltins\neval\nV__import__('trap')\n\x85R",
    "shell": b"cos\nsystem\nVtouch imported\n\x85R",
    "nested file": b"ctorch.storage\n_load_from_bytes\n" + in_bytes(SPRING + b")R") + b"\x85R",
    "nested pickle": b"cpickle\nloads\n" + in_bytes(SPRING + b")R") + b"\x85R",
    "maker of a subclass": REBUILD_SUBCLASS + b"(" + SPRING + b"ctorch\nTensor\n)}tR",
    "hook": b"ctorch._utils\n_rebuild_parameter\n" + TENSOR + b"\x88}K\0" + SPRING + b"s\x87R",
}
OWN_NAMES = {
    "resolve": b"cferry\nresolve\nVtrap\nVspring\n\x86R",
    "private": b"ctensorferry._loading.builders\n_import\nVtrap\nVspring\n\x86R",
    "dotted": b"\x80\x04Vtorch\nVserialization.sys.modules\n\x93",
    "codec": b"c_codecs\nencode\nVa\nVtrap\n\x86R",
    "persistent id": b"Ptrap\n",
    "extension": b"\x82\1",
}


def plain(content):
    Path("in.pkl").write_bytes(content)
    return "in.pkl"


def zipped(content):
    return write_zip("in.pt", {"data.pkl": content, "version": b"3"})


def legacy(content):
    head = [torch.serialization.MAGIC_NUMBER, torch.serialization.PROTOCOL_VERSION, {}]
    return plain(b"".join(pickle.dumps(part, 2) for part in head) + content + pickle.dumps([], 2))


def in_legacy_preamble(content):
    head = [torch.serialization.MAGIC_NUMBER, torch.serialization.PROTOCOL_VERSION]
    return plain(b"".join(pickle.dumps(part, 2) for part in head) + content + pickle.dumps([], 2) * 2)


def as_a_shard(content):
    shard = zipped(b"\x80\x02}Vw\n" + content[2:-1] + b"s.")
    Path("model.index.json").write_text(json.dumps({"weight_map": {"w": shard}}))
    return "model.index.json"


def as_distributed_metadata(content):
    os.makedirs("metadata", exist_ok=True)
    Path("metadata/.metadata").write_bytes(content)
    return "metadata"


def as_a_distributed_value(content):
    dcp.save({"value": 1}, checkpoint_id="job")
    metadata = pickle.loads(Path("job/.metadata").read_bytes())
    (place,) = metadata.storage_data.values()
    place.length = Path("job", place.relative_path).write_bytes(Path(zipped(content)).read_bytes())
    Path("job/.metadata").write_bytes(pickle.dumps(metadata))
    return "job"


def in_torchscript(content):
    code = b"import trap\nclass M(Module):\n  x = __import__('trap')\n"
    pickles = dict.fromkeys(["data.pkl", "bytecode.pkl", "traced_inputs.pkl"], content[:-1] + b"\x85.")
    return write_zip("in.pt", pickles | {"constants.pkl": b"\x80\x02).", "code/__torch__.py": code})


def in_an_exported_program(content):
    saved = Path(zipped(content)).read_bytes()
    listed = json.dumps({"config": {"w": {"path_name": "weight_0", "use_pickle": True}}}).encode()
    graph = {"nodes": [{"target": "trap.spring"}], "guards_code": ["__import__('trap')"]}
    contents = {
        "archive_format": b"pt2",
        "models/model.json": json.dumps(graph).encode(),
        "data/weights/model_weights_config.json": listed,
        "data/weights/weight_0": saved,
        "data/constants/model_constants_config.json": listed,
        "data/constants/weight_0": content,
        "data/sample_inputs/model.pt": saved,
    }
    return write_zip("in.pt2", contents)


CONTAINERS = [
    plain,
    zipped,
    legacy,
    in_legacy_preamble,
    as_a_shard,
    as_distributed_metadata,
    as_a_distributed_value,
    in_torchscript,
    in_an_exported_program,
]


def open_in_every_way(file):
    for words in (["ls"], ["devices"], ["verify"], ["diff", file], ["edit", "--to", "cpu", "-o", "out.pt"]):
        assert subprocess.run(["ferry", *words, file], capture_output=True, check=False).returncode in (
            0,
            1,
            2,
        )
    assert subprocess.run(
        ["ferry", "convert", file, "out.safetensors"], capture_output=True, check=False
    ).returncode in (0, 1)
    for reader in (
        ferry.inspect,
        ferry.load,
        FerryIO().load_checkpoint,
        lambda file: ferry.load_into(torch.nn.Linear(1, 1), file, strict=False),
        lambda file: ferry.save(ferry.load(file, unknown="placeholder"), "out.pt"),
    ):
        with contextlib.suppress(ferry.Error):
            reader(file)


@pytest.mark.parametrize("name", CALLS | OWN_NAMES)
def test_nothing_that_a_file_names_is_imported(trap, name):
    content = b"\x80\x02" + (CALLS | OWN_NAMES)[name] + b"."
    if name == "discarded":
        assert ferry.load(plain(content)) is None
    else:
        with pytest.raises(ferry.Error):
            ferry.load(plain(content))
    for container in CONTAINERS:
        open_in_every_way(container(content))
        assert not trap.exists(), container.__name__
    if name in CALLS:
        with contextlib.suppress(Exception):
            pickle.loads(content)
        assert trap.exists(), "the file should be a real trap"


def as_bytes(content):
    """The tensor makes sure that the inner pickle is opened, and written again."""
    return plain(pickle.dumps({"inner": b"\x80\x02" + TENSOR + content[2:-1] + b"\x86."}))


def as_a_joblib_array(content):
    joblib.dump(np.array([None]), "in.pkl", protocol=2)
    whole = Path("in.pkl").read_bytes()
    return plain(whole[: whole.index(b"ub\x80") + 2] + content + b".")


def compressed(content):
    return plain(gzip.compress(content))


def in_a_tar(content):
    return write_tar("in.tar", {"a.pkl": content, "b.pkl": content})


def in_stable_baselines(content):
    return write_zip("in.zip", {"data": content, "policy.pth": Path(zipped(content)).read_bytes()}, folder="")


def in_a_folder(content):
    os.makedirs("folder/step", exist_ok=True)
    for name in ("pytorch_model.bin", "training_args.bin", "step/__0.metadata"):
        Path("folder", name).write_bytes(content)
    return "folder"


@pytest.mark.parametrize("name", ["reduce", "shell", "nested file", "hook"])
def test_nothing_in_a_file_within_a_file_is_imported(trap, name):
    for container in (as_bytes, as_a_joblib_array, compressed, in_a_tar, in_stable_baselines, in_a_folder):
        open_in_every_way(container(b"\x80\x02" + CALLS[name] + b"."))
        assert not trap.exists(), container.__name__


@pytest.mark.parametrize(
    "container", [as_a_joblib_array, compressed, in_a_tar, in_stable_baselines, in_a_folder]
)
def test_those_containers_are_real_traps(trap, container):
    ferry.load(container(b"\x80\x02ctrap\nTrap\n)R."), weights_only=False)
    assert trap.exists()


def test_a_nested_file_stays_bytes_even_if_the_outer_one_is_trusted(trap):
    inner = ferry.load(as_bytes(b"\x80\x02ctrap\nTrap\n)R."), "meta", weights_only=False)["inner"]
    assert not trap.exists()
    assert pickle.loads(inner)[0].is_meta
    assert trap.exists()


@pytest.mark.parametrize("container", [plain, zipped, legacy, as_a_shard, as_a_distributed_value])
def test_weights_only_false_imports(trap, container):
    ferry.load(container(b"\x80\x02ctrap\nTrap\n)R."), weights_only=False)
    assert trap.exists()
