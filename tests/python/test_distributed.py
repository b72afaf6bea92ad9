"""Two real gloo processes on loopback. They run this file once as a script, and leave their results."""

import datetime
import os
import subprocess
import sys
import time
from pathlib import Path

import lightning.pytorch as lightning
import pytest
import torch
import torch.distributed as dist
from torch import nn

import tensorferry as ferry
import tensorferry.sim
from tensorferry.lightning import FerryIO

RANKS = (0, 1)
SECONDS = 240  # Enough to compile sim on a busy host.
CURRENT_DEVICES = ("sim:2", "sim:1")  # Neither the rank nor the saved device.

pytestmark = pytest.mark.skipif(not (dist.is_available() and dist.is_gloo_available()), reason="needs gloo")


class Model(lightning.LightningModule):
    def __init__(self, backbone_seed=0, head_seed=0):
        super().__init__()
        torch.manual_seed(backbone_seed)
        self.backbone = nn.Linear(4, 4).requires_grad_(False)
        torch.manual_seed(head_seed)
        self.head = nn.Linear(4, 1)
        self.register_buffer("best_image", torch.zeros(4))

    def forward(self, x):
        return self.head(self.backbone(x))

    def training_step(self, batch):
        self.best_image.copy_(batch[0])
        return (self(batch) - 1).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.head.parameters(), lr=0.1)


class CountingIO(FerryIO):
    saves = 0

    def save_checkpoint(self, *arguments, **options):
        self.saves += 1
        super().save_checkpoint(*arguments, **options)


def with_exclusions(module):
    ferry.exclude(module, "best_image")
    ferry.exclude_frozen(module)
    return module


def fit(folder, epochs, resume=None, background=False):
    """On all ranks of the process group, or alone. Either way a step sees the same four samples."""
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    model = with_exclusions(Model(head_seed=7 if resume else 0))
    plugin = CountingIO(background=background)
    samples = torch.rand(8, 4, generator=torch.Generator().manual_seed(1))
    data = samples[dist.get_rank() :: ranks] if ranks > 1 else samples
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy="ddp" if ranks > 1 else "auto",
        max_epochs=epochs,
        plugins=[plugin],
        callbacks=[lightning.callbacks.ModelCheckpoint(folder, "{epoch}")],
        use_distributed_sampler=False,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, torch.utils.data.DataLoader(data, 4 // ranks), ckpt_path=resume)
    trainer.strategy.barrier()
    return {"head": model.head.state_dict(), "saves": plugin.saves, "steps": trainer.global_step}


def under_ddp():
    before = nn.parallel.DistributedDataParallel(with_exclusions(Model()))
    after = with_exclusions(nn.parallel.DistributedDataParallel(Model(head_seed=7)))
    after.load_state_dict(before.state_dict())
    refusal = None
    try:
        changed = nn.parallel.DistributedDataParallel(with_exclusions(Model(backbone_seed=7)))
        changed.load_state_dict(before.state_dict())
    except ferry.Error as error:
        refusal = str(error)
    return {"before": before.state_dict(), "after": after.state_dict(), "refusal": refusal}


def placements(rank):
    ferry.save({"w": torch.ones(2, device="sim:3"), "step": torch.ones(())}, name := f"sim{rank}.pt")
    with torch.sim.device(CURRENT_DEVICES[rank]):
        loads = {
            "load": ferry.load(name, "auto"),
            "plugin": FerryIO().load_checkpoint(name),
            "stock": torch.load(name, map_location=ferry.DeviceMap("auto")),
        }
    return {how: {key: str(value.device) for key, value in state.items()} for how, state in loads.items()}


def work(rank):
    tensorferry.sim.enable(devices=4)
    store = dist.FileStore("store", len(RANKS))
    timeout = datetime.timedelta(seconds=SECONDS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=len(RANKS), timeout=timeout)
    results = {
        "straight": fit("straight", 3),
        "first": fit("first", 1),
        "background": fit("background", 1, background=True),
        "resumed": fit("resumed", 3, resume="first/epoch=0.ckpt"),
        "ddp": under_ddp(),
        "placements": placements(rank),
    }
    torch.save(results, f"results{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    # Lightning starts no processes of its own where LOCAL_RANK is set.
    shared = {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}
    workers = []
    try:
        for rank in RANKS:
            with open(folder / f"log{rank}", "w") as log:
                environment = os.environ | shared | {"LOCAL_RANK": str(rank)}
                command = [sys.executable, __file__]
                workers.append(subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log))
        deadline = time.monotonic() + SECONDS
        while (
            None in (codes := [w.poll() for w in workers]) and not any(codes) and time.monotonic() < deadline
        ):
            time.sleep(0.1)
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
    assert codes == [0, 0], "\n".join((folder / f"log{rank}").read_text() for rank in RANKS)
    return folder


@pytest.fixture(scope="module")
def results(folder):
    return [torch.load(folder / f"results{rank}.pt") for rank in RANKS]


@pytest.mark.parametrize("run", ["first", "background"])
def test_ddp_saves_once_and_without_what_is_excluded(folder, results, run):
    assert [result[run]["saves"] for result in results] == [1, 0]
    assert os.listdir(folder / run) == ["epoch=0.ckpt"]
    state = torch.load(folder / run / "epoch=0.ckpt")["state_dict"]
    assert not {"best_image", "backbone.weight", "backbone.bias"} & state.keys()
    assert torch.equal(state["head.weight"], results[1][run]["head"]["weight"])


def test_two_ranks_resume_exactly(results):
    for result in results:
        assert result["resumed"]["steps"] == 6
        assert result["resumed"]["saves"] < 3
        torch.testing.assert_close(result["resumed"]["head"], results[0]["straight"]["head"], rtol=0, atol=0)


def test_one_process_resumes_what_two_saved(folder, results):
    alone = fit(Path("alone"), 3, resume=folder / "first/epoch=0.ckpt")
    assert (alone["steps"], alone["saves"]) == (6, 2)
    # Not to the bit: two ranks add up the gradients in another order.
    torch.testing.assert_close(alone["head"], results[0]["straight"]["head"])


def test_exclusions_hold_whether_made_before_or_after_wrapping(results):
    for result in results:
        before, after, refusal = result["ddp"].values()
        assert list(before) == list(after)
        assert not [key for key in before if "backbone" in key or "best_image" in key]
        assert torch.equal(after["module.head.weight"], before["module.head.weight"])
        assert "module.backbone.weight" in refusal


@pytest.mark.parametrize("how", ["load", "plugin", "stock"])
def test_auto_means_each_ranks_current_device(results, how):
    for result, device in zip(results, CURRENT_DEVICES, strict=True):
        assert result["placements"][how] == {"w": device, "step": "cpu"}


if __name__ == "__main__":
    work(int(os.environ["LOCAL_RANK"]))
