"""Finds the tensor behind a device mismatch, and fixes it. Runs on a simulated device, so it needs no GPU."""

import torch
from torch import nn

import tensorferry as ferry
import tensorferry.sim


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.best_images = [torch.rand(3, 64, 64)]

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x - self.best_images[0]


tensorferry.sim.enable()
model = nn.Sequential()
model.add_module("encoder", nn.Conv2d(3, 3, 1))
model.add_module("decoder", Decoder())
model.to("sim:0")
images = torch.rand(3, 64, 64, device="sim:0")

try:
    with ferry.explain():
        model(images)
except RuntimeError as error:
    print(error, *error.__notes__, sep="\n")  # Uncaught, Python prints both below the traceback.

ferry.to(model, "sim:0")
print("After ferry.to, the output is on", model(images).device)
