"""Under `patch`, every call of `torch.load` and `torch.save` is ours, and libraries go on working."""

import concurrent.futures
import copy
import functools
import inspect
import io
import os
import pickle
import pickletools
import resource
import tarfile
import tempfile
import warnings
import zipfile
from pathlib import Path

import accelerate
import lightning
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch import load as imported_earlier
from torch import nn

import tensorferry as ferry
from support import assert_same, save
from support.archives import flip_bit, records, write_tar
from support.states import training_state


@pytest.fixture
def patched():
    with ferry.patch():
        yield


def verifies(load=None):
    """True if a load notices a flipped bit."""
    flip_bit(save(torch.ones(2), "flipped.pt"), "data/0")
    try:
        (load or torch.load)("flipped.pt")
    except ferry.DamagedFileError:
        return True
    return False


def test_it_reaches_every_reference_until_it_is_removed():
    references = [torch.load, torch.serialization.load, imported_earlier, functools.partial(torch.load)]
    before = inspect.signature(torch.load), inspect.signature(torch.save), torch.load.__doc__
    handle = ferry.patch()
    try:
        assert all(map(verifies, references))
        assert (inspect.signature(torch.load), inspect.signature(torch.save), torch.load.__doc__) == before
        assert pickle.loads(pickle.dumps(torch.load)) is torch.load
    finally:
        handle.remove()
    handle.remove()
    assert not any(map(verifies, references))
    assert not vars(torch.load)


def test_it_leaves_the_wrapper_of_another_library_in_place(monkeypatch):
    with ferry.patch():
        monkeypatch.setattr(torch, "load", wrapper := functools.partial(torch.load, weights_only=False))
        assert verifies()
    assert torch.load is wrapper
    assert not verifies()


@pytest.mark.parametrize("first_removed", [0, 1])
def test_the_latest_handle_applies_whatever_the_order_of_removal(first_removed):
    save(torch.ones(1), "in.pt", "cuda:63")
    devices = ["cpu", "meta"]
    with ferry.patch(devices[0]) as outer, ferry.patch(devices[1]) as inner:
        assert torch.load("in.pt").is_meta
        (outer, inner)[first_removed].remove()
        assert torch.load("in.pt").device.type == devices[1 - first_removed]
    assert not verifies()


@pytest.mark.parametrize(
    ("default", "own", "expected"),
    [
        ("auto", None, "cpu"),
        ("meta", "cpu", "cpu"),
        ("meta", lambda storage, _: storage, "cpu"),
        ("cpu", "cuda:62", "cpu"),
        ("meta", {"cuda:63": "cuda:62"}, "meta"),
        ("meta", lambda storage, _: None, "meta"),
        ({"cuda": "meta", "xpu:0": "cpu"}, None, "meta"),
        (lambda storage, _: storage, None, "cpu"),
        (None, {"cuda:63": "cpu", "cuda:1": "cuda:0"}, "cpu"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_map_location(default, own, expected):
    save(torch.ones(1), "in.pt", "cuda:63")
    with ferry.patch(default):
        assert torch.load("in.pt", own).device.type == expected


@pytest.mark.parametrize(
    "devices",
    [
        {"gpu": "cpu"},
        {None: "cpu"},
        {"cuda:0": "cuda:-1"},
        {torch.device("cpu"): "meta"},
        {"": 0, "cpu": "meta"},
    ],
    ids=str,
)
def test_a_calls_dict_is_read_as_pytorch_reads_it(devices):
    torch.save(torch.ones(1), "in.pt")
    expected = torch.load("in.pt", devices)
    with ferry.patch():
        assert_same(torch.load("in.pt", devices), expected)


def test_a_misspelled_device_patches_nothing():
    with pytest.raises(ferry.ArgumentError, match="cdua"):
        ferry.patch("cdua:0")
    assert not verifies()


@pytest.mark.usefixtures("patched")
class TestPatched:
    def test_defaults_stay_and_the_advice_works(self):
        torch.save({"model": nn.ReLU(), "w": torch.ones(1)}, "f.pt")
        with pytest.raises(pickle.UnpicklingError, match="drop="):
            torch.load("f.pt")
        assert list(torch.load("f.pt", drop="model")) == ["w"]
        assert type(torch.load(f="f.pt", weights_only=False)["model"]) is nn.ReLU

    @pytest.mark.filterwarnings("ignore:.*its name promises")
    def test_formats_stay(self):
        state = training_state()
        torch.save(state, "f.safetensors")
        assert zipfile.is_zipfile("f.safetensors")
        torch.save(state, "legacy.pt", _use_new_zipfile_serialization=False)
        assert ferry.inspect("legacy.pt").format == "torch-legacy"
        torch.save(obj=state, f="four.pt", pickle_protocol=4)
        assert next(pickletools.genops(records("four.pt")["data.pkl"]))[1] == 4
        for name in os.listdir():
            assert_same(torch.load(name), state)

    @pytest.mark.parametrize(
        "options", [{}, {"_use_new_zipfile_serialization": False}, {"pickle_protocol": 4}]
    )
    @pytest.mark.parametrize("old", [torch.ones(1), None])
    def test_a_failed_save_leaves_what_was_there(self, options, old):
        content = b"" if old is None else save(old, io.BytesIO()).getvalue()
        Path("f.pt").write_bytes(content)
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
        try:
            with pytest.raises((OSError, RuntimeError), match="too large"):
                torch.save(torch.ones(2**21), "f.pt", **options)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert (os.listdir(), Path("f.pt").read_bytes()) == (["f.pt"], content)

    def test_a_temporary_file_is_read_through_its_handle(self):
        with tempfile.NamedTemporaryFile(dir=".") as file:
            torch.save(torch.arange(3), file.name)
            assert_same(torch.load(file), torch.arange(3))

    def test_a_file_that_only_pytorch_reads(self):
        parts = {
            "storages": pickle.dumps(0) + pickle.dumps([]),
            "tensors": pickle.dumps(0),
            "pickle": pickle.dumps("old"),
        }
        write_tar("old.pt", parts, dialect=tarfile.USTAR_FORMAT)
        with pytest.warns(UserWarning, match="without checking") as caught:
            assert torch.load("old.pt", weights_only=False) == "old"
        assert caught[-1].filename == __file__
        with pytest.raises((pickle.UnpicklingError, RuntimeError), match="weights_only"):
            torch.load("old.pt")

    def test_what_neither_reads_raises_pytorchs_exception_with_our_diagnosis(self):
        Path("page.pt").write_text("<html>Sign in</html>")
        with pytest.raises(pickle.UnpicklingError, match="an HTML page"):
            torch.load("page.pt", weights_only=False)

    def test_an_object_that_only_pytorch_writes(self):
        (freed := torch.ones(2)).untyped_storage().resize_(0)
        with pytest.warns(UserWarning, match="PyTorch has written"):
            torch.save(freed, stream := io.BytesIO())
        assert zipfile.is_zipfile(stream)

    def test_threads_while_handles_come_and_go(self):
        def work(index):
            with ferry.patch("cpu"):
                torch.save(torch.tensor(index), f"{index}.pt")
            return torch.load(f"{index}.pt").item()

        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            assert list(pool.map(work, range(16))) == list(range(16))
            assert pool.submit(verifies).result()

    def test_data_loader_workers(self):
        class Files(torch.utils.data.Dataset):
            def __getitem__(self, index):
                return torch.load(f"{index}.pt")

        for index in range(3):
            torch.save(torch.tensor([index]), f"{index}.pt")
        flip_bit("2.pt", "data/0")
        batches = iter(
            torch.utils.data.DataLoader(
                Files(), sampler=range(3), num_workers=1, multiprocessing_context="fork"
            )
        )
        assert [next(batches).item(), next(batches).item()] == [0, 1]
        with pytest.raises(ferry.DamagedFileError):
            next(batches)

    @pytest.mark.filterwarnings("ignore:torch.distributed is")
    def test_distributed_checkpoint(self):
        state = {"w": torch.rand(3, 2), "b": torch.rand(2), "step": 7}
        dcp.save(state, checkpoint_id="step")
        dcp.load(restored := {"w": torch.zeros(3, 2), "b": torch.zeros(2), "step": 0}, checkpoint_id="step")
        assert_same(restored, state)

    def test_accelerate(self):
        accelerator = accelerate.Accelerator(cpu=True)
        model = nn.Linear(2, 2)
        model, _ = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
        accelerator.save_state("state", safe_serialization=False)
        weight, draw = model.weight.detach().clone(), torch.rand(1)
        nn.init.zeros_(model.weight)
        accelerator.load_state("state")
        assert_same([model.weight.detach(), torch.rand(1)], [weight, draw])
        flip_bit("state/pytorch_model.bin", "data/0")
        with pytest.raises(ferry.DamagedFileError, match="weight"):
            accelerator.load_state("state")

    @pytest.mark.filterwarnings("ignore")
    def test_a_resumed_trainer_ends_with_the_same_weights(self):
        class Regression(nn.Linear):
            def forward(self, x):
                return {"loss": super().forward(nn.functional.dropout(x, 0.5)).square().mean()}

        def train(folder, resume=None):
            torch.manual_seed(0)
            options = {
                "max_steps": 4,
                "save_steps": 2,
                "use_cpu": True,
                "report_to": [],
                "disable_tqdm": True,
            }
            arguments = transformers.TrainingArguments(folder, learning_rate=0.1, **options)
            data = [{"x": row} for row in torch.rand(32, 3)]
            trainer = transformers.Trainer(Regression(3, 1), arguments, train_dataset=data)
            trainer.train(resume)
            return trainer.model.state_dict()

        assert_same(train("whole"), train("resumed", "whole/checkpoint-2"))
        flip_bit("whole/checkpoint-2/optimizer.pt", "data/1")
        with pytest.raises(ferry.DamagedFileError, match="exp_avg"):
            train("damaged", "whole/checkpoint-2")

    @pytest.mark.filterwarnings("ignore")
    def test_lightning(self):
        def fit(epochs, path=None):
            options = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
            trainer = lightning.Trainer(
                max_epochs=epochs, accelerator="cpu", enable_checkpointing=False, **options
            )
            trainer.fit(Learner(), torch.utils.data.DataLoader(torch.ones(2, 2)), ckpt_path=path)
            return trainer

        fit(1).save_checkpoint("a.ckpt")
        assert_same(fit(2, "a.ckpt").model.state_dict(), fit(2).model.state_dict())
        flip_bit("a.ckpt", "data/0")
        with pytest.raises(ferry.DamagedFileError):
            Learner.load_from_checkpoint("a.ckpt")


class Learner(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(2))

    def training_step(self, batch):
        return (batch * self.weight).square().sum()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda obj: pickle.loads(pickle.dumps(obj))])
def test_copies_of_tensors_are_as_without_it(duplicate):
    state = {"model": nn.Linear(2, 2), "bytes": torch.arange(4, dtype=torch.uint8)}
    expected = duplicate(state)
    with ferry.patch("meta"), warnings.catch_warnings(action="error"):
        copied = duplicate(state)
    copied["bytes"].resize_(100).resize_(4)
    assert_same(copied["model"], expected["model"])
    assert copied["bytes"].tolist() == [0, 1, 2, 3]
