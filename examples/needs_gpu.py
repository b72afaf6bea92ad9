"""An ordinary PyTorch program that assumes four GPUs. It knows nothing of tensorferry.

ferry run examples/needs_gpu.py
"""

from pathlib import Path

import torch

weights = torch.load(Path(__file__).with_name("model.ckpt"))["state_dict"]  # It was saved on cuda:3.
image = weights["best_image"] * torch.tensor(0.5, device="cuda:3")
print(f"Computed an image of {list(image.shape)} on {image.device}.")
