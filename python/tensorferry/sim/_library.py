"""Loads the compiled backend, and declares the functions of its sim/c_api.cpp."""

import ctypes
import functools
from typing import Any

import torch

from tensorferry._errors import ArgumentError, Error
from tensorferry.sim._build import built_library


class Counter(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_uint64) for name in ("current", "peak", "allocated", "freed"))


class MemoryStats(ctypes.Structure):
    _fields_ = (
        ("bytes", Counter),
        ("blocks", Counter),
        ("failures", ctypes.c_uint64),
        ("capacity", ctypes.c_uint64),
    )


class _Failure(ctypes.Structure):
    _fields_ = (("kind", ctypes.c_int), ("cause", ctypes.c_char_p), ("remedy", ctypes.c_char_p))


_MAY_FAIL = ctypes.POINTER(_Failure)
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "enable": (_MAY_FAIL, ctypes.c_int, ctypes.c_int64, ctypes.c_char_p),
    "use_devices": (_MAY_FAIL,),
    "limit_devices": (None, ctypes.c_int, ctypes.c_bool),
    "identify_device": (None, ctypes.c_int, ctypes.c_char_p),
    "set_pinned": (None, ctypes.c_void_p, ctypes.c_size_t),
    "resize_storage": (_MAY_FAIL, ctypes.c_void_p, ctypes.c_size_t),
    "route_new_operators": (_MAY_FAIL, ctypes.c_bool),
    "is_in_bad_fork": (ctypes.c_bool,),
    "current_device": (ctypes.c_int,),
    "set_device": (None, ctypes.c_int),
    "lend_default_generators": (None, ctypes.c_bool),
    "memory_stats": (None, ctypes.c_int, ctypes.POINTER(MemoryStats)),
    "reset_peak_memory_stats": (None, ctypes.c_int),
    "reset_accumulated_memory_stats": (None, ctypes.c_int),
    "set_memory_fraction": (None, ctypes.c_int, ctypes.c_double),
    "report_peak_to": (None, ctypes.c_int, ctypes.c_void_p),
}


def _raise_failure(result: Any, function: object, arguments: object) -> None:
    if not result:
        return
    failure = result.contents
    if failure.kind == 2:
        raise torch.OutOfMemoryError(failure.cause.decode())
    kind = ArgumentError if failure.kind == 1 else Error
    raise kind(failure.cause.decode(), remedy=failure.remedy.decode())


class Library:
    """Has each C function as an attribute, without its prefix."""

    def __init__(self) -> None:
        path = built_library()
        try:
            loaded = ctypes.CDLL(str(path))
        except OSError as error:
            raise Error(
                f"sim cannot load its build: {error}.",
                remedy=f"Delete {path} to have it compiled again. "
                "If that disk allows no programs, set XDG_CACHE_HOME to a folder on another.",
            ) from error
        for name, (result, *arguments) in _SIGNATURES.items():
            function: Any = loaded[f"ferry_sim_{name}"]
            function.restype, function.argtypes = result, arguments
            if result is _MAY_FAIL:
                function.errcheck = _raise_failure
            setattr(self, name, function)


@functools.cache
def library() -> Any:
    return Library()


def memory_stats(index: int) -> MemoryStats:
    """Returns the counters of a device, which has to exist."""
    stats = MemoryStats()
    library().memory_stats(index, stats)
    return stats
