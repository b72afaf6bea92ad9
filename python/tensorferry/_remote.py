"""Files behind fsspec URLs. Only the ranges that are needed are fetched, and an upload lands whole or not at all."""

import contextlib
import importlib
import os
import re
import uuid
from collections.abc import Iterator
from typing import IO, Any

from tensorferry import _core
from tensorferry._errors import DamagedFileError, Error

_URL = re.compile(r"(\w+::)*[a-zA-Z][a-zA-Z0-9+.-]+://")

# These show an object only when its upload is committed. On the others a temporary file is renamed.
_COMMITTING = {"s3", "s3a", "gs", "gcs", "abfs", "az", "memory"}


def as_url(f: object) -> str | None:
    """None for a local path or a file object. Path classes for URLs, such as UPath, print as their URL."""
    text = str(f) if isinstance(f, str | os.PathLike) or hasattr(f, "protocol") else ""
    return text if _URL.match(text) else None


def locate(url: str) -> tuple[Any, str]:
    """The file system and the path within it."""
    try:
        fsspec = importlib.import_module("fsspec")
    except ModuleNotFoundError as error:
        raise Error(
            f"{_shown(url)} is a URL, which needs fsspec.\n  pip install fsspec, and for S3 also s3fs."
        ) from error
    system, path = fsspec.core.url_to_fs(url)
    return system, path


def _shown(url: str) -> str:
    """Without a password or a signature, since messages end up in logs."""
    return re.sub(r"://[^/@]*@", "://", url.partition("?")[0])


def name_of(url: str) -> bytes:
    return os.fsencode(_shown(url))


def open_url(url: str) -> _core.Document:
    system, path = locate(url)
    system.invalidate_cache(path)  # Another process may have replaced it since it was listed.
    info = system.info(path)
    if info.get("type") == "directory":
        raise Error(f"{_shown(url)} is a folder, not a checkpoint file.\n  Name a file in it.")
    if info.get("size") is None:
        return _core.open_bytes(system.cat_file(path), 0, name_of(url))

    def read(offset: int, buffer: memoryview) -> None:
        data = system.cat_file(path, start=offset, end=offset + len(buffer))
        if len(data) != len(buffer):
            raise DamagedFileError(
                f"{_shown(url)} gave {len(data):,} bytes where {len(buffer):,} were asked for.\n"
                "  It was replaced while it was read, or its server serves no ranges. Try again, or download it first."
            )
        buffer[:] = data

    return _core.open_callback(read, info["size"], name_of(url))


@contextlib.contextmanager
def uploading(url: str) -> Iterator[IO[bytes]]:
    system, path = locate(url)
    protocols = {system.protocol} if isinstance(system.protocol, str) else set(system.protocol)
    with (_committed if protocols & _COMMITTING else _renamed)(system, path) as stream:
        yield stream


@contextlib.contextmanager
def _committed(system: Any, path: str) -> Iterator[IO[bytes]]:
    stream = system.open(path, "wb", autocommit=False)
    try:
        yield stream
        stream.close()
        stream.commit()
    except BaseException:
        with contextlib.suppress(Exception):  # The first failure is the one to report.
            stream.discard()
        with contextlib.suppress(AttributeError):
            stream.closed = True  # Otherwise its destructor would upload what it has buffered.
        raise


@contextlib.contextmanager
def _renamed(system: Any, path: str) -> Iterator[IO[bytes]]:
    temporary = f"{path}.ferry-{uuid.uuid4().hex[:12]}.tmp"
    try:
        with system.open(temporary, "wb") as stream:
            yield stream
        system.mv(temporary, path)
    except BaseException:
        with contextlib.suppress(Exception):
            system.rm_file(temporary)
        raise
