"""--cast, judged by Tensor.to."""

import itertools

import pytest
import safetensors.torch
import torch

from support import assert_same, edited, ferry, load, load_tags, refused, save
from support.archives import flip_bit

BITS = {
    torch.float64: torch.int64,
    torch.float32: torch.int32,
    torch.float16: torch.int16,
    torch.bfloat16: torch.int16,
}


def hard_values(dtype):
    """Every 16-bit value, the ties between neighbours, what lies beside the ties, and random bits."""
    patterns = torch.arange(-(2**15), 2**15).to(torch.int16)
    if dtype.itemsize == 2:
        return patterns.view(dtype)
    exact = [patterns.view(narrow).double() for narrow in (torch.float16, torch.bfloat16)]
    ties = torch.cat([(v[1:] + v[:-1]) / 2 for v in exact] + [torch.tensor([65520.0, 1 + 2**-24])]).to(dtype)
    beside = [(ties.view(BITS[dtype]) + step).view(dtype) for step in (-1, 1)]
    noise = torch.randint(256, (80008,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    return torch.cat([*(v.to(dtype) for v in exact), ties, *beside, noise.view(dtype)])


def rounded(values, dtype):
    """Tensor.to, also under a PyTorch that takes float64 through float32 and so rounds twice."""
    probe = torch.tensor([1 + 2**-11 + 2**-40, 1 + 2**-8 + 2**-40], dtype=torch.float64)
    if values.dtype != torch.float64 or dtype.itemsize != 2 or probe.to(dtype)[int(dtype != torch.half)] > 1:
        return values.to(dtype)
    # Rounding to odd first makes the second rounding exact.
    near = values.float()
    towards_zero = near.view(torch.int32) - (near.double().abs() > values.abs()).int()
    return (towards_zero | (near.double() != values).int()).view(torch.float32).to(dtype)


@pytest.mark.parametrize(("source", "target"), list(itertools.permutations(BITS, 2)), ids=str)
def test_every_cast_gives_the_bits_of_pytorch(source, target):
    values = hard_values(source)
    actual, expected = load(edited(save(values, "in.pt"), "--cast", target)), rounded(values, target)
    assert torch.equal(actual.isnan(), expected.isnan())
    assert_same(actual[~actual.isnan()], expected[~expected.isnan()])


def views_of(base):
    return {"base": base, "tied": base.detach(), "row": base[1], "turned": base.t(), "empty": base[:0]}


def test_views_ties_parameters_and_devices_are_kept():
    base = torch.rand(4, 6)
    save({**views_of(base), "p": torch.nn.Parameter(base)}, "in.pt", "cuda:1")
    assert "Cast 6 tensors to float16." in ferry("edit", "in.pt", "--cast", "half", "-o", "out.pt").stdout
    half = base.half()
    assert_same(load("out.pt"), {**views_of(half), "p": torch.nn.Parameter(half)})
    assert set(load_tags("out.pt").values()) == {"cuda:1"}


def test_what_is_not_a_float_or_counts_steps_is_untouched():
    others = (torch.int64, torch.bool, torch.complex64, torch.float8_e4m3fn)
    state = {str(dtype): torch.ones(3).to(dtype) for dtype in others}
    state |= {"state": {0: {"step": torch.tensor(1001.0)}}, "state.0.step": torch.tensor(1001.0), "lr": 0.1}
    assert_same(load(edited(save(state, "in.pt"), "--cast", "bf16")), state)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "make",
    [
        torch.Tensor.to_sparse,
        torch.Tensor.to_sparse_csr,
        lambda t: t.to_sparse_bsc((2, 2)),
        lambda t: t.to("meta"),
        lambda t: torch.nested.nested_tensor([t[0], t[1, :2]]),
        torch._neg_view,
    ],
)
def test_other_kinds_of_tensor(make):
    values = torch.rand(4, 4).tril()
    save({"x": make(values)}, "in.pt")
    assert_same(load(edited("in.pt", "--cast", "bf16")), {"x": make(values.bfloat16())}, layout=False)


def test_a_storage_that_also_holds_a_step_counter_keeps_its_views():
    base = torch.rand(4, 6)
    save({**views_of(base), "step": base[0, 0]}, "in.pt")
    assert_same(load(edited("in.pt", "--cast", "half")), {**views_of(base.half()), "step": base[0, 0]})


def test_a_bare_storage_keeps_its_dtype_beside_a_tensor_that_is_cast():
    base = torch.rand(6)
    save({"x": base[2:], "bare": base._typed_storage()}, "in.pt")
    expected = {"x": base[2:].half(), "bare": base._typed_storage()}
    assert_same(load(edited("in.pt", "--cast", "half")), expected)


@pytest.mark.parametrize("legacy", [False, True])
def test_with_compact_and_to_safetensors(legacy):
    state = {"column": torch.rand(50, 60)[:, 7], "rows": torch.rand(50, 60)[3:5], "all": torch.rand(3, 2).t()}
    save(state, "in.pt", legacy=legacy)
    result = load(edited("in.pt", "--cast", "bf16", "--compact"))
    assert [t.untyped_storage().nbytes() for t in result.values()] == [100, 240, 12]
    ferry("edit", "in.pt", "--cast", "bf16", "-o", "out.safetensors")
    for key, tensor in state.items():
        for found in (result, safetensors.torch.load_file("out.safetensors")):
            torch.testing.assert_close(found[key], tensor.bfloat16(), rtol=0, atol=0)


@pytest.mark.parametrize("flags", ["-o out.pt", "--compact -o out.pt", "-o out.safetensors"])
def test_overflow_is_a_warning_that_names_the_tensor(flags):
    state = {"huge": torch.full((999, 2), 7e4)[:, 0], "masked": torch.tensor([-torch.inf, torch.nan, 65519])}
    save(state, "in.pt")
    warning = ferry("edit", "in.pt", "--cast", "float16", *flags.split()).stderr
    assert "huge" in warning
    assert "masked" not in warning
    assert ferry("edit", "in.pt", "--cast", "bfloat16", *flags.split()).stderr == ""


@pytest.mark.parametrize(
    ("typed", "dtype"), [("FP16", torch.half), ("torch.double", torch.double), ("float", torch.float)]
)
def test_spellings(typed, dtype):
    assert load(edited(save(torch.ones(1).bfloat16(), "in.pt"), "--cast", typed)).dtype == dtype


@pytest.mark.parametrize("typed", ["int8", "complex64", "bflaot16"])
def test_other_dtypes_are_wrong_usage(typed):
    message = refused(save(torch.ones(1), "in.pt"), "--cast", typed, status=2)
    assert typed in message
    assert "bfloat16" in message


def test_damage_is_not_cast():
    flip_bit(save({"weight": torch.ones(9)}, "in.pt"), "data/0")
    assert "weight" in refused("in.pt", "--cast", "half")
