"""Runs each writer and reader in a process of its own, into which a test can inject faults.

One server process has tests/faults/inject.cpp preloaded and PyTorch imported, and forks for each job.
"""

import contextlib
import ctypes
import dataclasses
import os
import re
import resource
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

import tensorferry as ferry
from tensorferry.lightning import FerryIO

SHARDS = ["--format", "safetensors", "--max-shard-size", "1KB"]
LIBTORCH = os.environ.get("FERRY_LIBTORCH_TESTS")
"""The program that `make test` builds from tests/libtorch."""
PORTABLE_OS = bool(os.environ.get("FERRY_PORTABLE_OS"))
"""Whether the tests expect a build with the portable src/os. `make test-portable` sets the variable."""
NO_NAMESPACES = 77
"""The exit status of a process that needed a user namespace and could not have one."""

_NEW_MOUNTS, _NEW_USER = 0x20000, 0x10000000
_libc = ctypes.CDLL(None, use_errno=True)


def _execute(*command):
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # Python ignores it, and a shell does not.
    os.execvp(command[0], command)


def _mapped(source):
    return ferry.load(source, mmap=True)


def _through_plugin(source, target, background):
    plugin = FerryIO(background=background)
    plugin.save_checkpoint(_mapped(source), target)
    plugin.teardown()


def _through_patch(source, target):
    import torch

    with ferry.patch():
        torch.save(_mapped(source), target)


WRITERS = {
    "command": lambda source, target: _execute("ferry", "edit", source, "--to", "cpu", "-o", target),
    "shards": lambda source, target: _execute("ferry", "convert", source, target, *SHARDS),
    "save": lambda source, target: ferry.save(_mapped(source), target),
    "PyTorch's writer": lambda source, target: ferry.save(
        _mapped(source), target, _disable_byteorder_record=True
    ),
    "patch": _through_patch,
    "save_async": lambda source, target: ferry.save_async(_mapped(source), target).result(),
    "FerryIO": lambda source, target: _through_plugin(source, target, background=False),
    "FerryIO in the background": lambda source, target: _through_plugin(source, target, background=True),
    "LibTorch": lambda source, target: _execute(LIBTORCH, "copy", source, target),
}


def _load_into(source, _):
    import torch

    module = torch.nn.Module()
    for row in ferry.inspect(source).tensors:
        module.register_buffer(row.path, torch.empty(row.shape))
    ferry.load_into(module, source)


READERS = {
    "verify": lambda source, _: _execute("ferry", "verify", source),
    "diff": lambda source, _: _execute("ferry", "diff", source, source),
    "load": lambda source, _: ferry.load(source),
    "load_into": _load_into,
}


@dataclasses.dataclass
class Job:
    name: str
    source: str
    target: str
    environment: dict = dataclasses.field(default_factory=dict)
    hardship: str | None = None
    folder: str = dataclasses.field(default_factory=os.getcwd)


@dataclasses.dataclass
class Outcome:
    status: int
    """The exit status, or the negated number of the signal that ended the process."""
    log: str

    @property
    def injected(self):
        return "<fault>" in self.log

    @property
    def steps(self):
        return re.findall(r"<step (\w+)>", self.log)

    @property
    def lacks_namespaces(self):
        return self.status == NO_NAMESPACES


def _unshare(flags):
    if _libc.unshare(flags) != 0:
        os._exit(NO_NAMESPACES)


def _limit_file_size():
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))


def obey_permissions():
    """Makes file permissions apply to this process even if it is root's."""
    if os.geteuid() == 0:
        _unshare(_NEW_USER)  # Root has no privileges over a file whose owner the namespace does not know.


def _protect_folder():
    os.chmod("out", 0o555)
    obey_permissions()


def _fill_disk():
    """Moves `out` to a file system with one free megabyte, for this process and its children."""
    user, group = os.geteuid(), os.getegid()
    _unshare(_NEW_USER | _NEW_MOUNTS)
    for name, content in {"setgroups": "deny", "uid_map": f"0 {user} 1", "gid_map": f"0 {group} 1"}.items():
        Path("/proc/self", name).write_text(content)
    files = {file: file.read_bytes() for file in Path("out").iterdir()}
    size = sum(map(len, files.values())) + 2**20
    beneath = os.open("out", os.O_RDONLY)
    if _libc.mount(b"tmpfs", b"out", b"tmpfs", 0, f"size={size}".encode()) != 0:
        os._exit(NO_NAMESPACES)
    for file, content in files.items():
        file.write_bytes(content)
    if (writer := os.fork()) == 0:
        return
    status = os.waitstatus_to_exitcode(os.waitpid(writer, 0)[1])
    for name in os.listdir(beneath):  # The test cannot see the mount, so the result is copied out.
        os.unlink(name, dir_fd=beneath)
    for file in Path("out").iterdir():
        Path(f"/proc/self/fd/{beneath}", file.name).write_bytes(file.read_bytes())
    os._exit(status)


HARDSHIPS = {"size limit": _limit_file_size, "read-only folder": _protect_folder, "full disk": _fill_disk}


def _work(job, log):
    status = 1
    try:
        os.chdir(job.folder)
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
        signal.alarm(120)
        if job.hardship:
            HARDSHIPS[job.hardship]()
        os.environ.update(job.environment)
        (WRITERS | READERS)[job.name](job.source, job.target)
        status = 0
    except KeyboardInterrupt:
        status = 130
        ferry._io.pending.wait_for(job.target)  # Python would do this at exit.
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stderr.flush()
        os._exit(status)


def run_together(jobs):
    """Runs the first job until it ends or pauses, then the second if there is one, then resumes the first."""
    with contextlib.ExitStack() as stack:
        logs = [stack.enter_context(tempfile.TemporaryFile("a+")) for _ in jobs]
        children = []
        for job, log in zip(jobs, logs, strict=True):
            if (child := os.fork()) == 0:
                _work(job, log)
            children.append(child)
            if job is jobs[0]:
                os.waitid(os.P_PID, child, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
        _wait_briefly(children[-1], 0.2 if jobs[-1].name == "shards" else 10)
        os.kill(children[0], signal.SIGCONT)
        statuses = [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]
        for log in logs:
            log.seek(0)
        return [Outcome(status, log.read()) for status, log in zip(statuses, logs, strict=True)]


def _wait_briefly(child, seconds):
    """Gives up after `seconds`, since the child may be waiting for a lock that the paused job holds."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline and not os.waitid(
        os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT
    ):
        time.sleep(0.005)


def warm_up():
    """Imports the package's lazy modules once, so that each fork does not have to."""
    for name in ferry.__all__:
        getattr(ferry, name)
