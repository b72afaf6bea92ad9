"""Times `ferry edit` on programs, against the same edit of a checkpoint with the same tensors."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import data
from harness import MIB, Command, Job, Memory, peak_anonymous_memory, processes


def jobs(folder: Path) -> Iterator[Job]:
    for name, ending in (("TorchScript", ".pt"), ("pt2", ".pt2")):
        out = folder / f"out{ending}"
        ours: Command = ["ferry", "edit", data.large_program(folder, ending), "--to", "cuda:0", "-o", out]
        plain: Command = ["ferry", "edit", data.large(folder), "--to", "cuda:0", "-o", folder / "out.pt"]
        yield Job(
            processes(f"ferry edit, L as {name}", ours, output=out),
            processes("ferry edit, L", plain, output=folder / "out.pt"),
            target=None,
            memory=Memory(partial(peak_anonymous_memory, ours, out), 128 * MIB),
        )
