"""Turn a TF.js weights manifest into tensors."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from functools import partial
from math import prod
from typing import Any

from tf2torch.checkpoint import Storage, Tensor
from tf2torch.common.boxes import Box, Shape
from tf2torch.common.dtypes import DTYPES, Array, DType
from tf2torch.readers.decoding import ConvertedStorage, DecodeOnceStorage
from tf2torch.readers.guards import check_expansion, check_rank
from tf2torch.readers.tensor_proto import memory_size
from tf2torch.readers.tfjs.schema import MalformedError, entries, entry
from tf2torch.readers.tfjs.shards import ShardGroup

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
