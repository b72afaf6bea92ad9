"""Each argument, setting and variable of `torch.load` and `torch.save` means the same to ours."""

import collections
import datetime
import inspect
import io
import mmap
import os
import pickle
import re
import shutil
import types
import warnings
import zipfile
import zoneinfo
from pathlib import Path

import dill
import fsspec
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.serialization import LoadEndianness, safe_globals, skip_data
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.serialization import config

import support
import tensorferry as ferry
from support import FIXTURES, assert_same, save
from support.archives import flip_bit, payload_offsets, records, write_zip
from support.strategies import states

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* tensor support is in beta")


def weights():
    base = torch.arange(12.0)
    return {"base": base, "view": base[2:8].view(2, 3), "count": torch.tensor([1, 2], dtype=torch.int16)}


class Reduced:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


@pytest.mark.parametrize("name", ["load", "save"])
def test_every_argument_is_taken_in_the_same_place(name):
    theirs, ours = (inspect.signature(getattr(module, name)).parameters for module in (torch, ferry))
    positional = [key for key, value in theirs.items() if value.kind is value.POSITIONAL_OR_KEYWORD]
    assert list(ours)[: len(positional)] == positional
    assert all(ours[key].default == theirs[key].default for key in theirs.keys() - {"pickle_module"})


def test_every_setting_is_known():
    assert {name for name in config.get_config_copy() if "." in name} == {
        *("load.mmap", "load.endianness", "load.mmap_flags", "load.calculate_storage_offsets"),
        *("save.compute_crc32", "save.use_pinned_memory_for_d2h", "save.storage_alignment"),
    }


# Trust


def test_the_variable_that_allows_imports(monkeypatch):
    save(nn.Linear(1, 1), "in.pt")
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "Yes")
    with pytest.warns(UserWarning, match="forcing weights_only=False") as caught:
        assert type(ferry.load("in.pt")) is nn.Linear
    assert caught[0].filename == __file__
    assert type(ferry.load("in.pt", unknown="placeholder")) is ferry.Placeholder
    with pytest.raises(ferry.UnsafeFileError):
        ferry.load("in.pt", weights_only=True)
    monkeypatch.setenv("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "1")
    with pytest.raises(ferry.ArgumentError, match="contradict"):
        ferry.load("in.pt")


@pytest.mark.parametrize("allowed", [os.getcwd, (len, "posix.getcwd")])
def test_a_blocked_module_cannot_be_allowed(allowed):
    save({"function": os.getcwd}, "in.pt")
    with safe_globals([allowed]):
        with pytest.raises(ferry.UnsafeFileError, match=r"posix\.getcwd whose module posix is blocked"):
            ferry.load("in.pt")
        assert type(ferry.load("in.pt", unknown="placeholder")["function"]) is ferry.Placeholder


def test_a_blocked_function_cannot_be_allowed_under_another_name():
    with safe_globals([(os.getcwd, "builtins.len")]), pytest.raises(ferry.UnsafeFileError):
        ferry.load(save(len, "in.pt"))


@pytest.mark.parametrize("load", [torch.load, ferry.load])
def test_a_handler_that_reads_pytorchs_error_can_allow_class_after_class(load):
    known = {"datetime.date": datetime.date, "print": print}
    save(state := [datetime.date(2020, 1, 1), print], "in.pt")
    allowed = []
    for _ in known:
        with (
            safe_globals(allowed),
            pytest.raises(pickle.UnpicklingError, match="Weights only load failed") as caught,
        ):
            load("in.pt")
        allowed.append(known[re.search(r"Unsupported global: GLOBAL (\S+) was not", str(caught.value))[1]])
    with safe_globals(allowed):
        assert load("in.pt") == state


def test_a_handler_can_recognise_an_absent_gpu():
    with pytest.raises(ferry.DeviceError, match="Attempting to deserialize object on a CUDA device"):
        ferry.load(save(weights(), "in.pt", "cuda:63"))


class Outer:
    class Inner:
        def __eq__(self, other):
            return type(other) is type(self)

        __hash__ = None


@pytest.mark.parametrize(
    ("value", "outer", "member"),
    [
        (Outer.Inner(), Outer, Outer.Inner),
        (zoneinfo.ZoneInfo("UTC"), zoneinfo.ZoneInfo, zoneinfo.ZoneInfo._unpickle),
    ],
)
def test_a_member_of_a_class_can_be_allowed(value, outer, member):
    save(value, "in.pt")
    with (
        safe_globals([getattr, outer]),
        pytest.raises(ferry.UnsafeFileError, match=f"{member.__qualname__} at "),
    ):
        ferry.load("in.pt")
    with safe_globals([outer, member]), pytest.raises(ferry.UnsafeFileError, match="getattr"):
        ferry.load("in.pt")
    with safe_globals([getattr, outer, member]):
        assert ferry.load("in.pt") == torch.load("in.pt") == value
    with safe_globals([member]):
        assert type(ferry.load("in.pt", unknown="placeholder")) is ferry.Placeholder


# Other picklers


def countdown():
    """Returns a function that dill can finish only with a call that fills its closure."""

    def steps(n):
        return n and 1 + steps(n - 1)

    return steps


@pytest.mark.parametrize("options", [{"pickle_module": dill}, {"weights_only": False}])
def test_dill(options):
    ferry.save({"function": countdown(), **weights()}, "f.pt", dill)
    assert torch.load("f.pt", pickle_module=dill)["function"](3) == 3
    with open("f.pt", "rb") as stream:
        loaded = ferry.load(stream, **options)
    assert loaded.pop("function")(3) == 3
    assert_same(loaded, weights())
    flip_bit("f.pt", "data/0")
    with pytest.raises(ferry.DamagedFileError, match="base"):
        ferry.load("f.pt", **options)
    assert ferry.load("f.pt", verify=False, **options)["base"][0] != 0


def test_a_part_of_what_dill_wrote_comes_with_a_warning():
    torch.save({"function": countdown(), "w": torch.ones(1)}, "f.pt", dill)
    with pytest.warns(UserWarning, match="dill wrote"):
        assert_same(ferry.load("f.pt", weights_only=False, root="w"), torch.ones(1))


def test_an_edit_of_what_dill_wrote_warns_only_if_it_keeps_code():
    torch.save({"function": countdown(), "model": nn.Linear(1, 1)}, "f.pt", dill)
    assert "may be incomplete" in support.ferry("edit", "f.pt", "-o", "whole.pt").stderr
    assert not support.ferry("edit", "f.pt", "--drop", "function", "-o", "model.pt").stderr
    assert torch.load("model.pt", weights_only=False)["model"].in_features == 1


@pytest.mark.parametrize("map_location", ["cpu", "auto", {"cuda": "cpu"}, {"cuda:63": "cpu"}])
def test_an_unpickler_that_renames_a_class(map_location):
    class Renaming(pickle.Unpickler):
        def find_class(self, module, name):
            return types.SimpleNamespace if name == "Reduced" else super().find_class(module, name)

    module = types.SimpleNamespace(__name__="renaming", Unpickler=Renaming, load=pickle.load)
    save([Reduced, torch.ones(1)], "in.pt", "cuda:63")
    assert_same(ferry.load("in.pt", map_location, module), [types.SimpleNamespace, torch.ones(1)])


def test_arguments_of_the_unpickler():
    write_zip("in.pt", {"data.pkl": b"\x80\x02U\x02a\xff.", "version": b"3"})
    assert ferry.load("in.pt", weights_only=False, errors="ignore") == "a"
    assert ferry.load(save([np.ones(1)], "plain.pt"), None, pickle, keep="0")[0] == 1


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"pickle_module": pickle, "weights_only": True}, ferry.ArgumentError, "weights_only=False"),
        ({"errors": "ignore"}, ferry.ArgumentError, "weights_only=False"),
        ({"pickle_module": dill, "drop": "base"}, ferry.ArgumentError, "cannot be combined"),
        ({"kept": "base"}, TypeError, "kept"),
    ],
)
def test_load_arguments_that_are_refused(options, error, text):
    with pytest.raises(error, match=text):
        ferry.load(save(weights(), "in.pt"), **options)


def test_the_variable_that_forbids_imports_also_forbids_an_unpickler(monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "1")
    with pytest.raises(ferry.ArgumentError, match="TORCH_FORCE_WEIGHTS_ONLY_LOAD"):
        ferry.load(save(weights(), "in.pt"), pickle_module=dill)


# Formats that only PyTorch writes


@pytest.mark.parametrize("target", ["f.pt", "memory://parity/f.pt"])
@pytest.mark.parametrize(
    "options", [{"_use_new_zipfile_serialization": False}, {"_disable_byteorder_record": True}]
)
def test_the_file_is_pytorchs_own(options, target):
    state = weights() | {"large": torch.rand(1_200_001)}
    torch.save(state, expected := io.BytesIO(), **options)
    ferry.save(state, target, **options)
    with fsspec.open(target) as written:
        assert written.read() == expected.getvalue()


def test_pytorchs_writer_keeps_the_old_file_if_pickling_fails():
    ferry.save(weights(), "f.pt")
    with pytest.raises((AttributeError, pickle.PicklingError)):
        ferry.save([torch.ones(1), countdown()], "f.pt", _use_new_zipfile_serialization=False)
    assert_same(torch.load("f.pt"), weights())
    assert os.listdir() == ["f.pt"]


@pytest.mark.parametrize(
    ("name", "options"),
    [("f.pt", {"drop": "base"}), ("f.pt", {"map_location": "cpu"}), ("f.safetensors", {})],
)
def test_what_pytorchs_writer_cannot_do_is_refused(name, options):
    with pytest.raises(ferry.ArgumentError, match="pickle_module needs"):
        ferry.save(weights(), name, dill, **options)
    assert os.listdir() == []


def test_tensors_pickle_with_our_save_in_place_of_pytorchs(monkeypatch):
    monkeypatch.setattr(torch, "save", ferry.save)
    monkeypatch.setattr(torch, "load", ferry.load)
    assert_same(pickle.loads(pickle.dumps(torch.arange(3))), torch.arange(3))


def test_a_target_that_is_no_file_raises_what_pytorch_raises():
    with pytest.raises(AttributeError):
        ferry.save("f.pt", weights())


def test_a_hook_that_is_not_saved_is_warned_of():
    tensor = torch.ones(1, requires_grad=True)
    tensor.register_hook(print)
    with pytest.warns(UserWarning, match="backward hook"):
        ferry.save(tensor, "f.pt")


def test_a_zero_tensor_is_refused_with_pytorchs_reason():
    with pytest.raises(RuntimeError, match="ZeroTensor"):
        ferry.save(torch._efficientzerotensor((2,)), "f.pt")


def test_a_loop_over_the_saves_of_a_stream_ends_as_with_pytorch():
    stream = io.BytesIO(save("only", io.BytesIO(), legacy=True).getvalue())
    assert ferry.load(stream) == "only"
    with pytest.raises(EOFError):
        ferry.load(stream)


def test_a_stream_is_read_into_place():
    class OnlyReadinto(io.BytesIO):
        read = None

    assert_same(ferry.load(OnlyReadinto(save(weights(), io.BytesIO()).getvalue())), weights())


# skip_data and fake mode


@pytest.mark.parametrize("write", [torch.save, ferry.save])
def test_an_outline_can_be_filled_in_later(write):
    with skip_data():
        write({"large": torch.empty(2**23), "small": torch.ones(2)}, "f.pt")
    assert os.stat("f.pt").st_blocks * 512 < 2**24
    assert not ferry.load("f.pt")["large"].any()
    with open("f.pt", "r+b") as file:
        file.seek(ferry.load("f.pt", "meta")["small"].untyped_storage()._checkpoint_offset)
        file.write(np.array([3, 4], np.float32).tobytes())
    assert ferry.load("f.pt", root="small").tolist() == [3, 4]
    report = ferry.open("f.pt").verify()
    assert (report.damage, report.has_checksums, report.checked_nbytes) == ([], False, 0)
    flip_bit("f.pt", "data.pkl", 10)
    with pytest.raises(ferry.DamagedFileError):
        ferry.load("f.pt")


def test_an_outline_of_fake_tensors_goes_to_a_url():
    with FakeTensorMode():
        fake = torch.ones(3)
    with skip_data(materialize_fake_tensors=True):
        ferry.save(fake, "memory://parity/outline.pt")
    assert_same(ferry.load("memory://parity/outline.pt"), torch.zeros(3))


def test_a_background_save_refuses_skip_data():
    with skip_data(), pytest.raises(ferry.ArgumentError, match="skip_data"):
        ferry.save_async(weights(), "f.pt")


@pytest.mark.parametrize("map_location", [None, lambda storage, _: storage])
def test_skip_data_reads_no_values(map_location):
    flip_bit(save(weights(), "in.pt"), "data/0")
    with skip_data():
        loaded = ferry.load("in.pt", map_location)
    loaded["base"].fill_(5)
    assert_same(loaded["view"], torch.full((12,), 5.0)[2:8].view(2, 3))


@pytest.mark.parametrize("map_location", [None, "cpu", {"cuda:63": "cuda:62"}])
def test_fake_mode(map_location):
    def described(tensor):
        offset = tensor.untyped_storage()._checkpoint_offset
        return (
            isinstance(tensor, FakeTensor),
            tensor.device,
            tensor.shape,
            tensor.dtype,
            tensor.requires_grad,
            offset,
        )

    save(weights() | {"parameter": nn.Parameter(torch.ones(2))}, "in.pt", place={"base": "cuda:63"})
    flip_bit("in.pt", "data/0")
    with FakeTensorMode():
        ours, theirs = (load("in.pt", map_location) for load in (ferry.load, torch.load))
    assert list(map(described, ours.values())) == list(map(described, theirs.values()))
    assert isinstance(ours["view"], FakeTensor)


# The layout of a zip file


@given(states(), st.sampled_from([1, 24, 64, 4096]))
def test_pytorch_can_calculate_the_offsets_of_our_records(state, alignment):
    with config.patch({"save.storage_alignment": alignment}):
        ferry.save([state, TwoTensor(torch.ones(1), torch.ones(1))], "f.pt", durable=False)
    assert {offset % alignment for offset in payload_offsets("f.pt").values()} == {0}
    assert records("f.pt")[".format_version"] == b"1"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_SERIALIZATION_DEBUG", "1")  # PyTorch then compares each offset with the real one.
        assert_same(torch.load("f.pt", weights_only=False)[0], state)


def test_an_alignment_that_zip_cannot_hold():
    with config.patch({"save.storage_alignment": 2**21}), pytest.raises(ferry.ArgumentError, match="65000"):
        ferry.save(weights(), "f.pt")


@pytest.mark.parametrize("write", [ferry.save, lambda *args: ferry.save_async(*args).result()])
def test_checksums_can_be_turned_off(write):
    with config.patch({"save.compute_crc32": False}):
        write(weights(), "f.pt")
    with zipfile.ZipFile("f.pt") as archive:
        assert {record.CRC for record in archive.infolist()} == {0}
    assert "no checksums" in support.ferry("verify", "f.pt").stdout
    for load in (torch.load, ferry.load):
        assert_same(load("f.pt"), weights())


@pytest.mark.parametrize("default", [None, *LoadEndianness])
@pytest.mark.parametrize("is_marked", [False, True])
def test_default_endianness(default, is_marked):
    state = weights() | {"complex": torch.tensor([1 + 2j]), "half": torch.ones(2).half()}
    contents = records(save(state, "marked.pt"))
    write_zip("in.pt", {name: data for name, data in contents.items() if is_marked or name != "byteorder"})
    module = nn.Module()
    module.register_buffer("count", torch.zeros(2, dtype=torch.int16))
    with config.patch({"load.endianness": default}):
        expected = torch.load("in.pt")
        assert_same(ferry.load("in.pt"), expected)
        assert_same(ferry.load("in.pt", mmap=True), expected)
        ferry.load_into(module, "in.pt", strict=False)
    assert module.count.tolist() == (
        [256, 512] if default is LoadEndianness.BIG and not is_marked else [1, 2]
    )


# Mappings


def test_mapping_by_default():
    def is_mapped(**options):
        loaded = ferry.load("in.pt", **options)
        return bool(loaded) and os.path.abspath("in.pt") in Path("/proc/self/maps").read_text()

    save(weights(), "in.pt")
    with config.patch({"load.mmap": True}):
        assert [is_mapped(), is_mapped(mmap=False)] == [True, False]


def test_a_file_that_was_changed_through_our_shared_mapping_loads():
    ferry.save(torch.zeros(2), "f.pt")
    with torch.serialization.set_default_mmap_options(mmap.MAP_SHARED):
        with warnings.catch_warnings(action="error"):
            ferry.load("f.pt", mmap=True).fill_(7)
        with pytest.warns(UserWarning, match="were not checked"):
            assert ferry.load("f.pt", mmap=True).tolist() == [7, 7]
    if os.listxattr("f.pt"):  # Without extended attributes, the file is like the copy below.
        with pytest.warns(UserWarning, match="were not checked"):
            assert ferry.load("f.pt").tolist() == [7, 7]
    with pytest.raises(ferry.DamagedFileError, match="verify=False"):
        ferry.load(shutil.copy2("f.pt", "copy.pt"))
    ferry.save(ferry.load("f.pt", verify=False), "f.pt")
    flip_bit("f.pt", "data/0")
    with pytest.raises(ferry.DamagedFileError):
        ferry.load("f.pt")


# Other backends


@pytest.mark.parametrize("map_location", [None, {"cpu": "toy:1"}, lambda storage, location: None])
def test_a_registered_deserializer_gets_its_storages(map_location, monkeypatch):
    def restore(storage, location):
        return torch.UntypedStorage([2 * byte for byte in storage]) if location == "toy:1" else None

    monkeypatch.setattr(
        torch.serialization, "_package_registry", torch.serialization._package_registry.copy()
    )
    torch.serialization.register_package(5, lambda storage: None, restore)
    save({key: torch.ones(2, dtype=torch.uint8) for key in "ab"}, "in.pt", place={"a": "toy:1"})
    loaded = ferry.load("in.pt", map_location)
    assert_same(loaded, torch.load("in.pt", map_location))
    assert loaded["a"].tolist() == [2, 2]


# What old versions wrote, and what is no damage


@pytest.mark.parametrize("requires_grad", [False, True])
def test_tensors_and_parameters_that_get_a_state(requires_grad):
    data = torch.arange(6.0)
    view = (data._typed_storage(), 1, (2, 2), (2, 1))
    rest = (None, collections.OrderedDict(), requires_grad, False)
    state = {
        "tensor": Reduced(torch.Tensor, (), view),
        "parameter": Reduced(nn.Parameter, (), (data, *rest)),
        "both": Reduced(nn.Parameter, (), (Reduced(torch.Tensor, (), view), *rest)),
    }
    torch.save(state, "in.pt")
    assert_same(ferry.load("in.pt"), torch.load("in.pt"))
    assert support.paths("in.pt") == list(state)
    assert_same(torch.load(support.edited("in.pt", "--to", "cpu")), torch.load("in.pt"))


def test_a_state_cannot_reach_beyond_its_storage():
    torch.save(Reduced(torch.Tensor, (), (torch.ones(2)._typed_storage(), 1, (2,), (1,))), "in.pt")
    with pytest.raises(ferry.DamagedFileError, match="beyond its storage"):
        ferry.load("in.pt")


@pytest.mark.filterwarnings("ignore:TypedStorage is deprecated")
def test_views_of_a_storage_share_its_memory():
    class Pickler(pickle.Pickler):
        def persistent_id(self, obj):
            view = (f"view {obj.start}", obj.start, len(obj)) if isinstance(obj, range) else None
            return view and ("storage", torch.FloatStorage, "base", "cpu", 4, view)

    with open("in.pt", "wb") as file:
        for header in (torch.serialization.MAGIC_NUMBER, 1001, {}):
            pickle.dump(header, file, 2)
        Pickler(file, 2).dump([range(3), range(2, 4)])
        pickle.dump(["base"], file, 2)
        file.write(np.int64(4).tobytes() + np.arange(4, dtype=np.float32).tobytes())
    for load in (torch.load, ferry.load):
        first, second = load("in.pt", weights_only=False)
        first[2] = 9
        assert (first.tolist(), second.tolist()) == ([0, 1, 9], [9, 3])
    old = FIXTURES / "handmade_legacy_storage_views_cuda2.pt"
    assert_same(ferry.load(old, "cpu"), ferry.load(old, lambda storage, _: storage))


def unsorted(layout, last=0):
    """Returns a batch of two tensors, each with the plain indices [2, last] in its first row or column."""
    is_blocked, by_rows = (
        layout in (torch.sparse_bsr, torch.sparse_bsc),
        layout in (torch.sparse_csr, torch.sparse_bsr),
    )
    block = (2, 5) if is_blocked else ()
    size = [n * width for n, width in zip((2, 3) if by_rows else (3, 2), block or (1, 1), strict=True)]
    parts = torch.tensor([[0, 2, 3]] * 2), torch.tensor([[2, last, 1]] * 2), torch.rand(2, 3, *block)
    return torch.sparse_compressed_tensor(*parts, (2, *size), layout=layout, check_invariants=False)


@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc])
def test_unsorted_sparse_indices_load_if_they_are_in_range(layout):
    for last in (0, 2):
        assert_same(ferry.load(save(tensor := unsorted(layout, last), "in.pt")), tensor)
    for last in (-1, 3):
        with pytest.raises(ferry.DamagedFileError, match="sparse"):
            ferry.load(save(unsorted(layout, last), "in.pt"))


@pytest.mark.parametrize("rows", [[0, 4, 3], [1, 2, 3], [0, 2, 2], [0, -1, 3]])
def test_unsorted_indices_do_not_excuse_wrong_rows(rows):
    tensor = torch.sparse_csr_tensor(rows, [2, 0, 1], [1.0, 2, 3], (2, 4), check_invariants=False)
    with pytest.raises(ferry.DamagedFileError, match="sparse"):
        ferry.load(save(tensor, "in.pt"))


def test_a_trusted_file_follows_pytorchs_switch_for_sparse_checks():
    save(unsorted(torch.sparse_csr, 3), "in.pt")
    with torch.sparse.check_sparse_tensor_invariants(False):
        assert ferry.load("in.pt", weights_only=False).col_indices().max() == 3
    with torch.sparse.check_sparse_tensor_invariants(True), pytest.raises(ferry.DamagedFileError):
        ferry.load("in.pt", weights_only=False)
