"""Handle bfloat16 as integers where only its bytes matter. NumPy needs ml_dtypes for it, which is slow to import."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tf2torch.checkpoint import Tensor
from tf2torch.common.boxes import Box
from tf2torch.common.dtypes import DTYPES, Array
from tf2torch.plan import Target, kernels
from tf2torch.plan.arithmetic import Cast, checked_cast
from tf2torch.plan.blocked_copy import contiguous
from tf2torch.plan.expr import Expr, Source, Unary
from tf2torch.plan.layout import Concat, Permute, Reshape, Take
from tf2torch.readers.snapshot import PinnedStorage
from tf2torch.readers.storage import RawStorage

_BFLOAT16, _BITS = DTYPES["bfloat16"], DTYPES["uint16"]


@dataclass(frozen=True, slots=True)
class _Rounded(Unary):
    """The bits of a float32 tensor's cast to bfloat16."""

    def compute(self, box: Box, parts: Sequence[Array]) -> Array:
        values = contiguous(parts[0])
        bits = np.empty(values.shape, np.uint16)
        if kernels.to_bfloat16(bits, values):
            return bits
        return checked_cast(values, self.value.dtype, _BFLOAT16).view(np.uint16)


def as_bits(target: Target) -> Target:
    """A target with the same bytes."""
    bits = _bits_of(target.value, {}) if target.value.dtype == _BFLOAT16 else None
    return target if bits is None else replace(target, value=bits)


def _bits_of(value: Expr, twins: dict[Tensor, Tensor]) -> Expr | None:
    """A tensor that is used twice gets one twin, so that it is still read once."""
    match value:
        case Cast() if value.value.dtype.name == "float32":
            return _Rounded(value.shape, _BITS, value.value)
        case Source():
            storage = value.tensor.storage
            if isinstance(storage.inner if isinstance(storage, PinnedStorage) else storage, RawStorage):
                return Source(value.shape, _BITS, twins.setdefault(value.tensor, replace(value.tensor, dtype=_BITS)))
        case Permute() | Reshape() | Take():
            if inner := _bits_of(value.value, twins):
                return replace(value, dtype=_BITS, value=inner)
        case Concat():
            parts = tuple(bits for part in value.values if (bits := _bits_of(part, twins)))
            if len(parts) == len(value.values):
                return replace(value, dtype=_BITS, values=parts)
    return None
