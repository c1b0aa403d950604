"""A group of TF.js weight files, which are one run of bytes cut at arbitrary places."""

from __future__ import annotations

from bisect import bisect_right
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

from tf2torch.checkpoint import Storage
from tf2torch.common import boxes
from tf2torch.common.boxes import Box, Shape
from tf2torch.common.dtypes import Array, DType
from tf2torch.common.errors import SourceError
from tf2torch.common.text import some
from tf2torch.readers.impostors import explain_impostor
from tf2torch.readers.storage import RawStorage, opened, read_exactly


class ShardGroup:
    def __init__(self, files: list[Path]) -> None:
        self.files = files
        self._starts = list(accumulate(map(_size, files), initial=0))
        self.size = self._starts[-1]

    def require(self, end: int) -> None:
        if end > self.size:
            raise SourceError(
                f"One of {self._names()} is cut off (truncated): they hold {self.size:,} bytes, and the manifest "
                f"needs at least {end:,}. Fetch or copy them again."
            )

    def require_end(self, end: int) -> None:
        """Offsets are implied, so one file of the wrong length shifts every weight behind it."""
        if end < self.size:
            raise SourceError(
                f"{self._names()}: {self.size:,} bytes, but the manifest describes {end:,}. "
                "They belong to another model.json; fetch or copy all of the model's files again."
            )

    def storage(self, offset: int, size: int, shape: Shape, dtype: DType) -> Storage:
        at = bisect_right(self._starts, offset) - 1
        if size and offset + size <= self._starts[at + 1]:
            return RawStorage(self.files[at], offset - self._starts[at], shape, dtype)
        return _SpanningStorage(self, offset, shape)

    def read(self, offset: int, size: int) -> bytes:
        self.require(offset + size)
        data = bytearray(size)
        self.read_into(offset, memoryview(data))
        return bytes(data)

    def read_into(self, offset: int, out: memoryview) -> None:
        while len(out):
            at = bisect_right(self._starts, offset) - 1
            size = min(len(out), self._starts[at + 1] - offset)
            with opened(self.files[at]) as file:
                read_exactly(file, offset - self._starts[at], out[:size])
            offset, out = offset + size, out[size:]

    def _names(self) -> str:
        return some(map(str, self.files)) or "the weight files"


def _size(file: Path) -> int:
    try:
        if not file.is_file():
            raise SourceError(f"{file} is missing. Copy every weight file of the model next to its model.json.")
        size = file.stat().st_size
        if size and (impostor := explain_impostor(file)):
            raise SourceError(impostor)
    except OSError as error:
        raise SourceError(f"cannot read {file}: {error.strerror}.") from None
    return size


@dataclass(slots=True)
class _SpanningStorage:
    group: ShardGroup
    offset: int
    shape: Shape

    def read(self, box: Box, out: Array) -> None:
        if not out.size:
            return
        raw, length = out.reshape(-1).view("u1").data, boxes.run_length(self.shape, box) * out.itemsize
        for run, start in enumerate(boxes.run_starts(self.shape, box)):
            self.group.read_into(self.offset + start * out.itemsize, raw[run * length : (run + 1) * length])

    def verify(self) -> None:
        """The format has no checksums."""
