"""Does to torch zip files what ordinary tools and accidents do, with Python's own zipfile."""

import io
import struct
import tarfile
import zipfile
from pathlib import Path


def records(file):
    """Each record's content, by its name below the root folder."""
    with zipfile.ZipFile(file) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def write_zip(file, contents, *, folder="archive/", compression=zipfile.ZIP_STORED, zip64=False):
    with zipfile.ZipFile(file, "w", compression) as archive:
        for name, content in contents.items():
            with archive.open(folder + name, "w", force_zip64=zip64) as record:
                record.write(content)
    return file


def write_tar(file, contents, mode="w", dialect=tarfile.PAX_FORMAT):
    with tarfile.open(file, mode, format=dialect) as archive:
        for name, content in contents.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return file


def payload_offsets(file):
    """Where each record's bytes start, by its name below the root folder. Only local headers tell."""
    offsets = {}
    with zipfile.ZipFile(file) as archive, open(file, "rb") as raw:
        for info in archive.infolist():
            raw.seek(info.header_offset + 26)
            name_and_extra = sum(struct.unpack("<HH", raw.read(4)))
            offsets[info.filename.partition("/")[2]] = raw.tell() + name_and_extra
    return offsets


def flip_bit(file, record, offset=0):
    content = bytearray(Path(file).read_bytes())
    content[payload_offsets(file)[record] + offset] ^= 1
    Path(file).write_bytes(content)
