"""Every form of `map_location`, as far as the CPU and meta can show it."""

import io

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

import tensorferry as ferry
from support import FIXTURES, assert_same, save, tensors_in
from support.archives import flip_bit

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a host that lacks the saved devices")
CPU, META = torch.device("cpu"), torch.device("meta")


def state():
    base = torch.arange(6.0)
    return {"a": base, "view": base[2:], "b": torch.nn.Parameter(torch.ones(2)), "host": torch.arange(3)}


@pytest.fixture(params=[False, True], ids=["zip", "legacy"])
def file(request):
    return save(state(), "in.pt", place={"a": "cuda:1", "b": "cuda:3"}, legacy=request.param)


def where(loaded):
    return " ".join(str(tensor.device) for tensor in tensors_in(loaded).values())


STOCK_FORMS = {
    "string": "cpu",
    "indexed": "cpu:0",
    "device": CPU,
    "dict": {"cuda:1": "cpu", "cuda:3": "cpu"},
    "function": lambda storage, _: storage,
    "function that copies": lambda storage, _: storage.clone(),
    "function that leaves some": lambda storage, tag: None if tag == "cpu" else storage.cpu(),
    "meta": "meta",
    "meta device": META,
    "dict with meta": {"cuda:1": "meta", "cuda:3": "cpu"},
}


@pytest.mark.parametrize("name", STOCK_FORMS)
def test_forms_that_torch_takes(name):
    save(state(), "in.pt", place={"a": "cuda:1", "b": "cuda:3"})
    form = STOCK_FORMS[name]
    # Some versions of PyTorch know the CPU only without an index.
    expected = torch.load("in.pt", "cpu" if name == "indexed" else form)
    assert_same(ferry.load("in.pt", form), expected)
    assert_same(ferry.load("in.pt", ferry.DeviceMap(form)), expected)
    assert_same(torch.load("in.pt", ferry.DeviceMap(form)), expected)


NEW_FORMS = {
    "auto": ("auto", "cpu cpu cpu cpu"),
    "devices": ({torch.device("cuda:1"): META, torch.device("cuda", 3): CPU}, "meta meta cpu cpu"),
    "int keys": ({1: "cpu", 3: "meta"}, "cpu cpu meta cpu"),
    "bare type": ({"cuda": "meta"}, "meta meta meta cpu"),
    "bare device": ({torch.device("cuda"): "cpu"}, "cpu cpu cpu cpu"),
    "exact wins": ({"cuda": "cpu", "cuda:3": "meta"}, "cpu cpu meta cpu"),
    "None stays": ({"cuda": "meta", "cpu": None}, "meta meta meta cpu"),
    "one hop": ({"cuda": "cpu", "cpu": "meta"}, "cpu cpu cpu meta"),
    "function of devices": (lambda _, tag: META if tag == "cuda:3" else CPU, "cpu cpu meta cpu"),
    "function of strings": (lambda _, tag: "meta" if tag == "cuda:1" else "cpu", "meta meta cpu cpu"),
}


@pytest.mark.parametrize("name", NEW_FORMS)
def test_forms_that_torch_ignores_or_crashes_on(file, name):
    form, expected = NEW_FORMS[name]
    loaded = ferry.load(file, form)
    assert where(loaded) == expected
    assert loaded["a"].untyped_storage()._cdata == loaded["view"].untyped_storage()._cdata
    assert all(tensor.is_meta or torch.equal(tensor, state()[key]) for key, tensor in loaded.items())
    assert where(torch.load(file, ferry.DeviceMap(form), weights_only=False)) == expected


def test_function_sees_each_storage_once_with_its_values(file):
    seen = []

    def note(storage, tag):
        seen.append((tag, bytes(storage.tolist())))
        return storage

    ferry.load(file, note)
    tags = {"a": "cuda:1", "b": "cuda:3", "host": "cpu"}
    assert seen == [(tag, state()[key].detach().numpy().tobytes()) for key, tag in tags.items()]


def test_error_of_a_function_reaches_the_caller(file):
    with pytest.raises(ZeroDivisionError):
        ferry.load(file, lambda storage, tag: 1 / 0)


def test_wrapper_follows_a_function():
    save(TwoTensor(torch.ones(2), torch.zeros(2)), "in.pt")
    loaded = ferry.load("in.pt", lambda storage, tag: "meta", weights_only=False)
    assert (loaded.device, loaded.a.device, loaded.b.device) == (META, META, META)


@pytest.mark.parametrize("form", ["cpu", {"cuda": "cpu"}, "auto", lambda storage, _: storage])
def test_place_wins(file, form):
    assert where(ferry.load(file, form, place={"view": META, "host": "meta"})) == "meta meta cpu meta"


def test_place_cannot_split_a_storage(file):
    with pytest.raises(ferry.Error, match="one storage"):
        ferry.load(file, "cpu", place={"a": "cpu", "view": "meta"})


def test_stored_devices_follow_a_map_but_not_a_function():
    stored = {"device": torch.device("cuda:3"), "host": CPU, "text": "cuda:3"}
    save(stored, "in.pt")
    for form in ("cpu", "auto", {"cuda": "cpu"}):
        assert ferry.load("in.pt", form) == stored | {"device": CPU}
    assert ferry.load("in.pt") == ferry.load("in.pt", lambda storage, _: storage) == stored


def test_meta_tensors_stay_meta():
    assert ferry.load(save(torch.empty(2, device="meta"), "in.pt"), "cpu").is_meta


def test_meta_reads_no_data():
    flip_bit(save(state(), "in.pt"), "data/0")
    assert where(ferry.load("in.pt", "meta")) == "meta meta meta meta"


@pytest.mark.parametrize("name", ["xla_from_cpu_tensor.pt", "xla_from_numpy.pt"])
@pytest.mark.parametrize("form", ["cpu", "auto", {"xla": "cpu"}, lambda storage, _: storage])
def test_backend_without_storages(name, form):
    assert_same(ferry.load(FIXTURES / name, form)["w"], torch.arange(1.0, 7.0).reshape(2, 3))


@pytest.mark.parametrize("form", ["cpu", "auto", {"npu": "cpu"}, {2: "cpu"}, lambda storage, _: storage])
def test_backend_that_this_torch_has_never_heard_of(form):
    assert_same(ferry.load(save(state(), "in.pt", "npu:2"), form), state())


def test_key_that_matches_nothing_warns_at_the_call(file):
    with pytest.warns(UserWarning, match="cuda:2.*cpu, cuda:1.*cuda:3") as caught:
        ferry.load(file, {"cuda:2": "meta", "cuda": "cpu"})
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize(
    ("options", "missing"),
    [
        ({}, "cuda:1.*cuda:3"),
        ({"map_location": torch.device("cuda:0")}, "cuda:0"),
        ({"map_location": "cuda"}, "cuda"),
        ({"map_location": 2}, "cuda:2"),
        ({"map_location": {"cuda:1": "cpu"}}, "cuda:3"),
        ({"map_location": {"cuda:1": 0, "cuda:3": "cpu"}}, "cuda:0"),
        ({"map_location": {"cuda": "cpu", "cuda:3": None}}, "cuda:3"),
        ({"map_location": "cpu", "place": {"b": "xpu:1"}}, "xpu:1"),
        ({"map_location": lambda storage, _: storage, "place": {"b": 5}}, "cuda:5"),
    ],
)
def test_missing_device_fails_before_any_data_is_read(options, missing):
    save(state(), "in.pt", place={"a": "cuda:1", "b": "cuda:3"})
    for key in range(3):  # Reading any of them would be another error.
        flip_bit("in.pt", f"data/{key}")
    with pytest.raises(ferry.DeviceError, match=rf"in\.pt would load onto {missing}, which") as caught:
        ferry.load("in.pt", **options)
    assert caught.match(r"saved on cpu, cuda:1.*cuda:3\. This host has only cpu")
    assert caught.match('map_location="cpu"')


@pytest.mark.parametrize("answer", [None, "cuda:1", 1])
def test_function_that_asks_for_a_missing_device(file, answer):
    with pytest.raises(ferry.DeviceError, match="onto cuda:1"):
        ferry.load(file, lambda storage, tag: answer)


def test_device_of_what_is_left_out_does_not_matter(file):
    assert_same(ferry.load(file, keep="host"), {"host": state()["host"]})


def test_device_map_gives_stock_torch_the_same_error(file):
    with pytest.raises(ferry.DeviceError, match="onto cuda:1"):
        torch.load(file, ferry.DeviceMap({"cuda:3": "cpu"}), weights_only=False)


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("gpu", "gpu"),
        ("cdua:0", "cdua"),
        ("cuda:x", "cuda:x"),
        (-1, "-1"),
        (True, "True is not a device"),
        (["cpu"], "not a device map"),
        (torch.float16, "not a device map"),
        ({"cuda": 1.5}, r"1\.5 is not a device"),
        (lambda storage, _: torch.ones(2), "function returned a Tensor"),
    ],
)
def test_misspelled_forms(form, text):
    with pytest.raises(ferry.ArgumentError, match=text):
        ferry.load(io.BytesIO(save(state(), io.BytesIO(), "cuda:1").getvalue()), form)


def test_device_map_keeps_its_own_copy():
    spec = {"cuda": "cpu"}
    device_map = ferry.DeviceMap(spec)
    spec.clear()
    assert repr(device_map) == "DeviceMap({'cuda': 'cpu'})"
