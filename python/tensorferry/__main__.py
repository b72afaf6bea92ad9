"""Runs the `ferry` command as `python -m tensorferry`, for this very Python."""

import importlib.metadata
import os
import sys

from tensorferry import _core

commands = [
    file for file in importlib.metadata.files("tensorferry") or () if file.name in ("ferry", "ferry.exe")
]
if not commands:
    sys.exit("ferry: this installation of tensorferry has no command.\n  Install it again with pip.")
os.environ["FERRY_PYTHON"] = sys.executable
_core.replace_process([os.fsencode(word) for word in (str(commands[0].locate()), *sys.argv[1:])])
