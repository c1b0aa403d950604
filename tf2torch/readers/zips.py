"""Zip files, with every way of failing turned into our own error."""

import struct
import zipfile
import zlib
from pathlib import Path

from tf2torch.common.errors import SourceError
from tf2torch.readers.storage import opened, read_exactly

# RuntimeError is how zipfile refuses an encrypted member, or a method that it lacks.
ZIP_FAULTS = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, OverflowError, struct.error)
_LOCAL_HEADER = struct.Struct("<4s22xHH")


def open_zip(path: Path) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(path)
    except (*ZIP_FAULTS, OSError):
        raise SourceError(f"{path} is cut off or corrupt: its zip directory cannot be read. Fetch it again.") from None


def data_offset(path: Path, member: zipfile.ZipInfo) -> int:
    """Where a member's bytes start in the file."""
    header, size = bytearray(_LOCAL_HEADER.size), path.stat().st_size
    if 0 <= member.header_offset < size:
        with opened(path) as file:
            read_exactly(file, member.header_offset, memoryview(header))
    magic, name_size, extra_size = _LOCAL_HEADER.unpack(header)
    offset: int = member.header_offset + len(header) + name_size + extra_size
    if magic != b"PK\x03\x04" or offset + member.compress_size > size:
        raise SourceError(f"{path} is corrupt: {member.filename} is not where its zip directory says. Fetch it again.")
    return offset
