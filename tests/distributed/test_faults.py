"""A rank is killed, or fails, at each step of a save. The file is whole throughout, and no rank hangs."""

import errno
import itertools
import os
import signal
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import tensorferry as ferry
from support.ranks import on_ranks
from support.sharding import assert_equal, numbered, on_first, read_with_checksums, sharded
from tensorferry.distributed import save

# Part of each shard of the first bypasses the page cache.
WHOLE = {"large": numbered(300_000), "step": 3}


def inject(fault, step):
    """Makes the preloaded library strike at that call from now on, of those that change a file."""
    log = Path("../steps")
    earlier = log.read_text().count("<step") if "FAULT" in os.environ else 0
    if "FAULT" not in os.environ:
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    os.environ.update(FAULT=fault, FAULT_STEP=str(earlier + step))


def die_before_collective(step):
    calls = itertools.count(1)

    def watch(collective):
        def watched(*arguments):
            if next(calls) == step:
                os.kill(os.getpid(), signal.SIGKILL)
            collective(*arguments)

        return watched

    dist.gather_object = watch(dist.gather_object)
    dist.broadcast_object_list = watch(dist.broadcast_object_list)


def saving():
    """Returns the error, if there is one."""
    try:
        save(WHOLE | {"large": sharded(WHOLE["large"])}, "run.pt")
    except (ferry.Error, OSError) as error:
        return error
    return None


def is_old():
    """Otherwise it is the whole new file. Either way nothing is left beside it."""
    assert os.listdir() == ["run.pt"]
    if Path("run.pt").read_bytes() == b"old":
        return True
    assert_equal(read_with_checksums("run.pt"), WHOLE)
    return False


def killed(rank, victim, moment, step):
    if rank == victim:
        inject("kill", step) if moment == "a system call" else die_before_collective(step)
    return saving()


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("moment", ["a system call", "a collective"])
def test_a_rank_that_is_killed_at_each_step_loses_nothing(outcomes, victim, moment):
    os.mkdir("out")
    os.chdir("out")
    kept_old = []
    for step in itertools.count(1):
        Path("run.pt").write_bytes(b"old")
        ended = outcomes(2, killed, victim=victim, moment=moment, step=step)
        survivor = ended[1 - victim]
        assert survivor.status == 0, survivor.traceback
        kept_old.append(is_old())
        assert not kept_old[-1] or "lost contact" in str(survivor.result)
        if ended[victim].status != -signal.SIGKILL:
            break
    assert [(one.status, one.result) for one in ended] == [(0, None)] * 2
    assert kept_old == sorted(kept_old, reverse=True)
    assert 4 <= sum(kept_old) < len(kept_old)


@pytest.mark.parametrize("victim", [0, 1])
@on_ranks(2)
def test_a_full_disk_at_each_step_is_raised_on_every_rank(rank, victim):
    os.makedirs("out", exist_ok=True)
    os.chdir("out")
    for step in itertools.count(1):
        on_first(lambda: Path("run.pt").write_bytes(b"old"))
        if rank == victim:
            inject("ENOSPC", step)
        error = saving()
        dist.barrier()
        if error is None:
            break
        assert error.errno == errno.ENOSPC
        assert (f"On rank {victim}" in str(error)) == (rank != victim)
        assert is_old() or "is written but may not survive" in str(error)
    assert step > 4
    assert not is_old()


@on_ranks(3, timeout=3)
def test_ranks_do_not_wait_for_ever_for_one_that_never_calls(rank):
    if rank == 2:
        while len(os.listdir()) < 2:
            time.sleep(0.05)
        return
    try:
        with pytest.raises(ferry.Error, match=f"Rank {rank} lost contact"):
            save({"step": 1}, "run.pt")
        assert not os.path.exists("run.pt")
    finally:
        torch.save(None, f"done{rank}")
