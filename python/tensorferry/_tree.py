"""Lists all that a checkpoint holds. The engine makes the rows and renders them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from tensorferry import _core


@dataclass(frozen=True, slots=True)
class TreeRow:
    """Describes one value of a checkpoint, and sums up what lies below it."""

    path: str
    """This is the value's path."""
    key: str
    """This is the last segment of the path, or all of it where the tree starts."""
    level: int
    """This is 0 where the tree starts. A row's children follow it, one level down."""
    kind: str
    """This is its kind, as `Item.kind` gives it."""
    type_name: str
    """This is its Python type, as `Item.type_name` gives it."""
    summary: str
    """This describes it in one short line."""
    value: bool | int | float | str | None
    """This is the value itself if it is plain or a numpy scalar.

    A device, and an integer beyond 64 bits, are given as text.
    """
    tensors: int
    """This many tensors lie at or below the path."""
    nbytes: int
    """This is the size of the storages at or below the path, each counted once."""
    other_nbytes: int
    """This is the size of the data outside tensors at or below the path."""
    omitted: int
    """This many of its children have no row."""
    same_as: str | None
    """If the checkpoint holds the same container object at an earlier path, this is that path."""


class Tree:
    """Lists a checkpoint's values depth first. It prints as `ferry show` does, and iterates over its rows."""

    def __init__(self, native: _core.Tree) -> None:
        self._native = native

    @cached_property
    def rows(self) -> tuple[TreeRow, ...]:
        """There is one row for each value that is listed."""
        return tuple(self._native.rows)

    @property
    def unexamined(self) -> list[str]:
        """Each names a part of the input that was not read, and says why."""
        return self._native.unexamined

    def to_json(self) -> str:
        """Returns the rows in the form that `ferry show --json` prints."""
        return self._native.to_json()

    def __iter__(self) -> Iterator[TreeRow]:
        """Iterates over the rows."""
        return iter(self.rows)

    def __repr__(self) -> str:
        return self._native.to_text().rstrip("\n")
