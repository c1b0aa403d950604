"""The ops of the mapping language. Each takes the list of tensors that a rule holds and returns a new one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from tf2torch.common import specs
from tf2torch.common.dtypes import DTYPES, TORCH_DTYPES, DType, parse_dtype
from tf2torch.common.specs import COUNT, INTEGER, NUMBER, SIZE, TEXT, DictOf, Either, ListOf, Record, Spec
from tf2torch.common.text import did_you_mean
from tf2torch.plan import build
from tf2torch.plan.build import ShapeError
from tf2torch.plan.expr import Expr

Apply = Callable[[list[Expr], Any], list[Expr]]


@dataclass(frozen=True)
class Op:
    argument: Spec
    apply: Apply
    help: str


OPS: dict[str, Op] = {}


def _op(name: str, argument: Spec) -> Callable[[Apply], Apply]:
    def register(apply: Apply) -> Apply:
        OPS[name] = Op(argument, apply, apply.__doc__ or "")
        return apply

    return register


def _dtype(text: str) -> DType:
    dtype = parse_dtype(text)
    if dtype is None or dtype.name not in TORCH_DTYPES:
        raise specs.Invalid(f"unknown dtype `{text}`. {did_you_mean(text, sorted(TORCH_DTYPES))}")
    return dtype


DTYPE = specs.Scalar("a dtype", _dtype, {"type": "string", "examples": [d for d in DTYPES if d in TORCH_DTYPES]})


@_op("rearrange", Either(TEXT, Record({"pattern": TEXT, "sizes": DictOf(SIZE)}, required=["pattern"])))
def _rearrange(values: list[Expr], given: str | dict[str, Any]) -> list[Expr]:
    """Transpose, merge and split axes with an einops pattern."""
    pattern, sizes = (given, {}) if isinstance(given, str) else (given["pattern"], given.get("sizes", {}))
    return [build.rearrange(value, pattern, sizes) for value in values]


@_op("flip", ListOf(INTEGER, or_one=True))
def _flip(values: list[Expr], axes: list[int]) -> list[Expr]:
    """Reverse one axis, or several."""

    def flip(value: Expr) -> Expr:
        turns = Counter(build.axis_of(value, axis) for axis in axes)
        return reduce(build.flip, (axis for axis in turns if turns[axis] % 2), value)

    return [flip(value) for value in values]


_SELECTION = {"indices": ListOf(INTEGER), "drop": ListOf(INTEGER), "start": INTEGER, "stop": INTEGER}


@_op("select", Record({"axis": INTEGER, **_SELECTION, "size": SIZE}, required=["axis"]))
def _select(values: list[Expr], given: dict[str, Any]) -> list[Expr]:
    """Keep `indices`, all but `drop`, or `start` to `stop` of an axis. `size` is the length it must have."""
    if ("indices" in given) + ("drop" in given) + ("start" in given or "stop" in given) != 1:
        raise ShapeError("give one of `indices`, `drop`, or `start` and `stop`.")

    def select(value: Expr) -> Expr:
        axis = build.axis_of(value, given["axis"])
        size = value.shape[axis]
        if given.get("size", size) != size:
            raise ShapeError(f"axis {axis} of shape {value.shape} has size {size}, not {given['size']}.")
        indices: range | list[int]
        if "indices" in given:
            indices = given["indices"]
        elif "drop" in given:
            build.take(value, axis, given["drop"])  # checks the range
            indices = sorted(set(range(size)) - {index % size for index in given["drop"]})
        else:
            if max(abs(given.get("start", 0)), abs(given.get("stop", 0))) > size:
                raise ShapeError(f"the range reaches outside axis {axis} of shape {value.shape}.")
            indices = range(size)[given.get("start") : given.get("stop")]
        if not indices:
            raise ShapeError(f"nothing of axis {axis} of shape {value.shape} is left.")
        return build.take(value, axis, indices)

    return [select(value) for value in values]


@_op("concat", INTEGER)
def _concat(values: list[Expr], axis: int) -> list[Expr]:
    """Join the tensors along an axis."""
    return [build.concat(values, axis)]


@_op("stack", INTEGER)
def _stack(values: list[Expr], axis: int) -> list[Expr]:
    """Join the tensors along a new axis."""
    rank = values[0].ndim + 1
    if not -rank <= axis < rank:
        raise ShapeError(f"shape {values[0].shape} has no place for a new axis {axis}.")
    at = axis % rank
    return [build.concat([build.reshape(v, (*v.shape[:at], 1, *v.shape[at:])) for v in values], at)]


@_op("split", Either(INTEGER, Record({"axis": INTEGER, "parts": SIZE, "sizes": ListOf(SIZE)}, ["axis"])))
def _split(values: list[Expr], given: dict[str, Any]) -> list[Expr]:
    """Cut an axis into `sizes`, into equal `parts`, or evenly among the rule's targets."""
    if "parts" in given and "sizes" in given:
        raise ShapeError("give `parts` or `sizes`, not both.")
    parts = given["sizes"] if "sizes" in given else given["parts"]
    return [part for value in values for part in build.split(value, given["axis"], parts)]


@_op("cast", DTYPE)
def _cast(values: list[Expr], dtype: DType) -> list[Expr]:
    """Change the dtype. A value that does not fit is an error."""
    return [build.cast(value, dtype) for value in values]


@_op("scale", NUMBER)
def _scale(values: list[Expr], factor: float) -> list[Expr]:
    """Multiply by a number."""
    return [build.combine(np.multiply, value, factor) for value in values]


@_op("power", NUMBER)
def _power(values: list[Expr], exponent: float) -> list[Expr]:
    """Raise to a power; 0.5 turns a variance into a deviation."""
    return [build.combine(np.power, value, exponent) for value in values]


@_op("add", NUMBER)
def _add(values: list[Expr], offset: float) -> list[Expr]:
    """Add a number."""
    return [build.combine(np.add, value, offset) for value in values]


@_op("pad", Record({"axis": INTEGER, "before": COUNT, "after": COUNT, "value": NUMBER}, required=["axis"]))
def _pad(values: list[Expr], given: dict[str, Any]) -> list[Expr]:
    """Lengthen an axis `before` and `after` with `value`, which is 0 unless given."""

    def pad(value: Expr) -> Expr:
        axis = build.axis_of(value, given["axis"])
        before, after = (
            build.full(build.resized(value.shape, axis, given.get(side, 0)), given.get("value", 0), value.dtype)
            for side in ("before", "after")
        )
        return build.concat([before, value, after], axis)

    return [pad(value) for value in values]


@_op("fill", NUMBER)
def _fill(values: list[Expr], number: float) -> list[Expr]:
    """A constant with the tensor's shape and dtype. The tensor itself does not count as mapped."""
    return [build.full(value.shape, number, value.dtype) for value in values]


@dataclass(frozen=True)
class Step:
    """One use of an op."""

    name: str
    argument: Any

    def apply(self, values: list[Expr], targets: int) -> list[Expr]:
        argument = self.argument
        if self.name == "split":
            argument = {"axis": argument} if isinstance(argument, int) else argument
            if argument.keys() == {"axis"}:
                argument = {**argument, "parts": max(targets // len(values), 1)}
        try:
            return OPS[self.name].apply(values, argument)
        except ShapeError as error:
            raise ShapeError(f"`{self.name}`: {error}") from None

    def __str__(self) -> str:
        given = self.argument
        return f"{self.name}: " + str(given[0] if self.name == "flip" and len(given) == 1 else given).replace("'", "")
