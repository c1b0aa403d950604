"""What `torch.save` writes: an uncompressed zip of one pickle and each tensor's bytes.

Writing it here needs no torch, and streams, where `torch.save` needs every tensor in memory.
"""

import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fastcrc.crc32 import iso_hdlc as crc32

from tf2torch.common.dtypes import TORCH_DTYPES
from tf2torch.plan import Target
from tf2torch.writers.laid_out_file import LaidOutFile, joined
from tf2torch.writers.torch_pickle import StoredTensor, dumps, with_tensors

_ALIGNMENT = 64  # lets torch.load(mmap=True) use the bytes in place
_ZIP64 = 45  # the zip version with 64-bit sizes
_SEE_ZIP64 = 0xFFFFFFFF
_DATE = 0x21  # 1980-01-01, so that equal weights give equal files
_LOCAL_HEADER_BYTES, _DIRECTORY_ENTRY_BYTES = 54, 74  # without the name and the padding


@dataclass(slots=True)
class _Member:
    name: bytes
    size: int
    header_at: int
    content: bytes = b""
    crc: int = 0
    summed: int = 0  # how many bytes `crc` covers; those that arrive out of order are read back
    has_header: bool = False  # it has been written

    @property
    def data_at(self) -> int:
        return self.header_at + _LOCAL_HEADER_BYTES + len(self.name) + self._padding()

    def _padding(self) -> int:
        return -(self.header_at + _LOCAL_HEADER_BYTES + len(self.name)) % _ALIGNMENT

    def local_header(self) -> bytes:
        padding = self._padding()
        extra = struct.pack("<HHQQ2sH", 1, 16, self.size, self.size, b"FB", padding) + bytes(padding)
        return b"PK\x03\x04" + self._common(len(extra)) + self.name + extra

    def directory_entry(self) -> bytes:
        extra = struct.pack("<HHQQQ", 1, 24, self.size, self.size, self.header_at)
        rest = struct.pack("<HHHII", 0, 0, 0, 0, _SEE_ZIP64)
        return b"PK\x01\x02" + struct.pack("<H", _ZIP64) + self._common(len(extra)) + rest + self.name + extra

    def _common(self, extra_size: int) -> bytes:
        return struct.pack(
            "<HHHHHIIIHH",
            _ZIP64,
            0,
            0,
            0,
            _DATE,
            self.crc,
            _SEE_ZIP64,
            _SEE_ZIP64,
            len(self.name),
            extra_size,
        )


class TorchFile(LaidOutFile):
    def __init__(self, targets: Sequence[Target], wrap: str | None, extra: Mapping[str, Any]) -> None:
        super().__init__(targets, "A torch file", TORCH_DTYPES)
        self._members: list[_Member] = []
        self._end = 0
        self._add_bytes("data.pkl", self._pickle(wrap, extra))
        self._add_bytes("byteorder", b"little")
        self._tensors = {key: self._add(f"data/{n}", v.nbytes) for n, (key, v) in enumerate(self.values.items())}
        self._add_bytes("version", b"3\n")
        self.offsets = {key: member.data_at for key, member in self._tensors.items()}
        self._directory_bytes = sum(_DIRECTORY_ENTRY_BYTES + len(member.name) for member in self._members)
        self.size = self._end + self._directory_bytes + len(self._ending())

    def write_runs(self, key: str, runs: Sequence[tuple[int, memoryview]]) -> None:
        member = self._tensors[key]
        for start, data in runs:
            if start == member.summed:  # only the thread that holds the next bytes gets here
                member.crc = crc32(data, member.crc)
                member.summed += len(data)
        super().write_runs(key, runs)

    def whole_piece(self, key: str, data: bytes) -> tuple[int, bytes]:
        """With its header, so that no gap lies between one tensor's piece and the next."""
        member = self._tensors[key]
        member.crc, member.summed, member.has_header = crc32(data), len(data), True
        return member.header_at, member.local_header() + data

    def finish(self, key: str) -> None:
        member = self._tensors[key]
        if member.summed < member.size:
            for chunk in self.written(key, member.summed):
                member.crc = crc32(chunk, member.crc)

    def write_frame(self) -> None:
        self.write_at(joined(self._frame()))

    def _frame(self) -> Iterator[tuple[int, bytes]]:
        for member in self._members:
            if not member.has_header:
                yield member.header_at, member.local_header()
                yield member.data_at, member.content
        at = self._end
        for member in self._members:
            yield at, (entry := member.directory_entry())
            at += len(entry)
        yield at, self._ending()

    def _pickle(self, wrap: str | None, extra: Mapping[str, Any]) -> bytes:
        weights = {key: StoredTensor(str(n), v.shape, v.dtype) for n, (key, v) in enumerate(self.values.items())}
        entries = {name: with_tensors(entry, weights) for name, entry in extra.items()}
        return dumps(weights if wrap is None else {**entries, wrap: weights})

    def _add(self, name: str, size: int) -> _Member:
        member = _Member(f"archive/{name}".encode(), size, self._end)
        self._members.append(member)
        self._end = member.data_at + size
        return member

    def _add_bytes(self, name: str, content: bytes) -> None:
        member = self._add(name, len(content))
        member.content, member.crc = content, crc32(content)

    def _ending(self) -> bytes:
        total = len(self._members)
        totals = struct.pack("<QHHIIQQQQ", 44, _ZIP64, _ZIP64, 0, 0, total, total, self._directory_bytes, self._end)
        locator = struct.pack("<IQI", 0, self._end + self._directory_bytes, 1)
        end = struct.pack("<HHHHIIH", 0, 0, 0xFFFF, 0xFFFF, _SEE_ZIP64, _SEE_ZIP64, 0)
        return b"PK\x06\x06" + totals + b"PK\x06\x07" + locator + b"PK\x05\x06" + end
