"""Answers the engine's questions about URLs. `UrlSystem` in src/base/urls.h documents the methods."""

import collections
import contextlib
import errno
import functools
import posixpath
from collections.abc import Iterator
from typing import TYPE_CHECKING, TypeAlias

from tensorferry._core import FileKind
from tensorferry._errors import Error
from tensorferry._io.remote.failures import Failure, printable, replaced_error, without_secrets
from tensorferry._io.remote.places import Place
from tensorferry._io.remote.reader import Reader, Shelf
from tensorferry._io.remote.requests import Backoff
from tensorferry._io.remote.upload import ASIDE_SUFFIX, CLEAN_UP_SECONDS, Upload

if TYPE_CHECKING:
    from tensorferry._io.remote.stores import Info, Store

_Key: TypeAlias = tuple["Store", str]


def _key(place: Place) -> _Key:
    return place.store, place.path.rstrip("/")


class Session:
    """Serves one load, save or command. It asks about each name once, until it writes something."""

    def __init__(self, *places: Place, lasting: bool, read_twice: bool = False) -> None:
        self._roots = list(places)
        self._lasting, self._read_twice = lasting, read_twice
        self._infos: dict[_Key, Info | Failure] = {}
        self._listed: dict[_Key, bool] = {}  # This says of each listed name whether it is a folder.
        self._listings: dict[_Key, list[str]] = {}
        self._readers: dict[_Key, Reader] = {}
        self._backoffs: dict[_Key, Backoff] = collections.defaultdict(Backoff)
        self._shelf = Shelf()

    def add(self, url: str) -> str:
        self._roots.insert(0, Place.of(url, {}))
        return self._roots[0].name

    def kind(self, name: str) -> FileKind:
        place = self._place(name)
        if (is_folder := self._listed.get(_key(place))) is None:
            if (place.store, posixpath.dirname(place.path)) in self._listings:
                return FileKind.MISSING
            if isinstance(info := self._info(place), Failure):
                return FileKind.MISSING
            is_folder = info.get("type") == "directory"
        return FileKind.FOLDER if is_folder else FileKind.FILE

    def entries(self, name: str) -> list[str]:
        place = self._place(name)
        if _key(place) not in self._listings:
            found = place.request("list", lambda: place.store.entries(place.path))
            for entry, is_folder in found.items():
                self._listed[place.store, place.store.join(place.path, 0, [entry])] = is_folder
            self._listings[_key(place)] = list(found)
        return self._listings[_key(place)]

    def open(self, name: str) -> Reader:
        place = self._place(name)
        if _key(place) not in self._readers:
            info = self._info(place)
            if isinstance(info, Failure):
                self._explain_absence(place)
                with place.reporting("read"):
                    raise info
            if info.get("type") == "directory":
                raise IsADirectoryError(errno.EISDIR, "Is a folder. Name a checkpoint file in it", name)
            self._readers[_key(place)] = Reader(
                place, info, self._shelf, lasting=self._lasting, read_twice=self._read_twice
            )
        return self._readers[_key(place)]

    def create(self, name: str, size: int) -> Upload:
        place = self._place(name)
        self._forget()
        return Upload(place, size, self._backoffs[_key(place)])

    def make_folder(self, name: str) -> None:
        self._place(name).make_folder()

    def remove(self, names: list[str]) -> list[str]:
        self._forget()
        for done, place in enumerate(map(self._place, names)):
            request = place.store.start(functools.partial(place.store.remove_file, place.path))
            if not request.succeeds_within(CLEAN_UP_SECONDS):
                return names[done:]
        return []

    @contextlib.contextmanager
    def one_version(self) -> Iterator[None]:
        """Raises if a file is replaced during the block, even if that has first shown as damage."""
        try:
            yield
        except Error:
            with contextlib.suppress(OSError):  # The first failure is the one to report.
                self._require_versions()
            raise
        self._require_versions()

    def _require_versions(self) -> None:
        if not self._lasting:
            for reader in self._readers.values():
                reader.require_version()

    def _forget(self) -> None:
        for known in (self._infos, self._listed, self._listings, self._readers):
            known.clear()

    def _place(self, name: str) -> Place:
        for root in self._roots:
            for steps_up in (0, 1):
                if (place := root.relative(name, steps_up)) is not None:
                    return place
        raise Error(
            f"{printable(without_secrets(name))} is a URL that a file names, and is not followed.",
            remedy="Shards lie beside their index.",
        )

    def _info(self, place: Place) -> "Info | Failure":
        """Returns the failure that says that the file is missing, and raises any other."""
        if _key(place) not in self._infos:
            with place.reporting("read"):
                try:
                    self._infos[_key(place)] = place.attempt(lambda: place.store.info(place.path))
                except Failure as failure:
                    if not failure.is_missing(place.path):
                        raise
                    self._infos[_key(place)] = failure
        return self._infos[_key(place)]

    def _explain_absence(self, place: Place) -> None:
        """Raises if the file is missing only because a save is replacing it, or died doing so."""
        if _key(place) in self._listed:
            raise replaced_error(place.name)
        if not place.store.has_rename:
            return
        if place.request("read", lambda: place.store.exists(place.path + ASIDE_SUFFIX)):
            name = printable(place.name)
            raise Error(
                f"{name} is being replaced, or a save died while it replaced it.",
                remedy=f"Try again, or load the file that it had before, which is {name}{ASIDE_SUFFIX}",
            )
        if place.request("read", lambda: place.store.exists(place.path)):
            raise replaced_error(place.name)
