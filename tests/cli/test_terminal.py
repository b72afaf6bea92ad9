import contextlib
import os
import pty
import re
import resource
import signal
import subprocess
import termios
import time
from pathlib import Path

import pytest
import torch

from support import ferry, save

pytestmark = pytest.mark.posix

COLOUR = re.compile(r"\x1b\[\d+m")


@pytest.fixture
def checkpoint():
    return save({"fc.weight": torch.zeros(9), "mask": torch.zeros(2)}, "a.pt", "cuda:3", {"mask": "cpu"})


def read_to_end(terminal):
    output = b""
    # Linux reports the end of a terminal's output as an error.
    with contextlib.suppress(OSError):
        while chunk := os.read(terminal, 65536):
            output += chunk
    os.close(terminal)
    return output.decode().replace("\r\n", "\n")


def start_on_terminal(*args, stdout=None, columns=0, **variables):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, columns))
    environment = {"PATH": os.environ["PATH"], "TERM": "xterm", **variables}
    process = subprocess.Popen(["ferry", *args], stdout=stdout or theirs, stderr=theirs, env=environment)
    os.close(theirs)
    return process, ours


def on_terminal(*args, **variables):
    process, terminal = start_on_terminal(*args, **variables)
    with process:
        return read_to_end(terminal)


@pytest.mark.parametrize("command", ["ls", "devices", "verify"])
def test_colour_is_all_that_a_terminal_adds(checkpoint, command):
    plain, coloured = ferry(command, checkpoint).stdout, on_terminal(command, checkpoint)
    assert "\x1b" not in plain
    assert coloured != plain
    assert COLOUR.sub("", coloured) == plain


@pytest.mark.parametrize("line", ["ls", "ls --stats", "ls --depth 9", "show", "check --finite", "diff b.pt"])
def test_tables_fit_the_terminal_and_keep_paths_whole(line):
    key = "model.language_model.layers.10.self_attn.query_projection.weight"
    save({key: torch.full((20, 20, 3, 3), torch.nan)}, "a.pt", "cuda:3")
    save({key: torch.zeros(20, 20, 3, 3)}, "b.pt")
    fitted = on_terminal(*line.split(), "a.pt", columns=80, NO_COLOR="1")
    assert max(map(len, fitted.splitlines())) <= 80
    assert key in fitted or line == "show"


@pytest.mark.parametrize(("option", "count"), [("--fold", 4), ("--stats", 6)])
def test_columns_that_do_not_fit_share_a_line(option, count):
    save({"encoder.embeddings.word.weight": torch.full((200, 100, 3, 3), -0.001234)}, "a.pt", "cuda:3")
    lines = on_terminal("ls", option, "a.pt", columns=60, NO_COLOR="1").splitlines()
    assert max(map(len, lines)) <= 60
    assert len(lines) == count


@pytest.mark.parametrize("variables", [{"NO_COLOR": "1"}, {"TERM": "dumb"}])
@pytest.mark.parametrize("line", ["devices a.pt", "ls absent.pt", "--help"])
def test_colour_can_be_switched_off(checkpoint, line, variables):
    assert COLOUR.search(on_terminal(*line.split(), NO_COLOR=""))
    assert "\x1b" not in on_terminal(*line.split(), **variables)


def test_json_is_never_coloured(checkpoint):
    assert on_terminal("ls", checkpoint, "--json") == ferry("ls", checkpoint, "--json").stdout


@pytest.mark.parametrize(
    "line",
    [
        *("ls", "ls --json", "ls --device xpu", "ls absent", "devices", "devices --json", "verify"),
        *("edit --to cpu --drop s*/k* --in-place", "edit --map xpu=cpu --dry-run"),
    ],
)
def test_control_characters_from_a_file_never_reach_the_terminal(line):
    controls = "\x1b[2J\x07\x9b\u202e"
    section = {f"k{controls}": torch.zeros(5000)[:2], f"d{controls}": torch.device("cuda:1")}
    state = {"fc.weight": torch.zeros(9), f"s{controls}": section}
    file = f"a{controls}.pt"
    with Path(file).open("wb") as stream:
        save(state, stream, f"npu{controls}:0", {f"s{controls}": "cpu"})
    command, *rest = line.split()
    output = on_terminal(command, file, *rest, NO_COLOR="1")
    assert re.search(r"\\x1b|\\u001b", output)
    assert output.replace("\n", "").isprintable()


@pytest.mark.parametrize("sigpipe_is_ignored", [False, True])
def test_a_closed_pipe_is_quiet(checkpoint, sigpipe_is_ignored):
    reader, writer = os.pipe()
    os.close(reader)
    done = ferry(
        "ls", checkpoint, stdout=writer, status=-signal.SIGPIPE, restore_signals=not sigpipe_is_ignored
    )
    os.close(writer)
    assert done.stderr == ""


def test_a_failed_write_of_the_result_is_an_error(checkpoint):
    def forbid_growth():
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))

    with Path("listing.txt").open("w") as file:
        done = ferry("ls", checkpoint, stdout=file, status=1, preexec_fn=forbid_growth)
    assert "cannot write to standard output" in done.stderr


@pytest.fixture
def stalled_edit():
    """An edit that has begun to write to a pipe, and goes only as fast as the test reads."""
    save({"w": torch.zeros(2**24)}, "big.pt")
    process, terminal = start_on_terminal("edit", "big.pt", "-o", "/dev/stdout", stdout=subprocess.PIPE)
    with process:
        assert process.stdout.read(2) == b"PK"
        yield process, terminal
        process.kill()
    Path("big.pt").unlink()


def test_long_work_shows_a_bar_and_then_clears_it(stalled_edit):
    process, terminal = stalled_edit
    while process.stdout.read(2**22):
        time.sleep(0.06)
    *bars, after = read_to_end(terminal).split("\r")
    assert re.match(r"Writing \[#* *\] +\d+% .* of 64\.0 MiB", bars[-1])
    assert after.startswith("\x1b[K")
    assert "Wrote" in after


def test_quick_work_shows_no_bar(checkpoint):
    assert "Verifying" not in on_terminal("verify", checkpoint)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_cancels_the_write_and_ends_the_process(stalled_edit, stop):
    if signal.getsignal(stop) == signal.SIG_IGN:
        pytest.skip("this signal is ignored here, as under nohup, and ferry respects that")
    process, terminal = stalled_edit
    process.send_signal(stop)
    written = 0
    while chunk := process.stdout.read(2**22):
        written += len(chunk)
        time.sleep(0.06)
    assert process.wait() == -stop
    assert written < 2**26
    assert "Wrote" not in read_to_end(terminal)
