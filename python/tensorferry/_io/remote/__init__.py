"""Reads and writes fsspec URLs.

The engine decides what to read and write, and asks a `Session` for it. `stores` and `web` know the file
systems, `requests` waits for them and retries, and `failures` says what their exceptions mean. Only this
module is imported before a URL is used.
"""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from typing import IO, TYPE_CHECKING, Any

from tensorferry import _core

if TYPE_CHECKING:
    from tensorferry._io.remote.session import Session

_DOWNLOAD_BYTES = 2**24


def url_text(f: object) -> str | None:
    """Returns the URL of a string or of a path object such as UPath, or None if `f` is not a URL."""
    text = str(f) if isinstance(f, str | os.PathLike) or hasattr(f, "storage_options") else ""
    return text if "://" in text and _core.is_url(text) else None


class RemoteFile:
    """A URL that the caller gave. Its name, which messages use, lacks its password and query."""

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        from tensorferry._io.remote.places import Place

        self._place = Place.of(url, options)
        self.name = self._place.name

    @property
    def identity(self) -> tuple[type, str]:
        """This is equal for all spellings of one URL."""
        return self._place.store.system_type, self._place.path

    def session(self, *, lasting: bool = False, read_twice: bool = False) -> "Session":
        from tensorferry._io.remote.session import Session

        return Session(self._place, lasting=lasting, read_twice=read_twice)

    @contextlib.contextmanager
    def opened(self, *, lasting: bool, read_twice: bool) -> Iterator[_core.Document]:
        """Opens the checkpoint, and raises if one of its files is replaced while it is read."""
        session = self.session(lasting=lasting, read_twice=read_twice)
        with session.one_version():
            yield _core.open_path(os.fsencode(self.name), session)

    @contextlib.contextmanager
    def downloaded(self) -> Iterator[IO[bytes]]:
        """Yields a temporary copy of one version of the file, for a reader that knows no URLs."""
        session = self.session()
        with tempfile.TemporaryFile() as copy:
            with session.one_version():
                read = session.open(self.name)
                for start in range(0, read.size, _DOWNLOAD_BYTES):
                    read(start, block := memoryview(bytearray(min(_DOWNLOAD_BYTES, read.size - start))))
                    copy.write(block)
            copy.seek(0)
            setattr(copy.raw, "name", self.name)  # noqa: B010
            yield copy

    def upload(self, produce: Callable[[Callable[[memoryview], None]], object]) -> None:
        """Saves the bytes that `produce` gives to its argument. It is called again if the upload breaks."""
        from tensorferry._io.remote.upload import upload_stream

        upload_stream(self._place, produce)

    def make_folder(self) -> None:
        self._place.make_parent()

    def remove(self) -> None:
        self._place.remove()
