"""Cut a target into tiles that each fit in a worker's memory."""

from tf2torch.checkpoint import Tensor
from tf2torch.common import boxes
from tf2torch.common.boxes import Box, Shape
from tf2torch.plan.expr import Expr

_CALL_BYTES = 16 * 1024  # one more read costs about as much as copying this much
_WRITE_CALL_BYTES = 3 * _CALL_BYTES


def reads_for(value: Expr, tile: Box, budget: int) -> list[tuple[Tensor, Box]]:
    """What to load for a tile. Reading a little too much saves many calls, or a pass for the checksum."""
    reads = []
    for tensor, box in value.reads(tile):
        if tensor.nbytes <= budget // 4:
            box = boxes.whole(tensor.shape)
        else:
            row = tensor.dtype.itemsize
            for axis in reversed(range(1, len(box))):
                row *= tensor.shape[axis]
                if row <= min(_CALL_BYTES // 4, budget // 4):
                    box = boxes.with_axis(box, axis, 0, tensor.shape[axis])
        reads.append((tensor, box))
    return list(dict.fromkeys(reads))


def tiles(value: Expr, budget: int) -> list[Box]:
    """Halve the tile until it fits, each time along the axis that keeps reads and writes longest."""
    everything = boxes.whole(value.shape)
    if not value.nbytes:
        return []
    if sum(tensor.nbytes for tensor in value.sources()) <= budget and value.nbytes <= 2 * budget:
        return [everything]
    tile = value.shape
    memory, _ = _measure(value, tile, budget)
    can_fit = _measure(value, (1,) * len(tile), budget)[0] <= budget
    while memory > budget and max(tile, default=1) > 1:
        halves = [(*tile[:at], -(-size // 2), *tile[at + 1 :]) for at, size in enumerate(tile) if size > 1]
        (memory, _), tile = min(((_measure(value, half, budget), half) for half in halves), key=_cost)
        if not can_fit and boxes.volume(boxes.whole(tile)) * value.dtype.itemsize <= budget // 64:
            break  # smaller tiles would only read the same input more often
    return list(boxes.grid(everything, tile))


def _cost(option: tuple[tuple[int, float], Shape]) -> float:
    return option[0][1]


def _measure(value: Expr, tile: Shape, budget: int) -> tuple[int, float]:
    """Peak bytes, and the cost per element, judged on tiles from the start, the middle and the end."""
    memory, cost = 0, 0.0
    for share in (0, 1, 2):
        starts = [(size - extent) * share // 2 for size, extent in zip(value.shape, tile, strict=True)]
        box = tuple((start, start + extent) for start, extent in zip(starts, tile, strict=True))
        reads = reads_for(value, box, budget)
        loaded = sum(boxes.volume(part) * tensor.dtype.itemsize for tensor, part in reads)
        calls = sum(_runs(tensor.shape, part) for tensor, part in reads)
        memory = max(memory, loaded, boxes.volume(box) * value.dtype.itemsize // 2)
        cost += (loaded + calls * _CALL_BYTES + _runs(value.shape, box) * _WRITE_CALL_BYTES) / boxes.volume(box)
    return memory, cost


def _runs(shape: Shape, box: Box) -> int:
    return boxes.volume(box) // max(boxes.run_length(shape, box), 1)
