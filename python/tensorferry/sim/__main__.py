"""Builds the simulator ahead of its first use and prints the file's path, as `python -m tensorferry.sim`."""

import argparse
import sys

from tensorferry._errors import Error

argparse.ArgumentParser(
    prog="python -m tensorferry.sim",
    description="Compiles the simulator for the installed PyTorch, unless that has been done, and prints "
    "the path of the file. To use it on a host with no compiler, copy it into ~/.cache/tensorferry there.",
).parse_args()

from tensorferry.sim._build import built_library  # noqa: E402  This imports PyTorch, which --help need not.

try:
    print(built_library())
except Error as error:
    sys.exit(f"tensorferry: {error}")
