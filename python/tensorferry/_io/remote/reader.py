"""Reads one version of a remote file for the engine's threads, and keeps what they may read again."""

import bisect
import contextlib
import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterator
from typing import IO, TYPE_CHECKING, NamedTuple

from tensorferry import _core
from tensorferry._io.latch import POLL_SECONDS
from tensorferry._io.remote.failures import Failure, Replaced, replaced_error
from tensorferry._io.remote.places import Place
from tensorferry._system import read_at, write_at

if TYPE_CHECKING:
    from tensorferry._io.remote.stores import Info

_SMALL_READ = 2**20
"""Opening reads headers in pieces up to this size, and often the same ones again."""
_MEMORY_BYTES = 2**24
_WORTH_A_REQUEST = 2**15


class Shelf:
    """Holds a session's fetched bytes: small reads in memory, and on request any in a temporary file."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._in_memory = self._in_file = 0
        self._file: IO[bytes] | None = None

    def put(self, data: bytes, *, at_any_size: bool) -> bytes | int | None:
        """Returns what `get` takes, or None if there is no room and the bytes have to be fetched again."""
        with self._lock:
            if (at_any_size or len(data) <= _SMALL_READ) and self._in_memory + len(data) <= _MEMORY_BYTES:
                self._in_memory += len(data)
                return data
            position = self._in_file
            with contextlib.suppress(OSError):
                # At least half of the room is left to others.
                if at_any_size and position + len(data) < shutil.disk_usage(tempfile.gettempdir()).free:
                    if self._file is None:
                        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                        weakref.finalize(self, self._file.close).atexit = False  # A save may still read it.
                    if write_at(self._file.fileno(), data, position) == len(data):
                        self._in_file += len(data)
                        return position
            return None

    def get(self, kept: bytes | int, start: int, end: int) -> bytes:
        if isinstance(kept, bytes):
            return kept[start:end]
        assert self._file is not None
        return read_at(self._file.fileno(), end - start, kept + start)


class _Piece(NamedTuple):
    start: int
    end: int
    kept: bytes | int


class Reader:
    """If the file's requests cannot be tied to a version, `require_version` has to be called after them.

    A `lasting` reader does that after each read. With `read_twice`, all of a zip file is kept.
    """

    def __init__(self, place: Place, info: "Info", shelf: Shelf, *, lasting: bool, read_twice: bool) -> None:
        self._place, self._info, self._shelf = place, info, shelf
        self._lasting, self._read_twice, self._keeps_all = lasting, read_twice, False
        self._lock = threading.Lock()
        self._pieces: list[_Piece] = []  # These are sorted, and do not overlap.
        self._wanted: list[tuple[int, int]] = []  # The ranges given to `keep`, in order.
        self._underway: set[tuple[int, int]] = set()
        self._arrival = threading.Condition()
        with self._reporting():
            self._ranges = place.attempt(lambda: place.store.ranges(place.path, info))
        self.size = self._ranges.size

    def __call__(self, offset: int, buffer: memoryview) -> None:
        end = offset + len(buffer)
        with self._alone_in(offset, end) if self._is_wanted(offset, end) else contextlib.nullcontext():
            pieces = self._pieces_within(offset, end)
            for start, stop in _gaps(pieces, offset, end, _WORTH_A_REQUEST):
                buffer[start - offset : stop - offset] = data = self._fetch(start, stop)
                self._keep(start, data)
        for piece in pieces:
            start, stop = max(piece.start, offset), min(piece.end, end)
            data = self._shelf.get(piece.kept, start - piece.start, stop - piece.start)
            buffer[start - offset : stop - offset] = data
        if self._lasting:
            self.require_version()

    def keep(self, offset: int, size: int) -> None:
        """Keeps whatever is fetched of this range from now on, since the engine will read it again."""
        with self._lock:
            bisect.insort(self._wanted, (offset, offset + size))

    def require_version(self) -> None:
        if not self._ranges.is_pinned:
            with self._reporting():
                self._place.attempt(self._compare_versions)

    def _compare_versions(self) -> None:
        self._place.store.require_version(self._place.path, self._info)

    def _fetch(self, start: int, end: int) -> bytes:
        def fetch() -> bytes:
            data = self._ranges.fetch(start, end)
            if len(data) == end - start:
                return data
            self._compare_versions()
            raise ConnectionError(f"it gave {len(data):,} bytes where {end - start:,} were asked for")

        with self._reporting():
            return self._place.attempt(fetch)

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        """The file was there, so a job must not now take it for one that has never been written."""
        with self._place.reporting("read"):
            try:
                yield
            except Failure as failure:
                is_other = isinstance(failure.error, Replaced) or failure.status in (412, 416)
                if is_other or failure.is_missing(self._place.path):
                    raise replaced_error(self._place.name) from None
                raise

    def _is_wanted(self, start: int, end: int) -> bool:
        with self._lock:
            before = bisect.bisect_left(self._wanted, (end, 0))
            return before > 0 and self._wanted[before - 1][1] > start

    @contextlib.contextmanager
    def _alone_in(self, start: int, end: int) -> Iterator[None]:
        """Waits for the threads that are fetching parts of this range, whose bytes can then be reused."""
        try:
            with self._arrival:
                while any(low < end and start < high for low, high in self._underway):
                    self._arrival.wait(POLL_SECONDS)
                    _core.check_cancelled()
                self._underway.add((start, end))
            yield
        finally:
            with self._arrival:
                self._underway.discard((start, end))
                self._arrival.notify_all()

    def _pieces_within(self, start: int, end: int) -> list[_Piece]:
        with self._lock:
            return self._pieces[self._overlapping(start, end)]

    def _overlapping(self, start: int, end: int) -> slice:
        return slice(
            bisect.bisect_left(self._pieces, start + 1, key=lambda piece: piece.end),
            bisect.bisect_left(self._pieces, end, key=lambda piece: piece.start),
        )

    def _keep(self, offset: int, data: bytes) -> None:
        self._keeps_all |= self._read_twice and offset == 0 and data.startswith(b"PK")
        is_wanted = self._is_wanted(offset, offset + len(data))
        kept = self._shelf.put(data, at_any_size=self._keeps_all or is_wanted)
        if kept is None:
            return
        with self._lock:
            end = offset + len(data)
            for start, stop in list(_gaps(self._pieces[self._overlapping(offset, end)], offset, end, 0)):
                skipped = start - offset
                part = kept[skipped : stop - offset] if isinstance(kept, bytes) else kept + skipped
                self._pieces.insert(self._overlapping(start, stop).start, _Piece(start, stop, part))


def _gaps(pieces: list[_Piece], start: int, end: int, bridged: int) -> list[tuple[int, int]]:
    """Returns what `pieces` leave of a range. Gaps that are less than `bridged` apart become one."""
    gaps: list[tuple[int, int]] = []
    for low, high in zip([start, *(p.end for p in pieces)], [*(p.start for p in pieces), end], strict=True):
        if low >= high:
            continue
        if gaps and low - gaps[-1][1] < min(bridged, (high - gaps[-1][0]) // 16):
            low = gaps.pop()[0]
        gaps.append((low, high))
    return gaps
