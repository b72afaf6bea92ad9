"""What is particular to ferry.exe. `make test-windows` runs this under Wine, with PowerShell as the shell."""

import contextlib
import json
import os
import pty
import re
import signal
import subprocess
import time
from pathlib import Path

import pytest
import torch

from support import assert_same, ferry, load_tags, save
from support.manual import ROOT

TOOLS = ROOT / "build/tools/conda/bin"
STATE = {"fc.weight": torch.arange(9.0), "層": torch.ones(2)}


@pytest.fixture(autouse=True)
def _checkpoint():
    save(STATE, "in.pt", "cuda:3")


@contextlib.contextmanager
def held_open(name):
    """Like most programs, this one does not let others delete or rename the file."""
    steps = f'fopen("{name}", "r"); puts("ready"); fflush(stdout); getchar();'
    source = f"#include <stdio.h>\nint main() {{ {steps} }}"
    compiler = [TOOLS / "x86_64-w64-mingw32-gcc", "-x", "c", "-", "-o", "../holder.exe"]
    subprocess.run(compiler, input=source, text=True, check=True)
    line = ["wine", "../holder.exe"]
    with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert b"ready" in holder.stdout.readline()
        yield
        holder.communicate(b"\r\n")


@pytest.mark.parametrize(
    "name", ["modèle.pt", "模型 🙂.pt", "100% 'a' {}.pt", "/".join(["d" * 90] * 4) + ".pt"]
)
def test_names_beyond_the_code_page_and_260_characters(name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    assert name in ferry("edit", "in.pt", "-o", name).stdout
    ferry("edit", name.replace("/", "\\"), "--to", "cpu", "--in-place")
    assert_same(torch.load(name), STATE)
    assert not list(Path().rglob(".ferry-*"))


def test_shards_go_into_new_folders_on_a_named_drive():
    ferry("convert", "in.pt", "Z:" + os.path.abspath("é/層").replace("/", "\\"), "--max-shard-size", "1")
    assert len(os.listdir("é/層")) == 3
    ferry("diff", "in.pt", "é\\層")


@pytest.mark.parametrize("shard", ["..\\in.pt", "\\in.pt", "Z:in.pt"])
def test_an_index_cannot_lead_out_of_its_folder(shard):
    os.mkdir("m")
    Path("m/pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": {"fc.weight": shard}}))
    assert "outside its folder" in ferry("ls", "m", status=1).stderr


def test_a_file_url_may_name_a_drive():
    ferry("diff", "in.pt", f"file:///Z:{os.path.abspath('in.pt')}")


@pytest.mark.parametrize("name", ["a?.pt", "run-12:30.pt"])
def test_a_name_that_windows_forbids(name):
    assert "Use a name without" in ferry("edit", "in.pt", "-o", name, status=1).stderr
    assert os.listdir() == ["in.pt"]


def test_a_file_that_another_program_holds_is_kept_and_the_advice_works():
    Path("out.pt").write_text("old")
    with held_open("out.pt"):
        assert "Close it there" in ferry("edit", "in.pt", "-o", "out.pt", status=1).stderr
    assert (Path("out.pt").read_text(), sorted(os.listdir())) == ("old", ["in.pt", "out.pt"])
    ferry("edit", "in.pt", "-o", "out.pt")
    assert set(load_tags("out.pt").values()) == {"cuda:3"}


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_a_stopped_write_leaves_only_the_old_file(stop):
    torch.save({"w": torch.zeros(1).expand(2**30)}, "in.pt")  # As safetensors this is 4 GiB.
    Path("out.safetensors").write_text("old")
    with subprocess.Popen(["ferry", "convert", "in.pt", "out.safetensors"]) as process:
        while not list(Path().glob(".ferry-*")):
            assert process.poll() is None
        process.send_signal(stop)
    assert process.returncode != 0
    deadline = time.monotonic() + 60  # Wine's server closes the files of a killed process a moment later.
    while list(Path().glob(".ferry-*")) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert sorted(os.listdir()) == ["in.pt", "out.safetensors"]
    assert Path("out.safetensors").read_text() == "old"


def test_pipes_carry_bytes_unchanged():
    line = "cat in.pt | ferry edit - --to cpu -o /dev/stdout | cat >out.pt"
    subprocess.run(["bash", "-o", "pipefail", "-c", line], check=True)
    assert_same(torch.load("out.pt"), STATE)
    ferry("edit", "in.pt", "-o", "NUL")
    assert sorted(os.listdir()) == ["in.pt", "out.pt"]


def test_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    assert ferry("ls", "in.pt", stdout=writer, status=141).stderr == ""
    os.close(writer)


def test_the_console_shows_any_character():
    ours, theirs = pty.openpty()
    shown = b""
    with subprocess.Popen(["ferry", "ls", "in.pt"], stdout=theirs, stderr=theirs):
        os.close(theirs)
        with contextlib.suppress(OSError):
            while b"cuda:3" not in shown.partition(b"storage")[2] and (chunk := os.read(ours, 4096)):
                shown += chunk
    os.close(ours)
    assert "層" in shown.decode()


def test_powershell_reads_an_offered_command_back():
    keys = ["a b=c", "it's $HOME", 'say "x"; exit', "x/*\n", "\u2019; `$(exit)\u201d", "-rf", "@a,b"]
    os.remove("in.pt")
    script = []
    for i, key in enumerate(keys):
        with Path(name := f"it's $({i}).pt").open("wb") as file:
            save({"fc.weight": torch.zeros(9), key: torch.zeros(2)}, file, "cuda:3", {key: "cpu"})
        script.append(re.search(r"ferry edit .*--place.*", ferry("devices", name).stdout)[0])
    Path("fix.ps1").write_text("\n".join(script), encoding="utf-8")
    subprocess.run([TOOLS / "pwsh", "-NoProfile", "-File", "fix.ps1"], check=True)
    fixed = [set(load_tags(str(file)).values()) for file in Path().glob("*-fixed.pt")]
    assert fixed == [{"cuda:3"}] * len(keys)


def test_ferry_run_names_the_python_that_it_lacks():
    done = ferry("run", "app.py", status=1, env=os.environ | {"FERRY_PYTHON": "C:\\é\\python.exe"})
    assert "cannot start C:\\é\\python.exe" in done.stderr
