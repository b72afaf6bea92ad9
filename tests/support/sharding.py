"""Sharded tensors and models for the ranks of tests/distributed. PyTorch cuts them, and joins them again."""

import functools
import zipfile

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor, init_device_mesh
from torch.utils._pytree import tree_map_only

VOCABULARY, WIDTH = 11, 8


@functools.cache
def world(device="cpu"):
    return init_device_mesh(device, (dist.get_world_size(),))


def sharded(whole, *placements, mesh=None):
    """Every rank has `whole`, so this needs no communication."""
    return distribute_tensor(whole.clone(), mesh or world(), placements or [Shard(0)], src_data_rank=None)


def numbered(*shape, dtype=torch.float32):
    return torch.arange(1, torch.Size(shape).numel() + 1).reshape(shape).to(dtype)


def gathered(state):
    whole = tree_map_only(DTensor, DTensor.full_tensor, state)
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().to("cpu", copy=True), whole)


def assert_equal(found, expected):
    torch.testing.assert_close(gathered(found), gathered(expected), rtol=0, atol=0)


def read_with_checksums(file):
    """Returns what stock PyTorch loads, once Python's zipfile has checked every record."""
    with zipfile.ZipFile(file) as archive:
        assert archive.testzip() is None
    return torch.load(file)


def on_first(work):
    """Does the work on rank 0 only, while the others wait."""
    dist.barrier()
    if dist.get_rank() == 0:
        work()
    dist.barrier()


class Transformer(nn.Module):
    """Its head is tied to its embedding, and three ranks cut most of its weights unevenly."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 2, 10, dropout=0, batch_first=True) for _ in range(2)
        )
        self.gain = nn.Parameter(torch.ones(1))  # Only the first rank has any of it.
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embedding.weight
        self.register_buffer("offsets", torch.rand(WIDTH))

    def forward(self, tokens):
        x = self.embedding(tokens) + self.offsets
        for layer in self.layers:
            x = layer(x)
        return self.head(x * self.gain)


def with_fsdp(model, mesh=None):
    for part in (*model.layers, model):
        fully_shard(part, mesh=mesh or world())
    return model


def train(model, optimizer, steps, scheduler=None):
    """Each step sees the same six sequences, however many ranks share them."""
    for step in steps:
        batch = torch.randint(VOCABULARY, (6, 5), generator=torch.Generator().manual_seed(step))
        tokens = batch.chunk(dist.get_world_size())[dist.get_rank()].to(model.offsets.device)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten()).backward()
        optimizer.step()
        if scheduler is not None:
            scheduler.step()
