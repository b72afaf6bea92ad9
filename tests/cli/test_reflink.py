"""Runs on an XFS image, which needs root, a loop device and xfsprogs. The last test needs none."""

import io
import json
import os
import shutil
import subprocess

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorferry
from support import assert_same, ferry, load, load_tags, save
from support.archives import flip_bit

pytestmark = pytest.mark.native


@pytest.fixture(scope="module")
def xfs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("xfs")
    (mounted := folder / "mounted").mkdir()
    script = "truncate -s 400M image && mkfs.xfs -q -m reflink=1 image && mount -o loop image mounted"
    made = subprocess.run(script, shell=True, cwd=folder, capture_output=True, text=True, check=False)
    if made.returncode != 0:
        pytest.skip(f"no XFS can be mounted here: {made.stderr}")
    yield mounted
    subprocess.run(["umount", "--lazy", mounted], check=True)
    (folder / "image").unlink()


def state_of(sizes):
    generator = torch.Generator().manual_seed(0)
    return {
        f"w{i}": torch.randint(256, [n], generator=generator, dtype=torch.uint8) for i, n in enumerate(sizes)
    }


@settings(max_examples=15)
@given(
    st.lists(st.sampled_from([0, 5, 2**18 - 1, 2**18, 2**18 + 4097, 5 * 2**20 + 3]), min_size=1, max_size=5)
)
def test_large_storages_are_shared_and_pytorch_reads_the_result(xfs, sizes):
    source, out = save(state := state_of([*sizes, 2**20]), xfs / "in.pt", "cuda:3"), xfs / "out.pt"
    free = shutil.disk_usage(xfs).free
    done = ferry("edit", source, "--to", "cuda:10", "--reflink", "--json", "-o", out)
    large = [size for size in [*sizes, 2**20] if size >= 2**18]
    assert (
        sum(large) - 8192 * len(large) <= json.loads(done.stdout)["output"]["reflinked_nbytes"] <= sum(large)
    )
    assert free - shutil.disk_usage(xfs).free < 2 * 2**20
    ferry("verify", out)
    assert set(load_tags(out).values()) == {"cuda:10"}
    with torch.utils.serialization.config.patch({"load.calculate_storage_offsets": True}):
        assert_same(load(out, mmap=True), state)


def test_damage_is_not_noticed_but_stays_visible(xfs):
    flip_bit(source := save(state_of([9, 2**20]), xfs / "damaged.pt"), "data/1", 2**19)
    assert "was not verified" in ferry("edit", source, "--in-place", "--reflink").stdout
    assert "w1" in ferry("verify", source, status=1).stdout
    flip_bit(source := save(state_of([2**20, 9]), xfs / "damaged.pt"), "data/1")
    assert "the data of w1 is wrong" in ferry("edit", source, "--in-place", "--reflink", status=1).stderr


def test_the_two_files_are_independent(xfs):
    source = save(state := state_of([2**20]), xfs / "first.pt")
    assert tensorferry.open(source).save(xfs / "second.pt", reflink=True).reflinked_nbytes > 0
    os.truncate(source, 0)
    assert_same(load(xfs / "second.pt"), state)


def test_where_nothing_can_be_shared_it_is_copied_and_verified():
    save(state := {"w": torch.rand(2**18)}, "in.pt")
    done = ferry("edit", "in.pt", "--reflink", "--cast", "float64", "-o", "out.pt")
    assert "all of it was copied" in done.stderr
    assert_same(load("out.pt"), {"w": state["w"].double()})
    piped = ferry("edit", "in.pt", "--reflink", "-o", "/dev/stdout", text=False).stdout
    assert_same(load(io.BytesIO(piped)), state)
    flip_bit("in.pt", "data/0", 2**19)
    ferry("edit", "in.pt", "--reflink", "-o", os.devnull, status=1)
