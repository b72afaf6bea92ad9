"""`ferry.to` and objects with their own way of moving: what they leave stays, and what they forget moves."""

import collections
import dataclasses
import functools
import gc
import inspect
import itertools
import random
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import tensorferry as ferry
from tensorferry._live.move import moving_ids

CPU = torch.device("cpu")
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def precise():
    return torch.tensor([1 / 3, 0.9999])


def where(tensor):
    return tensor.device, tensor.dtype


class Lookup:
    """It keeps its offsets on the host, and its table in float32."""

    def __init__(self):
        self.values, self.table, self.offsets = precise(), precise(), torch.arange(3)

    def to(self, device=None, dtype=None):
        self.values, self.table = self.values.to(device, dtype), self.table.to(device)
        return self


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.vocabulary, self.angles = nn.Linear(2, 2), nn.Embedding(3, 2), precise()
        self.register_buffer("frequencies", precise())

    def _apply(self, fn):
        frequencies, vocabulary = self.frequencies, self._modules.pop("vocabulary")
        super()._apply(fn)
        device = self.net.weight.device
        self.frequencies, self.angles, self.vocabulary = (
            frequencies.to(device),
            self.angles.to(device),
            vocabulary,
        )
        return self


class RotaryWithTo(nn.Module):
    def to(self, *args, **kwargs):
        self.net.to(*args, **kwargs)
        device = self.net.weight.device
        self.frequencies, self.angles = self.frequencies.to(device), self.angles.to(device)
        return self


def rotary_with_to():
    module = Rotary()
    module.__class__ = RotaryWithTo
    return module


class Pipeline:
    def __init__(self, **parts):
        vars(self).update(parts)

    def to(self, *args, **kwargs):
        for name, part in vars(self).items():
            if isinstance(part, nn.Module) and not name.startswith("host"):
                part.to(*args, **kwargs)
        return self


def holding(**attributes):
    module = nn.Linear(2, 2)
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def test_what_an_objects_to_leaves_stays_and_is_named_if_it_may_be_forgotten(device):
    model = holding(lookup=Lookup())
    assert [row.path for row in ferry.audit(model.to(device)).strays] == ["lookup/values", "lookup/table"]
    with pytest.warns(UserWarning, match="Lookup.to does not convert lookup/offsets, so"):
        ferry.to(model, device, torch.float16)
    lookup = model.lookup
    assert (where(lookup.values), where(lookup.table)) == ((device, torch.float16), (device, torch.float32))
    assert (lookup.offsets.device, lookup.table.tolist()) == (CPU, precise().tolist())
    assert not ferry.audit(model).strays


@pytest.mark.parametrize("make", [Rotary, rotary_with_to])
@pytest.mark.parametrize("wrap", [lambda module: module, nn.Sequential, lambda module: Pipeline(part=module)])
def test_a_modules_override_decides_and_later_attributes_follow(make, wrap, device):
    module = make()
    module.mask, module.vocabulary.scale = torch.ones(2), torch.ones(2)
    root = ferry.to(wrap(module), device, torch.bfloat16)
    assert where(module.net.weight) == where(module.mask) == (device, torch.bfloat16)
    assert where(module.frequencies) == where(module.angles) == (device, torch.float32)
    assert module.frequencies.tolist() == module.angles.tolist() == precise().tolist()
    assert where(module.vocabulary.weight) == where(module.vocabulary.scale) == (CPU, torch.float32)
    assert [row.path for row in ferry.audit(root).strays] == []


def test_audit_reads_an_override_that_has_not_run_under_ferry_to(device):
    class Host(nn.Embedding):
        def _apply(self, fn):
            return self

    model = nn.Sequential(nn.Linear(9, 9), Rotary(), Host(2, 2), nn.LSTM(1, 1)).to(device)
    assert not ferry.audit(model).strays
    model[3].cpu()
    assert {row.path.partition(".")[0] for row in ferry.audit(model).strays} == {"3"}


def test_a_movables_plain_to_respects_an_override_inside_it():
    import torchmetrics

    class Model(ferry.Movable, nn.Module):
        pass

    model = Model()
    model.rotary, model.metric, model.mask = Rotary(), torchmetrics.MeanMetric(), precise()
    model.half()
    kept = (model.rotary.frequencies, model.rotary.angles, model.metric.mean_value, model.metric.weight)
    assert ({tensor.dtype for tensor in kept}, model.mask.dtype) == ({torch.float32}, torch.float16)


def test_the_modules_of_a_pipeline_take_their_plain_attributes_along(device):
    pipeline = Pipeline(
        net=holding(mask=torch.ones(2), table=precise(), inner=Pipeline(net=holding())),
        host_net=holding(mask=torch.ones(2)),
    )
    with pytest.warns(UserWarning) as said:  # noqa: PT030
        ferry.to(pipeline, device, torch.float16)
    left, uncast = (str(warning.message) for warning in said)
    assert left.startswith("Pipeline.to does not convert host_net/weight, host_net/bias, so")
    assert uncast.startswith("net/table kept their dtype")
    net = pipeline.net
    assert where(net.weight) == where(net.mask) == where(net.inner.net.weight) == (device, torch.float16)
    assert (where(net.table), where(pipeline.host_net.mask)) == (
        (device, torch.float32),
        (CPU, torch.float32),
    )
    assert not ferry.audit(pipeline).strays


def test_a_helper_does_not_speak_for_a_model_that_it_merely_refers_to(device):
    class Average:
        def __init__(self, model):
            self.model, self.weights = model, list(model.parameters())
            self.shadows = [weight.detach().clone() for weight in self.weights]

        def to(self, device):
            self.shadows = [shadow.to(device) for shadow in self.shadows]

    model = holding(mask=torch.ones(1))
    assert {row.device for row in ferry.audit(ferry.to([Average(model), model], device))} == {str(device)}


def test_a_to_without_a_dtype_casts_batches_and_weights_but_no_loss_scale(device):
    class Moves:
        def to(self, device):
            vars(self).update({name: value.to(device) for name, value in vars(self).items()})
            return self

    @dataclasses.dataclass
    class Batch(Moves):
        x: torch.Tensor

    agent = Moves()
    agent.net, agent.scale = holding(), torch.tensor(1024.0)
    with pytest.warns(UserWarning, match="^1/scale kept their dtype"):
        batch, _ = ferry.to((Batch(precise()), agent), device, torch.float16)
    assert where(batch.x) == where(agent.net.weight) == (device, torch.float16)
    assert where(agent.scale) == (device, torch.float32)
    assert ferry.to(agent, torch.float64).scale.dtype == torch.float64


def test_a_cast_that_rounds_or_overflows_a_plain_attribute_says_so():
    model = holding(table=precise(), floor=torch.tensor([-1e9, 0]), mask=torch.ones(2))
    with pytest.warns(UserWarning) as said:  # noqa: PT030
        state = ferry.to({"model": model, "scale": torch.tensor(65536.0), "batch": precise()}, torch.float16)
    uncast, rounded = (str(warning.message) for warning in said)
    assert uncast.startswith("model/floor, scale kept")
    assert rounded.startswith("model/table lost precision")
    assert model.floor.dtype == state["scale"].dtype == torch.float32
    assert model.table.dtype == model.mask.dtype == state["batch"].dtype == torch.float16


def test_methods_that_are_assigned_to_a_module_or_made_by_a_decorator_count(device):
    class Partial(Lookup):
        to = functools.partialmethod(Lookup.to)

    frozen, half = nn.Linear(1, 1), nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    frozen._apply = lambda fn: frozen
    half.to = types.MethodType(lambda self, *args: self[1].to(*args) and self, half)
    model = holding(frozen=frozen, half_moved=half, lookup=Partial())
    with pytest.warns(UserWarning, match="Partial.to does not convert lookup/offsets"):
        ferry.to(model, device)
    left = {row.path.removesuffix(".weight") for row in ferry.audit(model) if row.device == "cpu"}
    assert {path for path in left if "bias" not in path} == {"frozen", "half_moved.0", "lookup/offsets"}
    assert not ferry.audit(model).strays


def test_what_a_parents_code_did_to_a_childs_attribute_stands(device):
    class Parent(nn.Sequential):
        def _apply(self, fn):
            self[0].table, self[0].grid = self[0].table.cpu(), fn(self[0].grid)
            return super()._apply(fn)

    model = Parent(holding(table=precise(), grid=precise(), mask=torch.ones(2)))
    child = ferry.to(model, device)[0]
    assert (child.table.device, child.grid.device, child.mask.device) == (CPU, device, device)
    assert not ferry.audit(model).strays


def test_a_to_that_takes_text_or_a_unit_or_is_abstract(device):
    class Text(Lookup):
        def to(self, device):
            self.is_on_host = device == "cpu"
            vars(self).update({name: getattr(self, name).to(device) for name in vars(Lookup())})

    class Quantity(Lookup):
        def to(self, unit):
            self.values *= {"cm": 100}[unit]

    class Abstract(Lookup):
        def to(self, device):
            raise NotImplementedError

    with pytest.warns(UserWarning, match="Abstract.to does not convert 2/"):
        moved = ferry.to([Text(), Quantity(), Abstract()], device)
    assert [obj.values.device for obj in moved] == [device, device, CPU]
    assert ferry.to(moved[0], "cpu").is_on_host


def test_an_error_from_an_objects_to_says_how_to_move_the_rest(device):
    class Quantized(nn.Linear):
        def to(self, *args):
            raise ValueError("It cannot be moved.")

    model = holding(parts=nn.Sequential(Quantized(1, 1)))
    with pytest.raises(ValueError, match=r"Quantized.to raised this for parts.0. .* pass skip='parts.0'"):
        ferry.to(model, device)
    assert ferry.to(model, device, skip="parts.0").weight.device == device


@pytest.mark.parametrize("base", [object, nn.Linear])
def test_a_cast_spares_what_it_would_ruin_in_modules_and_helpers_alike(base):
    class Diffusion(base):
        def count(self):
            self.seen += 1
            self.total.add_(1)

    obj = Diffusion(*[2, 2] * (base is nn.Linear))
    obj.schedule = (1 - torch.linspace(1e-4, 0.02, 1000)).cumprod(0)
    obj.eps, obj.decay, obj.positions = torch.tensor(1e-12), torch.tensor(0.9999), torch.arange(4096.0)
    obj.seen, obj.total, obj.table, obj.mask = torch.zeros(()), torch.zeros(2), precise(), torch.ones(2)
    with pytest.warns(UserWarning) as said:  # noqa: PT030
        ferry.to(obj, torch.float16)
    uncast, rounded = (str(warning.message) for warning in said)
    assert uncast.startswith("schedule, eps, decay, positions, seen, total kept their dtype")
    assert rounded.startswith("table lost precision")
    cast = {row.path for row in ferry.audit(obj) if row.dtype == "float16"}
    assert cast - {"weight", "bias"} == {"table", "mask"}


def test_a_float64_table_beside_float32_weights_keeps_its_dtype():
    model = holding(basis=torch.eye(2, dtype=torch.float64))
    with pytest.warns(UserWarning, match="^basis kept"):
        assert ferry.to(model, torch.float16).basis.dtype == torch.float64
    assert ferry.to(model.double(), torch.float32).basis.dtype == torch.float32


def test_an_optimizer_of_another_library_keeps_its_precise_state(device):
    class Mixed(torch.optim.SGD):
        def step(self):
            pass

    model = nn.Linear(2, 2, dtype=torch.bfloat16)
    optimizer = Mixed(model.parameters())
    state = {
        "copy": torch.ones(2),
        "count": torch.ones((), dtype=torch.bfloat16),
        "mean": model.bias.data + 1,
    }
    optimizer.state[model.bias] = state
    with pytest.warns(UserWarning, match="copy, .*count kept their dtype"):
        ferry.to((model, optimizer), device, torch.float16)
    dtypes = [torch.float32, torch.bfloat16, torch.float16]
    assert [where(tensor) for tensor in state.values()] == [(device, dtype) for dtype in dtypes]


def test_a_cache_that_is_keyed_by_device_or_dtype_stays_true_to_its_keys(device):
    keys = [CPU, "cpu", (2, CPU, torch.float32), torch.float32, (2, 2)]
    model = ferry.to(holding(cache={key: torch.ones(2) for key in keys}), device, torch.float64)
    assert [tensor.device for tensor in model.cache.values()] == [CPU, CPU, CPU, device, device]
    assert [tensor.itemsize for tensor in model.cache.values()] == [8, 8, 4, 4, 8]
    assert not ferry.audit(model).strays


SIGNATURES = {
    "lambda self, device=None, dtype=None": "device, dtype",
    "lambda self, dtype=None, device=None": "device, dtype",
    "lambda self, device, dtype": "device, dtype",
    "lambda self, *, device=None, dtype=None": "device, dtype",
    "lambda self, *args": "*args",
    "lambda self, **kwargs": "**kwargs",
    "lambda self, *args, **kwargs": "*args, **kwargs",
    "lambda self, device": "device",
    "lambda self, device, **kwargs": "device, **kwargs",
    "lambda self, dtype": "dtype",
    "lambda self, unit, scale": "None",
}


@pytest.mark.parametrize("base", [object, nn.Module])
@pytest.mark.parametrize("signature", SIGNATURES)
def test_every_usual_signature_of_to(signature, base, device):
    method = eval(f"{signature}: setattr(self, 'x', self.x.to({SIGNATURES[signature]}))")
    for target in [(device, None), (None, torch.float64), (device, torch.float64)]:
        obj = type("Own", (base,), {"to": method})()
        obj.x = torch.ones(2)
        assert where(ferry.to(obj, *target).x) == (target[0] or CPU, target[1] or torch.float32), target


@pytest.mark.parametrize("target", ["device", "meta", torch.float64])
def test_ties_views_leaves_and_integers_survive_an_objects_own_to(target, device):
    class Everything(types.SimpleNamespace):
        def to(self, *args, **kwargs):
            return Everything(**{name: value.to(*args, **kwargs) for name, value in vars(self).items()})

    net, whole, leaf = nn.LSTM(2, 2), torch.arange(4.0), torch.ones(2, requires_grad=True)
    weight = net.weight_ih_l0
    own = Everything(net=net, whole=whole, part=whole[1:], leaf=leaf, row=weight[0], index=torch.arange(2))
    optimizer = torch.optim.SGD([weight, leaf], momentum=0.9)
    (weight.sum() + leaf.sum()).backward()
    optimizer.step()
    _, own, whole = ferry.to((optimizer, own, whole), device if target == "device" else target)
    assert (own.whole is whole, own.leaf is leaf, net.weight_ih_l0 is net._flat_weights[0] is weight) == (
        True,
    ) * 3
    assert (own.part.untyped_storage()._cdata, own.index.dtype) == (
        whole.untyped_storage()._cdata,
        torch.int64,
    )
    state = [optimizer.state[tensor]["momentum_buffer"] for tensor in (weight, leaf)]
    assert (
        len({where(tensor) for tensor in (whole, leaf, weight, weight.grad, leaf.grad, own.row, *state)}) == 1
    )
    assert where(whole) != (CPU, torch.float32)
    assert own.row._base is weight


def test_skip_holds_inside_an_objects_own_to(device):
    pipeline = Pipeline(first=holding(), second=holding(mask=torch.ones(1)), third=rotary_with_to())
    ferry.to(pipeline, device, skip=["second", "third/angles"])
    left = {row.path for row in ferry.audit(pipeline) if row.device == "cpu"}
    assert left == {"second/weight", "second/bias", "second/mask", "third/angles", "third/vocabulary.weight"}


def test_skip_does_not_enter_what_it_skips(device):
    class Trap:
        pass

    model = holding(data=[Trap()], vocabulary={"a": ["b"]})
    looked = []
    Trap.__module__ = type("Name", (), {"__str__": lambda _: looked.append(1) or "trap"})()
    ferry.to(model, device, skip=["data", "vocabulary"])
    assert (looked, model.weight.device) == ([], device)
    ferry.to(model, device, skip="vocabulary/a")
    assert looked


@pytest.mark.parametrize("replay", [[], collections.deque(maxlen=9), None, torch.utils.data.TensorDataset()])
def test_what_is_skipped_may_still_be_empty(replay, device):
    assert ferry.to(holding(replay=replay), device, skip="replay").weight.device == device


def test_a_skipped_list_of_modules_stays_although_an_optimizer_has_their_weights(device):
    model = holding(helpers=[helper := holding()])
    optimizer = torch.optim.SGD([*model.parameters(), *helper.parameters()])
    ferry.to((model, optimizer), device, skip=["0/helpers", "0/helpers/0/bias"])
    assert (model.weight.device, helper.weight.device) == (device, CPU)


def test_tensors_are_found_among_much_data_that_has_none(device):
    class Slotted:
        __slots__ = ("unset", "value")

    def slotted(value):
        (obj := Slotted()).value = value
        return obj

    wrappers = [
        (lambda x: [1, x], lambda x: x[1]),
        (lambda x: ("a", x), lambda x: x[1]),
        (lambda x: {2: x, "b": []}, lambda x: x[2]),
        (lambda x: collections.deque([x]), lambda x: x[0]),
        (lambda x: collections.defaultdict(list, a=x), lambda x: x["a"]),
        (lambda x: types.SimpleNamespace(a=x), lambda x: x.a),
        (slotted, lambda x: x.value),
    ]
    rng = random.Random(0)
    for _ in range(50):
        chosen = rng.choices(wrappers, k=rng.randint(1, 6))
        full, empty = torch.ones(1), "text"
        for wrap, _ in chosen:
            full, empty = wrap(full), wrap(empty)
        data = [empty] * 70 + [full]
        data.insert(0, [data])
        found = ferry.to(data, device)[-1]
        for _, unwrap in reversed(chosen):
            found = unwrap(found)
        assert found.device == device


# Interrupts


def interrupted(work, at, files):
    """Raises KeyboardInterrupt at the chosen lines of this package's moving code. Returns True if it did."""
    lines = itertools.count()

    def on_line(frame, event, argument):
        if next(lines) in at:
            sys.setprofile(
                lambda *_: (sys.settrace(on_call), sys.setprofile(None))
            )  # Raising ends the trace.
            raise KeyboardInterrupt
        return on_line

    def on_call(frame, event, argument):
        code = frame.f_code  # Python ignores an exception in a generator that it is closing.
        is_ours = code.co_filename.endswith(files)
        return on_line if is_ours and not code.co_flags & inspect.CO_GENERATOR else None

    try:
        gc.disable()  # It would close the generators that an earlier interrupt has left, under this trace.
        sys.settrace(on_call)
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
        sys.settrace(None)
        gc.enable()
    return False


@pytest.mark.parametrize("target", [torch.float64, "meta"])
def test_an_interrupt_at_any_line_leaves_everything_moved_or_nothing(target):
    files = "changes.py", "containers.py", "compat.py", "own_code.py"
    # Raising from a trace function inside an `except` block leaves that exception current for the thread.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(interrupt_everywhere, with_a_helper, target, files).result()


def test_an_interrupt_among_plain_layers_does_too():
    with ThreadPoolExecutor(1) as thread:
        thread.submit(
            interrupt_everywhere, with_plain_layers, torch.float64, ("layers.py", "compat.py")
        ).result()


def test_an_interrupt_at_the_edge_of_a_with_block_leaves_no_mode_behind():
    def make():
        model = with_plain_layers()
        model[1].rnn = nn.RNN(1, 1, bias=False)
        return model

    with ThreadPoolExecutor(1) as thread:
        files = "_live/move.py", "contextlib.py", "grad_mode.py"
        thread.submit(interrupt_everywhere, make, torch.float64, files).result()


def with_a_helper():
    model = holding(pair=(torch.ones(1), {torch.ones(1)}), part=Pipeline(net=nn.Linear(1, 1, bias=False)))
    model.weight.grad, model.device = torch.ones(2, 2), CPU
    return model


def with_plain_layers():
    own = type("Own", (nn.Sequential,), {"to": lambda *args: nn.Module.to(*args)})
    model = nn.Sequential(nn.InstanceNorm1d(1, track_running_stats=True), own(nn.PReLU()))
    model[1][0].weight.grad, model.device = torch.ones(1), CPU
    return model


def interrupt_everywhere(make, target, files):
    def state(model):
        rows = [(row.path, row.device, row.dtype) for row in ferry.audit(model)]
        return rows, model.device, [list(vars(module)) for module in model.modules()]

    outcomes = [state(make()), state(ferry.to(make(), target))]
    for line in itertools.count(0, 3):
        model = make()
        stopped = interrupted(lambda model=model: ferry.to(model, target), {line, line + 9}, files)
        assert state(model) in outcomes, line
        assert torch.is_grad_enabled()
        assert not moving_ids.get()
        assert not torch.overrides._get_current_function_mode_stack()
        if not stopped:
            break
    assert line > 100
