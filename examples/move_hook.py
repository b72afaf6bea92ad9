"""A child module whose unregistered tensors follow a plain `.to()` on its parent. It needs no GPU."""

import torch
from torch import nn

import tensorferry as ferry
import tensorferry.sim


class Noise(ferry.Movable, nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.prior = torch.distributions.Normal(torch.zeros(4), torch.ones(4))  # Module.to would miss it.
        self.floor = torch.finfo(self.dtype).eps

    def on_move(self, move: ferry.Move) -> None:
        self.floor = torch.finfo(self.dtype).eps
        print(f"Noise is now {move.dtype} on {move.device}")

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        noise: torch.Tensor = self.prior.rsample()
        return x + noise.clamp(min=self.floor)


tensorferry.sim.enable()
model = nn.Sequential(nn.Linear(4, 4), Noise())
model.to("sim:1").double()
print(model(torch.ones(4, dtype=torch.float64, device="sim:1")).device)
print(ferry.audit(model))
