"""Times the commands that read every value, against `ferry verify`, which only computes the checksums."""

import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import data
from harness import MIB, Command, Contender, Job, Memory, peak_anonymous_memory, processes, set_cache

EXAMPLE = Path(__file__).resolve().parents[2] / "examples/model.ckpt"


def jobs(folder: Path) -> Iterator[Job]:
    large, halved = data.large(folder), folder / "L-bfloat16.pt"
    if not halved.exists():
        processes("", ["ferry", "edit", large, "--cast", "bfloat16", "-o", halved]).run()
    for source, name in ((large, "L"), (halved, "L as bfloat16")):
        set_cache(source, cold=False)
        for verb, option in (("check", "--finite"), ("ls", "--stats")):
            command: Command = ["ferry", verb, source, option]
            yield Job(
                processes(f"ferry {verb} {option}, {name}", command),
                processes("ferry verify", ["ferry", "verify", source]),
                target=1 / 1.5,
                memory=Memory(partial(peak_anonymous_memory, command), limit=64 * MIB),
            )

    many = folder / "thousand"
    many.mkdir(exist_ok=True)
    for number in range(1000):
        shutil.copyfile(EXAMPLE, many / f"{number}.ckpt")
    rules = ["--only", "cuda", "--only", "cpu", "--finite", "--weights-only"]
    yield Job(
        processes("ferry check, 1,000 small files", ["ferry", "check", many, *rules]),
        Contender("the limit of two seconds", lambda: 2),
        target=1,
    )
