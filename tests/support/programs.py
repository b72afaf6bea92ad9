"""Makes and runs TorchScript and exported programs. PyTorch 2.16 has only private names for the first."""

import json
import warnings
from pathlib import Path

import torch
from torch import nn
from torch.ao import quantization
from torch.jit._freeze import freeze
from torch.jit._script import script
from torch.jit._serialization import load
from torch.jit._trace import trace
from torch.jit.mobile import _load_for_lite_interpreter

# For each program of the fixtures that was saved on cuda:3, an input and the output that it gave there.
SAMPLES = json.loads(Path(__file__).with_name("program_samples.json").read_text())


def example():
    return torch.linspace(-1, 1, 8).view(2, 4)


class Centred(nn.Module):
    """It has a plain tensor attribute, a device attribute, and code that makes a tensor."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.register_buffer("shift", torch.randn(4))
        self.mean, self.tables = torch.randn(4), {"scale": torch.randn(4)}
        self.where, self.note = torch.device("cpu"), "cpu"

    def forward(self, x):
        steps = torch.arange(4, device=self.where)
        return self.layer(x - self.mean) * self.tables["scale"] * 2.5 + self.shift + steps


class Convolving(nn.Module):
    def __init__(self):
        super().__init__()
        self.enter, self.leave = quantization.QuantStub(), quantization.DeQuantStub()
        self.conv, self.layer = nn.Conv2d(1, 2, 1), nn.Linear(4, 4)

    def forward(self, x):
        return self.leave(self.layer(self.conv(self.enter(x[None, None]))))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 4)

    def forward(self, x):
        return self.lstm(x[None])[0]


class Defaulted(nn.Linear):
    def forward(self, x, shift: torch.Tensor = torch.ones(4)):  # noqa: B008
        return x @ self.weight + shift


def statically_quantized():
    model = Convolving().eval()
    model.qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
    model = quantization.prepare(model)
    model(torch.randn(8, 4))
    return quantization.convert(model)


def dynamically_quantized():
    return quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 4)).eval())


MAKERS = {
    "scripted": lambda: script(Centred()),
    "traced": lambda: trace(Centred(), example()),
    "frozen": lambda: freeze(trace(Centred().eval(), example())),
    "dynamic": lambda: script(dynamically_quantized()),
    "frozen_dynamic": lambda: freeze(script(dynamically_quantized())),
    "static": lambda: script(statically_quantized()),
    "defaulted": lambda: script(Defaulted(4, 4)),
    "lstm": lambda: script(Recurrent()),
}


def make(kind, file, seed=0):
    """Saves a program of MAKERS, or a "lite" or "exported" one, and returns the file."""
    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore"):
        if kind == "exported":
            torch.export.save(torch.export.export(Centred(), (example(),)), file)
        elif kind == "lite":
            MAKERS["traced"]()._save_for_lite_interpreter(str(file))
        else:
            MAKERS[kind]().save(str(file))
    return file


def loaded(file):
    with warnings.catch_warnings(action="ignore"):
        if str(file).endswith(".pt2"):
            return torch.export.load(file).module()
        return _load_for_lite_interpreter(str(file)) if str(file).endswith(".ptl") else load(str(file))


def run(file):
    return loaded(file)(example())
