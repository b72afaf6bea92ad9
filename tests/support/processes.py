"""Runs code in a fresh interpreter, for what a process can do only once."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path


def run_python(code, **environment):
    """Returns what it prints. It has to end well."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env=os.environ | {name: str(value) for name, value in environment.items()},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def run_two_ranks(script, folder):
    """Runs `script RANK` twice at once in `folder`, where the two can find each other through gloo."""
    paths = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [subprocess.Popen([sys.executable, script, rank], cwd=folder, env=environment) for rank in "01"]
    try:
        assert [rank.wait(240) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def build_fault_library(folder):
    """Compiles tests/faults/inject.cpp for LD_PRELOAD, and returns the library's path."""
    source, library = Path(__file__).parents[1] / "faults/inject.cpp", folder / "inject.so"
    subprocess.run(["c++", "-std=c++20", "-shared", "-fPIC", source, "-o", library, "-ldl"], check=True)
    return library


def held_memory():
    """The bytes of this process that the system could take back only by swapping."""
    fields = dict(re.findall(r"(\w+): +(\d+) kB", Path("/proc/self/smaps_rollup").read_text()))
    return 1024 * (int(fields["Anonymous"]) - int(fields["LazyFree"]))
