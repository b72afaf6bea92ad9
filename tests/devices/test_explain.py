"""What `ferry.explain` says."""

import inspect
import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tensorferry as ferry
from support.explained import no_swallowed_failure, note_of  # noqa: F401
from support.planted_bugs import BUGS, Net, run

ROOT = Path(__file__).parents[2]
both_ways = pytest.mark.parametrize("trace", [False, True], ids=["plain", "traced"])


def is_unsure(note):
    return "not sure" in note or "seems to" in note


@both_ways
@pytest.mark.parametrize("bug", BUGS, ids=lambda bug: bug.run.__name__)
def test_a_planted_bug_is_named(bug, trace, device):
    note = note_of(lambda: bug.run(device), trace=trace)
    assert note.startswith(bug.culprit), note
    assert bug.says in note
    assert "decoy (" not in note
    assert "place: decoy" not in note
    assert is_unsure(note) == (not bug.sure and not trace), note
    assert len(note.splitlines()) <= 6


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.best_images = [torch.rand(3, 64, 64)]

    def forward(self, x):
        return x - self.best_images[0]


@both_ways
def test_the_whole_note(device, trace):
    model = Net(lambda self, x: self.decoder(x), decoder=Decoder()).to(device)
    line = inspect.getsourcelines(Decoder.forward)[1] + 1
    assert note_of(lambda: model(torch.ones(3, 64, 64, device=device)), trace=trace) == (
        f"decoder.best_images/0 (float32 [3, 64, 64]) is on cpu; the other operand, x, is on {device}.\n"
        f"  in Decoder.forward, test_explain.py:{line}: return x - self.best_images[0]\n"
        "  It is a plain attribute, so Module.to() left it behind.\n"
        f'  Move the model with ferry.to(model, "{device}"), or make Decoder a ferry.Movable.'
    )


@both_ways
def test_activations_of_a_split_model_are_blamed_and_its_weights_are_not(device, other_device, trace):
    def step(self, x):
        hidden = self.fc(x).relu()
        return self.head(hidden)

    model = Net(step, head=nn.Linear(4, 4)).to(other_device)
    model.head.to(device)
    note = note_of(lambda: model(torch.ones(4, device=other_device)), trace=trace)
    assert note.startswith(f"hidden (float32 [4]) is on {other_device}; the other operand, head.weight,")
    assert f'hidden = hidden.to("{device}")' in note
    assert "fc." not in note


@both_ways
def test_a_split_sequential(device, other_device, trace):
    model = nn.Sequential(nn.Linear(4, 4).to(other_device), nn.Linear(4, 4).to(device))
    x = torch.ones(4, device=other_device)
    note = note_of(lambda: model(x), trace=trace)
    assert note.startswith(f"input inside 1 (float32 [4]) is on {other_device}; the other operand, 1.weight,")


def test_where_the_source_misleads_candidates_are_listed_and_tracing_decides(device):
    def step(self, x):
        chosen = max(self.low, self.high, key=torch.sum) * 2
        return x + chosen

    def fail():
        run(device, step, low=torch.zeros(4), high=torch.ones(4))

    note = note_of(fail)
    assert note.startswith("tensorferry is not sure which tensor it is")
    assert "    low (float32 [4]) is on cpu\n    high (float32 [4]) is on cpu\n" in note
    assert "trace=True" in note
    traced = note_of(fail, trace=True)
    assert traced.startswith("high (float32 [4]) is on cpu")
    assert "The operand, chosen, comes from it." in traced
    assert not is_unsure(traced)


def test_tracing_sees_through_a_method_and_a_property(device):
    class Hidden(Net):
        @property
        def doubled(self):
            return self.scale * 2

    model = Hidden(lambda self, x: x + self.doubled, scale=torch.ones(4)).to(device)
    x = torch.ones(4, device=device)
    assert is_unsure(note_of(lambda: model(x)))
    assert note_of(lambda: model(x), trace=True).startswith("scale (float32 [4]) is on cpu")


def test_a_built_in_backward_node(device):
    def fail():
        model = Net(lambda self, x: self.fc(x) * self.gate, gate=nn.Parameter(torch.ones(4))).to(device)
        loss = model(torch.ones(4, device=device)).sum()
        model.gate.data = model.gate.data.cpu()
        loss.backward()

    note = note_of(fail)
    assert is_unsure(note)
    assert "  gate (float32 [4]) is on cpu" in note
    traced = note_of(fail, trace=True)
    assert traced.startswith("gate (float32 [4]) is on cpu")
    assert "loss.backward()" in traced
    assert not is_unsure(traced)


def test_a_backward_that_returns_its_gradient_elsewhere(device):
    class Offload(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.cpu()

        @staticmethod
        def backward(ctx, grad):
            return grad

    loss = Offload.apply(torch.ones(4, device=device, requires_grad=True)).sum()
    note = note_of(loss.backward)
    assert note.startswith(f"Gradient 0 from Offload.backward is on cpu; its input is on {device}.")


@both_ways
def test_a_tensor_that_nothing_holds(device, trace):
    batches = [(torch.ones(2, 4, device=device), torch.tensor([0, 1]))]

    def fail():
        for logits, labels in batches:
            F.cross_entropy(logits, labels)

    note = note_of(fail, trace=trace)
    assert note.startswith("labels (int64 [2]) is on cpu; the other operand, logits,")
    assert f'labels = labels.to("{device}")' in note


@both_ways
@pytest.mark.parametrize("filename", ["<string>", "<stdin>"])
def test_code_without_source(device, filename, trace):
    scope = {}
    exec(
        compile("def step(self, x):\n    self.decoy + 1\n    return x * self.scale", filename, "exec"), scope
    )
    note = note_of(lambda: run(device, scope["step"], scale=torch.ones(4)), trace=trace)
    assert note.startswith("scale (float32 [4]) is on cpu; the other operand, x,")
    assert f"in step, {filename}:3\n" in note
    assert is_unsure(note) != trace


def test_a_movable_is_not_told_to_become_one(device):
    class Cached(ferry.Movable, nn.Module):
        def forward(self, x):
            self.cache = torch.ones(4)
            return x + self.cache

    note = note_of(lambda: Cached().to(device)(torch.ones(4, device=device)))
    assert note.startswith("cache (")
    assert "set after the model was moved" in note


def test_names_cannot_control_the_terminal(device):
    key = "a\x1b[2J\nb"
    note = note_of(lambda: run(device, lambda self, x: x + self.table[key], table={key: torch.ones(4)}))
    assert "\x1b" not in note
    assert len(note.splitlines()) == 4


def test_the_example_prints_what_the_manual_shows(sim, capsys):
    runpy.run_path(str(ROOT / "examples/explain_mismatch.py"))
    _, *note, fixed = capsys.readouterr().out.splitlines()
    assert note[0].startswith("decoder.best_images/0")
    assert "\n".join(note) in (ROOT / "docs/explain.md").read_text()
    assert fixed.endswith("is on sim:0")
