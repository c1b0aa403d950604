"""Find protobuf fields in place. A protobuf library would copy every tensor and lose its offset."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple, overload

from tf2torch.common.errors import SourceError
from tf2torch.readers.storage import opened, read_exactly

VARINT, DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
_READ_WHOLE = 32 << 20
_BLOCK, _KEPT_BLOCKS = 16 << 10, 256


class CutOffError(SourceError):
    def __init__(self) -> None:
        super().__init__("it is cut off (truncated), or a length in it is wrong")


class FileBytes:
    """A large file's bytes, read as they are asked for. With mmap, cutting the file would kill the process."""

    def __init__(self, path: Path, size: int) -> None:
        self._size = size
        read = self._read = partial(_read_range, path)
        self._block = lru_cache(_KEPT_BLOCKS)(lambda number: read(number * _BLOCK, min((number + 1) * _BLOCK, size)))

    def __len__(self) -> int:
        return self._size

    @overload
    def __getitem__(self, at: int) -> int: ...
    @overload
    def __getitem__(self, at: slice) -> bytes: ...
    def __getitem__(self, at: int | slice) -> int | bytes:
        if isinstance(at, int):
            return self._block(at // _BLOCK)[at % _BLOCK]
        start, end, _ = at.indices(self._size)
        number, offset = divmod(start, _BLOCK)
        if end <= start:
            return b""
        if offset + end - start > _BLOCK:
            return self._read(start, end)
        return self._block(number)[offset : offset + end - start]


def _read_range(path: Path, start: int, end: int) -> bytes:
    with opened(path) as file:
        read_exactly(file, start, data := memoryview(bytearray(end - start)))
    return bytes(data)


class Span(NamedTuple):
    """Part of a file, or of bytes in memory where `path` is None."""

    data: bytes | FileBytes
    start: int
    end: int
    path: Path | None = None

    @property
    def size(self) -> int:
        return self.end - self.start

    def copy(self) -> bytes:
        return self.data[self.start : self.end]

    def fields(self) -> Iterator[tuple[int, int, Span]]:
        """The number, wire type and value of each field of the message that lies here."""
        data, at, end, path = self
        while at < end:
            tag, at = varint(data, at, end)
            kind = tag & 7
            if kind == DELIMITED:
                size, at = varint(data, at, end)
            elif kind == VARINT:
                size = varint(data, at, end)[1] - at
            else:
                size = _FIXED_SIZES.get(kind, -1)
            if size < 0 or tag < 8:
                raise SourceError(f"the bytes near offset {at:,} are not a protobuf field")
            if at + size > end:
                raise CutOffError
            yield tag >> 3, kind, Span(data, at, at + size, path)
            at += size

    def every(self, wanted: int) -> Iterator[Span]:
        return (value for number, kind, value in self.fields() if number == wanted and kind == DELIMITED)

    def only(self, *route: int) -> Span | None:
        """The field at the end of a route of single fields, if it is set."""
        span = self
        for number in route:
            found = list(span.every(number))
            if len(found) > 1:
                raise SourceError(f"a field near offset {span.start:,} is stored twice")
            if not found:
                return None
            span = found[0]
        return span


def in_memory(data: bytes) -> Span:
    return Span(data, 0, len(data))


def map_file(path: Path) -> Span:
    with opened(path) as file:
        size = file.seek(0, 2)
    if not size:
        raise SourceError(f"{path} is empty: its download or copy was cut off. Fetch it again.")
    data = _read_range(path, 0, size) if size <= _READ_WHOLE else FileBytes(path.absolute(), size)
    return Span(data, 0, size, path.absolute())


def varint(data: bytes | FileBytes, at: int, end: int) -> tuple[int, int]:
    if at < end and (first := data[at]) < 0x80:
        return first, at + 1
    value = 0
    for shift in range(0, 70, 7):
        if at >= end:
            raise CutOffError
        value |= (data[at] & 0x7F) << shift
        at += 1
        if data[at - 1] < 0x80:
            return value, at
    raise SourceError(f"the number near offset {at:,} does not end")
