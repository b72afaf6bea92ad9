"""Trains with Lightning's Trainer and with Fabric: `with_lightning.py ACCELERATOR DEVICES`."""

import json
import sys

import lightning as L
import torch
from torch import nn

accelerator, devices = sys.argv[1], int(sys.argv[2])
losses = []


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))


def loader():
    """Whatever the number of devices, a step sees all the rows."""
    rows = torch.randn(8, 5, generator=torch.Generator().manual_seed(0))
    return torch.utils.data.DataLoader(rows, batch_size=8 // devices, pin_memory=accelerator == "gpu")


class Regression(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = network()

    def training_step(self, rows):
        loss = nn.functional.mse_loss(self.net(rows[:, :4]), rows[:, 4:])
        self.log("loss", loss, sync_dist=True)
        losses.append(self.all_gather(loss).mean().item())
        self.seen_on = str(rows.device)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.05)


L.seed_everything(0)
model = Regression()
options = {"accelerator": accelerator, "devices": devices, "logger": False, "enable_progress_bar": False}
trainer = L.Trainer(max_epochs=2, **options)
trainer.fit(model, loader())
trainer.save_checkpoint("last.ckpt")
L.Trainer(max_epochs=4, **options).fit(model, loader(), ckpt_path="last.ckpt")

fabric = L.Fabric(accelerator=accelerator, devices=devices)
fabric.launch()
L.seed_everything(1)
net = network()
net, optimizer = fabric.setup(net, torch.optim.SGD(net.parameters(), lr=0.1))
for _ in range(3):
    for rows in fabric.setup_dataloaders(loader()):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(net(rows[:, :4]), rows[:, 4:])
        fabric.backward(loss)
        optimizer.step()
        losses.append(fabric.all_reduce(loss.detach()).item())
seen = fabric.all_gather(torch.tensor(rows.device.index or 0)).flatten().tolist()
fabric.print(json.dumps({"losses": losses, "device": model.seen_on, "indices": seen}))
