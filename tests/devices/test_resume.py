"""Where a checkpoint's tensors go when Lightning resumes through FerryIO."""

import gc
import importlib

import pytest
import torch
from torch import nn

from support.training import QUIET, batches

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def pl():
    return importlib.import_module("lightning.pytorch")


@pytest.fixture
def ours():
    return importlib.import_module("tensorferry.lightning")


@pytest.fixture
def run(pl, ours):
    class Net(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(6, 64), nn.Linear(64, 64))

        def training_step(self, x):
            return self.layers(x).sum()

        def validation_step(self, x):
            pass

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

        def on_save_checkpoint(self, checkpoint):
            checkpoint["unread"] = torch.ones(10**5, device=self.device)

    def run(place, *callbacks, entry="fit", resume=True, io=ours.FerryIO):
        saving = pl.callbacks.ModelCheckpoint(".", "a", save_top_k=0 if resume else 1)
        options = QUIET | {
            "max_epochs": 1 + resume,
            "plugins": io and io(),
            "callbacks": [saving, *callbacks],
        }
        if place.type == "sim":
            trainer = ours.sim_trainer(pl.Trainer, place, **options)
        else:
            trainer = pl.Trainer(
                accelerator=place.type, devices=1 if place.index is None else [place.index], **options
            )
        getattr(trainer, entry)(Net(), batches(), ckpt_path="a.ckpt" if resume else None)

    return run


CPU = torch.device("cpu")


@pytest.mark.parametrize(("entry", "where"), [("fit", "other"), ("fit", "cpu"), ("validate", "same")])
def test_no_device_peaks_higher_than_with_lightnings_plugin(
    pl, ours, run, device, other_device, entry, where
):
    def averaging():
        return pl.callbacks.StochasticWeightAveraging(0.1, 1), pl.callbacks.WeightAveraging()

    def peaks(io):
        backend, both = getattr(torch, device.type), (device, other_device)
        gc.collect()
        before = [backend.reset_peak_memory_stats(one) or backend.memory_allocated(one) for one in both]
        run({"other": other_device, "cpu": CPU, "same": device}[where], *averaging(), entry=entry, io=io)
        return [backend.max_memory_allocated(one) - start for one, start in zip(both, before, strict=True)]

    run(device, *averaging(), resume=False)
    stock, found = peaks(None), peaks(ours.FerryIO)
    assert list(map(max, found, stock)) == stock
    assert (found[0] > 0) == (where == "same")


@pytest.mark.parametrize(("source", "target"), [(0, 1), (0, 2), (2, 1)], ids=["moved", "to cpu", "from cpu"])
def test_a_callbacks_tensors_end_on_the_trainers_device(pl, run, device, other_device, source, target):
    source, target = ((device, other_device, CPU)[index] for index in (source, target))

    class Tracking(pl.Callback):
        def __init__(self):
            self.state, self.kept = {}, None

        def on_train_batch_end(self, trainer, module, outputs, batch, index):
            if not self.state:
                self.state = {
                    "sum": torch.zeros_like(batch),
                    "rng": torch.get_rng_state(),
                    "on": batch.device,
                }
                self.state["history"], self.kept = [torch.ones(1)], batch.clone()
            self.state["sum"] += batch

        def state_dict(self):
            return self.state

        def load_state_dict(self, state):
            self.state = state | {"sum": state["sum"].clone()}
            torch.set_rng_state(state["rng"])

        def on_save_checkpoint(self, trainer, module, checkpoint):
            checkpoint["kept"] = self.kept

        def on_load_checkpoint(self, trainer, module, checkpoint):
            self.kept = checkpoint["kept"]

    run(source, first := Tracking(), resume=False)
    run(target, second := Tracking())
    assert second.state["sum"].device == target
    torch.testing.assert_close(second.state["sum"].cpu(), 2 * first.state["sum"].cpu())
    assert torch.equal(second.kept.cpu(), first.kept.cpu())
    if source != CPU:
        assert (second.state["on"], second.kept.device) == (target, target)
        assert second.state["history"][0].is_cpu


def test_fabric_gets_the_tensors_of_its_state_on_its_device(ours, device, other_device):
    fabric = importlib.import_module("lightning.fabric")
    io, tensor = ours.FerryIO(), torch.ones(2, device=device)
    io.save_checkpoint({"average": [tensor], "rest": tensor.clone(), "host": torch.ones(1)}, "a.ckpt")
    strategy = fabric.strategies.SingleDeviceStrategy(other_device, checkpoint_io=io)
    rest = strategy.load_checkpoint("a.ckpt", state := {"average": None, "host": None})
    assert [t.device for t in (state["average"][0], state["host"], rest["rest"])] == [other_device, CPU, CPU]


def test_a_map_of_the_users_own_is_followed(ours, device, other_device):
    ours.FerryIO().save_checkpoint({"a": torch.ones(2, device=device)}, "a.ckpt")
    assert ours.FerryIO(map_location=other_device).load_checkpoint("a.ckpt")["a"].device == other_device
    assert ours.FerryIO(map_location=None).load_checkpoint("a.ckpt")["a"].device == device
