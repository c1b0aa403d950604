"""Set aside a tensor that a file stores twice, once it is proven to be the same."""

from math import prod

from tf2torch.checkpoint import Tensor
from tf2torch.common.errors import SourceError

_STEP = 8 << 20


def same_bytes(first: Tensor, second: Tensor) -> bool:
    if (first.shape, first.dtype) != (second.shape, second.dtype) or not first.dtype.itemsize:
        return False
    try:
        if first.nbytes <= _STEP:
            return first.read().tobytes() == second.read().tobytes()
        rows = max(1, _STEP // (prod(first.shape[1:]) * first.dtype.itemsize))
        rest = tuple((0, size) for size in first.shape[1:])
        boxes = (((at, min(at + rows, first.shape[0])), *rest) for at in range(0, first.shape[0], rows))
        return all(first.read(box).tobytes() == second.read(box).tobytes() for box in boxes)
    except SourceError:
        return False  # both stay weights, and reading one reports the damage


def mark_copy(copy: Tensor, original: Tensor) -> None:
    """The copy gives up its names, so that they mean one tensor again."""
    copy.role, copy.owner, copy.name, copy.aliases = "other", original.path, "", ()
