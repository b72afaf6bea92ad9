"""Devices behave as GPUs do. Whatever takes `device` is also put to real CUDA, which is the judge of that."""

import copy
import io
import pickle
import threading

import pytest
import torch
from torch import nn

import tensorferry
import tensorferry.sim
from support import load_tags

MIB = 2**20


def test_values_travel_as_copies(device, other_device):
    source = torch.arange(6.0).reshape(2, 3).t()
    first = source.to(device)
    second = first.to(other_device, torch.int64, non_blocking=True)
    first += 1
    assert (first.device, second.device, first.stride()) == (device, other_device, source.stride())
    assert source.tolist() == second.tolist() == (first - 1).tolist()
    assert f"device='{device}'" in repr(first)


MIXES = {
    "add": lambda a, b: a + b,
    "add in place": lambda a, b: a.add_(b),
    "out": lambda a, b: torch.add(a, a, out=b),
    "matmul": lambda a, b: a @ b,
    "cat": lambda a, b: torch.cat([a, b]),
    "stack of scalars": lambda a, b: torch.stack([a.sum(), b.sum()]),
    "into a scalar": lambda a, b: a.sum().add_(b.sum()) + b.sum().add_(a.sum()),
    "where": lambda a, b: torch.where(a > 0, b, b),
    "equal": torch.equal,
    "embedding": lambda a, b: nn.functional.embedding(a.long(), b),
    "loss": lambda a, b: nn.functional.cross_entropy(a, b[0].long()),
    "layer norm": lambda a, b: nn.functional.layer_norm(a, [2], b[0]),
    "foreach": lambda a, b: torch._foreach_add([a], [b]),
}


@pytest.mark.parametrize("mix", MIXES.values(), ids=MIXES)
@pytest.mark.parametrize("partner", ["cpu", "other_device"])
def test_devices_do_not_mix(device, mix, partner, request):
    here = torch.ones(2, 2, device=device)
    there = here.to(partner if partner == "cpu" else request.getfixturevalue(partner))
    mix(here.clone(), here.clone())
    for pair in ((here, there), (there, here)):
        with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
            mix(*pair)


@pytest.mark.parametrize(
    "make", [lambda: nn.Conv1d(2, 2, 1), lambda: nn.LSTM(2, 2), lambda: nn.BatchNorm1d(2)]
)
def test_a_module_and_its_input_do_not_mix(device, make):
    for module, values in (
        (make(), torch.ones(2, 2, 2, device=device)),
        (make().to(device), torch.ones(2, 2, 2)),
    ):
        with pytest.raises(RuntimeError, match=r"same device|should be the same"):
            module(values)


def test_a_cpu_scalar_counts_as_a_number(device):
    values, two = torch.ones(2, device=device), torch.tensor(2.0)
    for result in (
        values * two,
        two * values,
        values.masked_fill(values > 0, two),
        values.clone().fill_(two),
    ):
        assert (result.device, result.tolist()) == (device, [2, 2])
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2) * two.to(device)
    with pytest.raises(RuntimeError, match="same device"):
        values * two[None]


def test_a_cpu_scalar_is_no_number_to_other_operators(device):
    values = torch.ones(2, device=device)
    for call in (
        lambda: values.index_select(0, torch.tensor(0)),
        lambda: values.gather(0, torch.tensor(0)),
        lambda: nn.functional.nll_loss(values, torch.tensor(0)),
    ):
        with pytest.raises(RuntimeError, match="same device"):
            call()


def test_indices_may_be_on_the_cpu(device):
    values, index = torch.arange(3.0, device=device), torch.tensor([2, 0])
    assert values[index].tolist() == [2, 0]
    values[torch.tensor([False, True, False])] = 7
    assert values.tolist() == [0, 7, 2]
    with pytest.raises(RuntimeError, match="indices should be either on cpu or on the same device"):
        values.cpu()[index.to(device)]


def test_numpy_is_refused(device):
    with pytest.raises(
        TypeError, match=rf"can't convert {device} device type tensor to numpy. Use Tensor.cpu"
    ):
        torch.ones(2, device=device).numpy()


def test_a_missing_device_is_refused(device):
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.ones(2).to(f"{device.type}:{device.index + 1}")


def test_a_bare_type_is_the_threads_current_device(device):
    backend, seen = getattr(torch, device.type), []
    with backend.device(device):
        assert torch.ones(1, device=device.type).device == device
        thread = threading.Thread(target=lambda: seen.append(backend.current_device()))
        thread.start()
        thread.join()
    assert seen == [0] == [torch.ones(1).to(device.type).device.index]


def test_views_and_resizing_keep_to_one_storage(device):
    base = torch.zeros(4, device=device)
    view = base[:2]
    base.resize_(1000)
    view.unfold(0, 1, 1).fill_(1)
    assert base[:4].tolist() == [1, 1, 0, 0]
    out = torch.empty(0, device=device)
    assert torch.add(view, 1, out=out) is out
    assert (out.untyped_storage().device, out.tolist()) == (device, [2, 2])


def test_gradients_cross_devices(device, other_device):
    leaves = [torch.full([2], 2.0, device=d, requires_grad=True) for d in ("cpu", device, other_device)]
    ((leaves[0].to(device) * leaves[1]).to(other_device) * leaves[2]).cpu().sum().backward()
    assert [(leaf.grad.device, leaf.grad.tolist()) for leaf in leaves] == [(x.device, [4, 4]) for x in leaves]


def test_a_gradient_of_zeros_without_memory(device):
    values = torch.ones(2, device=device, requires_grad=True)
    (values.sgn() + values).sum().backward()
    assert values.grad.tolist() == [1, 1]


def test_mode_into_given_tensors(device):
    out = torch.empty(0, device=device), torch.empty(0, dtype=torch.int64, device=device)
    torch.mode(torch.tensor([1.0, 2, 2], device=device), out=out)
    assert out[0].item() == 2


def test_autograd_notices_a_change_in_place(device):
    result = torch.ones(2, device=device, requires_grad=True).exp()
    result.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_moving_a_module_keeps_parameters_and_ties(device):
    model = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 3))
    model[1].weight = model[0].weight
    model(torch.tensor([1])).sum().backward()
    before = list(model.parameters())
    for target in (device, torch.device("cpu")):
        model.to(target)
        assert model[1].weight is model[0].weight
        assert [id(p) for p in model.parameters()] == [id(p) for p in before]
        assert {t.device for p in before for t in (p, p.grad)} == {target}


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_copies_stay_on_the_device(device, clone):
    original = nn.Linear(2, 2, device=device)
    weight = clone(original).weight
    assert weight.data_ptr() != original.weight.data_ptr()
    torch.testing.assert_close(weight, original.weight)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr])
def test_sparse_tensors_move_and_save(device, other_device, layout):
    dense = torch.eye(4)
    sparse = dense.to_sparse(layout=layout, blocksize=(2, 2) if layout == torch.sparse_bsr else None).to(
        device
    )
    torch.save(sparse, "sparse.pt")
    for value, home in ((torch.load("sparse.pt"), device), (sparse.to(other_device), other_device)):
        assert (value.layout, value.device, value.values().device) == (layout, home, home)
        assert torch.equal(value.cpu().to_dense(), dense)
        assert torch.equal(value.to_dense(), dense.to(home))


def test_sparse_invariants_are_checked(device):
    indices, values = torch.tensor([[1, 0], [0, 1]], device=device), torch.ones(2, device=device)
    with pytest.raises(RuntimeError, match="uncoalesced"):
        torch.sparse_coo_tensor(indices, values, (2, 2), is_coalesced=True, check_invariants=True)
    sparse = torch.sparse_coo_tensor(indices, values, (2, 2), check_invariants=True)
    assert torch.empty_like(sparse, device="cpu").is_cpu


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_nested_tensors(device, layout):
    nested = torch.nested.nested_tensor([torch.ones(1, 2), torch.ones(2, 2)], layout=layout).to(device)
    doubled = (nested * 2).relu_()
    assert [part.device for part in doubled.unbind()] == [device] * 2
    assert [part.tolist() for part in doubled.cpu().unbind()] == [[[2, 2]], [[2, 2], [2, 2]]]


def test_stock_save_records_the_device(device):
    torch.save({"a": torch.arange(3, device=device), "b": torch.ones(1)}, "a.pt")
    assert load_tags("a.pt") == {"a": str(device), "b": "cpu"}
    torch.testing.assert_close(torch.load("a.pt")["a"], torch.arange(3, device=device))


def test_stock_save_in_the_old_format(device):
    file = io.BytesIO()
    torch.save(torch.arange(3, device=device), file, _use_new_zipfile_serialization=False)
    file.seek(0)
    torch.testing.assert_close(torch.load(file, weights_only=False), torch.arange(3, device=device))


def test_a_generator_belongs_to_its_device(device):
    generator = torch.Generator(device).manual_seed(1)
    state = generator.get_state()
    first = torch.randn(3, device=device, generator=generator)
    assert torch.equal(first, torch.randn(3, device=device, generator=generator.set_state(state)))
    with pytest.raises(RuntimeError, match=f"Expected a '{device.type}' device type for generator"):
        torch.randn(3, device=device, generator=torch.Generator())


def test_a_data_loader_pins_memory(device):
    older = {"pin_memory_device": device.type} if torch.__version__ < "2.7" else {}
    (batch,) = torch.utils.data.DataLoader(torch.arange(4), batch_size=4, pin_memory=True, **older)
    assert batch.is_pinned()
    assert not torch.arange(4).is_pinned()
    assert batch.to(device, non_blocking=True).tolist() == [0, 1, 2, 3]


def test_streams_and_events_can_be_used(device):
    backend = getattr(torch, device.type)
    with backend.device(device):
        stream, start, end = (
            backend.Stream(),
            backend.Event(enable_timing=True),
            backend.Event(enable_timing=True),
        )
        with backend.stream(stream):
            start.record()
            values = torch.ones(2, device=device)
            end.record()
        backend.current_stream().wait_stream(stream)
        backend.synchronize()
    assert start.elapsed_time(end) >= 0
    assert values.tolist() == [1, 1]


def test_memory_is_counted_per_device(sim):
    before, elsewhere = sim.memory_allocated(3), sim.memory_allocated(2)
    sim.reset_peak_memory_stats(3)
    made = torch.empty(MIB, dtype=torch.uint8, device="sim:3")
    view, computed = made[1:], made + 1
    assert tensorferry.sim.memory_allocated("sim:3") == before + 2 * MIB
    del made, computed
    assert (sim.memory_allocated(view.device), sim.memory_allocated(2)) == (before + MIB, elsewhere)
    del view
    assert (sim.memory_allocated(3), sim.max_memory_allocated(3)) == (before, before + 2 * MIB)


@pytest.mark.parametrize(
    "exceed",
    [
        torch.empty_like,
        torch.neg,
        lambda held: held.cpu().to(held.device),
        lambda held: held.resize_(2 * len(held)),
        lambda held: held.untyped_storage().resize_(2 * len(held)),
        lambda held: torch.neg(held, out=held.new_empty(0)),
        lambda held: held[:, None] * held,  # More than the host has.
    ],
)
def test_the_limit_raises_and_loses_nothing(sim, exceed):
    tensorferry.sim.enable(4, memory="16MiB")
    held = torch.ones(10 * MIB, dtype=torch.uint8, device="sim:2")
    used = sim.memory_allocated(2)
    with pytest.raises(torch.OutOfMemoryError, match=r"sim:2 has a total capacity of 16\.00 MiB"):
        exceed(held)
    assert sim.memory_allocated(2) == used
    assert torch.equal(held.to("sim:0").cpu(), torch.ones(10 * MIB, dtype=torch.uint8))


def test_free_memory_follows_the_limit(sim):
    if not hasattr(torch.accelerator, "get_memory_info"):
        pytest.skip("this PyTorch cannot ask")
    tensorferry.sim.enable(4, memory="2GiB")
    held = torch.empty(MIB, device="sim:2")
    assert torch.accelerator.get_memory_info(held.device) == (2**31 - sim.memory_allocated(2), 2**31)


@pytest.mark.parametrize("device_name", ["cpu", "sim:4", 4])
def test_memory_of_no_such_device(sim, device_name):
    with pytest.raises(tensorferry.ArgumentError, match="sim"):
        tensorferry.sim.memory_allocated(device_name)
