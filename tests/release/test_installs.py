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
import torch

from support import assert_same, listing, save
from support.manual import ROOT

pytestmark = pytest.mark.installs

WITHOUT_TORCH = """
import importlib.util, sys, tensorferry
assert tensorferry.__file__.startswith(sys.prefix) and importlib.util.find_spec("torch") is None
print(sorted({row.device for row in tensorferry.inspect("deploy.ckpt")}))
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
    """This is the one of `make dist` that pip would choose for this Python."""
    tag = "cp311-cp311" if sys.version_info < (3, 12) else "cp312-abi3"
    (file,) = ROOT.glob(f"dist/*-{tag}-manylinux_2_28_x86_64.whl")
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
    run(python, ROOT / "tests/release/main_job.py", "model.ckpt")


def test_the_wheel_for_the_stable_abi_works_with_no_compiler():
    """PyTorch is not installed a second time, so this covers the part of the package that needs none."""
    run(ROOT / "build/tools/conda/bin/python", "-m", "venv", "env")
    (wheel,) = ROOT.glob("dist/*-abi3-*.whl")
    run("env/bin/pip", "install", "--no-index", wheel, env={"PATH": "/nowhere"})
    shutil.copyfile(ROOT / "examples/model.ckpt", "in.pt")
    edit = "import tensorferry; c = tensorferry.open('in.pt'); c.edit(map='cuda:0'); c.save('a.pt')"
    run("env/bin/python", "-c", edit, env={})
    assert {row["device"] for row in listing("a.pt").values()} == {"cuda:0"}


@pytest.mark.parametrize("processor", ["x86_64", "aarch64"])
def test_the_static_command_loads_no_library(processor):
    (command,) = ROOT.glob(f"dist/ferry-*-linux-{processor}")
    assert "no dynamic section" in run("readelf", "--dynamic", command)


def test_the_static_command_does_the_main_job():
    (command,) = ROOT.glob("dist/ferry-*-linux-x86_64")
    state = {"w": torch.rand(5_000_000)}  # It is large enough to start threads.
    save(state, "in.pt", "cuda:3")
    run(command, "edit", "in.pt", "--to", "cpu", "-o", "out.pt", env={})
    assert_same(torch.load("out.pt"), state)
