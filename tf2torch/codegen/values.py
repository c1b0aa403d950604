"""What a converter knows of a tensor: it is computed in `forward`, or constant, or made of sizes."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from tf2torch.checkpoint import Tensor
from tf2torch.codegen.registry import Unsupported
from tf2torch.codegen.syntax import Code, code
from tf2torch.common.dtypes import Array
from tf2torch.graph import PartialShape

Order = tuple[int, ...]  # for each of torch's axes, the one of TensorFlow's that it is
Size = int | Code  # a Python int, known now or only in `forward`


@dataclass(frozen=True, eq=False)
class Value:
    """A torch tensor. `dtype` and `shape` are TensorFlow's, and any integer type may stand for another."""

    code: Code
    dtype: str
    shape: PartialShape | None
    permuted: Order = ()  # empty if the axes are in TensorFlow's order
    mask: Value | None = None  # as Keras passes it along: true for the steps that count

    @property
    def rank(self) -> int:
        if self.shape is None:
            raise Unsupported("the number of its input's axes is not known. Pass --input-shape")
        return len(self.shape)

    @property
    def order(self) -> Order:
        return self.permuted or tuple(range(self.rank))

    @property
    def torch_shape(self) -> PartialShape | None:
        return None if self.shape is None else tuple(self.shape[axis] for axis in self.order)

    def dim(self, axis: int) -> int:
        """Torch's number for one of TensorFlow's axes. The last is -1."""
        if not self.permuted and axis < 0:
            return axis
        dim = self.order.index(axis % self.rank)
        return -1 if dim == self.rank - 1 and dim > 1 else dim

    def size(self, axis: int) -> Size:
        """Of one of TensorFlow's axes."""
        known = None if self.shape is None else self.shape[axis]
        return code("x.shape[dim]", x=self, dim=self.dim(axis)) if known is None else known


@dataclass(frozen=True, eq=False)
class Constant:
    """Known before the model runs. A weight must stay a parameter, so its values may never shape the code."""

    tensor: Tensor
    is_weight: bool = False

    @property
    def dtype(self) -> str:
        return self.tensor.dtype.name

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensor.shape

    @cached_property
    def array(self) -> Array:
        return self.tensor.read()


@dataclass(frozen=True, eq=False)
class Sizes:
    """A shape, a part of one, or arithmetic on it. It stays in Python, where `torch.export` can follow it."""

    items: tuple[Size, ...]
    is_scalar: bool = False
    dtype: str = "int32"

    @property
    def shape(self) -> tuple[int, ...]:
        return () if self.is_scalar else (len(self.items),)


Term = Value | Constant | Sizes


def channels_first_order(rank: int) -> Order:
    return (0, rank - 1, *range(1, rank - 1)) if rank > 2 else tuple(range(rank))


def as_permuted(order: Order) -> Order:
    return () if order == tuple(range(len(order))) else order
