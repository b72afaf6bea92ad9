"""Uploads a file so that it appears whole or not at all, and has replaced the old one if `commit` returns.

An object store shows an upload only once it is complete. Elsewhere a temporary file is renamed. Some renames
refuse to replace a file, and HDFS's does so without an error, so each is checked. The old file is then moved
aside for a moment, to a fixed name under which a reader finds it if the writer dies there.
"""

import contextlib
import errno
import threading
import uuid
from collections.abc import Callable
from typing import Any

from tensorferry._io.remote.failures import Failure
from tensorferry._io.remote.places import Place
from tensorferry._io.remote.requests import Backoff, Request

ASIDE_SUFFIX = ".ferry-old"

CLEAN_UP_SECONDS = 10
_CLEAN_UP_SECONDS_IF_STALLED = 2

_MOST_PARTS = 9000
"""S3 takes 10,000."""
_ASSUMED_SIZE = 2**40
"""Parts are sized for this many bytes if the size is not known."""
_MIB = 2**20


class Upload:
    """`write` and `commit` return False if the upload is to be made again, by a new object."""

    def __init__(self, place: Place, size: int, backoff: Backoff) -> None:
        self._place, self._store, self._size, self._backoff = place, place.store, size, backoff
        suffix = "" if self._store.is_object else f".ferry-{uuid.uuid4().hex[:12]}.tmp"
        self._path = place.path + suffix
        self._stream: Any = None
        self._written = 0
        self._busy = threading.Lock()  # A request holds it, also after it has been given up.
        self._is_over = self._has_tried_rename = False

    def write(self, data: bytes) -> bool:
        self._written += len(data)
        return self._step(lambda: self._opened().write(data))

    def commit(self) -> bool:
        if not self._step(self._finish):
            return False
        if not self._store.is_object:
            self._place.request("write", self._guarded(self._replace))
        self._is_over = True
        self._store.forget(self._place.path)
        return True

    def close(self) -> None:
        """Cleans up an upload that was not committed, as far as the server soon allows. It raises nothing."""
        if self._is_over:
            return
        self._is_over = True
        seconds = _CLEAN_UP_SECONDS_IF_STALLED if self._busy.locked() else CLEAN_UP_SECONDS
        Request(self._clean_up).succeeds_within(seconds)

    def _guarded(self, work: Callable[[], object]) -> Callable[[], None]:
        def unless_over() -> None:
            with self._busy:
                if not self._is_over:
                    work()

        return unless_over

    def _step(self, work: Callable[[], object]) -> bool:
        with self._place.reporting("write"):
            try:
                self._store.call(self._guarded(work))
            except Failure as failure:
                self.close()
                if not self._backoff.pause_after(failure):
                    raise
                return False
        return True

    def _opened(self) -> Any:
        if self._stream is None:
            system = self._store.system
            needed = -(-(self._size or _ASSUMED_SIZE) // (_MOST_PARTS * _MIB)) * _MIB
            usual = getattr(system, "default_block_size", None) or max(system.blocksize, 5 * _MIB)
            options = {"block_size": needed} if needed > usual else {}
            self._stream = system.open(self._path, "wb", autocommit=True, **options)
        return self._stream

    def _finish(self) -> None:
        self._opened().close()
        if self._store.is_object:
            return
        size = self._store.info(self._path).get("size")
        if size not in (None, self._written):
            raise ConnectionError(f"the server has {size:,} of its {self._written:,} bytes")

    def _replace(self) -> None:
        store, target = self._store, self._place.path
        if self._has_tried_rename and not store.exists(self._path):
            return self._remove_aside()  # The last attempt took effect, and only its answer was lost.
        if self._is_folder(target):  # A rename would put the file inside.
            raise IsADirectoryError(errno.EISDIR, "it is a folder")
        self._has_tried_rename = True
        if not store.has_rename:  # fsspec's own `mv` does the same, but takes "a[1].pt" for a pattern.
            store.system.cp_file(self._path, target)
            return store.remove_file(self._path)
        if not self._renames(store.system.mv, self._path, target) and not self._renames(
            store.overwrite_by_rename, self._path, target
        ):
            self._replace_in_two_steps(target)
        return self._remove_aside()

    def _replace_in_two_steps(self, target: str) -> None:
        aside = target + ASIDE_SUFFIX
        try:
            if self._store.exists(target):
                self._remove_aside()
                self._rename(target, aside)
            return self._rename(self._path, target)
        except Exception as error:
            failure = error
        # In the handler, the failure would count among the causes of whatever these requests raise.
        with contextlib.suppress(Exception):
            if not self._store.exists(target):
                self._store.system.mv(aside, target)
        raise failure

    def _is_folder(self, path: str) -> bool:
        try:
            return self._store.info(path).get("type") == "directory"
        except FileNotFoundError:
            return False

    def _rename(self, source: str, target: str) -> None:
        self._store.system.mv(source, target)
        if self._store.exists(source):
            raise OSError(errno.EIO, "the server did not rename the file")

    def _renames(self, rename: Callable[[str, str], None], source: str, target: str) -> bool:
        try:
            rename(source, target)
        except Exception as error:
            if Failure(error).is_passing:
                raise
            return False  # If the cause is not the existing target, renaming in two steps reports it.
        return not self._store.exists(source)

    def _remove_aside(self) -> None:
        if self._store.has_rename:
            with contextlib.suppress(Exception):
                self._store.remove_file(self._place.path + ASIDE_SUFFIX)

    def _clean_up(self) -> None:
        if self._store.is_object and self._busy.locked():
            self._discard()  # The process may end before the part that is on its way has arrived.
        with self._busy:
            pass  # No request starts from now on.
        if self._stream is not None:
            self._store.start(self._discard).succeeds_within(CLEAN_UP_SECONDS)
        self._store.forget(self._place.path)

    def _discard(self) -> None:
        with contextlib.suppress(Exception):
            if self._store.is_object:
                self._stream.closed = (
                    True  # Closing, which its destructor does too, would complete the upload.
                )
                self._stream.discard()
            else:
                self._stream.close()
        if not self._store.is_object:
            self._store.remove_file(self._path)


class _BrokenOff(Exception):
    pass


def upload_stream(place: Place, produce: Callable[[Callable[[memoryview], None]], object]) -> None:
    """Does for bytes that Python produces what the engine does for its own."""

    def write(block: memoryview) -> None:
        if not upload.write(bytes(block)):
            raise _BrokenOff

    backoff = Backoff()
    while True:
        with contextlib.closing(Upload(place, 0, backoff)) as upload, contextlib.suppress(_BrokenOff):
            produce(write)
            if upload.commit():
                return
