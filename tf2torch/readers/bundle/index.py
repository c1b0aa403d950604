"""Turn a bundle's index into tensors that know where their bytes are."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from math import prod
from pathlib import Path
from typing import Any

from fastcrc.crc32 import iscsi as crc32c

from tf2torch.checkpoint import Storage, Tensor
from tf2torch.checkpoint.view import MAX_TENSORS, check_tensor_count
from tf2torch.common.boxes import Box, Shape, extents
from tf2torch.common.dtypes import DType
from tf2torch.common.errors import SourceError
from tf2torch.common.text import count
from tf2torch.readers import protos, table
from tf2torch.readers.bundle.strings import StringStorage
from tf2torch.readers.guards import explain_impostor
from tf2torch.readers.storage import RawStorage, SlicedStorage, UnreadableStorage

_WHOLE_AXIS = -1


def read_index(path: Path) -> tuple[list[Tensor], Shards]:
    if not path.is_file():
        raise SourceError(
            f"{path} is missing, and the checkpoint's other files cannot be read without it. Copy it next to them."
        )
    if not table.is_table(path):
        raise SourceError(
            explain_impostor(path)
            or f"{path} is cut off (truncated) or corrupt: it does not end as a checkpoint's index "
            "does. Fetch or copy it again."
        )
    with _blaming(path):
        records = dict(islice(table.entries(path), MAX_TENSORS + 2))
    check_tensor_count(path, len(records) - 1)  # one is the header
    with _blaming(path):
        index = _Index(path, records)
        return index.tensors(), index.shards


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except SourceError as error:
        raise SourceError(f"{path} is corrupt: {error}. Fetch or copy it again.") from None


class _Index:
    def __init__(self, path: Path, records: dict[bytes, bytes]) -> None:
        self._records = records
        if b"" not in self._records:
            raise SourceError("it has no header")
        header = protos.parse("BundleHeader", self._records.pop(b""))
        self._shapes: dict[bytes, Shape] = {}
        self._big_endian = header.endianness == 1
        self.shards = Shards(path, header.num_shards)

    def tensors(self) -> list[Tensor]:
        return [self._tensor(key) for key in self._records if key[0]]  # slices have keys from 0x00

    def _tensor(self, key: bytes) -> Tensor:
        entry = protos.parse("BundleEntry", self._records[key])
        shape, dtype = self._shape(entry.shape), protos.dtype_of(entry.dtype)
        if entry.slices:
            pieces = [self._piece(key, piece, shape, dtype) for piece in entry.slices]
            return Tensor(protos.text(key), shape, dtype, SlicedStorage(shape, pieces))
        return Tensor(protos.text(key), shape, dtype, self._storage(entry, shape, dtype))

    def _shape(self, message: Any) -> Shape:
        """Most tensors share their shape with others, so each is decoded and kept once."""
        stored = message.SerializeToString()
        if stored not in self._shapes:
            self._shapes[stored] = protos.shape_of(message)
        return self._shapes[stored]

    def _piece(self, key: bytes, piece: Any, shape: Shape, dtype: DType) -> tuple[Box, Storage]:
        spans = slice_spans(piece)
        box = slice_box(spans, shape)
        record = self._records.get(slice_key(key, spans))
        if record is None:
            return box, UnreadableStorage("one of its slices is missing from the index.")
        return box, self._storage(protos.parse("BundleEntry", record), extents(box), dtype)

    def _storage(self, entry: Any, shape: Shape, dtype: DType) -> Storage:
        offset, size = entry.offset, entry.size
        if offset < 0 or size < 0 or not 0 <= entry.shard_id < self.shards.total:
            raise SourceError("an entry points outside the data files")
        path, fault = self.shards.claim(entry.shard_id, offset + size)
        if fault:
            return UnreadableStorage(fault)
        if dtype.kind == "opaque":
            return UnreadableStorage(f"{dtype} values are TensorFlow's internal state, not an array.")
        crc = table.unmask(entry.crc32c)
        if dtype.kind == "string" and prod(shape) <= size:
            return StringStorage(path, offset, size, shape, crc, self._big_endian)
        if size != prod(shape) * dtype.itemsize or dtype.kind == "string":
            raise SourceError(f"an entry of shape {shape} and type {dtype} claims {size:,} bytes")
        return RawStorage(path, offset, shape, dtype, (crc32c, crc), self._big_endian)


def slice_spans(piece: Any) -> list[tuple[int, int]]:
    return [(e.start, e.length if e.HasField("length") else _WHOLE_AXIS) for e in piece.extent]


def slice_box(spans: list[tuple[int, int]], shape: Shape) -> Box:
    if len(spans) != len(shape) or any(length < _WHOLE_AXIS for _, length in spans):
        raise SourceError("a slice does not fit its tensor")
    return tuple(
        (0, size) if length == _WHOLE_AXIS else (start, start + length)
        for (start, length), size in zip(spans, shape, strict=True)
    )


def slice_key(name: bytes, spans: list[tuple[int, int]]) -> bytes:
    escaped = b"".join({0: b"\x00\xff", 255: b"\xff\x00"}.get(byte, bytes([byte])) for byte in name)
    rank = bytes([1, len(spans)]) if spans else b"\x00"
    numbers = b"".join(_ordered(number) for span in spans for number in span)
    return b"\x00" + escaped + b"\x00\x01" + rank + numbers


def _ordered(number: int) -> bytes:
    """A signed integer as bytes that sort as the numbers do."""
    magnitude = ~number if number < 0 else number
    width = magnitude.bit_length() // 7 + 1
    top_bits = ((1 << width) - 1) << (7 * width)
    return ((number % (1 << 8 * width)) ^ top_bits).to_bytes(width, "big")


_REPORTED = 3


class Shards:
    def __init__(self, index: Path, total: int) -> None:
        self._prefix = str(index.absolute()).removesuffix(".index")
        self.total = total
        self._files: dict[int, tuple[Path, int | None]] = {}
        self._needed: dict[int, int] = {}

    def claim(self, shard: int, end: int) -> tuple[Path, str | None]:
        """The file of a shard that should reach byte `end`, and the fault if it does not."""
        if shard not in self._files:
            path = Path(f"{self._prefix}.data-{shard:05d}-of-{self.total:05d}")
            self._files[shard] = path, path.stat().st_size if path.is_file() else None
        if end > self._needed.get(shard, -1):
            self._needed[shard] = end
        path, size = self._files[shard]
        return path, None if size is not None and size >= end else self._fault(shard, end)

    def paths(self) -> list[Path]:
        return [path for path, _ in self._files.values()]

    def damage(self) -> list[str]:
        faults = [fault for shard, end in sorted(self._needed.items()) if (fault := self._fault(shard, end))]
        for shard, (path, size) in self._files.items():
            # A pointer or an error page can be longer than the small shard that it stands in for.
            if size and size > self._needed[shard] and (impostor := explain_impostor(path)):
                faults.append(impostor)
        if len(faults) > _REPORTED:
            faults[_REPORTED:] = [f"The same goes for {count(len(faults) - _REPORTED, 'more shard')}."]
        return faults

    def _fault(self, shard: int, end: int) -> str | None:
        path, size = self._files[shard]
        if size is None:
            return (
                f"{path} is missing (shard {shard + 1} of {self.total}). "
                "Copy every .data file of the checkpoint next to its .index file."
            )
        if size >= end:
            return None
        return explain_impostor(path) or (
            f"{path} is cut off (truncated): it has {size:,} bytes, and the index expects at least "
            f"{end:,}. Fetch or copy it again."
        )
