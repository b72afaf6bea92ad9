"""A source that shrinks between any two reads gives an error that names it, and never a signal."""

import itertools
import os
import shutil

import pytest
import safetensors.torch
import torch

from support.faults import READERS, Job

STATE = {"small": torch.ones(100), "large": torch.ones(700_000)}
SAVERS = {
    "zip": torch.save,
    "legacy": lambda state, file: torch.save(state, file, _use_new_zipfile_serialization=False),
    "safetensors": safetensors.torch.save_file,
}
CASES = [*itertools.product([*READERS, "command", "shards"], SAVERS), ("LibTorch", "zip")]


@pytest.mark.parametrize(("reader", "kind"), CASES)
def test_a_source_that_shrinks(run, reader, kind, record_property):
    SAVERS[kind](STATE, "whole")
    for step in itertools.count(1):
        shutil.copyfile("whole", "in.pt")
        outcome = run(
            Job(reader, "in.pt", "out", {"FAULT": "shrink", "FAULT_STEP": str(step), "FAULT_FILE": "in.pt"})
        )
        if not outcome.injected:
            break
        assert outcome.status == (2 if reader == "diff" else 1), outcome.log
        assert "in.pt was truncated while it was being read" in outcome.log
        assert not os.path.exists("out")
    assert (outcome.status, step > 2) == (0, True), outcome.log
    record_property("faults", step - 1)
