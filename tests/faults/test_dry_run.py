"""A dry run refuses the targets that the real run refuses, in the same words, and changes nothing."""

import os
import socket
import subprocess
from pathlib import Path

import pytest
import torch

from support.faults import HARDSHIPS, NO_NAMESPACES, obey_permissions

# Each case has shell commands that prepare it, the output with any redirection, and a part of the message.
REFUSED = {
    "read-only file": ("echo old >out/a.pt; chmod 444 out/a.pt", "out/a.pt", "Permission denied"),
    "link to a read-only file": (">out/a.pt; chmod 444 out/a.pt; ln -s out/a.pt b.pt", "b.pt", "denied"),
    "read-only folder": ("chmod 555 out", "out/a.pt", "Permission denied"),
    "writable file in a read-only folder": (">out/a.pt; chmod 555 out", "out/a.pt", "Permission denied"),
    "dangling link into a read-only folder": ("chmod 555 out; ln -s out/a.pt b.pt", "b.pt", "denied"),
    "folder that cannot be entered": ("chmod 666 out", "out/a.pt", "Permission denied"),
    "read-only pipe": ("mkfifo -m 444 out/pipe", "out/pipe", "Permission denied"),
    "symlink loop": ("ln -s a.pt out/a.pt", "out/a.pt", "symbolic links"),
    "dangling link into a missing folder": ("ln -s gone/a.pt out/a.pt", "out/a.pt", "No such file"),
    "missing folder": ("", "gone/a.pt", "No such file"),
    "file in place of a folder": (">out/file", "out/file/a.pt", "Not a directory"),
    "folder": ("", "out", "Is a directory"),
    "name that is too long": ("", f"out/{'x' * 256}", "too long"),
    "socket": ("", "socket", "No such device"),
    "descriptor that holds data": ("echo old >out/a.pt", "/dev/fd/3 3>>out/a.pt", "holds data"),
    "standard output that holds data": ("echo old >out/a.pt", "/dev/stdout >>out/a.pt", "holds data"),
    "link to such a descriptor": ("echo old >out/a.pt; ln -s /dev/fd fd", "fd/3 3>>out/a.pt", "holds data"),
    "the shell's descriptor": ("echo old >out/a.pt", "/proc/$$/fd/3 3>>out/a.pt; exit $?", "holds data"),
    "closed descriptor": ("", "/dev/fd/9", "/dev/fd/9"),
}

INDEX = "out/pytorch_model.bin.index.json"

ACCEPTED = {
    "new file": ("", "out/a.pt"),
    "old file": ("echo old >out/a.pt", "out/a.pt"),
    "dangling link": ("ln -s out/a.pt b.pt", "b.pt"),
    "link in a read-only folder": ("mkdir links; ln -s ../out/a.pt links/b; chmod 555 links", "links/b"),
    "folder that cannot be listed": ("echo old >out/a.pt; chmod 333 out", "out/a.pt"),
    "empty descriptor": (">out/a.pt", "/dev/fd/3 3>>out/a.pt"),
}


@pytest.fixture(autouse=True)
def _input_and_folder():
    torch.save(torch.ones(600_000), "in.pt")  # This is more than the hardships leave room for.
    os.mkdir("out")
    yield
    os.chmod("out", 0o755)


def edit(options, restrict=obey_permissions, command="edit in.pt --to cpu"):
    done = subprocess.run(
        f"ferry {command} {options}",
        shell=True,
        capture_output=True,
        text=True,
        preexec_fn=restrict,
        timeout=60,
        check=False,
    )
    if done.returncode == NO_NAMESPACES:
        pytest.skip("needs user namespaces")
    return done


def listing():
    """A folder's time shows even a file that was created and removed again."""
    return subprocess.run(["ls", "-laR", "--full-time"], capture_output=True, check=False).stdout


@pytest.mark.parametrize("case", REFUSED)
def test_a_target_that_is_refused(case):
    setup, target, words = REFUSED[case]
    subprocess.run(setup, shell=True, check=True)
    with socket.socket(socket.AF_UNIX) as server:
        server.bind("socket")
    before = listing()
    dry = edit(f"--dry-run -o {target}")
    assert listing() == before
    real = edit(f"-o {target}")
    assert (real.returncode, dry.returncode) == (1, 1)
    assert words in real.stderr
    assert dry.stderr == real.stderr or ("$$" in target and words in dry.stderr)  # Each shell has its own id.


@pytest.mark.parametrize("hardship", HARDSHIPS)
def test_a_target_that_cannot_take_the_output(hardship):
    dry, real = (edit(f"{option} -o out/a.pt", HARDSHIPS[hardship]) for option in ("--dry-run", ""))
    assert (dry.returncode, dry.stderr) == (1, real.stderr)
    assert "out/a.pt" in dry.stderr


@pytest.mark.parametrize("case", ACCEPTED)
def test_a_target_that_is_accepted(case):
    setup, target = ACCEPTED[case]
    subprocess.run(setup, shell=True, check=True)
    before = listing()
    assert edit(f"--dry-run -o {target}").returncode == 0
    assert listing() == before
    assert edit(f"-o {target}").returncode == 0
    assert torch.load("out/a.pt").equal(torch.ones(600_000))


def test_a_dry_run_does_not_wait_for_the_reader_of_a_pipe():
    os.mkfifo("out/pipe")
    assert edit("--dry-run -o out/pipe").returncode == 0
    assert Path("out/pipe").is_fifo()


@pytest.mark.parametrize(
    ("setup", "target", "restrict", "words"),
    [
        ("chmod 555 out", "out", obey_permissions, "Permission denied"),
        ("chmod 555 out", "out/new/folder", obey_permissions, "Permission denied"),
        (f">{INDEX}; chmod 444 {INDEX}", "out", obey_permissions, "Permission denied"),
        (f"ln -s elsewhere {INDEX}", "out", obey_permissions, "is a symlink"),
        (">out/file", "out/file/folder", obey_permissions, "Not a directory"),
        ("", "out", HARDSHIPS["full disk"], "No space"),  # There is room for any one shard, but not for all.
    ],
)
def test_a_folder_that_cannot_take_the_shards(setup, target, restrict, words):
    torch.save({key: torch.ones(100_000) for key in "abcdef"}, "in.pt")
    subprocess.run(setup, shell=True, check=True)
    for option in ("--dry-run", ""):
        done = edit(f"{target} --max-shard-size 400KB {option}", restrict, "convert in.pt")
        assert done.returncode == (2 if words == "is a symlink" else 1)
        assert words in done.stderr
