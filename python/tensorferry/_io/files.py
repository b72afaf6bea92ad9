"""Lets the engine read and write paths, URLs and file objects."""

import contextlib
import dataclasses
import errno
import io
import os
import shutil
import stat
import threading
from collections.abc import Callable, Iterator
from typing import IO, TYPE_CHECKING, Any, TypeAlias, TypeGuard

from tensorferry import _core
from tensorferry._errors import DamagedFileError, Error, warn
from tensorferry._io.remote import RemoteFile, url_text
from tensorferry._system import possible_descriptors, system_handle

if TYPE_CHECKING:
    from tensorferry._reports import DeviceReport, SaveReport

Path: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]
File: TypeAlias = Path | IO[bytes] | io.IOBase
Resolved: TypeAlias = File | RemoteFile


def is_path(f: Resolved) -> TypeGuard[Path]:
    return isinstance(f, str | bytes | os.PathLike)


def resolved(f: Resolved) -> Resolved:
    """Turns a URL into a `RemoteFile`, but a `file://` URL into its local path."""
    if (url := url_text(f)) is None:
        return f
    if (path := _core.file_url_path(os.fsencode(url))) is not None:
        return os.fsdecode(path)
    return RemoteFile(url, dict(getattr(f, "storage_options", {})))


def anchored(f: Resolved) -> Resolved:
    """Returns a name for the file that stays right when the working directory changes."""
    f = resolved(f)
    return os.path.join(os.getcwdb(), os.fsencode(f)) if is_path(f) and not os.path.isabs(f) else f


def display_name(f: Resolved) -> bytes:
    f = resolved(f)
    return os.fsencode(f) if is_path(f) else _name(f)


@contextlib.contextmanager
def opened(file: File, *, lasting: bool = False, read_twice: bool = False) -> Iterator[_core.Document]:
    """Opens a checkpoint. A file object is read from its position on, and left at the checkpoint's end.

    A `lasting` document may go on being read after the block. With `read_twice`, a zip file at a URL is kept
    in a temporary file, so that it can be verified and then read for the price of one download.
    """
    f = resolved(file)
    if isinstance(f, RemoteFile):
        with f.opened(lasting=lasting, read_twice=read_twice) as document:
            yield _emit_warnings(document)
        return
    if is_path(f):
        yield _emit_warnings(_core.open_path(_encoded(f)))
        return
    stream: Any = _binary(f, "read")
    if not _is_seekable(stream):
        yield _emit_warnings(_core.open_bytes(stream.read(), 0, _name(stream)))
        return
    start = end = stream.tell()
    try:
        stream.seek(0, os.SEEK_END)
        size = stream.tell()
        if 0 < size <= start:
            raise _AtEndError(
                f"{os.fsdecode(_name(stream))} is at its end.", remedy="To read it again, call seek(0) first."
            )
        document = _open_seekable(stream, start)
        warn(document.own_warnings())
        yield document  # What else the stream holds is left for the next call.
        end = start + document.end
    finally:
        stream.seek(end)


@contextlib.contextmanager
def local_file(file: File) -> Iterator[File]:
    """Yields what PyTorch can open in place of a URL, which it would take for the path of a missing file."""
    f = resolved(file)
    with f.downloaded() if isinstance(f, RemoteFile) else contextlib.nullcontext(f) as local:
        yield local


def _emit_warnings(document: _core.Document) -> _core.Document:
    warn(document.warnings())
    return document


@contextlib.contextmanager
def new_warnings(document: _core.Document) -> Iterator[None]:
    """Emits the warnings that the block adds to the document, as reading the rest of a folder can."""
    known = set(document.warnings())
    yield
    warn(warning for warning in document.warnings() if warning not in known)


def check_output(file: File) -> None:
    f = resolved(file)
    if is_path(f):
        _encoded(f)
    elif not isinstance(f, RemoteFile):
        _binary(f, "write")


def write_document(
    document: _core.Document, f: Resolved, *, durable: bool, dry_run: bool = False, **options: Any
) -> "SaveReport":
    """Saves to any kind of file and warns of what the report holds. `options` go to the engine's `save`."""
    f = resolved(f)

    def save(name: bytes, write: Callable[[memoryview], None] | None = None) -> "SaveReport":
        return document.save(name, write, durable=durable, dry_run=dry_run, **options)

    descriptor = _regular_file(f)
    if descriptor is not None:
        document.refuse_own_input(system_handle(descriptor))
    if is_path(f):
        report = save(_encoded(f))
    elif isinstance(f, RemoteFile):
        report = document.save(
            os.fsencode(f.name), durable=durable, dry_run=dry_run, urls=f.session(), **options
        )
        report = report if report.shards else dataclasses.replace(report, path=None)
    elif dry_run:
        report = save(_name(f), lambda block: None)
        report.warnings.append(f"A dry run does not check that {os.fsdecode(_name(f))} can be written.")
    else:
        stream: Any = f
        report = save(_name(stream), lambda block: _write_all(stream, block))
        if hasattr(stream, "flush"):
            stream.flush()
        if durable:
            make_durable(stream)
    warn(report.warnings)
    return report


def write_page(document: _core.Document, file: File) -> "DeviceReport":
    """Saves the document's HTML page to a path or a URL."""
    f = resolved(file)
    if isinstance(f, RemoteFile):
        return document.save_html(os.fsencode(f.name), f.session())
    if not is_path(f):
        raise TypeError("save_html takes a path or a URL. Write device_report().to_html() to a file object.")
    return document.save_html(_encoded(f))


@contextlib.contextmanager
def in_place_if_empty(file: File, *, only_if_open: bool = False) -> Iterator[File]:
    """Opens an empty file, which has nothing to lose. Whoever made it may read it through an open handle.

    That is how `tempfile.NamedTemporaryFile` is used, and its handle would not see a file that replaced it.
    With `only_if_open`, this process has to hold such a handle. It then ignores links like /dev/stdout.
    """
    f, status = resolved(file), None
    if is_path(f):
        with contextlib.suppress(OSError):
            status = os.stat(f, follow_symlinks=not only_if_open)
    if (
        not is_path(f)
        or status is None
        or not stat.S_ISREG(status.st_mode)
        or status.st_size > 0
        or (only_if_open and not _is_open_here(status))
    ):
        yield file
        return
    try:
        with open(f, "wb") as stream:
            yield stream
    except BaseException:
        os.truncate(f, 0)
        raise


def _is_open_here(status: os.stat_result) -> bool:
    with contextlib.suppress(OSError):
        for descriptor in possible_descriptors():
            with contextlib.suppress(OSError):  # It is not open.
                if os.path.samestat(os.fstat(descriptor), status):
                    return True
    return False


def make_durable(stream: object) -> None:
    """Waits for the disk if a flushed stream is a regular file."""
    if (descriptor := _regular_file(stream)) is not None:
        os.fsync(descriptor)


def make_folder_for(path: Path) -> None:
    f = resolved(path)
    if isinstance(f, RemoteFile):
        f.make_folder()
    elif is_path(f):
        os.makedirs(os.path.dirname(f) or ".", exist_ok=True)


def remove(f: Resolved) -> None:
    """Removes a file, a link or a folder, if it exists."""
    f = resolved(f)
    if isinstance(f, RemoteFile):
        f.remove()
    elif is_path(f):
        with contextlib.suppress(FileNotFoundError):
            if stat.S_ISDIR(os.lstat(f).st_mode):
                shutil.rmtree(f)
            else:
                os.remove(f)


def _encoded(path: Path) -> bytes:
    encoded = os.fsencode(path)
    if b"\0" in encoded:
        raise ValueError(
            "A file name cannot hold a null byte. To use bytes as a file, wrap them in io.BytesIO."
        )
    return encoded


class _AtEndError(Error, EOFError):
    """A loop that loads one save after another from a stream ends at PyTorch's EOFError."""


class _NotAFileError(TypeError, AttributeError):
    """PyTorch raises an AttributeError for this mistake."""


def _binary(f: object, method: str) -> object:
    if isinstance(f, io.TextIOBase):
        raise TypeError(f"{f!r} is open as text. Open it with mode '{method[0]}b'.")
    if not hasattr(f, method):
        raise _NotAFileError(f"Expected a path or a file object that can {method}, not {type(f).__name__}.")
    return f


def _name(stream: object) -> bytes:
    name = getattr(stream, "name", None)
    return os.fsencode(
        name if isinstance(name, str | bytes) and name else f"the {type(stream).__name__} object"
    )


def _is_seekable(stream: IO[bytes]) -> bool:
    return stream.seekable() if hasattr(stream, "seekable") else hasattr(stream, "seek")


def _regular_file(stream: object) -> int | None:
    """Returns the descriptor if the stream's bytes are those of the file, which a GzipFile's are not."""
    buffered = type(stream) in (io.BufferedReader, io.BufferedWriter, io.BufferedRandom)
    raw = getattr(stream, "raw", None) if buffered else stream
    return raw.fileno() if type(raw) is io.FileIO and stat.S_ISREG(os.fstat(raw.fileno()).st_mode) else None


def _open_seekable(stream: IO[bytes], start: int) -> _core.Document:
    if type(stream) is io.BytesIO:
        return _core.open_bytes(stream.getvalue(), start, _name(stream))
    stream.seek(0, os.SEEK_END)
    end = max(stream.tell(), start)
    if (descriptor := _regular_file(stream)) is not None and stream.readable():
        stream.flush()
        return _core.open_descriptor(system_handle(descriptor), start, end, _name(stream))
    return _core.open_callback(_RangeReader(stream, start), end - start, _name(stream))


class _RangeReader:
    """Lets the engine's threads read ranges of a stream. They take turns, since it has one position."""

    def __init__(self, stream: IO[bytes], start: int) -> None:
        self._stream, self._start, self._lock = stream, start, threading.Lock()

    def __call__(self, offset: int, buffer: memoryview) -> None:
        with self._lock:
            self._stream.seek(self._start + offset)
            done = 0
            while done < len(buffer):
                count = self._read_into(buffer[done : done + 2**24])
                if not count:
                    name = os.fsdecode(_name(self._stream))
                    raise DamagedFileError(
                        f"{name} shrank while it was read.", remedy="Try again once nothing writes to it."
                    )
                done += count

    def _read_into(self, buffer: memoryview) -> int:
        """Uses `readinto`, which spares a copy, unless the stream only inherits one that does not work."""
        with buffer:
            if (readinto := getattr(self._stream, "readinto", None)) is not None:
                with contextlib.suppress(NotImplementedError, io.UnsupportedOperation):
                    return readinto(buffer) or 0
            data = self._stream.read(len(buffer)) or b""
            buffer[: len(data)] = data
            return len(data)


def _write_all(stream: IO[bytes], block: memoryview) -> None:
    data = bytes(block)  # A writer may keep what it is given, and the block is about to be reused.
    while data:
        count: int | None = stream.write(data)
        if count == 0 or (count is None and isinstance(stream, io.RawIOBase)):
            raise OSError(errno.EAGAIN, f"{stream!r} takes no more data. Use a blocking stream.")
        data = b"" if count is None else data[count:]
