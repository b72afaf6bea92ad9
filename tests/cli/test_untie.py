"""--untie, judged by loaders that need every key or refuse shared memory."""

import pytest
import safetensors.torch
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from support import advised, edited, ferry, listing, load, load_tags, refused, save
from support.archives import flip_bit


def assert_untied(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0)
    pointers = [tensor.untyped_storage().data_ptr() for tensor in actual.values() if tensor.numel()]
    assert len(set(pointers)) == len(pointers)


def test_a_language_model_loads_strictly_after_the_advice():
    config = transformers.GPT2Config(n_layer=1, n_head=2, n_embd=16, vocab_size=32, n_positions=8)
    model = transformers.GPT2LMHeadModel(config)
    options = advised(ferry("convert", save(model.state_dict(), "in.pt"), "tied.safetensors").stderr, "add")
    with pytest.raises(RuntimeError, match="Missing key"):
        model.load_state_dict(safetensors.torch.load_file("tied.safetensors"))
    for source in ("in.pt", "tied.safetensors"):
        done = ferry("convert", source, "out.safetensors", *options)
        assert "Untied 1 tensor." in done.stdout
        assert done.stderr == ""
        model.load_state_dict(safetensors.torch.load_file("out.safetensors"))
        assert safetensors.safe_open("out.safetensors", "pt").metadata() == {"format": "pt"}
        ferry("diff", "in.pt", "out.safetensors")
    safetensors.torch.save_file(load(edited("in.pt", "--untie")), "theirs.safetensors")

    ferry("convert", "tied.safetensors", "m", "--format", "safetensors", "--max-shard-size", "4KB", "--untie")
    config.tie_word_embeddings = False
    config.save_pretrained("m")
    assert_untied(transformers.GPT2LMHeadModel.from_pretrained("m").state_dict(), model.state_dict())


VIEWS = [
    lambda base: base,
    lambda base: base.detach(),
    lambda base: base.t(),
    lambda base: base[1],
    lambda base: base[1:, ::2],
    lambda base: base[:0],
    lambda base: base[2, :1].expand(24),
    lambda base: torch._neg_view(base[1:]),
]


@settings(max_examples=30)
@given(st.lists(st.sampled_from(VIEWS), min_size=1, max_size=4))
def test_any_views_keep_their_values(views):
    base = torch.arange(24.0).view(4, 6)
    state = {f"v{i}": view(base) for i, view in enumerate(views)}
    assert_untied(load(edited(save(state, "in.pt"), "--untie")), state)


def test_views_of_a_flat_buffer_take_only_their_part_and_are_checked():
    flat = torch.arange(1000.0)
    save({"a": flat[:500], "b": flat[500:]}, "in.pt")
    assert [t.untyped_storage().nbytes() for t in load(edited("in.pt", "--untie")).values()] == [2000, 2000]
    flip_bit("in.pt", "data/0")
    assert "damaged" in refused("in.pt", "--untie")


def test_other_edits_then_tell_the_tensors_apart():
    weight = nn.Parameter(torch.ones(2))
    save({"a": weight, "b": weight}, "in.pt")
    edited("in.pt", "--untie", "--place", "a=cuda:0", "--place", "b=cuda:1", "--cast", "b=f16")
    assert load_tags("out.pt") == {"a": "cuda:0", "b": "cuda:1"}
    assert [(type(t), t.dtype) for t in load("out.pt").values()] == [
        (nn.Parameter, torch.float32),
        (nn.Parameter, torch.float16),
    ]
    assert "changes nothing" in ferry("edit", "in.pt", "--untie", "--drop", "a", "--dry-run").stderr


def test_a_pickled_optimizer_keeps_its_parameters():
    net = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    net[1].weight = net[0].weight
    save({"net": net, "optimizer": torch.optim.SGD(net.parameters())}, "in.pt")
    assert "param_groups/0/params/0" in ferry("edit", "in.pt", "--untie", "-o", "out.pt").stderr
    state = load("out.pt")
    assert state["optimizer"].param_groups[0]["params"][0] is state["net"][0].weight
    assert_untied(state["net"].state_dict(), net.state_dict())


def test_a_module_with_two_names():
    layer = nn.Linear(2, 2)
    net = nn.Sequential(layer, layer)
    assert "still shared" in ferry("edit", save(net, "in.pt"), "--untie", "--dry-run").stderr
    assert_untied(
        load(edited("in.pt", "--untie", "--state-dict", "--cast", "f64")), net.double().state_dict()
    )
    assert len({row["storage"] for row in listing("out.pt").values()}) == 4
