"""A tensor's CRC, from parts that different ranks read.

A CRC is linear. A box's share is the CRC register of the tensor with zeros everywhere else, and the shares of
boxes that cover the tensor once XOR to its checksum.
"""

from __future__ import annotations

from collections.abc import Collection
from functools import cache, reduce
from itertools import pairwise
from math import prod
from operator import xor

from tf2torch.checkpoint import Tensor
from tf2torch.common import boxes
from tf2torch.common.boxes import Box, Shape
from tf2torch.common.dtypes import Array
from tf2torch.readers.snapshot import PinnedStorage
from tf2torch.readers.storage import Crc, RawStorage

_ONES = 0xFFFFFFFF  # the CRC functions invert the register on the way in and out
_SHORT_BITS = 16
_ZEROS = memoryview(bytes(1 << _SHORT_BITS))


def of(tensor: Tensor, box: Box, values: Array) -> int | None:
    """None unless one CRC covers the tensor's bytes as they are."""
    if not (checksum := _checksum(tensor)):
        return None
    crc, data = checksum[0], values.reshape(-1).view("u1").data
    length, register, at = boxes.run_length(tensor.shape, box) * values.itemsize, 0, 0
    for run, start in enumerate(boxes.run_starts(tensor.shape, box)):
        register = _after_zeros(crc, register, start * values.itemsize - at)
        register = crc(data[run * length : (run + 1) * length], register ^ _ONES) ^ _ONES
        at = start * values.itemsize + length
    return _after_zeros(crc, register, tensor.nbytes - at)


def add_up(tensor: Tensor, shares: Collection[tuple[Box, int | None]]) -> bool:
    """Whether these shares prove that every box was read intact."""
    checksum, known = _checksum(tensor), [share for _, share in shares if share is not None]
    if not checksum or len(known) < len(shares) or not _is_grid(tensor.shape, [box for box, _ in shares]):
        return False
    crc, expected = checksum
    return reduce(xor, known, _after_zeros(crc, _ONES, tensor.nbytes)) ^ _ONES == expected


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


def _after_zeros(crc: Crc, register: int, count: int) -> int:
    register = crc(_ZEROS[: count % len(_ZEROS)], register ^ _ONES) ^ _ONES
    for power in range(_SHORT_BITS, count.bit_length()):
        if count >> power & 1:
            register = _apply(_leap(crc, power), register)
    return register


@cache
def _leap(crc: Crc, power: int) -> list[int]:
    """What 2**power zero bytes make of each bit of the register."""
    if power == _SHORT_BITS:
        return [crc(_ZEROS, 1 << bit ^ _ONES) ^ _ONES for bit in range(32)]
    half = _leap(crc, power - 1)
    return [_apply(half, image) for image in half]


def _apply(images: list[int], register: int) -> int:
    return reduce(xor, (image for bit, image in enumerate(images) if register >> bit & 1), 0)
