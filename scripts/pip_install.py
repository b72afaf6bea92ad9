"""Installs what pyproject.toml lists into the running Python: `build`, or a dependency group's name.

Builds without isolation are incremental but leave the build requirements to the caller, and the pip
that comes with Python 3.11 knows no dependency groups.
"""

import importlib.util
import subprocess
import sys
import tomllib
from pathlib import Path

ASK_FOR_BUILD_TOOLS = (
    "import scikit_build_core.build as b; print(*b.get_requires_for_build_wheel(), sep='\\n')"
)


def install(requirements: list[str]) -> None:
    # Compiling all of PyTorch to bytecode takes minutes, and Python caches the part that it imports.
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-compile"]
    if requirements and subprocess.run([*pip, *requirements], check=False).returncode != 0:
        sys.exit(f"Could not install {' '.join(requirements)} for {sys.executable}.")


def main(group: str) -> None:
    if importlib.util.find_spec("pip") is None:
        subprocess.run([sys.executable, "-m", "ensurepip"], check=True)
    project = tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))
    if group != "build":
        install(project["dependency-groups"][group])
        return
    install(project["build-system"]["requires"])
    # CMake and Ninja, where the host has none that is recent enough.
    install(subprocess.check_output([sys.executable, "-c", ASK_FOR_BUILD_TOOLS], text=True).split())


if __name__ == "__main__":
    main(sys.argv[1])
