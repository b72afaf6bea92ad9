"""Putting back the weights that `exclude_frozen` left out, and the warnings where they would be missed."""

import io
import os
import re
import shlex
import warnings

import pytest
import safetensors.torch
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import tensorferry as ferry
from support import assert_same, command
from support.archives import flip_bit
from support.strategies import CLASSIC_DTYPES, random_tensor

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
TOKENS = torch.tensor([[1, 2, 3]])


def backbone():
    return nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.LayerNorm(4)).requires_grad_(False)


def slim_and_whole(model, *excluding):
    whole = model.state_dict()
    for module in excluding or [model]:
        ferry.exclude_frozen(module)
    return model.state_dict(), dict(whole)


def restored(*pretrained):
    with ferry.open("slim.pt") as checkpoint:
        checkpoint.restore_frozen(*pretrained)
        checkpoint.save("whole.pt")
    return torch.load("whole.pt")


@pytest.fixture
def whole():
    """Saves slim.pt and base.safetensors, and returns what the first would hold without the exclusion."""
    model = nn.ModuleDict({"backbone": backbone(), "head": nn.Linear(4, 1)})
    safetensors.torch.save_file(model.backbone.state_dict(), "base.safetensors")
    slim, whole = slim_and_whole(model)
    torch.save({"epoch": 1, "state_dict": slim}, "slim.pt")
    return whole


def test_the_weights_are_found_under_other_names_and_equal_ones_are_not_tied(whole):
    checkpoint = restored("base.safetensors")
    assert checkpoint["epoch"] == 1
    assert_same(dict(sorted(checkpoint["state_dict"].items())), dict(sorted(whole.items())))
    assert checkpoint["state_dict"]._metadata


def test_the_command_warns_of_an_export_without_them_and_its_advice_cures(whole):
    export = ["convert", "slim.pt", "out.safetensors", "--root", "state_dict"]
    assert "add --restore-frozen PRETRAINED" in command.ferry(*export).stderr
    done = command.ferry(*export, "--restore-frozen", "base.safetensors", "--cast", "fp64")
    assert (done.stderr, done.stdout.splitlines()[0]) == (
        "",
        "Restored 6 frozen weights, checked by fingerprint.",
    )
    exported = safetensors.torch.load_file("out.safetensors")
    assert_same({key: exported.pop(key) for key in whole}, {key: t.double() for key, t in whole.items()})
    assert not exported


def test_other_weights_are_refused_by_name_and_nothing_changes(whole):
    base = safetensors.torch.load_file("base.safetensors")
    base["0.bias"].view(torch.int32)[1] ^= 1
    torch.save(base, "other.pt")
    with ferry.open("slim.pt") as checkpoint:
        with pytest.raises(
            ferry.Error, match=r"other\.pt .* 1 of the 6 .*: state_dict/backbone\.0\.bias\.\n"
        ):
            checkpoint.restore_frozen("other.pt")
        assert checkpoint.diff("slim.pt").equal
        assert "state_dict/backbone.0.bias" in checkpoint.restore_frozen("other.pt", "base.safetensors")
    assert "backbone.0.bias" in command.refused("slim.pt", "--restore-frozen", "other.pt")


def test_damage_and_mistakes_are_named(whole):
    torch.save(whole, "base.pt")
    flip_bit("base.pt", "data/0")
    with pytest.raises(ferry.DamagedFileError, match=r"base\.pt is damaged"):
        restored("base.pt")
    with pytest.raises(ferry.ArgumentError, match="no checkpoint is given"):
        restored()
    with pytest.raises(ferry.ArgumentError, match="no frozen weights to restore"):
        ferry.open("base.safetensors").restore_frozen("slim.pt")
    with ferry.open("slim.pt") as checkpoint, pytest.raises(ferry.Error, match="at the same time"):
        checkpoint.restore_frozen(checkpoint)


def test_every_entry_of_every_state_dict_is_restored_on_its_device_from_several_files():
    model = nn.ModuleDict({"vision": backbone(), "head": nn.PReLU(), "text": backbone()})
    torch.save(model.vision.state_dict(), "vision.pt", _use_new_zipfile_serialization=False)
    torch.save({"nested": [model.text.state_dict()]}, text := io.BytesIO())
    slim, whole = slim_and_whole(model, model.vision, model.text)
    ferry.save({"state_dict": slim, "current": dict(slim)}, "slim.pt", map_location="cuda:3")
    with ferry.open("slim.pt") as checkpoint:
        assert len(checkpoint.restore_frozen("vision.pt", io.BytesIO(text.getvalue()))) == 24
        assert checkpoint.devices() == ["cuda:3"]
        checkpoint.save("slim.pt")
    for state in torch.load("slim.pt", map_location="cpu").values():
        assert_same(dict(sorted(state.items())), dict(sorted(whole.items())), layout=False)


@settings(max_examples=30)
@given(
    st.lists(st.integers(0, 3), max_size=3),
    st.tuples(*[st.sampled_from(FLOATS)] * 2) | st.sampled_from(CLASSIC_DTYPES).map(lambda one: (one, one)),
    st.booleans(),
)
def test_any_tensor_is_found_as_a_view_and_after_a_cast(shape, dtypes, is_view):
    stored = (
        torch.randn([2, *shape]).to(dtypes[0])
        if dtypes[0] in FLOATS
        else random_tensor([2, *shape], dtypes[0])
    )
    stored = stored[1].permute(list(reversed(range(len(shape))))) if is_view else stored
    torch.save([torch.ones(3), stored], "base.pt")
    slim, whole = slim_and_whole(
        nn.ParameterDict({"w": nn.Parameter(stored.to(dtypes[1]), requires_grad=False)})
    )
    torch.save(slim, "slim.pt")
    assert_same(dict(restored("base.pt")), whole, layout=False)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_weight_that_is_hashed_in_several_pieces(dtype):
    torch.save([stored := torch.randn(1, 2**21 + 3).bfloat16()], "base.pt")
    torch.save(slim_and_whole(nn.Embedding.from_pretrained(stored.to(dtype)))[0], "slim.pt")
    assert torch.equal(restored("base.pt")["weight"], stored.to(dtype))


@pytest.fixture
def classifier():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.BertModel(transformers.BertConfig(**sizes, vocab_size=9)).bfloat16().save_pretrained("base")
    model = transformers.BertForSequenceClassification.from_pretrained("base", dtype=torch.float32)
    model.bert.requires_grad_(False)
    return model


def assert_exported(model):
    loaded, report = type(model).from_pretrained("out", output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(
        dict(loaded.named_parameters()), dict(model.named_parameters()), rtol=0, atol=0
    )
    assert torch.equal(loaded(TOKENS).logits, model(TOKENS).logits)


@pytest.mark.parametrize("how", ["whole", "part", "given"])
def test_save_pretrained_warns_and_the_advice_cures(classifier, how):
    handle = ferry.exclude_frozen(classifier.bert if how == "part" else classifier)
    options = {"state_dict": classifier.state_dict()} if how == "given" else {}
    with pytest.warns(UserWarning, match=r"bert\.embeddings.*random") as caught:
        classifier.save_pretrained("out", **options)
    advice = re.search("ferry (edit .*)", str(caught.pop(UserWarning).message))[1]
    command.ferry(*shlex.split(advice.replace("FOLDER", "out").replace("PRETRAINED", "base")))
    assert_exported(classifier)
    os.remove("out/model.safetensors")
    handle.remove()
    with warnings.catch_warnings(action="error", category=UserWarning):
        classifier.save_pretrained("out")
    assert_exported(classifier)


def test_an_export_that_needs_no_excluded_weight_is_quiet(classifier):
    import peft

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*exclude_frozen")
        ferry.exclude_frozen(nn.Sequential(classifier))
        classifier.save_pretrained("out")
        assert_exported(classifier)
        ferry.exclude_frozen(adapted := peft.get_peft_model(classifier, peft.LoraConfig()))
        adapted.save_pretrained("adapter")
    assert any("lora_A" in key for key in safetensors.torch.load_file("adapter/adapter_model.safetensors"))
