"""Arithmetic on 32-bit CRCs, which are linear: that of a whole follows from those of its parts."""

from collections.abc import Callable
from functools import cache, reduce
from operator import xor

Crc = Callable[[memoryview, int], int]  # takes more bytes, and the CRC of those before them

ONES = 0xFFFFFFFF  # the CRC functions invert the register on the way in and out
_SHORT_BITS = 16
_ZEROS = memoryview(bytes(1 << _SHORT_BITS))


def joined(crc: Crc, first: int, second: int, second_size: int) -> int:
    """The CRC of two runs of bytes in a row."""
    return after_zeros(crc, first, second_size) ^ second


def after_zeros(crc: Crc, register: int, count: int) -> int:
    register = crc(_ZEROS[: count % len(_ZEROS)], register ^ ONES) ^ ONES
    for power in range(_SHORT_BITS, count.bit_length()):
        if count >> power & 1:
            register = _apply(_leap(crc, power), register)
    return register


@cache
def _leap(crc: Crc, power: int) -> list[int]:
    """What 2**power zero bytes make of each bit of the register."""
    if power == _SHORT_BITS:
        return [crc(_ZEROS, 1 << bit ^ ONES) ^ ONES for bit in range(32)]
    half = _leap(crc, power - 1)
    return [_apply(half, image) for image in half]


def _apply(images: list[int], register: int) -> int:
    return reduce(xor, (image for bit, image in enumerate(images) if register >> bit & 1), 0)
