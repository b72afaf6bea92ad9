"""From a wheel, an sdist and a git URL, into clean environments outside the checkout.

Run by `make test-installs`, since the last two compile the whole engine and need a package index.
"""

import shutil
import subprocess
import sys
import sysconfig
import tarfile
from pathlib import Path

import pytest

from support.manual import ROOT

pytestmark = pytest.mark.installs

WITHOUT_TORCH = """
import importlib.util, sys, tensorferry
assert tensorferry.__file__.startswith(sys.prefix) and importlib.util.find_spec("torch") is None
print(sorted({row.device for row in tensorferry.inspect("deploy.ckpt")}))
"""

WITH_TORCH = """
import sys, torch, tensorferry as ferry, tensorferry.sim
assert ferry.__file__.startswith(sys.prefix)
tensorferry.sim.enable(devices=1)
ferry.save(ferry.load("model.ckpt", map_location="auto"), "on_sim.ckpt")
print(torch.load("on_sim.ckpt")["state_dict"]["best_image"].device)
"""


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    return tmp_path_factory.mktemp("installs")


@pytest.fixture(autouse=True)
def _environment(work, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    # What is tested is the packaging. `make test` runs the optimised build.
    monkeypatch.setenv("CMAKE_ARGS", "-DCMAKE_CXX_FLAGS_RELEASE=-O0")


@pytest.fixture(scope="module")
def repository(work):
    """A clone of the working tree as it is, whether or not that has been committed."""
    git = [
        "git",
        f"--git-dir={work}/bare",
        f"--work-tree={ROOT}",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test",
    ]
    run("git", "init", "--bare", work / "bare")
    run(*git, "add", "--all", ".", cwd=ROOT)
    run(*git, "commit", "--no-gpg-sign", "--message", "The working tree", cwd=ROOT)
    run("git", "clone", work / "bare", work / "clone")
    return work / "clone"


@pytest.fixture(scope="module")
def sdist(work, repository):
    code = "import sys, scikit_build_core.build as b; b.build_sdist(sys.argv[1])"
    run(sys.executable, "-c", code, work, cwd=repository)
    (file,) = work.glob("*.tar.gz")
    return file


@pytest.fixture
def wheel():
    """The Makefile packs it from the build that `make test` has made."""
    (file,) = ROOT.glob("build/dist/*.whl")
    return file


@pytest.fixture
def git_url(repository):
    return f"git+file://{repository}"


def test_the_sdist_holds_no_build_products(sdist):
    with tarfile.open(sdist) as archive:
        assert not [name for name in archive.getnames() if {"build", ".venv"} & set(name.split("/"))]


@pytest.mark.parametrize("source", ["wheel", "sdist", "git_url"])
def test_the_main_job_runs_and_so_does_ferry_run(source, request):
    prefix = Path("an environment").resolve()
    python, ferry = prefix / "bin/python", prefix / "bin/ferry"
    run(sys.executable, "-m", "venv", "--without-pip", prefix)
    run(sys.executable, "-m", "pip", "--python", python, "install", request.getfixturevalue(source))
    shutil.copyfile(ROOT / "examples/model.ckpt", "model.ckpt")

    for binary in (ferry, *prefix.rglob("_core*.so")):
        assert "PATH)" not in run("readelf", "--dynamic", binary)  # No RPATH or RUNPATH into the build.
    assert "cuda:3" in run(ferry, "devices", "model.ckpt", env={})
    run(
        ferry,
        "edit",
        "model.ckpt",
        "--map",
        "cuda:3=cuda:0",
        "--drop",
        "**/*_image",
        "-o",
        "deploy.ckpt",
        env={},
    )
    assert run(python, "-c", WITHOUT_TORCH) == "['cpu', 'cuda:0']\n"

    # PyTorch is lent rather than installed again. The cache is by content, so other sources compile anew.
    (site,) = prefix.glob("lib/python*/site-packages")
    (site / "lent.pth").write_text(sysconfig.get_path("platlib"))
    assert run(python, "-c", WITH_TORCH) == "sim:0\n"
    Path("app.py").write_text(
        "import torch; print(torch.load('model.ckpt')['state_dict']['best_image'].device)"
    )
    assert run(ferry, "run", "app.py") == "cuda:0\n"
