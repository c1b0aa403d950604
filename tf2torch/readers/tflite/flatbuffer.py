"""Checked access to flatbuffer tables. The library would trust every length."""

from __future__ import annotations

import struct
from typing import Any

from tf2torch.common.errors import SourceError
from tf2torch.readers.wire import CutOffError, Span

_MAX_REUSE = 4  # tables may share vectors, so a small file could otherwise describe endless work


class Flatbuffer:
    def __init__(self, file: Span) -> None:
        self.file = file
        self._budget = _MAX_REUSE * file.size + (1 << 20)

    def root(self) -> Record:
        return Record(self, self.unpack("I", 0)[0])

    def unpack(self, code: str, at: int, count: int = 1) -> tuple[Any, ...]:
        size = struct.calcsize(f"<{code}") * count
        self._budget -= size
        if at < 0 or at + size > self.file.size:
            raise CutOffError
        if self._budget < 0:
            raise SourceError("its tables refer to the same bytes over and over")
        return struct.unpack(f"<{count}{code}", self.file.data[at : at + size])

    def integer(self, at: int, size: int, signed: bool = False) -> int:
        """Outside the budget, since tables rightly share their lists of fields."""
        if at < 0 or at + size > self.file.size:
            raise CutOffError
        return int.from_bytes(self.file.data[at : at + size], "little", signed=signed)


class Record:
    """One table, whose fields are named by their number in the schema."""

    def __init__(self, buffer: Flatbuffer, at: int) -> None:
        self._buffer = buffer
        self._at = at

    def number(self, field: int, code: str) -> int:
        return int(self.scalar(field, code))

    def scalar(self, field: int, code: str, default: int = 0) -> Any:
        at = self._find(field)
        return self._buffer.unpack(code, at)[0] if at else default

    def record(self, field: int) -> Record | None:
        at = self._follow(field)
        return Record(self._buffer, at) if at else None

    def records(self, field: int) -> list[Record]:
        start, count = self.vector(field, 4)
        offsets = self._buffer.unpack("I", start, count)
        return [Record(self._buffer, start + 4 * index + offset) for index, offset in enumerate(offsets)]

    def numbers(self, field: int, code: str = "i") -> tuple[Any, ...]:
        return self._buffer.unpack(code, *self.vector(field, struct.calcsize(f"<{code}")))

    def text(self, field: int) -> str:
        return self.blob(field).decode("utf-8", "backslashreplace")

    def blob(self, field: int) -> bytes:
        stored: bytes = self._buffer.unpack("s", *self.vector(field, 1))[0]
        return stored

    def vector(self, field: int, itemsize: int) -> tuple[int, int]:
        """Where a vector's elements start, and how many there are."""
        at = self._follow(field)
        if not at:
            return 0, 0
        count = self._buffer.unpack("I", at)[0]
        if at + 4 + count * itemsize > self._buffer.file.size:
            raise CutOffError
        return at + 4, count

    def _follow(self, field: int) -> int:
        at = self._find(field)
        return at + int(self._buffer.unpack("I", at)[0]) if at else 0

    def _find(self, field: int) -> int:
        buffer, slot = self._buffer, 4 + 2 * field
        vtable = self._at - buffer.integer(self._at, 4, signed=True)
        offset = buffer.integer(vtable + slot, 2) if slot < buffer.integer(vtable, 2) else 0
        return self._at + offset if offset else 0
