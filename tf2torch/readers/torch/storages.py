"""Where a torch file keeps its tensors' bytes, and how a tensor views them."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

from fastcrc.crc32 import iso_hdlc as crc32

from tf2torch.checkpoint import Storage
from tf2torch.common import boxes
from tf2torch.common.boxes import Box, Shape
from tf2torch.common.dtypes import DTYPES, TORCH_STORAGES, Array, DType
from tf2torch.readers.pickles.faults import Malformed
from tf2torch.readers.pickles.inert import Name, Persistent
from tf2torch.readers.storage import RawStorage

_STORAGE_TYPES = {name: DTYPES[dtype] for dtype, name in TORCH_STORAGES.items()} | {
    "UntypedStorage": DTYPES["uint8"],
    "QInt8Storage": DTYPES["int8"],
    "QUInt8Storage": DTYPES["uint8"],
    "QInt32Storage": DTYPES["int32"],
}


@dataclass
class Blob:
    """One storage's bytes, which several tensors may share."""

    path: Path
    offset: int
    size: int
    crc: int = 0  # zero if none was written
    big_endian: bool = False
    checked: bool = False

    def raw(self, start: int, shape: Shape, dtype: DType) -> RawStorage:
        is_all = prod(shape) * dtype.itemsize == self.size
        checksum = (crc32, self.crc) if self.crc and is_all else None
        return RawStorage(self.path, self.offset + start * dtype.itemsize, shape, dtype, checksum, self.big_endian)

    def check_once(self) -> None:
        if not self.checked:
            self.raw(0, (self.size,), DTYPES["uint8"]).verify()
            self.checked = True


def storage_of(reference: Any) -> tuple[str, DType, int] | None:
    """The key and type of the storage that a pickle refers to, and the element at which the reference starts."""
    match reference:
        case Persistent(("storage", Name(kind), str() | int() as key, _, _, *view)):
            dtype = _STORAGE_TYPES.get(kind.rpartition(".")[2])
            match view:
                case [(_, int(start), _)] if dtype:
                    return str(key), dtype, start
            return (str(key), dtype, 0) if dtype else None
    return None


def view_of(blob: Blob, start: int, shape: Shape, strides: Shape, dtype: DType) -> Storage:
    last = start + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if prod(shape) and (last + 1) * dtype.itemsize > blob.size:
        raise Malformed(f"a tensor of shape {shape} reaches outside its storage")
    if _is_row_major(shape, strides) and prod(shape) * dtype.itemsize == blob.size:
        return blob.raw(start, shape, dtype)
    return _View(blob, start, shape, strides, dtype)


def _is_row_major(shape: Shape, strides: Shape) -> bool:
    return all(size == 1 or strides[axis] == prod(shape[axis + 1 :]) for axis, size in enumerate(shape))


@dataclass
class _View:
    """A transposed, sliced or broadcast tensor."""

    blob: Blob
    start: int
    shape: Shape
    strides: Shape
    dtype: DType

    def read(self, box: Box, out: Array) -> None:
        import numpy as np

        if not out.size:
            return
        self.verify()
        order = sorted(range(len(box)), key=lambda axis: -self.strides[axis])
        shape, strides = (tuple(values[axis] for axis in order) for values in (self.shape, self.strides))
        if _is_row_major(shape, strides):
            stored_box = tuple(box[axis] for axis in order)
            stored = np.empty(boxes.extents(stored_box), out.dtype)
            self.blob.raw(self.start, shape, self.dtype).read(stored_box, stored)
            out.transpose(order)[...] = stored
            return
        first = sum(low * stride for (low, _), stride in zip(box, self.strides, strict=True))
        last = sum((high - 1) * stride for (_, high), stride in zip(box, self.strides, strict=True))
        span = np.empty(last - first + 1, out.dtype)
        self.blob.raw(self.start + first, span.shape, self.dtype).read(boxes.whole(span.shape), span)
        steps = [stride * out.itemsize if size > 1 else 0 for stride, size in zip(self.strides, out.shape, strict=True)]
        out[...] = np.ndarray(out.shape, out.dtype, span.view("u1"), strides=steps)

    def verify(self) -> None:
        self.blob.check_once()
