"""The paths that only a large load takes: reading a file that is not cached, and reusing freed memory."""

import os

import pytest
import safetensors.torch
import torch

import tensorferry as ferry
from support import assert_same, save
from support.archives import flip_bit
from support.processes import held_memory

MIB = 2**20


def large_state(seed=0):
    generator = torch.Generator().manual_seed(seed)
    sizes = [11 * MIB + 1, 3, MIB // 7, 5 * MIB - 1, 2 * MIB]
    return {f"w{i}": torch.rand(size, generator=generator) for i, size in enumerate(sizes)}


def cold(file):
    with open(file, "rb") as stream:
        os.fsync(stream.fileno())
        os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return file


@pytest.mark.parametrize("file", ["zip.pt", "legacy.pt", "a.safetensors"])
def test_a_cold_file_gives_the_same_values(file):
    state = large_state()
    safetensors.torch.save_file(state, file) if "safe" in file else save(state, file, legacy="legacy" in file)
    assert_same(ferry.load(cold(file)), state)
    checkpoint = ferry.open(cold(file))
    checkpoint.edit(cast="float64")
    assert [row.statistics.max for row in checkpoint.statistics()] == [t.max().item() for t in state.values()]


def test_damage_and_shrinking_are_noticed_in_a_cold_file():
    flip_bit(save(large_state(), "a.pt"), "data/3", 9 * MIB)
    with pytest.raises(ferry.DamagedFileError, match="the data of w3 is wrong"):
        ferry.load(cold("a.pt"))
    safetensors.torch.save_file(large_state(), "a.safetensors")
    checkpoint = ferry.open("a.safetensors")
    os.truncate("a.safetensors", os.path.getsize("a.safetensors") - MIB)
    cold("a.safetensors")
    with pytest.raises(ferry.DamagedFileError, match="truncated while it was being read"):
        checkpoint.verify()


def test_a_series_of_loads_reuses_memory_that_the_system_may_take():
    states = [large_state(seed) for seed in range(2)]
    files = [save(state, f"{i}.pt") for i, state in enumerate(states)]
    addresses = []
    for turn in range(4):
        loaded = ferry.load(files[turn % 2])
        assert_same(loaded, states[turn % 2])
        addresses.append(loaded["w0"].data_ptr())
        before = held_memory()
        del loaded
        assert before - held_memory() > 64 * MIB
    assert addresses[1] == addresses[2] == addresses[3]
    survivor = ferry.load(files[0])["w3"]
    for _ in range(3):
        ferry.load(files[1])
    assert torch.equal(survivor, states[0]["w3"])
