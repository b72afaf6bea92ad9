"""Each private name of PyTorch that the package relies on still means what it is taken to mean."""

import collections
import importlib
import io
import subprocess
import sys
import warnings

import pytest
import torch
from torch.nn.utils import prune
from torch.testing._internal.two_tensor import TwoTensor

import tensorferry as ferry
from support import assert_same, save
from tensorferry._torch import compat


def test_every_name_has_a_test():
    borrowed = {"AbstractContextManager", "Any", "Callable", "TorchDispatchMode", "torch"}
    # pytest adds names with an @ to the modules of any package that has a plugin.
    names = {name for name in vars(compat) if not name.startswith(("_", "@"))} - borrowed
    assert {name for name in names if f"test_{name.lower()}" not in globals()} == set()


def test_flatten_each():
    assert compat.flatten_each([torch.tensor(1), torch.tensor([[2, 3]])]).tolist() == [1, 2, 3]
    assert compat.flatten_each([single := torch.ones(2, 2)]).data_ptr() == single.data_ptr()


def test_storage_identity():
    base = torch.ones(4)
    own, view, other = (
        getattr(t.untyped_storage(), compat.STORAGE_IDENTITY) for t in (base, base[1:], -base)
    )
    assert own == view != other


def test_backward_hooks():
    tensor = torch.ones(1, requires_grad=True)
    assert getattr(tensor, compat.BACKWARD_HOOKS) is None
    tensor.register_hook(print)
    assert list(getattr(tensor, compat.BACKWARD_HOOKS).values()) == [print]


def test_rebuilders():
    noted, parameter = torch.ones(2), torch.nn.Parameter(torch.ones(2))
    noted.note = parameter.note = 1
    quantized = torch.quantize_per_tensor(torch.ones(2), 0.5, 0, torch.qint8)
    untested = dict(compat.REBUILDERS)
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


@pytest.mark.parametrize("exchange", [compat.DLPACK_EXCHANGE, None], ids=["as found", "absent"])
def test_dlpack_exchange(exchange, monkeypatch):
    monkeypatch.setattr(compat, "DLPACK_EXCHANGE", exchange)
    state = [torch.rand(2, 3).t(), torch.tensor(True), torch.ones(4)[1:]]
    assert_same(ferry.load(io.BytesIO(save(state, io.BytesIO()).getvalue())), state)


def test_from_dlpack_capsule():
    tensor = torch.ones(2)
    assert compat.from_dlpack_capsule(torch.utils.dlpack.to_dlpack(tensor)).data_ptr() == tensor.data_ptr()


def test_nested_view():
    tables = torch.tensor([[1], [2]]), torch.tensor([[1], [1]]), torch.tensor([0, 1])
    assert [row.tolist() for row in compat.nested_view(torch.arange(3), *tables).unbind()] == [[0], [1, 2]]


def test_typed_storage():
    tensor = torch.ones(3)
    with warnings.catch_warnings(action="error"):
        typed = compat.typed_storage(tensor.untyped_storage(), torch.float32)
    assert (typed.dtype, typed.size(), typed.data_ptr()) == (torch.float32, 3, tensor.data_ptr())


def test_untyped_storage():
    tensor = torch.ones(3)
    untyped, typed = tensor.untyped_storage(), tensor.storage()
    with warnings.catch_warnings(action="error"):
        assert compat.untyped_storage(typed) is compat.untyped_storage(untyped) is untyped


def test_set_lazy_bits():
    tensor = torch.tensor([1 + 2j])
    compat.set_lazy_bits(tensor, {"conj": True, "neg": True})
    assert tensor.resolve_conj().resolve_neg().item() == -1 + 2j


def test_set_backward_hooks():
    tensor = torch.ones(1, requires_grad=True)
    compat.set_backward_hooks(tensor, collections.OrderedDict({0: lambda grad: grad * 3}))
    tensor.sum().backward()
    assert tensor.grad.item() == 3


def test_custom_backend():
    assert torch.device(compat.custom_backend()).type == torch.device("privateuseone").type


REGISTRATION = """
import types, torch
from tensorferry._torch import compat
compat.register_backend("toy", module := types.ModuleType("toy"))
assert compat.custom_backend() == torch.device("toy:1").type == "toy"
assert torch.toy is module and not torch.ones(1).is_toy and callable(torch.UntypedStorage.toy)
"""


def test_register_backend():
    subprocess.run([sys.executable, "-c", REGISTRATION], check=True)  # A process can do it only once.


def test_tags_cpu_storages_as_cpu():
    assert not compat.tags_cpu_storages_as_cpu(), "support.tagged has registered a way of tagging"
    code = "from tensorferry._torch import compat; assert compat.tags_cpu_storages_as_cpu()"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_own_tensors():
    module = torch.nn.Linear(2, 2, bias=False)
    module.tied, module.child, module.plain = module.weight, torch.nn.Linear(1, 1), torch.ones(1)
    module.register_buffer("scratch", torch.ones(1), persistent=False)
    assert list(compat.own_tensors(module)) == ["weight", "tied", "scratch"]


def test_customises_loading():
    class Custom(torch.nn.Module):
        def _load_from_state_dict(self, *args):
            pass

    before, after = torch.nn.Module(), torch.nn.Module()
    before.register_load_state_dict_pre_hook(print)
    after.register_load_state_dict_post_hook(print)
    modules = [torch.nn.Linear(1, 1), torch.nn.BatchNorm1d(1), Custom(), before, after]
    assert [compat.customises_loading(module) for module in modules] == [False, False, True, True, True]


def test_intercepts_loading():
    before, after = torch.nn.Module(), torch.nn.Module()
    before.register_load_state_dict_pre_hook(print)
    after.register_load_state_dict_post_hook(print)
    modules = [torch.nn.BatchNorm1d(1), after, before, torch.nn.InstanceNorm1d(1)]
    assert [compat.intercepts_loading(module) for module in modules] == [False, False, True, True]


def test_convert_tensors():
    module = torch.nn.Sequential(torch.nn.BatchNorm1d(1))
    compat.convert_tensors(module, torch.Tensor.double)
    assert {tensor.dtype for tensor in module.state_dict().values()} == {torch.float64}


def test_dispatchmode():
    class Recorder(compat.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    seen, tensor = [], torch.ones(1)
    with Recorder():
        tensor.neg()
    assert seen == [torch.ops.aten.neg.default]


def test_subclasses_disabled():
    tensor = torch.ones(1).as_subclass(type("Image", (torch.Tensor,), {}))
    with compat.subclasses_disabled():
        assert type(-tensor) is torch.Tensor
    assert type(-tensor) is type(tensor)


def test_leave_function_mode():
    mode = torch.overrides.BaseTorchFunctionMode().__enter__()
    for _ in range(2):
        compat.leave_function_mode(mode)
        assert not torch.overrides._get_current_function_mode_stack()


def test_version_of():
    tensor = torch.ones(1)
    assert [compat.version_of(tensor), compat.version_of(tensor.add_(1))] == [0, 1]
    with torch.inference_mode():
        assert compat.version_of(torch.ones(1)) == 0


def test_contents_identity():
    tensor = torch.ones(1)
    identity, tensor.data = compat.contents_identity(tensor), torch.zeros(2)
    assert compat.contents_identity(tensor) == identity
    compat.exchange_contents(tensor, torch.ones(3))
    assert compat.contents_identity(tensor) != identity


def test_restore_contents():
    tensor, other = torch.ones(1), torch.zeros(1)
    identity = compat.contents_identity(tensor)
    compat.exchange_contents(tensor, other)
    for _ in range(2):
        compat.restore_contents(tensor, other, identity)
        assert tensor.item() == 1


def test_inherited_apply():
    module = torch.nn.Linear(1, 1)
    compat.inherited_apply(super(torch.nn.Linear, module))(torch.Tensor.double)
    assert module.weight.dtype == torch.float64


def test_wrap_apply(monkeypatch):
    monkeypatch.setattr(torch.nn.Module, "_apply", torch.nn.Module._apply)  # So that it is restored.
    seen, parent = [], torch.nn.Sequential(torch.nn.ReLU())
    compat.wrap_apply(lambda original: lambda module, fn: seen.append(module) or original(module, fn))
    assert seen == [parent.half(), parent[0]]


def test_module_tables():
    module = torch.nn.BatchNorm1d(1)
    module.child = torch.nn.ReLU()
    tables = compat.module_tables(module)
    assert [next(iter(table)) for table in tables] == ["weight", "running_mean", "child"]
    assert tables == [getattr(module, name) for name in compat.MODULE_TABLES]


def test_is_initialised():
    assert compat.is_initialised(torch.nn.Module())
    assert not compat.is_initialised(object.__new__(torch.nn.Module))


def test_unsaved_buffers():
    module = torch.nn.BatchNorm1d(1)
    module.register_buffer("scratch", torch.ones(1), persistent=False)
    assert compat.unsaved_buffers(module) == {"scratch"}


def test_is_recomputed():
    pruned = prune.identity(torch.nn.Linear(2, 2), "weight")
    for module in (pruned, torch.nn.utils.spectral_norm(torch.nn.Linear(2, 2))):
        assert [compat.is_recomputed(module, name) for name in ("weight", "bias")] == [True, False]


def test_is_scheduler_state():
    optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters())
    stepwise = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    chained = torch.optim.lr_scheduler.ChainedScheduler([stepwise])
    owners = [stepwise, chained, torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer), optimizer]
    assert [compat.is_scheduler_state(owner.state_dict()) for owner in owners] == [True, True, True, False]


def test_compiler_packages():
    compiled = torch.compile(torch.nn.ReLU(), backend="eager")
    for package in compat.COMPILER_PACKAGES:
        importlib.import_module(package)
    for internal in (compiled.dynamo_ctx, torch.ops.aten.neg.default):
        assert type(internal).__module__.startswith(compat.COMPILER_PACKAGES)


def test_is_wrapper():
    plain = torch.ones(1)
    tensors = [plain, torch.nn.Parameter(plain), TwoTensor(plain, plain)]
    assert [compat.is_wrapper(tensor) for tensor in tensors] == [False, False, True]


def test_has_storage():
    assert compat.has_storage(torch.ones(1))
    assert not compat.has_storage(torch.ones(1).to_sparse())


def test_view_base():
    base = torch.ones(2, 2)
    assert compat.view_base(base[1][1:]) is base
    assert compat.view_base(base) is None


def test_sparse_parts():
    dense = torch.tensor([[0.0, 5.0], [0.0, 0.0]])
    tensors = [dense.to_sparse(), dense.to_sparse_csr(), dense.to_sparse_csc()]
    assert [[part.tolist() for part in compat.sparse_parts(tensor)] for tensor in tensors] == [
        [[[0], [1]], [5]],
        [[0, 1, 1], [1], [5]],
        [[0, 0, 1], [0], [5]],
    ]


def test_can_assign_data():
    for parameter in (torch.nn.Parameter(torch.ones(1)), torch.nn.UninitializedParameter()):
        assert compat.can_assign_data(parameter, torch.ones(1).double())
        assert not compat.can_assign_data(parameter, torch.ones(1, device="meta"))
    with torch.inference_mode():
        assert not compat.can_assign_data(torch.ones(1), torch.ones(1))


def test_exchange_contents():
    parameter, seen = torch.nn.Parameter(torch.ones(2)), []
    parameter.register_hook(lambda grad: seen.append("before"))
    parameter.register_post_accumulate_grad_hook(lambda _: seen.append("after"))
    parameter.view_of_it, other = parameter[1:], torch.zeros(3, requires_grad=True)
    compat.exchange_contents(parameter, other)
    parameter.sum().backward()
    assert (type(parameter), parameter.tolist(), other.tolist()) == (torch.nn.Parameter, [0, 0, 0], [1, 1])
    assert (seen, parameter.view_of_it.tolist()) == (["before", "after"], [1])


def test_add_state_hooks():
    calls, module = [], torch.nn.PReLU()
    handles = compat.add_state_hooks(
        module, *[lambda *args: calls.append((args[0], list(args[1]), args[2]))] * 2
    )
    parent = torch.nn.Sequential(module)
    parent.load_state_dict(parent.state_dict())
    for handle in handles:
        handle.remove()
    parent.load_state_dict(parent.state_dict())
    assert calls == [(module, ["0.weight"], "0.")] * 2


def test_hooks_before_loading():
    module = torch.nn.Module()
    module.register_load_state_dict_pre_hook(print)
    module.register_load_state_dict_post_hook(repr)
    assert compat.hooks_before_loading(module) == [print]


def test_compiled_module():
    module = torch.nn.PReLU()
    assert compat.compiled_module(torch.compile(module, backend="eager")) is module
    assert compat.compiled_module(torch.nn.ModuleDict({"_orig_mod": module})) is None


def test_reshard(mesh):
    from torch.distributed import fsdp, tensor

    module = fsdp.fully_shard(torch.nn.Linear(2, 2), mesh=tensor.init_device_mesh("cpu", (1,)))
    module(torch.ones(2))
    assert not isinstance(module.weight, tensor.DTensor)
    compat.reshard(module)
    assert isinstance(module.weight, tensor.DTensor)


@pytest.fixture
def mesh(monkeypatch):
    from torch.distributed.tensor import init_device_mesh

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1, 1))
    torch.distributed.destroy_process_group()


def test_local_tensor(mesh):
    from torch.distributed.tensor import DTensor

    shard = torch.ones(2)
    assert compat.local_tensor(DTensor.from_local(shard, mesh)).data_ptr() == shard.data_ptr()


def test_sharding_order(mesh):
    from torch.distributed.tensor import DTensor, Shard

    assert compat.sharding_order(DTensor.from_local(torch.ones(2, 2), mesh, [Shard(1), Shard(0)])) == (1, 0)


def test_checkpointed_module():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    wrapped = torch.nn.Sequential(checkpoint_wrapper(torch.nn.PReLU()))
    assert list(dict(wrapped.named_parameters())) == [f"0.{compat.CHECKPOINTED_MODULE}.weight"]
    assert list(wrapped.state_dict()) == ["0.weight"]


def test_apply():
    module = torch.nn.PReLU()
    assert getattr(module, compat.APPLY)(torch.Tensor.double).weight.dtype == torch.float64


def test_parameters():
    module = torch.nn.PReLU()
    assert vars(module)[compat.PARAMETERS] == {"weight": module.weight}


def test_buffers():
    module = torch.nn.BatchNorm1d(1)
    assert list(vars(module)[compat.BUFFERS]) == [name for name, _ in module.named_buffers()]


def test_submodules():
    module = torch.nn.Sequential(torch.nn.ReLU())
    assert vars(module)[compat.SUBMODULES] == {"0": module[0]}


def test_copy_each():
    targets = [torch.zeros(2), torch.zeros(3)]
    compat.copy_each(targets, [torch.arange(2), torch.arange(3)])
    assert_same(targets, [torch.arange(2.0), torch.arange(3.0)])


def test_is_dense_like():
    dense = torch.ones(2, 2)
    with torch.inference_mode():
        inference = torch.ones(1)
    assert compat.is_dense_like(dense.half(), dense)
    for other in (dense.t(), dense.to_sparse(), dense.to("meta"), inference):
        assert not compat.is_dense_like(other, dense)


@pytest.mark.parametrize("how", ["overwrite", "swap"])
def test_converts_by_replacing(how):
    choose = getattr(torch.__future__, f"set_{how}_module_params_on_conversion")
    assert not compat.converts_by_replacing()
    choose(True)
    try:
        assert compat.converts_by_replacing()
    finally:
        choose(False)


def test_apply_outside_mode():
    seen = []

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    module = torch.nn.PReLU()
    with Watching() as mode:
        compat.apply_outside_mode(mode, module, torch.Tensor.double)
        torch.ones(1)
    assert (seen, module.weight.dtype) == ([torch.ones], torch.float64)
