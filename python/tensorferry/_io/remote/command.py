"""Runs the `ferry` command with URLs. The program starts this in its own place when it is given one."""

import os
import signal
import sys
from typing import NoReturn

from tensorferry import _core
from tensorferry._io.remote.session import Session


def main() -> NoReturn:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # The command handles signals itself.
    words = [os.fsencode(word) for word in sys.argv[1:]]
    sys.exit(_core.run_command(words, Session(lasting=True)))


def describe(error: BaseException) -> bytes:
    """Words a session's exception as the command's own errors are."""
    message = error.strerror if isinstance(error, OSError) and error.strerror else str(error) or repr(error)
    return os.fsencode(message[0].lower() + message[1:] if isinstance(error, OSError) else message)
