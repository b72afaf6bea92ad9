"""Validates arguments that several public functions take."""

import json
from collections.abc import Iterable, Mapping
from typing import TypeAlias, TypeVar

from tensorferry import _core
from tensorferry._errors import ArgumentError

Selectors: TypeAlias = str | Iterable[str]
_Value = TypeVar("_Value")


def selector_list(selectors: Selectors | None) -> list[str]:
    """Returns the selectors as a list. A single string is one selector, not a sequence of characters."""
    listed = [selectors] if isinstance(selectors, str) else list(selectors or ())
    for selector in listed:
        if not isinstance(selector, str):
            raise ArgumentError(
                f"{selector!r} is not a selector.", remedy="Give a string such as 'state_dict/encoder'."
            )
    return listed


def selector_pairs(name: str, rules: Mapping[str, _Value] | None, example: str) -> list[tuple[str, _Value]]:
    """Returns the items of the argument `name`, which is a dict whose keys are selectors."""
    if rules is None:
        return []
    if not isinstance(rules, Mapping):
        raise ArgumentError(
            f"{name}={rules!r} is not a dict.", remedy=f"Its keys are selectors, as in {example}."
        )
    return list(zip(selector_list(rules), rules.values(), strict=True))


def json_text(path: str, value: object) -> str:
    """Returns the JSON of a value for `set`. A `torch.device` becomes its name."""

    def device_name(part: object) -> str:
        if (type(part).__module__, type(part).__name__) != ("torch", "device"):
            raise TypeError(f"it holds a value of type {type(part).__name__}")
        return str(part)

    try:
        text = json.dumps(value, default=device_name)
        # The encoder would turn other keys into strings without a word.
        parts = [value]
        for part in parts:
            if isinstance(part, dict) and not all(isinstance(key, str) for key in part):
                raise TypeError("it has a key that is not a string")
            parts += (
                part.values() if isinstance(part, dict) else part if isinstance(part, list | tuple) else ()
            )
    except (TypeError, ValueError) as error:
        raise ArgumentError(
            f"The value for {path} cannot be set: {error}.",
            remedy="Give None, a bool, a number, a string or a device, or a list or a dict of those.",
        ) from None
    return text


def check_root(root: str | None) -> None:
    if not (root is None or isinstance(root, str)):
        raise ArgumentError(
            f"root={root!r} is not a path.", remedy="Give one string, such as 'state_dict' or 'models/0'."
        )


def byte_size(name: str, size: int | str | None) -> int | None:
    """Returns the bytes of the argument `name`, which is a number or text such as "2GiB"."""
    nbytes = _core.parse_size(size) if isinstance(size, str) else size
    if not (nbytes is None or (isinstance(nbytes, int) and 0 <= nbytes < 2**63)):
        raise ArgumentError(
            f"{name}={size!r} is not a size.", remedy="Give a whole number of bytes, or text such as '2GiB'."
        )
    return nbytes


def optional_count(name: str, value: int | None) -> int | None:
    if value is not None and (not isinstance(value, int) or not 0 < value < 2**63):
        raise ArgumentError(f"{name}={value!r} is not a count.", remedy="Pass a whole number from 1 up.")
    return value
