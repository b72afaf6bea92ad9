"""Names a GPU in every way, and prints where each result is: `naming_devices.py INDEX`."""

import copy
import json
import os
import pickle
import sys
import threading

import numpy as np
import safetensors.torch
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

index = int(sys.argv[1])
name = f"cuda:{index}"
if len(sys.argv) > 2:
    os.environ["CUDA_VISIBLE_DEVICES"] = sys.argv[2]
x = torch.ones(2)


def under(context):
    with context:
        return torch.ones(1, device="cuda" if isinstance(context, torch.cuda.device) else None)


def after_set_device():
    with torch.cuda.device(0):
        torch.cuda.set_device(index)
        return x.cuda()


def in_a_thread():
    results = []
    (thread := threading.Thread(target=lambda: results.append(x.to(name)))).start()
    thread.join()
    return results[0]


def in_a_backward_pass():
    leaf = torch.ones(1, device=name, requires_grad=True)
    checkpoint(lambda t: t * t * torch.ones(1, device=name), leaf, use_reentrant=False).sum().backward()
    return leaf.grad


def lazy_module():
    return nn.LazyLinear(1).to(name)(x.to(name))


def drawn():
    target = x.to(name).device
    torch.cuda.set_rng_state(torch.cuda.get_rng_state(index), name)
    return torch.rand(1, device=target, generator=torch.Generator(name))


ways = {
    "to": lambda: x.to(name),
    "to an index": lambda: x.to(index, torch.float16),
    "to a device": lambda: x.to(device=torch.device("cuda", index)),
    "cuda": lambda: x.cuda(index, non_blocking=True),
    "numpy's index": lambda: x.cuda(np.int64(index)),
    "factory": lambda: torch.arange(2, device=name),
    "like": lambda: torch.zeros_like(x, device=index),
    "new": lambda: x.new_ones(1, device=name),
    "as_tensor": lambda: torch.as_tensor([1], device=name),
    "module": lambda: copy.deepcopy(nn.Linear(1, 1).cuda(index)).weight,
    "module's argument": lambda: nn.Linear(1, 1, device=name).weight,
    "default device": lambda: under(torch.device(name)),
    "thread": in_a_thread,
    "backward": in_a_backward_pass,
    "lazy": lazy_module,
    "generator": drawn,
    "load": lambda: torch.load("saved.pt")["w"],
    "load with a name": lambda: torch.load("saved.pt", name)["w"],
    "load with a function": lambda: torch.load("saved.pt", lambda storage, tag: storage.cuda(index))["w"],
    "load the old format": lambda: torch.load("old.pt", weights_only=False)["w"],
    "safetensors": lambda: safetensors.torch.load_file("saved.safetensors", device=name)["w"],
}
if "--compile" in os.environ.get("NAMING", ""):
    ways["compiled"] = lambda: torch.compile(
        lambda t: t.to(name) + torch.ones(2, device=name), fullgraph=True
    )(x)
if x.to(name).is_cuda:
    ways |= {
        "no index": x.cuda,
        "set_device": after_set_device,
        "with device": lambda: under(torch.cuda.device(index)),
        "stream": lambda: torch.cuda.Stream(name),
        "DataParallel": lambda: nn.DataParallel(nn.Linear(2, 1).cuda(index), [index])(x[None]),
    }
    assert torch.cuda.get_device_name(index)
    alone = {"store": torch.distributed.HashStore(), "rank": 0, "world_size": 1}
    torch.distributed.init_process_group("nccl", device_id=torch.device(name), **alone)
    torch.distributed.barrier(device_ids=[index])
assert pickle.loads(pickle.dumps(torch.ones)) == torch.ones
assert isinstance(torch.default_generator, torch.Generator)
assert type(type("Mine", (torch.Generator,), {})()).__name__ == "Mine"
print(json.dumps({way: str(make().device) for way, make in ways.items()}))
