"""Reads over HTTP, with fsspec's client, and from the Hugging Face hub, with the hub's own.

Their file objects hide the responses, so ranges are asked for one level below. Each response then shows
whether it is of the same version as the first, and the first shows where redirects lead.
"""

import functools
import importlib
import re
import tempfile
import urllib.parse
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import IO, Any, TypeAlias

import fsspec.asyn  # type: ignore[import-untyped]

from tensorferry._io.remote.failures import Failure, Replaced
from tensorferry._io.remote.stores import Info, Ranges, Store, stream_ranges

STALL_SECONDS = 60
"""A server that is silent for this long has failed. A slow one may take any time."""

_HEAD_BYTES = 512
_WHOLE_FILE_IN_MEMORY = 2**24


@dataclass
class _Location:
    """The request that a chain of redirects ended in. For another host, it has no credentials."""

    url: str
    headers: dict[str, str]


@dataclass
class _Reply:
    headers: Mapping[str, str]
    location: _Location | None
    data: bytes = b""
    whole: IO[bytes] | None = None
    """This holds the file if the server has ignored the range."""

    @property
    def span(self) -> tuple[int | None, int | None]:
        """Returns the offset of the data and the size of the file, as far as the server tells them."""
        found = re.fullmatch(r"bytes (\d+)-\d+/(?:(\d+)|\*)", self.headers.get("Content-Range", "").strip())
        return (int(found[1]), int(found[2]) if found[2] else None) if found else (None, None)

    @property
    def has_version(self) -> bool:
        return "ETag" in self.headers or "Last-Modified" in self.headers

    def differs_from(self, first: "_Reply") -> bool:
        for field in ("ETag", "Last-Modified"):  # Mirrors of one version may disagree on its time.
            if field in self.headers and field in first.headers:
                return self.headers[field].removeprefix("W/") != first.headers[field].removeprefix("W/")
        return False


_Get: TypeAlias = Callable[[_Location | None, int, int], _Reply]


def _location(url: object, sent: Mapping[str, str]) -> _Location:
    own = ("host", "range", "accept-encoding")
    return _Location(str(url), {key: value for key, value in sent.items() if key.lower() not in own})


def _range_headers(start: int, end: int) -> dict[str, str]:
    return {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}


class _Spool(tempfile.SpooledTemporaryFile[bytes]):
    """Lasts as long as a reader needs it, so it closes without a warning when it is dropped."""

    def __del__(self) -> None:
        self.close()


def _spool() -> IO[bytes]:
    return _Spool(_WHOLE_FILE_IN_MEMORY)


def _await(system: Any, method: Callable[..., Any], url: str, **options: Any) -> Any:
    """Calls a method of fsspec's asynchronous API, since the blocking ones keep `timeout` from the client."""
    if "timeout" not in system.kwargs and "timeout" not in system.client_kwargs:
        limits = {"total": None, "sock_connect": STALL_SECONDS, "sock_read": STALL_SECONDS}
        options["timeout"] = importlib.import_module("aiohttp").ClientTimeout(**limits)
    return fsspec.asyn.sync(system.loop, functools.partial(method, url, **options))


class _WebFile:
    def __init__(self, get: _Get, first: _Reply, size: int) -> None:
        self._get, self._first, self._size, self._location = get, first, size, first.location
        self._whole = None if first.whole is None else stream_ranges(first.whole, is_pinned=True)

    def ranges(self) -> Ranges:
        return self._whole or Ranges(self._size, self._fetch, is_pinned=self._first.has_version)

    def _fetch(self, start: int, end: int) -> bytes:
        if end <= len(self._first.data):
            return self._first.data[start:end]
        if self._whole is None:
            reply = self._ask(start, end)
            whole = None if reply.whole is None else stream_ranges(reply.whole, is_pinned=True)
            offset, size = (None, whole.size) if whole else reply.span
            if reply.differs_from(self._first) or size not in (None, self._size):
                raise Replaced
            if offset not in (None, start):
                raise ConnectionError(f"the server sent the bytes from {offset:,} for those from {start:,}")
            if whole is None:
                return reply.data
            self._whole = whole
        return self._whole.fetch(start, end)

    def _ask(self, start: int, end: int) -> _Reply:
        if self._location is not None:
            try:
                return self._get(self._location, start, end)
            except Exception as error:
                # A signed address expires, and a mirror may go away, so the URL is asked for a new one.
                failure = Failure(error)
                if failure.status is None or not failure.is_passing:
                    self._location = None
                if failure.is_passing:
                    raise
        reply = self._get(None, start, end)
        self._location = reply.location
        return reply


class HttpStore(Store):
    def join(self, path: str, steps_up: int, names: list[str]) -> str:
        """Keeps the query, since a signature may cover a whole folder."""
        base, mark, query = path.partition("?")
        return super().join(base, steps_up, [urllib.parse.quote(name) for name in names]) + mark + query

    def info(self, path: str) -> Info:
        """Asks for the file's start. Unlike fsspec's HEAD, that works with a URL that is signed for GET."""
        try:
            first = self._get(path, None, 0, _HEAD_BYTES)
        except Exception as error:
            if Failure(error).status != 416:
                raise
            return {"type": "file", "size": 0, "ranges": Ranges(0, lambda start, end: b"", is_pinned=True)}
        final = first.location.url if first.location else path
        if final.partition("?")[0].endswith("/") and "html" in first.headers.get("Content-Type", ""):
            return {"type": "directory"}
        info = {"type": "file", "size": first.span[1]}
        if first.whole is None and (info["size"] is None or not first.has_version):
            info = self._current_info(path)
            info["size"] = info["size"] or first.span[1]
        size = info["size"]
        if first.whole is not None or isinstance(size, int):
            get: _Get = lambda location, start, end: self._get(path, location, start, end)  # noqa: E731
            return {**info, "ranges": _WebFile(get, first, size if isinstance(size, int) else 0).ranges()}
        return info

    def _current_info(self, path: str) -> Info:
        return dict(_await(self.system, self.system._info, path))

    def require_version(self, path: str, before: Info) -> None:
        after = self._current_info(path)
        fields = ("size", "ETag", "Last-Modified")
        if any(before.get(key) and after.get(key) and before[key] != after[key] for key in fields):
            raise Replaced

    def ranges(self, path: str, info: Info) -> Ranges:
        return info.get("ranges") or super().ranges(path, info)

    def entries(self, folder: str) -> dict[str, bool]:
        """Reads the links of the server's page for the folder."""
        found = {}
        for link in self.system.ls(folder, detail=False):
            name = link.removeprefix(folder.rstrip("/") + "/").removeprefix("./")
            if re.fullmatch(r"[^/?#:]+/?", name) and name.rstrip("/") not in (".", ".."):
                found[urllib.parse.unquote(name.rstrip("/"))] = name.endswith("/")
        return {name: is_folder for name, is_folder in found.items() if "/" not in name}

    def _get(self, url: str, location: _Location | None, start: int, end: int) -> _Reply:
        system = self.system if location is None else self._bare_system()
        responses, whole = [], _spool()

        async def observe(response: Any) -> None:
            responses.append(response)
            if response.status == 200:
                async for block in response.content.iter_any():
                    whole.write(block)

        headers = location.headers if location else system.kwargs.get("headers", {})
        data = _await(
            system,
            system._cat_file,
            location.url if location else url,
            headers={**headers, **_range_headers(start, end)},
            raise_for_status=observe,
        )
        response = responses.pop()
        # A session that the user makes may add credentials, so that has to go through the redirects.
        is_redirected = response.history and "get_client" not in system.storage_options
        led_to = _location(response.url, response.request_info.headers) if is_redirected else None
        if response.status == 200:
            return _Reply(response.headers, led_to, whole=whole)
        whole.close()
        return _Reply(response.headers, led_to, data)

    def _bare_system(self) -> Any:
        """Returns the file system without its credentials, and leaving a signed address as it is."""
        personal: dict[str, Any] = {"auth": None, "cookies": None, "headers": {}}
        client = {key: value for key, value in self.system.client_kwargs.items() if key not in personal}
        changes = {"params": None, "encoded": True, "client_kwargs": client}
        return self.system_type(**{**self.system.storage_options, **personal, **changes})


class HubStore(Store):
    """Reads all files from the commit that the branch was at when the first was asked for."""

    def __init__(self, system: Any, connect: Callable[[], Any]) -> None:
        super().__init__(system, connect)
        self._hub = importlib.import_module("huggingface_hub")
        self._commits: dict[tuple[str, str, str], str | None] = {}

    def info(self, path: str) -> Info:
        return dict(self.system.info(self._at_commit(path)))

    def _current_info(self, path: str) -> Info:
        return super().info(self._at_commit(path))

    def entries(self, folder: str) -> dict[str, bool]:
        folder = self._at_commit(folder)
        return self._by_name(folder, self.system.ls(folder, detail=True))

    def ranges(self, path: str, info: Info) -> Ranges:
        if info["size"] == 0:
            return Ranges(0, lambda start, end: b"", is_pinned=True)
        login = importlib.import_module("huggingface_hub.utils").build_hf_headers(token=self.system.token)
        origin = _Location(self.system.url(self._at_commit(path)), login)

        def get(location: _Location | None, start: int, end: int) -> _Reply:
            asked = location or origin
            headers = {**asked.headers, **_range_headers(start, end)}
            response = self._hub.get_session().get(asked.url, headers=headers, timeout=STALL_SECONDS)
            response.raise_for_status()
            led_to = _location(response.url, response.request.headers) if response.history else None
            if response.status_code != 200:
                return _Reply(response.headers, led_to, response.content)
            whole = _spool()
            whole.write(response.content)
            return _Reply(response.headers, led_to, whole=whole)

        first = get(None, 0, min(_HEAD_BYTES, info["size"]))
        return _WebFile(get, first, first.span[1] or info["size"]).ranges()

    def forget(self, path: str) -> None:
        self._commits.clear()

    def _at_commit(self, path: str) -> str:
        if not self._commits:
            self.system.invalidate_cache(path)  # The client remembers listings and refusals for ever.
        found = self.system.resolve_path(path)
        if not hasattr(found, "repo_id"):  # A bucket has no commits.
            self.system.invalidate_cache(path)
            return path
        key = (found.repo_type, found.repo_id, found.revision)
        if key not in self._commits:
            api = self._hub.HfApi(endpoint=self.system.endpoint, token=self.system.token)
            self._commits[key] = api.repo_info(
                found.repo_id, repo_type=found.repo_type, revision=found.revision, timeout=STALL_SECONDS
            ).sha
        if not (commit := self._commits[key]):
            return path
        prefix = "" if found.repo_type == "model" else f"{found.repo_type}s/"
        return f"{prefix}{found.repo_id}@{commit}/{found.path_in_repo}".rstrip("/")
