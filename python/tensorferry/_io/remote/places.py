"""Finds the file system of a URL, and the paths beside and below it."""

import contextlib
import dataclasses
import importlib
import posixpath
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from tensorferry._errors import ArgumentError, Error
from tensorferry._io.remote.failures import Failure, printable, without_secrets
from tensorferry._io.remote.requests import retrying

if TYPE_CHECKING:
    from tensorferry._io.remote.stores import Store

T = TypeVar("T")

_PACKAGES = {
    **dict.fromkeys(("http", "https"), "aiohttp"),
    **dict.fromkeys(("s3", "s3a"), "s3fs"),
    **dict.fromkeys(("gs", "gcs"), "gcsfs"),
    **dict.fromkeys(("abfs", "abfss", "az"), "adlfs"),
    **dict.fromkeys(("sftp", "ssh"), "paramiko"),
    "hf": "huggingface_hub",
    "webhdfs": "requests",
}


@dataclasses.dataclass(frozen=True)
class Place:
    """A file or folder on a server. Failures give its name, but never its password or signature."""

    store: "Store"
    path: str
    name: str
    has_secrets: bool

    @staticmethod
    def of(url: str, options: dict[str, Any]) -> "Place":
        name = without_secrets(url)
        protocols = [part.partition("://")[0] for part in url.split("::")]
        packages = [_PACKAGES[protocol] for protocol in protocols if protocol in _PACKAGES]
        try:
            fsspec = importlib.import_module("fsspec")
        except ModuleNotFoundError as error:
            raise Error(
                f"{printable(name)} is a URL, which needs fsspec.",
                remedy=" ".join(["pip install fsspec", *packages]),
            ) from error
        if protocols[0] in ("blockcache", "cached"):
            options = {**options, "check_files": True}  # It would add a new file's blocks to an old one's.

        def connect() -> tuple[Any, str]:
            # This is no request of its own, since fsspec keeps a connection for the thread that made it.
            try:
                return fsspec.core.url_to_fs(url, **options)  # type: ignore[no-any-return]
            except (ImportError, ValueError) as error:
                is_absent = isinstance(error, ImportError) and packages
                raise ArgumentError(
                    f"fsspec cannot open {printable(name)}: {printable(without_secrets(str(error)))}",
                    remedy=f"pip install {' '.join(packages)}"
                    if is_absent
                    else "Check the URL, and install the package for its protocol.",
                ) from None
            except Exception as error:
                raise Failure(error) from None

        with _as_os_errors("reach", name, url, name != url):
            system, path = retrying(connect)
        store = _store_for(system, lambda: fsspec.core.url_to_fs(url, **options, skip_instance_cache=True)[0])
        return Place(store, path, name, name != url)

    def relative(self, name: str, steps_up: int) -> "Place | None":
        """Returns the place of `name`, if that lies at or below this one, or below its parent with 1 step."""
        own, other = _parts(self.name), _parts(name)
        own = own[: len(own) - steps_up]
        if other[: len(own)] != own or ".." in other[len(own) :]:
            return None
        if not steps_up and own == other:
            return dataclasses.replace(self, name=name)
        return dataclasses.replace(
            self, name=name, path=self.store.join(self.path, steps_up, other[len(own) :])
        )

    def reporting(self, action: str) -> contextlib.AbstractContextManager[None]:
        """Turns a `Failure`, which seldom names the file, into an OSError that does."""
        return _as_os_errors(action, self.name, self.path, self.has_secrets)

    def attempt(self, work: Callable[[], T]) -> T:
        """Runs `work` as a request, and again after a passing failure. It may raise a `Failure`."""
        return retrying(lambda: self.store.call(work))

    def request(self, action: str, work: Callable[[], T]) -> T:
        with self.reporting(action):
            return self.attempt(work)

    def make_folder(self) -> None:
        """Does nothing on an object store, which needs no folders, and where a typo would create a bucket."""
        if not self.store.is_object:
            self.request("make the folder", lambda: self.store.system.makedirs(self.path, exist_ok=True))

    def make_parent(self) -> None:
        parent = self.store.join(self.path, 1, [])
        dataclasses.replace(self, path=parent, name=posixpath.dirname(self.name)).make_folder()

    def remove(self) -> None:
        """Removes the file, or the folder of a sharded checkpoint, if it exists."""

        def remove() -> None:
            if self.store.info(self.path).get("type") == "directory":
                self.store.system.rm(self.path, recursive=True)
            else:
                self.store.remove_file(self.path)

        with contextlib.suppress(FileNotFoundError):
            self.request("remove", remove)


def _parts(name: str) -> list[str]:
    return [part for part in name.split("/") if part not in ("", ".")]


@contextlib.contextmanager
def _as_os_errors(action: str, name: str, path: str, has_secrets: bool) -> Iterator[None]:
    try:
        yield
    except Failure as failure:
        raise failure.as_os_error(action, name, path) from None if has_secrets else failure.error


def _store_for(system: Any, connect: Callable[[], Any]) -> "Store":
    from tensorferry._io.remote import caches, stores, web  # These need fsspec.

    classes: dict[str, type[Store]] = {"s3": stores.S3Store, "http": web.HttpStore, "hf": web.HubStore}
    for protocol in caches.PROTOCOLS:
        classes[protocol] = caches.CachedStore
    known = (classes[protocol] for protocol in stores.protocols_of(system) if protocol in classes)
    return next(known, stores.Store)(system, connect)
