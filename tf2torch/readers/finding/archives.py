"""Downloads as they come: tar, zip, and single files compressed with gzip, bzip2 or xz."""

from __future__ import annotations

import bz2
import gzip
import io
import lzma
import os
import posixpath
import shutil
import stat
import tarfile
import zlib
from contextvars import ContextVar
from itertools import islice
from pathlib import Path
from typing import IO, Any

from tf2torch.checkpoint import Checkpoint
from tf2torch.common.errors import SourceError
from tf2torch.readers.finding.locate import open_local
from tf2torch.readers.finding.staging import open_staged
from tf2torch.readers.guards import check_expansion, inside
from tf2torch.readers.snapshot import changed_error, stamp
from tf2torch.readers.zips import ZIP_FAULTS, open_zip

MAX_MEMBERS = 100_000
MAX_NESTING = 3
_MAX_FOLDER_DEPTH = 64
_MANY_MEMBERS = 1000
_DECOMPRESSORS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZ": bz2.open, b"\xfd7": lzma.open}

_outer_sizes: ContextVar[tuple[int, ...]] = ContextVar("outer_sizes", default=())


def open_archive(path: Path, member: str = ".") -> Checkpoint:
    sizes = (*_outer_sizes.get(), path.stat().st_size)
    if len(sizes) > MAX_NESTING:
        raise SourceError(f"{path} lies inside {MAX_NESTING} archives already. Unpack it yourself.")

    def unpack_and_open(folder: Path) -> Checkpoint:
        _Unpacker(path, folder, packed=sizes[0]).run()  # expansion counts from the outermost archive
        token = _outer_sizes.set(sizes)
        try:
            return open_local(str(folder if member == "." else inside(folder, member)))
        finally:
            _outer_sizes.reset(token)

    checkpoint = open_staged(str(path), unpack_and_open)
    checkpoint.files = [path]
    return checkpoint


class _Unpacker:
    """Writes regular files only, so that no member can lead a later one out of the folder."""

    def __init__(self, path: Path, folder: Path, packed: int) -> None:
        self._path, self._folder, self._packed = path, folder, packed
        self._claimed = 0
        self._links: list[tuple[Path, Path]] = []

    def run(self) -> None:
        before = stamp(self._path.stat())
        try:
            self._unpack()
        finally:
            if stamp(self._path.stat()) != before:
                raise changed_error(self._path)

    def _unpack(self) -> None:
        with self._path.open("rb") as file:
            magic = file.read(2)
        try:
            if magic == b"PK":
                self._unzip()
            else:
                self._unpack_stream(_DECOMPRESSORS.get(magic, open))
        except (*ZIP_FAULTS, tarfile.TarError, lzma.LZMAError, zlib.error, RecursionError, OSError) as error:
            if isinstance(error, OSError) and error.errno:
                raise
            raise SourceError(f"{self._path} is cut off or corrupt ({error}). Fetch it again.") from None
        for link, target in self._links:
            if target.is_file() and not link.exists():
                os.link(target, link)

    def _unzip(self) -> None:
        with open_zip(self._path) as archive:
            members = [member for member in archive.infolist() if not member.is_dir()]
            self._check_count(len(members))
            places = [self._admit(member.filename, member.file_size) for member in members]
            for member, place in zip(members, places, strict=True):
                with archive.open(member) as content:
                    if stat.S_ISLNK(member.external_attr >> 16):
                        self._link(place, member.filename, os.fsdecode(content.read(4096)), relative=True)
                    else:
                        self._write(content, place)

    def _unpack_stream(self, decompress: Any) -> None:
        with decompress(self._path, "rb") as raw:
            is_tar = raw.read(262)[257:] == b"ustar"
            raw.seek(0)
            stream = self._metered(raw)
            if not is_tar:
                self._write(stream, self._admit(self._path.stem.lstrip(".") or "content", 0))
                return
            with _open_tar(stream) as archive:
                for number, member in enumerate(archive):
                    if number == _MANY_MEMBERS:
                        self._count_headers(decompress)
                    if member.isdir():
                        continue
                    place = self._admit(member.name, member.size)
                    if member.issym() or member.islnk():
                        self._link(place, member.name, member.linkname, relative=member.issym())
                    elif member.isfile() and (content := archive.extractfile(member)):
                        self._write(content, place)
                self._require_end(archive.fileobj)

    def _require_end(self, rest: Any) -> None:
        """tarfile stops at one block of zeros, but a tar ends with two, and no member follows them."""
        if any(rest.read(tarfile.BLOCKSIZE)):
            raise tarfile.ReadError("one of its headers is blank")
        while block := rest.read(tarfile.BLOCKSIZE):  # this also reaches the compressor's checksum
            if block[257:262] == b"ustar":
                raise tarfile.ReadError("members follow its end marker")

    def _count_headers(self, decompress: Any) -> None:
        """A second pass over a tar is far quicker than writing a great many files and then refusing them."""
        with decompress(self._path, "rb") as raw, _open_tar(self._metered(raw)) as archive:
            self._check_count(sum(1 for _ in islice(archive, MAX_MEMBERS + 1)))

    def _metered(self, raw: Any) -> IO[bytes]:
        return io.BufferedReader(_Metered(raw, self._path, self._packed), 1 << 20)

    def _check_count(self, members: int) -> None:
        if members > MAX_MEMBERS:
            raise SourceError(f"{self._path} has more than {MAX_MEMBERS:,} members. Unpack it yourself.")

    def _admit(self, name: str, size: int) -> Path:
        self._claimed += max(size, 0)
        check_expansion(str(self._path), self._packed, self._claimed)
        place = inside(self._folder, name.replace("\\", "/"))
        if len(place.parts) > len(self._folder.parts) + _MAX_FOLDER_DEPTH:
            raise SourceError(f"{self._path} nests folders more than {_MAX_FOLDER_DEPTH} deep.")
        return place

    def _link(self, place: Path, name: str, target: str, relative: bool) -> None:
        resolved = posixpath.normpath(posixpath.join(posixpath.dirname(name) if relative else "", target))
        place.parent.mkdir(parents=True, exist_ok=True)
        self._links.append((place, inside(self._folder, resolved) if resolved != "." else self._folder))

    def _write(self, content: IO[bytes], place: Path) -> None:
        try:
            place.parent.mkdir(parents=True, exist_ok=True)
            with place.open("wb") as file:
                shutil.copyfileobj(content, file, 1 << 20)
        except (FileExistsError, NotADirectoryError, IsADirectoryError):
            raise SourceError(f"{self._path} is corrupt: {place} is both a file and a folder.") from None


def _open_tar(stream: IO[bytes]) -> tarfile.TarFile:
    return tarfile.open(fileobj=stream, mode="r|", bufsize=1 << 16, tarinfo=_StrictHeader)


class _StrictHeader(tarfile.TarInfo):
    """tarfile takes a damaged or missing header for the archive's end, which would hide the later members."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.EOFHeaderError:  # type: ignore[attr-defined]
            raise
        except tarfile.HeaderError as error:
            raise tarfile.ReadError(f"{error} at byte {archive.offset:,}") from None


class _Metered(io.RawIOBase):
    """A compressed stream does not say how long it is, so count."""

    def __init__(self, stream: Any, path: Path, packed: int) -> None:
        self._stream, self._path, self._packed, self._done = stream, path, packed, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        done: int = self._stream.readinto(buffer)
        self._done += done
        check_expansion(str(self._path), self._packed, self._done)
        return done
