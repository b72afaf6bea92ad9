"""`Movable` and `on_move`: a module's part in a plain `.to()` of an ordinary parent."""

import copy
import io
import pickle
import runpy
from pathlib import Path

import pytest
import torch
from torch import nn

import tensorferry as ferry
from support.processes import run_python

CPU = torch.device("cpu")
pytestmark = pytest.mark.filterwarnings("error:.*(on meta|parameters cannot|share memory)")


class Plain(nn.Module):
    def __init__(self, child=None):
        super().__init__()
        self.weight, self.child = nn.Parameter(torch.ones(2, 2)), child
        self.row, self.table = self.weight[1], {"scale": torch.full((2,), 3.0), "index": torch.arange(2)}
        self.heard = []

    def forward(self, x):
        return x * self.row * self.table["scale"]


def listen(module, move):
    assert module.weight.device == module.row.device == move.device, "called before all was in place"
    module.heard.append((move.device, move.dtype))


class Fred(ferry.Movable, Plain):
    on_move = listen


class Empty(ferry.Movable, nn.Module):
    def forward(self, x):
        return x + torch.ones(2, device=self.device, dtype=self.dtype)


class Rotary(ferry.Movable, nn.Module):
    """It makes its table anew, and so can be built on meta."""

    def __init__(self):
        super().__init__()
        self.net, self.angles, self.calls = nn.Linear(2, 2), torch.arange(2.0), 0

    def on_move(self, move):
        self.angles, self.calls = move(torch.arange(2.0)), self.calls + 1


def hooked(child=None):
    ferry.on_move(module := Plain(child), listen)
    return module


@pytest.fixture(params=[Fred, hooked])
def make(request):
    return request.param


@pytest.fixture(params=[nn.Module.to, ferry.to], ids=["Module.to", "ferry.to"])
def to(request):
    return request.param


def assert_is_on(module, device, dtype=torch.float32):
    assert {(t.device, t.dtype) for t in (module.weight, module.row, module.table["scale"])} == {
        (device, dtype)
    }
    assert (module.table["index"].device, module.table["index"].dtype) == (device, torch.int64)
    assert module.table["scale"].tolist() == [3, 3]
    module.row.sum().backward()
    assert module.weight.grad[:, 0].bool().tolist() == [False, True]


def test_each_method_moves_the_extras_and_calls_once(make, device):
    parent = nn.Sequential(nn.Linear(2, 2), fred := make())
    for move, *expected in [
        (lambda: parent.to(device), device, torch.float32),
        (parent.half, device, torch.float16),
        (parent.float, device, torch.float32),
        (lambda: parent.type(torch.float64), device, torch.float64),
        (parent.cpu, CPU, torch.float64),
        (lambda: getattr(parent, device.type)(device.index), device, torch.float64),
        (lambda: parent.to(torch.ones(1)), CPU, torch.float32),
        (lambda: parent.to(device, torch.bfloat16, non_blocking=True), device, torch.bfloat16),
        (lambda: parent.to(device), device, torch.bfloat16),
        (lambda: parent.type(torch.FloatTensor), CPU, torch.float32),
    ]:
        assert move() is parent
        assert fred.heard == [tuple(expected)]
        assert_is_on(fred, *expected)
        fred.heard.clear()


def test_shared_nested_and_unregistered_modules_hear_once_inner_first(make, to, device):
    shared, loose, order = make(), make(), []
    left, right = make(nn.Sequential(shared)), make(shared)
    left.helpers, shared.parents = [loose], [left]
    for module in (left, shared):
        ferry.on_move(module, lambda module, move: order.append(module))
    to(nn.Sequential(left, right, nn.Sequential(shared)), device)
    assert order == [shared, left]
    for module in (shared, loose, left, right):
        assert module.heard == [(device, torch.float32)]
        assert_is_on(module, device)


def test_siblings_go_on_sharing_an_extra_and_tied_buffers_stay_tied(make, to, device):
    first, second = make(), make()
    first.mask = second.mask = torch.ones(2)
    first.register_buffer("a", torch.ones(1))
    first.register_buffer("b", first.a)
    to(nn.Sequential(first, second), device)
    assert first.mask is second.mask
    assert first.a is first.b
    assert first.mask.device == first.a.device == device


def test_a_registered_mover_runs_once_in_nested_modules(make, to, device):
    class Box:
        pass

    calls, inner = [], make()
    ferry.register_mover(Box, lambda box, move: calls.append(move.device))
    inner.box = Box()
    to(nn.Sequential(make(inner), inner), device)
    assert calls == [device]


def test_a_hook_may_move_its_own_module_and_children(to, device):
    outer = Fred(Fred())
    ferry.on_move(outer, lambda module, move: (move(module), move(module.child)))
    to(outer, device)
    assert len(outer.heard) == len(outer.child.heard) == 1


def test_what_a_hook_closes_over_is_not_the_modules(to, device):
    module, other, moves = nn.Linear(1, 1), nn.Linear(1, 1), []
    ferry.on_move(module, lambda module, move: moves.append((move, other)))
    to(to(module, device), torch.float64)
    assert [(move.device, move.dtype) for move, _ in moves] == [
        (device, torch.float32),
        (device, torch.float64),
    ]
    assert other.weight.is_cpu
    assert moves[0][0]([torch.ones(1)])[0].device == device, "a Move can be kept"


def test_a_hook_on_a_module_with_its_own_apply(to, device):
    rnn, heard = nn.GRU(2, 2), []
    rnn.start = torch.zeros(1, 2)
    ferry.on_move(rnn, lambda module, move: heard.append(move.device))
    to(nn.Sequential(rnn), device)
    assert heard == [rnn(torch.ones(3, 2, device=device), rnn.start)[0].device] == [device]


def test_a_removed_hook_leaves_no_trace(device):
    module = Plain()
    names = set(vars(module))
    with ferry.on_move(module, listen):
        module.double()
    module.to(device)
    assert (len(module.heard), set(vars(module)), module.table["scale"].device) == (1, names, CPU)


def test_a_movable_without_tensors_knows_where_it_is(to, device):
    with torch.device(device):
        built_there = Empty()
    module = Empty()
    assert (built_there.device, module.device, module.dtype) == (device, CPU, torch.float32)
    to(to(nn.Sequential(module), device), torch.float16)
    assert (module.device, module.dtype, module.state_dict()) == (device, torch.float16, {})
    assert copy.deepcopy(module).device == pickle.loads(pickle.dumps(module)).device == device


def test_misuse_is_explained():
    with pytest.raises(TypeError, match=r"Late\(ferry.Movable, nn.Module\)"):
        type("Late", (nn.Module, ferry.Movable), {})
    with pytest.raises(TypeError, match="register_mover"):
        type("Loose", (ferry.Movable,), {})()
    with pytest.raises(TypeError, match="a module"):
        ferry.on_move(listen, Plain())


def test_a_deep_copy_moves_alone(make, device):
    original = make()
    original.row = original.row.detach()  # PyTorch copies only leaves.
    twin = copy.deepcopy(nn.Sequential(original)).to(device)[0]
    assert (len(twin.heard), twin.table["scale"].device) == (1, device)
    assert (original.heard, original.table["scale"].device, original.weight.device) == ([], CPU, CPU)


def test_a_shallow_copy_is_the_one_that_hears(make, device):
    twin, heard = copy.copy(original := make()), []
    ferry.on_move(twin, lambda module, move: heard.append(module))
    twin.to(device)
    assert_is_on(twin, device)
    original.row = twin.row
    original.cpu()
    assert heard == [twin]


def test_both_survive_pickling_into_a_new_process(tmp_path, monkeypatch):
    (tmp_path / "pickled_parts.py").write_text(
        "import torch, tensorferry as ferry\n"
        "def hook(module, move): print(type(module).__name__, module.extra.dtype)\n"
        "class Own(ferry.Movable, torch.nn.Module): on_move = hook\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    parts = __import__("pickled_parts")
    model = nn.Sequential(parts.Own(), nn.ReLU())
    model[0].extra, model[1].extra = torch.ones(1), torch.ones(1)
    ferry.on_move(model[1], parts.hook)
    torch.save(model, tmp_path / "model.pt")
    printed = run_python(f"""
        import sys, torch
        sys.path.append({str(tmp_path)!r})
        torch.load({str(tmp_path / "model.pt")!r}, weights_only=False).half()
    """)
    assert printed.splitlines() == ["Own torch.float16", "ReLU torch.float16"]


def test_a_compiled_model(make, to, device):
    torch.compiler.reset()
    compiled = torch.compile(nn.Sequential(fred := make(), Empty()), backend="eager", fullgraph=True)
    assert compiled(torch.ones(2)).tolist() == [4, 4]
    to(compiled, device)
    output = compiled(torch.ones(2, device=device))
    assert (output.tolist(), output.device, len(fred.heard)) == ([4, 4], device, 1)


@pytest.mark.parametrize("away", [True, False], ids=["to the device", "in place"])
def test_to_empty_keeps_the_values_and_ties_of_extras(make, away, device):
    outer, target = make(inner := make()), device if away else CPU
    inner.register_buffer("counts", torch.ones(4))
    inner.tail, inner.aliases = inner.counts[2:], [inner.weight, inner.counts]
    nn.Sequential(outer, inner).to_empty(device=target)
    for module in (outer, inner):
        assert_is_on(module, target)
        assert len(module.heard) == 1
    inner.counts.fill_(7)
    assert inner.tail.tolist() == [7, 7]
    assert list(map(id, inner.aliases)) == [id(inner.weight), id(inner.counts)]


def test_to_empty_from_meta_leaves_extras_to_the_hook_or_names_them(device):
    with torch.device("meta"):
        fred = Fred(rotary := Rotary())
    with pytest.warns(UserWarning, match="for table/scale, table/index, still on meta"):
        fred.to_empty(device=device)
    assert fred.table["scale"].is_meta
    assert (rotary.angles.tolist(), rotary.angles.device, rotary.calls) == ([0, 1], device, 1)


def test_to_empty_without_recursion_leaves_the_children(make, device):
    outer = make(make()).to_empty(device=device, recurse=False)
    assert_is_on(outer, device)
    assert_is_on(outer.child, CPU)
    assert outer.child.heard == []


def test_share_memory_and_memory_format_are_not_moves(make):
    fred = make()
    nn.Sequential(fred).share_memory().to(memory_format=torch.channels_last)
    assert (fred.table["scale"].is_shared(), fred.heard) == (True, [])
    assert_is_on(fred, CPU)


@pytest.mark.parametrize("built_on", ["cpu", "meta"])
def test_load_into_a_device(built_on, device):
    source, file = nn.Sequential(Rotary(), Empty()), io.BytesIO()
    torch.save(source.state_dict(), file)
    with torch.device(built_on):
        model = nn.Sequential(Rotary(), Empty())
    ferry.load_into(model, io.BytesIO(file.getvalue()), device=device)
    assert torch.equal(model[0].net.weight.cpu(), source[0].net.weight)
    assert (model[0].angles.device, model[1].device, model[0].calls) == (device, device, 1)


def test_as_a_lightning_module(to, device):
    import lightning

    class Lit(ferry.Movable, Plain, lightning.LightningModule):
        on_move = listen

    module = Lit(lightning.LightningModule())
    module.trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_checkpointing=False)
    module.trainer.kept = torch.ones(1)
    to(module, device, torch.float64)
    assert module.heard == [(module.device, module.dtype)] == [(device, torch.float64)]
    assert (module.child.device, module.child.dtype, module.trainer.kept.device) == (
        device,
        torch.float64,
        CPU,
    )
    assert_is_on(module, device, torch.float64)


def test_the_example(sim):
    example = Path(__file__).parents[2] / "examples" / "move_hook.py"
    assert runpy.run_path(str(example))["model"][1].floor == torch.finfo(torch.float64).eps


def test_after_a_hook_fails_a_movable_knows_where_its_tensors_are(device):
    module = Empty()
    module.table, module.on_move = torch.ones(2), lambda move: 1 / 0
    with pytest.raises(ZeroDivisionError):
        module.to(device)
    assert module.device == module.table.device == device


def test_to_empty_keeps_a_buffer_tied_to_a_siblings_extra(device):
    first, second = Empty(), Empty()
    first.register_buffer("table", torch.ones(2))
    second.table = first.table
    nn.Sequential(first, second).to_empty(device=device)
    assert first.table is second.table
