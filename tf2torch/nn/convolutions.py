"""Convolutions that pad and crop as TensorFlow does."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from tf2torch.nn.padding import Padding, Size, is_same, pad_same, spans


class _Unpadded(nn.Module):
    """Torch's constructor without its padding.

    What follows `stride` is keyword-only, so that a `padding` left in its place is not taken for a dilation.
    """

    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        *,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        settings = {"dilation": dilation, "groups": groups, "bias": bias, "device": device, "dtype": dtype}
        super().__init__(in_channels, out_channels, kernel_size, stride, **settings)


class _SameConv(_Unpadded):
    def forward(self, input: Tensor) -> Tensor:
        output: Tensor = super().forward(pad_same(input, self.kernel_size, self.stride, self.dilation))
        return output


class _SameConvTranspose(_Unpadded):
    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        if output_size is not None:
            raise ValueError("With SAME padding the output is always size × stride. Remove output_size.")
        rank = len(self.kernel_size)
        axes = list(zip(input.shape[-rank:], spans(self.kernel_size, self.dilation), self.stride, strict=True))
        # A kernel shorter than the stride leaves a tail that holds only the bias.
        uncropped = [(size - 1) * step + max(span, step) for size, span, step in axes]
        output: Tensor = super().forward(input, uncropped)
        for axis, (size, span, step) in enumerate(axes, -rank):
            output = output.narrow(axis, max(span - step, 0) // 2, size * step)
        return output.contiguous()


class SameConv1d(_SameConv, nn.Conv1d):
    """Conv1D with padding="same": (N, C, L) -> (N, out_channels, ceil(L / stride))."""


class SameConv2d(_SameConv, nn.Conv2d):
    """Conv2D with padding="same": each spatial size becomes ceil(size / stride)."""


class SameConv3d(_SameConv, nn.Conv3d):
    """Conv3D with padding="same": each spatial size becomes ceil(size / stride)."""


class SameConvTranspose1d(_SameConvTranspose, nn.ConvTranspose1d):
    """Conv1DTranspose with padding="same": (N, C, L) -> (N, out_channels, L × stride)."""


class SameConvTranspose2d(_SameConvTranspose, nn.ConvTranspose2d):
    """Conv2DTranspose with padding="same": each spatial size becomes size × stride."""


class SameConvTranspose3d(_SameConvTranspose, nn.ConvTranspose3d):
    """Conv3DTranspose with padding="same": each spatial size becomes size × stride."""


class SeparableConv2d(nn.Module):
    """SeparableConv2D: `depthwise`, then the 1×1 `pointwise`, which holds the bias."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | tuple[int, int],
        stride: int | tuple[int, int] = 1,
        *,
        padding: Padding = "valid",
        dilation: int | tuple[int, int] = 1,
        depth_multiplier: int = 1,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        conv = SameConv2d if is_same(padding) else nn.Conv2d
        middle, placed = in_channels * depth_multiplier, {"device": device, "dtype": dtype}
        self.depthwise: nn.Conv2d = conv(
            in_channels, middle, kernel_size, stride, dilation=dilation, groups=in_channels, bias=False, **placed
        )
        self.pointwise = nn.Conv2d(middle, out_channels, 1, bias=bias, **placed)

    def forward(self, input: Tensor) -> Tensor:
        output: Tensor = self.pointwise(self.depthwise(input))
        return output


def conv_transpose_to(
    x: Tensor, weight: Tensor, size: Sequence[int], *, stride: Sequence[int], dilation: Sequence[int], same: bool
) -> Tensor:
    """tf.nn.conv_transpose, which is told the size of its output."""
    whole = getattr(functional, f"conv_transpose{len(size)}d")(x, weight, stride=stride, dilation=dilation)
    amounts: list[int] = []
    for length, wanted in zip(whole.shape[2:], size, strict=True):
        start = max(length - wanted, 0) // 2 if same else 0
        amounts[:0] = -start, wanted + start - length
    return functional.pad(whole, amounts)
