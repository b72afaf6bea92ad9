"""Only src/os talks to the operating system, so a port has one folder to write."""

import functools
import re
import subprocess

import pytest

from support.surface import ROOT

FOLDERS = ["include", "src", "cli", "libtorch", "python/bindings"]
OS_LAYER = ROOT / "src/os"

# Any other header that is neither the project's nor the C++ library's counts as the system's.
LIBRARY_HEADER = re.compile(
    r"(fmt|nlohmann|nanobind|torch|ATen|c10)/.*|(zlib|Python|cpuid|immintrin|arm_\w+)\.h"
)

# The C library's own ways to reach the system. The compiler lists the kernel's calls.
C_LIBRARY_CALLS = """
    getenv setenv unsetenv putenv signal sigaction raise system popen fopen fdopen fileno tmpfile isatty
    mkstemp mkostemp mkdtemp realpath opendir pread pwrite statvfs fstatvfs fstatat posix_fallocate
    posix_fadvise posix_madvise sysconf getpagesize syscall dlopen usleep
""".split()  # noqa: SIM905

# The project has functions of these names too, so they count only when written as `::name`.
COMMON_WORDS = {"read", "write", "open", "close", "link", "rename", "select", "clone", "access", "truncate"}


@functools.cache
def system_calls():
    macros = subprocess.run(
        ["c++", "-E", "-dM", "-x", "c++", "-"],
        input="#include <sys/syscall.h>",
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    ).stdout
    return {*re.findall(r"#define SYS_(\w+)", macros), *C_LIBRARY_CALLS}


def system_headers(source, folder):
    def is_system(name):
        if any((place / name).is_file() for place in (folder, ROOT / "src", ROOT / "include")):
            return False
        is_standard = re.fullmatch(r"[a-z_]+", name) and name != "csignal"
        return not is_standard and not LIBRARY_HEADER.fullmatch(name)

    return [name for name in re.findall(r'(?m)^\s*#\s*include\s*["<]([^">]+)', source) if is_system(name)]


def system_uses(source, folder):
    """Calls are searched for as well as headers, because C++ headers bring system headers with them."""
    code = re.sub(r"""//.*|/\*(?s:.*?)\*/|"(\\.|[^"\\\n])*"|'(\\.|[^'\\])'""", " ", source)
    calls = [
        name
        for scope, name in re.findall(r"(?<![\w.:])(?<!->)(::|std::|)(\w+)\s*\(", code)
        if name in system_calls() and (scope == "::" or name not in COMMON_WORDS)
    ]
    constants = re.findall(r"\b(?:errno|STD[A-Z]+_FILENO|O_[A-Z]+|SIG[A-Z]{3,4}|MADV_\w+)\b", code)
    return system_headers(source, folder) + calls + constants


def uses_in(file):
    return system_uses(file.read_text(encoding="utf-8"), file.parent)


@pytest.mark.parametrize("folder", FOLDERS)
def test_no_system_call_lies_outside_the_os_layer(folder):
    files = [file for file in (ROOT / folder).rglob("*.*") if not file.is_relative_to(OS_LAYER)]
    assert files
    assert {str(file.relative_to(ROOT)): uses for file in files if (uses := uses_in(file))} == {}


def test_the_os_interface_names_nothing_of_the_system():
    assert uses_in(OS_LAYER / "os.h") == []
    for header in OS_LAYER.glob("*.h"):
        assert system_headers(header.read_text(encoding="utf-8"), OS_LAYER) == [], header


def test_other_folders_use_only_the_os_interface():
    for folder in FOLDERS:
        for file in (ROOT / folder).rglob("*.*"):
            headers = set(re.findall(r'#\s*include\s*["<](os/[^">]+)', file.read_text(encoding="utf-8")))
            assert file.is_relative_to(OS_LAYER) or headers <= {"os/os.h"}, file


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("#include <unistd.h>", ["unistd.h"]),
        ('#  include "sys/stat.h"', ["sys/stat.h"]),
        ("#include <windows.h>\n#include <csignal>", ["windows.h", "csignal"]),
        ("if (::write(1, data, size) < 0) return errno;", ["write", "errno"]),
        ("Descriptor copy(fcntl(descriptor, F_DUPFD_CLOEXEC, 0));", ["fcntl"]),
        ("if (arena) madvise(start, size, 8);", ["madvise"]),
        ('const char* folder = std::getenv("TMPDIR");', ["getenv"]),
        ("open(path, O_RDONLY);", ["O_RDONLY"]),
        ('#include <thread>\n#include <zlib.h>\n#include "os/os.h"', []),
        ('os::read(file); sink->write(bytes); file.stat(); text("fsync(2)");  // ::close(file)', []),
    ],
)
def test_the_guard_tells_system_calls_from_other_code(source, found):
    assert system_uses(source, ROOT / "cli") == found


def test_the_guard_finds_the_calls_of_the_os_layer():
    assert {"sys/xattr.h", "linkat", "fallocate", "O_TMPFILE"} <= set(uses_in(OS_LAYER / "linux.cpp"))
