"""A plain save of DTensors holds one rank's part. Everything that meets such a file says so."""

import json

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate

import tensorferry as ferry
from support import FIXTURES, command
from support.ranks import on_ranks
from support.sharding import assert_equal, numbered, read_with_checksums, sharded, world
from tensorferry.distributed import load, save

PART = "is one rank's part of a sharded state: it holds only that rank's shard of"


def layer(seed):
    torch.manual_seed(seed)
    return fully_shard(nn.Linear(4, 4), mesh=world())


@on_ranks(2)
def test_a_part_is_warned_of_and_loads_only_on_its_own_rank(rank):
    own, other, whole = f"rank{rank}.pt", f"rank{1 - rank}.pt", layer(0).state_dict()
    with pytest.warns(UserWarning, match=f"{own} {PART} weight and bias. To save the whole"):
        ferry.save(whole, own)
    with pytest.raises(ferry.Error, match=f"(?s){PART} weight and bias.*call tensorferry.distributed.save"):
        ferry.save(whole, f"rank{rank}.safetensors")
    dist.barrier()
    model = layer(1)
    for refused in (
        lambda: ferry.load_into(model, other),
        lambda: ferry.load_into(nn.Linear(4, 4), own),
        lambda: ferry.load(other),
        lambda: load(model, "rank0.pt"),
    ):
        with pytest.raises(ferry.Error, match=PART):
            refused()
    assert_equal(model.state_dict(), layer(1).state_dict())
    with pytest.raises(ferry.Error, match="weight is the shard of rank"):
        save(torch.load(other), "joined.pt")
    ferry.load_into(model, own)
    for state in (model, ferry.load(own)):
        save(state, "joined.pt")
        assert_equal(read_with_checksums("joined.pt"), whole)


@on_ranks(2)
def test_only_what_is_not_whole_counts(rank):
    spec = ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"])
    state = {
        "replicated": sharded(numbered(2), Replicate()),
        "first": sharded(numbered(1)),
        "pending": DTensor.from_local(numbered(2), world(), [Partial()]),
        "older": sharded_tensor.ones(spec, 4),
    }
    torch.save(state, file := f"rank{rank}.pt")
    assert ferry.open(file).verify().partial == ["first", "pending", "older"][1 - rank :]
    ferry.save({"replicated": state["replicated"]}, file)
    with pytest.raises(ferry.Error, match="older holds a ShardedTensor"):
        save(state, "whole.pt")


def test_the_commands_say_that_a_file_is_a_part():
    file = FIXTURES / "dtensor_rank0.pt"
    verified, devices = command.ferry("verify", file).stdout, command.ferry("devices", file).stdout
    assert f"{file}: partial, " in verified
    assert f"{PART} rows." in verified
    assert f"{PART} rows." in devices
    assert "Nothing to fix" not in devices
    assert json.loads(command.ferry("devices", file, "--json").stdout)["partial"] == ["rows"]
    assert f"out.pt {PART} rows." in command.ferry("convert", file, "out.pt").stderr
    command.ferry("edit", file, "--drop", "rows", "-o", "out.pt")
    assert ferry.open("out.pt").device_report().partial == []
    with pytest.raises(ferry.Error, match=rf'(?s){PART} rows.*unknown="placeholder"'):
        ferry.load(file)
    assert ferry.load(file, unknown="placeholder")["rows"]._local_tensor.shape == (3, 3)
    with pytest.warns(UserWarning, match=f"{PART} rows"):
        assert ferry.load(file, weights_only=False)["rows"].to_local().shape == (3, 3)
