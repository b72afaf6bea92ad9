"""A signal handler can always save, and a forked child holds nothing that its parent writes."""

import contextlib
import fcntl
import io
import itertools
import os
import sys
import threading

import pytest
import torch

import tensorferry as ferry
from tensorferry._io import pending

PATIENCE = 30
BOOKKEEPING = ("background.py", "pending.py", "latch.py", "threading.py", "futures/_base.py")


def interrupted(call, step, handler):
    """Runs `call`, and `handler` before its `step`th bytecode. Returns False if it has fewer."""
    steps = itertools.count(1)
    handled = []

    def trace(frame, event, _):
        if not frame.f_code.co_filename.endswith(BOOKKEEPING):
            return None
        frame.f_trace_opcodes = True
        if event == "opcode" and next(steps) == step:
            handled.append(True)
            handler()
        return trace

    sys.settrace(trace)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            call()
    finally:
        sys.settrace(None)
    return bool(handled)


@pytest.mark.parametrize("handler", ["saves", "saves in the background", "raises"])
def test_an_emergency_save_works_after_a_signal_at_any_instant(handler):
    target, steps = io.BytesIO(), []

    def rescue():
        if handler == "saves in the background":
            ferry.save_async("rescue", target).result()
        else:
            ferry.save("rescue", target)
        assert b"rescue" in target.getvalue()

    def stop():
        raise KeyboardInterrupt

    def at_every_step():
        for step in itertools.count(1):
            target.seek(0)
            target.truncate()
            ferry.save_async("earlier", target)
            if not interrupted(
                lambda: ferry.save_async("state", target), step, stop if handler == "raises" else rescue
            ):
                return steps.append(step)
            if handler == "raises":
                rescue()
            pending.wait_for_all()

    ferry.save_async(0, target).result()
    thread = threading.Thread(target=at_every_step, daemon=True)  # A hang then fails only this test.
    thread.start()
    thread.join(2 * PATIENCE)
    assert steps and steps[0] > 100  # noqa: PT018


@contextlib.contextmanager
def idle_child():
    """Forks, as a DataLoader does, and yields the child's id once it runs."""
    ready, stop = os.pipe(), os.pipe()
    if (child := os.fork()) == 0:
        os.write(ready[1], b".")
        os.read(stop[0], 1)
        os._exit(0)
    try:
        os.read(ready[0], 1)
        yield child
    finally:
        os.write(stop[1], b".")
        os.waitpid(child, 0)
        for descriptor in (*ready, *stop):
            os.close(descriptor)


def open_files(process):
    links = []
    for name in os.listdir(f"/proc/{process}/fd"):
        with contextlib.suppress(FileNotFoundError):
            links.append(os.readlink(f"/proc/{process}/fd/{name}"))
    return links


@pytest.mark.parametrize("target", ["a.pt", "shards", "pipe"])
def test_a_child_that_is_forked_during_a_save_holds_no_output(target):
    torch.save({"a": torch.ones(9), "b": torch.ones(9)}, "in.pt")
    os.mkdir("out")
    if target == "pipe":
        os.mkfifo("out/pipe")
        reader = os.open("out/pipe", os.O_RDONLY | os.O_NONBLOCK)
    outputs = f"{os.getcwd()}/out/"
    checkpoint, children = ferry.open("in.pt"), []
    with contextlib.ExitStack() as stack:

        def fork(done, total):
            if done == total and not children:
                assert any(link.startswith(outputs) for link in open_files("self"))
                children.append(stack.enter_context(idle_child()))

        checkpoint.save(f"out/{target}", max_shard_size=40 if target == "shards" else None, progress=fork)
        held = open_files(children[0])
        assert f"{os.getcwd()}/in.pt" in held  # A worker may read from a checkpoint that its parent opened.
        if target == "pipe":
            assert torch.load(io.BytesIO(os.read(reader, 2**16))).keys() == {"a", "b"}
            assert os.read(reader, 1) == b""  # It would raise if the pipe still had a writer.
            os.close(reader)
        else:
            assert [link for link in held if link.startswith(outputs) and not os.path.isdir(link)] == []
        if target == "shards":
            folder = os.open("out/shards", os.O_RDONLY)
            stack.callback(os.close, folder)
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
