"""A TF.js weights manifest as tensors. Each group of its files is one run of bytes, cut at arbitrary places."""

from __future__ import annotations

import sys
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from math import prod
from pathlib import Path
from typing import Any, TypeVar

from tf2torch.checkpoint import Storage, Tensor
from tf2torch.common import boxes
from tf2torch.common.boxes import Box, Shape
from tf2torch.common.dtypes import DTYPES, Array, DType
from tf2torch.common.errors import SourceError
from tf2torch.common.text import some
from tf2torch.readers.guards import check_expansion, check_rank, explain_impostor
from tf2torch.readers.storage import ConvertedStorage, DecodeOnceStorage, RawStorage, opened, read_exactly
from tf2torch.readers.tensor_proto import memory_size

T = TypeVar("T")


class MalformedError(SourceError):
    """Says what is wrong, for a caller that adds the file's name and the fix."""


def entry(holder: Any, key: str, kind: type[T], default: T | None = None) -> T:
    if not isinstance(holder, dict):
        raise MalformedError(f"what should hold `{key}` is not an object")
    value = default if holder.get(key) is None else holder[key]
    if not isinstance(value, kind):
        raise MalformedError(f"`{key}` is missing or is not of type {kind.__name__}")
    return value


def entries(holder: Any, key: str, kind: type[T], *, optional: bool = False) -> list[T]:
    values: list[T] = entry(holder, key, list, [] if optional else None)
    if any(type(value) is not kind for value in values):
        raise MalformedError(f"`{key}` holds something that is not of type {kind.__name__}")
    return values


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


_TYPES = ("float32", "int32", "bool", "complex64", "string")
_QUANTISED = {"float32": ("uint8", "uint16", "float16"), "int32": ("uint8", "uint16")}


def read_group(group: ShardGroup, weights: list[dict[str, Any]]) -> Iterator[Tensor]:
    offset = 0
    for weight in weights:
        name, shape = entry(weight, "name", str), tuple(entries(weight, "shape", int))
        type_name = entry(weight, "dtype", str)
        check_rank(name, len(shape))
        if not all(0 <= size <= sys.maxsize for size in shape):
            raise MalformedError(f"{name} claims an impossible shape")
        if type_name not in _TYPES:
            raise MalformedError(f"{name} has the unknown type {type_name}")
        dtype, quantisation = DTYPES[type_name], entry(weight, "quantization", dict, {})
        stored = _stored_type(name, dtype, quantisation)
        group.require(offset + prod(shape) * (stored.itemsize or 4))
        check_expansion(name, group.size, memory_size(shape, dtype))
        storage: Storage
        if dtype.kind == "string":
            spans = _string_spans(group, offset, prod(shape))
            size = sum(4 + length for _, length in spans)
            storage = DecodeOnceStorage(partial(_strings, group, spans, shape))
        else:
            size = prod(shape) * stored.itemsize
            storage = group.storage(offset, size, shape, stored)
        if quantisation and stored.kind == "float":
            storage = ConvertedStorage(storage, stored)
        elif quantisation:
            scale, low = _finite(name, quantisation, "scale"), _finite(name, quantisation, "min")
            storage = ConvertedStorage(storage, stored, partial(_dequantise, scale, low, dtype))
        offset += size
        yield Tensor(name, shape, dtype, storage)
    group.require_end(offset)


def _stored_type(name: str, dtype: DType, quantisation: dict[str, Any]) -> DType:
    if not quantisation:
        return dtype
    stored = entry(quantisation, "dtype", str)
    if stored not in _QUANTISED.get(dtype.name, ()):
        raise MalformedError(f"{name} is quantised from {dtype} to {stored}, which TF.js does not do")
    return DTYPES[stored]


def _finite(name: str, quantisation: dict[str, Any], key: str) -> float:
    value = quantisation.get(key)
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) <= sys.float_info.max:
        raise MalformedError(f"the quantisation of {name} has no usable `{key}`")
    return float(value)


def _dequantise(scale: float, low: float, dtype: DType, values: Array, _: Box) -> Array:
    """In double precision and with halves rounded up, as JavaScript does it."""
    import numpy as np

    real: Array = values.astype("float64") * scale + low
    return np.asarray(np.floor(real + 0.5)) if dtype.kind == "int" else real


def _string_spans(group: ShardGroup, offset: int, count: int) -> list[tuple[int, int]]:
    """Each string follows its own length, so finding the next weight means walking them all."""
    spans = []
    for _ in range(count):
        length = int.from_bytes(group.read(offset, 4), "little")
        spans.append((offset + 4, length))
        offset += 4 + length
    group.require(offset)
    return spans


def _strings(group: ShardGroup, spans: list[tuple[int, int]], shape: Shape) -> Array:
    import numpy as np

    return np.array([group.read(*span) for span in spans], object).reshape(shape)
