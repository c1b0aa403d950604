"""Ways to change an image's size that torch's own modules get subtly wrong."""

import torch
from torch import Tensor, nn

from tf2torch.nn.padding import Size, per_axis


class ResizeBilinearV1(nn.Module):
    """TF1's default bilinear resize, (N, C, H, W) -> (N, C, *size).

    Output i reads the input at i × in / out, which is neither of `interpolate`'s two conventions.
    """

    def __init__(self, size: Size) -> None:
        super().__init__()
        self.size = per_axis(size, 2)
        if min(self.size) < 1:
            raise ValueError(f"size must be positive, not {size}.")

    def forward(self, input: Tensor) -> Tensor:
        image = input if input.is_floating_point() else input.float()
        return _resize_axis(_resize_axis(image, -1, self.size[1]), -2, self.size[0])

    def extra_repr(self) -> str:
        return f"size={self.size}"


def _resize_axis(image: Tensor, axis: int, size: int) -> Tensor:
    length = image.shape[axis]
    # TensorFlow computes positions in float32, whatever the image's dtype.
    position = torch.arange(size, dtype=torch.float32, device=image.device) * (length / size)
    before, after = (
        image.index_select(axis, index.long().clamp(max=length - 1)) for index in (position.floor(), position.ceil())
    )
    fraction = position.frac().to(image.dtype).reshape(size, *[1] * (-axis - 1))
    return before + (after - before) * fraction


class DepthToSpace(nn.Module):
    """tf.nn.depth_to_space, (N, b × b × C, H, W) -> (N, C, H × b, W × b).

    nn.PixelShuffle gives the same shape, but reads the channels as C × b × b.
    """

    def __init__(self, block_size: int) -> None:
        super().__init__()
        if block_size < 1:
            raise ValueError(f"block_size must be positive, not {block_size}.")
        self.block_size = block_size

    def forward(self, input: Tensor) -> Tensor:
        blocks = torch.unflatten(input, -3, (self.block_size**2, -1))
        return torch.pixel_shuffle(blocks.transpose(-4, -3).flatten(-4, -3), self.block_size)

    def extra_repr(self) -> str:
        return f"block_size={self.block_size}"


class SpaceToDepth(nn.Module):
    """tf.nn.space_to_depth, (N, C, H × b, W × b) -> (N, b × b × C, H, W).

    nn.PixelUnshuffle gives the same shape, but writes the channels as C × b × b.
    """

    def __init__(self, block_size: int) -> None:
        super().__init__()
        if block_size < 1:
            raise ValueError(f"block_size must be positive, not {block_size}.")
        self.block_size = block_size

    def forward(self, input: Tensor) -> Tensor:
        blocks = torch.unflatten(torch.pixel_unshuffle(input, self.block_size), -3, (-1, self.block_size**2))
        return blocks.transpose(-4, -3).flatten(-4, -3)

    def extra_repr(self) -> str:
        return f"block_size={self.block_size}"
