"""Errors between tensors, and the ways in which TensorFlow's axes may correspond to torch's."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import accumulate, permutations
from operator import mul
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tf2torch.common.boxes import Shape

# Rounding alone stays within a few times the measured floor; the mildest real faults lie some hundred times above.
MARGIN = 10
UNRELATED = 0.7  # an error at which two tensors have little to do with each other
_MAP_SIZE = 64


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """Relative L2. Infinite for another shape and for any NaN, so that neither can pass."""
    if actual.shape != expected.shape:
        return math.inf
    if not (actual.is_complex() or expected.is_complex()) and actual.dtype != expected.dtype:
        actual, expected = actual.double(), expected.double()
    elif actual.dtype.itemsize < 4 or not (actual.is_floating_point() or actual.is_complex()):
        actual, expected = actual.float(), expected.float()
    gap, size = float(torch.dist(actual, expected).abs()), float(torch.linalg.vector_norm(expected))
    if not (math.isfinite(gap) and math.isfinite(size)):
        finite = ~(expected.isinf() & (actual == expected))  # a mask's -inf may be on both sides
        wide = torch.promote_types(expected.dtype, torch.float64)
        actual, expected = actual[finite].to(wide), expected[finite].to(wide)
        gap, size = float(torch.dist(actual, expected).abs()), float(torch.linalg.vector_norm(expected))
    if not (math.isfinite(gap) and math.isfinite(size)):
        return math.inf
    return gap / size if size else math.inf if gap else 0.0


def typical_size(value: Tensor) -> Tensor:
    return value.abs().double().nan_to_num(0, 0, 0).square().mean().sqrt()


def equal_elements(actual: Tensor, expected: Tensor, limit: float) -> Tensor:
    return (actual - expected).abs() <= limit * (expected.abs() + typical_size(expected))


def arrangements(value: Tensor, shape: Shape, channels_first: bool, may_turn: bool = True) -> Iterator[Tensor]:
    """TensorFlow's value in each arrangement that has this shape, the likeliest first."""
    for order, is_turned in axis_orders(value.shape, shape, channels_first):
        if may_turn or not is_turned:
            yield value.permute(order).reshape(shape)


def axis_orders(given: Shape, shape: Shape, channels_first: bool) -> Iterator[tuple[tuple[int, ...], bool]]:
    """The orders of axes that can be reshaped to `shape`. One is turned if this kind of layer usually has another."""
    if math.prod(given) != math.prod(shape):
        return

    def long_axes(order: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(axis for axis in order if given[axis] != 1)

    axes, moved = tuple(range(len(given))), _channels_first_order(len(given))
    usual, opposite = ([moved], axes) if channels_first else ([axes], moved)
    time_first = []
    if len(given) > 3:  # behind a time axis, which may be folded into the batch either way round
        usual += [(0, 1, axes[-1], *axes[2:-1])] if channels_first else []
        time_first = [(1, 0, axes[-1], *axes[2:-1]), (1, 0, *axes[2:])]
    likely, others = [*usual, opposite], list(permutations(axes)) if len(given) <= 5 else []
    seen, wanted = set(), set(accumulate(shape, mul, initial=1))
    for merging, orders in ((False, likely), (True, likely), (False, others), (True, [*time_first, *others[:24]])):
        for order in orders:
            cuts, key = set(accumulate((given[axis] for axis in order), mul, initial=1)), long_axes(order)
            if key not in seen and (cuts == wanted or (merging and (cuts <= wanted or wanted <= cuts))):
                seen.add(key)
                yield order, key not in map(long_axes, usual)


def usual_arrangement(value: Tensor, channels_first: bool) -> Tensor:
    return value.permute(_channels_first_order(value.ndim)) if channels_first else value


def _channels_first_order(rank: int) -> tuple[int, ...]:
    return (0, rank - 1, *range(1, rank - 1)) if rank > 2 else tuple(range(rank))


def perturb(value: Tensor, size: float, seed: int = 0) -> Tensor:
    """The value with relative noise, as if it had been rounded differently."""
    generator = torch.Generator().manual_seed(seed)
    noise = torch.randn(min(value.numel(), 65521), generator=generator).to(value.device)
    spread = noise.repeat(-(-value.numel() // max(len(noise), 1)))[: value.numel()].view(value.shape)
    return torch.addcmul(value, value, spread.to(value.real.dtype), value=size)


def tensors_in(value: Any, name: str = "") -> Iterator[tuple[str, Tensor]]:
    """The tensors of a nested result, each with its place in it."""
    if isinstance(value, Tensor):
        yield name, value
        return
    if hasattr(value, "_asdict"):
        value = value._asdict()
    elif hasattr(value, "__dataclass_fields__") and not isinstance(value, dict):
        value = vars(value)
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list | tuple) else ()
    for key, inner in items:
        yield from tensors_in(inner, f"{name}.{key}" if name else str(key))


def difference_map(
    actual: Tensor, expected: Tensor, channels_first: bool
) -> tuple[list[list[float]] | None, tuple[str, str]]:
    """Where the two differ, relative to the typical size of a value, and the names of the map's axes."""
    if actual.shape != expected.shape or not actual.numel():
        return None, ("", "")
    scale = typical_size(expected).clamp(min=1e-30)
    squares = ((actual - expected).abs().double() / scale).nan_to_num(1e3, 1e3).square()
    if squares.ndim >= 4:
        squares = squares if channels_first else squares.movedim(-1, 1)
        plane, axes = squares.flatten(0, -3).mean(0), ("height", "width")
    elif squares.ndim == 3:
        plane, axes = (squares if channels_first else squares.mT).mean(0), ("channel", "position")
    else:
        plane, axes = squares.reshape(len(squares) if squares.ndim == 2 else 1, -1), ("sample", "channel")
    size = (min(plane.shape[0], _MAP_SIZE), min(plane.shape[1], _MAP_SIZE))
    pooled = functional.adaptive_max_pool2d(plane.sqrt()[None], size)[0]
    return [[float(f"{cell:.3g}") for cell in row] for row in pooled.tolist()], axes
