"""`ferry run` starts a program as `python` does, and tells what became of its GPUs."""

import os
import shutil
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

from support.command import ferry
from support.processes import run_python


def script(code, name="app.py"):
    Path(name).write_text(textwrap.dedent(code))
    return name


WHO_AM_I = """
    import sys
    print(__name__, __spec__ and __spec__.name, sys.argv, sys.path, sys.prefix, sys.flags, sys.stdin.read())
    assert "torch" not in sys.modules
    sys.exit(7)
"""


@pytest.mark.parametrize("program", [["an app.py"], ["-m", "app"], ["--", "-app.py"]])
@pytest.mark.parametrize(
    "command", [["ferry"], [sys.executable, "-m", "tensorferry"]], ids=["ferry", "python -m"]
)
def test_the_program_sees_what_it_would_under_python(command, program):
    for name in ("an app.py", "app.py", "-app.py"):
        script(WHO_AM_I, name)
    words = [*program, "--gpus", "9", "-h", "--", "", "é $HOME", os.fsdecode(b"\xff")]
    ours, plain = (
        subprocess.run([*start, *words], input=b"typed", capture_output=True, check=False)
        for start in ([*command, "run", "--gpus", "2"], [sys.executable])
    )
    assert (ours.returncode, ours.stdout) == (7, plain.stdout)
    assert ours.stderr.decode().splitlines() == [
        "tensorferry: 2 GPUs were simulated on the CPU.",
        "  Warning: no GPU was used, so this run has tested nothing about devices.",
    ]


def test_an_uncaught_error_has_pythons_own_traceback_and_no_file_is_left(tmp_path):
    plain = subprocess.run([sys.executable, script("1 / 0")], capture_output=True, text=True, check=False)
    assert ferry("run", "app.py", status=1, env=os.environ | {"TMPDIR": str(tmp_path)}).stderr == plain.stderr
    assert os.listdir() == ["app.py"]


def test_a_command_of_the_environment_can_stand_for_the_script():
    code = "import os; print('TENSORFERRY_RUN' in os.environ)"
    assert ferry("run", "python", "-u", "-c", code).stdout == "True\n"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_reaches_the_program(number, tmp_path):
    script("import os, time; print(os.getpid(), flush=True); time.sleep(60)")
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(["ferry", "run", "app.py"], stdout=subprocess.PIPE, env=environment) as process:
        assert int(process.stdout.readline()) == process.pid
        process.send_signal(number)
    assert process.returncode == -number


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "needs SCRIPT or -m MODULE"),
        (["--gpus", "0", "a.py"], "from 1 to 64"),
        (["--gpus", "two", "a.py"], "from 1 to 64"),
        (["--gpu", "2", "a.py"], "Did you mean --gpus"),
        (["--memory", "plenty", "a.py"], "plenty"),
        (["--map", "cuda:0", "a.py"], "neither auto nor FROM=TO"),
        (["--map", "cdua:3=cpu", "a.py"], "cuda"),
        (["--map", "cpu=cuda:0", "a.py"], "cannot redirect cpu"),
        (["--map", "cuda:0=cuda:1", "--map", "cuda:1=cuda:0", "a.py"], "CUDA_VISIBLE_DEVICES"),
    ],
)
def test_wrong_usage(words, message):
    assert message in ferry("run", *words, status=2).stderr


def test_a_python_that_cannot_serve():
    assert (
        "Set FERRY_PYTHON"
        in ferry("run", "a.py", status=1, env=os.environ | {"FERRY_PYTHON": "/none"}).stderr
    )
    # Without its site folders, this Python finds the package but not the file that starts it.
    script(f'#!/bin/sh\nexec "{sys.executable}" -S "$@"', "bare")
    Path("bare").chmod(0o755)
    environment = os.environ | {"FERRY_PYTHON": "./bare", "PYTHONPATH": os.pathsep.join(sys.path)}
    assert "would run the program unchanged" in ferry("run", "a.py", status=1, env=environment).stderr


def test_a_simulation_that_cannot_be_built_ends_the_program(tmp_path):
    script("try:\n import torch\nexcept Exception:\n print('carried on')")
    done = ferry("run", "app.py", status=1, env=os.environ | {"XDG_CACHE_HOME": str(tmp_path), "CXX": "none"})
    assert (done.stdout, done.stderr.startswith("ferry: sim needs a C++20 compiler")) == ("", True)


@pytest.mark.parametrize("compiler", ["none", "false"])
def test_with_no_working_compiler_the_advice_runs_the_program_on_the_cpu(tmp_path, compiler):
    script("""
        import torch
        torch.cuda.set_device(3)
        with torch.cuda.device(1):
            model = torch.nn.Linear(2, 2).cuda()
        torch.cuda.synchronize()
        name = torch.cuda.get_device_name(torch.cuda.current_device())
        print(model.to(0)(torch.ones(2, device="cuda:3")).device, name)
    """)
    bare = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "CXX": compiler}
    advice = ferry("run", "app.py", status=1, env=bare).stderr.partition("use ferry run ")[2]
    done = ferry("run", *advice.rstrip(".\n").split(), "app.py", env=bare)
    assert done.stdout == "cpu cpu\n"
    assert "running without a simulated GPU" in done.stderr


def test_a_simulator_that_was_built_ahead_serves_a_host_with_no_compiler(tmp_path):
    script("import torch; print(torch.ones(1).cuda(1).device)")
    command = [sys.executable, "-m", "tensorferry.sim"]
    built = Path(subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip())
    bare = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "CXX": "none"}
    (folder := tmp_path / "tensorferry").mkdir()
    prefix = built.name.rpartition("-")[0]

    newer = shutil.copyfile(built, folder / f"{prefix}-99.0.so")
    message = ferry("run", "--gpus", "2", "app.py", status=1, env=bare).stderr
    assert f"newer system: {newer.name}" in message
    assert f"copy the file that it names into {folder}" in message

    newer.rename(folder / f"{prefix}-2.17.so")
    assert ferry("run", "--gpus", "2", "app.py", env=bare).stdout == "cuda:1\n"


def test_gpus_and_memory_are_strict_and_the_advice_works():
    script("""
        import torch
        try:
            torch.empty(2**21, device="cuda:1")
        except torch.OutOfMemoryError:
            print("out of memory at", torch.cuda.get_device_properties(1).total_memory)
        print(torch.empty(2**18, device="cuda:3").device)
    """)
    options = ["--gpus", "2", "--memory", "4MiB"]
    done = ferry("run", *options, "app.py", status=1)
    assert done.stdout == f"out of memory at {2**22}\n"
    assert all(words in done.stderr for words in ("invalid device ordinal", "add --map auto"))
    done = ferry("run", *options, "--map", "auto", "app.py")
    assert done.stdout.endswith("cuda:1\n")
    assert done.stderr.splitlines() == [
        "tensorferry: 2 GPUs were simulated on the CPU, with a limit of 4.0 MiB.",
        "  cuda:0  not used",
        "  cuda:1  peak memory 1.0 MiB",
    ]


BUGGY = """
    import threading, torch

    class Net(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) * self.mask

    def work(rank=0):
        model = Net(2, 2)
        model.mask = torch.ones(2)
        model.cuda()(torch.ones(2).cuda())
"""


def test_a_device_error_is_explained_in_a_thread_a_worker_and_the_main_program():
    script(
        BUGGY
        + """
    if __name__ == "__main__":
        try:
            torch.multiprocessing.start_processes(work, start_method="fork")
        except torch.multiprocessing.ProcessRaisedException as error:
            print(error)
        (thread := threading.Thread(target=work)).start()
        thread.join()
        work()
    """
    )
    done = ferry("run", "app.py", status=1)
    assert [text.count("mask (float32 [2]) is on cpu") for text in (done.stdout, done.stderr)] == [1, 2]


def test_children_inherit_the_simulation_and_choose_among_its_gpus():
    code = """
        import os, subprocess, sys, torch, tensorferry.sim
        tensorferry.sim.enable(4, device_type="cuda")
        print(torch.cuda.device_count(), flush=True)
        child = "import torch; x = torch.ones(1)"
        child += "; print(torch.cuda.device_count(), x.cuda(1).device); x.cuda(2)"
        chosen = os.environ | {"CUDA_VISIBLE_DEVICES": "3,1", "PYTHONPATH": "elsewhere"}
        done = subprocess.run([sys.executable, "-c", child], env=chosen, stderr=subprocess.PIPE, text=True)
        print("invalid device ordinal" in done.stderr)
    """
    assert run_python(code, CUDA_VISIBLE_DEVICES="") == "4\n2 cuda:1\nTrue\n"


# A driver that finds no GPU, and records which ones it was allowed to look for each time that it was started.
DRIVER = r"""
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
static int no_device(void) { return 100; }
int cuDriverGetVersion(int* version) { return *version = 99000, 0; }
int cuInit(unsigned flags) {
  const char* visible = getenv("CUDA_VISIBLE_DEVICES");
  FILE* log = fopen("driver.log", "a");
  fprintf(log, "[%s]\n", visible ? visible : "all");
  return fclose(log), no_device();
}
int cuGetProcAddress_v2(const char* name, void** function, int version, long flags, int* status) {
  *function = !strcmp(name, "cuInit")               ? (void*)cuInit
              : !strcmp(name, "cuDriverGetVersion") ? (void*)cuDriverGetVersion
              : !strcmp(name, "cuGetProcAddress")   ? (void*)cuGetProcAddress_v2
                                                    : (void*)no_device;
  return status ? *status = 0 : 0;
}
"""


@pytest.mark.skipif(torch.version.cuda is None, reason="only a CUDA build loads the driver")
def test_the_driver_is_shown_no_gpu(tmp_path):
    subprocess.run(
        ["c++", "-xc", "-shared", "-fPIC", "-", "-olibcuda.so.1"], input=DRIVER, text=True, check=True
    )
    script("""
        import os, torch
        os.environ["CUDA_VISIBLE_DEVICES"] = "0"
        with torch.cuda.stream(torch.cuda.Stream()):
            model = torch.nn.Conv1d(1, 1, 1).cuda()
            model(torch.ones(1, 1).pin_memory().cuda(non_blocking=True)).sum().backward()
        torch.cuda.synchronize()
    """)
    ferry("run", "--gpus", "1", "app.py", env=os.environ | {"LD_LIBRARY_PATH": str(tmp_path)})
    assert set(Path("driver.log").read_text().split()) == {"[]"}


def test_pytest_gets_gpus_notes_and_a_report_only_when_asked():
    script("import sys\ndef test(): assert 'torch' not in sys.modules", "test_plain.py")
    pytest_command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-Werror::pytest.PytestWarning",
        "-pno:hypothesispytest",
    ]
    plain = subprocess.run([*pytest_command, "test_plain.py"], capture_output=True, text=True, check=False)
    assert (plain.returncode, "simulated" in plain.stdout) == (0, False), plain.stdout
    script("import torch\nassert torch.cuda.device_count() == 3", "conftest.py")
    script(BUGGY + "\n    def test(): work()", "test_buggy.py")
    done = subprocess.run(
        [*pytest_command, "--ferry-gpus", "3", "test_buggy.py"], capture_output=True, text=True, check=False
    )
    for words in ("mask (float32 [2]) is on cpu", "3 GPUs were simulated", "cuda:0  peak memory", "FAILED"):
        assert words in done.stdout


def test_a_notebook_gets_a_gpu_the_map_and_notes():
    cells = ["%load_ext tensorferry", textwrap.dedent(BUGGY), "print(torch.ones(1).cuda(3).device)", "work()"]
    code = f"""
        import IPython
        shell = IPython.InteractiveShell.instance(colors="nocolor")
        for cell in {cells}:
            shell.run_cell(cell)
    """
    printed = run_python(code, IPYTHONDIR="profile")
    assert printed.startswith("tensorferry: 1 GPU is simulated on the CPU.\ncuda:0\n")
    assert "mask (float32 [2]) is on cpu" in printed
