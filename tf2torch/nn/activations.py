"""Activations that torch lacks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn


class PReLU(nn.Module):
    """A slope for each position. `shape` is (C, H, W) for an (N, C, H, W) input, with 1 along shared axes."""

    def __init__(self, shape: int | Sequence[int], init: float = 0.25, device: Any = None, dtype: Any = None) -> None:
        super().__init__()
        sizes = (shape,) if isinstance(shape, int) else tuple(shape)
        self.weight = nn.Parameter(torch.full(sizes, float(init), device=device, dtype=dtype))

    def forward(self, input: Tensor) -> Tensor:
        sizes = input.shape[1:]
        # Broadcasting alone would line the slopes up with the wrong axes, or enlarge the input.
        if len(sizes) != self.weight.ndim or any(
            slopes != 1 and slopes != size for slopes, size in zip(self.weight.shape, sizes, strict=True)
        ):
            raise ValueError(
                f"PReLU({self.extra_repr()}) does not fit an input of shape {tuple(input.shape)}. "
                "Its shape names every axis after the batch, channels first, with 1 along shared axes."
            )
        return torch.where(input >= 0, input, self.weight * input)

    def extra_repr(self) -> str:
        return str(tuple(self.weight.shape))


def sparsemax(x: Tensor, dim: int) -> Tensor:
    """The closest probability distribution, in which small entries are exactly 0."""
    ordered = x.sort(dim, descending=True).values
    shifts = (ordered.cumsum(dim) - 1) / torch.ones_like(x).cumsum(dim)
    return (x - shifts.amax(dim, keepdim=True)).relu()


def ternary(kernel: Tensor, threshold: float | None) -> Tensor:
    """The kernel as TernaryDense applies it. The gradient passes straight through the rounding."""
    size = kernel.abs().mean()
    signs = kernel.sign() * (kernel.abs() > (size / 2 if threshold is None else threshold))
    rounded = kernel + (signs - kernel).detach()
    return rounded * size if threshold is None else rounded
