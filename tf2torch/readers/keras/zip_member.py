"""Read a zip's HDF5 member where it lies, or from a temporary copy if it is compressed."""

import shutil
import struct
import tempfile
import threading
import zipfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from fastcrc.crc32 import iso_hdlc as crc32

from tf2torch.checkpoint import Storage
from tf2torch.common.boxes import Box
from tf2torch.common.dtypes import DTYPES, Array
from tf2torch.readers.guards import check_expansion
from tf2torch.readers.keras.faults import corrupt, cut_off
from tf2torch.readers.keras.hdf5 import Contents, scan
from tf2torch.readers.keras.window import Region
from tf2torch.readers.storage import RawStorage

_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and of the extra field


def open_member(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> zipfile.ZipExtFile:
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        # zipfile bounds how much one read expands only for deflate.
        raise corrupt(path, f"{member.filename} is neither stored nor deflated; if it is sound, unzip it instead")
    check_expansion(str(path), min(member.compress_size, path.stat().st_size), member.file_size)
    opened = archive.open(member)
    assert isinstance(opened, zipfile.ZipExtFile)
    return opened


def scan_member(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo, stack: ExitStack) -> Contents:
    with open_member(path, archive, member) as source:  # opening it checks its local header
        if member.compress_type != zipfile.ZIP_STORED:
            copy = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tf2torch-"))) / "weights.h5"
            with copy.open("wb") as target:
                shutil.copyfileobj(source, target, 1 << 20)  # checks the CRC
            return scan(Region(copy, 0, copy.stat().st_size, str(path)), stack)

    with path.open("rb") as file:
        file.seek(member.header_offset)
        start = member.header_offset + _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size)))
    if start + member.file_size > path.stat().st_size:
        raise cut_off(path)
    contents = scan(Region(path.absolute(), start, member.file_size, str(path)), stack)
    check = _OnceCheck(RawStorage(path.absolute(), start, (member.file_size,), DTYPES["uint8"], (crc32, member.CRC)))
    for tensor in contents.tensors.values():
        tensor.storage = _CheckedStorage(tensor.storage, check)
    return contents


class _OnceCheck:
    """HDF5 has no checksums, so the first read of any tensor checks the CRC of the whole member."""

    def __init__(self, member: Storage) -> None:
        self._member = member
        self._lock = threading.Lock()
        self._passed = False

    def __call__(self) -> None:
        with self._lock:
            if not self._passed:
                self._member.verify()
                self._passed = True


@dataclass(slots=True)
class _CheckedStorage:
    inner: Storage
    check: _OnceCheck

    def read(self, box: Box, out: Array) -> None:
        self.check()
        self.inner.read(box, out)

    def verify(self) -> None:
        self.check()
        self.inner.verify()
