"""`ferry.explain` adds a note to a mismatch, and does nothing else."""

import gc
import logging
import pickle
import runpy
import sys
import traceback
import weakref

import pytest
import torch
from torch import nn
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

import tensorferry as ferry
import tensorferry.sim
from support.explained import no_swallowed_failure, note_of  # noqa: F401
from support.planted_bugs import Net
from tensorferry._explain.source import is_library_code

both_ways = pytest.mark.parametrize("trace", [False, True], ids=["plain", "traced"])

SAME = "Expected all tensors to be on the same device, but"
MISMATCHES = [
    f"{SAME} found at least two devices, cuda:0 and cpu!",
    f"{SAME} got mat2 is on cuda:0, different from other tensors on cpu",
    f"{SAME} got weight is on cpu, different from other tensors on cuda:0",
    "Input type (torch.FloatTensor) and weight type (torch.cuda.FloatTensor) should be the same",
    "Input type (torch.cuda.HalfTensor) and weight type (torch.FloatTensor) should be the same",
    "Input type (MPSFloatType) and weight type (torch.FloatTensor) should be the same",
    "Input type (CUDABFloat16Type) and weight type (CPUBFloat16Type) should be the same",
    "Input and hidden tensors are not at the same device, found input tensor at cuda:0",
    "indices should be either on cpu or on the same device as the indexed tensor (cpu)",
    "expected self and mask to be on the same device, but got mask on cpu and self on cuda:0",
    "Expected tensor for argument #1 'input' to have the same device as tensor for argument #2 'weight'",
    "Tensor for argument #2 'mat1' is on CPU, but expected it to be on GPU",
    "Tensors of the same index must be on the same device and the same dtype except `step` tensors",
    "Tensor on device cpu is not on the expected device meta!",
    "Expected query, key, and value to have the same device type, but got query.device: cpu",
    "Expected out tensor to have device cuda:0, but got cpu instead",
    "index_copy_(): self, index and source expected to be in the same device, but got (self) cpu",
    "attempting to assign a gradient with device type 'cpu' to a tensor with device type 'cuda'",
    "Placeholder storage has not been allocated on MPS device!",
]
OTHERS = [
    "Input type (torch.cuda.FloatTensor) and weight type (torch.cuda.HalfTensor) should be the same",
    "Input type (torch.FloatTensor) and weight type (torch.DoubleTensor) should be the same",
    "Input type (CUDABFloat16Type) and weight type (torch.cuda.FloatTensor) should be the same",
    "Input type (CPUBFloat16Type) and weight type (torch.FloatTensor) should be the same",
    "Input type (CUDAIntType) and weight type (torch.cuda.FloatTensor) should be the same",
    "Input type (CPUComplexFloatType) and weight type (CPUFloatType) should be the same",
    "Input type (c10::Half) and bias type (float) should be the same",
    "'lengths' argument should be a 1D CPU int64 tensor, but got 1D cpu Float tensor",
    "'lengths' argument should be a 1D CPU int64 tensor, but got 2D cpu Long tensor",
    "CUDA error: device-side assert triggered",
    "CUDA out of memory. Tried to allocate 2.00 GiB",
]


def throw(error):
    raise error


@pytest.fixture
def model(device):
    return Net(lambda self, x: x * self.scale, scale=torch.ones(4)).to(device)


@pytest.fixture
def x(device):
    return torch.ones(4, device=device)


@pytest.mark.parametrize("message", MISMATCHES)
def test_the_wordings_of_real_devices_are_recognised(message):
    assert note_of(lambda: throw(RuntimeError(message))).startswith("tensorferry could not tell")


@both_ways
@pytest.mark.parametrize(
    "error", [*map(RuntimeError, OTHERS), KeyError(MISMATCHES[0]), StopIteration(), KeyboardInterrupt()]
)
def test_other_exceptions_pass_untouched(error, trace):
    with pytest.raises(type(error)) as caught, ferry.explain(trace=trace):
        raise error
    assert caught.value is error
    assert not vars(error)


@pytest.mark.parametrize("layer", [nn.Linear(4, 4), nn.Conv1d(4, 4, 1), nn.Conv1d(4, 4, 1, bias=False)])
def test_dtype_errors_pass_untouched(layer, device):
    with pytest.raises(RuntimeError) as caught, ferry.explain():
        layer.to(device)(torch.ones(4, 4, dtype=torch.float64, device=device))
    assert not vars(caught.value)


def test_the_error_and_its_traceback_are_unchanged(model, x):
    def seen(error):
        return error.args, [(step.name, step.lineno) for step in traceback.extract_tb(error.__traceback__)]

    inside = []

    def fail():
        try:
            model(x)
        except RuntimeError as error:
            inside.extend([error, *seen(error)])
            raise

    with pytest.raises(RuntimeError) as caught, ferry.explain():
        fail()
    error, args, steps = inside
    assert caught.value is error
    assert (seen(error)[0], seen(error)[1][1:]) == (args, steps)
    assert error.__context__ is error.__cause__ is None
    assert pickle.loads(pickle.dumps(error)).__notes__ == error.__notes__


def test_arguments_are_looked_in(x):
    holder = {"table": torch.ones(4)}
    table = holder["table"]
    assert "found no model" in note_of(lambda: x + table)
    assert "No module holds it" in note_of(lambda: x + table, holder)


def test_a_submodule_as_the_argument_keeps_the_whole_path(model, x):
    outer = nn.Sequential(model)
    assert note_of(lambda: outer(x), model).startswith("0.scale (")


def test_the_model_of_a_trainer_is_found(model, x):
    class Trainer:
        def __init__(self):
            self.net = model

        def fit(self):
            return x + self.net.scale

    assert "ferry.to(self.net, " in note_of(Trainer().fit)


@both_ways
def test_as_a_decorator(model, x, trace):
    @ferry.explain(trace=trace)
    def apply(value):
        return model(value)

    assert apply(torch.ones(4)).tolist() == [1, 1, 1, 1]
    for _ in range(2):
        with pytest.raises(RuntimeError) as caught:
            apply(x)
        assert caught.value.__notes__[0].startswith("scale (")


def test_a_decorator_without_parentheses_is_refused():
    with pytest.raises(ferry.ArgumentError, match=r"@ferry.explain\(\)"):
        ferry.explain(throw)


@both_ways
def test_nested_blocks_add_one_note_with_all_that_either_knows(x, trace):
    def step(self, x):
        with ferry.explain():
            doubled = self.scale * 2
            return x * doubled

    outer = nn.Sequential(Net(step, scale=torch.ones(4))).to(x.device)
    note = note_of(lambda: outer(x), trace=trace)
    assert note.startswith("0.scale (")
    assert ("not sure" in note) != trace


def test_an_error_that_was_already_caught_can_be_explained(model, x):
    with pytest.raises(RuntimeError) as caught:
        model(x)
    note = ferry.explain(caught.value)
    assert note.startswith("scale (")
    assert [ferry.explain(caught.value, model)] == caught.value.__notes__ == [note]
    assert ferry.explain(KeyError("other")) is None
    with pytest.raises(ferry.ArgumentError, match="again"):
        ferry.explain(caught.value, trace=True)


def test_what_starts_a_script_is_not_the_users_code():
    assert is_library_code(runpy.run_path.__code__)
    assert is_library_code(tensorferry.sim.enable.__code__)


def test_none_of_the_users_code_runs(x):
    calls = []

    def spy(result):
        return lambda *args, **kwargs: calls.append(result) or result()

    class Proxy:
        __class__ = property(spy(lambda: Proxy))
        __getattr__ = __getitem__ = __eq__ = __call__ = __repr__ = spy(int)
        __hash__ = None

    class Table(dict):
        __getitem__ = items = get = spy(lambda: torch.ones(4))

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            calls.append(func)
            return super().__torch_function__(func, types, args, kwargs)

    class Nosy(Net):
        gain = property(spy(lambda: 1))
        parameters = modules = named_modules = spy(list)

    def step(self, x):
        proxy, table = self.proxy, self.table
        return x * (self.scale * self.gain + proxy.a + proxy[0] + proxy() + table["a"])

    scale = torch.ones(4).as_subclass(Watched)
    model = Nosy(step, scale=scale, proxy=None, table=Table(a=torch.ones(4))).to(x.device)
    vars(model)["proxy"] = Proxy()
    with pytest.raises(RuntimeError) as caught:
        model(x)
    calls.clear()
    ferry.explain(caught.value)
    assert not calls
    assert caught.value.__notes__[0].startswith("scale (")


def test_a_failure_of_its_own_does_not_hide_the_error(model, x, caplog, monkeypatch):
    monkeypatch.setattr("tensorferry._explain.problems.diagnose", lambda *_: throw(ZeroDivisionError()))
    with pytest.raises(RuntimeError, match="same device") as caught, ferry.explain():
        model(x)
    assert caught.value.__context__ is None
    assert [(record.levelno, record.exc_info[0]) for record in caplog.records] == [
        (logging.DEBUG, ZeroDivisionError)
    ]
    caplog.clear()


@both_ways
def test_no_model_is_kept_alive(x, trace):
    model = Net(lambda self, x: x * (self.scale * 2), scale=torch.ones(4)).to(x.device)
    references = [weakref.ref(obj) for obj in (model, model.scale, model.fc.weight)]
    notes = []
    try:
        with ferry.explain(model, trace=trace):
            model(x)
    except RuntimeError as error:
        notes = error.__notes__
    del model
    gc.collect()
    assert notes
    assert [reference() for reference in references] == [None] * 3


def test_nothing_is_installed_unless_it_traces(model):
    def installed():
        modes = _get_current_dispatch_mode_stack() + _get_current_function_mode_stack()
        hooks = [*nn.modules.module._global_forward_pre_hooks, *model._forward_pre_hooks]
        return modes, hooks, sys.gettrace(), sys.getprofile(), sys.excepthook

    before = installed()
    with ferry.explain(model):
        assert installed() == before
    with ferry.explain(model, trace=True):
        assert installed() != before
    assert installed() == before


def test_tracing_changes_no_result_and_keeps_no_activation(device):
    def train():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(5, 4), nn.LayerNorm(4), nn.Linear(4, 1)).to(device)
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(2):
            model(torch.arange(5, device=device)).sum().backward()
            optimizer.step()
        return model[2].weight.tolist()

    expected = train()
    with ferry.explain(trace=True):
        assert train() == expected
        first = torch.ones(4, device=device) * 2
        second, reference = first + 1, weakref.ref(first.untyped_storage())
        del first
        assert reference() is None
        assert second.tolist() == [3] * 4
