"""String tensors: every length, a checksum of the lengths, then the contents."""

from dataclasses import dataclass
from pathlib import Path

from fastcrc.crc32 import iscsi as crc32c

from tf2torch.common import boxes
from tf2torch.common.dtypes import Array
from tf2torch.common.errors import SourceError
from tf2torch.readers.storage import checksum_error, opened, read_exactly
from tf2torch.readers.wire import varint


@dataclass(slots=True)
class StringStorage:
    path: Path
    offset: int
    size: int
    shape: boxes.Shape
    crc: int
    big_endian: bool

    def read(self, box: boxes.Box, out: Array) -> None:
        import numpy as np

        out[...] = np.array(self.strings(), dtype=object).reshape(self.shape)[boxes.index(box)]

    def verify(self) -> None:
        self.strings()

    def strings(self) -> list[bytes]:
        buffer = bytearray(self.size)
        with opened(self.path) as file:
            read_exactly(file, self.offset, memoryview(buffer))
        data, at, crc, lengths = bytes(buffer), 0, 0, []
        for _ in range(boxes.volume(boxes.whole(self.shape))):
            try:
                length, at = varint(data, at, len(data))
            except SourceError:
                raise checksum_error(self.path) from None
            if length > self.size:
                raise checksum_error(self.path)
            lengths.append(length)
            width = 4 if length < 1 << 32 else 8
            crc = crc32c(length.to_bytes(width, "big" if self.big_endian else "little"), crc)
        if crc32c(memoryview(data)[at:], crc) != self.crc:
            raise checksum_error(self.path)
        at += 4  # the lengths' own checksum, which the one above covers
        strings = []
        for length in lengths:
            strings.append(data[at : at + length])
            at += length
        return strings
