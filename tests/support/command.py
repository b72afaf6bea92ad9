"""Runs the `ferry` that is on PATH, as a user would."""

import json
import os
import shlex
import subprocess


def ferry(*args, status=0, **options):
    """Returns the finished process, with text output. `options` go to subprocess.run."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "timeout": 120, **options}
    done = subprocess.run(["ferry", *map(str, args)], check=False, **options)
    assert done.returncode == status, f"{done.args} gave {done.returncode}, not {status}:\n{done.stderr}"
    return done


def listing(file, *args):
    """The rows of `ferry ls --json`, by path."""
    rows = json.loads(ferry("ls", file, *args, "--json").stdout)["tensors"]
    by_path = {row["path"]: row for row in rows}
    assert len(by_path) == len(rows), "two tensors print the same path"
    return by_path


def paths(file, *args):
    """The paths that `ferry ls` lists, in its order."""
    return list(listing(file, *args))


def edited(file, *args):
    """Runs `ferry edit` into out.pt, and returns that name."""
    ferry("edit", file, *args, "-o", "out.pt")
    return "out.pt"


def refused(file, *args, status=1, out="out.pt", **options):
    """Runs a `ferry edit` that must fail and leave the folder as it was, and returns its message."""
    before = sorted(os.listdir())
    done = ferry("edit", file, *args, "-o", out, status=status, **options)
    assert sorted(os.listdir()) == before
    return done.stderr


def advised(message, after):
    """The options that a message offers after the words `after`, as a shell would split them."""
    line = next(line for line in message.splitlines() if after in line)
    return shlex.split(line.partition(after)[2].partition(" (")[0])
