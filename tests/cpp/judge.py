"""PyTorch judges the files that api_test.cpp and examples/cpp/run_mlp.cpp built in the current folder."""

import runpy
from pathlib import Path

import torch

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"

locations = []
built = torch.load("built.pt", map_location=lambda storage, tag: locations.append(tag) or storage)
weights = built.pop("state_dict")
assert built == {
    "epoch": 3,
    "lr": 0.5,
    "name": "caf\u00e9",
    "done": True,
    "best": None,
    "sizes": [1, {"deep": 2}],
    "state": {7: "seven", "7": "text"},
    "empty": [],
    "a/b": 1,
}
matrix = torch.arange(6.0).view(2, 3)
expected = {"w": matrix, "tied": matrix, "transposed": matrix.T, "row": matrix[1], "none": torch.zeros(0, 2)}
torch.testing.assert_close(weights, expected | {"step": torch.tensor(9)}, rtol=0, atol=0, check_stride=True)
assert len({weights[key].untyped_storage().data_ptr() for key in ("w", "tied", "transposed", "row")}) == 1
assert locations[0] == "cuda:3"

model = runpy.run_path(str(EXAMPLES / "make_model.py"))["Autoencoder"]()
model.load_state_dict(torch.load(EXAMPLES / "model.ckpt", map_location="cpu")["state_dict"])
result = torch.load("encoded.pt")
torch.testing.assert_close(result["output"], model.encoder(result["input"]))
