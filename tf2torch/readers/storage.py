"""Ways in which a tensor's values can be stored, shared by all formats.

No source is memory-mapped: a file that is cut while it is mapped kills the process with SIGBUS.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from io import FileIO
from math import prod
from pathlib import Path
from threading import Lock

from tf2torch.checkpoint import Storage, Tensor
from tf2torch.common import boxes
from tf2torch.common.boxes import Box, Shape
from tf2torch.common.crcs import Crc
from tf2torch.common.dtypes import DTYPES, Array, DType
from tf2torch.common.errors import SourceError
from tf2torch.common.handles import handle
from tf2torch.readers.snapshot import require_unchanged

_CHUNK = 512 * 1024  # small enough to be checksummed while it is still in the cache


@contextmanager
def opened(path: Path) -> Iterator[FileIO]:
    try:
        with handle(path) as file:
            try:
                yield file
            finally:  # a change also explains whatever else went wrong
                require_unchanged(path, file)
    except OSError as error:
        raise SourceError(f"cannot read {path}: {error.strerror}.") from None


def read_exactly(file: FileIO, offset: int, out: memoryview) -> None:
    file.seek(offset)
    while len(out):
        done = file.readinto(out)
        if not done:
            raise SourceError(f"{file.name} is cut off: it ends before the data does. Fetch it again.")
        out = out[done:]


def read_summed(file: FileIO, offset: int, out: memoryview, crc: Crc) -> int:
    """Fill `out`, and return its CRC."""
    total = 0
    for at in range(0, len(out), _CHUNK):
        chunk = out[at : at + _CHUNK]
        read_exactly(file, offset + at, chunk)
        total = crc(chunk, total)
    return total


def sum_range(file: FileIO, offset: int, size: int, crc: Crc, total: int = 0) -> int:
    """Carry a CRC on over part of a file, in bounded memory."""
    buffer = memoryview(bytearray(min(size, _CHUNK)))
    for at in range(0, size, _CHUNK):
        chunk = buffer[: size - at]
        read_exactly(file, offset + at, chunk)
        total = crc(chunk, total)
    return total


def checksum_error(path: Path) -> SourceError:
    return SourceError(f"checksum mismatch: {path} is corrupt. Fetch or copy it again.")


@dataclass(slots=True)
class RawStorage:
    """Row-major bytes at an offset in a file."""

    path: Path
    offset: int
    shape: Shape
    dtype: DType
    checksum: tuple[Crc, int] | None = None
    big_endian: bool = False

    def read(self, box: Box, out: Array) -> None:
        if not out.size:
            return
        raw = out.reshape(-1).view("u1").data
        with opened(self.path) as file:
            if self.checksum and out.shape == self.shape:
                if read_summed(file, self.offset, raw, self.checksum[0]) != self.checksum[1]:
                    raise checksum_error(self.path)
            else:
                length = boxes.run_length(self.shape, box) * out.itemsize
                for run, start in enumerate(boxes.run_starts(self.shape, box)):
                    offset = self.offset + start * out.itemsize
                    read_exactly(file, offset, raw[run * length : (run + 1) * length])
        if self.big_endian:
            word = out.itemsize // 2 if self.dtype.kind == "complex" else out.itemsize
            out.reshape(-1).view(f"u{word}").byteswap(inplace=True)

    def verify(self) -> None:
        if not self.checksum:
            return
        crc, expected = self.checksum
        with opened(self.path) as file:
            if sum_range(file, self.offset, prod(self.shape) * self.dtype.itemsize, crc) != expected:
                raise checksum_error(self.path)


@dataclass(slots=True)
class UnreadableStorage:
    reason: str

    def read(self, box: Box, out: Array) -> None:
        self.verify()

    def verify(self) -> None:
        raise SourceError(self.reason)


class SlicedStorage:
    """A tensor stored as pieces, which must cover it exactly once."""

    def __init__(self, shape: Shape, pieces: Sequence[tuple[Box, Storage]]) -> None:
        self._shape = shape
        self._pieces = pieces
        self._covered = False

    def read(self, box: Box, out: Array) -> None:
        import numpy as np

        self._check_cover()
        for place, storage in self._pieces:
            shared = boxes.intersect(box, place)
            if shared is None:
                continue
            part = out[boxes.index(boxes.relative(shared, box))]
            if part.flags.c_contiguous:
                storage.read(boxes.relative(shared, place), part)
            else:
                packed = np.empty(part.shape, part.dtype)
                storage.read(boxes.relative(shared, place), packed)
                part[...] = packed

    def verify(self) -> None:
        for _, storage in self._pieces:
            storage.verify()

    def _check_cover(self) -> None:
        if self._covered:
            return
        places = sorted(place for place, _ in self._pieces)
        inside = all(boxes.contains(boxes.whole(self._shape), place) for place in places)
        if not inside or sum(map(boxes.volume, places)) != prod(self._shape) or _overlap(places):
            raise SourceError(
                "its stored slices do not cover it exactly once. The checkpoint holds only some "
                "partitions of this variable; use one that was saved with all of them."
            )
        self._covered = True


def _overlap(places: list[Box]) -> bool:
    for at, place in enumerate(places):
        for later in range(at + 1, len(places)):
            if place and places[later][0][0] >= place[0][1]:
                break
            if boxes.intersect(place, places[later]) is not None:
                return True
    return False


class DecodeOnceStorage:
    """Decodes a tensor for its first tile, and lets go of it once all of it has been handed out."""

    def __init__(self, decode: Callable[[], Array]) -> None:
        self._decode = decode
        self._lock = Lock()
        self._values: Array | None = None
        self._unread = 0

    def read(self, box: Box, out: Array) -> None:
        with self._lock:
            if self._values is None:
                self._values = self._decode()
                self._unread = self._values.size
            values = self._values
            self._unread -= out.size
            if self._unread <= 0:
                self._values = None
        out[...] = values[boxes.index(box)]

    def verify(self) -> None:
        """Decoding checks all of it."""


@dataclass(slots=True)
class ConvertedStorage:
    """Stored values that are converted one tile at a time. Without `convert`, they are only cast."""

    stored: Storage
    stored_dtype: DType
    convert: Callable[[Array, Box], Array] | None = None

    def read(self, box: Box, out: Array) -> None:
        import numpy as np

        values = np.empty(out.shape, self.stored_dtype.numpy)
        self.stored.read(box, values)
        with np.errstate(all="ignore"):  # stored infinities and NaNs pass through as they are
            out[...] = self.convert(values, box) if self.convert else values

    def verify(self) -> None:
        self.stored.verify()


def computed(path: str, shape: Shape, dtype: DType, compute: Callable[[], Array]) -> Tensor:
    """A lazy tensor whose values lie in no file."""
    return Tensor(path, shape, dtype, DecodeOnceStorage(compute))


def learned(path: str, values: object, dtype: str, settings: Mapping[str, object] | None = None) -> Tensor:
    """What preprocessing learned, from lists or an array. An array keeps its type if `dtype` is empty."""
    import numpy as np

    array = np.asarray(values, DTYPES[dtype].numpy if dtype else None)
    kind = DTYPES["string" if array.dtype == object else array.dtype.name]
    return Tensor(path, array.shape, kind, DecodeOnceStorage(lambda: array), "preprocessing", settings=settings)
