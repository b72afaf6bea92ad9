"""Is the step between the `ferry run` command and the program: `OPTIONS_JSON ARGUMENT...`."""

import json
import os
import shutil
import sys
import sysconfig

from tensorferry import _core
from tensorferry._run import report, settings, startup

options, *arguments = sys.argv[1:]
# The command has set the variable, so that this start shows whether the next one will work.
if not startup.has_started:
    sys.exit(
        f"ferry: {sys.executable} does not read tensorferry.pth, so it would run the program unchanged.\n"
        "  Install tensorferry into that environment with pip, without --target or PYTHONPATH."
    )
# People also write `ferry run torchrun ...` and `ferry run python ...`, for the commands of the environment.
kind, name, *rest = arguments
# On Windows such a command is an .exe file with a zip file at its end, which Python can run too.
command = shutil.which(
    name, path=os.pathsep.join([sysconfig.get_path("scripts"), os.path.dirname(sys.executable)])
)
if kind == "--" and not os.path.exists(name) and command:
    arguments = rest if name.startswith("python") else [command, *rest]
settings.update(**json.loads(options))
report.create()
settings.update(owner=settings.NEXT_PROCESS)
_core.replace_process([os.fsencode(word) for word in (sys.executable, *arguments)])
