"""Trains a small GPT with attention, a fused optimizer, a prefetching stream, checkpointing and a resume."""

import json
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

device = torch.device(sys.argv[1] if len(sys.argv) > 1 else "cuda:3")
on_gpu = device.type == "cuda"
torch.manual_seed(1337)
torch.set_float32_matmul_precision("highest")
if on_gpu:
    torch.cuda.set_device(device)


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(32, 16), nn.RMSNorm(16)
        self.qkv, self.head = nn.Linear(16, 48), nn.Linear(16, 32, bias=False)
        self.mlp = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Dropout(0.1), nn.Linear(32, 16))
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        x = self.embedding(tokens) + torch.arange(tokens.size(1), device=device)[:, None].sin()
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        return self.head(x + checkpoint(self.mlp, x, use_reentrant=False)) / 8


def batch():
    tokens = torch.randint(32, (4, 9))
    if not on_gpu:
        return tokens
    with torch.cuda.stream(side := torch.cuda.Stream()):
        tokens = tokens.pin_memory().to(device, non_blocking=True)
    torch.cuda.current_stream().wait_stream(side)
    tokens.record_stream(torch.cuda.current_stream())
    return tokens


model = GPT().to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused=True)
scaler = torch.amp.GradScaler(device.type)
losses = []
for step in range(6):
    tokens = batch()
    loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad(set_to_none=True)
    losses.append(loss.item())
    if step == 2:
        random = torch.cuda.get_rng_state(device) if on_gpu else None
        torch.save(
            {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "rng": random}, "last.pt"
        )
        saved = torch.load("last.pt", map_location=device)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        if on_gpu:
            torch.cuda.set_rng_state(saved["rng"].cpu(), device)

if on_gpu:
    model.eval()
    with torch.no_grad(), torch.autocast("cuda", torch.bfloat16):
        compiled = torch.compile(model, mode="max-autotune", fullgraph=True)(tokens)
        assert compiled.dtype == torch.bfloat16
        torch.testing.assert_close(compiled, model(tokens), atol=0.02, rtol=0.02)
    assert torch.cuda.max_memory_allocated(device) > 0
print(json.dumps({"losses": losses, "device": str(loss.device)}))
