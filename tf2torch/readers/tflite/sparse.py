"""TFLite's sparse tensors: one level per axis, dense or compressed, then dense levels within a block."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

from tf2torch.checkpoint import Tensor
from tf2torch.common.boxes import Shape
from tf2torch.common.dtypes import Array
from tf2torch.common.errors import SourceError


@dataclass(slots=True)
class Sparsity:
    order: tuple[int, ...]  # the axis of each level; those past the tensor's own run within a block
    blocked_axes: tuple[int, ...]
    levels: list[int | tuple[Tensor, Tensor]]  # a dense level's size, or a compressed one's segments and indices

    def densify(self, stored: Tensor, shape: Shape) -> Array:
        import numpy as np

        sizes, steps = self._axes(shape)
        places = np.zeros(1, "int64")  # the flat index of each entry of the current level
        for axis, level in zip(self.order, self.levels, strict=True):
            if isinstance(level, int):
                _require(level == sizes[axis] and len(places) * level <= prod(shape))
                places = (places[:, None] + np.arange(level) * steps[axis]).reshape(-1)
                continue
            segments, indices = (vector.read().astype("int64") for vector in level)
            counts = np.diff(segments)
            _require(len(counts) == len(places) and segments[:1].tolist() == [0] and segments[-1] == len(indices))
            _require(bool((counts >= 0).all() and ((indices >= 0) & (indices < sizes[axis])).all()))
            places = np.repeat(places, counts) + indices * steps[axis]
        _require(len(np.unique(places)) == len(places) == stored.size)
        dense = np.zeros(prod(shape), stored.dtype.numpy)
        dense[places] = stored.read()
        return dense.reshape(shape)

    def _axes(self, shape: Shape) -> tuple[list[int], list[int]]:
        """The size of each axis once blocks are split off, and how far one step along it goes."""
        total = len(shape) + len(self.blocked_axes)
        _require(sorted(self.order) == list(range(total)) and len(self.levels) == total)
        sizes, steps = list(shape), [prod(shape[axis + 1 :]) for axis in range(len(shape))]
        _require(len(set(self.blocked_axes)) == len(self.blocked_axes))
        for inner, axis in enumerate(self.blocked_axes, len(shape)):
            level = self.levels[self.order.index(inner)]
            block = level if isinstance(level, int) else 0
            _require(0 <= axis < len(shape) and block > 0 and shape[axis] % block == 0)
            sizes.append(block)
            steps.append(steps[axis])
            sizes[axis] //= block
            steps[axis] *= block
        return sizes, steps


def _require(condition: bool) -> None:
    if not condition:
        raise SourceError("its sparse indices do not fit its shape. The file is corrupt: fetch or convert it again.")
