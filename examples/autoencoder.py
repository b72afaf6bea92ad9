"""An autoencoder that keeps its best and worst validation images, and leaves them out of its checkpoints.

    python examples/autoencoder.py [FOLDER]

It trains on made-up images, stops halfway, resumes, and compares the result with a run that never stopped.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import tensorferry as ferry
from tensorferry.lightning import ExplainDevices, FerryIO

SIDE = 16
EPOCHS = 4


class Autoencoder(lightning.LightningModule):
    best_image: torch.Tensor
    worst_image: torch.Tensor

    def __init__(self, code_size: int = 8) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.encoder = nn.Sequential(nn.Flatten(), nn.Linear(SIDE**2, code_size), nn.Tanh())
        self.decoder = nn.Sequential(nn.Linear(code_size, SIDE**2), nn.Unflatten(1, (SIDE, SIDE)))
        # As buffers they follow the model's device. They start empty, so saving them would break loading.
        self.register_buffer("best_image", torch.empty(0))
        self.register_buffer("worst_image", torch.empty(0))
        ferry.exclude(self, "best_image", "worst_image")

    def errors(self, images: torch.Tensor) -> torch.Tensor:
        restored: torch.Tensor = self.decoder(self.encoder(images))
        return (restored - images).square().mean((1, 2))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return self.errors(batch[0]).mean()

    def on_validation_epoch_start(self) -> None:
        self.lowest, self.highest = torch.inf, -torch.inf

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        errors = self.errors(images := batch[0])
        if errors.min() < self.lowest:
            self.lowest, self.best_image = errors.min().item(), images[errors.argmin()].clone()
        if errors.max() > self.highest:
            self.highest, self.worst_image = errors.max().item(), images[errors.argmax()].clone()
        self.log("val_loss", errors.mean())

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = torch.optim.Adam(self.parameters(), lr=0.01)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]


def blobs(count: int, seed: int) -> DataLoader[Any]:
    """Images of one bright spot each."""
    centres = torch.rand(count, 2, 1, generator=torch.Generator().manual_seed(seed)) * SIDE
    rows, columns = (-((torch.arange(SIDE) - centres) ** 2) / 18).exp().unbind(1)
    return DataLoader(TensorDataset(rows[:, :, None] * columns[:, None, :]), batch_size=32)


def train(folder: Path, epochs: int, resume_from: Path | None = None) -> Autoencoder:
    torch.manual_seed(0)
    model = Autoencoder()
    trainer = lightning.Trainer(
        max_epochs=epochs,
        devices=1,
        plugins=[FerryIO(background=True)],
        callbacks=[ModelCheckpoint(folder, save_last=True), ExplainDevices()],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, blobs(256, seed=1), blobs(64, seed=2), ckpt_path=resume_from)
    return model


def main(folder: Path) -> None:
    straight = train(folder / "straight", EPOCHS)
    last = folder / "resumed" / "last.ckpt"
    train(last.parent, EPOCHS // 2)
    resumed = train(last.parent, EPOCHS, resume_from=last)

    loaded = Autoencoder.load_from_checkpoint(last, map_location=ferry.DeviceMap("auto"))
    same = all(map(torch.equal, straight.parameters(), loaded.cpu().parameters()))
    print("Saved:", ", ".join(ferry.load(last, "auto", root="state_dict")))
    print(f"Only in memory: the best and the worst image, each {list(resumed.best_image.shape)}")
    print("The resumed run ended", "bit-identical to" if same else "unlike", "the one that never stopped.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1] if len(sys.argv) > 1 else scratch))
