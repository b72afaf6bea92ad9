"""Runs the `ferry` command as `python -m tensorferry`, for this very Python."""

import importlib.metadata
import os
import sys

commands = [file for file in importlib.metadata.files("tensorferry") or () if file.name == "ferry"]
if not commands:
    sys.exit("ferry: this installation of tensorferry has no command.\n  Install it again with pip.")
os.execve(commands[0].locate(), ["ferry", *sys.argv[1:]], os.environ | {"FERRY_PYTHON": sys.executable})
