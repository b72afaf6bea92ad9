"""Times `ferry convert` as a whole process, against the Python process that does the same."""

import os
import pickle
import shutil
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import data
from harness import MIB, Command, Job, Memory, peak_anonymous_memory, processes

HEAP_LIMIT = 128 * MIB

# tensorferry flushes its output to disk, so the peers are made to do the same.
LOAD = "import os, sys, torch; state = torch.load(sys.argv[1], map_location='cpu'); "
SYNC = "; os.fsync(os.open(sys.argv[2], os.O_RDONLY))"
TO_SAFETENSORS = LOAD + "import safetensors.torch; safetensors.torch.save_file(state, sys.argv[2])" + SYNC
TO_BFLOAT16 = LOAD + "torch.save({k: v.bfloat16() for k, v in state.items()}, sys.argv[2])" + SYNC
MERGE = (
    "import os, sys; from torch.distributed.checkpoint.format_utils import dcp_to_torch_save; "
    "dcp_to_torch_save(sys.argv[1], sys.argv[2])" + SYNC
)

# This script saves one of two ranks. It cuts each matrix in two, alternating between rows and columns.
RANK = """
import sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor, Shard, init_device_mesh
source, folder, rank = sys.argv[1], sys.argv[2], int(sys.argv[3])
dist.init_process_group("gloo", f"file://{folder}.store", rank=rank, world_size=2)
mesh, state = init_device_mesh("cpu", (2,)), torch.load(source, map_location="cpu", mmap=True)
for number, (key, tensor) in enumerate(state.items()):
    dim = number // 2 % tensor.dim()
    state[key] = DTensor.from_local(tensor.chunk(2, dim)[rank].clone(), mesh, [Shard(dim)])
dcp.save(state, checkpoint_id=folder)
dist.destroy_process_group()
"""


def two_ranks(source: Path) -> Path:
    folder = source.with_name(f"{source.stem}.dcp")
    if not (folder / ".metadata").exists():
        shutil.rmtree(folder, ignore_errors=True)
        Path(f"{folder}.store").unlink(missing_ok=True)
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
        ranks = [
            subprocess.Popen([sys.executable, "-c", RANK, source, folder, str(rank)], env=environment)
            for rank in range(2)
        ]
        if any([rank.wait() for rank in ranks]):  # noqa: C419
            raise RuntimeError(f"could not write {folder}")
        os.sync()
    return folder


def jobs(folder: Path) -> Iterator[Job]:
    large = data.large(folder)
    cases: tuple[tuple[str, Path, str, list[str], str, str, int], ...] = (
        ("L to safetensors", large, "out.safetensors", [], "load, save_file", TO_SAFETENSORS, 8),
        ("L cast to bfloat16", large, "out.pt", ["--cast", "bf16"], "load, cast, save", TO_BFLOAT16, 8),
        ("two ranks of L merged", two_ranks(large), "out.pt", [], "dcp_to_torch_save", MERGE, 4),
    )
    for name, source, output, edits, peer, script, target in cases:
        out = folder / output
        ours: Command = ["ferry", "convert", source, out, *edits]
        yield Job(
            processes(f"ferry convert, {name}", ours, output=out),
            processes(peer, [sys.executable, "-c", script, source, out], output=out),
            target,
            Memory(partial(peak_anonymous_memory, ours, out), HEAP_LIMIT),
        )

    # skorch keeps a module like this. The peer is the edit of the same file on its own.
    nested, out = large.with_name("nested.pkl"), folder / "out.pkl"
    if not nested.exists():
        nested.write_bytes(pickle.dumps({"module_": large.read_bytes()}))
    edit: Command = ["ferry", "edit", nested, "--to", "cuda:1", "--format", "pickle", "-o", out]
    yield Job(
        processes("ferry edit, L within a pickle", edit, output=out),
        processes("ferry edit L", ["ferry", "edit", large, "--to", "cuda:1", "-o", out], output=out),
        target=None,
        memory=Memory(partial(peak_anonymous_memory, edit, out), HEAP_LIMIT),
    )

    # These jobs discard their output, so they measure memory at ten times the size without waiting for the
    # disk.
    for name, edits in (("to safetensors", ["--format", "safetensors"]), ("cast", ["--cast", "bf16"])):
        huge: Command = ["ferry", "convert", data.huge(folder), os.devnull, *edits]
        tenth: Command = ["ferry", "convert", large, os.devnull, *edits]
        yield Job(
            processes(f"ferry convert, XL {name}, unwritten", huge),
            processes("L ten times", *[tenth] * 10),
            target=None,
            memory=Memory(partial(peak_anonymous_memory, huge), HEAP_LIMIT),
        )
