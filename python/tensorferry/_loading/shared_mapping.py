"""Remembers which files were mapped so that writes go through, since those outdate their checksums.

The mark is an extended attribute, so it lasts beyond the process and changes none of the file's bytes. It
names the inode, so that it does not apply to a copy. Not every file system has such attributes, and Python
has them only on Linux.
"""

import contextlib
import os
import sys

from tensorferry._io.files import File, is_path, resolved

_ATTRIBUTE = "user.tensorferry.shared_mapping"


def _mark_for(path: str) -> bytes:
    status = os.stat(path)
    return f"{status.st_ino}:{status.st_size}".encode()


def record(f: File) -> None:
    if sys.platform == "linux" and is_path(path := resolved(f)):
        with contextlib.suppress(OSError):
            os.setxattr(path, _ATTRIBUTE, _mark_for(os.fsdecode(path)))


def is_recorded(f: File) -> bool:
    if sys.platform == "linux" and is_path(path := resolved(f)):
        with contextlib.suppress(OSError):
            return os.getxattr(path, _ATTRIBUTE) == _mark_for(os.fsdecode(path))
    return False
