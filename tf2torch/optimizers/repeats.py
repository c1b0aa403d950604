"""Find a weight whose values reach torch more than once. The copies would share its gradient, and drift apart."""

from collections.abc import Collection, Sequence
from itertools import combinations

import numpy as np

from tf2torch.checkpoint import Tensor
from tf2torch.common import boxes
from tf2torch.common.boxes import Box
from tf2torch.common.dtypes import DTYPES, Array
from tf2torch.optimizers.moments import Piece, nodes_of, rebuilt
from tf2torch.plan import Target, build
from tf2torch.plan.expr import Expr
from tf2torch.plan.layout import Take

_TILE = 1 << 18  # values


def first_repeat(targets: Sequence[Target], trained: Collection[Tensor]) -> tuple[Tensor, list[Target]] | None:
    reads: dict[Tensor, list[tuple[Target, Box]]] = {}
    selecting = {target.key for target in targets if any(map(_selects_twice, nodes_of(target.value)))}
    for target in targets:
        for tensor, box in target.value.reads(boxes.whole(target.value.shape)) if target.value.nbytes else ():
            if tensor in trained:
                reads.setdefault(tensor, []).append((target, box))
    for tensor, uses in reads.items():
        users = list({target.key: target for target, _ in uses}.values())
        # A read is a box around the values that are needed, so an overlap is only a reason to look closer.
        overlap = any(boxes.intersect(a, b) is not None for (_, a), (_, b) in combinations(uses, 2))
        if (overlap or any(target.key in selecting for target in users)) and _repeats(tensor, users):
            return tensor, users
    return None


def _selects_twice(value: Expr) -> bool:
    return isinstance(value, Take) and isinstance(value.indices, tuple) and len({*value.indices}) < len(value.indices)


def _repeats(tensor: Tensor, targets: Sequence[Target]) -> bool:
    """Run the moves on the values' positions, and keep one bit for each position."""

    def leaf(piece: Piece, value: Expr) -> Expr:
        return value if piece.weight is tensor else build.full(value.shape, -1, DTYPES["int64"])

    def positions(_: Tensor, box: Box) -> Array:
        flat: Array = np.zeros((), np.int64)
        for size, (start, stop) in zip(tensor.shape, box, strict=True):
            flat = np.add.outer(flat * size, np.arange(start, stop))
        return flat

    seen = np.zeros(tensor.size // 8 + 1, np.uint8)
    for target in targets:
        value = rebuilt(target.value, leaf)
        for box in boxes.grid(boxes.whole(value.shape), boxes.leading_tile(value.shape, _TILE)):
            taken = np.sort(value.evaluate(box, positions), axis=None)
            taken = taken[taken >= 0]
            places, bits = taken >> 3, (1 << (taken & 7)).astype(np.uint8)
            if (taken[1:] == taken[:-1]).any() or (seen[places] & bits).any():
                return True
            np.bitwise_or.at(seen, places, bits)
    return False
