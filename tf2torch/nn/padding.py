"""TensorFlow's SAME padding, which depends on the input's size and puts the odd element last."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

Size = int | Sequence[int]
Padding = Literal["valid", "same"]


def per_axis(size: Size, rank: int) -> tuple[int, ...]:
    sizes = (size,) * rank if isinstance(size, int) else tuple(size)
    if len(sizes) != rank:
        raise ValueError(f"Expected one number or {rank} of them, not {size}.")
    return sizes


def is_same(padding: Padding) -> bool:
    if padding not in ("valid", "same"):
        raise ValueError(f'padding must be "valid" or "same", not {padding!r}.')
    return padding == "same"


def spans(kernel_size: Sequence[int], dilation: Size) -> list[int]:
    """How far a dilated kernel reaches along each axis."""
    gaps = per_axis(dilation, len(kernel_size))
    return [(size - 1) * gap + 1 for size, gap in zip(kernel_size, gaps, strict=True)]


def pad_same(x: Tensor, kernel_size: Sequence[int], stride: Size = 1, dilation: Size = 1, value: float = 0) -> Tensor:
    """Pad the last axes so that an unpadded window gives ceil(size / stride) outputs along each."""
    rank = len(kernel_size)
    amounts: list[int] = []
    for size, span, step in zip(x.shape[-rank:], spans(kernel_size, dilation), per_axis(stride, rank), strict=True):
        total = max(span - 1 - (size - 1) % step, 0)
        amounts[:0] = total // 2, total - total // 2  # torch lists the last axis first
    return functional.pad(x, amounts, value=value)


def mirror_pad(x: Tensor, amounts: Sequence[Sequence[int]], repeat_edge: bool) -> Tensor:
    """tf.pad in the mode SYMMETRIC, or without `repeat_edge` REFLECT. `amounts` has a pair for each axis."""
    skipped = 0 if repeat_edge else 1
    for axis, (before, after) in enumerate(amounts):
        if before or after:
            first, last = x.narrow(axis, skipped, before), x.narrow(axis, x.shape[axis] - skipped - after, after)
            x = torch.cat([first.flip(axis), x, last.flip(axis)], axis)
    return x
