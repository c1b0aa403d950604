"""Values in a form that can be compared, and fingerprints that do not depend on their order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tf2torch.common import boxes
from tf2torch.common.boxes import Shape
from tf2torch.common.dtypes import DTYPES, Array, DType
from tf2torch.mapping.ops import Step
from tf2torch.plan.blocked_copy import contiguous
from tf2torch.plan.expr import Expr, Held

Ops = list[dict[str, Any]]  # as a mapping file has them

_CHUNK = 1 << 16
_SAMPLE = 4096
_NAN = -1.2345678e38  # stands in for NaN, which equals nothing


class Fingerprint(NamedTuple):
    size: int
    digest: int


def load(value: Expr, dtype: DType | None = None) -> Array:
    """All of it as floats, rounded as a port of this dtype would hold it."""
    array = contiguous(np.asarray(value.evaluate(boxes.whole(value.shape), lambda tensor, box: tensor.read(box))))
    with np.errstate(all="ignore"):
        array = array.astype(np.float32 if value.dtype.itemsize < 4 else array.dtype, copy=False)
        if dtype and dtype.kind == value.dtype.kind == "float" and dtype != value.dtype:
            array = array.astype(dtype.numpy).astype(np.float64 if dtype.itemsize == 8 else np.float32, copy=False)
    if array.dtype.kind != "f":
        return array.astype(np.float64)
    return np.where(np.isnan(array), _NAN, array) if array.size and np.isnan(array.min()) else array


def hashed(array: Array) -> Array:
    """A hash of each element. Sums of these are the same in any order."""
    flat, result = array.reshape(-1), np.empty(array.size, np.uint32)
    for start in range(0, array.size, _CHUNK):
        bits = result[start : start + _CHUNK]
        with np.errstate(over="ignore"):
            np.add(flat[start : start + _CHUNK], 0, out=bits.view(np.float32), casting="unsafe")  # -0 becomes 0
        for factor in (0x7FEB352D, 0x846CA68B):
            bits ^= bits >> 16
            bits *= np.uint32(factor)
        bits ^= bits >> 15
    return result.reshape(array.shape)


def fingerprint(array: Array) -> Fingerprint:
    return Fingerprint(array.size, int(hashed(array).sum(dtype=np.uint64)))


def slice_digests(hashes: Array, axis: int) -> Array:
    """One for each position along the axis."""
    digests: Array = hashes.sum(tuple(other for other in range(hashes.ndim) if other != axis), np.uint64)
    return digests


def is_vector(shape: Shape) -> bool:
    return sum(size > 1 for size in shape) <= 1


def is_telling(array: Array, dtype: DType) -> bool:
    """Whether an unrelated tensor would hardly hold these values. Zeros, ones and the like tell nothing."""
    if not array.size:
        return False
    flat = array.reshape(-1)
    distinct = np.unique(np.concatenate([flat[:: flat.size // _SAMPLE + 1], [flat.min(), flat.max()]]))
    if len(distinct) >= (2 if array.size >= 64 and not is_vector(array.shape) else 4):
        return True
    if len(distinct) < array.size or dtype.kind != "float":
        return False
    if dtype.itemsize < 4:
        return array.size > 2
    return not np.allclose(distinct, [float(f"{value:.3g}") for value in distinct], rtol=2e-7, atol=0)


def apply(ops: Ops, parts: Sequence[Array]) -> Array:
    """What the mapping language's own ops make of these arrays."""
    values: list[Expr] = [Held(part.shape, DTYPES[part.dtype.name], str(at), part) for at, part in enumerate(parts)]
    for op in ops:
        for name, given in op.items():
            values = Step(name, [given] if name == "flip" and isinstance(given, int) else given).apply(values, 1)
    return load(values[0])
