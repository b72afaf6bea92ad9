"""Holds the few calls of Python's own that differ between operating systems."""

import os
import sys
import threading
from collections.abc import Callable, Iterable

if sys.platform == "win32":
    import msvcrt

    _position = threading.Lock()

    def after_fork_in_child(function: Callable[[], object]) -> None:
        """Windows has no fork."""

    def system_handle(descriptor: int) -> int:
        """Returns the number by which the engine knows an open file. Descriptors are Python's own."""
        return msvcrt.get_osfhandle(descriptor)

    def possible_descriptors() -> Iterable[int]:
        """Returns numbers among which are those of all the open files."""
        return range(8192)

    def read_at(descriptor: int, size: int, offset: int) -> bytes:
        with _position:
            os.lseek(descriptor, offset, os.SEEK_SET)
            return os.read(descriptor, size)

    def write_at(descriptor: int, data: bytes, offset: int) -> int:
        with _position:
            os.lseek(descriptor, offset, os.SEEK_SET)
            return os.write(descriptor, data)

else:
    read_at, write_at = os.pread, os.pwrite

    def after_fork_in_child(function: Callable[[], object]) -> None:
        os.register_at_fork(after_in_child=function)

    def system_handle(descriptor: int) -> int:
        return descriptor

    def possible_descriptors() -> Iterable[int]:
        return map(int, os.listdir("/dev/fd"))
