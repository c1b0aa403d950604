"""Follow LoRA's factors through the ops that a mapping applies to their kernel.

Keras' update is `A[..., r] @ B[r, last]`. torch's is a product of two matrices, one for the weight's rows and one for
its columns. Where the rows hold the last axis together with another, as they hold heads, each head needs ranks of
its own. Fused kernels likewise each bring their own.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

import numpy as np

from tf2torch.checkpoint import Tensor
from tf2torch.checkpoint.computed import ComputedStorage, computed_storage
from tf2torch.common.boxes import Box
from tf2torch.common.dtypes import Array
from tf2torch.plan import build
from tf2torch.plan.arithmetic import Combine
from tf2torch.plan.build import ShapeError
from tf2torch.plan.expr import Derived, Expr
from tf2torch.plan.origins import SOURCE_STEP, origins_of, with_sources

_CHECKED_ROWS = 8


@dataclass(frozen=True)
class Factors:
    """The weight, as a matrix with its first axis for rows, is `base + scale * rows @ columns`."""

    base: Expr
    rows: Expr
    columns: Expr
    scale: float

    @property
    def rank(self) -> int:
        return self.columns.shape[0]


def lora_of(tensor: Tensor) -> ComputedStorage | None:
    storage = computed_storage(tensor)
    return storage if storage and storage.how.lora else None


def factors_of(value: Expr) -> Factors | None:
    """None if no LoRA is merged into it."""
    adapted = {tensor: storage for tensor in value.sources() if (storage := lora_of(tensor))}
    if not adapted:
        return None
    if value.ndim < 2 or any((storage.how.scale, storage.how.add) != (1, 0) for storage in adapted.values()):
        raise ShapeError("it is no plain matrix")
    if _has_arithmetic(value):
        raise ShapeError("its rule does arithmetic on the kernel")
    matrix = build.reshape(value, (value.shape[0], prod(value.shape[1:])))
    scale = next(iter(adapted.values())).lora_scale or 1
    pairs = [_follow(matrix, tensor, storage, storage.lora_scale / scale) for tensor, storage in adapted.items()]
    base = with_sources(value, lambda tensor: adapted[tensor].stored if tensor in adapted else tensor)
    return Factors(base, build.concat([a for a, _ in pairs], 1), build.concat([b for _, b in pairs], 0), scale)


def _has_arithmetic(value: Expr) -> bool:
    return isinstance(value, Combine) or any(map(_has_arithmetic, value.inputs()))


def _follow(matrix: Expr, kernel: Tensor, lora: ComputedStorage, weight: float) -> tuple[Expr, Expr]:
    (height, width), sources = matrix.shape, matrix.sources()

    def places(box: Box) -> Array:
        """Flat indices into the kernel, and -1 for what comes from elsewhere."""
        origins = origins_of(matrix, box, sources).ravel()
        return np.where(origins // SOURCE_STEP == sources.index(kernel), origins % SOURCE_STEP, -1)

    def row(at: int) -> Array:
        return places(((at, at + 1), (0, width)))

    column = int((row(0) >= 0).argmax())
    down = places(((0, height), (column, column + 1)))
    held = np.flatnonzero(down >= 0)
    across = row(int(held[0])) if held.size else np.full(width, -1)
    corner, last = across[column], kernel.shape[-1]
    checked = held[np.linspace(0, held.size - 1, _CHECKED_ROWS).astype(int)] if held.size else held
    is_grid = all(np.array_equal(row(int(at)), np.where(across < 0, -1, across + down[at] - corner)) for at in checked)
    is_last_down, is_last_across = (len(set((line[line >= 0] % last).tolist())) > 1 for line in (down, across))
    if not held.size or not is_grid or (is_last_down and is_last_across):
        raise ShapeError("its rule mixes the kernel's axes between rows and columns")

    # B goes to the side that holds the kernel's last axis, and A to the other.
    with_b, with_a = (across, down) if is_last_across else (down, across)
    heads = np.unique(with_b[with_b >= 0] // last)
    rank, dtype = lora.parts[1].shape[0], lora.parts[1].dtype
    size = heads.size * rank

    def from_a(a: Array) -> Array:
        leading = np.where(with_a[:, None] < 0, 0, with_a[:, None] // last + heads - corner // last)
        return np.asarray(a.reshape(-1, rank)[leading] * (with_a >= 0)[:, None, None]).reshape(-1, size)

    def from_b(b: Array) -> Array:
        is_its_head = (with_b[:, None] // last == heads) & (with_b >= 0)[:, None]
        return np.asarray(weight * b.T[with_b % last, None] * is_its_head[:, :, None]).reshape(-1, size)

    a = Derived((with_a.size, size), dtype, (build.source(lora.parts[0]),), from_a)
    b = Derived((with_b.size, size), dtype, (build.source(lora.parts[1]),), from_b)
    rows, columns = (a, b) if is_last_across else (b, a)
    return rows, build.permute(columns, (1, 0))
