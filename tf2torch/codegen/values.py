"""What a converter knows of a tensor: it is computed in `forward`, or constant, or made of sizes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tf2torch.checkpoint import Tensor
from tf2torch.codegen.registry import Unsupported
from tf2torch.codegen.syntax import Code, code
from tf2torch.common.dtypes import Array
from tf2torch.graph import PartialShape

Order = tuple[int, ...]  # for each of torch's axes, the one of TensorFlow's that it is


def _operator(template: str, neutral: int | None = None) -> Callable[[Symbol, Any], Symbol]:
    def apply(self: Symbol, other: Any) -> Symbol:
        return self if other == neutral else Symbol(code(template, a=self, b=other))

    return apply


@dataclass(frozen=True, eq=False)
class Symbol:
    """A Python number that is known only in `forward`, such as a free size. Arithmetic on it writes code."""

    code: Code

    __add__, __radd__ = _operator("a + b", 0), _operator("b + a", 0)
    __sub__, __rsub__ = _operator("a - b", 0), _operator("b - a")
    __mul__, __rmul__ = _operator("a * b", 1), _operator("b * a", 1)
    __floordiv__, __rfloordiv__ = _operator("a // b", 1), _operator("b // a")
    __truediv__, __rtruediv__ = _operator("a / b"), _operator("b / a")
    __mod__, __rmod__ = _operator("a % b"), _operator("b % a")

    def __neg__(self) -> Symbol:
        return Symbol(code("-a", a=self))


Size = int | Symbol


class Unpadded(NamedTuple):
    """What a tensor was before it got these zeros, which a convolution can add by itself."""

    value: Value
    amounts: tuple[int, ...]  # on both sides of each axis after the channels


class Unmoved(NamedTuple):
    """The same features, flattened with the channels first. A dense layer can reorder its kernel to take those."""

    value: Value
    channels: int


@dataclass(frozen=True, eq=False)
class Value:
    """A torch tensor. `dtype` and `shape` are TensorFlow's: see `held_as`."""

    code: Code
    dtype: str
    shape: PartialShape | None
    permuted: Order = ()  # empty if the axes are in TensorFlow's order
    mask: Value | None = None  # as Keras passes it along: true for the steps that count
    shortcut: Unpadded | Unmoved | None = None  # if all readers take it, the steps that it skips are dropped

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
        return Symbol(code("x.shape[dim]", x=self, dim=self.dim(axis))) if known is None else known

    @property
    def sizes(self) -> list[Size]:
        return [self.size(axis) for axis in range(self.rank)]

    def dims(self, axes: Iterable[int]) -> int | tuple[int, ...]:
        dims = sorted(self.order.index(axis % self.rank) for axis in axes) if self.permuted else list(axes)
        return dims[0] if len(dims) == 1 else tuple(dims)

    def without(self, axes: Iterable[int]) -> tuple[PartialShape | None, Order]:
        """Its shape and order once these axes are gone."""
        if self.shape is None:
            return None, ()
        gone = {axis % self.rank for axis in axes}
        kept = [axis for axis in range(self.rank) if axis not in gone]
        return tuple(self.shape[a] for a in kept), tuple(kept.index(a) for a in self.order if a in kept)


@dataclass(frozen=True, eq=False)
class Constant:
    """Known before the model runs. A weight must stay a parameter, so its values may never shape the code."""

    tensor: Tensor
    is_weight: bool = False
    is_frozen: bool = False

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

    array: Array  # of objects: numbers and symbols
    dtype: str = "int32"

    @classmethod
    def of(cls, items: Any, dtype: str = "int32") -> Sizes:
        return cls(np.array(items, object), dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape)

    @property
    def is_known(self) -> bool:
        return not any(isinstance(item, Symbol) for item in self.array.flat)


Term = Value | Constant | Sizes


def channels_first_order(rank: int) -> Order:
    return (0, rank - 1, *range(1, rank - 1)) if rank > 2 else tuple(range(rank))


def as_permuted(order: Order) -> Order:
    return () if order == tuple(range(len(order))) else order


def static(sizes: Sequence[Size]) -> PartialShape:
    return tuple(size if isinstance(size, int) and size >= 0 else None for size in sizes)


def held_as(dtype: str) -> str:
    """Torch indexes with int64, and lacks many ops for other integers. Half precision is for the user to turn on."""
    return "int64" if "int" in dtype else "float32" if dtype in ("float16", "bfloat16", "") else dtype


def compact(sizes: Any) -> Any:
    """One number for a tuple of equal ones."""
    return (sizes[0] if len(set(sizes)) == 1 else tuple(sizes)) if isinstance(sizes, tuple | list) else sizes
