"""The verbs with which ops and recipes make lazy tensors. Each checks what shapes can reveal."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import accumulate
from math import prod

import numpy as np

from tf2torch.checkpoint import Tensor
from tf2torch.common.boxes import Shape
from tf2torch.common.dtypes import DTYPES, DType, plain
from tf2torch.common.errors import CheckError
from tf2torch.plan.arithmetic import Cast, Combine, checked_cast
from tf2torch.plan.expr import Constant, Expr, Source
from tf2torch.plan.layout import Concat, Permute, Reshape, Take


class ShapeError(Exception):
    """An operation does not fit its input. The caller adds the rule and the path."""


def source(tensor: Tensor) -> Expr:
    return Source(tensor.shape, plain(tensor.dtype), tensor)


def constant(values: Sequence[float], shape: Shape, dtype: DType) -> Expr:
    whole = all(isinstance(value, int) and abs(value) < 2**63 for value in values)
    given = DTYPES["int64" if whole else "float64"]
    try:
        checked_cast(np.array(values, given.numpy), given, dtype)
    except CheckError as error:
        raise ShapeError(str(error)) from None
    return Constant(shape, dtype, tuple(values))


def full(shape: Shape, value: float, dtype: DType) -> Expr:
    return Constant(shape, dtype, (value,)) if value in (0, 1) else constant([value], shape, dtype)


def axis_of(value: Expr, axis: int) -> int:
    if not -value.ndim <= axis < value.ndim:
        raise ShapeError(f"shape {value.shape} has no axis {axis}.")
    return axis % value.ndim


def resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def permute(value: Expr, order: Sequence[int]) -> Expr:
    if isinstance(value, Permute):
        return permute(value.value, [value.order[axis] for axis in order])
    shape, order = _permuted(value.shape, tuple(order))
    return Permute(shape, value.dtype, value, order) if order else value


@lru_cache(maxsize=1024)
def _permuted(shape: Shape, order: tuple[int, ...]) -> tuple[Shape, tuple[int, ...]]:
    """The order is empty if it moves nothing. Alike layers get the same tuples, which saves memory."""
    return tuple(shape[axis] for axis in order), () if list(order) == sorted(order) else order


def reshape(value: Expr, shape: Sequence[int]) -> Expr:
    if prod(shape) != prod(value.shape):
        raise ShapeError(f"shape {value.shape} cannot become {tuple(shape)}: the sizes differ.")
    if isinstance(value, Reshape):
        value = value.value
    return value if tuple(shape) == value.shape else Reshape(tuple(shape), value.dtype, value)


def take(value: Expr, axis: int, indices: range | Sequence[int]) -> Expr:
    axis = axis_of(value, axis)
    size = value.shape[axis]
    if not isinstance(indices, range):
        for index in indices:
            if not -size <= index < size:
                raise ShapeError(f"index {index} is outside axis {axis} of shape {value.shape}.")
        indices = tuple(index % size for index in indices)
    if indices == range(size):
        return value
    return Take(resized(value.shape, axis, len(indices)), value.dtype, value, axis, indices)


def flip(value: Expr, axis: int) -> Expr:
    return take(value, axis, range(value.shape[axis_of(value, axis)])[::-1])


def split(value: Expr, axis: int, parts: int | Sequence[int]) -> list[Expr]:
    size = value.shape[axis_of(value, axis)]
    sizes = [size // parts] * parts if isinstance(parts, int) else list(parts)
    if sum(sizes) != size or min(sizes, default=0) < 0:
        wanted = f"{parts} equal parts" if isinstance(parts, int) else f"parts of sizes {sizes}"
        raise ShapeError(f"axis {axis} of shape {value.shape} does not split into {wanted}.")
    return [take(value, axis, range(end - n, end)) for n, end in zip(sizes, accumulate(sizes), strict=True)]


def concat(values: Sequence[Expr], axis: int) -> Expr:
    first = values[0]
    axis = axis_of(first, axis)
    if len({(v.ndim, resized(v.shape, axis, 0)) for v in values}) > 1:
        shapes = ", ".join(str(value.shape) for value in values)
        raise ShapeError(f"shapes {shapes} cannot be joined along axis {axis}: their other axes differ.")
    _require_one_dtype(values)
    size = sum(value.shape[axis] for value in values)
    if len(values) == 1:
        return first
    return Concat(resized(first.shape, axis, size), first.dtype, tuple(values), axis)


def cast(value: Expr, dtype: DType) -> Expr:
    if value.dtype == dtype:
        return value
    if not {value.dtype.kind, dtype.kind} <= {"float", "int", "bool"}:
        raise ShapeError(f"{value.dtype} cannot be cast to {dtype}.")
    return Cast(value.shape, dtype, value)


def combine(function: np.ufunc, first: Expr, *others: Expr | float) -> Expr:
    if first.dtype.kind != "float":
        raise ShapeError(f"arithmetic needs floats, not {first.dtype}. Put `cast: float32` before it.")
    values = [first]
    for other in others:
        values.append(other if isinstance(other, Expr) else Constant(first.shape, DTYPES["float64"], (other,)))
        if values[-1].shape != first.shape:
            raise ShapeError(f"shapes {first.shape} and {values[-1].shape} differ.")
    return Combine(first.shape, first.dtype, function, tuple(values))


def rearrange(value: Expr, pattern: str, sizes: Mapping[str, int] | None = None) -> Expr:
    from einops import EinopsError, array_api

    try:
        result: Expr = array_api.rearrange(_ForEinops(value), pattern, **(sizes or {})).value
    except (EinopsError, TypeError, ValueError, ZeroDivisionError) as error:
        reason = str(error).strip().splitlines()[-1].strip().rstrip(".")
        raise ShapeError(f'"{pattern}" does not fit shape {value.shape}: {reason}.') from None
    return result


class _ForEinops:
    """Just enough of the array API for einops to do the parsing and the shape arithmetic."""

    def __init__(self, value: Expr) -> None:
        self.value, self.shape, self.ndim = value, value.shape, value.ndim

    def __array_namespace__(self) -> type[_ForEinops]:
        return _ForEinops

    def reshape(self, shape: Sequence[int]) -> _ForEinops:
        return _ForEinops(reshape(self.value, shape))

    def permute_dims(self, axes: Sequence[int]) -> _ForEinops:
        return _ForEinops(permute(self.value, axes))

    def expand_dims(self, axis: int) -> _ForEinops:
        return self.reshape((*self.shape[:axis], 1, *self.shape[axis:]))

    broadcast_to = reshape  # rearranging only ever adds axes of size 1


def _require_one_dtype(values: Sequence[Expr]) -> None:
    if len({value.dtype for value in values}) > 1:
        dtypes = ", ".join(str(value.dtype) for value in values)
        raise ShapeError(f"the dtypes differ ({dtypes}). Put a `cast` before it.")
