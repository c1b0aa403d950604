"""Lazy tensors that move values without changing them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from math import prod
from typing import Any

import numpy as np

from tf2torch.common import boxes
from tf2torch.common.boxes import Box, Shape
from tf2torch.common.dtypes import Array
from tf2torch.plan.blocked_copy import contiguous, copy_into
from tf2torch.plan.expr import Expr, Needs, Unary

# A gap is skipped if it has this many bytes in all, and enough in each row to pay for one more read.
_GAP_BYTES, _GAP_IN_A_RUN = 1 << 20, 32 << 10


@dataclass(frozen=True, slots=True)
class Permute(Unary):
    order: tuple[int, ...]

    def needs(self, box: Box) -> Needs:
        return [(self.value, tuple([box[self.order.index(axis)] for axis in range(len(box))]))]

    def compute(self, box: Box, parts: Sequence[Array]) -> Array:
        return parts[0].transpose(self.order)


@dataclass(frozen=True, slots=True)
class Take(Unary):
    """Chosen positions along one axis: a slice, a flip or a selection."""

    axis: int
    indices: range | tuple[int, ...]

    def needs(self, box: Box) -> Needs:
        return [(self.value, boxes.with_axis(box, self.axis, *span)) for span in self._spans(box)]

    def compute(self, box: Box, parts: Sequence[Array]) -> Array:
        chosen, lead = self.indices[slice(*box[self.axis])], [slice(None)] * self.axis
        if isinstance(chosen, range):
            stepped: Array = parts[0][(*lead, slice(None, None, chosen.step))]
            return stepped
        taken: Any = np.empty(boxes.extents(box), parts[0].dtype)
        positions = np.array(chosen)
        for (start, stop), part in zip(self._spans(box), parts, strict=True):
            within = (start <= positions) & (positions < stop)
            taken[(*lead, within)] = part[(*lead, positions[within] - start)]
        return np.asarray(taken)

    def _spans(self, box: Box) -> list[tuple[int, int]]:
        """Positions that lie far apart are read apart, so that a few rows of a huge table need little memory."""
        chosen = self.indices[slice(*box[self.axis])]
        if isinstance(chosen, range):
            return [(min(chosen[0], chosen[-1]), max(chosen[0], chosen[-1]) + 1)]
        run, runs = prod(self.shape[self.axis + 1 :]) * self.dtype.itemsize, prod(self.shape[: self.axis])
        ordered, reach = sorted(chosen), max(_GAP_BYTES // max(runs, 1), _GAP_IN_A_RUN) // max(run, 1)
        gaps = [(before, after) for before, after in pairwise(ordered) if after - before > reach + 1]
        starts, lasts = [ordered[0], *(after for _, after in gaps)], [*(before for before, _ in gaps), ordered[-1]]
        return [(start, last + 1) for start, last in zip(starts, lasts, strict=True)]


@dataclass(frozen=True, slots=True)
class Concat(Expr):
    values: tuple[Expr, ...]
    axis: int

    def inputs(self) -> Sequence[Expr]:
        return self.values

    def needs(self, box: Box) -> Needs:
        (start, stop), needed = box[self.axis], []
        for value in self.values:
            size = value.shape[self.axis]
            if max(start, 0) < min(stop, size):
                needed.append((value, boxes.with_axis(box, self.axis, max(start, 0), min(stop, size))))
            start, stop = start - size, stop - size
        return needed

    def compute(self, box: Box, parts: Sequence[Array]) -> Array:
        if len(parts) == 1:
            return parts[0]
        joined, at = np.empty(boxes.extents(box), parts[0].dtype), 0
        for part in parts:
            size = part.shape[self.axis]
            copy_into(joined[(*[slice(None)] * self.axis, slice(at, at + size))], part)
            at += size
        return joined


@dataclass(frozen=True, slots=True)
class Reshape(Unary):
    """Axes merge and split in independent groups. A box asks for the smallest box around it in each."""

    def needs(self, box: Box) -> Needs:
        needed = [span for before, after, part in self._groups(box) for span in _hull(before, after, part)]
        return [(self.value, tuple(needed))]

    def compute(self, box: Box, parts: Sequence[Array]) -> Array:
        flat, picks = [], []
        for before, after, part in self._groups(box):
            hull = _hull(before, after, part)
            flat.append(boxes.volume(hull))
            first = _flat_index(before, [start for start, _ in hull])
            starts = [start - first for start in boxes.run_starts(after, part)]
            picks.append((starts, boxes.run_length(after, part)))
        array = parts[0]
        if any(len(before) > 1 and prod(before) > max(before) for before, _, _ in self._groups(box)):
            array = contiguous(array)  # NumPy would make this copy itself, only slower
        array = array.reshape(flat)
        for axis, (starts, length) in enumerate(picks):
            pick = slice(starts[0], starts[0] + length) if len(starts) == 1 else _runs(starts, length)
            array = array[(*[slice(None)] * axis, pick)]
        return array.reshape(boxes.extents(box))

    def _groups(self, box: Box) -> Iterator[tuple[Shape, Shape, Box]]:
        for before, after in _axis_groups(self.value.shape, self.shape):
            yield self.value.shape[before], self.shape[after], box[after]


def _runs(starts: list[int], length: int) -> Array:
    indices: Array = np.add.outer(starts, np.arange(length)).reshape(-1)
    return indices


@cache
def _axis_groups(before: Shape, after: Shape) -> list[tuple[slice, slice]]:
    """The shortest runs of axes, on each side, that hold the same number of elements."""
    groups, i, j = [], 0, 0
    while i < len(before) or j < len(after):
        start_i, start_j = i, j
        if i < len(before) and before[i] == 1:
            i += 1
        elif j < len(after) and after[j] == 1:
            j += 1
        else:
            i, j = i + 1, j + 1
            while (left := prod(before[start_i:i])) != (right := prod(after[start_j:j])):
                i, j = (i + 1, j) if left < right else (i, j + 1)
        groups.append((slice(start_i, i), slice(start_j, j)))
    return groups


def _flat_index(shape: Shape, position: Sequence[int]) -> int:
    flat = 0
    for size, at in zip(shape, position, strict=True):
        flat = flat * size + at
    return flat


def _hull(before: Shape, after: Shape, part: Box) -> Box:
    """The smallest unbroken box of `before` that holds `part` of `after`."""
    first = _flat_index(after, [start for start, _ in part])
    last = _flat_index(after, [stop - 1 for _, stop in part])
    hull: list[tuple[int, int]] = []
    for axis in range(len(before)):
        stride = prod(before[axis + 1 :])
        (low, first), (high, last) = divmod(first, stride), divmod(last, stride)
        hull.append((low, high + 1))
        if low != high:
            return (*hull, *boxes.whole(before[axis + 1 :]))
    return tuple(hull)
