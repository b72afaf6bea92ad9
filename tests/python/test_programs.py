"""The Python package on programs and whole pickled modules."""

import re

import pytest
import torch
from torch import nn

import tensorferry as ferry
from support import FIXTURES
from support.programs import SAMPLES, Centred, example, loaded, make, run, script

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


def assert_has_state_of(module, source):
    torch.testing.assert_close(module.state_dict(), source.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("kind", "file"), [("scripted", "m.pt"), ("traced", "m.pt"), ("lite", "m.ptl"), ("exported", "m.pt2")]
)
def test_load_into_takes_a_programs_state_dict_and_names_the_rest(kind, file):
    make(kind, file)
    module = Centred()
    with pytest.warns(
        UserWarning, match="outside its state dict, which are not loaded: .*(mean|<constants>/0)"
    ):
        assert ferry.load_into(module, file) == ([], [])
    torch.manual_seed(0)
    assert_has_state_of(module, Centred())


def test_load_into_follows_the_module_where_a_script_cannot_tell():
    def build(with_buffer):
        module = nn.Linear(2, 2)
        module.register_buffer("unsaved", torch.rand(2), persistent=False)
        (module.register_buffer if with_buffer else module.__setattr__)("mean", torch.rand(2))
        return module

    script(source := build(False)).save("m.pt")
    with pytest.warns(UserWarning, match="not loaded: unsaved"):
        ferry.load_into(module := build(True), "m.pt")
    assert torch.equal(module.mean, source.mean)
    assert not torch.equal(module.unsaved, source.unsaved)


def test_load_into_takes_a_whole_pickled_module():
    source, module = (nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)) for _ in range(2))
    torch.save({"model": nn.ModuleDict({"inner": source})}, "m.pt")
    with pytest.raises(ferry.Error, match="does not fit") as caught:
        ferry.load_into(module, "m.pt", root="model")
    ferry.load_into(module, "m.pt", root=re.search(r'root="(.*)"', str(caught.value))[1])
    assert_has_state_of(module, source)


@pytest.mark.parametrize("kind", ["traced", "frozen", "dynamic"])
def test_a_scripted_module_is_never_left_with_old_weights(kind):
    module = loaded(make(kind, "old.pt"))
    with pytest.raises(ferry.Error, match="would keep its old ones"):
        ferry.load_into(module, make(kind, "new.pt", seed=1))
    assert torch.equal(module(example()), run("old.pt"))


@pytest.mark.parametrize("name", SAMPLES)
def test_load_names_a_way_to_run_a_program(name):
    with ferry.open(FIXTURES / name) as checkpoint:
        checkpoint.edit(map="cpu")
        checkpoint.save(name)
    with pytest.raises(ferry.Error, match="would have to compile") as caught:
        ferry.load(name)
    model = eval(re.search(r"run it with (.*)\.$", str(caught.value))[1], {"torch": torch, "file": name})
    torch.testing.assert_close(
        model(torch.tensor(SAMPLES[name]["input"])), torch.tensor(SAMPLES[name]["output"])
    )


def test_a_broken_program_can_be_read_and_saved_only_as_a_state_dict():
    checkpoint = ferry.open(FIXTURES / "scripted_cuda3.pt")
    checkpoint.edit(cast="float16", map="cpu")
    assert checkpoint["layer/bias"].tensor.dtype == "float16"
    with pytest.raises(ferry.Error, match="A cast would break it"):
        checkpoint.save("out.pt")
    checkpoint.edit(state_dict=True)
    checkpoint.save("out.pt")
    assert {key: w.dtype for key, w in torch.load("out.pt").items()} == dict.fromkeys(
        ["layer.weight", "layer.bias"], torch.float16
    )


def test_a_failed_edit_leaves_the_program_whole():
    checkpoint = ferry.open(FIXTURES / "scripted_cuda3.pt")
    with pytest.raises(ferry.Error):
        checkpoint.edit(state_dict=True, strip_prefix="")
    checkpoint.save("out.pt")
    assert not ferry.open("out.pt").diff(FIXTURES / "scripted_cuda3.pt").changes


def test_messages_name_only_functions_that_pytorch_has():
    sources = [
        file
        for folder in ("src", "cli", "libtorch", "python")
        for file in (FIXTURES.parent.parent / folder).rglob("*.[cp][py]*")
        if file.suffix in (".cpp", ".py")
    ]
    texts = " ".join(
        text
        for file in sources
        for text in re.findall(r'"[^"\n]*"', file.read_text(encoding="utf-8"))
        if " " in text
    )
    names = set(re.findall(r"\btorch\.((?:jit|export|serialization)\.\w+)", texts))
    assert "serialization.add_safe_globals" in names
    assert [
        name for name in names if not hasattr(getattr(torch, name.split(".")[0]), name.split(".")[1])
    ] == []


def test_load_into_says_that_frozen_weights_have_no_keys():
    with pytest.raises(ferry.Error, match="as after freezing or quantizing: <constants>/0"):
        ferry.load_into(Centred(), make("frozen", "m.pt"))
