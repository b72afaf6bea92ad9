"""The build under test has the expected implementation of src/os, and that keeps the layer's promises."""

import mmap
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import tensorferry as ferry
from support.faults import PORTABLE_OS, WRITERS, Job

LINUX_ONLY = {"fallocate", "getxattr", "ioctl", "madvise", "sched_getaffinity", "statfs", "syncfs"}


@pytest.mark.parametrize("writer", WRITERS)
def test_each_writer_takes_the_steps_of_the_expected_implementation(run, writer):
    torch.save({"large": torch.ones(2_200_000)}, "in.pt")
    outcome = run(Job(writer, "in.pt", "out", {"FAULT": "none"}))
    assert outcome.status == 0, outcome.log
    particular = {"renameat"} if PORTABLE_OS else {"fallocate", "linkat"}
    if writer == "PyTorch's writer":  # Its size is not known beforehand.
        particular -= {"fallocate"}
    assert set(outcome.steps) == {"pwrite", "fsync", *particular}


@pytest.mark.parametrize(
    "binary", [shutil.which("ferry"), ferry._core.__file__], ids=["command", "extension"]
)
def test_only_the_linux_build_imports_linux_functions(binary):
    symbols = subprocess.check_output(["nm", "--dynamic", "--undefined-only", binary], text=True)
    imported = {word.partition("@")[0] for word in symbols.split()}
    assert "pread" in imported
    assert bool(imported & LINUX_ONLY) != PORTABLE_OS


def test_a_shared_mapping_writes_through_a_symlink():
    torch.save(torch.zeros(1000), "in.pt")
    os.symlink("in.pt", "link.pt")
    with torch.serialization.set_default_mmap_options(mmap.MAP_SHARED):
        ferry.load("link.pt", mmap=True).add_(1)
    assert torch.load("in.pt").equal(torch.ones(1000))


def test_background_saves_stay_whole_when_their_buffer_is_given_back_and_reused():
    for value in (1.0, 2.0, 3.0):
        state = torch.full((1_000_001,), value)
        ferry.save_async(state, "out.pt").result()
        assert torch.load("out.pt").equal(state)


def convert_from_a_pipe(temporary):
    torch.save(torch.ones(3), "in.pt")
    return subprocess.run(
        ["ferry", "convert", "-", "out.pt"],
        input=Path("in.pt").read_bytes(),
        env={**os.environ, "TMPDIR": temporary},
        capture_output=True,
        check=False,
    )


def test_a_pipe_is_copied_to_the_temporary_folder_and_leaves_nothing_there():
    os.mkdir("temporary")
    assert convert_from_a_pipe("temporary").returncode == 0
    assert torch.load("out.pt").equal(torch.ones(3))
    assert os.listdir("temporary") == []


@pytest.mark.parametrize("temporary", ["missing", "in.pt"])
def test_an_unusable_temporary_folder_is_named(temporary):
    done = convert_from_a_pipe(temporary)
    assert done.returncode == 1
    assert f'copy of /dev/stdin, with TMPDIR set to "{temporary}"' in done.stderr.decode()
    assert "Set TMPDIR to a folder that exists" in done.stderr.decode()
    assert convert_from_a_pipe(".").returncode == 0
