"""Rebuilds pickled numpy values through numpy's public constructors, which check their input."""

from typing import Any

import numpy as np

from tensorferry._errors import UnsafeFileError


def dtype(args: tuple[Any, ...], state: tuple[Any, ...]) -> np.dtype[Any]:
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


def array(shape: tuple[int, ...], kind: object, order: Any, data: bytes | bytearray) -> np.ndarray[Any, Any]:
    kind = _checked(kind)
    if not data and (kind.itemsize == 0 or 0 in shape):
        return np.zeros(shape, kind, order)
    return np.frombuffer(data, kind).reshape(shape, order=order).copy(order)


def in_native_order(values: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """Converts to native byte order, as numpy does for pickled state but not for buffers or record fields."""
    kind = values.dtype
    return values if kind.byteorder in "=|" else values.astype(kind.newbyteorder("="))


def scalar(kind: object, data: bytes | bytearray) -> object:
    kind = _checked(kind)
    return array((), kind, "C", data)[()] if kind.itemsize else kind.type()


def _checked(kind: object) -> np.dtype[Any]:
    """Refuses a dtype that holds Python objects. The caller puts the file's name before the message."""
    if not isinstance(kind, np.dtype) or kind.hasobject:
        raise UnsafeFileError(
            "holds a numpy dtype that hides Python objects.",
            remedy="It was made to run code: do not load it.",
        )
    return kind
