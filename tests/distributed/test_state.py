"""What a state may hold beside DTensors, and what happens where the ranks or the file do not agree."""

import argparse
import collections
import os
import threading
from textwrap import TextWrapper

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DeviceMesh, Shard

import tensorferry as ferry
from support.compare import assert_same
from support.ranks import on_ranks
from support.sharding import assert_equal, numbered, on_first, read_with_checksums, sharded, world
from tensorferry.distributed import load, save


class Progress:
    def __init__(self, **state):
        self.state = state

    def state_dict(self):
        return dict(self.state)

    def load_state_dict(self, state):
        self.state = state


def test_one_process_needs_no_group():
    def make(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters()), "epoch": seed}

    saved = make(0)
    saved["model"](torch.rand(4, 2)).square().sum().backward()
    saved["optimizer"].step()
    save(saved, "run.pt")
    expected = {
        "model": saved["model"].state_dict(),
        "optimizer": saved["optimizer"].state_dict(),
        "epoch": 0,
    }
    assert_same(torch.load("run.pt"), expected)
    load(new := make(1), "run.pt")
    assert_same(new["optimizer"].state_dict(), expected["optimizer"])
    assert_same(new["model"].state_dict(), expected["model"])
    assert new["epoch"] == 0
    with pytest.raises(TypeError, match="a state to fill and then a file"):
        load("run.pt", new)


@on_ranks(2)
def test_values_of_all_kinds_come_back_in_place(rank):
    def make(n):
        return {
            "nested": [{"w": sharded(numbered(3) * n)}, (sharded(numbered(2) * n), n)],
            "keys": {0: sharded(numbered(2) * n), (1, "a"): n, None: float("nan")},
            "history": list(range(n)),
            "best": None if n == 1 else torch.ones(2),
            "counts": collections.Counter({n: n}),
            "names": {f"name {i}" for i in range(9 * n)},
            "sparse": (torch.eye(2) * n).to_sparse(),
            "progress": Progress(average=sharded(numbered(4) * n), seen={n: [n]}),
            "parameter": nn.Parameter(sharded(numbered(2) * n)),
        }

    save(saved := make(2), "run.pt")
    assert type(read_with_checksums("run.pt")["parameter"]) is nn.Parameter
    state = make(1)
    history, weight = state["history"], state["nested"][0]["w"]
    assert load(state, "run.pt") == ([], [])
    assert (history, state["history"] is history, state["nested"][0]["w"] is weight) == ([0, 1], True, True)
    assert (state["counts"], state["names"], state["keys"][1, "a"]) == (saved["counts"], saved["names"], 2)
    assert state["progress"].state.pop("seen") == saved["progress"].state.pop("seen")
    assert_equal(state["progress"].state, saved["progress"].state)
    for key in ("nested", "best", "sparse", "parameter"):
        assert_equal(state[key], saved[key])


@on_ranks(3)
def test_values_that_differ_between_ranks_are_named_and_keys_of_their_own_keep_them(rank):
    torch.manual_seed(rank)
    last = rank == 2
    own = {"rng": torch.get_rng_state(), "seen": int(last), "queue": torch.ones(1 + last), "log": [[last]]}
    own["sparse"] = (torch.eye(2) * (1 + last)).to_sparse()
    with pytest.warns(UserWarning, match=r"different values for rng, seen, queue, log, sparse, and run.pt"):
        save(own | {"same": numbered(2), "w": sharded(numbered(4))}, "run.pt")
    assert torch.load("run.pt")["seen"] == 0
    save({"ranks": {rank: own}, "w": sharded(numbered(4))}, "run.pt")
    assert_same(read_with_checksums("run.pt")["ranks"][rank], own)
    state = {"rng": own["rng"] * 0, "seen": None, "queue": own["queue"] * 0, "log": [], "sparse": None}
    assert load({"ranks": {rank: state}}, "run.pt") == ([], ["w"])
    assert_same(state, own)
    with pytest.warns(UserWarning, match=r"No rank has loaded ranks/2 of run.pt"):
        load({"ranks": {rank % 2: dict.fromkeys(own)}}, "run.pt")


@on_ranks(4)
def test_the_stages_of_a_pipeline_make_one_model(rank):
    stage, mesh = rank // 2, DeviceMesh("cpu", [[0, 1], [2, 3]], mesh_dim_names=("pp", "dp"))["dp"]

    def layers(seed):
        torch.manual_seed(seed)
        return [nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)) for _ in range(2)]

    def own_stage(seed):
        return fully_shard(nn.Sequential(*layers(seed))[stage : stage + 1], mesh=mesh)

    save({"model": own_stage(0)}, "run.pt")
    assert_equal(read_with_checksums("run.pt")["model"], nn.Sequential(*layers(0)).state_dict())
    model = own_stage(1)
    assert load({"model": model}, "run.pt") == ([], [])
    assert_equal(model.state_dict(), own_stage(0).state_dict())
    with pytest.raises(ferry.Error, match=r"different meshes have different values for 0.weight"):
        save(model[0], "run.pt")
    groups = [dist.new_group([0, 1]), dist.new_group([2, 3])]
    save(model, f"stage{stage}.pt", group=groups[stage])
    load(model := own_stage(2), f"stage{stage}.pt", group=groups[stage])
    assert_equal(model.state_dict(), own_stage(0).state_dict())
    with pytest.raises(ferry.ArgumentError, match="not in the group that is saving"):
        save(model, "run.pt", group=groups[1 - stage])
    with pytest.raises(ferry.ArgumentError, match="w has shards on ranks that are not in the group"):
        save({"w": sharded(numbered(4))}, f"stage{stage}.pt", group=groups[stage])


@on_ranks(2)
def test_a_save_that_cannot_be_whole_is_refused_on_every_rank(rank):
    w, other = sharded(numbered(4, 4)), sharded(numbered(4, 4) + 1)
    save({"old": 1}, "run.pt")
    for state, problem in [
        ({"w": w} if rank == 0 else {}, "but missing on rank 1"),
        ({"w": w} if rank == 1 else {}, "w is a DTensor on rank 1, but missing"),
        ({"w": sharded(numbered(4, 4), Shard(rank))}, r"\[Shard\(0\)\] .* on rank 0, but .*\[Shard\(1\)\]"),
        ({"w": w if rank else numbered(4, 4)}, r"w is a plain float32 \[4, 4\] on rank 0"),
        ({"w": w, "tied": other if rank else w}, "tied is tied to another tensor on rank 0"),
        ({"args": argparse.Namespace(w=w)}, "args holds a DTensor where its shards could not be joined"),
        ({"w": w.to("meta")}, "w is a DTensor on meta"),
    ]:
        with pytest.raises(ferry.Error, match=problem):
            save(state, "run.pt")
    with pytest.raises(TypeError if rank else ferry.Error, match="cannot pickle"):
        save({"w": w, "lock": threading.Lock() if rank else None}, "run.pt")
    with pytest.raises(ferry.Error, match="safetensors holds only a flat dict"):
        save({"model": {"w": w}}, "run.safetensors")
    for path, problem in [
        (f"run{rank}.pt", "but rank 1 to run1.pt"),
        ("memory://run.pt", "not a path"),
        (os.devnull, "a pipe or a device"),
    ]:
        with pytest.raises(ferry.Error, match=problem):
            save({"w": w}, path)
    with pytest.raises(FileNotFoundError, match=r"absent/run.pt"):
        save({"w": w}, "absent/run.pt")
    dist.barrier()
    assert (os.listdir(), torch.load("run.pt")) == (["run.pt"], {"old": 1})


@on_ranks(2)
def test_the_ranks_have_to_share_the_folder_but_not_its_path(rank):
    os.mkdir(own := f"host{rank}")
    torch.save("old", f"{own}/run.pt")
    with pytest.raises(ferry.Error, match=r"the ranks do not share the folder of host1/run.pt"):
        save({"w": sharded(numbered(4))}, f"{own}/run.pt")
    assert (os.listdir(own), torch.load(f"{own}/run.pt")) == (["run.pt"], "old")
    os.symlink("../host0/run.pt", f"{own}/last.pt")
    os.chmod("host0/run.pt", 0o640)
    save({"w": sharded(numbered(4))}, f"{own}/last.pt")
    assert_equal(read_with_checksums("host0/run.pt")["w"], numbered(4))
    assert os.stat("host0/run.pt").st_mode & 0o777 == 0o640
    on_first(lambda: torch.save({"w": torch.zeros(4)}, "host1/run.pt"))
    with pytest.raises(ferry.Error, match="is not what rank 1 has opened"):
        load({"w": None}, f"{own}/run.pt")


@on_ranks(2)
def test_a_file_that_does_not_fit_on_one_rank_changes_nothing_on_any(rank):
    saved = {"model": nn.Linear(2, 4).state_dict(), "w": numbered(4), "step": 3, "args": TextWrapper(7)}
    on_first(lambda: torch.save(saved, "run.pt"))
    for more, problem in [
        ({"absent": 0}, r"Missing from the file \(1\):\n    absent"),
        ({"model": {"bias": torch.ones(5)}}, r"model/bias: \[4\] in the file, but \[5\] in the state"),
        ({"model": torch.ones(5)}, "model: of type collections.OrderedDict in the file, but a dense tensor"),
        ({"model": nn.Linear(2, 4, bias=False)}, r"Not in the state \(1\):\n    model/bias"),
        ({"args": None}, "textwrap.TextWrapper at args"),
    ]:
        state = {"w": sharded(torch.zeros(4)), "step": 0} | (more if rank else {})
        with pytest.raises(ferry.Error, match=problem):
            load(state, "run.pt")
        assert (state["step"], state["w"].to_local().any()) == (0, False)
    with torch.serialization.safe_globals([TextWrapper]):
        report = load(state := {"args": None, "absent": 0, "step": 0}, "run.pt", strict=False)
    assert (report, state["args"].width, state["step"]) == ((["absent"], ["model", "w"]), 7, 3)
    layer = fully_shard(nn.Linear(2, 4), mesh=world())
    with pytest.raises(ferry.Error, match=r"The file has model, w, step, args. If .* name it with root="):
        load(layer, "run.pt")
    load(layer, "run.pt", root="model")
    assert_equal(layer.state_dict(), torch.load("run.pt", weights_only=False)["model"])
    w = sharded(torch.zeros(4))
    with pytest.raises(ferry.Error, match="only some of the ranks that share w have loaded it"):
        load({"w": w} if rank else {"step": 0}, "run.pt")


@on_ranks(2)
def test_a_state_dict_on_meta_gets_memory_and_keeps_its_ties(rank):
    def make(device):
        model = nn.Sequential(nn.Linear(3, 3, device=device), nn.Linear(3, 3, device=device))
        model[1].weight = model[0].weight
        model.register_buffer("table", torch.ones(2, device=device), persistent=False)
        return fully_shard(model, mesh=world())

    torch.manual_seed(0)
    whole = make("cpu").state_dict()
    save({key: value for key, value in whole.items() if key != "1.weight"}, "model.pt")
    state = make("meta").state_dict()
    assert load(state, "model.pt") == ([], [])
    assert_equal(state, whole)
    assert state["0.weight"].to_local().data_ptr() == state["1.weight"].to_local().data_ptr()
    with pytest.warns(UserWarning, match="no values for table of the state, still on meta"):
        load(make("meta"), "model.pt")


def test_a_load_that_matches_nothing_says_so():
    save(layer := nn.Linear(2, 2), "layer.pt")
    compiled = torch.compile(new := nn.Linear(2, 2))
    with pytest.raises(ferry.Error, match="pass the module inside"):
        load(compiled, "layer.pt")
    with pytest.warns(UserWarning, match="has none of the state's tensors"):
        load(compiled, "layer.pt", strict=False)
    load(new, "layer.pt")
    assert_same(new.state_dict(), layer.state_dict())
