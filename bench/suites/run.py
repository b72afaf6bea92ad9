"""Times `ferry run`: a transformer's step against the CPU's, and the start against plain Python's."""

import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from harness import Contender, Job, processes

# For each device that it is sent, this prints the seconds that a step takes there.
STEPS = """
import sys, time, torch
from torch import nn
width, batch, length = map(int, sys.argv[1:])
for device in map(str.strip, sys.stdin):
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True, norm_first=True)
    encoder = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)
    model = nn.Sequential(nn.Embedding(1024, width), encoder, nn.Linear(width, 1024)).to(device)
    optimizer, tokens = torch.optim.AdamW(model.parameters()), torch.randint(1024, (batch, length))
    for step in range(6):
        if step == 1:
            start = time.perf_counter()
        optimizer.zero_grad()
        inputs = tokens.to(device)
        nn.functional.cross_entropy(model(inputs).flatten(0, 1), inputs.flatten()).backward()
        optimizer.step()
    print((time.perf_counter() - start) / 5, flush=True)
"""

# Each size is (width, batch size, length). The tiny one mostly measures the overhead per call.
SIZES = {"transformer": ((256, 8, 128), 1 / 1.3), "tiny transformer": ((32, 2, 16), None)}


def steps_on(name: str, process: "subprocess.Popen[str]", device: str) -> Contender:
    def run() -> float:
        assert process.stdin is not None
        assert process.stdout is not None
        print(device, file=process.stdin, flush=True)
        return float(process.stdout.readline())

    return Contender(name, run)


def start(*command: str | Path) -> "subprocess.Popen[str]":
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def jobs(folder: Path) -> Iterator[Job]:
    script = folder / "program.py"
    script.write_text(STEPS)
    for name, (size, target) in SIZES.items():
        words = [str(script), *map(str, size)]
        with start("ferry", "run", "--gpus", "4", *words) as ours, start(sys.executable, *words) as plain:
            yield Job(
                steps_on(f"{name} step on cuda:3", ours, "cuda:3"), steps_on("the CPU", plain, "cpu"), target
            )
    script.write_text("import torch\ntorch.ones(1, device='cuda' if torch.cuda.is_available() else 'cpu')")
    yield Job(
        processes("start-up of ferry run", ["ferry", "run", script]),
        processes("python", [sys.executable, script]),
        target=None,
        most_behind=1,
    )
