"""--cast SELECTOR=DTYPE, and the warning about quantization scales."""

import pytest
import torch
from torch import nn
from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict
from torchao.quantization import Int8WeightOnlyConfig, quantize_

import tensorferry
from support import advised, assert_same, edited, ferry, load, refused, save


def cast(*rules, more=()):
    done = ferry("edit", "in.pt", *(f"--cast={rule}" for rule in rules), *more, "-o", "out.pt")
    return load("out.pt"), done


def dtypes(state):
    return [str(tensor.dtype).removeprefix("torch.") for tensor in state.values()]


def test_the_last_rule_wins_and_rules_win_over_a_bare_dtype():
    net = nn.Sequential(nn.Linear(3, 3), nn.LayerNorm(3), nn.Linear(3, 3))
    save({"state": net.state_dict()}, "in.pt")
    result, done = cast("state/1=f64", "state/1.bias=f32", "bf16", "**/2=half", more=["--root", "state"])
    net[0].bfloat16()
    net[1].weight.data = net[1].weight.data.double()
    net[2].half()
    assert_same(result, net.state_dict())
    assert "Cast 1 tensor to float64.\n" in done.stdout
    checkpoint = tensorferry.open("in.pt")
    report = checkpoint.edit(cast={"**": "bf16", "state/1": torch.float32})
    assert [(row.dtype, row.tensors) for row in report.casts] == [("bfloat16", 4)]


def test_bookkeeping_is_cast_only_by_name():
    weight = nn.Parameter(torch.ones(2))
    weight.grad = torch.ones(2)
    optimizer = torch.optim.Adam([weight])
    optimizer.step()
    save(optimizer.state_dict(), "in.pt")
    for rule in ("state=f16", "state/0/*=f16"):
        assert dtypes(cast(rule)[0]["state"][0]) == ["float32", "float16", "float16"]
    assert dtypes(cast("**/step=f64")[0]["state"][0]) == ["float64", "float32", "float32"]


def test_a_tie_holds_unless_the_advice_is_followed():
    weight = torch.rand(4)
    save({"embedding": weight, "head": weight.detach()}, "in.pt")
    result, done = cast("head=f16")
    assert dtypes(result) == ["float16"] * 2
    assert result["head"].data_ptr() == result["embedding"].data_ptr()
    result, done = cast("head=f16", more=advised(done.stderr, "add"))
    assert_same(result, {"embedding": weight, "head": weight.half()})
    assert done.stderr == ""


def test_views_that_are_cast_alike_stay_views():
    flat = torch.rand(3000)
    save({"a": flat[:1000], "b": flat[500:1500], "c": flat[2000:]}, "in.pt")
    _, done = cast("a=f16", "b=f16")
    result, _ = cast("a=f16", "b=f16", more=advised(done.stderr, "add"))
    assert_same(result, {"a": (half := flat[:1500].half())[:1000], "b": half[500:], "c": flat[2000:].clone()})


def test_rules_that_do_nothing_or_are_wrong():
    save({"w": torch.ones(1), "n": torch.ones(1, dtype=torch.int64)}, "in.pt")
    assert "changes nothing" in cast("n=f16")[1].stderr
    assert "matches nothing" in refused("in.pt", "--cast", "x=f16")
    assert "cannot be cast" in refused("in.pt", "--cast", "w=int8", status=2)
    assert "twice" in refused("in.pt", "--cast", "f16", "--cast", "f32", status=2)


def by_torchao():
    net = nn.Sequential(nn.Linear(8, 8))
    quantize_(net, Int8WeightOnlyConfig(version=2))
    return flatten_tensor_state_dict(net.state_dict())[0]


def by_fake_quantization():
    observer = torch.ao.quantization.FakeQuantize()
    observer(torch.randn(8))
    return nn.ModuleDict({"fq": observer}).state_dict()


def packed(weight, dtype, *scales):
    values = {f"fc.{name}": torch.rand(4) for name in scales}
    return lambda: values | {f"fc.{weight}": torch.ones(4).to(dtype)}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "scales"),
    [
        (by_torchao, ["0._weight_scale"]),
        (by_fake_quantization, ["fq.scale"]),
        (packed("weight", torch.float8_e4m3fn, "weight_scale_inv"), None),
        (packed("weight", torch.float8_e4m3fn, "weight_scale", "input_scale"), None),
        (packed("qweight", torch.int32, "scales"), None),
        (packed("weight", torch.uint32, "scales", "biases"), None),
        (packed("weight", torch.uint8, "weight.absmax", "weight.quant_map"), None),
    ],
)
def test_rounded_scales_are_warned_of_and_the_advice_keeps_them(make, scales):
    state = dict(make())
    scales = scales or list(state)[:-1]
    save({"model": state | {"bias": torch.rand(2)}}, "in.pt")
    rename = ["--root", "model", "--rename", "model/*=net.*"]
    said = cast("bf16", more=rename)[1].stderr
    assert f"rounds {len(scales)} quantization scale" in said
    result, done = cast("bf16", more=rename + advised(said, "exact, add"))
    assert_same([result[f"net.{key}"] for key in scales], [state[key] for key in scales])
    assert (result["net.bias"].dtype, done.stderr) == (torch.bfloat16, "")
    assert cast("f64")[1].stderr == ""


def test_ordinary_scales_and_named_ones_get_no_warning():
    names = ["logit_scale", "norm.scale", "block.layer_scale", "fc.weight_scale"]
    save({name: torch.rand(2) for name in names} | {"mask": torch.ones(2, dtype=torch.bool)}, "in.pt")
    assert cast("f16", "*.weight_scale=f16")[1].stderr == ""
    assert dtypes(load(edited("in.pt", "--cast", "norm=f16")))[:2] == ["float32", "float16"]
