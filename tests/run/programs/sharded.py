"""Trains with DDP and with FSDP2 under torchrun. Started alone, it trains the same models on the CPU."""

import json
import os

import torch
import torch.distributed as dist
from torch import nn

launched = "RANK" in os.environ
rank, size, device, facts = 0, 1, torch.device("cpu"), {}
if launched:
    from torch.distributed.fsdp import fully_shard

    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    rank, size = dist.get_rank(), dist.get_world_size()


def train(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    rows = torch.randn(8, 5, generator=torch.Generator().manual_seed(0))[rank::size].to(device)
    for _ in range(3):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(rows[:, :4]), rows[:, 4:])
        loss.backward()
        optimizer.step()
        if launched:
            dist.all_reduce(loss := loss.detach(), dist.ReduceOp.AVG)
        yield loss.item()


torch.manual_seed(0)
replicated = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 1)).to(device)
sharded = nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 1)).to(device)
if launched:
    replicated = nn.SyncBatchNorm.convert_sync_batchnorm(replicated)
    replicated = nn.parallel.DistributedDataParallel(replicated, device_ids=[device.index])
    fully_shard(sharded[0])
    fully_shard(sharded)
facts["losses"] = [*train(replicated), *train(sharded)]
facts["losses"] += [value for buffer in replicated.buffers() for value in buffer.flatten().tolist()]

if launched:
    # A model that is built on meta is filled shard by shard, and its shards must differ.
    late = fully_shard(nn.Linear(4, 4, device="meta")).to_empty(device=device)
    late.reset_parameters()
    facts["distinct rows"] = len(late.weight.full_tensor().unique(dim=0))
    facts["devices"] = [None] * size
    dist.all_gather_object(facts["devices"], str(sharded[0].weight.to_local().device))
    facts["backend"] = dist.get_backend(dist.new_group([0, 1]))
    dist.new_group([0])
    summed = dist.all_reduce(ones := torch.ones(2, device=device), async_op=True).get_future().wait()[0]
    facts["future"] = [summed.device == device, summed.data_ptr() == ones.data_ptr(), summed.tolist()]
    facts["errors"] = []
    for wrong in (torch.ones(1), torch.ones(2, 2, device=device)[:, 0]):
        try:
            dist.all_reduce(wrong)
        except (RuntimeError, ValueError) as error:
            facts["errors"].append(str(error))
    if rank == 0:
        try:
            dist.all_reduce(torch.ones(1, device="cuda:1"))
        except RuntimeError as error:
            facts["errors"].append(str(error).partition(".")[0])
    dist.barrier()
    dist.destroy_process_group()
if rank == 0:
    print(json.dumps(facts))
