"""Exclusions under PyTorch's distributed state dicts, and with sharded parameters, on two gloo processes.

They run this file once as a script. Each `check_` function is one test, and leaves its failure in a file.
"""

import copy
import datetime
import json
import sys
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import tensorferry as ferry
from support import assert_same
from support.processes import run_two_ranks

ENTRY = "_frozen_fingerprints"
KEYS = {"head.weight", "head.bias", ENTRY}


class Net(nn.Module):
    """On two ranks, its frozen layers have an uneven shard and an empty one."""

    def __init__(self, pretrained=0, seed=1, excluding=True):
        super().__init__()
        torch.manual_seed(pretrained)
        self.backbone = nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 1)).requires_grad_(False)
        torch.manual_seed(seed)
        self.head = nn.Linear(1, 2)
        self.register_buffer("best_image", torch.rand(3))
        if excluding:
            self.exclude()

    def exclude(self):
        ferry.exclude(self, "best_image")
        ferry.exclude_frozen(self)
        return self

    def forward(self, x):
        return self.head(self.backbone(x))


def sharded(net):
    mesh = init_device_mesh("cpu", (2,))
    fully_shard(net.backbone[0], mesh=mesh)
    return fully_shard(net, mesh=mesh)


def with_wrapped_layers(net):
    net.backbone[0] = checkpoint_wrapper(net.backbone[0])
    net.backbone[1] = torch.compile(net.backbone[1], backend="eager")
    return sharded(net)


WRAPPERS = [
    nn.parallel.DistributedDataParallel,
    lambda net: torch.compile(net, backend="eager"),
    sharded,
    with_wrapped_layers,
]


def values(module):
    return [(p.full_tensor() if isinstance(p, DTensor) else p).detach().clone() for p in module.parameters()]


def check_getting_gives_what_an_unwrapped_model_saves():
    for wrap in WRAPPERS:
        for ignoring in (False, True):
            options = StateDictOptions(full_state_dict=True, ignore_frozen_params=ignoring)
            state, plain = get_model_state_dict(wrap(Net()), options=options), Net().state_dict()
            assert set(state) == KEYS
            assert torch.equal(state["head.weight"], plain["head.weight"])
            assert json.loads(bytes(state[ENTRY].tolist())) == json.loads(bytes(plain[ENTRY].tolist()))


def check_setting_loads_and_checks_in_each_mode():
    for wrap in WRAPPERS:
        for full, broadcast in ((False, False), (True, False), (True, True)):
            options = StateDictOptions(full_state_dict=full, broadcast_from_rank0=broadcast)
            state = get_model_state_dict(wrap(Net()), options=options)
            state = {} if broadcast and dist.get_rank() else state
            target = wrap(Net(seed=2))
            assert set_model_state_dict(target, state, options=options) == ([], [])
            assert_same(values(target), values(Net()))
            with pytest.raises(ferry.Error, match="other frozen weights"):
                set_model_state_dict(wrap(Net(pretrained=3)), state, options=options)
            with pytest.raises(RuntimeError, match=r"Missing key.*backbone"):
                set_model_state_dict(target, {k: v for k, v in state.items() if k != ENTRY}, options=options)


def check_a_checkpoint_with_all_the_weights_still_loads():
    for wrap in WRAPPERS:
        older = Net(pretrained=3, excluding=False)
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        state = {} if dist.get_rank() else older.state_dict()
        set_model_state_dict(target := wrap(Net(seed=2)), state, options=options)
        assert_same(values(target), values(older))


def check_a_trained_model_resumes_through_a_distributed_checkpoint():
    source, target = sharded(Net()), sharded(Net(seed=2, excluding=False)).exclude()
    source(torch.ones(2, 4)).sum().backward()
    torch.optim.SGD(source.parameters(), 0.1).step()
    dcp.save(get_model_state_dict(source), checkpoint_id="sharded")
    dcp.load(state := get_model_state_dict(target), checkpoint_id="sharded")
    with torch.no_grad():
        target(torch.ones(2, 4))  # This leaves the root's parameters gathered.
    target.load_state_dict(state)
    assert_same(values(target), values(source))
    ferry.load_into(alone := Net(seed=3), "sharded")
    assert_same(values(alone), values(source))


def check_any_placement_has_the_fingerprint_of_the_whole():
    whole = nn.Parameter(torch.arange(15.0).view(3, 5), requires_grad=False)
    ferry.exclude_frozen(plain := nn.ParameterDict({"w": whole}))
    for shape, placements in (((2,), [Shard(1)]), ((2,), [Replicate()]), ((1, 2), [Shard(1), Shard(0)])):
        part = distribute_tensor(whole.detach(), init_device_mesh("cpu", shape), placements)
        ferry.exclude_frozen(module := nn.ParameterDict({"w": nn.Parameter(part, requires_grad=False)}))
        assert_same(dict(module.state_dict()), dict(plain.state_dict()))


def check_a_change_on_one_rank_is_saved_by_all():
    net = sharded(Net())
    slim = copy.copy(net.state_dict())
    if dist.get_rank() == 1:
        net.backbone[0].weight.to_local().data[0, 0] += 1
    assert set(net.state_dict()) == {*KEYS, "backbone.0.weight"}
    with pytest.raises(ferry.Error, match=r"has: backbone\.0\.weight\.\n"):
        net.load_state_dict(slim)


def check_later_saves_gather_nothing_and_an_audit_needs_no_other_rank():
    net = sharded(Net(pretrained=8))
    for gathers in (True, False):
        with CommDebugMode() as traffic:
            net.state_dict()
        assert any("gather" in str(operator) for operator in traffic.get_comm_counts()) == gathers
    with CommDebugMode() as traffic:
        saved = {row.path for row in ferry.audit(net).tensors if row.saved}
    assert (traffic.get_total_counts(), saved) == (0, KEYS - {ENTRY})


CHECKS = {name: check for name, check in dict(vars()).items() if name.startswith("check_")}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    run_two_ranks(__file__, folder := tmp_path_factory.mktemp("ranks"))
    return folder


@pytest.mark.parametrize("name", CHECKS)
def test_two_ranks(folder, name):
    assert [(folder / f"{name}.{rank}").read_text() for rank in range(2)] == ["", ""]


if __name__ == "__main__":
    store, patience = dist.FileStore("store", 2), datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", store=store, rank=int(sys.argv[1]), world_size=2, timeout=patience)
    for name, check in CHECKS.items():
        with Path(f"{name}.{dist.get_rank()}").open("w") as report:
            try:
                check()
            except BaseException:
                traceback.print_exc(file=report)
    dist.destroy_process_group()
