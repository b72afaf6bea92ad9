"""`load` and `save` work from several threads at once, and in children that are forked meanwhile."""

import gc
import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tensorferry as ferry

SIZE = 3_000_000  # This is enough for the engine to start threads of its own.


def filled(value):
    return {"value": value, "large": torch.frombuffer(bytearray([value]) * SIZE * 3, dtype=torch.uint8)}


def assert_whole(state):
    assert state["large"].numpy().tobytes() == bytes([state["value"]]) * SIZE * 3


def save_and_load(value):
    """Every caller also replaces, and reads, the one file that all share."""
    ferry.save(filled(value), "shared.pt", durable=False)
    ferry.save_async(filled(value), f"{value}.pt").result()
    own = ferry.load(f"{value}.pt")
    assert own["value"] == value
    assert_whole(own)
    assert_whole(ferry.load("shared.pt"))
    assert_whole(ferry.load("shared.pt", mmap=True))


def test_threads():
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(save_and_load, range(12)))
    assert gc.isenabled()


def work_as_a_child(value):
    save_and_load(value)
    assert gc.isenabled()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_while_other_threads_load_and_save():
    over = threading.Event()
    ferry.save([torch.ones(1) for _ in range(3000)], "many.pt")
    save_and_load(0)

    def keep_busy(work):
        while not over.is_set():
            work()

    with ThreadPoolExecutor(2) as pool:
        busy = [
            pool.submit(keep_busy, work) for work in (lambda: save_and_load(0), lambda: ferry.load("many.pt"))
        ]
        try:
            for value in range(1, 13):
                child = multiprocessing.get_context("fork").Process(target=work_as_a_child, args=(value,))
                child.start()
                child.join(60)
                child.kill()
                assert child.exitcode == 0
        finally:
            over.set()
    assert [thread.result() for thread in busy] == [None, None]
