"""Replays the findings through each fuzz target, and then fuzzes it. Needs only the standard library."""

import argparse
import re
import shutil
import subprocess
import sys
import zipfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from os import cpu_count
from pathlib import Path

HERE = Path(__file__).resolve().parent
SEEDS = HERE / "seeds"
TARGETS = (
    "pickle",
    "zip",
    "torchscript",
    "pt2",
    "legacy",
    "safetensors",
    "index",
    "dcp",
    "nested",
    "archive",
    "folder",
    "selector",
)
LIMITS = ("-max_len=12000", "-rss_limit_mb=2048", "-malloc_limit_mb=1024")


def checkpoints() -> list[Path]:
    files = [*SEEDS.iterdir(), *(HERE.parent / "tests" / "fixtures").iterdir()]
    return sorted(file for file in files if file.is_file() and file.suffix != ".md")


def seeds(target: str) -> Iterator[bytes]:
    own = {
        "index": "index/*.json",
        "dcp": "dcp/.metadata",
        "selector": "selector/*",
        "nested": "nested/*",
        "archive": "archive/*",
        "folder": "folder/*.seed",
    }
    if target in own:
        yield from (file.read_bytes() for file in sorted(SEEDS.glob(own[target])))
        return
    for file in checkpoints():
        if not zipfile.is_zipfile(file):
            if target == {".safetensors": "safetensors", ".pkl": "pickle"}.get(file.suffix, "legacy"):
                yield file.read_bytes()
        elif target in ("torchscript", "pt2"):
            yield from program_records(
                file, {"torchscript": "constants.pkl", "pt2": "archive_format"}[target]
            )
        elif target == "zip":
            yield file.read_bytes()
            yield without_checksums(file.read_bytes())
        elif target == "pickle":
            with zipfile.ZipFile(file) as archive:
                yield from (archive.read(name) for name in archive.namelist() if name.endswith("data.pkl"))


def program_records(file: Path, marker: str) -> Iterator[bytes]:
    """Yields an archive that has the record `marker`, in the form that the targets for programs take."""
    with zipfile.ZipFile(file) as archive:
        records = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    if marker in records:
        parts = (name.encode() + b"\n" + without_checksums(data) for name, data in records.items())
        yield b"\n--record--\n".join(parts)


def without_checksums(archive: bytes) -> bytes:
    """Zeroes the archive's checksums, so that mutated records get past the zip reader."""
    return re.sub(rb"(?s)(PK\x01\x02.{12}).{4}", lambda entry: entry[1] + bytes(4), archive)


def prepare(target: str, folder: Path, fresh: bool) -> None:
    """Fills `folder`/corpus with inputs, and `folder`/files with the files that they name."""
    if fresh:
        shutil.rmtree(folder, ignore_errors=True)
    for name in ("corpus", "files"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds(target)):
        (folder / "corpus" / f"seed-{number}").write_bytes(seed)
    for file in checkpoints() if target == "selector" else SEEDS.glob(f"{target}/*"):
        shutil.copyfile(file, folder / "files" / file.name)


def fuzz(target: str, options: argparse.Namespace) -> bool:
    folder = options.folder.resolve() / target
    prepare(target, folder, fresh=options.seconds is None)
    findings = sorted((HERE / "findings").glob(f"{target}-*"))
    length = [f"-max_total_time={options.seconds}"] if options.seconds else ["-runs=300", "-seed=1"]
    # An input here covers so much code that weighing inputs by entropy would cost more than running them.
    search = [*length, "-entropic=0", f"-dict={HERE / 'words.dict'}", f"-artifact_prefix={folder}/{target}-"]
    # Naming each newly covered function starts a symbolizer, which takes longer than a short run.
    search += ["-print_funcs=0", "../corpus"]
    # The short run's program is not optimised, and shares the cores with the tests.
    timeout = f"-timeout={10 if options.seconds else 120}"
    for arguments in ([findings] if findings else []) + [search]:
        command = [options.program.resolve(), f"--target={target}", *LIMITS, timeout, *arguments]
        done = subprocess.run(command, cwd=folder / "files", capture_output=True, check=False)
        log = done.stderr.decode(errors="replace")
        if done.returncode != 0:
            print(f"{target} failed:", *re.sub(r"(?m)^#\d+\t.*\n", "", log).splitlines()[-60:], sep="\n")
            return False
    print(f"{target}: {len(findings)} findings replayed. {log.splitlines()[-1]}", flush=True)
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="ferry_fuzz")
    parser.add_argument("--target", action="append", choices=TARGETS, help="default: all")
    parser.add_argument(
        "--seconds", type=int, help="per target, growing its corpus; default: a short seeded run"
    )
    parser.add_argument("--jobs", type=int, default=cpu_count())
    parser.add_argument("--folder", type=Path, default=HERE.parent / "build" / "fuzz")
    options = parser.parse_args()
    with ThreadPoolExecutor(options.jobs) as pool:
        passed = list(pool.map(lambda target: fuzz(target, options), options.target or TARGETS))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
