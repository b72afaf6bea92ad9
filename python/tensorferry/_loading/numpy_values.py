"""Rebuilds pickled numpy values through numpy's public constructors, which check their input."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from tensorferry._core import LargeBytes
from tensorferry._errors import Error, UnsafeFileError

Array: TypeAlias = np.ndarray[Any, Any]
Data: TypeAlias = bytes | bytearray | LargeBytes

_INCONSISTENCIES = (TypeError, ValueError, KeyError, IndexError, UnsafeFileError)


class NumpyBuilders:
    """Has a method for each of the sanitized pickle's `numpy_` globals. One may run millions of times."""

    def __init__(self, file: str, encoding: str, damaged: Callable[[str], Error]) -> None:
        self._file, self._damaged = file, damaged
        self._encoding = "ascii" if encoding == "bytes" else encoding

    def dtype(self, args: tuple[Any, ...], state: tuple[Any, ...]) -> np.dtype[Any]:
        try:
            return _dtype(args, state)
        except _INCONSISTENCIES as error:
            raise self._explained(error) from error

    def array(self, state: tuple[Any, ...]) -> Array:
        _, shape, kind, fortran, data = state
        try:
            values = _array(shape, kind, "F" if fortran else "C", self._bytes(data))
        except _INCONSISTENCIES as error:
            raise self._explained(error) from error
        # numpy converts to native byte order for pickled state, but not for buffers or record fields.
        return values if values.dtype.byteorder in "=|" else values.astype(values.dtype.newbyteorder("="))

    def buffer(self, args: tuple[Any, ...]) -> Array:
        try:
            data, kind, shape, order, *axes = args
            if order == "K" and axes and axes[0] is not None:
                return _array(shape, kind, "C", self._bytes(data)).transpose(axes[0])
            return _array(shape, kind, order, self._bytes(data))
        except _INCONSISTENCIES as error:
            raise self._explained(error) from error

    def scalar(self, args: tuple[Any, ...]) -> object:
        try:
            kind = _checked(args[0])
            return _array((), kind, "C", self._bytes(args[1]))[()] if kind.itemsize else kind.type()
        except _INCONSISTENCIES as error:
            raise self._explained(error) from error

    def _bytes(self, data: str | Data) -> Data:
        return data.encode(self._encoding, "surrogateescape") if isinstance(data, str) else data

    def _explained(self, error: Exception) -> Error:
        if isinstance(error, UnsafeFileError):
            return UnsafeFileError(f"{self._file} {error.cause}", remedy=error.remedy)
        return error if isinstance(error, Error) else self._damaged(f"a numpy value is inconsistent: {error}")


def _dtype(args: tuple[Any, ...], state: tuple[Any, ...]) -> np.dtype[Any]:
    code, (_, order, subarray, names, fields, size, _, flags, *extra) = args[0], state
    metadata = extra[0] if extra else None
    result: np.dtype[Any]
    if names is not None:
        columns = [fields[name] for name in names]
        layout: Any = {
            "names": list(names),
            "formats": [_checked(column[0]) for column in columns],
            "offsets": [column[1] for column in columns],
            "titles": [column[2] if len(column) > 2 else None for column in columns],
            "itemsize": size,
        }
        result = np.dtype(layout, align=bool(flags & 0x80))
    elif subarray is not None:
        result = np.dtype((_checked(subarray[0]), subarray[1]))
    elif code[0] in "Mm" and metadata is not None:
        metadata, (unit, count, *_) = metadata
        unit = unit.decode() if isinstance(unit, bytes) else unit
        result = np.dtype(order + code + ("" if unit == "generic" else f"[{count}{unit}]"))
    else:
        result = np.dtype(order + code)
    return _checked(np.dtype(result, metadata=metadata) if metadata else result)


def _array(shape: tuple[int, ...], kind: Any, order: Any, data: Data) -> Array:
    kind = _checked(kind)
    if isinstance(data, LargeBytes):
        if not all(type(size) is int for size in shape) or math.prod(shape) * kind.itemsize != data.size:
            raise ValueError(f"{data.size} bytes are no array of shape {shape} and dtype {kind}")
        values = np.empty(shape, kind, order)
        if values.nbytes != data.size:
            raise ValueError(f"{kind} is no dtype of an array")
        data.read_to(values.ctypes.data)
        return values
    if not data and (kind.itemsize == 0 or 0 in shape):
        return np.zeros(shape, kind, order)
    return np.frombuffer(data, kind).reshape(shape, order=order).copy(order)


def _checked(kind: object) -> np.dtype[Any]:
    """Refuses a dtype that holds Python objects. The caller puts the file's name before the message."""
    if not isinstance(kind, np.dtype) or kind.hasobject:
        raise UnsafeFileError(
            "holds a numpy dtype that hides Python objects.",
            remedy="It was made to run code: do not load it.",
        )
    return kind
