"""Times the `ferry` command, as a whole process, against what people would run in its place."""

import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import data
from harness import MIB, Command, Job, Memory, peak_anonymous_memory, processes

# The peer only loads, while `ferry ls` also formats and prints every row.
LOAD_META = "import sys, torch; torch.load(sys.argv[1], map_location='meta')"
LOAD_AND_SAVE = "import sys, torch; torch.save(torch.load(sys.argv[1], map_location='cpu'), sys.argv[2])"


def jobs(folder: Path) -> Iterator[Job]:
    large, many, out = data.large(folder), data.many(folder), folder / "out.pt"

    for source, target in ((large, 100), (many, 25)):
        yield Job(
            processes(f"ferry ls {source.stem}", ["ferry", "ls", source]),
            processes("torch.load to meta", [sys.executable, "-c", LOAD_META, source]),
            target,
        )

    edit: Command = ["ferry", "edit", large, "--to", "cpu", "-o", out]
    yield Job(
        processes("ferry edit L", edit, output=out),
        processes("cp, then sync", ["cp", large, out], ["sync", out], output=out),
        target=1,
        memory=Memory(partial(peak_anonymous_memory, edit, out), limit=64 * MIB),
    )

    edit = ["ferry", "edit", many, "--to", "cpu", "-o", out]
    yield Job(
        processes("ferry edit M", edit, output=out),
        processes("torch.load and torch.save", [sys.executable, "-c", LOAD_AND_SAVE, many, out], output=out),
        target=15,
        memory=Memory(partial(peak_anonymous_memory, edit, out)),
    )
