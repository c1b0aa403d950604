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


def arrangements(value: Tensor, shape: Shape, channels_first: bool) -> Iterator[Tensor]:
    """TensorFlow's value in each arrangement that has this shape, the likeliest first."""
    if value.numel() != math.prod(shape):
        return
    axes = tuple(range(value.ndim))
    moved = _channels_first_order(value.ndim)
    usual = [moved, axes] if channels_first else [axes, moved]
    framed = []
    if value.ndim > 3:  # behind a time axis, which may be folded into the batch either way round
        framed = [(0, 1, axes[-1], *axes[2:-1]), (1, 0, axes[-1], *axes[2:-1]), (1, 0, *axes[2:])]
        usual = [*usual[:1], *framed[:1], *usual[1:]] if channels_first else usual
    seen = set()
    others = list(permutations(axes)) if value.ndim <= 5 else []
    for merging, orders in ((False, usual), (True, usual), (False, others), (True, [*framed, *others[:24]])):
        for order in orders:
            sizes = [value.shape[axis] for axis in order]
            cuts, wanted = set(accumulate(sizes, mul, initial=1)), set(accumulate(shape, mul, initial=1))
            key = tuple(axis for axis in order if value.shape[axis] != 1)
            if key not in seen and (cuts == wanted or (merging and (cuts <= wanted or wanted <= cuts))):
                seen.add(key)
                yield value.permute(order).reshape(shape)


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
    scale = expected.abs().double().nan_to_num(0, 0, 0).square().mean().sqrt().clamp(min=1e-30)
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
