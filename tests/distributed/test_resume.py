"""Real training under FSDP2 and tensor parallelism, saved to one file and resumed from it."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import tensorferry as ferry
from support.manual import blocks
from support.ranks import on_ranks
from support.sharding import (
    Transformer,
    assert_equal,
    gathered,
    numbered,
    on_first,
    read_with_checksums,
    sharded,
    train,
    with_fsdp,
    world,
)
from tensorferry.distributed import load, save


def start(seed, device="cpu", mesh=None):
    with torch.device(device):
        model = with_fsdp(Transformer(seed), mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3, gamma=0.5)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "step": 0}


def go_on(state, until):
    train(state["model"], state["optimizer"], range(state["step"], until), state["scheduler"])
    state["step"] = until
    return gathered([state["model"].state_dict(), state["optimizer"].state_dict()["state"]])


def unbroken(rank):
    state = start(seed=0)
    halfway = go_on(state, 2)
    save(state, "run.pt")
    stored = read_with_checksums("run.pt")
    assert_equal([stored["model"], stored["optimizer"]["state"]], halfway)
    assert stored["model"]["head.weight"].data_ptr() == stored["model"]["embedding.weight"].data_ptr()
    return halfway, go_on(state, 4)


def resumed(rank, device):
    state = start(seed=1, device=device)
    assert load(state, "run.pt") == ([], [])
    assert state["model"].head.weight is state["model"].embedding.weight
    return go_on(state, 2), go_on(state, 4)


def test_two_ranks_resume_to_the_bit_and_so_do_one_and_three_but_for_rounding(ranks):
    halfway, end = ranks(2, unbroken)[0]
    Transformer(seed=1).load_state_dict(torch.load("run.pt")["model"])
    for count, device in [(2, "meta"), (1, "cpu"), (3, "cpu")]:
        for loaded, trained in ranks(count, resumed, device=device):
            assert_equal(loaded, halfway)
            # Another number of ranks adds up the gradients in another order.
            torch.testing.assert_close(trained, end, **({"rtol": 0, "atol": 0} if count == 2 else {}))


@on_ranks(2)
def test_the_dicts_of_get_state_dict_resume_as_dicts_and_as_objects(rank):
    def dicts(state):
        return dict(
            zip(("model", "optimizer"), get_state_dict(state["model"], state["optimizer"]), strict=True)
        )

    saved, as_dicts, as_objects = start(0), start(1), start(2)
    go_on(saved, 1)
    save(dicts(saved), "run.pt")
    load(filled := dicts(as_dicts), "run.pt")
    set_state_dict(
        as_dicts["model"],
        as_dicts["optimizer"],
        model_state_dict=filled["model"],
        optim_state_dict=filled["optimizer"],
    )
    load({key: as_objects[key] for key in filled}, "run.pt")
    expected = go_on(saved, 2)
    for state in (as_dicts, as_objects):
        state["step"] = 1
        assert_equal(go_on(state, 2), expected)


@on_ranks(2)
def test_the_state_dict_of_a_new_optimizer_is_refused_since_it_has_nothing_to_fill(rank):
    saved, new = start(0), start(1)
    go_on(saved, 1)
    save({"optimizer": saved["optimizer"].state_dict()}, "run.pt")
    with pytest.raises(ferry.Error, match=r"(?s)optimizer/state/0\n.*Pass the optimizer itself"):
        load({"optimizer": new["optimizer"].state_dict()}, "run.pt")
    load({"optimizer": new["optimizer"]}, "run.pt")
    assert_equal(new["optimizer"].state_dict()["state"], saved["optimizer"].state_dict()["state"])
    with pytest.raises(ferry.Error, match=r"groups of \[26\] parameters in the file, but \[1\]"):
        load(torch.optim.AdamW([new["model"].gain]), "run.pt", root="optimizer")


@pytest.mark.parametrize("kind", ["SGD", "NAdam"])
@on_ranks(2)
def test_a_new_optimizer_gets_state_of_the_kinds_that_it_would_make(rank, kind):
    def make():
        torch.manual_seed(0)
        layer = fully_shard(nn.Linear(3, 4), mesh=world())
        options = {"momentum": 0.9} if kind == "SGD" else {}
        return {"layer": layer, "optimizer": getattr(torch.optim, kind)(layer.parameters(), **options)}

    def step(state):
        state["optimizer"].zero_grad()
        state["layer"](torch.full((1, 3), rank + 1.0)).square().sum().backward()
        state["optimizer"].step()
        return state["layer"].state_dict()

    step(saved := make())
    saved["optimizer"].state[saved["layer"].weight]["factor"] = factor = sharded(numbered(4, 1), Replicate())
    save(saved, "run.pt")
    load(new := make(), "run.pt")
    assert_equal(new["optimizer"].state[new["layer"].weight]["factor"].to_local(), factor)
    torch.testing.assert_close(gathered(step(new)), gathered(step(saved)))


@on_ranks(2)
def test_load_into_fills_a_sharded_model_wherever_it_was_built(rank):
    whole, tokens = Transformer(seed=0), torch.arange(4)[None]
    on_first(lambda: ferry.save({"state_dict": whole.state_dict()}, "whole.pt"))
    with pytest.warns(UserWarning, match="tied tensor once"):
        save(whole, "whole.safetensors")
    with torch.device("meta"):
        on_meta = with_fsdp(Transformer(1))
    with ferry.empty_weights():
        empty = Transformer(2)
    used = with_fsdp(Transformer(3))
    with torch.no_grad():
        used(tokens)  # This leaves the root's parameters gathered.
    for model, file, root in [
        (on_meta, "whole.pt", "state_dict"),
        (with_fsdp(empty), "whole.safetensors", None),
        (used, "whole.pt", "state_dict"),
    ]:
        assert ferry.load_into(model, file, root=root) == ([], [])
        assert isinstance(model.head.weight, DTensor)
        assert model.head.weight is model.embedding.weight
        assert_equal(model.state_dict(), whole.state_dict())
        torch.testing.assert_close(model(tokens), whole(tokens))


@on_ranks(2)
def test_load_into_refuses_a_wrong_shape_or_skips_it(rank):
    torch.manual_seed(0)
    whole = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 5))
    save(whole, "whole.pt")
    model = fully_shard(nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 4)), mesh=world())
    before = gathered(model.state_dict())
    with pytest.raises(ferry.Error, match=r"1.weight: \[5, 3\] in the file, but \[4, 3\]"):
        ferry.load_into(model, "whole.pt")
    assert_equal(model.state_dict(), before)
    with pytest.warns(UserWarning, match="other shapes"):
        ferry.load_into(model, "whole.pt", mismatched="skip")
    assert_equal(model.state_dict(), before | whole[0].state_dict(prefix="0."))


def feed_forward(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 3))


@on_ranks(4)
def test_hsdp_and_tensor_parallelism_load_each_others_files(rank):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))

    def parallel(model):
        return parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})

    layouts = [
        lambda model: fully_shard(model, mesh=mesh),
        lambda model: fully_shard(parallel(model), mesh=mesh["dp"]),
        parallel,  # Each pair of ranks has a copy, on a mesh of its own.
        lambda model: fully_shard(model, mesh=world(), shard_placement_fn=lambda p: Shard(p.ndim - 1)),
    ]
    whole = feed_forward(0).state_dict()
    for layout, other in zip(layouts, layouts[1:] + layouts[:1], strict=True):
        save(layout(feed_forward(0)), "model.pt")
        assert_equal(read_with_checksums("model.pt"), whole)
        load(model := other(feed_forward(1)), "model.pt")
        assert_equal(model.state_dict(), whole)
        ferry.load_into(model := layout(feed_forward(1)), "model.pt")
        assert_equal(model.state_dict(), whole)


@on_ranks(2, backend="nccl")
def test_on_simulated_gpus_with_nccl(rank):
    mesh, device = world("cuda"), torch.device("cuda", rank)
    saved = start(0, "cuda", mesh)
    halfway = go_on(saved, 1)
    save(saved, "run.pt")
    assert ferry.open("run.pt").devices() == ["cpu"]
    assert_equal(read_with_checksums("run.pt")["model"], halfway[0])
    load(new := start(1, "meta", mesh), "run.pt")
    moments = new["optimizer"].state[new["model"].head.weight]
    assert {new["model"].offsets.device, moments["exp_avg"].to_local().device} == {device}
    assert moments["step"].is_cpu
    assert_equal(go_on(new, 2), go_on(saved, 2))
    ferry.load_into(model := start(2, "meta", mesh)["model"], "run.pt", root="model")
    assert {model.offsets.device, model.gain.to_local().device} == {device}
    assert_equal(model.state_dict(), halfway[0])


@on_ranks(2)
def test_the_manual(rank):
    names = {"torch": torch, "ferry": ferry, "dist": dist, "Model": Transformer, "mesh": world()}
    on_first(lambda: torch.save(Transformer(seed=5).state_dict(), "pretrained.pt"))
    for block in blocks("distributed.md", "python"):
        exec(compile(block, "distributed.md", "exec"), names)
    assert_equal(names["model"].state_dict(), Transformer(seed=5).state_dict())
    assert torch.load("run.pt")["rng"].keys() == {0, 1}


@on_ranks(2)
def test_an_optimizer_in_another_order_gets_its_state_by_name_or_is_refused(rank):
    model = with_fsdp(Transformer())
    train(model, optimizer := torch.optim.AdamW(model.parameters()), range(1))
    weights, state = get_state_dict(model, optimizer)
    save({"model": weights, "optimizer": state}, "named.pt")
    new = with_fsdp(Transformer(1))
    reordered = torch.optim.AdamW(list(new.parameters())[::-1])
    with pytest.raises(ferry.Error, match=r"in the file, but a parameter of \["):
        load({"optimizer": reordered}, "named.pt")
    assert not reordered.state
    load({"optimizer": reordered, "model": new}, "named.pt")
    assert_equal(
        [reordered.state[p] for p in new.parameters()], [optimizer.state[p] for p in model.parameters()]
    )


@on_ranks(2)
def test_a_model_may_be_sharded_within_empty_weights(rank):
    save(earlier := Transformer(), "whole.pt")
    with ferry.empty_weights():
        model, earlier = with_fsdp(Transformer(1)), with_fsdp(earlier)
    assert all(parameter.is_meta for parameter in model.parameters())
    load(model, "whole.pt")
    for one in (model, earlier):
        assert_equal(one.state_dict(), Transformer().state_dict())
