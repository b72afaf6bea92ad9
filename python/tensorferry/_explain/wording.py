"""Reads PyTorch's error messages about devices. The engine decides which of them are device mismatches."""

import re

_BAD_GRADIENT = re.compile(
    r"Function (\S+) returned an invalid gradient at index (\d+) - expected device (\S+) but got (\S+)"
)


def bad_gradient(message: str) -> tuple[str, ...] | None:
    """Returns the backward node, the gradient's index, the expected device and the actual one."""
    found = _BAD_GRADIENT.search(message)
    return found.groups() if found else None


def named_devices(message: str) -> set[str]:
    return set(re.findall(r"\b(?:cpu|meta|[a-z]+:\d+)\b", message))


def generator_types(message: str) -> tuple[str, str] | None:
    """Returns the device type that a generator should have had, and the one that it has."""
    found = re.search(r"Expected a '(\w+)' .*generator.* but found '(\w+)", message)
    return (found[1], found[2]) if found else None


def is_from_replica(message: str) -> bool:
    """True for an error that DataParallel has passed on from one of its threads, as text."""
    return re.match(r"Caught \w+ in replica \d+", message) is not None


def quoted_lines(message: str) -> list[tuple[str, str]]:
    """Returns the file and the source line of each frame of a traceback that a message quotes."""
    return re.findall(r'File "(.*)", line \d+, in .*\n +(?!File ")(.*)', message)
