"""Lists tensors and their devices. The engine makes the rows and renders them."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Literal, TypeAlias

from tensorferry import _core
from tensorferry._arguments import optional_count
from tensorferry._errors import ArgumentError, Error
from tensorferry._io.files import File, is_path, new_warnings, opened, resolved
from tensorferry._notebook import framed

Order: TypeAlias = Literal["size"] | None


@dataclass(frozen=True, slots=True)
class Statistics:
    """Sums up the values of a tensor. Those of a sparse tensor are the ones that it stores."""

    min: float | None
    """This, `max` and `mean` cover the finite values. A complex or a quantized tensor has none of them."""
    max: float | None
    mean: float | None
    nans: int
    infinities: int


@dataclass(frozen=True, slots=True)
class OtherData:
    """A value that holds much data outside tensors, such as a numpy array, a string or a long list."""

    path: str
    nbytes: int


@dataclass(frozen=True, slots=True)
class TensorRow:
    """Describes one tensor at one path. A tensor that several keys hold has a row for each."""

    path: str
    kind: str
    """This is dense, sparse, quantized, nested, meta, wrapper or storage."""
    role: str
    """This is parameter, buffer, unregistered, optimizer_state, gradient or bookkeeping."""
    dtype: str
    """This is PyTorch's name for the dtype, without `torch.`."""
    shape: tuple[int | None, ...]
    """None marks a ragged dimension."""
    device: str
    nbytes: int
    """This is the size of its own values, however large its storage is."""
    storage: int | None
    """This is equal for rows that share memory."""
    belongs_on: str | None
    """This is set only for a stray, to the device of the weights that it belongs with."""
    saved: bool
    """This is False for a live tensor that no `state_dict()` includes."""
    statistics: Statistics | None = None
    """`Checkpoint.statistics` sets this for each tensor that has values of its own."""


def _restore_row(row: TensorRow, state: list[object]) -> None:
    """A row that an earlier release pickled lacks the newer fields, which become None."""
    for field, value in itertools.zip_longest(fields(row), state):
        object.__setattr__(row, field.name, value)


# Before Python 3.11.4, `dataclass` replaces a method of this name in the class's body.
TensorRow.__setstate__ = _restore_row  # type: ignore[attr-defined]


class Inventory:
    """Lists every tensor with its device. Print it for a table, or iterate over its rows."""

    def __init__(self, native: _core.Inventory, path: bytes | None = None) -> None:
        self._native, self._path = native, path

    @property
    def format(self) -> str:
        """Returns the file's format as `ferry ls --json` prints it. It is empty for live objects."""
        return self._native.format

    @cached_property
    def tensors(self) -> tuple[TensorRow, ...]:
        return tuple(self._native.tensors)

    @property
    def strays(self) -> list[TensorRow]:
        """Returns the tensors that are on another device than the weights that they belong with."""
        return [row for row in self.tensors if row.belongs_on is not None]

    @property
    def other_data(self) -> list[OtherData]:
        """Returns the large values of a file that are not tensors."""
        return self._native.other_data

    def to_text(
        self,
        *,
        fold: bool = False,
        sort: Order = None,
        depth: int | None = None,
        by_dtype: bool = False,
        width: int | None = None,
    ) -> str:
        """Returns the table that `ferry ls` prints with these options, fitted to `width` columns."""
        return self._render(False, fold, sort, depth, by_dtype, width)

    def to_json(
        self, *, fold: bool = False, sort: Order = None, depth: int | None = None, by_dtype: bool = False
    ) -> str:
        """Returns the document that `ferry ls --json` prints with these options."""
        return self._render(True, fold, sort, depth, by_dtype, None)

    def _render(
        self, as_json: bool, fold: bool, sort: Order, depth: int | None, by_dtype: bool, width: int | None
    ) -> str:
        if sort not in (None, "size"):
            raise ArgumentError(f"An inventory cannot be sorted by {sort!r}.", remedy="Pass sort='size'.")
        levels, columns = optional_count("depth", depth), optional_count("width", width) or 0
        return self._native.render(as_json, bool(fold), sort is not None, levels, bool(by_dtype), columns)

    def to_html(self) -> str:
        """Returns a page like that of `ferry devices --html`, which a notebook shows too.

        After `inspect` of a local path, it opens the file again for the other findings and the fixes. If that
        no longer holds these tensors, the page has only them, and says so.
        """
        if self._path is not None:
            with contextlib.suppress(Error, OSError):
                document = _core.open_path(self._path)
                if Inventory(document.inventory()).to_json() == self.to_json():
                    return _core.to_html(document.device_report(), self._native)
        return self._native.to_html()

    def __iter__(self) -> Iterator[TensorRow]:
        return iter(self.tensors)

    def __len__(self) -> int:
        return len(self.tensors)

    def __repr__(self) -> str:
        return self.to_text().rstrip("\n")

    def _repr_html_(self) -> str:
        return framed(self.to_html(), repr(self))


def inspect(f: File) -> Inventory:
    """Lists a checkpoint's tensors. It reads no tensor data, builds no objects and needs no PyTorch."""
    local = resolved(f)
    # A pipe cannot be read a second time.
    path = os.fsencode(local) if is_path(local) and (os.path.isfile(local) or os.path.isdir(local)) else None
    with opened(f) as document, new_warnings(document):
        return Inventory(document.inventory(), path)
