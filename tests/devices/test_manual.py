"""Runs the manual's Python, a page at a time. `sim` stands in for CUDA, and `memory://` for S3.

The page on sharded training needs several ranks, so tests/distributed runs that one.
"""

import ast
import contextlib
import inspect
import runpy
import shutil

import pytest
import torch
from torch import nn

import tensorferry as ferry
import tensorferry.lightning
import tensorferry.sim
from support.manual import ROOT, blocks, pages_with

Autoencoder = runpy.run_path(str(ROOT / "examples/make_model.py"))["Autoencoder"]

# Examples of errors, by a line of theirs.
RAISES = {"# RuntimeError: Expected all": RuntimeError, "# torch.OutOfMemoryError": torch.OutOfMemoryError}


class Index:
    centroids = torch.ones(2)


def things_that_examples_assume():
    model = Autoencoder()
    model.encoder[0].requires_grad_(False)
    model.replay_buffer, model.cpu_mask = torch.ones(1), torch.ones(1)
    optimizer = torch.optim.Adam(model.parameters())
    torch.save({"state_dict": model.state_dict(), "optimizer_states": [optimizer.state_dict()]}, "run.ckpt")
    shutil.copyfile(ROOT / "examples/model.ckpt", "model.ckpt")
    names = {"ferry": ferry, "tensorferry": tensorferry, "torch": torch, "nn": nn, "__name__": __name__}
    return names | {
        "Model": Autoencoder,
        "Index": Index,
        "pretrained_backbone": lambda: nn.Linear(2, 512),
        "model": model,
        "optimizer": optimizer,
        "batch": torch.ones(64),
        "images": torch.ones(64),
        "state": {"state_dict": {"head.weight": torch.ones(2)}},
    }


def signature_in(block):
    """The function and the arguments that a block shows, if it is a signature and no example."""
    if "*," not in block:
        return None
    name, _, rest = block.strip().partition("(")
    function = getattr(ferry if name.startswith("ferry.") else ferry.lightning, name.removeprefix("ferry."))
    return function, ast.unparse(ast.parse(f"def f({rest}: pass").body[0].args)


def arguments_of(function):
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(bare))[1:-1]


def save_a_fine_tune(names):
    checkpoint = {"state_dict": names["FineTune"]().state_dict(), "pytorch-lightning_version": "2.6.0"}
    names["path"] = "fine_tune.ckpt"
    ferry.save(checkpoint, names["path"], map_location="cuda:3")


@pytest.mark.filterwarnings("ignore:.*available but not used")
@pytest.mark.parametrize("page", [page for page in pages_with("python") if page != "distributed.md"])
def test_the_examples_run(page, sim):
    names = things_that_examples_assume()
    for block in blocks(page, "python"):
        if shown := signature_in(block):
            assert shown[1] == arguments_of(shown[0])
            continue
        if "load_from_checkpoint" in block:
            torch.manual_seed(0)
            save_a_fine_tune(names)
        torch.manual_seed(0)
        code = block.replace('"cuda:0"', '"sim:0"').replace("s3://", "memory://")
        if ".strays" in block:  # What an earlier example skipped is a stray.
            ferry.to((names["model"], names["optimizer"]), "sim:0")
        for statement in ast.parse(code).body:
            line = code.splitlines()[statement.end_lineno - 1]
            expected = next((error for mark, error in RAISES.items() if mark in line), None)
            compiled = compile(ast.Module([statement], []), page, "exec")
            with pytest.raises(expected) if expected else contextlib.nullcontext():
                exec(compiled, names)


def test_the_example_of_a_move_hook(sim, capsys):
    runpy.run_path(str(ROOT / "examples/move_hook.py"))
    assert "Noise is now torch.float64 on sim:1\nsim:1\n" in capsys.readouterr().out
