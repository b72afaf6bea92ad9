"""`ferry.to` on tensor subclasses, wrappers that own placement, graphs, slices and bookkeeping."""

import random

import pytest
import torch
import torch.distributed as dist
from torch import nn

import tensorferry as ferry

CPU = torch.device("cpu")
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def mesh(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.device_mesh.init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


class Refuses:
    def __init__(self):
        self.tensor = torch.ones(1)

    def to(self, *args):
        raise LookupError


def fails_late(module):
    ferry.on_move(module, lambda *_: Refuses().to())
    return module


@pytest.mark.parametrize(
    "wrap", [nn.Sequential, type("Own", (nn.Sequential,), {"to": lambda *a: nn.Module.to(*a)})]
)
def test_a_dtensor_parameter_and_its_shard_stay_in_step(mesh, wrap):
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    layer = parallelize_module(nn.Linear(4, 4), mesh, ColwiseParallel())
    weight, values = layer.weight, layer.weight.to_local().detach().clone()
    weight.no_decay = True
    layer(torch.ones(1, 4)).sum().backward()
    with pytest.raises(LookupError):
        ferry.to([wrap(layer), fails_late(nn.ReLU())], torch.bfloat16)
    assert weight.dtype == weight.grad.to_local().dtype == torch.float32
    assert torch.equal(weight.to_local(), values)
    ferry.to(wrap(layer), torch.bfloat16)
    assert (layer.weight is weight, weight.no_decay, isinstance(weight, nn.Parameter)) == (True,) * 3
    assert weight.dtype == weight.to_local().dtype == weight.grad.to_local().dtype == torch.bfloat16
    layer(torch.ones(1, 4, dtype=torch.bfloat16)).sum().backward()
    assert weight.grad.to_local().tolist() == [[2] * 4] * 4


def test_a_fully_sharded_model_is_refused_and_its_attributes_can_still_move(mesh):
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(nn.Linear(4, 4), mesh=mesh)
    with pytest.raises(ferry.Error, match="before fully_shard"):
        ferry.to([model], torch.float64)
    model = fully_shard(ferry.to(nn.Linear(4, 4), torch.float64), mesh=mesh)
    model.mask = torch.ones(4)
    ferry.to(model, torch.float64)
    model(model.mask).sum().backward()
    assert model.weight.grad.dtype == torch.float64


class Packed(nn.Parameter):
    """Like a 4-bit weight, it makes a new object in `to`, and keeps its scales in float32."""

    def to(self, *args, **kwargs):
        new = Packed(super().to(*args, **kwargs), requires_grad=False)
        new.scales, new.shape_on_host = self.scales.to(new.device), self.shape_on_host
        return new


def test_a_parameter_with_its_own_to_decides_for_its_attributes(device):
    module = nn.Module()
    module.weight = weight = Packed(torch.ones(2), requires_grad=False)
    weight.scales, weight.shape_on_host, weight.added = (
        torch.tensor([1 / 3]),
        torch.tensor([2]),
        torch.ones(1),
    )
    with pytest.warns(UserWarning, match="leaves weight/shape_on_host on cpu"):
        ferry.to(module, device, torch.float16)
    assert (module.weight is weight, weight.device, weight.dtype) == (True, device, torch.float16)
    assert (weight.scales.device, weight.scales.dtype) == (device, torch.float32)
    assert (weight.shape_on_host.device, weight.added.device) == (CPU, device)


@pytest.mark.gpu
def test_data_parallel_follows_its_module():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    model, x = nn.DataParallel(nn.Linear(2, 2).cuda(0), [0, 1]), torch.rand(4, 2)
    expected = model(x).cpu()
    for target, ids in [("cuda:1", [1, 0]), ("cpu", []), ("cuda:0", [0, 1])]:
        output = ferry.to(model, target)(x)
        assert (output.device, model.device_ids) == (torch.device(target), ids)
        torch.testing.assert_close(output.cpu(), expected)


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        shifted = x + torch.arange(4, device=x.device) + torch.tensor([1.0, 2, 3, 4]).to(x.device)
        return self.linear(shifted) + torch.zeros(4, dtype=x.dtype, device=x.device)


@pytest.fixture(scope="module")
def exported():
    return torch.export.export(Positions(), (torch.ones(1, 4),))


@pytest.mark.parametrize("whole", [False, True], ids=["module", "program"])
def test_an_exported_graph_has_its_devices_moved(exported, whole, device):
    obj, x = exported if whole else exported.module(), torch.rand(1, 4)
    expected = exported.module()(x)
    for target in (device, CPU):
        with pytest.raises(LookupError):
            ferry.to([obj, fails_late(nn.ReLU())], "meta")
        ferry.to(obj, target)
        output = (obj.module() if whole else obj)(x.to(target))
        assert output.device == target
        assert not whole or {
            step.meta["val"].device for step in obj.graph.nodes if step.op == "placeholder"
        } == {target}
        torch.testing.assert_close(output.cpu(), expected)


def test_a_cast_of_an_exported_graph_warns_of_the_dtypes_in_it():
    module = torch.export.export(Positions(), (torch.ones(1, 4),)).module()
    with pytest.warns(UserWarning, match="exported with torch.float32 written into it"):
        ferry.to(module, torch.float64)


def test_a_device_that_a_graph_chose_on_purpose_stays(device, other_device):
    class Reports(nn.Linear):
        def forward(self, x):
            return (x @ self.weight + x.new_ones(2, device=device)).to("cpu")

    module = ferry.to(torch.fx.symbolic_trace(Reports(2, 2, device=device)), other_device)
    assert module(torch.ones(2, device=other_device)).device == CPU


@pytest.mark.filterwarnings("ignore")
def test_torchscript_with_a_device_in_its_code_is_refused(device):
    from torch.jit._trace import trace

    model, x = Positions(), torch.ones(1, 4)
    with pytest.raises(ferry.Error, match="trace it again there"):
        ferry.to(trace(model, x), device)
    assert trace(ferry.to(model, device), x.to(device))(x.to(device)).device == device


def test_a_grad_scaler_keeps_its_scale(device):
    model, scaler = nn.Linear(2, 2), torch.amp.GradScaler("cpu")
    scaler.scale(model(torch.ones(2)).sum())
    ferry.to((model, scaler), device, torch.float16)
    assert scaler.scale(torch.ones((), device=device)).item() == scaler.get_scale() == 65536


def test_a_bare_device_name_stays_while_it_is_right(device):
    module = nn.Linear(1, 1)
    module.device = device.type
    assert ferry.to(module, torch.device(device.type, 0)).device == device.type
    assert ferry.to(module, "cpu").device == "cpu"


def test_state_in_a_parameter_group_moves_and_the_learning_rate_stays(device):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=torch.tensor(0.1))
    group = optimizer.param_groups[0]
    group["running_sum"] = torch.zeros(())
    assert [row.path for row in ferry.audit(model.to(device), optimizer).strays] == [
        "optimizer/param_groups/0/running_sum"
    ]
    ferry.to(optimizer, device, torch.bfloat16)
    assert (group["running_sum"].device, group["running_sum"].dtype) == (device, torch.float32)
    assert group["lr"].device == CPU


def test_rng_state_comes_back_to_the_host(device):
    state = {"weight": torch.ones(1), "rng": {"cpu": torch.get_rng_state().to(device)}}
    expected = torch.rand(2)
    assert [(row.path, row.belongs_on) for row in ferry.audit(state).strays] == [("rng/cpu", "cpu")]
    torch.set_rng_state(ferry.to(state, device)["rng"]["cpu"])
    assert torch.equal(torch.rand(2), expected)


def held_bytes(tensors):
    return sum({t.untyped_storage()._cdata: t.untyped_storage().nbytes() for t in tensors}.values())


def test_slices_move_their_own_elements(device):
    data = torch.arange(8 * 5000.0).view(8, 5000)
    for slices, elements in [
        ([data[:, :16]], 8 * 16),
        ([data[:, 7]], 8),
        ([data[::2, 100:104].t()], 16),
        ([data[:, :1].expand(8, 99)], 8),
        ([data[:, :16], data[:, 1:17], data[:, 17]], 8 * 18),
        ([data[0, :4], data[7, -4:]], 8),
    ]:
        moved = ferry.to(list(slices), device)
        assert [t.tolist() for t in moved] == [t.tolist() for t in slices]
        assert held_bytes(moved) == 4 * elements


@pytest.mark.parametrize("dtype", [None, torch.float64])
def test_random_slices_keep_their_values_and_share_what_they_shared(dtype, device):
    rng = random.Random(0)

    def random_slice(data):
        picks = [
            slice(low := rng.randrange(n), rng.randint(low + 1, n), rng.choice([1, 1, 2])) for n in data.shape
        ]
        view = data[tuple(picks)].permute(rng.sample(range(3), 3))
        return rng.choice([view, view[0], view.unfold(0, 1, 1), view[None].expand(2, -1, -1, -1)])

    for _ in range(150):
        data = torch.arange(4 * 6 * 30.0).view(4, 6, 30)
        slices = [random_slice(data) for _ in range(rng.randint(1, 3))]
        moved = ferry.to(list(slices), device, dtype)
        assert held_bytes(moved) <= data.numel() * moved[0].itemsize
        for first in (slices[0], moved[0]):
            first[(0,) * first.dim()] = -1
        assert [t.tolist() for t in moved] == [t.tolist() for t in slices]
