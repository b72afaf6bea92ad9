"""--rename and --strip-prefix, judged by the state dict of a model that had those names all along."""

import argparse

import pytest
import torch
from torch import nn

import tensorferry
from support import assert_same, edited, ferry, load, paths, refused, save


@pytest.fixture
def parts():
    first, second = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3)), nn.Linear(3, 2)
    save({"state_dict": model(encoder=first, encoder2=second).state_dict(), "epoch": 1}, "in.pt")
    return first, second


def model(**children):
    return nn.ModuleDict(children)


def assert_fits(state, module):
    expected = module.state_dict()
    assert_same(dict(state), dict(expected))
    assert state._metadata == expected._metadata
    module.load_state_dict(state)


@pytest.mark.parametrize(
    "rule", ["state_dict/encoder=backbone", "state_dict/encoder=state_dict/backbone", "**/encoder=backbone"]
)
def test_a_dotted_prefix(parts, rule):
    assert "Renamed 7 keys." in ferry("edit", "in.pt", "--rename", rule, "-o", "out.pt").stdout
    assert_fits(load("out.pt")["state_dict"], model(backbone=parts[0], encoder2=parts[1]))


def test_a_swap(parts):
    edited("in.pt", "--rename", "state_dict/encoder=encoder2", "--rename", "state_dict/encoder2=encoder")
    assert_fits(load("out.pt")["state_dict"], model(encoder2=parts[0], encoder=parts[1]))


def test_keys_keep_their_place_and_selectors_name_the_input(parts):
    rules = ["--rename", "state_dict=model", "--rename", "state_dict/encoder2.bias=b"]
    assert list(load(edited("in.pt", *rules, "--drop", "state_dict/encoder"))) == ["model", "epoch"]
    assert paths("out.pt") == ["model/encoder2.weight", "model/b"]


def test_with_a_root(parts):
    edited("in.pt", "--rename", "state_dict/encoder=backbone", "--root", "state_dict")
    assert_fits(load("out.pt"), model(backbone=parts[0], encoder2=parts[1]))


def test_with_a_dotted_root(parts):
    edited("in.pt", "--rename", "state_dict/encoder.1=encoder.norm", "--root", "state_dict/encoder")
    assert_fits(load("out.pt"), nn.ModuleDict({"0": parts[0][0], "norm": parts[0][1]}))


@pytest.mark.parametrize("edit", ["--rename=state_dict/encoder=backbone", "--strip-prefix=encoder."])
def test_a_dotted_root_that_is_itself_renamed(parts, edit):
    assert_fits(load(edited("in.pt", edit, "--root", "state_dict/encoder")), parts[0])


def test_a_dotted_root_names_the_input_even_in_a_swap(parts):
    swap = ["--rename", "state_dict/encoder=encoder2", "--rename", "state_dict/encoder2=encoder"]
    assert_fits(load(edited("in.pt", *swap, "--root", "state_dict/encoder")), parts[0])


def test_an_attribute_and_a_quoted_name():
    save({"args": argparse.Namespace(lr=1), "x": 2}, "in.pt")
    edited("in.pt", "--rename", "args/lr=rate", "--rename", 'x="a/b"')
    assert_same(load("out.pt"), {"args": argparse.Namespace(rate=1), "a/b": 2})


def test_strip_prefix_reaches_every_state_dict_and_only_the_start_of_keys(parts):
    inner = model(module=parts[0])
    states = [model(module=inner).state_dict() for _ in range(2)]
    save({"model": states[0], "ema": states[1], "config": {"module.name": "x"}}, "in.pt")
    result = load(edited("in.pt", "--strip-prefix", "module."))
    assert_fits(result["model"], inner)
    assert_fits(result["ema"], inner)
    assert result["config"] == {"module.name": "x"}


def test_a_collision_after_stripping_is_refused():
    save({"module.w": torch.ones(1), "w": torch.ones(1)}, "in.pt")
    assert "module.w and w" in refused("in.pt", "--strip-prefix", "module.")


@pytest.mark.parametrize(
    ("flags", "status", "says"),
    [
        ("--rename state_dict/encoder2=encoder.0", 1, "would both be encoder.0.weight"),
        ("--rename epoch=state_dict", 1, "collide"),
        ("--rename state_dict/encodr=x", 1, "state_dict/encoder"),
        ("--rename epoch=a --rename epoch=b", 2, "two new names"),
        ("--rename state_dict/enc*=x", 2, "wildcard"),
        ("--rename state_dict/encoder=x*", 2, "wildcard"),
        ("--rename state_dict/*.weight=*.bias", 1, "collide"),
        ("--rename state_dict/enc*=a* --rename state_dict/encoder=b", 2, "two new names"),
        ("--rename epoch=state_dict/epoch", 2, "within its dict"),
        ("--rename epoch", 2, "each side"),
        ("--strip-prefix module.", 1, "state_dict/encoder.0.weight"),
        ("--strip-prefix encoder2", 2, "encoder2."),
        ("--strip-prefix=", 2, "prefix"),
    ],
)
def test_refusals(parts, flags, status, says):
    assert says in refused("in.pt", *flags.split(), status=status)


def blocks(name, inner):
    torch.manual_seed(0)
    layers = [model(**{inner: nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))}) for _ in range(11)]
    return model(**{name: nn.ModuleList(layers)})


@pytest.mark.parametrize(
    "rules",
    [
        ["layers=blocks", "layers.*.attn=layers.*.attention"],
        ["layers=blocks", "*.attn=*.attention"],
        ["layers.*=blocks.*", "**/*.attn.*=**/*.attention.*"],
    ],
)
def test_wildcards_carry_their_text(rules):
    save(blocks("layers", "attn").state_dict(), "in.pt")
    edited("in.pt", *(f"--rename={rule}" for rule in rules))
    assert_fits(load("out.pt"), blocks("blocks", "attention"))


def test_a_wildcard_adds_a_prefix_and_cuts_the_middle(parts):
    state = load(edited("in.pt", "--rename", "state_dict/*=net.*", "--root", "state_dict"))
    model(net=model(encoder=parts[0], encoder2=parts[1])).load_state_dict(state)
    assert state._metadata["net.encoder.1"] == {"version": 2}
    save(model(a=model(_orig_mod=parts[0])).state_dict(), "compiled.pt")
    assert_fits(load(edited("compiled.pt", "--rename", "*._orig_mod=*")), model(a=parts[0]))


def test_a_suffix_under_a_dotted_root(parts):
    edited("in.pt", "--rename", "state_dict/*=*_old", "--root", "state_dict/encoder2")
    assert paths("out.pt") == ["weight_old", "bias_old"]


def test_load_into_takes_wildcards():
    save(blocks("layers", "attn").state_dict(), "in.pt")
    target = blocks("blocks", "attention")
    nn.init.zeros_(target["blocks"][10]["attention"][0].weight)
    tensorferry.load_into(target, "in.pt", rename={"layers.*.attn": "blocks.*.attention"}, drop="layers.0")
    assert_same(target.state_dict(), blocks("blocks", "attention").state_dict())
