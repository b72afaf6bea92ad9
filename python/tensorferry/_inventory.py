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
    """Summarizes the values of a tensor. For a sparse tensor it covers the values that are stored."""

    min: float | None
    """This is the smallest finite value.

    It is None if there is no finite value, or if the tensor is complex or quantized.
    """
    max: float | None
    """This is the largest finite value. It is None whenever `min` is."""
    mean: float | None
    """This is the mean of the finite values. It is None whenever `min` is."""
    nans: int
    """This is the number of NaNs."""
    infinities: int
    """This is the number of infinite values."""


@dataclass(frozen=True, slots=True)
class OtherData:
    """Describes a value that holds much data outside tensors, such as a numpy array or a long list."""

    path: str
    """This is the value's path."""
    nbytes: int
    """This is its size, without the parts that have an entry of their own."""


@dataclass(frozen=True, slots=True)
class TensorRow:
    """Describes one tensor at one path. A tensor that several keys hold has a row for each."""

    path: str
    """This is the tensor's path."""
    kind: str
    """This says how it is stored: "dense", "sparse", "quantized", "nested", "meta", "wrapper" or "storage".

    A wrapper is a tensor subclass that keeps its data in other tensors, as a DTensor does. "storage" is a
    bare storage, which was saved outside any tensor.
    """
    role: str
    """This says what part the tensor plays in its model.

    It is "parameter", "buffer", "optimizer_state", "gradient", "bookkeeping" for values such as step counters
    that may stay on the CPU, or "unregistered" for any other, such as a plain attribute. A file does not
    record roles, so there they are inferred.
    """
    dtype: str
    """This is PyTorch's name for the dtype, such as "float32"."""
    shape: tuple[int | None, ...]
    """This is the size of each dimension, or None where the parts of a nested tensor differ."""
    device: str
    """The tensor is on this device."""
    nbytes: int
    """This is the size of its own values, however large its storage is."""
    storage: int | None
    """This number identifies its storage, so it is equal for rows that share memory."""
    belongs_on: str | None
    """If the tensor is on another device than the weights that it belongs with, this is their device."""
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
        """This is the file's format as `ferry ls --json` prints it. It is empty for live objects."""
        return self._native.format

    @cached_property
    def tensors(self) -> tuple[TensorRow, ...]:
        """There is one row for each path that holds a tensor."""
        return tuple(self._native.tensors)

    @property
    def strays(self) -> list[TensorRow]:
        """These tensors are on another device than the weights that they belong with."""
        return [row for row in self.tensors if row.belongs_on is not None]

    @property
    def other_data(self) -> list[OtherData]:
        """These are a file's large values that are not tensors. Each has a `path` and its size, `nbytes`."""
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
        """Returns the table that `ferry ls` prints.

        Args:
            fold: If True, tensors that differ only in the numbers of their layers share a line.
            sort: With "size", the largest comes first.
            depth: If given, each line sums up a subtree, down to this level.
            by_dtype: If True, the lines are the totals of each dtype.
            width: If given, the table is fitted to this many columns.
        """
        return self._render(False, fold, sort, depth, by_dtype, width)

    def to_json(
        self, *, fold: bool = False, sort: Order = None, depth: int | None = None, by_dtype: bool = False
    ) -> str:
        """Returns the document that `ferry ls --json` prints. It takes the options of `to_text`."""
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

        If the inventory came from `ferry.inspect` of a local path, the file is opened again for the other
        findings and the fixes. If the file no longer holds these tensors, the page shows only the tensors,
        and says so.
        """
        if self._path is not None:
            with contextlib.suppress(Error, OSError):
                document = _core.open_path(self._path)
                if Inventory(document.inventory()).to_json() == self.to_json():
                    return _core.to_html(document.device_report(), self._native)
        return self._native.to_html()

    def __iter__(self) -> Iterator[TensorRow]:
        """Iterates over the rows of `tensors`."""
        return iter(self.tensors)

    def __len__(self) -> int:
        """Returns the number of rows."""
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
