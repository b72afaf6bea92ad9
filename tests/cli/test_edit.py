"""Device maps, place, keep, drop, root and compact, judged by what PyTorch finds in the result."""

import argparse
import collections
import os
from pathlib import Path

import pytest
import torch

from support import assert_same, edited, ferry, load, load_tags, refused, save
from support.archives import flip_bit, records

SPREAD = {"a": "cuda:0", "b": "cuda:1", "c": "cuda:10", "d": "cpu", "e": "mps:0"}


@pytest.fixture
def spread():
    state = {name: torch.full((2,), float(i)) for i, name in enumerate(SPREAD)}
    save(state, "in.pt", place=SPREAD)
    return state


@pytest.fixture
def run():
    """A training run on cuda:3, saved as in.pt."""
    torch.manual_seed(0)
    model = torch.nn.ModuleDict({"encoder": torch.nn.Linear(3, 2), "decoder": torch.nn.Linear(2, 3)})
    for name in ("best_image", "worst_image"):
        model.register_buffer(name, torch.rand(4, 4))
    moments = [{"state": {0: {"exp_avg": torch.rand(2, 3)}}}]
    state = {"epoch": 7, "state_dict": model.state_dict(), "optimizer_states": moments}
    save(state, "in.pt", "cuda:3")
    return state


def storage_sizes(file):
    return sorted(len(content) for name, content in records(file).items() if name.startswith("data/"))


def test_the_main_job(run):
    done = ferry("edit", "in.pt", "--map", "cuda:3=cuda:0", "--drop", "state_dict/*_image", "-o", "out.pt")
    del run["state_dict"]["best_image"], run["state_dict"]["worst_image"]
    assert_same(load("out.pt"), run)
    assert set(load_tags("out.pt").values()) == {"cuda:0"}
    for change in ("cuda:3", "cuda:0", "best_image", "worst_image", "out.pt"):
        assert change in done.stdout


@pytest.mark.parametrize(
    ("flags", "changes"),
    [
        ("--to cuda:2", dict.fromkeys(SPREAD, "cuda:2")),
        ("--to CUDA:2", dict.fromkeys(SPREAD, "cuda:2")),
        ("--map cuda:1=cpu", {"b": "cpu"}),
        ("--map cpu=xpu:1", {"d": "xpu:1"}),
        ("--map cuda=cpu", {"a": "cpu", "b": "cpu", "c": "cpu"}),
        ("--map cuda:0=cuda:1 --map cuda:1=cuda:0", {"a": "cuda:1", "b": "cuda:0"}),
        ("--map cuda=cpu --map cuda:1=cuda:5", {"a": "cpu", "b": "cuda:5", "c": "cpu"}),
        ("--map cuda:1=cuda:5 --map cuda=cpu", {"a": "cpu", "b": "cuda:5", "c": "cpu"}),
        ("--place d=cuda:0", {"d": "cuda:0"}),
        ("--place b=cuda:7 --map cuda=cpu", {"a": "cpu", "b": "cuda:7", "c": "cpu"}),
        ("--to cpu --place a=cuda:0", {"b": "cpu", "c": "cpu", "e": "cpu"}),
    ],
)
def test_where_storages_go(spread, flags, changes):
    out = edited("in.pt", *flags.split())
    assert load_tags(out) == SPREAD | changes
    assert_same(load(out), spread)


@pytest.mark.usefixtures("spread")
def test_a_from_that_matches_nothing_warns_with_the_devices_present():
    warning = ferry("edit", "in.pt", "--map", "cuda:5=cpu", "-o", "out.pt").stderr
    assert all(device in warning for device in ["cuda:5", *SPREAD.values()])
    assert load_tags("out.pt") == SPREAD


@pytest.mark.usefixtures("spread")
@pytest.mark.parametrize(
    ("flags", "told"),
    [
        ("--to gpu0", "cuda:0"),
        ("--map cuda:0=cpu --map cuda:0=cuda:1", "cuda:0"),
        ("--place a=cdua:1", "cdua"),
    ],
)
def test_a_bad_device_is_never_written(flags, told):
    assert told in refused("in.pt", *flags.split(), status=2)


def test_stored_accelerator_devices_follow_the_map_but_strings_stay():
    tag = "cuda:3"  # One object, so that the pickle's memo shares it with the storage's tag.
    state = {"w": torch.ones(1), tag: tag, "device": torch.device(tag), "host": torch.device("cpu")}
    out = edited(save(state, "in.pt", tag), "--to", "cuda:0")
    assert_same(load(out), state | {"device": torch.device("cuda:0")})
    assert load_tags(out) == {"w": "cuda:0"}


def test_meta_tensors_stay_meta():
    save({"shape": torch.empty(2, device="meta"), "w": torch.ones(2)}, "in.pt")
    assert load_tags(edited("in.pt", "--to", "cuda:0")) == {"shape": "meta", "w": "cuda:0"}


def test_place_moves_a_whole_storage_and_refuses_to_split_one():
    base = torch.arange(4.0)
    save({"left": base[:2], "right": base[2:]}, "in.pt")
    message = refused("in.pt", "--place", "left=cuda:0", "--place", "right=cuda:1")
    assert all(word in message for word in ("left", "right"))
    assert load_tags(edited("in.pt", "--place", "left=cuda:0")) == {"left": "cuda:0", "right": "cuda:0"}


def test_place_moves_every_part_of_a_sparse_tensor():
    save({"sparse": torch.eye(3).to_sparse_csr(), "w": torch.ones(1)}, "in.pt")
    assert load_tags(edited("in.pt", "--place", "sparse=cuda:1")) == {"sparse": "cuda:1", "w": "cpu"}


def test_keep_leaves_only_what_it_selects_and_the_way_there(run):
    out = edited("in.pt", "--keep", "state_dict/encoder", "--keep", "epoch")
    del run["optimizer_states"]
    for key in [key for key in run["state_dict"] if not key.startswith("encoder.")]:
        del run["state_dict"][key]
    assert_same(load(out), run)
    assert storage_sizes(out) == [8, 24]


@pytest.mark.usefixtures("run")
def test_edits_apply_in_one_order_and_name_the_input_s_paths():
    flags = (
        "--root state_dict --place state_dict/encoder.weight=cpu --drop **/*.bias --keep state_dict/*coder"
    )
    assert load_tags(edited("in.pt", *flags.split())) == {"encoder.weight": "cpu", "decoder.weight": "cuda:3"}


@pytest.mark.parametrize("sequence", [list, tuple])
def test_a_dropped_item_leaves_none_so_that_positions_hold(sequence):
    items = [torch.ones(1), torch.ones(2), torch.ones(3)]
    save({"items": sequence(items)}, "in.pt")
    assert_same(load(edited("in.pt", "--drop", "items/1")), {"items": sequence([items[0], None, items[2]])})
    assert_same(load(edited("in.pt", "--keep", "items/1")), {"items": sequence([None, items[1], None])})


def test_drop_removes_an_attribute():
    save({"args": argparse.Namespace(lr=0.1, cache=torch.ones(9))}, "in.pt")
    assert_same(load(edited("in.pt", "--drop", "args/cache")), {"args": argparse.Namespace(lr=0.1)})


def test_dropping_the_only_unknown_class_lets_default_torch_load_open_the_file():
    save({"args": argparse.Namespace(lr=0.1), "w": torch.ones(1)}, "in.pt")
    assert_same(torch.load(edited("in.pt", "--drop", "args")), {"w": torch.ones(1)})


def test_dropping_one_holder_keeps_the_other():
    weight, shared = torch.ones(2), [torch.zeros(3)]
    save({"embedding": weight, "head": weight, "first": shared, "second": shared}, "in.pt")
    out = edited("in.pt", "--drop", "embedding", "--drop", "first")
    assert_same(load(out), {"head": weight, "second": shared})


def test_keeping_the_second_path_to_a_container_keeps_its_contents():
    shared = {"w": torch.ones(2), "n": 1}
    save({"first": shared, "second": shared}, "in.pt")
    assert_same(load(edited("in.pt", "--keep", "second")), {"second": shared})


def test_a_dropped_storage_is_neither_read_nor_written():
    save({"bad": torch.ones(100), "good": torch.ones(2)}, "in.pt")
    flip_bit("in.pt", "data/0")
    assert storage_sizes(edited("in.pt", "--drop", "bad")) == [8]


def test_root_keeps_the_type_and_metadata_of_a_state_dict(run):
    state_dict = load(edited("in.pt", "--root", "state_dict"))
    assert isinstance(state_dict, collections.OrderedDict)
    assert_same(state_dict, run["state_dict"])
    assert len(storage_sizes("out.pt")) == len(state_dict)


def test_root_may_be_a_tensor(run):
    out = edited("in.pt", "--root", "optimizer_states/0/state/0/exp_avg")
    assert_same(load(out), run["optimizer_states"][0]["state"][0]["exp_avg"])


@pytest.mark.usefixtures("run")
def test_a_root_that_is_absent_or_dropped_is_an_error():
    assert "state_dict" in refused("in.pt", "--root", "statedict")
    assert "state_dict" in refused("in.pt", "--root", "state_dict", "--drop", "state_dict")


@pytest.mark.parametrize("legacy", [False, True])
def test_compact_cuts_a_storage_down_and_keeps_views_as_views(legacy):
    base = torch.arange(100_000.0)
    state = {"a": base[500:510], "b": base[505:515], "whole": torch.ones(3)}
    save(state, "in.pt", legacy=legacy)
    assert storage_sizes(edited("in.pt", "--to", "cpu")) == [12, 400_000]
    out = edited("in.pt", "--compact")
    assert sum(storage_sizes(out)) < 200
    compacted = load(out)
    assert_same(compacted, state, layout=False)
    assert compacted["b"].data_ptr() == compacted["a"][5:].data_ptr()


def test_compact_gathers_a_column():
    state = {"column": torch.arange(40_000.0).reshape(200, 200)[:, 7]}
    out = edited(save(state, "in.pt"), "--compact")
    assert storage_sizes(out) == [800]
    assert_same(load(out), state, layout=False)


def test_compact_follows_drop():
    base = torch.arange(1000)
    save({"base": base, "tail": base[-2:]}, "in.pt")
    assert storage_sizes(edited("in.pt", "--compact")) == [8000]
    assert_same(load(edited("in.pt", "--compact", "--drop", "base")), {"tail": torch.tensor([998, 999])})


@pytest.mark.usefixtures("run")
@pytest.mark.parametrize("target", ["-o out.pt", "--in-place"])
def test_dry_run_reports_and_writes_nothing(target):
    before = Path("in.pt").read_bytes()
    report = ferry("edit", "in.pt", "--to", "cpu", "--drop", "epoch", "--dry-run", *target.split()).stdout
    assert all(word in report for word in ("cuda:3", "cpu", "epoch"))
    assert os.listdir() == ["in.pt"]
    assert Path("in.pt").read_bytes() == before
