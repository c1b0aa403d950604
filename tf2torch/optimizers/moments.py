"""Send a slot through the lazy expression that makes its weight.

If torch's parameter is a × weight + b, its gradients are TensorFlow's divided by a. So first moments are divided by
a, second moments by a², and b drops out. Moves and cuts apply as they are.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tf2torch.checkpoint import Tensor
from tf2torch.common.dtypes import DType
from tf2torch.plan import build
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
