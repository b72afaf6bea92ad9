"""Exclusions and the plugins under real Trainers, on the CPU. tests/devices/test_training.py has the rest."""

import contextlib
import errno
import importlib
import multiprocessing
import os
import pickle
import runpy
import signal
import threading
import time
import warnings
from pathlib import Path

import lightning
import pytest
import torch

import tensorferry as ferry
from support import assert_same, save
from support.archives import flip_bit
from support.training import QUIET, Interrupted, batches, fine_tune, weights
from tensorferry._io import pending as ferry_pending
from tensorferry._saving import background as background_saves
from tensorferry.lightning import ExplainDevices, FerryIO, sim_trainer

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(many workers|exists and is not empty|LeafSpec|module.s. in eval mode)"
)


@pytest.fixture(params=["lightning.pytorch", "pytorch_lightning"])
def pl(request):
    return importlib.import_module(request.param)


@pytest.fixture(params=["lightning.fabric", "lightning_fabric"])
def fabric_class(request):
    return importlib.import_module(request.param).Fabric


def fit(pl, model=None, *, io=None, epochs=4, resume=None, callbacks=(), folder="run", **saving):
    callbacks = [pl.callbacks.ModelCheckpoint(folder, **saving), *callbacks]
    trainer = pl.Trainer(accelerator="cpu", max_epochs=epochs, plugins=io, callbacks=callbacks, **QUIET)
    trainer.fit(model or fine_tune(pl)(), batches(), ckpt_path=resume)
    return trainer


@pytest.mark.parametrize("background", [None, False, True], ids=["stock", "ferry", "background"])
def test_a_resumed_run_ends_bit_identical(pl, background):
    def io():
        return None if background is None else FerryIO(background=background)

    straight = fit(pl, folder="straight")
    with pytest.raises(Interrupted):
        fit(pl, fine_tune(pl)(stop_at=2), io=io(), save_last=True)
    resumed = fit(pl, model := fine_tune(pl)(seed=2), io=io(), resume="last", save_last=True)
    assert model.steps_run == 4
    assert_same(weights(model), weights(straight.model))
    assert_same(resumed.optimizers[0].state_dict(), straight.optimizers[0].state_dict())
    saved = list(torch.load("run/last.ckpt", weights_only=True)["state_dict"])
    assert model.restored_note == {"keys": saved}
    assert not {"best_image", "backbone.0.weight"} & set(saved)


@pytest.mark.parametrize("kind", ["WeightAveraging", "EMAWeightAveraging"])
def test_weight_averaging_resumes_bit_identical(pl, kind):
    def run(model, **options):
        del model.best_image  # Averaging needs buffers of a fixed shape.
        options |= {"callbacks": [getattr(pl.callbacks, kind)(use_buffers=False)], "save_last": True}
        return fit(pl, model, io=FerryIO(), **options).model

    straight = run(fine_tune(pl)(), folder="straight")
    with pytest.raises(Interrupted):
        run(fine_tune(pl)(stop_at=2))
    checkpoint = ferry.load("run/last.ckpt")
    assert "backbone.0.weight" not in checkpoint["current_model_state"]
    assert ("backbone.0.weight" in checkpoint["state_dict"]) == kind.startswith("EMA"), "EMA rounds"
    assert_same(weights(run(fine_tune(pl)(seed=2), resume="run/last.ckpt")), weights(straight))


@pytest.mark.filterwarnings(
    "ignore:.*(WeightAveraging|callbacks used|val_dataloader|returned None|dirpath has)"
)
@pytest.mark.parametrize("kind", ["EMAWeightAveraging", "StochasticWeightAveraging"])
def test_every_entry_point_takes_every_checkpoint_of_an_averaged_run(pl, kind):
    def make(excluding):
        class Averaged(fine_tune(pl, excluding)):
            def validation_step(self, x):
                self.seen = self(x)

            test_step = predict_step = validation_step

        del (model := Averaged()).best_image
        model.backbone.pop(1)
        return model

    def outputs(excluding):
        """The first checkpoint has exact frozen weights, and the last has rounded ones in its average."""
        folder, model, results = f"run{excluding}", make(excluding), []
        if kind == "EMAWeightAveraging":
            options = {"decay": 0.9, "update_starting_at_step": 2}
        else:
            options = {"swa_lrs": 0.1, "swa_epoch_start": 2, "avg_fn": lambda a, b, _: 0.9 * a + 0.1 * b}
        saving = {"folder": folder, "filename": "{epoch}", "save_top_k": -1, "epochs": 3}
        trainer = fit(pl, model, io=FerryIO(), callbacks=[getattr(pl.callbacks, kind)(**options)], **saving)
        assert not torch.equal(model.backbone[0].weight, make(False).backbone[0].weight)
        assert not ferry.audit(model).strays
        for entry, epoch in (("validate", 0), ("test", 2), ("predict", 1)):
            getattr(trainer, entry)(model, batches(), ckpt_path=f"{folder}/epoch={epoch}.ckpt")
            results.append(model.seen.clone())
        model = make(excluding)
        tester = pl.Trainer(accelerator="cpu", **QUIET)
        tester.test(model, batches(), ckpt_path=f"{folder}/epoch=2.ckpt", verbose=False)
        saving |= {"folder": f"{folder}/again", "resume": f"{folder}/epoch=0.ckpt"}
        fit(pl, model, callbacks=[getattr(pl.callbacks, kind)(**options)], **saving)
        return results, weights(model)

    assert_same(outputs(True), outputs(False))
    assert "backbone.0.weight" not in ferry.load("runTrue/epoch=0.ckpt", root="state_dict")


def test_a_changed_backbone_is_refused_by_name(pl):
    path = fit(pl, epochs=1).checkpoint_callback.best_model_path
    (model := fine_tune(pl)(pretrained=3)).strict_loading = False
    with pytest.raises(ferry.Error, match=r"backbone\.0\.weight, backbone\.0\.bias\.\n"):
        fit(pl, model, resume=path)
    with pytest.raises(ferry.Error, match=r"backbone\.0\.weight"):
        fine_tune(pl).load_from_checkpoint(path, pretrained=3, strict=False)


@pytest.mark.parametrize("only_weights", [False, True])
def test_load_from_checkpoint_and_load_into(pl, only_weights):
    trainer = fit(pl, epochs=1, io=FerryIO(), save_weights_only=only_weights)
    path = trainer.checkpoint_callback.best_model_path
    loaded = fine_tune(pl).load_from_checkpoint(path)
    ferry.load_into(streamed := fine_tune(pl)(seed=2), path, root="state_dict")
    assert_same(weights(loaded), weights(trainer.model))
    assert_same(weights(streamed), weights(trainer.model))
    assert "best_image" not in loaded.restored_note["keys"]


def test_a_checkpoint_from_a_gpu_loads_and_resumes_here(pl):
    trainer = fit(pl, epochs=1)
    save(torch.load(trainer.checkpoint_callback.best_model_path), "gpu.ckpt", "xpu:3")
    loaded = fine_tune(pl).load_from_checkpoint("gpu.ckpt", map_location=ferry.DeviceMap("auto"))
    assert_same(weights(loaded), weights(trainer.model))
    assert fit(pl, epochs=2, io=FerryIO(), resume="gpu.ckpt").model.steps_run == 2
    with pytest.raises(ferry.DeviceError, match="xpu:3"):
        fit(pl, epochs=2, io=FerryIO(map_location=None), resume="gpu.ckpt")


def test_a_damaged_checkpoint_is_not_resumed(pl):
    path = fit(pl, epochs=1, io=FerryIO()).checkpoint_callback.best_model_path
    flip_bit(path, "data/0")
    with pytest.raises(ferry.DamagedFileError, match="running_mean"):
        fit(pl, io=FerryIO(), resume=path)


def ferry_warnings(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action()
    return [str(warning.message) for warning in caught if "FerryIO" in str(warning.message)]


@pytest.mark.parametrize(
    ("drop", "only_weights", "said"),
    [
        ("note", False, None),
        ("optimizer_states", True, None),
        ("**/exp_avg", False, "drops from optimizer_states"),
        ("loops", False, "silently starts"),
        ("state_dict/head", True, "Use ferry.exclude"),
        ("notes", False, "matches nothing"),
    ],
)
def test_dropping_what_resume_needs_warns_once(drop, only_weights, said):
    options = {"io": FerryIO(drop=drop), "epochs": 2, "filename": "a", "save_weights_only": only_weights}
    messages = ferry_warnings(lambda: fit(lightning.pytorch, **options))
    assert [said in message for message in messages] == ([True] if said else [])
    with pytest.raises(ferry.ArgumentError):
        ferry.load("run/a.ckpt", keep=drop)


@pytest.mark.parametrize("background", [False, True])
def test_a_value_that_cannot_be_saved_is_named_and_can_be_dropped(pl, background):
    model = fine_tune(pl)()
    model.on_save_checkpoint = lambda checkpoint: checkpoint.update(extra={"lock": threading.Lock(), "a": 1})
    with pytest.raises(TypeError, match="is at extra/lock"):
        fit(pl, model, io=FerryIO(background=background))
    assert not os.listdir("run")
    io, callbacks = FerryIO(background=background, drop="extra/lock"), [ExplainDevices(print_saved=True)]
    fit(pl, model, io=io, epochs=1, filename="a", callbacks=callbacks)
    assert torch.load("run/a.ckpt")["extra"] == {"a": 1}


@pytest.fixture
def slow_disk(monkeypatch):
    """Background writes take longer than an epoch. Those to a name with a text in the returned list fail."""
    write, failing = background_saves.write_document, []

    def slowly(document, path, **options):
        time.sleep(0.04)
        if any(text in str(path) for text in failing):
            raise OSError(errno.ENOSPC, "No space left on device", path)
        write(document, path, **options)

    monkeypatch.setattr(background_saves, "write_document", slowly)
    return failing


def contents(folder):
    return {
        path.name: (path.is_symlink() and os.readlink(path), torch.load(path)["state_dict"])
        for path in sorted(Path(folder).iterdir())
    }


@pytest.mark.parametrize(
    "saving",
    [
        {"monitor": "score", "save_top_k": 2, "save_last": True},
        {"monitor": "score", "save_top_k": 3, "filename": "best"},
        {"monitor": "score", "save_top_k": 2, "filename": "best", "save_last": "link"},
        {"save_top_k": -1, "filename": "all"},
        {"save_last": "link"},
    ],
    ids=str,
)
def test_background_saving_leaves_the_files_that_lightning_would(pl, slow_disk, saving):
    fit(pl, epochs=6, folder="stock", **saving)
    fit(pl, epochs=6, io=FerryIO(background=True), **saving)
    assert_same(contents("run"), contents("stock"))


@pytest.mark.parametrize("epochs", [3, 6], ids=["at the end", "midway"])
def test_a_failed_background_save_is_raised_and_costs_no_older_checkpoint(pl, slow_disk, epochs):
    slow_disk += [f"epoch={epoch}" for epoch in range(2, 6)]
    with pytest.raises(OSError, match=r"No space left.*epoch=2"):
        fit(pl, epochs=epochs, io=FerryIO(background=True), save_last="link")
    assert sorted(os.listdir("run")) == ["epoch=1-step=4.ckpt", "last.ckpt"]
    assert torch.load("run/last.ckpt")["epoch"] == 1


@pytest.mark.parametrize("earlier_fails", [False, True])
def test_checkpoints_have_landed_when_slurm_requeues(pl, slow_disk, monkeypatch, earlier_fails):
    Path("scontrol").write_text("#!/bin/sh\necho *.ckpt > seen\n")
    Path("scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}{os.pathsep}{os.environ['PATH']}")
    for name, value in {"JOB_ID": 1, "NTASKS": 1, "PROCID": 0, "LOCALID": 0, "NODEID": 0}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))

    def preempt(trainer, *_):
        trainer.save_checkpoint("earlier.ckpt")
        if earlier_fails:
            ferry_pending.wait_for_all()
        signal.raise_signal(signal.SIGUSR1)

    slow_disk += ["earlier"] * earlier_fails
    slurm = importlib.import_module(f"{pl.__name__}.plugins.environments").SLURMEnvironment()
    plugins = [slurm, FerryIO(background=True)]
    callback = pl.callbacks.LambdaCallback(on_train_end=preempt)
    with pytest.raises(OSError, match="earlier") if earlier_fails else contextlib.nullcontext():
        fit(pl, io=plugins, epochs=1, callbacks=[callback])
    assert Path("seen").read_text().split() == ["earlier.ckpt", "hpc_ckpt_1.ckpt"][earlier_fails:]


def terminated_while_saving(handler):
    io = FerryIO(background=True)

    def save_and_exit(*_):
        io.save_checkpoint({"a": 2}, "b.ckpt")
        os._exit(3)

    class Interrupting:
        def __reduce__(self):
            signal.raise_signal(signal.SIGTERM)
            return int, (1,)

    handlers = {"exits": lambda *_: os._exit(3), "saves": save_and_exit}
    signal.signal(signal.SIGTERM, handlers.get(handler, signal.SIG_DFL))
    io.save_checkpoint({"a": Interrupting() if handler == "none, in the snapshot" else 1}, "a.ckpt")
    signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize("handler", ["none", "none, in the snapshot", "exits", "saves"])
def test_sigterm_ends_the_process_only_once_its_saves_have_landed(slow_disk, handler):
    process = multiprocessing.get_context("fork").Process(target=terminated_while_saving, args=[handler])
    process.start()
    process.join()
    assert process.exitcode == (-signal.SIGTERM if "none" in handler else 3)
    assert sorted(os.listdir()) == ["a.ckpt", "b.ckpt"][: 1 + (handler == "saves")]


def test_sigterm_still_ends_a_trainer_in_lightnings_own_way(pl, slow_disk):
    def terminate(trainer, *_):
        trainer.save_checkpoint("a.ckpt")
        signal.raise_signal(signal.SIGTERM)

    before, io = signal.getsignal(signal.SIGTERM), FerryIO(background=True)
    io.save_checkpoint({}, "before.ckpt")
    callback = pl.callbacks.LambdaCallback(on_train_batch_end=terminate)
    with pytest.raises(pl.utilities.exceptions.SIGTERMException):
        fit(pl, io=io, callbacks=[callback], save_on_exception=True, filename="last")
    assert all(map(os.path.exists, ["before.ckpt", "a.ckpt", "run/last.ckpt"]))
    io.wait()
    assert signal.getsignal(signal.SIGTERM) is getattr(before, "earlier", before)


@pytest.mark.parametrize("background", [False, True])
def test_fabric(fabric_class, slow_disk, background):
    fabric = fabric_class(accelerator="cpu", plugins=[FerryIO(background=background, drop="scratch")])

    def state(seed):
        net = fine_tune(lightning)(seed=seed)
        model, optimizer = fabric.setup(net, torch.optim.Adam(net.head.parameters()))
        return {"model": model, "optimizer": optimizer, "step": seed}

    source, target = state(1), state(2)
    fabric.backward(source["model"](torch.randn(4, 6)).sum())
    source["optimizer"].step()
    fabric.save("new/folder/a.ckpt", source | {"scratch": torch.ones(1)})
    assert fabric.load("new/folder/a.ckpt", target) == {}
    assert_same(weights(target["model"]), weights(source["model"]))
    assert_same(target["optimizer"].state_dict(), source["optimizer"].state_dict())
    assert target["step"] == 1
    dropping = fabric_class(accelerator="cpu", plugins=[FerryIO(drop="**/exp_avg")])
    with pytest.warns(UserWarning, match="drops from optimizer, so that optimizer cannot resume"):
        dropping.save("b.ckpt", source)


def test_the_plugin_by_itself(slow_disk, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    io = FerryIO(background=True)
    io.save_checkpoint({"a": 1}, "~/a[1].ckpt")
    assert pickle.loads(pickle.dumps(io)).load_checkpoint("~/a[1].ckpt") == {"a": 1}
    assert os.listdir() == ["a[1].ckpt"]
    for _ in range(2):
        io.remove_checkpoint("~/a[1].ckpt")
    io.wait()
    assert not os.listdir()
    with pytest.raises(TypeError, match="storage_options"):
        io.save_checkpoint({}, "b.ckpt", storage_options={})
    with pytest.raises(ferry.ArgumentError):
        FerryIO(drop='"unclosed')


def test_sim_trainer_needs_sim():
    with pytest.raises(ferry.Error, match=r"sim\.enable"):
        sim_trainer(lightning.Trainer)


def test_the_autoencoder_example(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["autoencoder.py"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/autoencoder.py"), run_name="__main__")
    assert capsys.readouterr().out.splitlines() == [
        "Saved: encoder.1.weight, encoder.1.bias, decoder.0.weight, decoder.0.bias",
        "Only in memory: the best and the worst image, each [16, 16]",
        "The resumed run ended bit-identical to the one that never stopped.",
    ]
    assert not os.listdir()
