"""The values of an open checkpoint, browsed by path without PyTorch."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

from tensorferry import _core
from tensorferry._errors import ArgumentError


@dataclass(frozen=True, slots=True)
class TensorInfo:
    """Describes a tensor without its data."""

    kind: str
    """This says how the tensor is stored, as `TensorRow.kind` does."""
    dtype: str
    """This is PyTorch's name for the dtype, such as "float32"."""
    shape: tuple[int | None, ...]
    """This is the size of each dimension, or None where the parts of a nested tensor differ."""
    strides: tuple[int, ...]
    """This is the step through its storage along each dimension, in elements."""
    offset: int
    """Its first element lies this many elements into its storage."""
    device: str
    """The checkpoint records this device for the tensor."""
    nbytes: int
    """This is the size of its own values, which `Item.read` gives."""
    storage: int | None
    """This number identifies its storage, so it is equal for tensors that share memory."""
    storage_nbytes: int
    """This is the size of its whole storage, which `Item.read_storage` gives."""


class Item:
    """Represents the value at one path of a `Checkpoint`. After an edit it has to be looked up again."""

    __module__ = "tensorferry"

    def __init__(self, native: _core.Item) -> None:
        self._native = native

    @property
    def kind(self) -> str:
        """This says what kind of value it is.

        It is "none", "boolean", "integer", "real", "string", "bytes", "device", "list", "dict", "tensor" or
        "object". Tuples and sets count as lists.
        """
        return self._native.kind()

    @property
    def type_name(self) -> str:
        """This is its Python type, such as "tuple" or "argparse.Namespace".

        For a value that is itself a class, a function or a dtype, it is that value's name.
        """
        return self._native.type_name()

    @property
    def path(self) -> str:
        """This is its path from the checkpoint's root, as `ferry ls` prints it."""
        return self._native.path()

    @property
    def key(self) -> str | int:
        """This is the key, attribute name or position under which its parent holds it, with no quoting."""
        index = self._native.index()
        return self._native.key() if index is None else index

    @property
    def same_as(self) -> str | None:
        """If the checkpoint holds the same container object at an earlier path, this is that path.

        A recursive walk has to stop here, because containers can form a cycle.
        """
        return self._native.same_as()

    @property
    def value(self) -> Any:
        """This is the None, bool, int, float, str or bytes that it holds, or the name of a `torch.device`."""
        return self._native.value()

    @property
    def tensor(self) -> TensorInfo:
        """This describes a tensor's dtype, shape, strides and device, and reads none of its data."""
        return self._native.tensor()

    def children(self) -> list["Item"]:
        """Returns the items that it holds, in the file's order. A state dict's `_metadata` is left out."""
        return [Item(child) for child in self._native.children()]

    def read(self, out: Any = None) -> Any:
        """Reads a dense tensor's values in row-major order, with checksums verified, and returns them.

        They go into `out`, which is any writable buffer of `tensor.nbytes` bytes, or into a new bytearray.
        """
        out = self._buffer(self.tensor.nbytes) if out is None else out
        self._native.read(out)
        return out

    def read_storage(self, out: Any = None) -> Any:
        """Reads the whole storage that a dense tensor views through its strides and offset, and returns it.

        It goes into `out`, which is any writable buffer of `tensor.storage_nbytes` bytes, or into a new
        bytearray. Checksums are verified.
        """
        out = self._buffer(self.tensor.storage_nbytes) if out is None else out
        self._native.read_storage(out)
        return out

    def _buffer(self, nbytes: int) -> bytearray:
        # A tensor with no storage, such as one on meta, is about to be refused, and may claim any size.
        return bytearray(0 if self.tensor.storage is None else nbytes)

    def __getitem__(self, path: str | int) -> "Item":
        """Returns the item at a path below this one, or at a position of a list."""
        return Item(self._native.at(_path_text(path)))

    def __contains__(self, path: str | int) -> bool:
        """Returns True if there is an item at this path below this one."""
        return self._native.contains(_path_text(path))

    def __iter__(self) -> Iterator["Item"]:
        """Iterates over its children."""
        return iter(self.children())

    def __bool__(self) -> NoReturn:
        raise TypeError("An Item is neither true nor false, nor a selector. Use its `value` or its `path`.")

    def __repr__(self) -> str:
        try:
            return self._description()
        except ArgumentError:
            return "<Item from before an edit>"

    def _description(self) -> str:
        if self.kind == "tensor":
            info = self.tensor
            return f"<Item {self.path}: {info.dtype} {list(info.shape)} on {_core.escaped(info.device)}>"
        return f"<Item {self.path}: {self.type_name}>"


def _path_text(path: str | int) -> str:
    if not isinstance(path, str | int):
        raise ArgumentError(
            f"{path!r} is not a path.", remedy="Give a string such as 'state_dict/fc.weight', or a position."
        )
    return path if isinstance(path, str) else _core.path_text([path])
