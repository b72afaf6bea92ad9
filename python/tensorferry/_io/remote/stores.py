"""Wraps an fsspec file system, and makes up for the ways in which they differ.

Except for `start` and `call`, the methods block and raise the client's own exceptions. They are to be
run in a request.
"""

import contextlib
import posixpath
import threading
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import fsspec  # type: ignore[import-untyped]

from tensorferry._io.remote.failures import Failure, Replaced
from tensorferry._io.remote.requests import Request

T = TypeVar("T")
Info: TypeAlias = dict[str, Any]

# These have no folders, and show an object only once its upload is complete.
_OBJECT_STORES = {"s3", "gs", "abfs", "hf"}

# These fields of `info()` change when a file is replaced. Each file system has only some of them.
_VERSION_FIELDS = (
    *("size", "ETag", "etag", "generation", "blob_id", "xet_hash", "fileId", "ino"),
    *("mtime", "created", "modify", "modificationTime", "last_modified", "Last-Modified"),
)


def protocols_of(system: Any) -> set[str]:
    return {system.protocol} if isinstance(system.protocol, str) else set(system.protocol)


class Ranges:
    """Fetches ranges of one file, with a request each."""

    is_pinned: bool
    """If this is true, `fetch` never returns bytes of another version. Otherwise `info` has to tell."""

    def __init__(self, size: int, fetch: Callable[[int, int], bytes], *, is_pinned: bool = False) -> None:
        self.size, self.fetch, self.is_pinned = size, fetch, is_pinned


def stream_ranges(stream: Any, *, is_pinned: bool) -> Ranges:
    lock = threading.Lock()

    def fetch(start: int, end: int) -> bytes:
        with lock:
            stream.seek(start)
            return bytes(stream.read(end - start))

    stream.seek(0, 2)
    return Ranges(stream.tell(), fetch, is_pinned=is_pinned)


class Store:
    def __init__(self, system: Any, connect: Callable[[], Any]) -> None:
        self.system_type = type(system)
        self.is_object = bool(_OBJECT_STORES & protocols_of(system))
        self.has_rename = not self.is_object and self.system_type.mv is not fsspec.AbstractFileSystem.mv
        # A file system that is not asynchronous may have a single connection, as FTP has.
        self._takes_turns = not (system.async_impl or self.is_object)
        self._system, self._connect = system, connect

    @property
    def system(self) -> Any:
        system = self._system = self._system or self._connect()
        return system

    def start(self, work: Callable[[], T]) -> Request[T]:
        if not self._takes_turns:
            return Request(work)

        def in_turn() -> T:
            # fsspec shares a connection among all its users, so the lock has to go with it.
            with vars(self.system).setdefault("_ferry_turn", threading.Lock()):
                return work()

        return Request(in_turn)

    def call(self, work: Callable[[], T]) -> T:
        """Makes one attempt. A single connection that has broken or is left stalled is not used again."""
        try:
            return self.start(work).result()
        except BaseException as error:
            if self._takes_turns and (not isinstance(error, Failure) or error.is_passing):
                self.system_type.clear_instance_cache()
                self._system = None
            raise

    def join(self, path: str, steps_up: int, names: list[str]) -> str:
        for _ in range(steps_up):
            path = posixpath.dirname(path.rstrip("/"))
        return posixpath.join(path, *names)

    def info(self, path: str) -> Info:
        self.system.invalidate_cache(path)  # Another process may have replaced it since.
        return dict(self.system.info(path))

    def exists(self, path: str) -> bool:
        """Unlike fsspec's own, this does not take an outage for a missing file."""
        try:
            self.info(path)
        except FileNotFoundError as error:
            if not Failure(error).is_missing(path):
                raise
            return False
        return True

    def entries(self, folder: str) -> dict[str, bool]:
        """Maps each name in the folder to whether it is a folder."""
        self.system.invalidate_cache(folder)
        return self._by_name(folder, self.system.ls(folder, detail=True))

    def _by_name(self, folder: str, listing: list[Info]) -> dict[str, bool]:
        found = {}
        for entry in listing:
            path = entry["name"].rstrip("/")
            if path.strip("/") != folder.strip("/"):  # An object store may list the folder's own marker.
                found[posixpath.basename(path)] = entry["type"] == "directory"
        return found

    def require_version(self, path: str, before: Info) -> None:
        after = self._current_info(path)
        if any(before.get(field) != after.get(field) for field in _VERSION_FIELDS):
            raise Replaced

    def _current_info(self, path: str) -> Info:
        return self.info(path)

    def ranges(self, path: str, info: Info) -> Ranges:
        if info.get("size") is None:
            data = self.system.cat_file(path)
            return Ranges(len(data), lambda start, end: data[start:end], is_pinned=True)
        if self.system.async_impl or self.system_type.cat_file is not fsspec.AbstractFileSystem.cat_file:
            return Ranges(info["size"], lambda start, end: self.system.cat_file(path, start=start, end=end))

        # fsspec's own `cat_file` would open the file for each range, and read megabytes ahead.
        streams: list[tuple[Any, Any]] = []

        def fetch(start: int, end: int) -> bytes:
            if not streams or streams[0][0] is not self.system:
                streams[:] = [(self.system, self.system.open(path, "rb", cache_type="none"))]
            stream = streams[0][1]
            stream.seek(start)
            return bytes(stream.read(end - start))

        return Ranges(info["size"], fetch)

    def overwrite_by_rename(self, source: str, target: str) -> None:
        """Tries another way to rename, after `mv` has refused to replace `target`."""
        if "webhdfs" in protocols_of(self.system):
            self.system._call(
                "RENAME", method="put", path=source, destination=target, renameoptions="OVERWRITE"
            )

    def remove_file(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.system.rm_file(path)  # `rm` would take "a[1].pt" for a pattern.
        self.forget(path)

    def forget(self, path: str) -> None:
        """Drops what is remembered of a file that may have changed. It makes no request."""


class S3Store(Store):
    def ranges(self, path: str, info: Info) -> Ranges:
        # An open file asks for each range with If-Match, which `cat_file` cannot.
        stream = self.system.open(path, "rb", cache_type="none")
        return Ranges(stream.size, stream._fetch_range, is_pinned=bool(stream.details.get("ETag")))
