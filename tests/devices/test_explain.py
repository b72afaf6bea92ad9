"""What `ferry.explain` says."""

import inspect
import runpy
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import tensorferry as ferry
from support.advice import results_after_advice
from support.explained import no_swallowed_failure, note_of  # noqa: F401
from support.planted_bugs import BUGS, Net, run

ROOT = Path(__file__).parents[2]
both_ways = pytest.mark.parametrize("trace", [False, True], ids=["plain", "traced"])


def is_unsure(note):
    return "not sure" in note or "seems to" in note


@both_ways
@pytest.mark.parametrize("bug", BUGS, ids=lambda bug: bug.run.__name__)
def test_a_planted_bug_is_named_and_cured(bug, trace, device):
    note = note_of(lambda: bug.run(device), trace=trace)
    assert note.startswith(bug.culprit), note
    assert bug.says in note
    assert "decoy (" not in note
    assert "place: decoy" not in note
    assert is_unsure(note) == (not bug.sure and not trace), note
    assert len(note.splitlines()) <= 6
    torch.testing.assert_close(*results_after_advice(bug, device, trace))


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


def test_the_advice_for_a_split_model_moves_only_the_stray(device, other_device):
    inner = Net(lambda self, x: x * self.scale, scale=torch.ones(4)).to(device)
    model = Net(lambda self, x: self.inner(self.fc(x).to(device))).to(other_device)
    model.inner, x = inner, torch.ones(4, device=other_device)
    assert f'model.inner.scale = ferry.to(model.inner.scale, "{device}")' in note_of(lambda: model(x))
    model.inner.scale = ferry.to(model.inner.scale, device)
    assert (model(x).device, model.fc.weight.device) == (device, other_device)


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


def test_a_tensor_that_is_changed_in_place_is_not_to_be_copied(device):
    def accumulate(totals):
        for total in totals():
            total += torch.ones(4, device=device)

    note = note_of(lambda: accumulate(lambda: [torch.zeros(4)]))
    assert "a copy here would not do" in note
    assert "total = " not in note


def test_the_result_of_a_function_is_on_the_device_that_the_other_operands_are_not(device):
    def mask():
        return torch.ones(4)

    def loss():
        return torch.ones(4, device=device)

    x, total = torch.ones(4, device=device), torch.zeros(4)
    assert f'Write mask().to("{device}") there in place of mask().' in note_of(lambda: x * mask())
    assert note_of(lambda: total + loss()).startswith(
        "total (float32 [4]) is on cpu; the other operand, loss()"
    )


def test_step_counters_that_a_capturable_optimizer_needs_on_the_device(device):
    model = nn.Linear(2, 2, device=device)
    optimizer = torch.optim.Adam(model.parameters())
    model(model.bias).sum().backward()
    optimizer.step()
    optimizer.param_groups[0]["capturable"] = True
    note = note_of(optimizer.step)
    assert "state/0/step" in note
    assert f'ferry.to(optimizer, "{device}")' in note
    ferry.to(optimizer, device).step()


def test_a_storage_for_a_weight_is_no_reason_to_rebind_a_loop_variable(device):
    model, flat = nn.Linear(2, 2).requires_grad_(False), torch.ones(4, device=device)

    def flatten():
        for weight in model.parameters():
            weight.set_(flat.untyped_storage())

    assert f'ferry.to(model, "{device}")' in note_of(flatten)
    ferry.to(model, device)
    flatten()
    assert model.bias.tolist() == [1] * 4


def test_rng_state_of_the_wrong_dtype_is_no_device_error():
    state = torch.get_rng_state().float()
    with pytest.raises(TypeError) as caught, ferry.explain():
        torch.set_rng_state(state)
    assert not vars(caught.value)


@pytest.mark.parametrize(
    "error",
    [
        ValueError("Pointer argument (at 1) cannot be accessed from Triton (cpu tensor?)"),
        RuntimeError("Expected tensor to have CUDA Backend, but got tensor with CPU Backend"),
    ],
)
def test_kernels_that_need_a_gpu(error, device):
    """These kernels cannot run here, so a function raises their errors in their place."""

    def step(self, x):
        return kernel(x, self.scale)

    def __torch_function__(*tensors):  # A frame of this name counts as a part of PyTorch.
        if any(tensor.is_cpu for tensor in tensors):
            raise type(error)(*error.args)
        return sum(tensors)

    kernel = __torch_function__
    model = Net(step, scale=torch.ones(4)).to(device)
    x = torch.ones(4, device=device)
    note = note_of(lambda: model(x))
    assert note.startswith("scale (float32 [4]) is on cpu")
    assert f'ferry.to(model, "{device}")' in note
    assert ferry.to(model, device)(x).tolist() == [2] * 4
    alone = torch.ones(4)
    assert "alone (float32 [4]) is on cpu, but this operation takes only" in note_of(lambda: kernel(alone))


@pytest.mark.gpu
def test_a_collective_on_a_cpu_tensor(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("cuda:gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        stats = {"count": torch.ones(1)}
        note = note_of(lambda: dist.all_reduce(stats["count"]))
        assert note.startswith(
            "stats/count (float32 [1]) is on cpu, but this operation takes only tensors on cuda"
        )
        assert 'ferry.to(stats, "cuda:0")' in note
        dist.all_reduce(ferry.to(stats, "cuda:0")["count"])
        assert stats["count"].item() == 1
    finally:
        dist.destroy_process_group()


@pytest.mark.gpu
def test_data_parallel():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")

    def step(self, x):
        return self.fc(x) * self.scale

    net, x = Net(step, scale=torch.full((4,), 2.0)), torch.ones(2, 4)
    expected, model = net(x), nn.DataParallel(net, [0, 1])
    note = note_of(lambda: model(x))
    assert note.startswith(
        "module.fc.weight (float32 [4, 4]) is on cpu, but DataParallel copies its module from"
    )
    assert note.endswith('ferry.to(model, "cuda:0").')
    ferry.to(model, "cuda:0")
    note = note_of(lambda: model(x))
    assert note.startswith("module.scale (float32 [4]) is on cuda:0 in every replica.\n")
    assert 'self.register_buffer("scale", ..., persistent=False) in Net' in note
    net.register_buffer("scale", vars(net).pop("scale"), persistent=False)
    torch.testing.assert_close(model(x).cpu(), expected)


def test_the_example_prints_what_the_manual_shows(sim, capsys):
    runpy.run_path(str(ROOT / "examples/explain_mismatch.py"))
    _, *note, fixed = capsys.readouterr().out.splitlines()
    assert note[0].startswith("decoder.best_images/0")
    assert "\n".join(note) in (ROOT / "docs/explain.md").read_text()
    assert fixed.endswith("is on sim:0")


class Backwards(list):
    def __iter__(self):
        return reversed(self)


def under_a_condition(x, innocent, guilty):
    values = [innocent.long(), x, guilty]
    return [x * value if value.is_floating_point() else value for value in values]


def after_a_mixture_that_is_allowed(x, innocent, guilty):
    pairs = [(x, innocent.long()), (guilty, x.long())]
    return [values[index] for values, index in pairs]


def in_an_order_of_its_own(x, innocent, guilty):
    values = Backwards([innocent, guilty])
    return [x * value for value in values]


def with_a_starred_variable(x, innocent, guilty):
    rest, rows = [innocent], [(1, x), (2, guilty)]
    return [x * rest[0] for _, *rest in rows], rest


@pytest.mark.parametrize(
    "fail",
    [
        under_a_condition,
        after_a_mixture_that_is_allowed,
        in_an_order_of_its_own,
        with_a_starred_variable,
    ],
)
def test_a_round_of_a_comprehension_that_did_not_fail_is_not_blamed(fail, device):
    note = note_of(lambda: fail(torch.zeros(3, device=device), torch.zeros(11), torch.zeros(3)))
    assert "[11]" not in note
    assert "[3]" in note or (sys.version_info >= (3, 12) and "could not tell" in note), note


def test_billions_of_rounds_are_not_gone_through(device):
    x, many = torch.ones(3, device=device), [0] * 2000
    note = note_of(lambda: [x + torch.ones(3) for _ in many for _ in many for _ in many for _ in range(2)])
    assert note.startswith("torch.ones(3) is on cpu")


def test_a_comprehension_that_calls_a_model_has_its_variable_named(device):
    model = nn.Linear(3, 3).to(device)
    note = note_of(lambda: [model(batch) for batch in iter([torch.ones(3)])])
    assert f'batch.to("{device}")' in note
