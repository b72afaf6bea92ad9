"""Exclusions and the Lightning classes, with the model on a device."""

import importlib
import os
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

import tensorferry as ferry
from support import assert_same
from support.processes import run_python
from support.training import QUIET, Interrupted, batches, fine_tune, weights

pytestmark = pytest.mark.filterwarnings("ignore:.*(many workers|exists and is not empty|LeafSpec)")


@pytest.fixture(params=["lightning.pytorch", "pytorch_lightning"])
def pl(request, sim):
    return importlib.import_module(request.param)


@pytest.fixture
def ours(pl):
    return importlib.import_module("tensorferry.lightning")


@pytest.fixture
def fit(pl, ours):
    def run(model, *callbacks, epochs=1, resume=None, **options):
        callbacks = [pl.callbacks.ModelCheckpoint("run", "a", enable_version_counter=False), *callbacks]
        options |= {"max_epochs": epochs, "callbacks": callbacks, "plugins": ours.FerryIO(background=True)}
        trainer = ours.sim_trainer(pl.Trainer, "sim:3", **options, **QUIET)
        trainer.fit(model, batches(), ckpt_path=resume)
        return trainer

    return run


def test_fingerprints_hold_on_any_device(device, other_device):
    def make(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Conv2d(3, 3, 2).requires_grad_(False), nn.PReLU())
        ferry.exclude_frozen(model)
        return model

    ferry.save(state := make(0).to(device, memory_format=torch.channels_last).state_dict(), "f.pt")
    assert list(state) == ["1.weight", "_frozen_fingerprints"]
    assert not ferry.inspect("f.pt").strays
    for place in ("cpu", other_device):
        assert (
            make(0).to(place).load_state_dict(state) == ferry.load_into(make(0).to(place), "f.pt") == ([], [])
        )
        with pytest.raises(ferry.Error, match=r"0\.weight, 0\.bias"):
            make(1).to(place).load_state_dict(state, strict=False)
        with pytest.raises(ferry.Error, match=r"0\.weight, 0\.bias"):
            ferry.load_into(make(1).to(place), "f.pt", strict=False)


ONE_DEVICE = """
    import lightning, torch, tensorferry as ferry, tensorferry.sim
    from support.training import QUIET, batches, fine_tune, weights
    from tensorferry.lightning import FerryIO, sim_trainer

    tensorferry.sim.enable(devices=1)
    model = fine_tune(lightning)(seed=2)
    trainer = sim_trainer(lightning.Trainer, max_epochs=4, plugins=FerryIO(), **QUIET)
    trainer.fit(model, batches(), ckpt_path="run/a.ckpt")
    torch.save(weights(model), "resumed.pt")
    loaded = fine_tune(lightning).load_from_checkpoint("run/a.ckpt", map_location=ferry.DeviceMap("auto"))
    print(model.steps_run, loaded.device)
"""


@pytest.mark.parametrize("pl", ["lightning.pytorch"], indirect=True)
def test_a_run_from_the_fourth_device_resumes_bit_identical_on_a_host_with_one(pl, fit):
    fit(straight := fine_tune(pl)(), epochs=4)
    with pytest.raises(Interrupted):
        fit(fine_tune(pl)(stop_at=2), epochs=4)
    assert {row.device for row in ferry.inspect("run/a.ckpt").tensors if "state_dict" in row.path} == {
        "sim:3"
    }
    paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    assert run_python(ONE_DEVICE, PYTHONPATH=os.pathsep.join(paths)).split() == ["4", "sim:0"]
    assert_same(torch.load("resumed.pt"), weights(straight))


def test_load_from_checkpoint_finds_the_device_when_the_fingerprints_come_first(pl, fit):
    class Plain(fine_tune(pl)):
        def __init__(self):
            super().__init__()
            self.backbone = self.backbone[0]
            ferry.exclude_frozen(self.backbone)

    fit(Plain())
    assert next(iter(ferry.load("run/a.ckpt", root="state_dict"))) == "backbone._frozen_fingerprints"
    assert (
        str(Plain.load_from_checkpoint("run/a.ckpt", map_location=ferry.DeviceMap("auto")).device) == "sim:3"
    )


@pytest.mark.parametrize(
    ("precision", "dtype"),
    [("16-mixed", torch.float16), ("bf16-mixed", torch.bfloat16), ("bf16-true", torch.bfloat16)],
)
def test_lower_precision_takes_effect_and_resumes_bit_identical(pl, fit, precision, dtype):
    fit(straight := fine_tune(pl)(), epochs=2, precision=precision)
    assert straight.output_dtype == dtype
    fit(fine_tune(pl)(), precision=precision)
    assert ("MixedPrecision" in ferry.load("run/a.ckpt")) == (precision == "16-mixed"), "the scaler's state"
    fit(resumed := fine_tune(pl)(seed=2), epochs=2, precision=precision, resume="run/a.ckpt")
    assert_same(weights(resumed), weights(straight))


def test_sim_trainer_refuses_what_it_cannot_do(pl, ours):
    for wrong in ("sim:3", dict):
        with pytest.raises(TypeError, match="Trainer class first"):
            ours.sim_trainer(wrong)
    with pytest.raises(ferry.ArgumentError, match="chooses devices itself"):
        ours.sim_trainer(pl.Trainer, devices=2)
    for absent in ("sim:4", "cpu"):
        with pytest.raises((RuntimeError, ValueError), match=absent):
            ours.sim_trainer(pl.Trainer, absent)


def test_a_stray_is_named_when_fitting_starts_and_in_the_error(pl, ours, fit):
    class Careless(fine_tune(pl)):
        def forward(self, x):
            return super().forward(x - self.mean)

    (model := Careless()).mean = torch.zeros(6)
    with (
        pytest.warns(UserWarning, match="weights:\n  mean is on cpu, but belongs on sim:3\n  Register"),
        pytest.raises(RuntimeError, match="same device") as caught,
    ):
        fit(model, ours.ExplainDevices())
    (note,) = caught.value.__notes__
    assert all(word in note for word in ("mean", "cpu", "sim:3"))


def test_a_sound_model_and_other_errors_get_no_comment(pl, ours, fit, capsys):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*did not move")
        trainer = fit(model := fine_tune(pl)(stop_at=2), ours.ExplainDevices())
        trainer.fit_loop.max_epochs = 3
        with pytest.raises(Interrupted) as caught:
            trainer.fit(model, batches())
    assert not hasattr(caught.value, "__notes__")
    assert not capsys.readouterr().out


@pytest.mark.parametrize("only_weights", [False, True])
def test_the_devices_of_what_is_saved_are_printed(pl, ours, fit, capsys, only_weights):
    model = fine_tune(pl)()
    model.on_save_checkpoint = lambda checkpoint: checkpoint.update(added=torch.ones(2, device="sim:1"))
    trainer = fit(model, ours.ExplainDevices(print_saved=True))
    during = capsys.readouterr().out
    assert during.count("Saving") == 1
    assert any("state_dict/head.weight" in line and "sim:3" in line for line in during.splitlines())
    trainer.save_checkpoint("b.ckpt", weights_only=only_weights)
    lines = capsys.readouterr().out.splitlines()
    trainer.strategy.checkpoint_io.wait()
    assert lines[0] == "Saving b.ckpt:"
    assert any("added" in line and "sim:1" in line for line in lines)
    assert any("exp_avg" in line for line in lines) != only_weights
