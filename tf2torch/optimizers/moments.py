"""Send a slot through the lazy expression that makes its weight.

If torch's parameter is a × weight + b, its gradients are TensorFlow's divided by a. So first moments are divided by
a, second moments by a², and b drops out. Moves and cuts apply as they are.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

import numpy as np

from tf2torch.checkpoint import Tensor
from tf2torch.common import boxes
from tf2torch.common.boxes import Box
from tf2torch.common.dtypes import DTYPES, Array, DType
from tf2torch.plan import Target, build
from tf2torch.plan.arithmetic import Cast, Combine
from tf2torch.plan.expr import Constant, Expr, Source
from tf2torch.plan.layout import Concat, Permute, Reshape, Take


class NoRightAnswer(Exception):
    """Names the op. The caller adds the rule and the key."""


class Piece(NamedTuple):
    """Part of a parameter: scale × weight + offset, or a constant."""

    weight: Tensor | None
    scale: float = 1.0
    offset: float = 0.0


def pieces_of(value: Expr) -> list[Piece]:
    found = []

    def collect(piece: Piece, leaf: Expr) -> Expr:
        if math.prod(leaf.shape):
            found.append(piece)
        return leaf

    rebuilt(value, collect)
    return found


def moment(value: Expr, slots: Mapping[Tensor, Tensor], power: int, factor: float, dtype: DType) -> Expr:
    """`factor` times the slots, laid out as `value` lays out their weights. Where there is no slot, it is zero."""

    def slot_of(piece: Piece, leaf: Expr) -> Expr:
        if piece.weight is None or piece.weight not in slots:
            return build.full(leaf.shape, 0, dtype)
        slot = build.cast(build.source(slots[piece.weight]), dtype)
        total = factor / (piece.scale**power if power else math.copysign(1, piece.scale))
        return slot if total == 1 else build.combine(np.multiply, slot, total)

    return rebuilt(value, slot_of)


def rebuilt(value: Expr, leaf: Callable[[Piece, Expr], Expr], scale: float = 1.0, offset: float = 0.0) -> Expr:
    """The same moves on other leaves, without the arithmetic."""
    if not value.sources():
        return leaf(Piece(None), value)
    match value:
        case Source():
            return leaf(Piece(value.tensor, scale, offset), value)
        case Permute() | Take() | Reshape():
            inner = rebuilt(value.value, leaf, scale, offset)
            return replace(value, value=inner, dtype=inner.dtype)
        case Concat():
            parts = tuple(rebuilt(part, leaf, scale, offset) for part in value.values)
            return replace(value, values=parts, dtype=parts[0].dtype)
        case Cast() if value.dtype.kind == "float":
            return rebuilt(value.value, leaf, scale, offset)
        case Cast():
            raise NoRightAnswer(f"`cast: {value.dtype}`, which rounds")
        case Combine(function=function, values=(inner, Constant(values=(number,)))):
            if function is np.add:
                return rebuilt(inner, leaf, scale, offset + scale * number)
            if (function is np.multiply and number) or (function is np.power and number == 1):
                return rebuilt(inner, leaf, scale * number, offset)
            raise NoRightAnswer("`scale: 0`" if function is np.multiply else f"`{function.__name__}: {number:g}`")
    raise NoRightAnswer("arithmetic on several tensors, as `fold_bias` does")


def nodes_of(value: Expr) -> Iterator[Expr]:
    yield value
    for inner in value.inputs():
        yield from nodes_of(inner)


_TILE = 1 << 18  # values


def first_repeat(targets: Sequence[Target], trained: Collection[Tensor]) -> tuple[Tensor, list[Target]] | None:
    """A weight whose values reach torch more than once. The copies would share its gradient, and drift apart."""
    reads: dict[Tensor, list[tuple[Target, Box]]] = {}
    selecting = {target.key for target in targets if any(map(_selects_twice, nodes_of(target.value)))}
    for target in targets:
        if target.value.nbytes:
            for tensor, box in target.value.reads(boxes.whole(target.value.shape)):
                if tensor in trained:
                    reads.setdefault(tensor, []).append((target, box))
    for tensor, uses in reads.items():
        users = list({target.key: target for target, _ in uses}.values())
        # A read is a box around the values that are needed, so an overlap is only a reason to look closer.
        overlap = any(boxes.intersect(a, b) is not None for (_, a), (_, b) in combinations(uses, 2))
        if (overlap or any(target.key in selecting for target in users)) and _repeats(tensor, users):
            return tensor, users
    return None


def _selects_twice(value: Expr) -> bool:
    return isinstance(value, Take) and isinstance(value.indices, tuple) and len({*value.indices}) < len(value.indices)


def _repeats(tensor: Tensor, targets: Sequence[Target]) -> bool:
    """Run the moves on the values' positions, and keep one bit for each position."""

    def leaf(piece: Piece, value: Expr) -> Expr:
        return value if piece.weight is tensor else build.full(value.shape, -1, DTYPES["int64"])

    def positions(_: Tensor, box: Box) -> Array:
        flat: Array = np.zeros((), np.int64)
        for size, (start, stop) in zip(tensor.shape, box, strict=True):
            flat = np.add.outer(flat * size, np.arange(start, stop))
        return flat

    seen = np.zeros(tensor.size // 8 + 1, np.uint8)
    for target in targets:
        value = rebuilt(target.value, leaf)
        for box in boxes.grid(boxes.whole(value.shape), boxes.leading_tile(value.shape, _TILE)):
            taken = np.sort(value.evaluate(box, positions), axis=None)
            taken = taken[taken >= 0]
            places, bits = taken >> 3, (1 << (taken & 7)).astype(np.uint8)
            if (taken[1:] == taken[:-1]).any() or (seen[places] & bits).any():
                return True
            np.bitwise_or.at(seen, places, bits)
    return False
