import json
import math
import re
import subprocess

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tensorferry
from support import FIXTURES, ferry, listing, load, save, tensors_in
from support.archives import flip_bit
from support.strategies import states

FLOAT8 = [getattr(torch, name) for name in dir(torch) if name.startswith("float8_")]


def assert_describes(found, tensor):
    tensor = tensor.detach().resolve_conj().resolve_neg()
    numbers = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).double()
    finite = numbers[numbers.isfinite()]
    assert (found.nans, found.infinities) == (numbers.isnan().sum(), numbers.isinf().sum())
    if tensor.is_complex() or not finite.numel():
        assert (found.min, found.max, found.mean) == (None, None, None)
        return
    assert (found.min, found.max) == (finite.min().item(), finite.max().item())
    scale = finite.abs().max().item() or 1
    assert found.mean == pytest.approx((finite / scale).mean().item() * scale, abs=1e-6 * scale)


def assert_all_described(state, file="a.pt"):
    rows = {row.path: row.statistics for row in tensorferry.open(file).statistics()}
    assert rows.keys() == state.keys()
    for key, tensor in state.items():
        assert_describes(rows[key], tensor)


@given(states(cycles=False))
def test_random_tensors_and_views(state):
    flat = {f"t{i}": tensor for i, tensor in enumerate(dict(tensors_in(state)).values())}
    torch.save(flat, "a.pt")
    assert_all_described(flat)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, *FLOAT8], ids=str)
def test_every_bit_pattern(dtype):
    bits = torch.arange(256**dtype.itemsize).to([torch.uint8, torch.int16][dtype.itemsize - 1])
    state = {f"t{i}": part for i, part in enumerate(bits.view(dtype).chunk(256))}
    torch.save(state, "a.pt")
    assert_all_described(state)


@given(
    st.sampled_from([torch.float64, torch.float32, torch.bfloat16, torch.complex64]),
    st.integers(1, 5000),
    st.lists(
        st.tuples(st.integers(0, 4999), st.sampled_from([math.nan, math.inf, -math.inf, 3e38])), max_size=3
    ),
)
def test_one_odd_value_is_found_wherever_it_lies(dtype, size, changes):
    tensor = torch.linspace(-1, 2, size).to(dtype)
    for position, value in changes:
        tensor[position % size] = value
    torch.save(state := {"t": tensor}, "a.pt")
    assert_all_described(state)


@pytest.mark.parametrize("legacy", [False, True])
def test_views_of_a_storage_that_threads_share(legacy):
    base = torch.randn(5_000_000, generator=torch.Generator().manual_seed(0))
    base[[2**21 - 1, 2**21, -1]] = torch.tensor([math.nan, math.inf, math.nan])
    state = {
        "all": base,
        "across": base[2**21 - 3 : 2**22 + 5],
        "before": base[: 2**21 - 1],
        "transposed": base.view(1000, -1).T,
        "gaps": base[::2],
        "windows": base[:1000].unfold(0, 10, 1),
        "broadcast": base[2**21 - 2 : 2**21 + 2].expand(7, 4),
        "negated": torch._neg_view(base[:100]),
    }
    save(state, "a.pt", legacy=legacy)
    assert_all_described(state)
    checkpoint = tensorferry.open("a.pt")
    checkpoint.edit(keep=["across", "gaps"], cast="bfloat16", compact=True)
    for row in checkpoint.statistics():
        assert_describes(row.statistics, state[row.path].bfloat16())


def test_other_kinds_of_tensor():
    state = {
        "sparse": torch.tensor([[0, 2.0], [math.nan, 4]]).to_sparse(),
        "nested": torch.nested.nested_tensor([torch.ones(2), torch.full((3,), math.inf)]),
        "quantized": torch.quantize_per_channel(
            torch.ones(2, 2), torch.tensor([1, math.inf]), torch.zeros(2), 0, torch.qint8
        ),
        "meta": torch.empty(2, device="meta"),
        "fp4": torch.tensor([0xF1], dtype=torch.uint8).view(torch.float4_e2m1fn_x2),
        "endless": torch.zeros(2**18).as_strided([2**16] * 3, [1] * 3),
    }
    torch.save(state, "a.pt")
    names = ("min", "max", "mean", "nans", "infinities")
    assert {path: [row.get(name) for name in names] for path, row in listing("a.pt", "--stats").items()} == {
        "sparse": [2, 4, 3, 1, 0],
        "nested": [1, 1, 1, 0, 3],
        "quantized": [None, None, None, 0, 1],
        "meta": [None] * 5,
        "fp4": [-6, 0.5, -2.75, 0, 0],
        "endless": [None] * 5,
    }
    assert "endless (its values cannot be read)" in ferry("check", "a.pt", "--finite", status=1).stdout


def test_a_big_endian_file():
    found = tensorferry.open(FIXTURES / "big_endian.pt").statistics()
    for row, tensor in zip(found, tensors_in(load(FIXTURES / "big_endian.pt")).values(), strict=True):
        assert_describes(row.statistics, tensor)


def test_damage_is_an_error_only_for_what_is_selected():
    torch.save({"a": torch.ones(9), "b": torch.ones(9)}, "a.pt")
    flip_bit("a.pt", "data/1")
    assert "the data of b is wrong" in ferry("ls", "a.pt", "--stats", status=1).stderr
    assert listing("a.pt", "a", "--stats")["a"]["mean"] == 1


def cells(*args):
    return [re.split(" {2,}", line) for line in ferry("ls", *args).stdout.splitlines()]


@pytest.fixture
def layers():
    state = {"embed": torch.ones(100)}
    for i in range(12):
        state[f"layers.{i}.norm"] = torch.full((2,), i, dtype=torch.bfloat16)
        state |= {f"layers.{i}.experts.{j}.w1": torch.ones(8) for j in range(3) if i % 2 == 0}
    state["layers.11.norm"][0] = math.nan
    return save(state, "a.pt", "cuda:0", {f"layers.{i}.norm": "cuda:1" for i in (1, 3, 9)})


def test_folding_joins_only_what_is_alike(layers):
    assert cells(layers, "--fold", "--sort", "size")[:4] == [
        ["PATH", "COUNT", "DTYPE", "SHAPE", "DEVICE", "SIZE"],
        ["layers.{0..10..2}.experts.{0..2}.w1", "18", "float32", "[8]", "cuda:0", "576 B"],
        ["embed", "1", "float32", "[100]", "cuda:0", "400 B"],
        ["layers.*.norm", "9", "bfloat16", "[2]", "cuda:0", "36 B"],
    ]
    assert cells(layers, "--fold")[-2] == ["By dtype: float32 976 B (19 tensors), bfloat16 48 B (12 tensors)"]
    rows = listing(layers, "--fold", "--stats")
    assert [rows["layers.{1,3,9}.norm"][name] for name in ("count", "min", "max", "mean")] == [
        3,
        1,
        9,
        pytest.approx(13 / 3),
    ]
    assert rows["layers.11.norm"]["nans"] == 1
    assert sum(row["count"] for row in rows.values()) == len(listing(layers))


def test_a_folded_path_expands_to_its_tensors_in_a_shell(layers):
    for path, row in listing(layers, "--fold").items():
        if "*" not in path:
            done = subprocess.run(
                ["bash", "-c", f"ferry ls a.pt {path} --json"], capture_output=True, check=True
            )
            assert len(json.loads(done.stdout)["tensors"]) == row["count"]


def test_totals_by_dtype_and_folded_subtrees(layers):
    assert cells(layers, "--by-dtype")[1:3] == [
        ["float32", "19", "976 B", "95%"],
        ["bfloat16", "12", "48 B", "5%"],
    ]
    assert [line[:3] for line in cells(layers, "--depth", 2, "--fold", "--sort", "size")[1:-1]] == [
        ["layers", "30", "624 B"],
        ["layers.{0..10..2}", "24", "600 B"],
        ["layers.{1..11..2}", "6", "24 B"],
        ["embed", "1", "400 B"],
    ]
    options = {"fold": True, "sort": "size"}
    assert (
        tensorferry.inspect(layers).to_text(**options) == ferry("ls", layers, "--fold", "--sort=size").stdout
    )


@pytest.mark.parametrize("options", [["--sort", "name"], ["--stats", "--depth", "1"], ["--depth", "0"]])
def test_wrong_usage(layers, options):
    assert options[0] in ferry("ls", layers, *options, status=2).stderr


@given(st.integers(60, 140), st.booleans())
def test_a_table_fits_any_width_and_loses_no_character(width, with_statistics):
    tied = torch.zeros(3, 3, 3, 3)
    torch.save({"w": tied, "model." * 9 + "weight": tied, "模型" * 40: torch.zeros(1)}, "a.pt")
    checkpoint = tensorferry.open("a.pt")
    inventory = checkpoint.statistics() if with_statistics else checkpoint.inventory()
    fitted = inventory.to_text(width=width)
    limit = max(width, 70 * with_statistics)
    assert max(len(line) + len(re.findall("[模型]", line)) for line in fitted.splitlines()) <= limit
    assert "".join(fitted.split()) == "".join(inventory.to_text().split())
