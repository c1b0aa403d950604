"""Compare two sources: keys, shapes, dtypes and values, a piece at a time."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tf2torch.checkpoint import Checkpoint, Tensor
from tf2torch.common import boxes
from tf2torch.common.dtypes import Array

_PIECE = 1 << 20  # elements

Status = Literal["equal", "close", "values", "dtype", "shape", "unreadable", "only_a", "only_b"]


@dataclass
class Comparison:
    a: Tensor | None
    b: Tensor | None
    status: Status
    differing: int | None = None  # elements
    max_error: float | None = None  # infinite where only one side is finite
    relative_error: float | None = None  # L2, relative to `a`

    @property
    def path(self) -> str:
        return next(tensor.path for tensor in (self.a, self.b) if tensor)

    @property
    def agrees(self) -> bool:
        return self.status in ("equal", "close")


def compare(a: Checkpoint, b: Checkpoint, *, everything: bool, tolerance: float | None) -> list[Comparison]:
    a.require_intact()
    b.require_intact()
    pairs = _pair(a, b)
    paired = set(pairs.values())
    listed = [
        *((t, pairs.get(t)) for t in a.tensors.values()),
        *((None, t) for t in b.tensors.values() if t not in paired),
    ]
    # A shared layer may be stored twice on one side. Its copy stands for it.
    copied = [{t.owner for t in side if t.role == "other"} for side in (pairs, paired)]
    listed = [
        (x, y) for x, y in listed if (x and y) or (x and x.path not in copied[0]) or (y and y.path not in copied[1])
    ]
    return [
        _compare(left, right, tolerance) if left and right else Comparison(left, right, "only_a" if left else "only_b")
        for left, right in listed
        if everything or any(tensor and tensor.role == "weight" for tensor in (left, right))
    ]


def _pair(a: Checkpoint, b: Checkpoint) -> dict[Tensor, Tensor]:
    """By path, then by alias, so that one model pairs with itself across containers."""
    pairs = {tensor: b.tensors[path] for path, tensor in a.tensors.items() if path in b.tensors}
    taken = set(pairs.values())
    candidates = [(t, _by_alias(t, a, b)) for t in a.tensors.values() if t not in pairs]
    candidates_from_b = [(_by_alias(t, b, a), t) for t in b.tensors.values() if t not in taken]
    for left, right in (*candidates, *candidates_from_b):
        if left and right and left not in pairs and right not in taken:
            pairs[left] = right
            taken.add(right)
    return pairs


def _by_alias(tensor: Tensor, own: Checkpoint, other: Checkpoint) -> Tensor | None:
    name = own.split(tensor.name)
    endings = (own.separator.join(name[at:]) for at in range(len(name) - 1))
    spellings = (tensor.path, *(ending for ending in endings if own.find(ending) is tensor))
    return next(filter(None, map(other.find, spellings)), None)


def _compare(a: Tensor, b: Tensor, tolerance: float | None) -> Comparison:
    if "opaque" in (a.dtype.kind, b.dtype.kind):
        return Comparison(a, b, "unreadable")
    if a.shape != b.shape:
        return Comparison(a, b, "shape")
    if "string" in (a.dtype.kind, b.dtype.kind):
        if a.dtype != b.dtype:
            return Comparison(a, b, "dtype")
        unequal = int(np.count_nonzero(a.read() != b.read()))
        return Comparison(a, b, "values" if unequal else "equal", unequal)

    differing, worst, error, norm = 0, 0.0, 0.0, 0.0
    pieces = list(boxes.grid(boxes.whole(a.shape), boxes.leading_tile(a.shape, _PIECE))) if a.size else []
    for box in pieces:
        left, right = a.read(box).reshape(-1), b.read(box).reshape(-1)
        with np.errstate(all="ignore"):
            x, y = _widen(left), _widen(right)
            unlike = (left != right if left.dtype == right.dtype else x != y) & ~(np.isnan(x) & np.isnan(y))
            norm = math.hypot(norm, _length(x[np.isfinite(x)]))
            if unlike.any():
                gaps = np.nan_to_num(np.abs(x[unlike] - y[unlike]), nan=np.inf, posinf=np.inf)
                differing, worst = differing + len(gaps), max(worst, float(gaps.max()))
                error = math.hypot(error, _length(gaps))
    if len(pieces) > 1:
        a.verify()
        b.verify()
    relative = error / norm if norm else math.inf if differing else 0.0
    status: Status = "dtype" if a.dtype != b.dtype else "values" if differing else "equal"
    if (
        status != "equal"
        and tolerance is not None
        and relative <= tolerance
        and a.dtype.kind == b.dtype.kind == "float"
    ):
        status = "close"
    return Comparison(a, b, status, differing, worst, relative)


def _widen(values: Array) -> Array:
    return values.astype(np.complex128 if values.dtype.kind == "c" else np.float64)


def _length(values: Array) -> float:
    return float(np.linalg.norm(values))
