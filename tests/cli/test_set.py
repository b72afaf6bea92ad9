"""--set, judged by what PyTorch and safetensors load."""

import argparse
import collections
import copy
import functools
import io
import json
import math
import operator
import shutil
from pathlib import Path

import pytest
import safetensors
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import tensorferry
from support import FIXTURES, advised, assert_same, edited, ferry, load, refused, save

Point = collections.namedtuple("Point", "x y")


class Mirrored(dict):
    """Holds each value as an item and as an attribute, as EasyDict does."""

    def __init__(self, **values):
        super().__init__(values)
        self.__dict__.update(values)


class Slotted:
    __slots__ = ("__dict__", "size")


def run(*rules, more=()):
    done = ferry("edit", "in.pt", *(f"--set={rule}" for rule in rules), *more, "-o", "out.pt")
    return load("out.pt"), done


@pytest.mark.parametrize(
    ("old", "text", "new"),
    [
        (0.1, "1", 1.0),
        (1, "2", 2),
        (None, "1e3", 1000.0),
        (1, str(2**64 - 1), 2**64 - 1),
        (1, str(-(2**70)), -(2**70)),
        (0.5, "-Infinity", -math.inf),
        ("a", '"NaN = \\"é\\u4e2d\\""', 'NaN = "é中"'),
        (True, "false", False),
        ("a", "null", None),
        ((0.9, (1, 2.0)), "[1, [3, 4], [5]]", (1.0, (3, 4.0), [5])),
        ({"a": (1.0,)}, '{"b": 1, "a": [2], "b": [Infinity, "I"]}', {"b": [math.inf, "I"], "a": (2.0,)}),
        (torch.device("cuda:3"), '"cpu"', torch.device("cpu")),
    ],
    ids=str,
)
def test_the_old_value_decides_what_json_cannot(old, text, new):
    save({"w": torch.ones(1), "x": old}, "in.pt")
    result, done = run(f"x={text}")
    assert repr(result["x"]) == repr(new)
    assert done.stderr == ""


def test_every_kind_of_holder():
    slotted = Slotted()
    slotted.size, slotted.other = 1, 1
    args, net = argparse.Namespace(lr=1), nn.Sequential(nn.Dropout(0.5))
    state = {"l": [1, (1, 1)], "args": args, "p": Point(1, 1), "s": slotted, "m": Mirrored(a=1), "net": net}
    save(state | {"ints": {0: 1}, "empty": collections.OrderedDict()}, "in.pt")
    changes = ["l/1/0", "args/lr", "p/<args>/1", "s/size", "m/a", "ints/0"]
    additions = ["new", "args/seed", "m/b", "ints/1", 'ints/"2"', "empty/k"]
    result, done = run(*(f"{path}=2" for path in changes + additions), "net/_modules/0/p=0")
    assert (result["l"], result["p"], result["s"].size, result["s"].other) == ([1, (2, 1)], (1, 2), 2, 1)
    assert result["args"] == argparse.Namespace(lr=2, seed=2)
    assert result["m"] == vars(result["m"]) == {"a": 2, "b": 2}
    assert (result["ints"], result["empty"], result["new"]) == ({0: 2, 1: 2, "2": 2}, {"k": 2}, 2)
    assert repr(result["net"][0].p) == "0.0"
    assert "net/_modules/0/p from 0.5 to 0.0" in run("net/_modules/0/p=0")[1].stdout
    assert "Set 13 values:" in done.stdout


def test_an_optimizer_resumes_with_what_was_set():
    layer = nn.Linear(2, 2)
    optimizer = torch.optim.Adam([{"params": [layer.weight]}, {"params": [layer.bias]}])
    save(optimizer.state_dict(), "in.pt")
    optimizer.load_state_dict(run("**/lr=1", "param_groups/1/betas/0=0.5")[0])
    groups = [(group["lr"], group["betas"]) for group in optimizer.param_groups]
    assert groups == [(1.0, (0.9, 0.999)), (1.0, (0.5, 0.999))]
    result, done = run("param_groups/*/betas/1=0.5")
    assert [group["betas"] for group in result["param_groups"]] == [(0.9, 0.5)] * 2
    assert "Set 2 values" in done.stdout
    assert done.stderr == ""


@pytest.mark.parametrize(("path", "other"), [("a", "b"), ("b", "a")])
def test_a_shared_object_changes_only_at_the_path(path, other):
    shared = argparse.Namespace(inner={"lr": 1}, weight=torch.ones(1))
    save({"a": shared, "b": shared}, "in.pt")
    result, done = run(f"{path}/inner/lr=2")
    assert (result[path].inner, result[other].inner) == ({"lr": 2}, {"lr": 1})
    assert result["a"].weight is result["b"].weight
    assert f"{path} was the same object as {other}" in done.stderr
    result, done = run("*/inner/lr=2")
    assert result["a"] is result["b"]
    assert (result["a"].inner, done.stderr) == ({"lr": 2}, "")


def test_an_object_that_refers_to_itself_stays_whole():
    config = argparse.Namespace()
    config.child = argparse.Namespace(parent=config, lr=1)
    save({"a": config, "b": config}, "in.pt")
    result, done = run("**/lr=2")
    assert result["a"].child.parent is result["a"] is result["b"]
    assert result["a"].child.lr == 2
    assert "changes both" in done.stderr


@given(st.data())
def test_only_the_path_changes_however_values_are_shared(data):
    pool = [0, "text", 1.5]
    for _ in range(data.draw(st.integers(1, 6))):
        items = data.draw(st.lists(st.sampled_from(pool[-3:]), min_size=1, max_size=3))
        named = {f"k{i}": item for i, item in enumerate(items)}
        pool.append(data.draw(st.sampled_from([items, tuple(items), named, collections.OrderedDict(named)])))
    state = {"top": pool[-1], "also": pool[-2]}
    expected = json.loads(json.dumps(state))
    path, value = [], state
    while isinstance(value, dict | list | tuple):
        path.append(data.draw(st.sampled_from(list(value if isinstance(value, dict) else range(len(value))))))
        value = value[path[-1]]
    functools.reduce(operator.getitem, path[:-1], expected)[path[-1]] = None
    edited(save(state, "in.pt"), "--set", "/".join(map(str, path)) + "=null")
    assert json.loads(json.dumps(load("out.pt"))) == expected


def test_a_file_within_a_file():
    inner = save({"lr": 1, "w": torch.ones(2)}, io.BytesIO()).getvalue()
    save({"a": inner, "b": inner}, "in.pt")
    result, _ = run("b/lr=2", "b/new=3")
    assert result["a"] == inner
    assert_same(load(io.BytesIO(result["b"])), {"lr": 2, "w": torch.ones(2), "new": 3})


def test_what_is_set_wins_over_the_map():
    save({"w": torch.ones(1), "d": torch.device("cuda:3"), "s": "cuda:3"}, "in.pt", "cuda:3")
    result, _ = run('d="cuda:1"', 's="cuda:1"', more=["--to", "cpu", "--map-strings"])
    assert (result["d"], result["s"]) == (torch.device("cuda:1"), "cuda:1")


@pytest.mark.parametrize(
    ("typed", "after", "meant"), [("my net", "alone:", "my net"), ("None", "null:", None)]
)
def test_the_advice_for_what_is_not_json_works(typed, after, meant):
    save({"name": "x"}, "in.pt")
    options = advised(refused("in.pt", "--set", f"name={typed}", status=2), after)
    assert load(edited("in.pt", *options)) == {"name": meant}


def test_likely_slips_are_warned_of():
    save({"version": "1.0", "epochs": 3, "state": {"w": torch.ones(1)}}, "in.pt")
    assert load(edited("in.pt", *advised(run("version=1.10")[1].stderr, "write")))["version"] == "1.10"
    assert "from int to float" in run("epochs=1e3")[1].stderr
    assert "Did you mean epochs" in run("epoch=1")[1].stderr
    assert "leave out epochs" in run("epochs=1", more=["--root", "state"])[1].stderr


@pytest.mark.parametrize(
    ("rule", "status", "says"),
    [
        ("state/w=1", 1, "it is a tensor"),
        ("state=null", 1, "it holds tensors"),
        ("state/fc=1", 1, "start of the keys of tensors"),
        ('__metadata__/a="x"', 2, "<metadata>/KEY"),
        ("state/w/x=1", 1, "matches nothing"),
        ("stat/x=1", 1, "matches nothing"),
        ("**/absent=1", 1, "matches nothing"),
        ("list/5=1", 1, "matches nothing"),
        ("set/0=1", 1, "member of a set"),
        ("point/<args>=1", 1, "rebuilt"),
        ("<root>=1", 2, "does not name a value"),
        ("list=(1, 2)", 2, "[1, 2]"),
        ("list={NaN: 1}", 2, "not JSON"),
        ('device="gpu1"', 2, "cuda:1"),
        ("list=", 2, "each side"),
        ('<metadata>="x"', 2, "<metadata>/KEY"),
        ('<metadata>/tensorferry.ties="x"', 1, "--untie"),
        ("<metadata>/absent=null", 1, "matches nothing"),
    ],
)
def test_refusals(rule, status, says):
    state = {
        "state": {"w": torch.ones(1), "fc.bias": torch.ones(1)},
        "list": [1],
        "set": {1},
        "point": Point(1, 2),
    }
    save(state | {"device": torch.device("cpu")}, "in.pt")
    assert says in refused("in.pt", "--set", rule, status=status)


def test_the_advice_for_a_misplaced_key_works():
    save({"a.b": {"optim": {"lr": 1}}}, "in.pt")
    options = advised(refused("in.pt", "--set", "a.b.optim.lr=2"), "Try")
    assert load(edited("in.pt", *options)) == {"a.b": {"optim": {"lr": 2}}}
    safetensors.torch.save_file({"w": torch.ones(1)}, "in.safetensors", {"old": "1"})
    options = advised(refused("in.safetensors", "--set", 'by="me"', out="out.safetensors"), "metadata, write")
    ferry("convert", "in.safetensors", "out.safetensors", *options, "--drop", "<metadata>")
    assert safetensors.safe_open("out.safetensors", "pt").metadata() == {"format": "pt", "by": "me"}


def test_a_program_is_refused():
    shutil.copyfile(FIXTURES / "scripted_cuda3.pt", "in.pt")
    assert "part of a TorchScript program" in refused("in.pt", "--set", "training=false")


def test_metadata_reaches_every_shard():
    metadata = {"format": "pt", "old": "1", "gone": "x"}
    safetensors.torch.save_file({"a": torch.ones(4), "b": torch.ones(4)}, "in.safetensors", metadata)
    rules = ['old="é"', "gone=null", '"a/b"={"k": 1}']
    options = [f"--set=<metadata>/{rule}" for rule in rules]
    ferry("convert", "in.safetensors", "out/model.safetensors", "--max-shard-size", 16, *options)
    shards = list(Path("out").glob("*.safetensors"))
    assert len(shards) == 2
    for shard in shards:
        assert safetensors.safe_open(shard, "pt").metadata() == {
            "format": "pt",
            "old": "é",
            "a/b": '{"k": 1}',
        }
    ferry("convert", "out", "bare.safetensors", "--set", "<metadata>/*=null")
    assert safetensors.safe_open("bare.safetensors", "pt").metadata() == {"format": "pt"}
    assert "no place for" in ferry("convert", "bare.safetensors", "out.pt", options[0]).stderr


def test_python_sets_values_and_a_failure_changes_nothing():
    tied = torch.ones(2)
    state = {"cfg": {"lr": 0.1, "betas": (0.9, 0.9), "on": torch.device("cpu")}, "a": tied, "b": tied}
    checkpoint = tensorferry.open(save(state, "in.pt"))
    values = {"cfg/lr": 1, "cfg/betas": (0, math.inf), "cfg/on": torch.device("cuda:1"), "cfg/new": None}
    with pytest.raises(tensorferry.Error, match="collide"):
        checkpoint.edit(set=values, untie=True, drop="cfg/on", rename={"a": "b"})
    checkpoint.save("same.pt")
    assert_same(load("same.pt"), state)
    for bad in (torch.ones(1), {1: 2}):
        with pytest.raises(tensorferry.Error, match="cannot be set"):
            checkpoint.edit(set={"cfg/lr": bad})
    report = checkpoint.edit(set=values)
    assert (report.values[1].before, report.values[1].after) == ("(0.9, 0.9)", "(0.0, inf)")
    checkpoint.save("out.pt")
    expected = copy.copy(state)
    expected["cfg"] = {"lr": 1.0, "betas": (0.0, math.inf), "on": torch.device("cuda:1"), "new": None}
    assert_same(load("out.pt"), expected)
