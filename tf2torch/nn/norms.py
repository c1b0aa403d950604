"""Normalisation that torch lacks."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional


class FrozenBatchNorm(nn.modules.batchnorm._BatchNorm):
    """Uses its running statistics in training too, as Keras does with a frozen layer. Takes any number of axes."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.batch_norm(input, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)


class Normalization(nn.Module):
    """Keras' Normalization. `shape` is that of the buffers `mean` and `variance`, which broadcast over the input."""

    mean: Tensor
    variance: Tensor

    def __init__(self, shape: int | Sequence[int], invert: bool = False, dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self.invert = invert
        self.register_buffer("mean", torch.zeros(shape, dtype=dtype))
        self.register_buffer("variance", torch.ones(shape, dtype=dtype))

    def forward(self, input: Tensor) -> Tensor:
        # Torch's float32 root may be off in its last bit. Apple's GPUs have no float64.
        variance = self.variance if self.variance.is_mps else self.variance.double()
        x, deviation = input.to(self.mean.dtype), variance.sqrt().to(self.mean.dtype).clamp(min=1e-7)
        return self.mean + x * deviation if self.invert else (x - self.mean) / deviation


class LiveBatchNorm(nn.modules.batchnorm._BatchNorm):
    """Uses the batch's statistics in evaluation mode too, as Keras does in a call with training=True."""

    def forward(self, input: Tensor) -> Tensor:
        running = (self.running_mean, self.running_var) if self.training else (None, None)
        return functional.batch_norm(input, *running, self.weight, self.bias, True, self.momentum or 0, self.eps)
