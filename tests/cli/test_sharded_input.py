"""Hugging Face shards, and folders that two real gloo ranks write by running this file as a script."""

import datetime
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import tensorferry
from support.command import ferry, listing
from support.compare import assert_same
from support.processes import run_two_ranks

needs_gloo = pytest.mark.skipif(not dist.is_gloo_available(), reason="needs gloo")


def weights():
    return {f"w{i}": torch.arange(600.0).reshape(20, 30) + 1000 * i for i in range(4)}


@pytest.fixture(params=["bin", "safetensors"])
def index(request):
    os.mkdir("hf")
    save = torch.save if request.param == "bin" else save_file
    homes = {key: f"part{i // 2}.{request.param}" for i, key in enumerate(weights())}
    for name in set(homes.values()):
        save({key: value for key, value in weights().items() if homes[key] == name}, f"hf/{name}")
    path = Path(f"hf/model.{request.param}.index.json")
    path.write_text(json.dumps({"metadata": {"total_size": 9600}, "weight_map": homes}, indent=2))
    return path


def assert_reads_as(source, expected):
    assert_same(tensorferry.load(source), expected, layout=False)
    ferry("verify", source)
    ferry("convert", source, "merged.pt")
    assert_same(torch.load("merged.pt", weights_only=False), expected, layout=False)
    ferry("diff", source, "merged.pt")


def test_an_index_or_its_folder_is_one_checkpoint(index):
    assert list(listing(index)) == list(weights())
    assert_reads_as(index, weights())
    assert_reads_as("hf", weights())


def test_symlinks_as_in_the_hubs_cache(index):
    os.mkdir("blobs")
    for number, file in enumerate(list(Path("hf").iterdir())):
        file.rename(f"blobs/{number}")
        file.symlink_to(f"../blobs/{number}")
    assert_reads_as(index, weights())
    assert_reads_as("hf", weights())


def test_an_index_edited_on_windows(index):
    index.write_bytes(b"\xef\xbb\xbf" + index.read_bytes().replace(b"\n", b"\r\n"))
    assert_reads_as("hf", weights())


@pytest.mark.parametrize("harm", [os.remove, lambda shard: os.truncate(shard, 3000)])
def test_a_missing_or_truncated_shard_is_named(index, harm):
    (shard,) = Path("hf").glob("part1.*")
    harm(shard)
    assert shard.name in ferry("convert", "hf", "out.pt", status=1).stderr
    assert not os.path.exists("out.pt")


def test_a_tensor_that_its_shard_lacks_is_named(index):
    index.write_text(index.read_text().replace('"w3"', '"lost"'))
    assert "lost from part1" in ferry("ls", "hf", status=1).stderr


@pytest.mark.parametrize("absolute", [False, True])
def test_an_index_may_not_leave_its_folder(index, absolute):
    (shard,) = Path("hf").glob("part1.*")
    shard.rename(shard.name)
    name = os.path.abspath(shard.name) if absolute else f"../{shard.name}"
    index.write_text(index.read_text().replace(shard.name, name))
    assert "outside its folder" in ferry("ls", "hf", status=1).stderr


def flip(file, values):
    data = bytearray(Path(file).read_bytes())
    data[data.index(values.numpy().tobytes())] ^= 1
    Path(file).write_bytes(data)


def assert_damage_is_named(source, shard):
    done = ferry("verify", source, status=1)
    assert shard in done.stdout + done.stderr
    assert shard in ferry("convert", source, "out.pt", status=1).stderr
    assert not os.path.exists("out.pt")
    with pytest.raises(tensorferry.Error, match=shard):
        tensorferry.load(source)


@pytest.mark.parametrize("index", ["bin"], indirect=True)
def test_a_flipped_bit_names_its_shard(index):
    flip("hf/part1.bin", weights()["w3"])
    assert_damage_is_named("hf", "part1.bin")


@pytest.mark.parametrize("source", ["hf", "hf/model.bin.index.json"])
@pytest.mark.parametrize("index", ["bin"], indirect=True)
def test_editing_in_place_never_overwrites_an_index(index, source):
    before = index.read_bytes()
    done = subprocess.run(
        ["ferry", "edit", source, "--in-place"], capture_output=True, text=True, check=False
    )
    assert done.returncode in (1, 2)
    assert "convert" in done.stderr
    assert index.read_bytes() == before


def cube():
    return torch.arange(5 * 7 * 9.0).reshape(5, 7, 9) + 0.5


def network():
    return torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Linear(5, 1))


def write_as_a_rank(rank):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store", timeout, world_size=2, rank=rank)
    mesh = init_device_mesh("cpu", (2,))

    def cut(tensor, dim):
        return distribute_tensor(tensor, mesh, [Shard(dim)])

    torch.manual_seed(0)
    model = network()
    for layer in model:
        layer.weight = torch.nn.Parameter(cut(layer.weight.detach(), 0))
    optimizer = torch.optim.Adam(model.parameters(), foreach=False)
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    state = {
        "cut": {f"dim{dim}": cut(cube() + 1000 * dim, dim) for dim in range(3)},
        "half": cut(cube().bfloat16(), 1),
        "one_rank_has_none": cut(torch.ones(1, 4), 0),
        "empty": torch.zeros(0, 3),
        "empty_and_cut": cut(torch.zeros(4, 0), 0),
        "replica": distribute_tensor(cube().long(), mesh, [Replicate()]),
        "view": cube()[1:, ::2].transpose(0, 2),
        "scalar": torch.tensor(2.5),
        "values": {"step": 7, "name": "run", "none": None, "pair": (0.9, 0.99), "dotted.key": [1, 2]},
        "list": [torch.ones(2), {"inner": [cut(cube().int(), 2), 3]}, "last"],
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
    }
    dcp.save(state, checkpoint_id="job")
    dcp.save(model.state_dict(), storage_writer=dcp.FileSystemWriter("flat", single_file_per_rank=False))
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dcp")
    run_two_ranks(__file__, folder)
    for name in ("job", "flat"):
        dcp_to_torch_save(folder / name, folder / f"{name}.pt")
    return folder


@needs_gloo
@pytest.mark.parametrize("name", ["job", "flat"])
def test_a_distributed_folder_equals_pytorchs_merge(written, name):
    assert_reads_as(written / name, torch.load(written / f"{name}.pt", weights_only=False))
    assert list(listing(written / name)) == list(listing(written / f"{name}.pt"))
    ferry("diff", written / name, written / f"{name}.pt")


@needs_gloo
def test_a_distributed_folder_is_cast_on_its_way_to_safetensors(written):
    ferry("convert", written / "job", "a.safetensors", "--root", "cut", "--cast", "bf16")
    expected = {f"dim{dim}": (cube() + 1000 * dim).bfloat16() for dim in range(3)}
    assert_same(dict(sorted(tensorferry.load("a.safetensors").items())), expected)


@needs_gloo
def test_load_into_takes_a_distributed_folder(written):
    model = network()
    tensorferry.load_into(model, written / "flat")
    expected = torch.load(written / "flat.pt")
    assert_same({key: model.state_dict()[key] for key in expected}, expected, layout=False)


@needs_gloo
def test_a_flipped_bit_names_its_ranks_file(written):
    shutil.copytree(written / "job", "job")
    flip("job/__1_0.distcp", (cube() + 2000)[..., 5:].contiguous())
    assert_damage_is_named("job", "__1_0.distcp")


@needs_gloo
@pytest.mark.parametrize("file", ["__1_0.distcp", ".metadata"])
@pytest.mark.parametrize("harm", [os.remove, lambda file: os.truncate(file, 2000)])
def test_a_missing_or_truncated_file_of_a_job_is_named(written, file, harm):
    shutil.copytree(written / "job", "job")
    harm(f"job/{file}")
    assert file in ferry("ls", "job", status=1).stderr


if __name__ == "__main__":
    write_as_a_rank(int(sys.argv[1]))
