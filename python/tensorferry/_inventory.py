"""Lists tensors and their devices. The engine makes the rows and renders them."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from tensorferry import _core
from tensorferry._errors import Error
from tensorferry._io.files import File, is_path, new_warnings, opened, resolved
from tensorferry._notebook import framed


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

    def to_json(self) -> str:
        """Returns the document that `ferry ls --json` prints."""
        return self._native.to_json()

    def to_html(self) -> str:
        """Returns a page like that of `ferry devices --html`, which a notebook shows too.

        After `inspect` of a local path, it opens the file again for the other findings and the fixes. If that
        no longer holds these tensors, the page has only them, and says so.
        """
        if self._path is not None:
            with contextlib.suppress(Error, OSError):
                document = _core.open_path(self._path)
                if document.inventory().to_json() == self.to_json():
                    return _core.to_html(document.device_report(), self._native)
        return self._native.to_html()

    def __iter__(self) -> Iterator[TensorRow]:
        return iter(self.tensors)

    def __len__(self) -> int:
        return len(self.tensors)

    def __repr__(self) -> str:
        return self._native.to_text().rstrip("\n")

    def _repr_html_(self) -> str:
        return framed(self.to_html(), repr(self))


def inspect(f: File) -> Inventory:
    """Lists a checkpoint's tensors. It reads no tensor data, builds no objects and needs no PyTorch."""
    local = resolved(f)
    # A pipe cannot be read a second time.
    path = os.fsencode(local) if is_path(local) and (os.path.isfile(local) or os.path.isdir(local)) else None
    with opened(f) as document, new_warnings(document):
        return Inventory(document.inventory(), path)
