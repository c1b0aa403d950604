"""The part of a file that holds a pickle or an array: all of a plain file, or a zip's member."""

from __future__ import annotations

import shutil
import tempfile
import threading
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Protocol

from fastcrc.crc32 import iso_hdlc as crc32

from tf2torch.common.dtypes import DTYPES
from tf2torch.common.errors import SourceError
from tf2torch.readers.storage import RawStorage
from tf2torch.readers.zips import ZIP_FAULTS, data_offset


class Region(Protocol):
    size: int

    def place(self) -> tuple[Path, int]:
        """The file and the offset at which the bytes lie, checked and uncompressed."""


class WholeFile:
    def __init__(self, path: Path) -> None:
        self._path, self.size = path.absolute(), path.stat().st_size

    def place(self) -> tuple[Path, int]:
        return self._path, 0


class Zip:
    """An open zip whose members are read where they lie, or from a temporary copy if they are compressed."""

    def __init__(self, path: Path, archive: zipfile.ZipFile, stack: ExitStack) -> None:
        self.path, self.archive, self._stack = path.absolute(), archive, stack
        self._lock = threading.Lock()
        self._folder: str | None = None

    def open(self, member: zipfile.ZipInfo) -> IO[bytes]:
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            # zipfile bounds how much one read expands only for deflate.
            raise SourceError(f"{self.path}: {member.filename} is neither stored nor deflated. Unzip it yourself.")
        data_offset(self.path, member)  # checks that it lies within the file
        with self._lock:
            return self.archive.open(member)

    def inflate(self, member: zipfile.ZipInfo) -> Path:
        try:
            with self._lock:
                if self._folder is None:
                    self._folder = self._stack.enter_context(tempfile.TemporaryDirectory(prefix="tf2torch-"))
            with self.open(member) as source, tempfile.NamedTemporaryFile(dir=self._folder, delete=False) as copy:
                shutil.copyfileobj(source, copy, 1 << 20)  # checks the CRC
        except ZIP_FAULTS as error:
            raise SourceError(f"{self.path} is corrupt ({error}). Fetch it again.") from None
        except OSError as error:
            raise SourceError(
                f"cannot unpack {member.filename}: {error.strerror or error}. Set TMPDIR to a folder with enough room."
            ) from None
        return Path(copy.name)


class Member:
    """Checked, and unpacked if need be, when its bytes are first needed."""

    def __init__(self, holder: Zip, member: zipfile.ZipInfo, has_crc: bool = True) -> None:
        self._holder, self._member, self._has_crc = holder, member, has_crc
        self._lock = threading.Lock()
        self._place: tuple[Path, int] | None = None
        self.size = member.file_size

    def place(self) -> tuple[Path, int]:
        with self._lock:
            if self._place is None:
                is_stored = self._member.compress_type == zipfile.ZIP_STORED
                self._place = self._check() if is_stored else (self._holder.inflate(self._member), 0)
            return self._place

    def _check(self) -> tuple[Path, int]:
        path = self._holder.path
        offset = data_offset(path, self._member)
        if self._has_crc:
            RawStorage(path, offset, (self.size,), DTYPES["uint8"], (crc32, self._member.CRC)).verify()
        return path, offset


@contextmanager
def reading(region: Region) -> Iterator[tuple[IO[bytes], int]]:
    """The region's file, at the region's start, and the offset at which the region ends."""
    path, start = region.place()
    with path.open("rb") as file:
        file.seek(start)
        yield file, min(start + region.size, path.stat().st_size)
