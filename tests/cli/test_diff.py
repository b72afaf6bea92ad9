import argparse
import json

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import tensor

import tensorferry
from support import FIXTURES, edited, ferry, save
from support.archives import flip_bit

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
EYE = torch.eye(3)


def changes(a, b, *args, status=1):
    done = ferry("diff", save(a, "a.pt"), save(b, "b.pt"), *args, "--json", status=status)
    report = json.loads(done.stdout, parse_constant=pytest.fail)
    assert report["equal"] == (status == 0)
    return report["changes"]


def kinds(*args, **options):
    return [(change["path"], change["change"]) for change in changes(*args, **options)]


def quantized(values, scale=0.5):
    return torch.quantize_per_tensor(values, scale, 0, torch.qint8)


@pytest.mark.parametrize(
    ("a", "b", "kind"),
    [
        (1, 2, "value"),
        (True, False, "value"),
        (2**80, 2**81, "value"),
        (0.5, float("nan"), "value"),
        ("adam", "sgd", "value"),
        (b"ab", b"ac", "value"),
        (None, EYE, "type"),
        ([1], (1,), "type"),
        (EYE, EYE.double(), "dtype"),
        (EYE, EYE.flatten(), "shape"),
        (EYE, -EYE, "values"),
        (tensor([2**62]), tensor([2**62 + 1]), "values"),
        (tensor([-(2**63)]), tensor([1 - 2**63]), "values"),
        (tensor([2**64 - 1], dtype=torch.uint64), tensor([2**64 - 2], dtype=torch.uint64), "values"),
        (tensor([complex("inf+1j")]), tensor([complex("inf+2j")]), "values"),
        (tensor([1j]), tensor([1j]).conj(), "values"),
        (EYE.bool(), ~EYE.bool(), "values"),
        (EYE.to(torch.float8_e5m2), (2 * EYE).to(torch.float8_e5m2), "values"),
        (EYE.to_sparse(), (2 * EYE).to_sparse(), "values"),
        (EYE.to_sparse_csr(), EYE.flip(0).to_sparse_csr(), "values"),
        (EYE.to_sparse_csr(), EYE.to_sparse_csc(), "value"),
        (EYE, EYE.to_sparse(), "type"),
        (EYE, EYE.to("meta"), "type"),
        (quantized(EYE), quantized(2 * EYE), "values"),
        (quantized(EYE), quantized(2 * EYE, 1.0), "value"),
    ],
)
def test_each_kind_of_change(a, b, kind):
    assert kinds({"x": a}, {"x": b}) == [("x", kind)]
    assert "No value differs" in ferry("diff", "b.pt", "b.pt").stdout


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (torch.float16, torch.bfloat16),
        (np.ones(2), np.zeros(2)),
        ({1, 2}, {1, 3}),
        ({(1, 2): 0}, {(1, 3): 0}),
        (argparse.Namespace(lr=1), argparse.Namespace(lr=2)),
    ],
)
def test_changes_within_objects_count(a, b):
    assert changes(a, b)


@pytest.mark.parametrize("protocol", [2, 4])
def test_the_order_of_keys_and_of_a_set_does_not_count(protocol):
    assert list({0, 8}) != list(set([8, 0]))  # noqa: C405
    save({"a": 1, "s": {0, 8}}, "a.pt", pickle_protocol=protocol)
    save({"s": set([8, 0]), "a": 1}, "b.pt", pickle_protocol=protocol)  # noqa: C405
    ferry("diff", "a.pt", "b.pt")


def test_a_set_has_added_and_removed_members():
    found = [(c["change"], c.get("a"), c.get("b")) for c in changes({"q", "k", "v"}, {"q", "v", "o"})]
    assert found == [("removed", '"k"', None), ("added", None, '"o"')]


def test_values_that_print_alike_are_said_to_differ():
    assert changes(b"ab", b"ac")[0]["b"] == "other content"


def test_added_and_removed_paths_and_selectors():
    a, b = {"m": {"e.w": EYE, "old": EYE}, "n": 1}, {"m": {"e.w": EYE, "new": EYE}, "n": 2}
    assert kinds(a, b) == [("m/old", "removed"), ("m/new", "added"), ("n", "value")]
    assert kinds(a, b, "**/new", "n") == [("m/new", "added"), ("n", "value")]
    assert kinds(a, b, "m/e", status=0) == []
    assert "m/new" in ferry("diff", "b.pt", "a.pt", "m/neww", status=2).stderr


@pytest.mark.parametrize(("atol", "rtol"), [(0, 0), (0.01, 0), (0, 0.01), (0.005, 0.005)])
def test_the_figures_are_those_of_pytorch(atol, rtol):
    torch.manual_seed(0)
    a = torch.randn(700, 400, dtype=torch.float64).t()
    b = (a + torch.randn_like(a) / 100).contiguous()
    (found,) = changes(a, b, "--atol", atol, "--rtol", rtol)
    assert found["elements"] == a.numel()
    assert found["differing"] == (~torch.isclose(a, b, rtol, atol)).sum()
    assert found["max_abs"] == pytest.approx((a - b).abs().max().item())
    assert found["max_rel"] == pytest.approx(((a - b) / b).abs().max().item())


def test_a_tolerance_covers_tensors_and_floats_but_no_infinity():
    assert changes([EYE, 1.0], [EYE + 0.01, 1.01], "--atol", 0.1, status=0) == []
    assert changes(tensor([1.0]), tensor([torch.inf]), "--rtol", 9)[0]["differing"] == 1


def test_nans():
    a, b = tensor([torch.nan, 1, torch.inf]), tensor([torch.nan, torch.nan, torch.inf])
    assert kinds(a, a, status=0) == [("<root>", "nans")]
    (found,) = changes(a, b)
    assert (found["differing"], found["nans_a"], found["nans_b"]) == (1, 1, 2)


@pytest.mark.parametrize("target", ["cpu", "cuda:0", "meta"])
def test_device_changes_alone_are_shown_and_give_zero(target):
    save({"w": EYE, "d": torch.device("cuda:3")}, "a.pt", "cuda:3")
    text = ferry("diff", "a.pt", edited("a.pt", "--to", target)).stdout
    assert text.count(f"cuda:3 -> {target}") == 2
    assert text.endswith("No value differs; 2 device changes. Compared 1 tensor.\n")


def test_across_formats():
    state = torch.nn.BatchNorm1d(3).state_dict(keep_vars=True)
    safetensors.torch.save_file(dict(state), "c.safetensors")
    for other in (save(state, "b.pt", legacy=True), "c.safetensors"):
        assert ferry("diff", save(state, "a.pt"), other).stdout == "No value differs. Compared 5 tensors.\n"


def test_shared_containers_and_cycles():
    shared, loop, other = {"w": 1}, [1], [2]
    assert kinds([shared, shared], [{"w": 1}, {"w": 2}]) == [("1/w", "value")]
    loop.append(loop)
    other.append(other)
    assert kinds(loop, other) == [("0", "value")]


def test_any_trouble_gives_two():
    save({"weight": EYE}, "a.pt")
    flip_bit(save({"weight": EYE}, "b.pt"), "data/0")
    for line, says in [
        ("a.pt b.pt", "weight"),
        ("b.pt b.pt", "b.pt"),
        ("a.pt absent.pt", "absent.pt"),
        ("a.pt", "needs B"),
        ("a.pt a.pt --atol=-1", "not negative"),
        ("a.pt a.pt --rtol nan", "--rtol"),
    ]:
        assert says in ferry("diff", *line.split(), status=2).stderr


class Outer:
    class Inner:
        pass

    class Other:
        pass


def test_a_nested_class_equals_its_spelling_in_another_protocol():
    state = {"class": Outer.Inner, "instance": Outer.Inner(), Outer.Inner: 1}
    ferry("diff", save(state, "in.pt", pickle_protocol=4), edited("in.pt", "--to", "cpu"))
    assert kinds([Outer.Inner, Outer.Inner()], [Outer.Other, Outer.Other()]) == [("0", "type"), ("1", "type")]


@pytest.mark.parametrize(("old", "new"), [(0.5, 0.75), (b"a", b"b"), (int, float)])
def test_keys_that_only_their_position_names_are_compared(old, new):
    assert changes({old: EYE}, {old: EYE}, status=0) == []
    assert kinds({old: EYE}, {new: EYE}) == [("<value 0>", "removed"), ("<value 0>", "added")]


class Setting:
    def __init__(self, value):
        self.value = value

    def __getstate__(self):
        return self.value


@pytest.mark.parametrize(("old", "new"), [(torch.float16, torch.bfloat16), (Outer.Inner, Outer.Other)])
def test_a_state_that_is_only_a_name_is_compared(old, new):
    assert changes(Setting(old), Setting(old), status=0) == []
    assert kinds(Setting(old), Setting(new)) == [("<state>", "type")]


def test_lazy_signs_that_cannot_be_resolved_are_compared_as_stored():
    def negated(*values):
        return torch._neg_view(tensor(values).to(torch.float8_e5m2))

    assert changes([negated(1, 2)], [negated(1, 2)], status=0) == []
    assert kinds([negated(1, 2)], [negated(1, 3)]) == [("0", "values")]


def test_roots_prove_that_a_conversion_changed_nothing():
    weights = {"enc.w": EYE, "enc.b": torch.ones(3), "head": torch.ones(1)}
    save({"epoch": 1, "state": weights, "again": weights}, "a.pt", "cuda:0")
    safetensors.torch.save_file(weights, "b.safetensors")
    safetensors.torch.save_file({"w": EYE, "b": torch.ones(3)}, "enc.safetensors")
    assert "--root-a" in ferry("diff", "a.pt", "b.safetensors", status=1).stdout
    assert "Compared 3 tensors" in ferry("diff", "a.pt", "b.safetensors", "--root-a", "state").stdout
    assert "Compared 2 tensors" in ferry("diff", "enc.safetensors", "a.pt", "--root-b", "again/enc").stdout
    assert "Compared 1 tensor" in ferry("diff", "a.pt", "b.safetensors", "head", "--root-a", "state").stdout
    assert "state" in ferry("diff", "a.pt", "b.safetensors", "--root-a", "stat", status=2).stderr
    checkpoint = tensorferry.open("a.pt")
    assert checkpoint.diff("b.safetensors", root_a="state/enc", root_b="enc").equal
    assert checkpoint["epoch"].value == 1
    flip_bit("a.pt", "data/0")
    assert "damaged" in ferry("diff", "a.pt", "b.safetensors", "--root-a", "state", status=2).stderr


def test_two_parts_of_one_file():
    state = {"model": {"w": EYE}, "ema": {"w": EYE * 2}}
    assert kinds(state, state, "--root-a", "model", "--root-b", "ema") == [("w", "values")]


def test_a_root_that_is_a_program_names_the_code_that_it_leaves_out():
    save({"program": (FIXTURES / "traced_cuda3.pt").read_bytes()}, "a.pt")
    said = ferry("diff", "a.pt", "a.pt", "--root-a", "program", "--root-b", "program").stdout
    assert "Not examined: the code and constants of program" in said


def test_a_summary_has_a_line_for_each_kind():
    save({f"w{i}": torch.zeros(2) for i in range(30)} | {"gone": 1}, "a.pt")
    save({f"w{i}": torch.full([2], float(i % 20)) for i in range(30)}, "b.pt", "cuda:0")
    said = ferry("diff", "a.pt", "b.pt", "--summary", status=1).stdout
    assert [line.split()[:2] for line in said.splitlines()[:-1]] == [
        ["removed", "1"],
        ["values", "28"],
        ["device", "30"],
    ]
    assert "furthest at w19" in said
    assert tensorferry.open("a.pt").diff("b.pt").summary() + "\n" == said
    whole = json.loads(ferry("diff", "a.pt", "b.pt", "--json", status=1).stdout)
    del whole["changes"]
    assert json.loads(ferry("diff", "a.pt", "b.pt", "--summary", "--json", status=1).stdout) == whole
    assert (whole["counts"], whole["max_abs"]) == ({"removed": 1, "values": 28, "device": 30}, 19)
