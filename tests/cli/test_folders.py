"""Folders as Hugging Face's libraries and torch.distributed.checkpoint write them."""

import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers

import tensorferry
from support import FIXTURES, assert_same, ferry, listing, paths, save
from support.archives import flip_bit, write_tar, write_zip
from support.processes import run_two_ranks

KEY = "transformer.wpe.weight"


def gpt2():
    config = transformers.GPT2Config(n_layer=1, n_head=2, n_embd=16, vocab_size=32, n_positions=8)
    return transformers.GPT2LMHeadModel(config)


def put(path, value=1.0, device="cpu"):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    state = {"w": torch.full((2,), value)}
    safetensors.torch.save_file(state, path) if path.suffix == ".safetensors" else save(state, path, device)


def put_index(path, shard, value):
    put(Path(path).parent / shard, value)
    Path(path).write_text(json.dumps({"metadata": {}, "weight_map": {"w": shard}}))


def stale_shards():
    gpt2().save_pretrained("m", max_shard_size="8KB")
    safetensors.torch.save_model(gpt2().transformer, "m/other")
    state = {f"transformer.{key}": value for key, value in safetensors.torch.load_file("m/other").items()}
    safetensors.torch.save_file(state, "m/model.safetensors", {"format": "pt"})
    return "model.safetensors.index.json"


def older_bin():
    gpt2().save_pretrained("m", max_shard_size="8KB")
    torch.save(gpt2().state_dict(), "m/pytorch_model.bin")
    return "pytorch_model.bin"


def beside_a_variant():
    gpt2().save_pretrained("m", variant="fp16")
    gpt2().save_pretrained("m")
    return "model.fp16.safetensors"


def named_in_the_config():
    gpt2().save_pretrained("m")
    os.rename("m/model.safetensors", "m/chosen.safetensors")
    gpt2().save_pretrained("m")
    config = json.loads(Path("m/config.json").read_text())
    Path("m/config.json").write_text(json.dumps(config | {"transformers_weights": "chosen.safetensors"}))
    return "model.safetensors"


@pytest.mark.parametrize("make", [stale_shards, older_bin, beside_a_variant, named_in_the_config])
def test_a_folder_opens_as_from_pretrained_does_and_names_the_rival(make):
    rival = make()
    with pytest.warns(UserWarning, match=f"also holds {rival}"):
        loaded = tensorferry.load("m")
    assert torch.equal(loaded[KEY], transformers.GPT2LMHeadModel.from_pretrained("m").state_dict()[KEY])
    assert f"Not examined: {rival}" in ferry("verify", "m").stdout
    assert not torch.equal(tensorferry.load(f"m/{rival}")[KEY], loaded[KEY])


@pytest.mark.parametrize(
    "options", [{}, {"variant": "fp16"}, {"variant": "fp16", "max_shard_size": "8KB"}], ids=str
)
def test_a_folder_with_one_set_of_weights(options):
    model = gpt2()
    model.save_pretrained("m", **options)
    assert torch.equal(tensorferry.load("m")[KEY], model.state_dict()[KEY])
    done = ferry("devices", "m")
    assert done.stderr == ""
    assert "Nothing to fix" in done.stdout


@pytest.mark.filterwarnings("ignore:.*also holds")
def test_json_as_python_writes_it_and_a_config_that_is_broken():
    put("m/model.safetensors", 1.0)
    put("m/part.safetensors", 2.0)
    index = {"metadata": {"loss": float("nan")}, "weight_map": {"w": "part.safetensors"}}
    Path("m/chosen.safetensors.index.json").write_text(json.dumps(index))
    config = {"time_step_limit": [0.0, float("inf")], "transformers_weights": "chosen.safetensors.index.json"}
    Path("m/config.json").write_text(json.dumps(config))
    assert tensorferry.load("m")["w"][0] == 2
    Path("m/config.json").write_text(json.dumps(config)[:-1] + ",}")
    assert "config.json names the folder's weights, but is not valid" in ferry("ls", "m", status=1).stderr


def test_several_variants_and_no_default_need_a_choice():
    put("m/model.fp16.safetensors")
    put("m/model.bf16.safetensors")
    assert "model.bf16.safetensors and model.fp16.safetensors" in ferry("ls", "m", status=1).stderr


@pytest.mark.filterwarnings("ignore:.*also holds")
def test_adapters_and_diffusers_models():
    put("lora/adapter_model.bin", 1.0)
    put("lora/adapter_model.safetensors", 2.0)
    assert tensorferry.load("lora")["w"][0] == 2
    put("unet/diffusion_pytorch_model.safetensors", 1.0)
    put_index("unet/diffusion_pytorch_model.safetensors.index.json", "d-00001-of-00001.safetensors", 2.0)
    assert tensorferry.load("unet")["w"][0] == 2


def test_editing_a_folder_in_place_replaces_its_one_file():
    put("m/pytorch_model.bin", device="cuda:3")
    ferry("edit", "m", "--to", "cpu", "--in-place")
    assert os.listdir("m") == ["pytorch_model.bin"]
    assert torch.load("m/pytorch_model.bin")["w"].is_cpu


@pytest.fixture
def run():
    for folder in ("run", "run/checkpoint-5"):
        put(f"{folder}/model.safetensors")
    put("run/checkpoint-5/optimizer.pt", device="cuda:0")
    save({"cpu": torch.get_rng_state()}, "run/checkpoint-5/rng_state.pth")
    os.mkdir("run/runs")
    Path("run/runs/events.out").write_text("log")


@pytest.mark.usefixtures("run")
def test_a_trainers_folder_is_listed_whole_and_loads_as_its_weights():
    assert paths("run/checkpoint-5") == ["w", "optimizer.pt/w", "rng_state.pth/cpu"]
    assert paths("run") == [
        "w",
        "checkpoint-5/w",
        "checkpoint-5/optimizer.pt/w",
        "checkpoint-5/rng_state.pth/cpu",
    ]
    assert [row.path for row in tensorferry.inspect("run").tensors] == paths("run")
    assert list(tensorferry.load("run/checkpoint-5")) == ["w"]
    assert "does not include optimizer.pt" in ferry("convert", "run/checkpoint-5", "w.safetensors").stderr
    compared = ferry("diff", "run/checkpoint-5", "w.safetensors").stdout
    assert "Not examined: optimizer.pt (not the weights) of run/checkpoint-5 and" in compared
    assert ferry("verify", "run/checkpoint-5").stdout.startswith("run/checkpoint-5: ")


@pytest.mark.usefixtures("run")
def test_each_file_of_a_folder_gets_its_own_fix():
    report = json.loads(ferry("devices", "run", "--json").stdout)
    assert report["strays"] == []
    (fix,) = report["fixes"]
    ferry(*fix["command"].split()[1:])
    assert torch.load("run/checkpoint-5/optimizer-cpu.pt")["w"].is_cpu


HARMS = {
    "a flipped bit": lambda file: flip_bit(file, "data/0"),
    "a cut": lambda file: os.truncate(file, 700),
    "an empty file": lambda file: os.truncate(file, 0),
    "a pointer": lambda file: Path(file).write_text("version https://git-lfs.github.com/spec/v1\nsize 5\n"),
    "a broken link": lambda file: (os.remove(file), os.symlink("gone", file)),
}


@pytest.mark.usefixtures("run")
@pytest.mark.parametrize("harm", [pytest.param(h, marks=[pytest.mark.posix] * ("link" in h)) for h in HARMS])
def test_a_folder_is_verified_whole(harm):
    assert "The rest has no checksums" in ferry("verify", "run").stdout
    HARMS[harm]("run/checkpoint-5/optimizer.pt")
    assert "optimizer.pt" in ferry("verify", "run", status=1).stdout
    assert tensorferry.open("run/checkpoint-5").verify().damage
    assert list(tensorferry.load("run/checkpoint-5")) == ["w"]


@pytest.mark.usefixtures("run")
def test_a_listing_names_the_file_that_it_leaves_out():
    os.truncate("run/checkpoint-5/optimizer.pt", 700)
    assert "optimizer.pt is truncated" in ferry("ls", "run").stderr
    with pytest.warns(UserWarning, match=r"optimizer\.pt is truncated"):
        tensorferry.inspect("run")


@pytest.mark.posix
def test_a_pipeline_is_a_dict_of_its_models():
    put("pipe/unet/diffusion_pytorch_model.safetensors", 1.0)
    put("pipe/unet/diffusion_pytorch_model.fp16.safetensors", 5.0)
    put_index("pipe/text_encoder/model.safetensors.index.json", "model-00001-of-00001.safetensors", 2.0)
    Path("pipe/model_index.json").write_text("{}")
    Path("pipe/unet/model.onnx").write_bytes(b"\x08\x07\x12\x07pytorch")
    os.symlink("..", "pipe/unet/loop")
    assert paths("pipe") == ["text_encoder/w", "unet/w"]
    verdict = ferry("verify", "pipe").stdout
    assert "unet/diffusion_pytorch_model.fp16.safetensors (other weights)" in verdict
    assert "unet/model.onnx (an ONNX model)" in verdict
    ferry("convert", "pipe", "unet.safetensors", "--root", "unet")
    assert_same(safetensors.torch.load_file("unet.safetensors"), {"w": torch.ones(2)})
    assert "each of its files" in ferry("edit", "pipe", "--to", "cpu", "--in-place", status=1).stderr


def test_a_file_in_another_format_is_no_damage_and_depth_is_limited():
    put("top/a.pt")
    put("top/1/2/3/4/b.pt")
    put("top/1/2/3/4/5/c.pt")
    Path("top/tokens.bin").write_bytes(bytes(range(1, 200)))
    verdict = ferry("verify", "top").stdout
    assert "tokens.bin" in verdict
    assert "1/2/3/4/5 (more than 4 folders deep)" in verdict
    assert len(listing("top")) == 2


def test_checkpoints_with_any_name_are_found_by_their_content():
    put("top/a.pt")
    put("top/mace.model", device="cuda:1")
    save({"w": torch.ones(1)}, "top/checkpoint", legacy=True)
    shutil.copyfile(FIXTURES / "traced_cuda3.pt", "top/vad.jit")
    write_zip("top/agent.zip", {"data": b"{}", "policy.pth": Path("top/a.pt").read_bytes()}, folder="")
    write_tar("top/backup.tar", {"a.pt": Path("top/a.pt").read_bytes()})
    Path("top/spiece.model").write_bytes(b"\n\x0e\n\x05<unk>" + bytes(20))
    assert {path.split("/")[0] for path in paths("top")} == {
        "a.pt",
        "mace.model",
        "checkpoint",
        "vad.jit",
        "agent.zip",
    }
    assert json.loads(ferry("devices", "top", "--json").stdout)["unexamined"] == [
        "backup.tar (name it to look inside)",
        "data (not a checkpoint) of agent.zip",
    ]


def test_deepspeed_is_named():
    put("ds/global_step5/zero_pp_rank_0_mp_rank_00_optim_states.pt")
    put("ds/global_step5/mp_rank_00_model_states.pt")
    Path("ds/latest").write_text("global_step5")
    Path("ds/zero_to_fp32.py").touch()
    for folder in ("ds", "ds/global_step5"):
        assert "DeepSpeed ZeRO" in ferry("ls", folder, status=1).stderr
    assert (
        "one rank's share" in ferry("ls", "ds/global_step5/zero_pp_rank_0_mp_rank_00_optim_states.pt").stderr
    )
    put("ds/model.safetensors")
    done = ferry("verify", "ds")
    assert "DeepSpeed ZeRO" in done.stderr
    assert "Not examined: global_step5" in done.stdout


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("resource", ["model.pkl", "data.pkl"])
def test_torch_package_is_named_and_its_remedy_works(resource):
    with torch.package.PackageExporter("p.pt") as exporter:
        exporter.extern("torch.**")
        exporter.save_pickle("model", resource, torch.nn.Linear(2, 2))
    assert "is a torch.package archive" in ferry("ls", "p.pt", status=1).stderr
    torch.save(torch.package.PackageImporter("p.pt").load_pickle("model", resource).state_dict(), "state.pt")
    assert paths("state.pt") == ["weight", "bias"]


def test_other_frameworks_are_named():
    np.savez("a.npz", w=np.ones(2))
    Path("b").write_bytes(b"\x08\x07\x12\x07pytorch\x1a\x032.6")
    Path("c").write_bytes(b"\x1c\0\0\0TFL3" + bytes(20))
    for file, name in [("a.npz", "NumPy archive"), ("b", "ONNX"), ("c", "TensorFlow Lite")]:
        assert name in ferry("ls", file, status=1).stderr


# torch.distributed.checkpoint


def matrix():
    return torch.arange(20.0).reshape(5, 4)


def write_as_a_rank(rank):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    dist.init_process_group("gloo", f"file://{os.getcwd()}/store", world_size=2, rank=rank)
    mesh = init_device_mesh("cpu", (2,))
    model = {f"dim{dim}": distribute_tensor(matrix(), mesh, [Shard(dim)]) for dim in (0, 1)}
    model["same"] = torch.ones(3)
    dcp.save({"model": model, "step": 7}, checkpoint_id="alone", use_collectives=False)
    dcp.save({"seed": torch.tensor(rank), "same": torch.ones(3)}, checkpoint_id="own", use_collectives=False)
    dcp.save(model, storage_writer=dcp.HuggingFaceStorageWriter("hf", save_distributed=True))
    dcp.save({"state_dict": model}, checkpoint_id="lightning")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    if not dist.is_gloo_available():
        pytest.skip("PyTorch was built without gloo")
    folder = tmp_path_factory.mktemp("dcp")
    run_two_ranks(__file__, folder)
    torch.save({"global_step": 7}, folder / "lightning/meta.pt")
    return folder


def assert_is_the_model(state):
    assert_same(dict(sorted(state.items())), {"dim0": matrix(), "dim1": matrix(), "same": torch.ones(3)})


@pytest.mark.native
def test_ranks_that_saved_without_collectives(written):
    loaded = tensorferry.load(written / "alone")
    assert_is_the_model(loaded["model"])
    assert loaded["step"] == 7
    with pytest.warns(UserWarning, match="different values for seed. "):
        assert tensorferry.load(written / "own")["seed"] == 0
    shutil.copytree(written / "alone", "job")
    os.remove("job/__1.metadata")
    assert "__1.metadata is missing" in ferry("ls", "job", status=1).stderr


@pytest.mark.native
def test_slices_in_safetensors(written):
    assert_is_the_model(tensorferry.load(written / "hf"))
    shutil.copytree(written / "hf", "job")
    min(Path("job").iterdir()).unlink()
    assert "incomplete" in ferry("ls", "job", status=1).stderr


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_distcp_files_that_hold_safetensors():
    from torch.distributed.checkpoint.filesystem import SerializationFormat

    state = {"step": 3, "w": matrix(), "b": torch.ones(2)}
    writer = dcp.FileSystemWriter("job", serialization_format=SerializationFormat.SAFETENSORS)
    dcp.save(state, storage_writer=writer)
    assert_same(tensorferry.load("job"), state)


def test_lightnings_extra_file_is_merged(written):
    loaded = tensorferry.load(written / "lightning")
    assert_is_the_model(loaded["state_dict"])
    assert loaded["global_step"] == 7


if __name__ == "__main__":
    write_as_a_rank(int(sys.argv[1]))
