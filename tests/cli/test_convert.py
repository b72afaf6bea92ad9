"""`ferry convert`, judged by torch, safetensors and transformers."""

import json
import os
import resource
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import tensorferry
from support.command import ferry
from support.compare import assert_same

SHARDS = ("--format", "safetensors", "--max-shard-size")


def weights(start=0, count=4):
    return {f"w{i}": torch.arange(250.0) + 1000 * (start + i) for i in range(count)}


def contents(folder):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir()}


def test_both_directions_keep_values_and_ties():
    base = torch.arange(24.0).reshape(4, 6)
    state = {"a": base, "view": base.T[1:], "tied": base, "flag": torch.tensor(True)}
    torch.save(state, "a.pt")
    assert "tied" in ferry("convert", "a.pt", "a.safetensors").stderr
    stored = load_file("a.safetensors")
    assert set(stored) == {"a", "view", "flag"}
    assert all(torch.equal(value, state[key]) for key, value in stored.items())
    ferry("convert", "a.safetensors", "b.pt")
    for loaded in (tensorferry.load("a.safetensors"), torch.load("b.pt")):
        assert list(loaded) == list(state)
        assert all(torch.equal(value, state[key]) for key, value in loaded.items())
        assert loaded["tied"].data_ptr() == loaded["a"].data_ptr()


def test_metadata_survives_sharding_and_merging():
    save_file(weights(), "a.safetensors", {"licence": "é", "format": "pt"})
    ferry("convert", "a.safetensors", "out", *SHARDS, "2000")
    ferry("convert", "out", "b.safetensors")
    for file in ("out/model-00002-of-00002.safetensors", "b.safetensors"):
        with safe_open(file, "pt") as opened:
            assert opened.metadata() == {"licence": "é", "format": "pt"}


@pytest.mark.parametrize(
    "target", [("b.safetensors",), ("out", *SHARDS, "1KB"), ("out", "--max-shard-size", "1KB")]
)
def test_what_is_no_tensor_is_never_dropped(target):
    torch.save({"epoch": 3, "state_dict": weights()}, "a.pt")
    message = ferry("convert", "a.pt", *target, status=1).stderr
    assert "epoch" in message
    assert "--root state_dict" in message
    assert os.listdir() == ["a.pt"]
    ferry("convert", "a.pt", *target, "--root", "state_dict")
    assert_same(tensorferry.load(target[0]), weights())


@pytest.mark.parametrize("output", ["safetensors", "torch"])
def test_transformers_loads_the_shards(output):
    import transformers

    config = transformers.GPT2Config(vocab_size=64, n_positions=16, n_embd=16, n_layer=2, n_head=2)
    model = transformers.GPT2LMHeadModel(config).eval()
    torch.save(model.state_dict(), "a.pt")
    ferry("convert", "a.pt", "out/", "--format", output, "--max-shard-size", "8KB")
    assert len(os.listdir("out")) > 3
    config.save_pretrained("out")
    tokens = torch.arange(12)[None]
    assert torch.equal(type(model).from_pretrained("out")(tokens).logits, model(tokens).logits)
    loaded = tensorferry.load("out")
    assert loaded["lm_head.weight"].data_ptr() == loaded["transformer.wte.weight"].data_ptr()
    model.save_pretrained("theirs", max_shard_size="8KB")
    ferry("convert", "theirs", "theirs.pt")
    assert all(torch.equal(value, loaded[key]) for key, value in torch.load("theirs.pt").items())


def test_only_a_tensor_that_is_larger_exceeds_the_size():
    torch.save({**weights(count=3), "big": torch.ones(1000), "last": torch.ones(1)}, "a.pt")
    ferry("convert", "a.pt", "out/net.safetensors", "--max-shard-size", "2000")
    shards = [set(load_file(f"out/net-{i:05}-of-00004.safetensors")) for i in range(1, 5)]
    assert shards == [{"w0", "w1"}, {"w2"}, {"big"}, {"last"}]
    assert json.loads(Path("out/net.safetensors.index.json").read_text())["metadata"]["total_size"] == 7004


def test_a_failed_write_leaves_nothing_or_the_old_checkpoint():
    torch.save(weights(), "old.pt")
    ferry("convert", "old.pt", "out", *SHARDS, "1KB")
    before = contents("out")
    torch.save(weights(start=9), "new.pt")
    data = bytearray(Path("new.pt").read_bytes())
    data[data.index(weights(start=9)["w3"].numpy().tobytes())] ^= 1
    Path("new.pt").write_bytes(data)
    for folder in ("out", "fresh/deep"):
        assert "w3" in ferry("convert", "new.pt", folder, *SHARDS, "1KB", status=1).stderr
    assert contents("out") == before
    assert not os.path.exists("fresh")


def test_a_folder_is_resharded_onto_itself():
    torch.save(weights(), "a.pt")
    ferry("convert", "a.pt", "out", *SHARDS, "2000")
    Path("out/config.json").write_text("{}")
    for size, count in (("2000", 2), ("2000", 2), ("1000", 4)):
        ferry("convert", "out", "out", *SHARDS, size)
        assert len(os.listdir("out")) == count + 2
        assert_same(tensorferry.load("out"), weights())


def test_resharding_in_place_keeps_the_format_and_the_index():
    torch.save(weights(), "a.pt")
    ferry("convert", "a.pt", "out/net.safetensors", "--max-shard-size", "2000")
    ferry("convert", "out", "out", "--max-shard-size", "2000", "--cast", "f64")
    assert all(name.startswith("net") and ".safetensors" in name for name in os.listdir("out"))
    assert torch.float32 not in {tensor.dtype for tensor in tensorferry.load("out").values()}


def test_one_file_never_replaces_a_part_of_its_input():
    torch.save(weights(), "a.pt")
    ferry("convert", "a.pt", "out", *SHARDS, "2000")
    before = contents("out")
    for name in before:
        assert "part of the sharded input" in ferry("edit", "out", "-o", f"out/{name}", status=1).stderr
    assert contents("out") == before


def test_a_checkpoint_that_transformers_would_prefer_is_a_warning():
    torch.save(weights(), "a.pt")
    ferry("convert", "a.pt", "out", *SHARDS, "2000")
    message = ferry("convert", "a.pt", "out", "--max-shard-size", "2000").stderr
    assert "model.safetensors.index.json is still there" in message


@pytest.mark.posix
def test_a_folder_of_symlinks_is_not_written_through():
    torch.save(weights(), "a.pt")
    ferry("convert", "a.pt", "cache", *SHARDS, "2000")
    before = contents("cache")
    os.mkdir("links")
    for name in before:
        os.symlink(f"../cache/{name}", f"links/{name}")
    done = ferry("convert", "links", "links", *SHARDS, "1000", status=2)
    assert "symlink" in done.stderr
    assert contents("cache") == contents("links") == before


@pytest.mark.parametrize("out", ["out/", ".", "model.safetensors.index.json"])
def test_a_place_for_shards_needs_a_size(out):
    torch.save(weights(), "a.pt")
    assert "--max-shard-size" in ferry("convert", "a.pt", out, status=2).stderr
    assert os.listdir() == ["a.pt"]


def test_a_dry_run_makes_no_folder():
    torch.save(weights(), "a.pt")
    assert "4 shards" in ferry("convert", "a.pt", "out", *SHARDS, "1000", "--dry-run").stdout
    assert os.listdir() == ["a.pt"]


def test_more_shards_than_the_soft_limit_on_open_files():
    def lower():
        resource.setrlimit(resource.RLIMIT_NOFILE, (32, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))

    torch.save(weights(count=50), "a.pt")
    ferry("convert", "a.pt", "out", *SHARDS, "1000", preexec_fn=lower)
    ferry("convert", "out", "b.pt", preexec_fn=lower)
    assert_same(torch.load("b.pt"), weights(count=50))
