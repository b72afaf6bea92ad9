"""Defines the exceptions. They derive from what PyTorch raises, so existing handlers keep working."""

import pickle
import sys
import warnings
from collections.abc import Iterable

_OWN_FRAMES = ("tensorferry.", "contextlib", "torch.serialization")


class Error(RuntimeError):
    """This is the base class of tensorferry's errors. A failure of the operating system is an `OSError`.

    The message is the cause, followed by the remedy on indented lines.
    """

    __module__ = "tensorferry"

    cause: str
    """This says what went wrong, and in which file."""
    remedy: str
    """This says what to do about it. It may have several lines, or be empty."""

    def __init__(self, *args: object, remedy: str = "") -> None:
        super().__init__(*args)
        self.cause, self.remedy = str(self), remedy
        if remedy:
            self.args = ("\n  ".join([self.cause, *remedy.split("\n")]),)


class ArgumentError(Error, ValueError):
    """A device, selector or other argument is misspelled, or names nothing."""

    __module__ = "tensorferry"


class DamagedFileError(Error):
    """The file is truncated or inconsistent, or fails a checksum."""

    __module__ = "tensorferry"


class DeviceError(Error):
    """This host lacks a device that the result needs."""

    __module__ = "tensorferry"


class UnsafeFileError(Error, pickle.UnpicklingError):
    """Building the file's objects would run code that it names."""

    __module__ = "tensorferry"


def warn(messages: Iterable[str]) -> None:
    """Warns at the line that called into this package."""
    # This function's own frame in a local would be a cycle, which keeps every caller's files and tensors.
    frame, level = sys._getframe(1), 2
    for message in messages:
        while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith(_OWN_FRAMES):
            frame, level = frame.f_back, level + 1
        warnings.warn(message, stacklevel=level)
