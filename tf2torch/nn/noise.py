"""Keras' kinds of dropout and noise that torch lacks. All give back their input in evaluation mode."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional


class SharedDropout(nn.Dropout):
    """Drops the same entries all along the axes `shared`, as Keras does with a `noise_shape`."""

    def __init__(self, p: float, shared: Sequence[int]) -> None:
        super().__init__(p)
        self.shared = tuple(shared)

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return input
        shape = [1 if axis in self.shared else size for axis, size in enumerate(input.shape)]
        return input * functional.dropout(input.new_ones(shape), self.p)


class GaussianDropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return input * (1 + torch.randn_like(input) * (self.p / (1 - self.p)) ** 0.5) if self.training else input


class GaussianNoise(nn.Module):
    def __init__(self, std: float) -> None:
        super().__init__()
        self.std = std

    def forward(self, input: Tensor) -> Tensor:
        return input + self.std * torch.randn_like(input) if self.training else input
