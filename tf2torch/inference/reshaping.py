"""The `rearrange` ops that may take a tensor from one shape to another."""

from __future__ import annotations

from math import prod
from typing import Any

from tf2torch.common.boxes import Shape
from tf2torch.inference.proposal import Ops
from tf2torch.recipes.convolutions import CONV

_AXES = "abcdefghijkl"


def rearrange(pattern: str, **sizes: int) -> dict[str, Any]:
    return {"rearrange": {"pattern": pattern, "sizes": sizes} if sizes else pattern}


def reshapings(shape: Shape, wanted: Shape, may_permute: bool) -> list[Ops]:
    """The ops that give the wanted shape, each with the values in another order.

    Axes of size 1 come and go freely, but the others move only with `may_permute`.
    """
    if prod(shape) != prod(wanted):
        return []
    if not may_permute and min(len(shape), len(wanted)) > 1 and shape[0] != wanted[0]:
        return []
    found: dict[tuple[int, ...], Ops] = {}
    for order in _usual_orders(len(shape)) if may_permute else [tuple(range(len(shape)))]:
        moved = tuple(axis for axis in order if shape[axis] != 1)
        if [shape[axis] for axis in moved] == [size for size in wanted if size != 1]:
            names = iter(moved)
            left = " ".join("1" if size == 1 else _AXES[axis] for axis, size in enumerate(shape))
            right = " ".join("1" if size == 1 else _AXES[next(names)] for size in wanted)
            found.setdefault(moved, [] if left == right else [rearrange(f"{left} -> {right}".strip())])
    return list(found.values()) or _between_dense_and_conv(shape, wanted)


def _usual_orders(rank: int) -> list[tuple[int, ...]]:
    axes = tuple(range(rank))
    if rank < 2:
        return [axes]
    first, middle, last = axes[0], axes[1:-1], axes[-1]
    kernel_orders = [CONV.order(rank), tuple(map(CONV.order(rank).index, axes))]  # to torch's layout, and back
    return [axes, *kernel_orders, (last, first, *middle), (first, last, *middle), (*axes[1:], first)]


def _between_dense_and_conv(shape: Shape, wanted: Shape) -> list[Ops]:
    """A convolution whose kernel covers a whole patch is a dense layer on that patch."""
    short, long = sorted((shape, wanted), key=len)
    if len(short) != 2 or not 2 < len(long) <= 5 or short[0] != long[0]:
        return []
    spatial = "dhw"[5 - len(long) :]
    axes, sizes = " ".join(spatial), dict(zip(spatial, long[2:], strict=True))
    merged = [f"o ({axes} i)", f"o (i {axes})"] if long[1] > 1 else [f"o ({axes} i)"]
    if short is shape:
        return [[rearrange(f"{flat} -> o i {axes}", **sizes)] for flat in merged]
    return [[rearrange(f"o i {axes} -> {flat}")] for flat in merged]


def reorder_blocks(order: list[int]) -> Ops:
    if order == sorted(order):
        return []
    select = {"select": {"axis": 0, "indices": order}}
    return [rearrange("(t o) ... -> t o ...", t=len(order)), select, rearrange("t o ... -> (t o) ...")]
