"""After any fault at any step of a writer, the target is the whole old checkpoint or the whole new one."""

import itertools
import json
import os
import shutil
import signal
import subprocess
import zipfile
from fnmatch import fnmatch
from pathlib import Path

import pytest
import safetensors.torch
import torch

from support.faults import PORTABLE_OS, WRITERS, Job

every_writer = pytest.mark.parametrize("writer", WRITERS)
ELEMENTS = {"small": 100, "large": 2_200_001, "odd": 33}  # The large one needs direct I/O and threads.
OLD, NEW, RIVAL = 1.0, 2.0, 3.0


def weights(value):
    return {key: torch.full((count,), value) for key, count in ELEMENTS.items()}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    for value in (NEW, RIVAL):
        torch.save(weights(value), folder / f"{value}.pt")
    return {value: str(folder / f"{value}.pt") for value in (NEW, RIVAL)}


def target_of(writer):
    return "out" if writer == "shards" else "out/model.pt"


def start_with_the_old(writer):
    """Puts the old checkpoint in `out`, and returns the names of its files."""
    shutil.rmtree("out", ignore_errors=True)
    os.mkdir("out")
    if writer == "shards":
        homes = {key: f"model-{i:05}-of-00003.safetensors" for i, key in enumerate(ELEMENTS, 1)}
        for key, tensor in weights(OLD).items():
            safetensors.torch.save_file({key: tensor}, f"out/{homes[key]}")
        Path("out/model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    else:
        torch.save(weights(OLD), "out/model.pt")
    return set(os.listdir("out"))


def files_in_use(writer):
    if writer != "shards":
        return {"model.pt"}
    index = "model.safetensors.index.json"
    return {index, *json.loads(Path("out", index).read_text())["weight_map"].values()}


def leftovers(writer):
    return set(os.listdir("out")) - files_in_use(writer)


def leftovers_after_a_kill(writer):
    """Leaves out the hidden files that the portable build writes, since it cannot create unnamed ones."""
    return {name for name in leftovers(writer) if not (PORTABLE_OS and fnmatch(name, ".ferry-*.tmp"))}


def whole_value(writer):
    """Returns the one value that fills the whole checkpoint, as PyTorch or safetensors reads it."""
    state = {}
    for name in files_in_use(writer):
        if not name.endswith(".json"):
            state |= (safetensors.torch.load_file if writer == "shards" else torch.load)(f"out/{name}")
    assert {key: len(tensor) for key, tensor in state.items()} == ELEMENTS
    (value,) = {extreme.item() for tensor in state.values() for extreme in tensor.aminmax()}
    return value


@pytest.fixture
def inject(run, sources, record_property):
    """Yields the outcome of a write with the fault at its first step, its second, and so on."""

    def at_every_step(writer, fault, **environment):
        for step in itertools.count(1):
            start_with_the_old(writer)
            settings = {"FAULT": fault, "FAULT_STEP": str(step), **environment}
            outcome = run(Job(writer, sources[NEW], target_of(writer), settings))
            if not outcome.injected:
                break
            yield outcome
        assert (outcome.status, whole_value(writer), leftovers(writer)) == (0, NEW, set()), outcome.log
        assert step > 6
        record_property("faults", step - 1)

    return at_every_step


@every_writer
def test_sigkill(inject, writer):
    values = set()
    for outcome in inject(writer, "kill"):
        assert outcome.status == -signal.SIGKILL
        values.add(whole_value(writer))
        if not {"linkat", "renameat"} & set(outcome.steps[:-1]):
            assert leftovers_after_a_kill(writer) == set()
    assert values == {OLD, NEW}


@every_writer
def test_ctrl_c(inject, writer):
    for outcome in inject(writer, "interrupt"):
        assert outcome.status in (-signal.SIGINT, 130), outcome.log
        assert whole_value(writer) in (OLD, NEW)
        if writer != "LibTorch":  # A library leaves signals to its program, which here dies at once.
            assert leftovers(writer) == set()


@every_writer
@pytest.mark.parametrize("error", ["ENOSPC", "EIO"])
def test_a_failing_system_call(inject, writer, error):
    for outcome in inject(writer, error):
        failed = outcome.log.partition("<fault>")[0].split()[-1]
        if failed == "remove>":  # The new checkpoint is whole, so an old shard that stays is only a warning.
            assert (outcome.status, whole_value(writer)) == (0, NEW)
            assert all(name in outcome.log for name in leftovers(writer))
            continue
        assert outcome.status == 1, outcome.log
        assert "out/model" in outcome.log
        assert whole_value(writer) == (NEW if "may not survive a power cut" in outcome.log else OLD), (
            outcome.log
        )
        if whole_value(writer) == OLD:
            assert leftovers(writer) == set()


@pytest.mark.parametrize("writer", ["command", "shards", "save"])
@pytest.mark.parametrize("fault", ["kill", "interrupt", "EIO"])
def test_a_file_system_without_unnamed_files(inject, writer, fault):
    for _ in inject(writer, fault, FAULT_NO_TMPFILE="1"):
        assert whole_value(writer) in (OLD, NEW)
        if fault != "kill":
            assert not [name for name in leftovers(writer) if name.startswith(".")]


@every_writer
@pytest.mark.parametrize("allowed", ["overwrite", "delete"])
def test_a_mounted_bucket_takes_a_save(run, sources, writer, allowed):
    start_with_the_old(writer)
    outcome = run(Job(writer, sources[NEW], target_of(writer), {"FAULT_BUCKET": allowed}))
    assert (outcome.status, whole_value(writer), leftovers(writer)) == (0, NEW, set()), outcome.log


@pytest.mark.parametrize("fault", ["kill", "interrupt", "EIO"])
def test_a_mounted_bucket_always_holds_a_whole_checkpoint(inject, fault):
    """The target is overwritten only while a hidden file holds the whole new checkpoint."""
    recovered = 0
    for outcome in inject("command", fault, FAULT_BUCKET="overwrite"):
        if not zipfile.is_zipfile("out/model.pt"):
            (hidden,) = leftovers("command")
            assert fault == "kill" or f"The whole new file is out/{hidden}." in outcome.log
            shutil.copyfile(f"out/{hidden}", "out/model.pt")
            assert whole_value("command") == NEW
            recovered += 1
        assert whole_value("command") in (OLD, NEW)
        assert fault != "interrupt" or not leftovers("command")
    assert (recovered > 0) == (fault != "interrupt")


@every_writer
def test_data_reaches_the_disk_before_its_name_does(run, sources, writer):
    start_with_the_old(writer)
    steps = run(Job(writer, sources[NEW], target_of(writer), {"FAULT": "none"})).steps
    naming = [i for i, step in enumerate(steps) if step in ("linkat", "renameat")]
    assert {steps[i - 1] for i in naming} <= {"fsync", "linkat"}
    assert steps[naming[-1] + 1] == "fsync"


CAUSES = {"size limit": "too large", "read-only folder": "ermission denied", "full disk": "space"}


@every_writer
@pytest.mark.parametrize("hardship", CAUSES)
def test_a_target_that_cannot_take_it(run, sources, writer, hardship):
    before = start_with_the_old(writer)
    try:
        outcome = run(Job(writer, sources[NEW], target_of(writer), hardship=hardship))
    finally:
        os.chmod("out", 0o755)
    assert outcome.status == 1, outcome.log
    assert "out/model" in outcome.log
    assert CAUSES[hardship] in outcome.log
    assert (whole_value(writer), set(os.listdir("out"))) == (OLD, before)


@every_writer
def test_a_rival_that_writes_between_any_two_steps(run, sources, writer, record_property):
    winners = set()
    for step in itertools.count(1):
        start_with_the_old(writer)
        paused = Job(writer, sources[NEW], target_of(writer), {"FAULT": "pause", "FAULT_STEP": str(step)})
        first, second = run(paused, Job(writer, sources[RIVAL], target_of(writer)))
        assert (first.status, second.status) == (0, 0), first.log + second.log
        assert leftovers(writer) == set()
        winners.add(whole_value(writer))
        if not first.injected:
            break
    assert RIVAL in winners <= {NEW, RIVAL}
    record_property("faults", step - 1)


@every_writer
@pytest.mark.parametrize("fault", ["", "kill", "ENOSPC"])
def test_output_equal_to_input(run, writer, fault):
    start_with_the_old(writer)
    before = {os.stat(f"out/{name}").st_ino for name in files_in_use(writer)}
    outcome = run(Job(writer, target_of(writer), target_of(writer), {"FAULT": fault, "FAULT_STEP": "3"}))
    assert (outcome.status == 0) == (not fault), outcome.log
    left = leftovers_after_a_kill(writer) if fault == "kill" else leftovers(writer)
    assert (whole_value(writer), left) == (OLD, set())
    assert ({os.stat(f"out/{name}").st_ino for name in files_in_use(writer)} == before) == bool(fault)


@pytest.mark.parametrize(
    "line",
    [
        "ferry edit - --to cpu --in-place <out/model.pt",
        "ferry edit out/model.pt --to cpu -o /dev/stdout >>out/model.pt",
        "ferry convert out/model.pt /dev/fd/3 3<>out/model.pt",
    ],
)
def test_output_that_reaches_the_input_through_a_descriptor(line):
    start_with_the_old("command")
    done = subprocess.run(line, shell=True, stderr=subprocess.PIPE, text=True, check=False)
    assert (done.returncode, whole_value("command")) == (1, OLD)
    assert "own name" in done.stderr
