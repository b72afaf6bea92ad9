"""Validates arguments that several public functions take."""

from collections.abc import Iterable
from typing import TypeAlias

from tensorferry._errors import ArgumentError

Selectors: TypeAlias = str | Iterable[str]


def selector_list(selectors: Selectors | None) -> list[str]:
    """Returns the selectors as a list. A single string is one selector, not a sequence of characters."""
    listed = [selectors] if isinstance(selectors, str) else list(selectors or ())
    for selector in listed:
        if not isinstance(selector, str):
            raise ArgumentError(
                f"{selector!r} is not a selector.", remedy="Give a string such as 'state_dict/encoder'."
            )
    return listed
