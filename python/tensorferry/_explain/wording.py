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
