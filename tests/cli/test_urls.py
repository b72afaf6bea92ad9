"""The command takes a URL wherever it takes a path, and then prints the same."""

import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import fsspec
import pytest
import torch
import werkzeug

from support import assert_same
from support.servers import serving_files, serving_s3

pytestmark = pytest.mark.native

MODEL = (Path(__file__).parents[2] / "examples/model.ckpt").read_bytes()


def ferry(*words, **environment):
    done = subprocess.run(["ferry", *words], capture_output=True, text=True, env=os.environ | environment)
    return done.returncode, done.stdout, done.stderr


@pytest.fixture
def site():
    files = {"model.ckpt": MODEL, "cut.ckpt": MODEL[:999], "run/a.ckpt": MODEL, "run/b.ckpt": MODEL}
    os.mkdir("run")
    for name, data in files.items():
        Path(name).write_bytes(data)
    with serving_files(files) as served:
        yield served


@pytest.mark.parametrize(
    "line",
    [
        "ls @model.ckpt --json",
        "devices @model.ckpt",
        "devices @model.ckpt --html page.html",
        "ls @run",
        "verify @cut.ckpt @model.ckpt",
        "diff @model.ckpt run/a.ckpt",
        "edit @model.ckpt --to cpu -o out.ckpt",
    ],
)
def test_a_url_gives_what_the_file_does(site, line):
    address, _ = site
    words = line.split()
    status, out, errors = ferry(
        *(f"{address}/{word[1:]}?key=hunter2" if "@" in word else word for word in words)
    )
    local = ferry(*(word.lstrip("@") for word in words))
    assert (status, out.replace(f"{address}/", ""), errors.replace(f"{address}/", "")) == local


def test_failures_are_worded_as_the_commands_own(site):
    address, traffic = site
    traffic.before = lambda request: "private" in request.path and werkzeug.Response(status=403)
    status, out, errors = ferry("verify", f"{address}/none", f"{address}/private?key=hunter2", "model.ckpt")
    assert (status, "model.ckpt: ok" in out, "hunter2" in errors) == (1, True, False)
    lines = errors.splitlines()
    assert [line.partition(" (")[0] for line in lines[::2]] == [
        f"ferry: cannot read {address}/{name}" for name in ("none", "private")
    ]
    assert "credentials" in lines[3]


def test_it_writes_files_and_shards_to_s3():
    torch.save(state := {"a": torch.ones(9), "b": torch.zeros(9), "c": torch.ones(2)}, "in.pt")
    with serving_s3():
        s3 = fsspec.filesystem("s3")
        s3.mkdir("commands")
        status, out, _ = ferry("convert", "in.pt", "s3://commands/model", "--max-shard-size", "40")
        assert (status, "s3://commands/model/pytorch_model.bin.index.json (3 shards" in out) == (0, True)
        assert ferry("edit", "s3://commands/model", "--drop", "c", "-o", "s3://commands/a.pt")[0] == 0
        assert ferry("edit", "s3://commands/a.pt", "--drop", "b", "--in-place")[0] == 0
        assert ferry("devices", "in.pt", "--html", "s3://commands/in.html")[0] == 0
        assert ferry("devices", "s3://commands/a.pt", "--html", "s3://commands/a.pt")[0] == 2
        assert s3.cat_file("commands/in.html").startswith(b"<!doctype html>")
        s3.get_file("commands/a.pt", "out.pt")
    assert_same(torch.load("out.pt"), {"a": state["a"]})


def test_ctrl_c_stops_it_while_a_server_stalls(site):
    address, traffic = site
    stalled, resumed = threading.Event(), threading.Event()

    def stall(request):
        start, end = request.range.ranges[0]
        if len(MODEL) // 2 < end - start:
            stalled.set()
            resumed.wait(120)

    traffic.before = stall
    with subprocess.Popen(["ferry", "convert", f"{address}/model.ckpt", "out.pt"]) as process:
        try:
            assert stalled.wait(60)
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == -signal.SIGINT
        finally:
            resumed.set()
    assert not os.path.exists("out.pt")


def test_a_file_url_needs_no_python(site):
    assert ferry("ls", f"file://{os.getcwd()}/model.ckpt", FERRY_PYTHON="none")[0] == 0


@pytest.mark.parametrize(
    ("absent", "advice"),
    [
        ("python", "pip install 'tensorferry[remote]'"),
        ("tensorferry", "pip install 'tensorferry[remote]'"),
        ("fsspec", "pip install fsspec aiohttp"),
        ("aiohttp", "pip install aiohttp"),
    ],
)
def test_it_says_what_to_install(site, absent, advice):
    address, _ = site
    os.mkdir("hiding")
    Path(f"hiding/{absent}.py").write_text(f"raise ModuleNotFoundError(name={absent!r})")
    python = "none" if absent == "python" else sys.executable
    status, _, errors = ferry("ls", f"{address}/model.ckpt", PYTHONPATH="hiding", FERRY_PYTHON=python)
    assert (status, advice in errors, len(errors.splitlines())) == (1, True, 2), errors
