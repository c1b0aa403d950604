"""A tensor's CRC, from parts that different ranks read.

A CRC is linear. A box's share is the CRC register of the tensor with zeros everywhere else, and the shares of
boxes that cover the tensor once XOR to its checksum.
"""

from __future__ import annotations

from collections.abc import Collection
from functools import reduce
from itertools import pairwise
from math import prod
from operator import xor

from tf2torch.checkpoint import Tensor
from tf2torch.common import boxes
from tf2torch.common.boxes import Box, Shape
from tf2torch.common.crcs import ONES, Crc, after_zeros
from tf2torch.common.dtypes import Array
from tf2torch.readers.snapshot import PinnedStorage
from tf2torch.readers.storage import RawStorage


def of(tensor: Tensor, box: Box, values: Array) -> int | None:
    """None unless one CRC covers the tensor's bytes as they are."""
    if not (checksum := _checksum(tensor)):
        return None
    crc, data = checksum[0], values.reshape(-1).view("u1").data
    length, register, at = boxes.run_length(tensor.shape, box) * values.itemsize, 0, 0
    for run, start in enumerate(boxes.run_starts(tensor.shape, box)):
        register = after_zeros(crc, register, start * values.itemsize - at)
        register = crc(data[run * length : (run + 1) * length], register ^ ONES) ^ ONES
        at = start * values.itemsize + length
    return after_zeros(crc, register, tensor.nbytes - at)


def add_up(tensor: Tensor, shares: Collection[tuple[Box, int | None]]) -> bool:
    """Whether these shares prove that every box was read intact."""
    checksum, known = _checksum(tensor), [share for _, share in shares if share is not None]
    if not checksum or len(known) < len(shares) or not _is_grid(tensor.shape, [box for box, _ in shares]):
        return False
    crc, expected = checksum
    return reduce(xor, known, after_zeros(crc, ONES, tensor.nbytes)) ^ ONES == expected


def _checksum(tensor: Tensor) -> tuple[Crc, int] | None:
    storage = tensor.storage.inner if isinstance(tensor.storage, PinnedStorage) else tensor.storage
    return storage.checksum if isinstance(storage, RawStorage) and not storage.big_endian else None


def _is_grid(shape: Shape, parts: list[Box]) -> bool:
    cuts = [sorted({box[axis] for box in parts}) for axis in range(len(shape))]
    seamless = all(
        before[1] == after[0]
        for size, spans in zip(shape, cuts, strict=True)
        for before, after in pairwise([(0, 0), *spans, (size, size)])
    )
    return seamless and len(parts) == len(set(parts)) == prod(map(len, cuts))
