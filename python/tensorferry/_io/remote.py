"""Reads and writes fsspec URLs. Reads fetch ranges, and an upload appears whole or not at all."""

import contextlib
import errno
import importlib
import os
import posixpath
import re
import threading
import uuid
from collections.abc import Callable, Iterator
from typing import Any

from tensorferry import _core
from tensorferry._errors import ArgumentError, Error

_URL = re.compile(r"(\w+::)*[a-zA-Z][a-zA-Z0-9+._-]+://")
_SECRETS = re.compile(r"(?<=://)[^/?]*@|\?[^\s'\"]*")

# These have no folders, and show an object only once its upload is complete.
_OBJECT_STORES = {"s3", "gs", "abfs"}

# These fields of `info()` change when a file is replaced. Each file system has only some of them.
_VERSION_FIELDS = ("size", "ETag", "etag", "generation", "mtime", "created", "Last-Modified")


def url_text(f: object) -> str | None:
    """Returns the URL of a string or of a path object such as UPath, or None if `f` is not a URL."""
    text = str(f) if isinstance(f, str | os.PathLike) or hasattr(f, "storage_options") else ""
    return text if _URL.match(text) else None


class RemoteFile:
    """Pairs a URL with its file system. Failures name the URL, but never its password or signature."""

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        self.name = _SECRETS.sub("", url)
        self._is_secret = self.name != url
        try:
            fsspec = importlib.import_module("fsspec")
        except ModuleNotFoundError as error:
            raise Error(
                f"{self.name} is a URL, which needs fsspec.",
                remedy="pip install fsspec, and for S3 also s3fs.",
            ) from error
        with self._as_os_errors("reach"):
            try:
                self._system, self._path = fsspec.core.url_to_fs(url, **options)
            except (ImportError, ValueError) as error:
                raise ArgumentError(
                    f"fsspec cannot open {self.name}: {_SECRETS.sub('', str(error))}",
                    remedy="Check the URL, and install the package for its protocol.",
                ) from None
        protocols = self._system.protocol
        self._is_object = bool(_OBJECT_STORES & ({protocols} if isinstance(protocols, str) else {*protocols}))
        self._mv_copies = type(self._system).mv is fsspec.AbstractFileSystem.mv

    @property
    def identity(self) -> tuple[type, str]:
        """This is equal for all spellings of one URL."""
        return type(self._system), self._path

    @contextlib.contextmanager
    def opened(self, *, lasting: bool = False) -> Iterator[_core.Document]:
        """Opens the checkpoint, and raises if the file is replaced while it is read.

        That is checked when the block ends and, if `lasting` is true, after each read.
        """
        before = self._info()
        if before.get("type") == "directory":
            raise IsADirectoryError(errno.EISDIR, "Is a folder. Name a checkpoint file in it", self.name)
        if before.get("size") is None:
            yield _core.open_bytes(self._fetch(None, None), 0, os.fsencode(self.name))
            return
        concurrent = getattr(self._system, "async_impl", False)

        def fetch(start: int | None, end: int | None) -> bytes:
            data = self._fetch(start, end)
            if lasting:
                self._require_version(before)
            return data

        reader = _RemoteRangeReader(fetch, before["size"], self.name, concurrent)
        try:
            yield _core.open_callback(reader, before["size"], os.fsencode(self.name))
        except (Error, OSError):
            with contextlib.suppress(OSError):  # The first failure is the one to report.
                self._require_version(before)
            raise
        self._require_version(before)

    @contextlib.contextmanager
    def uploading(self) -> Iterator[Callable[[memoryview], None]]:
        with self._as_os_errors("write"):
            suffix = "" if self._is_object else f".ferry-{uuid.uuid4().hex[:12]}.tmp"
            stream = self._system.open(self._path + suffix, "wb", autocommit=True)

        def write(block: memoryview) -> None:
            with self._as_os_errors("write"):
                stream.write(bytes(block))  # A writer may keep what it is given, and the block is reused.

        try:
            yield write
            with self._as_os_errors("write"):
                stream.close()
                if suffix:
                    self._rename(self._path + suffix)
        except BaseException:
            self._abandon(stream, self._path + suffix)
            raise

    def make_folder(self) -> None:
        """Makes the parent folder, except on an object store, where a typo would create a bucket."""
        if not self._is_object:
            with self._as_os_errors("make the folder of"):
                self._system.makedirs(posixpath.dirname(self._path), exist_ok=True)

    def remove(self) -> None:
        """Removes the file, or the folder of a sharded checkpoint, if it exists."""
        with contextlib.suppress(FileNotFoundError):
            is_folder = self._info().get("type") == "directory"
            with self._as_os_errors("remove"):
                if is_folder:
                    self._system.rm(self._path, recursive=True)
                else:
                    self._system.rm_file(self._path)  # `rm` would take "a[1].pt" for a pattern.

    def _info(self) -> dict[str, Any]:
        with self._as_os_errors("read"):
            self._system.invalidate_cache(self._path)  # Another process may have replaced it since.
            return dict(self._system.info(self._path))

    def _fetch(self, start: int | None, end: int | None) -> bytes:
        with self._as_os_errors("read"):
            return bytes(self._system.cat_file(self._path, start=start, end=end))

    def _require_version(self, before: dict[str, Any]) -> None:
        """Raises if the file has been replaced since `before` was fetched.

        Each range is a separate request, and not every format has checksums that would expose a mix of two
        versions.
        """
        after = self._info()
        if any(before.get(field) != after.get(field) for field in _VERSION_FIELDS):
            raise Error(f"{self.name} was replaced while it was read.", remedy="Load it again.")

    def _rename(self, temporary: str) -> None:
        if self._mv_copies:  # fsspec's own `mv` does the same, but takes "a[1].pt" for a pattern.
            self._system.cp_file(temporary, self._path)
            self._system.rm_file(temporary)
        else:
            self._system.mv(temporary, self._path)

    def _abandon(self, stream: Any, path: str) -> None:
        """Cleans up a failed upload. It raises nothing, so that the original failure is reported."""
        with contextlib.suppress(Exception):
            if self._is_object:
                stream.closed = True  # Closing, which its destructor does too, would complete the upload.
                stream.discard()
            else:
                stream.close()
        if not self._is_object:
            with contextlib.suppress(Exception):
                self._system.rm_file(path)

    @contextlib.contextmanager
    def _as_os_errors(self, action: str) -> Iterator[None]:
        """Turns a file system's own exceptions, which seldom name the file, into an OSError that does."""
        try:
            yield
        except (Error, MemoryError):
            raise
        except Exception as error:
            raise _as_os_error(error, action, self.name) from None if self._is_secret else error


def _as_os_error(error: Exception, action: str, name: str) -> OSError:
    # fsspec reports every failure over HTTP as a missing file, with the real one as the cause.
    cause = error.__cause__ or error
    detail = _SECRETS.sub("", f"{type(cause).__name__}: {cause}")
    if isinstance(error, FileNotFoundError):
        code, remedy = errno.ENOENT, "Check the URL, and that its bucket or folder exists."
    elif isinstance(error, PermissionError):
        code, remedy = errno.EACCES, "Check the credentials, and what they allow."
    elif isinstance(error, NotImplementedError):
        code, detail, remedy = errno.ENOTSUP, "its file system does not support that", "Use another one."
    else:
        code = getattr(error, "errno", None) or errno.EIO
        remedy = "Check the connection and the credentials, then try again."
    return OSError(code, f"Cannot {action} {name} ({detail}).\n  {remedy}")


class _RemoteRangeReader:
    """Fetches ranges for the engine's threads. If a server sends the whole file instead, that is kept."""

    def __init__(self, fetch: Callable[[int, int], bytes], size: int, name: str, concurrent: bool) -> None:
        self._fetch, self._size, self._name = fetch, size, name
        # A file system that is not asynchronous may have a single connection, as FTP has.
        self._lock = contextlib.nullcontext() if concurrent else threading.Lock()
        self._whole: memoryview | None = None

    def __call__(self, offset: int, buffer: memoryview) -> None:
        end = offset + len(buffer)
        if self._whole is None:
            with self._lock:
                data = self._fetch(offset, end)
            if len(data) == self._size:
                self._whole = memoryview(data)
            elif len(data) == len(buffer):
                buffer[:] = data
                return
            else:
                raise Error(
                    f"{self._name} gave {len(data):,} bytes where {len(buffer):,} were asked for.",
                    remedy="Try again, or download it first.",
                )
        buffer[:] = self._whole[offset:end]
