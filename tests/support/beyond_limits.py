"""Inputs just beyond each limit of docs/safety.md, and ones that declare sizes that they do not have.

Each function writes one to a path. bench/suites/limits.py times the same inputs.
"""

import gzip
import struct
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path

MIB, GIB = 2**20, 2**30
START = b"\x80\x02"
STORAGE = b"(Vstorage\nctorch\nByteStorage\nV0\nVcpu\nK\x01tQ"

Writer = Callable[[Path], object]


def _plain(*parts: tuple[bytes, int]) -> Writer:
    return lambda path: path.write_bytes(b"".join(part * count for part, count in parts))


def _repeated(start: bytes, unit: bytes, count: int, end: bytes) -> Writer:
    def write(path: Path) -> None:
        block = unit * (count // 100)
        with path.open("wb") as file:
            file.writelines([start, *[block] * 100, end])

    return write


def _gzipped(unit: bytes, size: int) -> Writer:
    def write(path: Path) -> None:
        path.write_bytes(gzip.compress(START + unit * (size // len(unit)) + b"N."))

    return write


def _zipped(body: bytes) -> Writer:
    def write(path: Path) -> None:
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("a/data.pkl", START + body + b".")
            archive.writestr("a/data/0", b"\0")

    return write


def _tensor(offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> bytes:
    def numbers(*values: int) -> bytes:
        return b"".join(b"L%d\n" % value for value in values)

    view = numbers(offset) + b"(" + numbers(*shape) + b"t(" + numbers(*strides) + b"t"
    return b"ctorch._utils\n_rebuild_tensor\n(" + STORAGE + view + b"tR"


def _archive(name: bytes, stored: bytes, size: int) -> bytes:
    """Of one deflated record, with no checksum."""
    local = struct.pack("<4s22xHH", b"PK\3\4", len(name), 0) + name + stored
    wide = struct.pack("<HHQ", 1, 8, size)
    entry = struct.pack("<4s6xH8xIIHH14x", b"PK\1\2", 8, len(stored), 2**32 - 1, len(name), len(wide))
    entry += name + wide
    return local + entry + struct.pack("<4s4xHHII2x", b"PK\5\6", 1, 1, len(entry), len(local))


def _inflating(unit: bytes, size: int, lead: bytes = b"") -> Writer:
    """A small archive whose pickle repeats `unit` for about `size` bytes."""

    def deflated(data: bytes, ending: int = zlib.Z_FULL_FLUSH) -> bytes:
        deflater = zlib.compressobj(wbits=-15)
        return deflater.compress(data) + deflater.flush(ending)

    def write(path: Path) -> None:
        block = unit * (MIB // len(unit))
        count = size // len(block)
        stored = deflated(START + lead) + deflated(block) * count + deflated(b"N.", zlib.Z_FINISH)
        path.write_bytes(_archive(b"a/data.pkl", stored, len(lead) + len(block) * count + 4))

    return write


def _with_holes(*parts: bytes | int) -> Writer:
    """A number stands for that many zeros, which take no room on the disk."""

    def write(path: Path) -> None:
        with path.open("wb") as file:
            for part in parts:
                file.seek(part, 1) if isinstance(part, int) else file.write(part)
            file.truncate()

    return write


def _program(name: str, *parts: tuple[bytes, int]) -> Writer:
    """A program of either kind with one record of code. Its name tells which kind."""

    def write(path: Path) -> None:
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for other in ("data.pkl", "constants.pkl") if name.endswith(".py") else ("archive_format",):
                archive.writestr(f"a/{other}", START + b").")
            with archive.open(f"a/{name}", "w") as record:
                for part, count in parts:
                    record.write(part * count)

    return write


def _safetensors(header: bytes) -> Writer:
    return _plain((struct.pack("<Q", len(header)) + header, 1))


def _zip_end(count: int, size: int) -> bytes:
    """Of an archive whose directory starts at byte 4."""
    wide = struct.pack("<4sQ12xQQQQ", b"PK\6\6", 44, count, count, size, 4)
    return wide + struct.pack("<4s4xQI", b"PK\6\7", 4 + size, 1) + b"PK\5\6" + bytes(18)


_LONG_KEY = b"}X" + struct.pack("<I", MIB) + b"k" * MIB

BEYOND_LIMITS: dict[str, Writer] = {
    "one huge string": _with_holes(START + b"\x8d" + struct.pack("<Q", 4 * GIB), 4 * GIB, b"."),
    "many strings, deflated": _inflating(b"X" + struct.pack("<I", MIB - 5) + bytes(MIB - 5), 3 * GIB),
    "pickle that inflates too far": _inflating(b"N0", 3 * GIB),
    "opcodes": _repeated(START + b"](", b"N", 1_000_000_000, b"e."),
    "opcodes, deflated": _inflating(b"N0", 2 * GIB - MIB),
    "opcodes, gzipped": _gzipped(b"N0", 105 * MIB),
    "values, deflated": _inflating(b"]", 2 * GIB - MIB),
    "paths, deflated": _inflating(b"h\0h\1R", 2 * GIB - MIB, b"cm\nC\nq\0N\x85q\1"),
    "strings copied from one": _plain(
        (START + b"cbuiltins\nbytearray\nq\0" + b"B\xff\3\0\0" + bytes(1023) + b"\x85q\1", 1),
        (b"h\0h\1R", 2049),
        (b".", 1),
    ),
    "nesting": _plain((START + b"N", 1), (b"\x85", 10_001), (b".", 1)),
    "nested class": _plain((START + b"cm\n" + b"A." * 17 + b"B\n.", 1)),
    "length of paths": _zipped(_LONG_KEY + b"](" + _tensor(0, (), ()) + b"2" * 1024 + b"es"),
    "dimensions": _zipped(_tensor(0, (1,) * 129, (1,) * 129)),
    "zip records": _with_holes(b"PK\3\4", 2_300_000_046, _zip_end(50_000_001, 2_300_000_046)),
    "inflated size": lambda path: path.write_bytes(_archive(b"a/data/0", bytes(255 * MIB), 256 * GIB + 1)),
    "safetensors header": _with_holes(struct.pack("<Q", 100_000_001) + b"{", 100_000_000),
    "index": _with_holes(b"{" + b" " * 600, 100_000_000),
    "code": _program("code/m.py", *[(b" ", MIB)] * 513),
    "nesting of code": _program("code/m.py", (b"(", 1001)),
    "devices in code": _program("code/m.py", (b'torch.device("cpu")\n', 1_000_001)),
    "nesting of a graph": _program("models/m.json", (b"[", 1001)),
    "nesting of an index": _plain((b'{"a":', 1), (b"[", 10_001)),
}

FALSE_SIZES: dict[str, Writer] = {
    "string": _plain((START + b"\x8e" + struct.pack("<Q", GIB) + b".", 1)),
    "string of 2^63": _plain((START + b"\x8e" + struct.pack("<Q", 2**63) + b".", 1)),
    "memo slot": _plain((START + b"Nr\xff\xff\xff\x7fj\xfe\xff\xff\x7f.", 1)),
    "storage": _zipped(STORAGE.replace(b"K\x01", b"L%d\n" % 2**40)),
    "storage of 2^63": _zipped(STORAGE.replace(b"Byte", b"Long").replace(b"K\x01", b"L%d\n" % 2**61)),
    "shape that wraps": _zipped(_tensor(0, (2**32, 2**32), (0, 0))),
    "stride that wraps": _zipped(_tensor(0, (5,), (2**62,))),
    "offset that wraps": _zipped(_tensor(2**63 - 1, (2,), (1,))),
    "negative stride": _zipped(_tensor(0, (2,), (-1,))),
    "inflated pickle": lambda path: path.write_bytes(_archive(b"a/data.pkl", b"\3\0", GIB)),
    "inflated pickle, padded": lambda path: path.write_bytes(_archive(b"a/data.pkl", bytes(2 * MIB), GIB)),
    "zip directory": _plain((b"PK\3\4" + _zip_end(1, GIB), 1)),
    "safetensors header": _plain((struct.pack("<Q", 99_000_000) + b"{}", 1)),
    "safetensors shape": _safetensors(
        b'{"a":{"dtype":"U8","shape":[4294967296,4294967296],"data_offsets":[0,0]}}'
    ),
    "safetensors data": _safetensors(
        b'{"a":{"dtype":"U8","shape":[1099511627776],"data_offsets":[0,1099511627776]}}'
    ),
}
