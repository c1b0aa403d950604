"""Read only the part of each source tensor that a rank needs, and still check its checksum."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from tf2torch.checkpoint import Tensor
from tf2torch.common import boxes
from tf2torch.common.boxes import Box
from tf2torch.common.dtypes import Array
from tf2torch.distributed import crc_shares
from tf2torch.distributed.team import Team
from tf2torch.plan.expr import Expr

_PAGE = 4096  # the disk reads no less


class PartReader:
    def __init__(self) -> None:
        self._shares: dict[Tensor, dict[Box, int | None]] = {}  # of its checksum, for each box that was read

    def narrow(self, value: Expr) -> Expr:
        """The same values, from sources that end where `value` stops needing them.

        The engine rounds its reads up to whole tensors where it can, and this leaves it nothing to round up to.
        """
        windows: dict[Tensor, dict[Box, Tensor]] = {}
        if value.nbytes:
            for tensor, needed in value.reads(boxes.whole(value.shape)):
                box = _in_pages(tensor, needed)
                storage = _Window(tensor, box, self._shares.setdefault(tensor, {}))
                windows.setdefault(tensor, {})[box] = replace(tensor, shape=boxes.extents(box), storage=storage)
        return _Narrowed(value.shape, value.dtype, value, windows)

    def check(self, team: Team) -> None:
        """Put the ranks' shares of each checksum together. Where that proves nothing, read the whole tensor."""
        in_part = {t: shares for t, shares in self._shares.items() if shares and boxes.whole(t.shape) not in shares}
        everyone = team.share({tensor.path: shares for tensor, shares in in_part.items()})
        for tensor in in_part:
            shares = {share for theirs in everyone for share in theirs.get(tensor.path, {}).items()}
            if not crc_shares.add_up(tensor, shares):
                tensor.verify()
                team.tick()


def _in_pages(tensor: Tensor, box: Box) -> Box:
    span = tensor.dtype.itemsize
    for axis in reversed(range(len(box))):
        span *= tensor.shape[axis]
        if span <= _PAGE:
            box = boxes.with_axis(box, axis, 0, tensor.shape[axis])
    return box


@dataclass
class _Window:
    """A box of a tensor, as the storage of a smaller one."""

    tensor: Tensor
    box: Box
    shares: dict[Box, int | None]

    def read(self, box: Box, out: Array) -> None:
        placed = tuple((base + start, base + stop) for (start, stop), (base, _) in zip(box, self.box, strict=True))
        self.tensor.storage.read(placed, out)
        if placed not in self.shares:
            self.shares[placed] = None if out.shape == self.tensor.shape else crc_shares.of(self.tensor, placed, out)

    def verify(self) -> None:
        """Left to `PartReader.check`, so that no rank has to read another's part."""


@dataclass(frozen=True)
class _Narrowed(Expr):
    whole: Expr
    windows: dict[Tensor, dict[Box, Tensor]] = field(compare=False)

    def evaluate(self, box: Box, fetch: Callable[[Tensor, Box], Array]) -> Array:
        return self.whole.evaluate(box, lambda tensor, part: fetch(*self._through_window(tensor, part)))

    def reads(self, box: Box) -> Iterator[tuple[Tensor, Box]]:
        return (self._through_window(tensor, part) for tensor, part in self.whole.reads(box))

    def sources(self) -> list[Tensor]:
        return [window for windows in self.windows.values() for window in windows.values()]

    def _through_window(self, tensor: Tensor, box: Box) -> tuple[Tensor, Box]:
        held = next(held for held in self.windows[tensor] if boxes.contains(held, box))
        return self.windows[tensor][held], boxes.relative(box, held)
