"""ferry.save_async: the snapshot, the order, exit and failure."""

import io
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings

import support
import tensorferry as ferry
from support import assert_same, strategies

PATIENCE = 60


class Gate(io.BytesIO):
    """A slow disk: a save to it, and so every later one, stays pending until it opens."""

    def __init__(self):
        super().__init__()
        self.opened = threading.Event()

    def write(self, block):
        assert self.opened.wait(PATIENCE)
        return super().write(block)


@pytest.fixture
def gate():
    gate = Gate()
    future = ferry.save_async(None, gate)
    yield gate.opened
    gate.opened.set()
    future.result(PATIENCE)


def test_later_training_steps_cannot_alter_the_file(gate):
    model = torch.nn.Linear(300, 300)
    optimizer = torch.optim.Adam(model.parameters())

    def step():
        model(torch.randn(2, 300)).sum().backward()
        optimizer.step()

    step()
    state = {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "log": [1],
        "array": np.ones(2**15),
    }
    state["sparse"] = torch.eye(3).to_sparse()
    torch.save(state, "expected.pt")
    future = ferry.save_async(state, "f.pt")
    step()
    state["log"].append(2)
    state["array"] += 1
    state["sparse"].values().zero_()
    model.bias.untyped_storage().resize_(0)
    assert not future.done()
    assert not future.cancel()
    gate.set()
    assert future.result(PATIENCE) is None
    assert_same(support.load("f.pt"), support.load("expected.pt"))


def test_a_pending_save_does_not_keep_the_tensors_alive(gate):
    array = np.ones(1000)
    alive = weakref.ref(array)
    future = ferry.save_async(torch.from_numpy(array), "f.pt")
    del array
    assert alive() is None
    gate.set()
    future.result(PATIENCE)
    assert_same(torch.load("f.pt"), torch.ones(1000, dtype=torch.float64))


@settings(max_examples=20)
@given(strategies.states())
def test_random_state_comes_back_from_torch_load(state):
    ferry.save_async(state, "f.pt").result(PATIENCE)
    torch.save(state, "expected.pt")
    assert_same(torch.load("f.pt"), torch.load("expected.pt"))


def test_drop_map_location_and_safetensors():
    state = {"a": torch.arange(6.0).reshape(2, 3).t(), "lock": threading.Lock()}
    ferry.save_async(state, "f.pt", drop="lock", map_location="cuda:1")
    ferry.save_async(state, "f.safetensors", drop="lock").result(PATIENCE)
    assert support.load_tags("f.pt") == {"a": "cuda:1"}
    assert torch.equal(safetensors.torch.load_file("f.safetensors")["a"], state["a"])


def test_reused_buffers_never_mix_snapshots():
    sizes = [2**20, 5, 2**22, 0, 2**20, 2**22, 2**10, 2**22]
    futures = [ferry.save_async(torch.full((size,), i + 1.0), f"{i}.pt") for i, size in enumerate(sizes)]
    for i, size in enumerate(sizes):
        futures[i].result(PATIENCE)
        assert_same(torch.load(f"{i}.pt"), torch.full((size,), i + 1.0))


def test_a_small_save_does_not_overtake_a_large_one():
    wait([ferry.save_async(torch.ones(2**23), "f.pt"), ferry.save_async("last", "f.pt")], PATIENCE)
    assert torch.load("f.pt") == "last"


def test_save_and_load_wait_for_a_pending_save_of_their_file(gate):
    future = ferry.save_async("first", "f.pt")
    ferry.save("unrelated", "other.pt")
    with ThreadPoolExecutor(2) as pool:
        later = [pool.submit(ferry.save, "last", os.path.abspath("f.pt")), pool.submit(ferry.load, "f.pt")]
        assert not wait(later, 0.1).done
        gate.set()
    future.result(PATIENCE)
    assert later[1].result() in ("first", "last")
    assert torch.load("f.pt") == "last"


def test_a_slow_disk_holds_back_the_third_snapshot(gate):
    ferry.save_async(2, "f.pt")
    with ThreadPoolExecutor(1) as pool:
        third = pool.submit(ferry.save_async, 3, "f.pt")
        assert not wait([third], 0.1).done
        gate.set()
    third.result().result(PATIENCE)
    assert torch.load("f.pt") == 3


def test_a_relative_path_is_fixed_at_the_call(gate):
    future = ferry.save_async(1, "f.pt")
    os.mkdir("elsewhere")
    os.chdir("elsewhere")
    gate.set()
    future.result(PATIENCE)
    assert torch.load("../f.pt") == 1


def test_a_failure_is_raised_and_logged_and_spares_later_saves(caplog):
    failed, later = ferry.save_async(1, "absent/f.pt"), ferry.save_async(2, "f.pt")
    with pytest.raises(FileNotFoundError, match="absent"):
        failed.result(PATIENCE)
    later.result(PATIENCE)
    assert [(record.name, record.levelname) for record in caplog.records] == [("tensorferry", "ERROR")]
    assert "absent/f.pt" in caplog.text
    assert torch.load("f.pt") == 2


def test_what_cannot_be_pickled_fails_at_the_call():
    with pytest.raises(TypeError, match="drop='lock'"):
        ferry.save_async({"lock": threading.Lock()}, "f.pt")
    ferry.save_async(1, "f.pt").result(PATIENCE)
    assert torch.load("f.pt") == 1


def test_a_signal_handler_may_save_during_a_save():
    class Preempted:
        def __reduce__(self):
            signal.raise_signal(signal.SIGUSR1)
            return int, ()

    before = signal.signal(signal.SIGUSR1, lambda *_: ferry.save_async(1, "rescue.pt").result(PATIENCE))
    try:
        ferry.save_async(Preempted(), "f.pt").result(PATIENCE)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert [support.load("rescue.pt"), support.load("f.pt")] == [1, 0]


def test_a_forked_child_does_not_wait_for_its_parents_saves(gate):
    child = multiprocessing.get_context("fork").Process(
        target=ferry.save_async, args=(1, "f.pt"), daemon=True
    )
    child.start()
    child.join(PATIENCE / 2)
    assert child.exitcode == 0
    assert torch.load("f.pt") == 1


AT_EXIT = """
import atexit, io, threading, torch, tensorferry as ferry

class AfterExit(io.BytesIO):
    def write(self, block):
        threading.main_thread().join()
        return super().write(block)

atexit.register(ferry.save_async, "from atexit", "late.pt")
atexit.register(ferry.save_async, 1, "absent/late.pt")
ferry.save_async(None, AfterExit())
ferry.save_async(torch.ones(2**20), "pending.pt")
raise SystemExit(3)
"""


def test_saves_finish_at_exit_and_failures_reach_stderr():
    done = subprocess.run([sys.executable, "-c", AT_EXIT], capture_output=True, text=True, timeout=120)
    assert done.returncode == 3, done.stderr
    assert "absent/late.pt failed" in done.stderr
    assert_same(torch.load("pending.pt"), torch.ones(2**20))
    assert torch.load("late.pt") == "from atexit"
