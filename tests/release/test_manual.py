"""The manual's commands print what it shows. tests/devices runs its Python, and tests/libtorch its C++."""

import os
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path
from subprocess import PIPE, STDOUT

import pytest
import torch
import torch.distributed.checkpoint as dcp

from support import FIXTURES
from support.archives import flip_bit, write_tar, write_zip
from support.manual import PAGES, ROOT, blocks, pages_with


@pytest.fixture(autouse=True)
def _files_that_the_examples_name():
    os.mkdir("examples")
    os.mkdir("build")
    for name in ("examples/model.ckpt", "model.ckpt", "copy.ckpt"):
        shutil.copyfile(ROOT / "examples/model.ckpt", name)
    shutil.copy(ROOT / "examples/needs_gpu.py", "examples")
    shutil.copyfile(FIXTURES / "traced_cuda3.pt", "traced.pt")
    shutil.copyfile(FIXTURES / "exported_cuda3.pt2", "model.pt2")
    flip_bit("copy.ckpt", "data/2")


@pytest.mark.parametrize("page", pages_with("console"))
def test_commands_print_what_is_shown(page, monkeypatch):
    monkeypatch.setenv("PYTHONUNBUFFERED", "1")  # A terminal gets each line at once too.
    if page == "README.md":
        subprocess.run([sys.executable, "-m", "tensorferry.sim"], check=True)  # Its notice comes only once.
    for block in blocks(page, "console"):
        for command, shown in re.findall(r"(?m)^\$ (.*)\n((?:[^$\n].*\n|\n)*)", block):
            printed = subprocess.run(command, shell=True, stdout=PIPE, stderr=STDOUT, text=True, check=False)
            pattern = re.escape(shown).replace(re.escape("...\n"), "(?:.*\n)+")
            assert re.fullmatch(pattern, printed.stdout), f"{command}\n{printed.stdout}"


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_commands_without_output_succeed():
    torch.save({"w": torch.ones(2)}, "big.pt")
    dcp.save({"w": torch.ones(2)}, checkpoint_id="step_1000")
    weights = Path("big.pt").read_bytes()
    Path("net.pkl").write_bytes(pickle.dumps({"module_": weights}))
    write_tar("asr.nemo", {"model_weights.ckpt": weights})
    write_zip("ppo.zip", {"policy.pth": weights, "pytorch_variables.pth": weights}, folder="")
    for folder in ("output/checkpoint-500", "pipeline/unet"):
        os.makedirs(folder)
        Path(folder, "pytorch_model.bin").write_bytes(weights)
    lines = [line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines()]
    commands = [line for line in lines if line.startswith("ferry ")]
    assert commands
    for command in commands:
        subprocess.run(command, shell=True, check=True)


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text(encoding="utf-8"))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES.values(), ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES["README.md"].read_text(encoding="utf-8")
    assert [page for page in PAGES if f"(docs/{page})" not in readme] == ["README.md"]
