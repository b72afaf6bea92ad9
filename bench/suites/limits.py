"""Times how soon input beyond each limit is refused. The inputs are those of the tests."""

import runpy
import subprocess
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from harness import Contender, Job, call

INPUTS = Path(__file__).resolve().parents[2] / "tests" / "support" / "beyond_limits.py"
ALLOWANCE = Contender("the second allowed", lambda: 1.0)


def refuse(file: Path) -> None:
    done = subprocess.run(["ferry", "ls", file], capture_output=True, text=True, check=False)
    if "is beyond a limit" not in done.stderr:
        raise RuntimeError(f"{file} was not refused for a limit: {done.stderr}")


def jobs(folder: Path) -> Iterator[Job]:
    file = folder / "beyond.pt"
    for name, write in runpy.run_path(str(INPUTS))["BEYOND_LIMITS"].items():
        write(file)
        yield Job(call(f"refusing: {name}", partial(refuse, file)), ALLOWANCE, target=1)
        file.unlink()
