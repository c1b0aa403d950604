"""Lazy tensors. Each knows its shape up front and can compute any box of itself from boxes of its inputs.

That one property lets the engine stream a tensor of any size through any chain of operations.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from math import prod

import numpy as np

from tf2torch.checkpoint import Tensor
from tf2torch.common import boxes
from tf2torch.common.boxes import Box, Shape
from tf2torch.common.dtypes import Array, DType

Needs = Sequence[tuple["Expr", Box]]


@dataclass(frozen=True, slots=True)
class Expr:
    shape: Shape
    dtype: DType

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def inputs(self) -> Sequence[Expr]:
        return ()

    def needs(self, box: Box) -> Needs:
        """The boxes of the inputs from which this box is computed."""
        return [(value, box) for value in self.inputs()]

    def compute(self, box: Box, parts: Sequence[Array]) -> Array:
        """This box, from what `needs` asked for. May return a view, and never changes `parts`."""
        raise NotImplementedError

    def evaluate(self, box: Box, fetch: Callable[[Tensor, Box], Array]) -> Array:
        return self.compute(box, [value.evaluate(part, fetch) for value, part in self.needs(box)])

    def reads(self, box: Box) -> Iterator[tuple[Tensor, Box]]:
        for value, part in self.needs(box):
            yield from value.reads(part)

    def sources(self) -> list[Tensor]:
        return list(dict.fromkeys(tensor for value in self.inputs() for tensor in value.sources()))


@dataclass(frozen=True, slots=True)
class Source(Expr):
    tensor: Tensor

    def evaluate(self, box: Box, fetch: Callable[[Tensor, Box], Array]) -> Array:
        return fetch(self.tensor, box)

    def reads(self, box: Box) -> Iterator[tuple[Tensor, Box]]:
        yield self.tensor, box

    def sources(self) -> list[Tensor]:
        return [self.tensor]


@dataclass(frozen=True, slots=True)
class Constant(Expr):
    values: tuple[float, ...]  # one for all elements, or one for each

    def compute(self, box: Box, parts: Sequence[Array]) -> Array:
        values: Array = np.array(self.values, self.dtype.numpy)
        if len(values) == 1:
            return np.broadcast_to(values.reshape(()), boxes.extents(box))
        part: Array = values.reshape(self.shape)[boxes.index(box)]
        return part


@dataclass(frozen=True, slots=True)
class Held(Expr):
    """Values that are in memory already."""

    name: str
    values: Array = field(compare=False)

    def compute(self, box: Box, parts: Sequence[Array]) -> Array:
        return np.asarray(self.values[boxes.index(box)])


@dataclass(frozen=True, slots=True)
class Recoded(Held):
    """A tensor that no output format has a type for, such as one of strings, in a type that they do have."""

    tensor: Tensor

    def sources(self) -> list[Tensor]:
        return [self.tensor]


@dataclass(frozen=True, slots=True)
class Unary(Expr):
    value: Expr

    def inputs(self) -> Sequence[Expr]:
        return (self.value,)

    def sources(self) -> list[Tensor]:
        return self.value.sources()


@dataclass(frozen=True)
class Derived(Expr):
    """Any function of whole tensors, computed in float64. It is for small results, since each box computes all."""

    values: tuple[Expr, ...]
    function: Callable[..., Array]

    def inputs(self) -> Sequence[Expr]:
        return self.values

    def needs(self, box: Box) -> Needs:
        return [(value, boxes.whole(value.shape)) for value in self.values]

    def compute(self, box: Box, parts: Sequence[Array]) -> Array:
        result = np.reshape(self.function(*(part.astype(np.float64) for part in parts)), self.shape)
        return np.asarray(result[boxes.index(box)]).astype(self.dtype.numpy)
