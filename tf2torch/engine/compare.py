"""Tell whether two lazy tensors hold the same values, in bounded memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tf2torch.common.boxes import Box
from tf2torch.common.dtypes import DTYPES, Array
from tf2torch.engine.run import Visitor, run
from tf2torch.plan import Target
from tf2torch.plan.expr import Expr


@dataclass(frozen=True)
class _Differs(Expr):
    values: tuple[Expr, Expr]

    def inputs(self) -> Sequence[Expr]:
        return self.values

    def compute(self, box: Box, parts: Sequence[Array]) -> Array:
        a, b = parts
        with np.errstate(invalid="ignore"):
            return np.asarray((a != b) & ((a == a) | (b == b)))


def same_values(a: Expr, b: Expr) -> bool:
    found: list[bool] = []
    differs = _Differs(a.shape, DTYPES["bool"], (a, b))
    run([Target("a tied weight", differs)], Visitor(lambda key, box, values: found.append(bool(values.any()))))
    return not any(found)
