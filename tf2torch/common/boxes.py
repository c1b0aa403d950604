"""A box is a rectangular part of a tensor: one (start, stop) pair per axis."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import product
from math import prod
from typing import Any

Shape = tuple[int, ...]
Box = tuple[tuple[int, int], ...]
MAX_RANK = 32


@lru_cache(maxsize=1024)
def whole(shape: Shape) -> Box:
    return tuple([(0, size) for size in shape])


def extents(box: Box) -> Shape:
    return tuple([stop - start for start, stop in box])


def volume(box: Box) -> int:
    return prod(extents(box))


def with_axis(box: Box, axis: int, start: int, stop: int) -> Box:
    return (*box[:axis], (start, stop), *box[axis + 1 :])


def intersect(a: Box, b: Box) -> Box | None:
    shared = tuple((max(a0, b0), min(a1, b1)) for (a0, a1), (b0, b1) in zip(a, b, strict=True))
    return shared if all(start < stop for start, stop in shared) else None


def contains(outer: Box, inner: Box) -> bool:
    return all(o0 <= i0 and i1 <= o1 for (o0, o1), (i0, i1) in zip(outer, inner, strict=True))


def relative(box: Box, origin: Box) -> Box:
    """`box` in the coordinates of an array that holds `origin`."""
    return tuple([(start - base, stop - base) for (start, stop), (base, _) in zip(box, origin, strict=True)])


def index(box: Box) -> tuple[Any, ...]:
    """The NumPy index for a box. The ellipsis keeps a scalar an array."""
    return (*[slice(start, stop) for start, stop in box], ...)


def grid(box: Box, tile: Sequence[int]) -> Iterator[Box]:
    """Cut a box into tiles, in row-major order."""
    return product(
        *(
            [(low, min(low + step, stop)) for low in range(start, stop, max(step, 1))]
            for (start, stop), step in zip(box, tile, strict=True)
        )
    )


def leading_tile(shape: Shape, elements: int) -> Shape:
    """The largest tile of at most `elements` that cuts only leading axes."""
    tile = []
    for size in reversed(shape):
        tile.append(max(1, min(size, elements)))
        elements //= max(size, 1)
    return tuple(reversed(tile))


def run_length(shape: Shape, box: Box) -> int:
    """How many elements of the box at a time lie side by side in a row-major tensor."""
    length = 1
    for size, (start, stop) in zip(reversed(shape), reversed(box), strict=True):
        length *= stop - start
        if stop - start != size:
            break
    return length


def run_starts(shape: Shape, box: Box) -> list[int]:
    """The flat index at which each of those runs starts."""
    starts, stride, within_run = [0], 1, True
    for size, (start, stop) in zip(reversed(shape), reversed(box), strict=True):
        steps = [start] if within_run else range(start, stop)
        starts = [step * stride + inner for step in steps for inner in starts]
        within_run = within_run and stop - start == size
        stride *= size
    return starts
