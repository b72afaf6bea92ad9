"""load, load_into, save and save_async with values on devices. Stock PyTorch is the judge."""

import copy
import io
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import tensorferry as ferry
import tensorferry.sim
from support import assert_same, load_tags, save, tensors_in
from support.archives import flip_bit
from support.processes import run_python
from tensorferry._torch.staging import STAGING_BYTES

CPU = torch.device("cpu")
MIB = 2**20


def state_on(device):
    base = torch.arange(12.0).to(device)
    return {
        "base": base,
        "view": base[2:8].view(2, 3).t(),
        "parameter": nn.Parameter(torch.ones(3, dtype=torch.bfloat16, device=device)),
        "conjugate": torch.tensor([1 + 2j], device=device).conj(),
        "flag": torch.tensor(True, device=device),
        "empty": torch.empty(0, 3, device=device),
        "uint16": torch.tensor([1, 2], dtype=torch.uint16).to(device),
        "step": torch.tensor(7),
    }


def devices_of(state):
    return {path: tensor.device for path, tensor in tensors_in(state).items()}


def large(dtype=torch.int32):
    """Larger than both staging buffers, and no multiple of either."""
    return torch.arange((2 * STAGING_BYTES + 4 * MIB) // 4 + 3, dtype=dtype)


def save_in_background(*args, **options):
    ferry.save_async(*args, **options).result()


def load_by_stock(file, map_location):
    return torch.load(file, ferry.DeviceMap(map_location))


savers = pytest.mark.parametrize("write", [ferry.save, save_in_background])
loaders = pytest.mark.parametrize("read", [ferry.load, load_by_stock])

# A form of map_location, given the saved device and a new one, and the form that stock PyTorch has for it.
FORMS = {
    "none": lambda old, new: (None, None),
    "cpu": lambda old, new: ("cpu", "cpu"),
    "string": lambda old, new: (str(new), str(new)),
    "device": lambda old, new: (new, new),
    "bare type": lambda old, new: (old.type, f"{old.type}:0"),
    "index": lambda old, new: (new.index, new),
    "dict": lambda old, new: ({str(old): str(new)}, {str(old): str(new)}),
    "dict of devices": lambda old, new: ({old: CPU, CPU: new}, {str(old): "cpu", "cpu": str(new)}),
    "dict of indices": lambda old, new: ({old.index: new.index}, {str(old): str(new)}),
    "dict by type": lambda old, new: ({old.type: new}, {str(old): str(new)}),
    "dict that stays": lambda old, new: ({old.type: "cpu", old: None}, None),
    "function that keeps": lambda old, new: (lambda storage, tag: storage, "cpu"),
    "function that moves": lambda old, new: (lambda storage, tag: storage.to(device=new), new),
    "function that names": lambda old, new: (lambda storage, tag: new, new),
    "function that passes": lambda old, new: (lambda storage, tag: None, None),
    "auto": lambda old, new: ("auto", None),
}


@loaders
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_every_form_of_map_location(device, any_device, read, form):
    torch.save(state_on(device), "a.pt")
    ours, stock = form(device, any_device)
    assert_same(read("a.pt", ours), torch.load("a.pt", stock))


@loaders
def test_auto_folds_foreign_devices_onto_the_hosts(device, read):
    count = device.index + 1
    state = {"far": torch.arange(3), "foreign": torch.arange(4), "step": torch.tensor(7)}
    save(state, "a.pt", place={"far": f"{device.type}:{count + device.index}", "foreign": f"xpu:{count}"})
    homes = {"far": device, "foreign": torch.device(device.type, 0), "step": CPU}
    assert_same(read("a.pt", "auto"), {key: state[key].to(homes[key]) for key in state})


@loaders
def test_a_missing_device_is_named_beside_the_hosts(device, read):
    missing = f"{device.type}:{device.index + 1}"
    save(torch.ones(1), "a.pt", missing)
    with pytest.raises(ferry.DeviceError, match=rf"(?s)onto {missing}.*This host has.*{device.type}:0"):
        read("a.pt", None)


@pytest.mark.parametrize("rest", ["cpu", lambda storage, tag: storage])
def test_place_wins_over_map_location(device, any_device, rest):
    state = {
        "encoder": {"a": torch.arange(2), "b": torch.arange(3)},
        "head": torch.ones(2),
        "x": torch.ones(1),
    }
    save(state, "a.pt", "cuda:7")
    loaded = ferry.load("a.pt", rest, place={"encoder": device, "head": any_device.index})
    assert devices_of(loaded) == {"encoder/a": device, "encoder/b": device, "head": any_device, "x": CPU}
    torch.testing.assert_close(loaded, state, check_device=False)


@pytest.mark.parametrize("kind", ["legacy", "file object", "mmap", "safetensors"])
def test_other_inputs_reach_the_device(device, kind):
    state = {"a": torch.arange(5, dtype=torch.int8), "b": torch.randn(3, 2)}
    if kind == "safetensors":
        safetensors.torch.save_file(state, "a")
    else:
        save(state, "a", "cuda:7", legacy=kind == "legacy")
    file = io.BytesIO(Path("a").read_bytes()) if kind == "file object" else "a"
    loaded = ferry.load(file, device, mmap=kind == "mmap")
    torch.testing.assert_close(loaded, {key: value.to(device) for key, value in state.items()})


@savers
def test_saves_are_what_stock_save_writes(device, write):
    state = state_on(device)
    torch.save(state, "stock.pt")
    write(state, "ours.pt")
    assert load_tags("ours.pt") == load_tags("stock.pt")
    assert_same(torch.load("ours.pt"), torch.load("stock.pt"))


@savers
@pytest.mark.parametrize("shape", [(1,), (1, 1)])
@pytest.mark.parametrize("stride", [0, 2])
def test_one_element_is_saved_at_any_stride(device, write, shape, stride):
    state = {"one": torch.full([], 3.0, device=device).as_strided(shape, [stride] * len(shape))}
    write(state, "a.pt")
    assert_same(torch.load("a.pt"), state)
    write(state, "a.safetensors")
    assert torch.equal(safetensors.torch.load_file("a.safetensors")["one"], torch.full(shape, 3.0))


@pytest.mark.parametrize("write", [torch.save, ferry.save, save_in_background])
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_sparse_tensors(device, any_device, write, layout):
    sparse = torch.eye(3).to_sparse(layout=layout).to(device)
    write({"sparse": sparse}, "a.pt")
    assert {row.device for row in ferry.inspect("a.pt").tensors} == {str(device)}
    assert_same(torch.load("a.pt")["sparse"], sparse)
    for target in (device, any_device, CPU):
        assert_same(ferry.load("a.pt", {device: target})["sparse"], sparse.to(target))


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_sparse_indices_are_checked_for_a_device(device, layout, monkeypatch):
    def on_host_only(build):
        def checked(*parts, check_invariants, device, **options):
            assert not check_invariants or device == CPU, "a GPU's check is an assertion that ends its use"
            return build(*parts, check_invariants=check_invariants, device=device, **options)

        return checked

    for name in ("sparse_coo_tensor", "sparse_compressed_tensor"):
        monkeypatch.setattr(torch, name, on_host_only(getattr(torch, name)))
    sparse = torch.eye(3).to_sparse(layout=layout)
    (sparse.indices() if layout == torch.sparse_coo else sparse.col_indices())[..., -1] = 7
    torch.save(sparse, "a.pt")
    with pytest.raises(ferry.DamagedFileError, match="a sparse tensor is inconsistent"):
        ferry.load("a.pt", device)


@savers
def test_saving_under_other_tags_moves_nothing(device, write):
    state = state_on(device)
    write(state, "a.pt", map_location={device: "cpu"})
    assert_same(torch.load("a.pt"), state_on(CPU))
    assert_same(state, state_on(device))


@savers
def test_views_are_saved_as_safetensors(device, write):
    base = large().to(device)
    state = {"strided": base[3:].view(1024, -1).t(), "small": torch.arange(6.0, device=device)[1::2]}
    write(state, "a.safetensors")
    torch.testing.assert_close(safetensors.torch.load_file("a.safetensors"), state, check_device=False)


@savers
def test_storages_larger_than_the_buffers(device, any_device, write):
    state = [torch.ones(3, dtype=torch.int8, device=device), large().to(device), (-large()).to(any_device)]
    with torch.inference_mode():
        write(state, "a.pt")
    assert_same(torch.load("a.pt"), state)
    assert_same(ferry.load("a.pt"), state)


def test_a_background_save_holds_the_values_at_its_call(device):
    values = large().to(device)
    future = ferry.save_async(values, "a.pt")
    values.zero_()
    future.result()
    assert torch.equal(torch.load("a.pt", "cpu"), large())


def network():
    model = nn.Sequential(nn.Embedding(5, 4), nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.Linear(4, 5))
    model[3].weight = model[0].weight
    return model.to(memory_format=torch.channels_last)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("start", ["device", "cpu", "meta"])
def test_load_into(device, start, dtype):
    save(network().state_dict(), "a.pt", "cuda:7")
    expected = network().to(device, dtype)
    expected.load_state_dict(torch.load("a.pt", "cpu"))
    with torch.device(device if start == "device" else start):
        model = network().to(dtype)
    before = model[0].weight
    ferry.load_into(model, "a.pt", device=None if start == "device" else device)
    assert_same(model.state_dict(), expected.state_dict())
    assert model[3].weight is model[0].weight
    assert (model[0].weight is before) == (start != "meta")


def test_load_into_a_module_that_spans_devices(device, other_device):
    model, source = (nn.Sequential(*(nn.Linear(2, 2) for _ in range(3))) for _ in range(2))
    for module in (model, source):
        module[0].to(device)
        module[1].to(other_device)
    model[1].register_load_state_dict_pre_hook(lambda *_: None)
    torch.save(source.state_dict(), "a.pt")
    ferry.load_into(model, "a.pt")
    assert_same(model.state_dict(), source.state_dict())


def holder(**buffers):
    module = nn.Module()
    for name, value in buffers.items():
        module.register_buffer(name, value)
    return module


def test_load_into_casts_across_the_buffers_edges(device):
    state = {"odd": torch.ones(3, dtype=torch.int8), "large": large()}
    torch.save(state, "a.pt")
    model = holder(**{key: torch.zeros_like(value, dtype=torch.float64) for key, value in state.items()})
    ferry.load_into(model, "a.pt", device=device)
    assert torch.equal(model.large.cpu(), large(torch.float64))


def test_damage_is_named_on_the_way_to_a_device(device):
    torch.save({"small": torch.ones(2), "large": large()}, "a.pt")
    flip_bit("a.pt", "data/1", STAGING_BYTES + 5)
    with pytest.raises(ferry.DamagedFileError, match=r"(?s)a\.pt.*large"):
        ferry.load("a.pt", device)
    assert (ferry.load("a.pt", device, verify=False)["large"].cpu() != large()).sum() == 1
    model = holder(small=torch.zeros(2), large=torch.zeros_like(large())).to(device)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ferry.DamagedFileError, match="large"):
        ferry.load_into(model, "a.pt")
    assert_same(model.state_dict(), before)


def test_no_device_memory_beyond_the_tensors(device):
    backend = getattr(torch, device.type)
    model = holder(large=large()).to(device)
    backend.reset_peak_memory_stats(device)
    before = backend.memory_allocated(device)
    ferry.save(model.state_dict(), "a.pt")
    save_in_background(model.state_dict(), "a.pt")
    ferry.load_into(model, "a.pt")
    assert backend.max_memory_allocated(device) <= before


@pytest.mark.parametrize("write", [ferry.save, save_in_background])
def test_a_save_lets_go_of_the_device_memory(sim, write):
    before = sim.memory_allocated(2)
    write(torch.ones(MIB, device="sim:2"), "a.pt")
    assert sim.memory_allocated(2) <= before


def test_a_load_that_does_not_fit_gives_its_memory_back(sim):
    torch.save([torch.ones(MIB) for _ in range(3)], "a.pt")
    tensorferry.sim.enable(4, memory="10MiB")
    before = sim.memory_allocated(2)
    with pytest.raises(torch.OutOfMemoryError):
        ferry.load("a.pt", "sim:2")
    assert sim.memory_allocated(2) <= before


def test_host_memory_is_bounded(device, is_simulated):
    # Simulated devices are in host memory too, so their bytes are taken off.
    code = f"""
        import re, torch, tensorferry as ferry, tensorferry.sim
        if {device.type == "sim"}:
            tensorferry.sim.enable()

        def resident(field):
            return 1024 * int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1])

        def print_growth(work, on_device=0):
            with open("/proc/self/clear_refs", "w") as peak:
                peak.write("5")
            before = resident("VmRSS")
            work()
            print(resident("VmHWM") - before - on_device * {is_simulated})

        model = torch.nn.Linear(8192, 8192, device="{device}")
        ferry.save(model.bias, "a.pt"), ferry.load("a.pt"), ferry.load_into
        print_growth(lambda: ferry.save(model.state_dict(), "a.pt", durable=False))
        print_growth(lambda: ferry.load_into(model, "a.pt"))
        print_growth(lambda: ferry.load("a.pt"), model.weight.nbytes)
    """
    growth = [int(line) // MIB for line in run_python(code).split()]
    assert len(growth) == 3
    assert max(growth) < 128, "half of the tensor"


def test_four_devices_save_and_one_loads(sim):
    state = {f"on{index}": torch.full([2], index, device=f"sim:{index}") for index in range(4)}
    torch.save(state, "stock.pt")
    ferry.save(state, "ours.pt")
    code = """
        import pytest, torch, tensorferry as ferry, tensorferry.sim
        tensorferry.sim.enable(devices=1)
        for file in ("stock.pt", "ours.pt"):
            with pytest.raises(RuntimeError, match="Attempting to deserialize object on SIM device 1 but"):
                torch.load(file)
            with pytest.raises(ferry.DeviceError, match="sim:3"):
                ferry.load(file)
            for state in (ferry.load(file, "auto"), torch.load(file, ferry.DeviceMap("auto"))):
                joined = torch.cat(list(state.values()))
                print(joined.device, joined.tolist())
    """
    assert run_python(code).splitlines() == ["sim:0 [0, 0, 1, 1, 2, 2, 3, 3]"] * 4
