"""Copy a transposed view at close to memory speed.

NumPy walks such a view with a long stride, missing the cache on every element; with power-of-two
sizes the rows also evict each other. So tiles go through a small scratch buffer with padded rows.
"""

import threading
from math import prod

import numpy as np

from tf2torch.common import boxes
from tf2torch.common.dtypes import Array
from tf2torch.plan import kernels

_TILE_BYTES = 256 * 1024  # fits in the second-level cache beside the rows being read and written
_ROW_BYTES = 512
_LINE_BYTES = 64
_SMALL = 16 * 1024  # elements; below this the bookkeeping costs more than it saves

_local = threading.local()


def aligned_bytes(nbytes: int) -> Array:
    """A buffer that starts on a cache line, so that no copied row straddles one more than it must."""
    spare = np.empty(nbytes + _LINE_BYTES, np.uint8)
    start = -spare.__array_interface__["data"][0] % _LINE_BYTES
    return spare[start : start + nbytes]


def contiguous(array: Array) -> Array:
    if array.flags.c_contiguous:
        return array
    if array.size < _SMALL:
        return array.copy()
    packed = np.empty(array.shape, array.dtype)
    copy_into(packed, array)
    return packed


def copy_into(target: Array, source: Array) -> None:
    if source.size < _SMALL or source.itemsize not in (1, 2, 4, 8):
        target[...] = source
        return
    # As integers, since NumPy copies its own types fastest.
    target, source = (array.squeeze().view(f"u{array.itemsize}") for array in (target, source))
    fastest = min(reversed(range(source.ndim)), key=lambda axis: abs(source.strides[axis]))
    if fastest == source.ndim - 1:
        target[...] = source
        return
    if kernels.transpose(target, source):
        return

    order = (*(axis for axis in range(source.ndim) if axis != fastest), fastest)
    target, source = target.transpose(order), source.transpose(order)
    width = min(source.shape[-1], _ROW_BYTES // source.itemsize)
    padded = width + _LINE_BYTES // source.itemsize
    rows = boxes.leading_tile(source.shape[:-1], _TILE_BYTES // (width * source.itemsize))
    scratch = _scratch(prod(rows) * padded * source.itemsize).view(source.dtype).reshape(*rows, padded)
    for tile in boxes.grid(boxes.whole(source.shape), (*rows, width)):
        where = boxes.index(tile)
        staged = scratch[boxes.index(boxes.relative(tile, tile))]
        staged[...] = source[where]
        target[where] = staged


def _scratch(nbytes: int) -> Array:
    if len(getattr(_local, "scratch", ())) < nbytes:
        _local.scratch = aligned_bytes(nbytes)
    scratch: Array = _local.scratch[:nbytes]
    return scratch
