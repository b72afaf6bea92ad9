"""What is written opens everywhere, and a write either replaces a file whole or changes nothing."""

import os
import resource
import signal
import stat
import zipfile
from pathlib import Path

import pytest
import safetensors
import safetensors.torch
import torch

from support import FIXTURES, assert_same, edited, ferry, listing, load, load_tags, refused, save
from support.archives import flip_bit, payload_offsets
from support.strategies import random_tensor

STATE = {
    f"t{i}": random_tensor((size,), torch.uint8, i)
    for i, size in enumerate([1, 0, 63, 64, 4097, 9_000_001, 7])
}


@pytest.fixture
def source():
    return save(STATE, Path("in.pt"), "cuda:3")


def mode(file):
    return stat.S_IMODE(os.stat(file).st_mode)


def as_safetensors(file, *flags):
    ferry("edit", file, *flags, "-o", "out.safetensors")
    return safetensors.torch.load_file("out.safetensors")


def assert_same_values(actual, expected):
    """safetensors keeps neither the order of keys nor strides."""
    assert_same(dict(sorted(actual.items())), dict(sorted(expected.items())), layout=False)


def test_records_are_stored_aligned_and_checksummed(source):
    out = edited(source, "--to", "cpu")
    with zipfile.ZipFile(out) as archive:
        assert archive.testzip() is None
        assert {info.compress_type for info in archive.infolist()} == {zipfile.ZIP_STORED}
    offsets = [offset for name, offset in payload_offsets(out).items() if name.startswith("data/")]
    assert [offset % 64 for offset in offsets] == [0] * len(STATE)


def test_mmap_finds_the_right_data_after_a_drop(source):
    out = edited(source, "--to", "cpu", "--drop", "t2")
    expected = {key: value for key, value in STATE.items() if key != "t2"}
    assert_same(torch.load(out, mmap=True), expected)
    # Recent PyTorch can compute offsets instead of reading them, if the file promises their layout.
    if torch.__version__ < "2.7":
        pytest.skip("this PyTorch always reads the offsets")
    from torch.utils.serialization import config

    with config.patch({"load.calculate_storage_offsets": True}):
        assert_same(torch.load(out, mmap=True), expected)


def test_the_same_edit_writes_the_same_bytes(source):
    first = Path(edited(source, "--to", "cpu")).read_bytes()
    assert Path(edited(source, "--to", "cpu")).read_bytes() == first


@pytest.mark.native
def test_more_records_than_a_plain_zip_can_count():
    tensors = [torch.tensor(i) for i in range(2**16 + 1)]
    out = edited(save(tensors, "in.pt"), "--drop", "0")
    with zipfile.ZipFile(out) as archive:
        assert sum("/data/" in name for name in archive.namelist()) == 2**16
    assert [tensor.item() for tensor in torch.load(out, weights_only=False)[1:]] == list(range(1, 2**16 + 1))


def test_a_record_over_4_gib():
    """The input is a legacy file whose one large storage is a hole, so only the output costs any disk."""
    size, marker = 2**32 + 4096, 0x12345
    small = save({"big": torch.zeros(marker, dtype=torch.uint8)}, Path("small.pt"), "cuda:3", legacy=True)
    head = small.read_bytes()[: -8 - marker]
    head = head.replace(b"J" + marker.to_bytes(4, "little"), b"\x8a\x05" + size.to_bytes(5, "little"))
    try:
        with open("in.pt", "wb") as file:
            file.write(head + size.to_bytes(8, "little") + b"\x07")
            file.seek(size - 2, os.SEEK_CUR)
            file.write(b"\x09")
        out = edited("in.pt", "--to", "cpu")
        big = torch.load(out, mmap=True)["big"]
        assert (big.shape, big[0], big[2**32], big[-1]) == ((size,), 7, 0, 9)
        assert max(payload_offsets(out).values()) > 2**32, "a record should start beyond 4 GiB too"
        assert listing(out)["big"]["nbytes"] == size
        ferry("verify", out)
    finally:
        for file in Path().iterdir():
            file.unlink()


@pytest.mark.parametrize("target", [["--in-place"], ["-o", "in.pt"]])
def test_writing_over_the_input(source, target):
    mapped = load(source, mmap=True)
    ferry("edit", source, "--to", "cpu", "--drop", "t0", *target)
    assert os.listdir() == ["in.pt"]
    assert_same(torch.load(source), {key: value for key, value in STATE.items() if key != "t0"})
    assert_same(mapped, STATE)  # A program that has the old file mapped still sees the old file.


def test_in_place_keeps_safetensors_and_its_metadata_whatever_the_name():
    safetensors.torch.save_file({"a": torch.ones(2), "b": torch.ones(3)}, "in.bin", metadata={"run": "é 7"})
    ferry("edit", "in.bin", "--drop", "a", "--in-place")
    assert_same_values(safetensors.torch.load_file("in.bin"), {"b": torch.ones(3)})
    with safetensors.safe_open("in.bin", "pt") as file:
        assert file.metadata()["run"] == "é 7"


@pytest.mark.parametrize("permissions", [0o600, 0o664, 0o755])
@pytest.mark.posix
def test_an_existing_file_keeps_its_permissions(source, permissions):
    source.chmod(permissions)
    ferry("edit", source, "--to", "cpu", "--in-place", umask=0o027)
    assert mode(source) == permissions


@pytest.mark.posix
def test_a_new_file_follows_the_umask(source):
    ferry("edit", source, "--to", "cpu", "-o", "out.pt", umask=0o027)
    assert mode("out.pt") == 0o640


@pytest.mark.parametrize("dangling", [False, True])
@pytest.mark.posix
def test_a_symlink_is_followed(source, dangling):
    Path("links").mkdir()
    Path("links/last.pt").symlink_to("../real.pt")
    if not dangling:
        Path("real.pt").write_text("old")
    ferry("edit", source, "--to", "cuda:0", "-o", "links/last.pt")
    assert os.readlink("links/last.pt") == "../real.pt"
    assert os.listdir("links") == ["last.pt"]
    assert set(load_tags("real.pt").values()) == {"cuda:0"}


def limit_file_size():
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))


@pytest.mark.posix
def test_running_out_of_space_leaves_the_old_file(source):
    Path("out.pt").write_text("old")
    assert "out.pt" in refused(source, "--to", "cpu", preexec_fn=limit_file_size)
    assert Path("out.pt").read_text() == "old"


def test_damage_found_midway_leaves_the_old_file(source):
    flip_bit(source, "data/5", offset=9_000_000)
    before = source.read_bytes()
    assert "t5" in ferry("edit", source, "--to", "cpu", "--in-place", status=1).stderr
    assert os.listdir() == ["in.pt"]
    assert source.read_bytes() == before


@pytest.mark.parametrize("out", ["absent/out.pt", "folder"])
def test_an_output_that_cannot_be_a_file(source, out):
    Path("folder").mkdir()
    assert out in refused(source, "--to", "cpu", out=out)
    assert os.listdir("folder") == []


def test_safetensors_holds_every_dtype_that_it_defines():
    dtypes = [
        torch.float64,
        torch.float32,
        torch.float16,
        torch.bfloat16,
        torch.float8_e4m3fn,
        torch.float8_e5m2,
    ]
    dtypes += [torch.bool, torch.int8, torch.uint8, torch.int16, torch.uint16, torch.int32, torch.uint32]
    dtypes += [torch.int64, torch.uint64, torch.complex64]
    state = {str(dtype): random_tensor((3,), dtype) for dtype in dtypes} | {'a "é"\n': torch.empty(0, 2)}
    assert_same_values(as_safetensors(save(state, "in.pt", "cuda:3"), "--to", "cpu"), state)


def test_safetensors_gets_the_values_of_views():
    state = {
        "transposed": torch.arange(6.0).reshape(2, 3).t(),
        "stepped": torch.arange(24).reshape(4, 6)[1::2, 2:5],
        "broadcast": torch.arange(3.0).expand(2, 3),
        "element": torch.arange(5.0)[3],
        "channels_last": torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last),
    }
    assert_same_values(as_safetensors(save(state, "in.pt"), "--to", "cpu"), state)


def test_safetensors_gets_little_endian_values():
    source = FIXTURES / "big_endian.pt"
    assert_same_values(as_safetensors(source, "--to", "cpu"), load(source))


def test_safetensors_stores_a_tied_tensor_once_and_says_so():
    weight = torch.rand(100, 10)
    save({"embedding": weight, "head": weight.detach(), "row": weight[3]}, "in.pt")
    assert "head" in ferry("edit", "in.pt", "--to", "cpu", "-o", "out.safetensors").stderr
    assert_same_values(
        safetensors.torch.load_file("out.safetensors"), {"embedding": weight, "row": weight[3]}
    )


def test_safetensors_refuses_other_values_and_points_at_root():
    weights = torch.nn.Linear(2, 3).state_dict()
    save({"epoch": 3, "state_dict": weights}, "in.pt")
    message = refused("in.pt", "--to", "cpu", out="out.safetensors")
    assert "epoch" in message
    assert "--root state_dict" in message
    assert_same_values(as_safetensors("in.pt", "--root", "state_dict"), weights)


UNSTORABLE = {
    "sparse": lambda: torch.eye(2).to_sparse(),
    "quantized": lambda: torch.quantize_per_tensor(torch.ones(2), 0.5, 0, torch.qint8),
    "meta": lambda: torch.empty(2, device="meta"),
    "complex128": lambda: torch.ones(2, dtype=torch.complex128),
}


@pytest.mark.parametrize("kind", UNSTORABLE)
def test_safetensors_never_skips_a_tensor_that_it_cannot_hold(kind):
    save({"w": torch.ones(1), "awkward": UNSTORABLE[kind]()}, "in.pt")
    assert "awkward" in refused("in.pt", "--to", "cpu", out="out.safetensors")
