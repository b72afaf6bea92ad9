"""What each release stores. As a script, it writes that into a new folder of tests/release/stored.

Later releases have to open these files, so the states and classes below only ever gain cases.
"""

import collections
import datetime
import io
import os
import pickle
import subprocess
from pathlib import Path

import torch
from torch import nn

import tensorferry as ferry
from tensorferry.lightning import FerryIO

RELEASES = Path(__file__).resolve().parents[1] / "release" / "stored"


def weights():
    grid = torch.arange(12.0).reshape(3, 4)
    return {"embedding": grid, "count": torch.tensor(7), "half": grid.bfloat16(), "head": grid.detach()}


def everything():
    state = collections.OrderedDict(weights())
    state._metadata = {"": {"version": 1}}
    return {
        "state_dict": state,
        "views": [state["embedding"].t(), state["embedding"][1, 2:]],
        "parameter": nn.Parameter(torch.ones(2)),
        "kinds": (torch.eye(2).to_sparse(), torch.empty(2, device="meta"), torch.ones(2, dtype=torch.uint16)),
        "values": {1: [None, True, 2**70, 0.5, "é", b"\xff"], "dtype": torch.float16},
    }


class Noise(ferry.Movable, nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.ones(2)


def note_move(module, move):
    module.moved_to = move.dtype


def fine_tune(head):
    """Its pickle names whatever tensorferry keeps in a module."""
    model = nn.ModuleDict({"backbone": nn.Linear(2, 2), "head": nn.Linear(2, 1), "noise": Noise()})
    for part, value in ((model.backbone, 0.5), (model.head, head)):
        for parameter in part.parameters():
            nn.init.constant_(parameter, value)
    model.backbone.requires_grad_(False)
    model.register_buffer("best_image", torch.ones(3))
    model.device_map = ferry.DeviceMap({"cuda": "cpu"})
    ferry.exclude(model, "best_image")
    ferry.exclude_frozen(model)
    ferry.on_move(model.head, note_move)
    return model


def write_our_objects():
    """Users put the results of calls into their checkpoints, and those name our classes too."""
    torch.save({"optimizer": torch.optim.SGD, "day": datetime.date(2020, 1, 2)}, foreign := io.BytesIO())
    objects = {
        "placeholders": ferry.load(io.BytesIO(foreign.getvalue()), unknown="placeholder"),
        "keys": ferry.KeyReport(["missing"], []),
        "row": ferry.inspect("tied.safetensors").tensors[0],
        "error": ferry.DeviceError("No such device."),
        "plugin": FerryIO(drop="scratch"),
    }
    Path("objects.pkl").write_bytes(pickle.dumps(objects))


def write(folder):
    folder.mkdir()
    os.chdir(folder)
    ferry.save(everything(), "everything.pt", map_location="cuda:3")
    ferry.save(weights(), "tied.safetensors")
    ferry.save(fine_tune(2.0).state_dict(), "excluded.pt")
    ferry.save(fine_tune(2.0), "module.pt")
    write_our_objects()
    for kind in ("torch", "safetensors"):
        shards = [f"{kind}_shards", "--format", kind, "--max-shard-size", "50B"]
        subprocess.run(["ferry", "convert", "tied.safetensors", *shards], check=True)
    subprocess.run(
        [os.environ["FERRY_LIBTORCH_TESTS"], "copy", "tied.safetensors", "libtorch.pt"], check=True
    )


if __name__ == "__main__":
    from support import stored  # The classes are pickled under this name.

    stored.write(RELEASES / ferry.__version__)
