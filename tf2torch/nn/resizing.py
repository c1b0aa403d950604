"""Ways to change an image's size that torch's own modules get subtly wrong."""

from collections.abc import Sequence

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
        return resize_bilinear_v1(input, self.size)

    def extra_repr(self) -> str:
        return f"size={self.size}"


def resize_bilinear_v1(image: Tensor, size: Sequence[int]) -> Tensor:
    """TF1's default bilinear resize, in which output i reads the input at i × in / out."""
    image = image if image.is_floating_point() else image.float()
    return _resize_axis(_resize_axis(image, -1, size[1]), -2, size[0])


def resize_nearest_corners(image: Tensor, size: Sequence[int]) -> Tensor:
    """Nearest neighbours with align_corners, which `interpolate` lacks."""
    for axis, wanted in zip((-2, -1), size, strict=True):
        step = (image.shape[axis] - 1) / max(wanted - 1, 1)
        image = image.index_select(axis, (torch.arange(wanted, device=image.device) * step + 0.5).long())
    return image


def resample(image: Tensor, size: Sequence[int], method: str, antialias: bool = False) -> Tensor:
    """tf.image.resize by bicubic, lanczos3 or lanczos5, whose kernels are not torch's."""
    for axis, wanted in zip((-2, -1), size, strict=True):
        step = image.shape[axis] / wanted
        centres = (torch.arange(wanted, device=image.device) + 0.5) * step - 0.5
        if method == "bicubic" and not antialias:  # TensorFlow looks these weights up in a table
            centres = (centres * 1024).round() / 1024
        distance = (centres[:, None] - torch.arange(image.shape[axis], device=image.device)).abs()
        distance = distance / max(step, 1) if antialias else distance
        if method == "bicubic":
            near, far = (1.5 * distance - 2.5) * distance**2 + 1, ((2.5 - 0.5 * distance) * distance - 4) * distance + 2
            weights = torch.where(distance < 1, near, far) * (distance < 2)
        else:
            radius = int(method.removeprefix("lanczos"))
            weights = distance.sinc() * (distance / radius).sinc() * (distance < radius)
        weights = (weights / weights.sum(1, keepdim=True)).to(image.dtype)
        image = (image.transpose(axis, -1) @ weights.T).transpose(axis, -1)
    return image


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


def space_to_batch(x: Tensor, blocks: Sequence[int]) -> Tensor:
    """tf.space_to_batch_nd without its padding. The channels are last."""
    for axis, block in reversed(list(enumerate(blocks, 1))):
        x = torch.unflatten(x, axis, (-1, block)).movedim(axis + 1, 0).flatten(0, 1)
    return x


def batch_to_space(x: Tensor, blocks: Sequence[int]) -> Tensor:
    """tf.batch_to_space without its crop. The channels are last."""
    for axis, block in enumerate(blocks, 1):
        x = torch.unflatten(x, 0, (block, -1)).movedim(0, axis + 1).flatten(axis, axis + 1)
    return x
