"""Each private name of PyTorch that the package relies on still means what it is taken to mean."""

import collections
import io
import subprocess
import sys
import warnings

import pytest
import torch

import tensorferry as ferry
from support import assert_same, save
from tensorferry import _compat


def test_every_name_has_a_test():
    borrowed = {"Any", "Callable", "torch"}
    names = {name for name in vars(_compat) if not name.startswith("_")} - borrowed
    assert {name for name in names if f"test_{name.lower()}" not in globals()} == set()


def test_storage_identity():
    base = torch.ones(4)
    own, view, other = (
        getattr(t.untyped_storage(), _compat.STORAGE_IDENTITY) for t in (base, base[1:], -base)
    )
    assert own == view != other


def test_rebuilders():
    noted, parameter = torch.ones(2), torch.nn.Parameter(torch.ones(2))
    noted.note = parameter.note = 1
    quantized = torch.quantize_per_tensor(torch.ones(2), 0.5, 0, torch.qint8)
    untested = dict(_compat.REBUILDERS)
    for tensor in (
        noted,
        parameter,
        torch.nn.Parameter(torch.ones(1)),
        quantized,
        torch.empty(1, device="meta"),
    ):
        function, args = tensor.__reduce_ex__(2)
        assert_same(untested.pop((function.__module__, function.__name__))(*args), tensor)
    (old_form,) = untested.values()
    assert old_form(torch.ones, torch.nn.Parameter, (1,), {"note": 1}).note == 1


@pytest.mark.parametrize("exchange", [_compat.DLPACK_EXCHANGE, None], ids=["as found", "absent"])
def test_dlpack_exchange(exchange, monkeypatch):
    monkeypatch.setattr(_compat, "DLPACK_EXCHANGE", exchange)
    state = [torch.rand(2, 3).t(), torch.tensor(True), torch.ones(4)[1:]]
    assert_same(ferry.load(io.BytesIO(save(state, io.BytesIO()).getvalue())), state)


def test_from_dlpack_capsule():
    tensor = torch.ones(2)
    assert _compat.from_dlpack_capsule(torch.utils.dlpack.to_dlpack(tensor)).data_ptr() == tensor.data_ptr()


def test_nested_view():
    tables = torch.tensor([[1], [2]]), torch.tensor([[1], [1]]), torch.tensor([0, 1])
    assert [row.tolist() for row in _compat.nested_view(torch.arange(3), *tables).unbind()] == [[0], [1, 2]]


def test_typed_storage():
    tensor = torch.ones(3)
    with warnings.catch_warnings(action="error"):
        typed = _compat.typed_storage(tensor.untyped_storage(), torch.float32)
    assert (typed.dtype, typed.size(), typed.data_ptr()) == (torch.float32, 3, tensor.data_ptr())


def test_untyped_storage():
    tensor = torch.ones(3)
    untyped, typed = tensor.untyped_storage(), tensor.storage()
    with warnings.catch_warnings(action="error"):
        assert _compat.untyped_storage(typed) is _compat.untyped_storage(untyped) is untyped


def test_set_lazy_bits():
    tensor = torch.tensor([1 + 2j])
    _compat.set_lazy_bits(tensor, {"conj": True, "neg": True})
    assert tensor.resolve_conj().resolve_neg().item() == -1 + 2j


def test_set_backward_hooks():
    tensor = torch.ones(1, requires_grad=True)
    _compat.set_backward_hooks(tensor, collections.OrderedDict({0: lambda grad: grad * 3}))
    tensor.sum().backward()
    assert tensor.grad.item() == 3


def test_custom_backend():
    assert torch.device(_compat.custom_backend()).type == torch.device("privateuseone").type


REGISTRATION = """
import types, torch
from tensorferry import _compat
_compat.register_backend("toy", module := types.ModuleType("toy"))
assert _compat.custom_backend() == torch.device("toy:1").type == "toy"
assert torch.toy is module and not torch.ones(1).is_toy and callable(torch.UntypedStorage.toy)
"""


def test_register_backend():
    subprocess.run([sys.executable, "-c", REGISTRATION], check=True)  # A process can do it only once.


def test_tags_cpu_storages_as_cpu():
    assert not _compat.tags_cpu_storages_as_cpu(), "support.tagged has registered a way of tagging"
    code = "from tensorferry import _compat; assert _compat.tags_cpu_storages_as_cpu()"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_own_tensors():
    module = torch.nn.Linear(2, 2, bias=False)
    module.tied, module.child, module.plain = module.weight, torch.nn.Linear(1, 1), torch.ones(1)
    module.register_buffer("scratch", torch.ones(1), persistent=False)
    assert list(_compat.own_tensors(module)) == ["weight", "tied", "scratch"]


def test_customises_loading():
    class Custom(torch.nn.Module):
        def _load_from_state_dict(self, *args):
            pass

    before, after = torch.nn.Module(), torch.nn.Module()
    before.register_load_state_dict_pre_hook(print)
    after.register_load_state_dict_post_hook(print)
    modules = [torch.nn.Linear(1, 1), torch.nn.BatchNorm1d(1), Custom(), before, after]
    assert [_compat.customises_loading(module) for module in modules] == [False, False, True, True, True]


def test_intercepts_loading():
    before, after = torch.nn.Module(), torch.nn.Module()
    before.register_load_state_dict_pre_hook(print)
    after.register_load_state_dict_post_hook(print)
    modules = [torch.nn.BatchNorm1d(1), after, before, torch.nn.InstanceNorm1d(1)]
    assert [_compat.intercepts_loading(module) for module in modules] == [False, False, True, True]


def test_convert_tensors():
    module = torch.nn.Sequential(torch.nn.BatchNorm1d(1))
    _compat.convert_tensors(module, torch.Tensor.double)
    assert {tensor.dtype for tensor in module.state_dict().values()} == {torch.float64}
