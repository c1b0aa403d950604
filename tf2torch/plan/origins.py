"""Where each element of a lazy tensor comes from."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import fields, replace
from math import prod

import numpy as np

from tf2torch.checkpoint import Tensor
from tf2torch.common import boxes
from tf2torch.common.dtypes import Array
from tf2torch.plan.arithmetic import Cast, Combine
from tf2torch.plan.expr import Constant, Expr, Source

SOURCE_STEP = 1 << 48  # an element's origin is its source's number times this, plus its flat index


def origins_of(value: Expr, box: boxes.Box, sources: list[Tensor]) -> Array:
    """Run the mapping's own ops on element numbers in place of values."""
    if isinstance(value, Source):
        grids = np.ix_(*(np.arange(start, stop) for start, stop in box))
        flat = sum(grid * prod(value.shape[axis + 1 :]) for axis, grid in enumerate(grids))
        return np.asarray(flat + sources.index(value.tensor) * SOURCE_STEP)
    if isinstance(value, Constant):
        return np.full(boxes.extents(box), -1)
    if isinstance(value, Cast | Combine):
        return origins_of(value.inputs()[0], box, sources)
    return value.compute(box, [origins_of(inner, part, sources) for inner, part in value.needs(box)])


def with_sources(value: Expr, change: Callable[[Tensor], Tensor]) -> Expr:
    """The same ops on other tensors of the same shapes."""
    if isinstance(value, Source):
        return replace(value, tensor=change(value.tensor))
    changes: dict[str, object] = {}
    for field in fields(value):
        held = getattr(value, field.name)
        if isinstance(held, Expr):
            changes[field.name] = with_sources(held, change)
        elif isinstance(held, tuple) and held and isinstance(held[0], Expr):
            changes[field.name] = tuple(with_sources(inner, change) for inner in held)
    return replace(value, **changes)  # type: ignore[arg-type]
