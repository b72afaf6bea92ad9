"""Shards of every kind go into one file and come out of every format. PyTorch's own sharding is the judge."""

import io
import random
import re
import warnings
import zipfile
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.tensor import DeviceMesh, DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

import tensorferry as ferry
from support import FIXTURES
from support.archives import flip_bit, records, write_zip
from support.ranks import on_ranks
from support.sharding import assert_equal, numbered, on_first, read_with_checksums, sharded, world
from tensorferry.distributed import load, save

DTYPES = [torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.bool, torch.complex64]


def any_sharding(draw, whole, meshes):
    mesh = draw.choice(meshes)
    choices = [Replicate(), *map(Shard, range(whole.ndim))]
    return sharded(whole, *(draw.choice(choices) for _ in range(mesh.ndim)), mesh=mesh)


@on_ranks(4)
def test_any_shape_goes_from_any_sharding_to_any_other(rank):
    draw = random.Random(0)
    grids = [[0, 1, 2, 3], [3, 1, 0, 2], [[0, 1], [2, 3]], [[0, 2], [1, 3]], [1, 2, 3], [[[0, 1]], [[2, 3]]]]
    meshes = [DeviceMesh("cpu", grid) for grid in grids]
    shapes = [[draw.choice([0, 1, 2, 3, 5, 5, 8, 9]) for _ in range(draw.randrange(5))] for _ in range(80)]
    whole = {str(i): numbered(*shape, dtype=draw.choice(DTYPES)) for i, shape in enumerate(shapes)}
    # Runs of these are long enough to bypass the page cache, and start and end within pages.
    whole |= {f"large {i}": torch.rand(3, 400_003, generator=torch.manual_seed(i)) for i in range(4)}
    whole["several blocks"] = torch.arange(2_400_001)
    for file, read in {"all.pt": read_with_checksums, "all.safetensors": safetensors.torch.load_file}.items():
        save({key: any_sharding(draw, value, meshes) for key, value in whole.items()}, file)
        if rank == 0:
            assert_equal(read(file), whole)
        expected = {key: any_sharding(draw, value, meshes) for key, value in whole.items()}
        state = {
            key: sharded(torch.zeros_like(whole[key]), *t.placements, mesh=t.device_mesh)
            for key, t in expected.items()
        }
        load(state, file)
        for key, value in state.items():
            assert torch.equal(value.to_local(), expected[key].to_local()), (key, value.placements)


@on_ranks(2)
def test_interleaved_shards(rank):
    whole = numbered(12, 12)
    for dim in (0, 1):
        save({"w": sharded(whole, _StridedShard(dim, split_factor=3))}, "w.pt")
        assert_equal(read_with_checksums("w.pt")["w"], whole)
        load(state := sharded(whole * 0, _StridedShard(dim, split_factor=2)), "w.pt", root="w")
        assert_equal(state.to_local(), sharded(whole, _StridedShard(dim, split_factor=2)).to_local())


@on_ranks(2)
def test_shards_that_are_views_or_of_another_dtype(rank):
    whole = numbered(4, 6)

    def transposed(values):
        local = values.chunk(2)[rank].T.contiguous().T
        return DTensor.from_local(local, world(), [Shard(0)])

    save({"view": transposed(whole), "columns": sharded(whole, Shard(1))}, "w.pt")
    assert_equal(read_with_checksums("w.pt"), {"view": whole, "columns": whole})
    load(state := {"columns": transposed(whole * 0), "view": sharded(whole.half() * 0, Shard(1))}, "w.pt")
    assert_equal(state, {"columns": whole, "view": whole.half()})


@on_ranks(2)
def test_a_pending_reduction_is_made_for_the_file_and_undone_for_the_state(rank):
    def pending(values):
        return {op: DTensor.from_local(values.clone(), world(), [Partial(op)]) for op in ("sum", "max")}

    save(state := pending(numbered(3) * (rank + 1)), "w.pt")
    assert_equal(state["sum"].to_local(), numbered(3) * (rank + 1))
    assert_equal(read_with_checksums("w.pt"), whole := {"sum": numbered(3) * 3, "max": numbered(3) * 2})
    load(state := pending(torch.ones(3)), "w.pt")
    assert_equal(state, whole)


@on_ranks(2)
def test_shards_that_do_not_follow_their_placements_are_refused(rank):
    local = torch.ones(1 + 4 * rank)
    state = {"w": DTensor.from_local(local, world(), [Shard(0)], shape=torch.Size([6]), stride=(1,))}
    with pytest.raises(ferry.Error, match=r"w has the shape \[6\].* a shard of \[3\], but .* \[[15]\]"):
        save(state, "w.pt")


def write_every_format(layer):
    state = layer.state_dict()
    torch.save(state, "zip.pt")
    torch.save(state, "legacy.pt", _use_new_zipfile_serialization=False)
    torch.save(layer, "module.pt")
    safetensors.torch.save_file(state, "model.safetensors")
    write_zip("deflated.pt", records("zip.pt"), compression=zipfile.ZIP_DEFLATED)
    flat = torch.cat([torch.ones(3), state["weight"].T.flatten(), state["bias"]])
    torch.save({"weight": flat[3:38].view(7, 5).T, "bias": flat[38:]}, "views.pt")
    ferry.open("zip.pt").save("folder", max_shard_size=100)


@on_ranks(2)
def test_every_format_fills_dtensors(rank):
    torch.manual_seed(0)
    layer = nn.Linear(7, 5)
    whole = layer.state_dict()
    on_first(lambda: write_every_format(layer))
    dcp.save(
        {key: sharded(value, Shard(value.ndim - 1)) for key, value in whole.items()}, checkpoint_id="dcp"
    )
    torch.save({key: sharded(value, Replicate()) for key, value in whole.items()}, f"replicated{rank}.pt")
    ferry.save(whole, "memory://run/whole.pt")
    files = ["zip.pt", "legacy.pt", "module.pt", "model.safetensors", "deflated.pt", "views.pt", "folder"]
    for file in [*files, "dcp", "replicated0.pt", "memory://run/whole.pt"]:
        for dim in (0, 1):
            state = {"weight": sharded(torch.zeros(5, 7), Shard(dim)), "bias": sharded(torch.zeros(5))}
            load(state, file)
            assert_equal(state, whole)
            module = nn.Linear(7, 5)
            module.weight = nn.Parameter(state["weight"].zero_())
            ferry.load_into(module, file)
            assert_equal(module.state_dict(), whole)
    load(state := {"bias": sharded(torch.zeros(5))}, io.BytesIO(Path("zip.pt").read_bytes()))
    assert_equal(state["bias"], whole["bias"])


@on_ranks(2)
def test_programs_and_big_endian_files(rank):
    warnings.filterwarnings("ignore", "The state dict of .* leaves out")
    for name in ("big_endian.pt", "exported_cuda3.pt2", "scripted_cuda3.pt"):
        checkpoint = ferry.open(FIXTURES / name)
        checkpoint.edit(state_dict=name != "big_endian.pt")
        checkpoint.save(plain := f"plain{rank}.pt")
        whole = {k: v for k, v in torch.load(plain, "cpu").items() if isinstance(v, torch.Tensor) and v.ndim}
        state = {key: sharded(torch.zeros_like(value)) for key, value in whole.items()}
        load(state, FIXTURES / name)
        assert whole
        assert_equal(state, whole)


@on_ranks(4)
def test_the_ranks_find_a_flipped_bit_together(rank):
    whole, grid = numbered(6, 8), DeviceMesh("cpu", [[0, 1], [2, 3]])
    for saved in (whole, whole.T.contiguous().T):

        def write(saved=saved):
            torch.save({"w": saved, "other": torch.ones(1)}, "w.pt")
            flip_bit("w.pt", "data/0", 150)

        on_first(write)
        targets = [sharded(whole), sharded(whole, Shard(1)), sharded(whole, Replicate(), Shard(0), mesh=grid)]
        for target in (*targets, sharded(whole, Replicate()), whole.clone()):
            with pytest.raises(ferry.DamagedFileError, match="the data of w is wrong: its checksum"):
                load({"w": target}, "w.pt")
        assert load({"other": sharded(torch.zeros(1))}, "w.pt").unexpected_keys == ["w"]
    module = nn.ParameterDict({"w": nn.Parameter(sharded(whole * 0, Replicate()))})
    with pytest.raises(ferry.DamagedFileError):
        ferry.load_into(module, "w.pt", strict=False)
    assert not module["w"].to_local().any()


def transferred(direction):
    return int(re.search(rf"{direction}: (\d+)", Path("/proc/self/io").read_text())[1])


@on_ranks(4)
def test_a_rank_reads_its_share_and_replicas_are_written_once(rank):
    grid, whole = DeviceMesh("cpu", [[0, 1], [2, 3]]), torch.ones(256, 256)
    state = {str(i): sharded(whole, Replicate(), Shard(0), mesh=grid) for i in range(16)}
    state |= {"tied": state["0"].detach(), "plain": whole}
    before = transferred("wchar")
    save(state, "w.pt")
    written = [None] * 4
    dist.all_gather_object(written, transferred("wchar") - before)
    assert 17 * whole.nbytes <= sum(written) < 17.5 * whole.nbytes
    assert min(written) >= 3 * whole.nbytes
    module = nn.ParameterDict({key: nn.Parameter(sharded(whole * 0)) for key in state if key.isdigit()})
    module["tied"] = module["0"]
    for fill in (load, ferry.load_into):
        fill(module, "w.pt", strict=False)  # This also does the imports, which read too.
        before = transferred("rchar")
        fill(module, "w.pt", strict=False)
        assert 1 <= (transferred("rchar") - before) / (16 * whole.nbytes / 4) < 1.1
