"""What crosses the bus when tensors on a device are saved and loaded, and which thread prepares for it."""

import random
import threading

import pytest
import safetensors.torch
import torch
from fsspec.implementations.memory import MemoryFileSystem
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import tensorferry as ferry
import tensorferry.sim
from support import assert_same

MIB = 2**20


def save_in_background(*args):
    ferry.save_async(*args).result()


@pytest.fixture
def downloads(monkeypatch):
    """The size of each copy from a device to the host. A dispatch mode would miss the engine's threads."""
    sizes, copy = [], torch.Tensor.copy_

    def counted(target, source, *args, **options):
        if target.is_cpu and not source.is_cpu:
            sizes.append(source.nbytes)
        return copy(target, source, *args, **options)

    monkeypatch.setattr(torch.Tensor, "copy_", counted)
    return sizes


class Uploads(TorchDispatchMode):
    """Counts the host tensors that are read by operators which write to a device."""

    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        on_host = [t.is_cpu for t in tree_leaves([args, result]) if isinstance(t, torch.Tensor)]
        self.count += 0 if all(on_host) else sum(on_host)
        return result


def small_tensors(device, count=1000):
    dtypes = [torch.float32, torch.int8, torch.bfloat16, torch.int64]
    return {f"t{i}": (torch.arange(i % 37) + i % 50).to(device, dtypes[i % 4]) for i in range(count)}


def holder(state):
    module = nn.Module()
    for name, value in state.items():
        module.register_buffer(name, value)
    return module


@pytest.mark.parametrize("write", [ferry.save, save_in_background])
@pytest.mark.parametrize("name", ["a.pt", "a.safetensors"])
def test_small_tensors_leave_a_device_together(device, downloads, write, name):
    state = small_tensors(device)
    write(state, name)
    assert downloads == [sum(tensor.nbytes for tensor in state.values())]
    read = torch.load if name == "a.pt" else safetensors.torch.load_file
    torch.testing.assert_close(dict(read(name)), state, check_device=False)


def test_small_tensors_of_every_kind_keep_their_values(device):
    def kinds(i):
        values = torch.arange(i, i + 6.0, device=device)
        yield from (values.clone(), nn.Parameter(values.bfloat16().view(2, 3)), values.sum(), values > i + 2)
        yield from (
            values.clone()[1:],
            values.view(2, 3).T,
            torch.complex(values, -values).conj(),
            values[:0],
        )

    state = [tensor for i in range(20) for tensor in kinds(i)]
    ferry.save(state, "a.pt")
    assert_same(torch.load("a.pt"), state)


def test_the_views_of_a_flat_parameter_leave_together(device, downloads):
    state = dict(zip(map(str, range(500)), torch.arange(5000.0, device=device).split(10), strict=True))
    ferry.save(state, "a.safetensors")
    assert downloads == [20000]
    torch.testing.assert_close(safetensors.torch.load_file("a.safetensors"), state, check_device=False)


def test_small_tensors_reach_a_device_together(device):
    state = small_tensors("cpu")
    torch.save(state, "a.pt")
    model = holder({key: torch.zeros_like(t, dtype=torch.float64, device=device) for key, t in state.items()})
    with Uploads() as loading:
        loaded = ferry.load("a.pt", device)
    with Uploads() as filling:
        ferry.load_into(model, "a.pt")
    assert (loading.count, filling.count) == (1, 1)
    assert_same(loaded, small_tensors(device))
    torch.testing.assert_close(dict(model.state_dict()), loaded, check_dtype=False)


def test_small_tensors_of_several_devices_keep_their_places(device, other_device):
    places = [device, other_device, "cpu"]
    state = {key: t.to(places[i % 3]) for i, (key, t) in enumerate(small_tensors("cpu", 200).items())}
    ferry.save(state, "a.pt")
    assert_same(torch.load("a.pt"), state)
    model = holder({key: torch.zeros_like(tensor) for key, tensor in state.items()})
    ferry.load_into(model, "a.pt")
    assert_same(dict(model.state_dict()), state)


def test_a_transposed_tensor_crosses_once(device, downloads):
    weight = torch.arange(3001 * 2003, dtype=torch.int32, device=device).view(3001, 2003).t()
    ferry.save({"odd": weight[0, :3].to(torch.int8), "weight": weight}, "a.safetensors")
    assert sum(downloads) == weight.nbytes + 3
    assert len(downloads) < 30
    assert torch.equal(safetensors.torch.load_file("a.safetensors")["weight"], weight.cpu())


def test_any_view_is_saved_with_its_values(device):
    draw, state = random.Random(0), {}
    for i in range(80):
        shape = [draw.randint(1, 6) for _ in range(draw.randint(1, 4))]
        dtype = draw.choice([torch.uint8, torch.float16, torch.int32, torch.float64, torch.complex64])
        view = torch.arange(torch.Size(shape).numel()).to(dtype).view(shape).to(device)
        view = view[tuple(slice(draw.randrange(size), None, draw.randint(1, 2)) for size in shape)]
        view = view.permute(draw.sample(range(len(shape)), len(shape)))
        state[str(i)] = view.expand(2, *view.shape) if i % 5 == 0 else view
    ferry.save(state, "a.safetensors")
    torch.testing.assert_close(safetensors.torch.load_file("a.safetensors"), state, check_device=False)


def test_a_full_device_still_saves_and_loads(sim):
    state = small_tensors("sim:2", 100) | {"transposed": torch.randn(300, 200, device="sim:2").t()}
    model = holder({key: torch.zeros_like(tensor) for key, tensor in state.items()})
    tensorferry.sim.enable(4, memory=sim.memory_allocated(2))
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(1, device="sim:2")
    ferry.save(state, "a.safetensors")
    ferry.save({key: tensor for key, tensor in state.items() if tensor.is_contiguous()}, "a.pt")
    ferry.load_into(model, "a.pt", strict=False)
    tensorferry.sim.enable(4)
    torch.testing.assert_close(safetensors.torch.load_file("a.safetensors"), state, check_device=False)
    assert_same(list(model.buffers())[:-1], list(state.values())[:-1])


def test_memory_is_pinned_by_the_caller_with_the_tensors_device_current(device, monkeypatch):
    backend, empty, seen = getattr(torch, device.type), torch.empty, set()

    def watched(*args, **options):
        if options.get("pin_memory"):
            seen.add((threading.current_thread(), backend.current_device()))
        return empty(*args, **options)

    values = torch.ones(5 * MIB, device=device)
    monkeypatch.setattr(torch, "empty", watched)
    ferry.save(values, "a.pt", durable=False)
    save_in_background(values, "a.pt")
    ferry.load("a.pt")
    assert seen == {(threading.current_thread(), device.index)}


def test_a_url_is_fetched_to_a_device_as_cheaply_as_to_the_host(device, monkeypatch):
    state = {f"t{i}": torch.full([2**14], float(i)) for i in range(50)}
    ferry.save(state, url := "memory://transfers/a.pt")
    sizes, fetch = [], MemoryFileSystem.cat_file

    def counted(system, path, start, end):
        sizes.append(end - start)
        return fetch(system, path, start, end)

    monkeypatch.setattr(MemoryFileSystem, "cat_file", counted)
    loaded = ferry.load(url, device)
    assert len(sizes) < 12
    assert sum(sizes) < 1.1 * 50 * 2**16
    assert_same({key: value.cpu() for key, value in loaded.items()}, state)
