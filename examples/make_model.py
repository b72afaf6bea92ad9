"""Writes examples/model.ckpt: a small autoencoder in Lightning's layout, as if trained on cuda:3.

PyTorch trains and saves it on the CPU. Only the device tags are made up, so no GPU is needed.
"""

from pathlib import Path

import torch
from torch import nn


class Autoencoder(nn.Module):
    best_image: torch.Tensor
    worst_image: torch.Tensor

    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(64, 16), nn.ReLU(), nn.Linear(16, 4))
        self.decoder = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 64))
        # Scratch for the training log, which no deployed model needs.
        self.register_buffer("best_image", torch.rand(3, 32, 32))
        self.register_buffer("worst_image", torch.rand(3, 32, 32))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        decoded: torch.Tensor = self.decoder(self.encoder(x))
        return decoded


def main() -> None:
    torch.manual_seed(0)
    model, steps = Autoencoder(), 20
    optimizer = torch.optim.Adam(model.parameters())
    for batch in torch.rand(steps, 8, 64):
        optimizer.zero_grad()
        torch.autograd.backward(nn.functional.mse_loss(model(batch), batch))
        optimizer.step()

    # On a GPU run Adam keeps its step counters on the host. worst_image is there by mistake.
    on_host = [model.worst_image, *(state["step"] for state in optimizer.state.values())]
    addresses = {tensor.data_ptr() for tensor in on_host}
    torch.serialization.register_package(
        0, lambda storage: "cpu" if storage.data_ptr() in addresses else "cuda:3", lambda storage, tag: None
    )
    checkpoint = {
        "epoch": 1,
        "global_step": steps,
        "pytorch-lightning_version": "2.6.6",
        "state_dict": model.state_dict(),
        "optimizer_states": [optimizer.state_dict()],
        "lr_schedulers": [],
        "hyper_parameters": {"latent_size": 4, "device": torch.device("cuda:3")},
    }
    torch.save(checkpoint, Path(__file__).with_name("model.ckpt"))


if __name__ == "__main__":
    main()
