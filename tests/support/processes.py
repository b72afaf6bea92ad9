"""Runs code in a fresh interpreter, for what a process can do only once."""

import os
import subprocess
import sys
import textwrap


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
