"""Serves URLs such as `simplecache::s3://...`. Only reads go through the cache.

A write through one of fsspec's caches is neither atomic nor seen by the next read, so a save goes to the file
system behind it, and then drops the cached copy.
"""

import contextlib
import json
import os
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fsspec.utils import atomic_write  # type: ignore[import-untyped]

from tensorferry._io.remote.failures import Replaced
from tensorferry._io.remote.stores import Info, Ranges, Store, protocols_of, stream_ranges

PROTOCOLS = {"simplecache", "filecache", "blockcache", "cached"}


def _behind(system: Any) -> Any:
    while protocols_of(system) & PROTOCOLS:
        system = system.fs
    return system


class CachedStore(Store):
    def __init__(self, cache: Any, connect: Callable[[], Any]) -> None:
        super().__init__(_behind(cache), lambda: _behind(connect()))
        self._cache = cache

    def ranges(self, path: str, info: Info) -> Ranges:
        # A copy of another size is that of an older file, or what a killed download left.
        for _ in range(2):
            ranges = self._open(path, info)
            if info.get("size") in (None, ranges.size) or self._cache.compression:
                return ranges
            self.forget(path)
        raise Replaced

    def _open(self, path: str, info: Info) -> Ranges:
        kinds = protocols_of(self._cache)
        if "blockcache" in kinds:
            _drop_stale_blocks(self._cache, path)
        is_new = not any(map(os.path.exists, _copies(self._cache, path)))
        try:
            if is_new and "simplecache" in kinds and not self._cache.compression:
                self._download(path, info)
                is_new = False
            stream = self._cache.open(path, "rb")
            if is_new:
                self.require_version(path, info)
        except BaseException:
            if is_new:
                self.forget(path)
            raise
        return stream_ranges(stream, is_pinned="blockcache" not in kinds)

    def _download(self, path: str, info: Info) -> None:
        """Adds the copy in one step, since the cache would also use one that another rank is fetching."""
        copy = _copies(self._cache, path)[-1]
        partial = f"{copy}.ferry-{uuid.uuid4().hex[:12]}.tmp"
        os.makedirs(os.path.dirname(copy), exist_ok=True)
        try:
            self.system.get_file(path, partial)
            self.require_version(path, info)
            os.replace(partial, copy)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.remove(partial)

    def forget(self, path: str) -> None:
        cache = self._cache
        while protocols_of(cache) & PROTOCOLS:
            with contextlib.suppress(FileNotFoundError):
                os.remove(_copies(cache, path)[-1])  # A cache counts an entry only while its file is there.
            cache = cache.fs


def _drop_stale_blocks(cache: Any, path: str) -> None:
    """fsspec would count the blocks of an old or removed copy as present in a new one, and read zeros."""
    table, copy = Path(cache.storage[-1], "cache"), Path(_copies(cache, path)[-1])
    entries = json.loads(table.read_bytes()) if table.exists() else {}
    entry = entries.pop(path, None)
    if entry is None or (copy.exists() and entry["uid"] == cache.fs.ukey(path)):
        return
    copy.unlink(missing_ok=True)
    with atomic_write(str(table), "w") as stream:
        json.dump(entries, stream)
    cache.load_cache()


def _copies(cache: Any, path: str) -> list[str]:
    """Returns where a copy may lie. Only the last of a cache's folders is written to."""
    return [os.path.join(folder, cache.hash_name(path)) for folder in cache.storage]
