"""Compiles the backend against the installed PyTorch, and caches it for each version of PyTorch and sim.

A build's name tells what it needs: a fingerprint of PyTorch, the sources and the processor, and then the
version of the system's C library. So builds can be copied between hosts, and hosts can share a home folder.
"""

import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from tensorferry import _core
from tensorferry._errors import Error

_SOURCE = Path(_core.__file__).parent / "sim" / "source"
_TORCH = Path(torch.__file__).parent
_NOTICE = f"tensorferry: compiling the sim backend for PyTorch {torch.__version__}, once (about a minute)"
_INSTALL = "Run xcode-select --install" if sys.platform == "darwin" else "Install g++"

# PyTorch's headers take most of the time, so files are compiled in two groups that each read them once. The
# second group's code runs rarely, so it is not optimised.
_GROUPS = {
    "-O2": "fallback device_rules host_aliases kernels copies streams memory devices",
    "-O0": "accelerator_kernels autocast autograd c_api collectives enable generators hooks pinned routing",
}


def built_library() -> Path:
    if sys.platform == "win32":
        raise Error("GPUs cannot be simulated on Windows.", remedy="Use the Linux package under WSL.")
    import fcntl

    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tensorferry"
    prefix = f"sim-torch{torch.__version__}-{_fingerprint()}-for-"
    system = platform.libc_ver()[1] or platform.mac_ver()[0]
    # What was built for an older system also runs on this one.
    builds = {_version(path.stem.removeprefix(prefix)): path for path in folder.glob(f"{prefix}*.so")}
    if usable := [needed for needed in builds if needed <= _version(system)]:
        return builds[max(usable)]
    library = folder / f"{prefix}{system}.so"
    compiler = _compiler(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # The lock stops a second process from compiling too, and the rename stops it from loading a partly
        # written file.
        with library.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not library.exists():
                print(_NOTICE, file=sys.stderr, flush=True)
                with tempfile.TemporaryDirectory(dir=folder) as scratch:
                    _compile(compiler, Path(scratch)).replace(library)
    except OSError as error:
        raise Error(
            f"sim cannot keep its build in {folder}: {error}.",
            remedy="Set XDG_CACHE_HOME to a folder that can be written to.",
        ) from error
    return library


def _version(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)))


def _fingerprint() -> str:
    build = (
        torch.version.git_version,
        torch.compiled_with_cxx11_abi(),
        platform.machine(),
        sys.platform,
        _GROUPS,
    )
    digest = hashlib.sha256(repr(build).encode())
    for path in sorted(_SOURCE.rglob("*.*")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _compiler(folder: Path) -> list[str]:
    named = shlex.split(os.environ.get("CXX", ""))
    for command in [named] if named else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    cause = (
        f"CXX names {named[0]}, which does not exist" if named else "there is no c++, g++ or clang++ on PATH"
    )
    if others := sorted(path.name for path in folder.glob("sim-torch*.so")):
        cause += (
            f". {folder} holds only builds for another version of PyTorch or tensorferry, or for a newer "
            f"system: {', '.join(others)}"
        )
    raise Error(
        f"sim needs a C++20 compiler for its first use with PyTorch {torch.__version__}, but {cause}.",
        remedy=f"{_INSTALL}, or name a compiler in CXX.\nOr run python -m tensorferry.sim on a host that has "
        f"one and the same packages, and copy the file that it names into {folder}.",
    )


def _compile(compiler: list[str], scratch: Path) -> Path:
    flags = [
        "-std=c++20",
        "-fPIC",
        "-w",
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        f"-I{_SOURCE}",
    ]
    # The headers lie beside `share`. In conda's build that is the environment's, and the package links to it.
    root = (_TORCH / "share/cmake").resolve().parent.parent
    flags += [f"-isystem{root / folder}" for folder in ("include", "include/torch/csrc/api/include")]

    def compile_group(level: str) -> str:
        unit = scratch / f"group{level}.cpp"
        unit.write_text("".join(f'#include "{name}.cpp"\n' for name in _GROUPS[level].split()))
        _run([*compiler, *flags, level, "-c", str(unit), "-o", f"{unit}.o"])
        return f"{unit}.o"

    with ThreadPoolExecutor() as pool:
        objects = list(pool.map(compile_group, _GROUPS))
    library = scratch / "sim.so"
    # PyTorch's libraries are in the process before this one is loaded, so on Linux it needs no search path.
    kind = ["-dynamiclib", f"-Wl,-rpath,{_TORCH / 'lib'}"] if sys.platform == "darwin" else ["-shared"]
    _run([*compiler, *kind, *objects, f"-L{_TORCH / 'lib'}", "-ltorch_cpu", "-lc10", "-o", str(library)])
    return library


def _run(command: list[str]) -> None:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode != 0:
        lines = done.stderr.splitlines()
        shown = "".join(
            f"    {line}\n" for line in ([line for line in lines if "error" in line] or lines)[:8]
        )
        raise Error(
            f"{command[0]} could not compile the sim backend for PyTorch {torch.__version__} "
            f"(exit status {done.returncode}):\n{shown.rstrip()}",
            remedy="It needs C++20, as in g++ 12, clang 14 or Xcode 16, and 2 GB of memory. "
            f"{_INSTALL}, or name another compiler in CXX.",
        )
