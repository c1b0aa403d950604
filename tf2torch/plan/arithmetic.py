"""Lazy tensors that change values. None may turn a finite number into an infinite one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tf2torch.common.boxes import Box
from tf2torch.common.dtypes import Array, DType
from tf2torch.common.errors import CheckError
from tf2torch.plan import kernels
from tf2torch.plan.blocked_copy import contiguous
from tf2torch.plan.expr import Expr, Unary

_ROUNDERS = {"float16": kernels.to_float16, "bfloat16": kernels.to_bfloat16}


@dataclass(frozen=True, slots=True)
class Cast(Unary):
    def compute(self, box: Box, parts: Sequence[Array]) -> Array:
        return checked_cast(contiguous(parts[0]), self.value.dtype, self.dtype)


@dataclass(frozen=True, slots=True)
class Combine(Expr):
    """An elementwise function of tensors of one shape."""

    function: np.ufunc
    values: tuple[Expr, ...]

    def inputs(self) -> Sequence[Expr]:
        return self.values

    def compute(self, box: Box, parts: Sequence[Array]) -> Array:
        # In float64, so that the result is rounded once.
        with np.errstate(all="ignore"):
            wide = [part.astype(np.float64) for part in parts]
            result = np.asarray(self.function(*wide))
        if not np.isfinite(result).all() and (~np.isfinite(result) & np.isfinite(wide).all(axis=0)).any():
            raise CheckError(f"`{self.function.__name__}` overflows on its values.")
        return checked_cast(result, DType("float64", "float", 8), self.dtype)


def checked_cast(values: Array, old: DType, new: DType) -> Array:
    with np.errstate(all="ignore"):
        if old.kind == "float" and old.itemsize < 4:
            values = values.astype(np.float32)  # exact, and ml_dtypes cannot cast between all its types
        if new.name in _ROUNDERS and values.dtype == np.float32:
            bits = np.empty(values.shape, np.uint16)
            if _ROUNDERS[new.name](bits, values):
                return bits.view(new.numpy)
        result = values.astype(new.numpy, copy=False)
        if new.kind != "float":
            lost = (result.astype(values.dtype) != values) | ((result < 0) != (values < 0))
            if lost.any():
                raise CheckError(f"{new} cannot hold its value {values[lost].flat[0]}. Use another dtype.")
        elif values.size and not _surely_fits(values, new):
            after = result.astype(np.float64)
            lost = (np.isfinite(values) & ~np.isfinite(after)) | (np.isinf(values) & ~np.isinf(after))
            if lost.any():
                worst = np.abs(values[lost].astype(np.float64)).max()
                raise CheckError(
                    f"casting to {new} would overflow: it holds a value of size {worst:.6g}, and the "
                    f"largest {new} is {_largest(new):.6g}. Use a dtype with a wider range."
                )
    return result


def _surely_fits(values: Array, new: DType) -> bool:
    return -_largest(new) <= float(values.min()) and float(values.max()) <= _largest(new)


def _largest(dtype: DType) -> float:
    if dtype.name in ("float16", "float32", "float64"):
        return float(np.finfo(dtype.name).max)
    import ml_dtypes

    return float(ml_dtypes.finfo(dtype.numpy).max)
