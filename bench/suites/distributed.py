"""Times `tensorferry.distributed` on two gloo ranks that hold L under FSDP2, against PyTorch's own ways."""

import multiprocessing
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING

import data
from harness import MIB, Contender, Job, Memory

if TYPE_CHECKING:
    import torch

RANKS = 2
ADDED_MEMORY = 128 * MIB


def jobs(folder: Path) -> Iterator[Job]:
    large = data.large(folder)
    ranks = _Ranks(large, folder / "distributed")

    def job(ours: str, peer: str, target: float) -> Job:
        first, second = (Contender(name, partial(ranks.seconds, name)) for name in (ours, peer))
        return Job(first, second, target, Memory(partial(ranks.added_memory, ours), ADDED_MEMORY))

    try:
        yield job("distributed.save L", "dcp.save", 1)
        yield job("distributed.save L", "gather, torch.save", 2)
        for ours in ("distributed.load L", "load_into L, sharded"):
            yield job(ours, "set_model_state_dict", 2)
            read, share = ranks.bytes_read(ours), large.stat().st_size / RANKS
            if read > 1.1 * share:
                raise RuntimeError(f"{ours} reads {read / share:.2f}x a rank's share, not 1.1x at most")
    finally:
        ranks.close()


class _Ranks:
    """The processes keep their model between jobs, as those of a training run do."""

    def __init__(self, source: Path, scratch: Path) -> None:
        shutil.rmtree(scratch, ignore_errors=True)
        (scratch / "out").mkdir(parents=True)
        context, self._scratch = multiprocessing.get_context("spawn"), scratch
        self._pipes, self._processes = [], []
        for rank in range(RANKS):
            own, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, source, scratch, theirs), daemon=True)
            process.start()
            theirs.close()
            self._pipes.append(own)
            self._processes.append(process)

    def seconds(self, name: str, meanwhile: Callable[[], None] | None = None) -> float:
        """Returns the time of the slowest rank. The output is removed outside the timing."""
        for pipe in self._pipes:
            pipe.send(name)
        while meanwhile is not None and not self._pipes[0].poll(0.002):
            meanwhile()
        seconds: float = max(pipe.recv() for pipe in self._pipes)
        shutil.rmtree(self._scratch / "out")
        (self._scratch / "out").mkdir()
        os.sync()
        return seconds

    def added_memory(self, name: str) -> int:
        """Returns the most anonymous memory that a rank has added to what it had just before."""
        samples = [self._counters("status", "RssAnon")]
        self.seconds(name, lambda: samples.append(self._counters("status", "RssAnon")))
        kib: int = max(max(series) - series[0] for series in zip(*samples, strict=True))
        return 1024 * kib

    def bytes_read(self, name: str) -> int:
        self.seconds(name)  # This does the imports, which read too.
        before = self._counters("io", "rchar")
        self.seconds(name)
        return max(now - then for now, then in zip(self._counters("io", "rchar"), before, strict=True))

    def _counters(self, file: str, field: str) -> list[int]:
        texts = (Path(f"/proc/{process.pid}/{file}").read_text() for process in self._processes)
        return [int(re.findall(rf"{field}:\s+(\d+)", text)[0]) for text in texts]

    def close(self) -> None:
        for process in self._processes:
            process.kill()
            process.join()
        shutil.rmtree(self._scratch)


def _serve(rank: int, source: Path, scratch: Path, pipe: Connection) -> None:
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}  # torchrun sets the second too.
    import torch
    import torch.distributed as dist
    import torch.distributed.checkpoint.state_dict as state_dicts
    from torch.distributed.checkpoint.state_dict_saver import save as dcp_save

    import tensorferry as ferry
    import tensorferry.distributed

    dist.init_process_group("gloo", f"file://{scratch}/store", rank=rank, world_size=RANKS)
    model, out = _sharded_model(source), scratch / "out"
    tensorferry.distributed.load(model, source)

    def gather_and_save() -> None:
        options = state_dicts.StateDictOptions(full_state_dict=True, cpu_offload=True)
        whole = state_dicts.get_model_state_dict(model, options=options)
        if rank == 0:
            with open(out / "whole.pt", "wb") as file:
                torch.save(whole, file)
                file.flush()
                os.fsync(file.fileno())  # The other two ways of saving flush their output too.

    def broadcast() -> None:
        whole = torch.load(source, map_location="cpu", mmap=True) if rank == 0 else {}
        options = state_dicts.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        state_dicts.set_model_state_dict(model, whole, options=options)

    work: dict[str, Callable[[], object]] = {
        "distributed.save L": lambda: tensorferry.distributed.save(model, out / "whole.pt"),
        "dcp.save": lambda: dcp_save(model.state_dict(), checkpoint_id=out),
        "gather, torch.save": gather_and_save,
        "distributed.load L": lambda: tensorferry.distributed.load(model, source),
        "load_into L, sharded": lambda: ferry.load_into(model, source),
        "set_model_state_dict": broadcast,
    }
    while name := pipe.recv():
        dist.barrier()
        start = time.perf_counter()
        work[name]()
        pipe.send(time.perf_counter() - start)


def _sharded_model(source: Path) -> "torch.nn.Module":
    """Returns a module on meta whose parameters have the file's keys, each sharded by rows."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = data.module_for(source, "meta")
    fully_shard(model, mesh=init_device_mesh("cpu", (RANKS,)))
    return model
