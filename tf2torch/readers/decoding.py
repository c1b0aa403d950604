"""Storage for values that must be decoded or dequantised on the way out."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from threading import Lock

from tf2torch.checkpoint import Storage
from tf2torch.common import boxes
from tf2torch.common.boxes import Box
from tf2torch.common.dtypes import Array, DType


class DecodeOnceStorage:
    """Decodes a tensor for its first tile, and lets go of it once all of it has been handed out."""

    def __init__(self, decode: Callable[[], Array]) -> None:
        self._decode = decode
        self._lock = Lock()
        self._values: Array | None = None
        self._unread = 0

    def read(self, box: Box, out: Array) -> None:
        with self._lock:
            if self._values is None:
                self._values = self._decode()
                self._unread = self._values.size
            values = self._values
            self._unread -= out.size
            if self._unread <= 0:
                self._values = None
        out[...] = values[boxes.index(box)]

    def verify(self) -> None:
        """Decoding checks all of it."""


@dataclass(slots=True)
class ConvertedStorage:
    """Stored values that are converted one tile at a time. Without `convert`, they are only cast."""

    stored: Storage
    stored_dtype: DType
    convert: Callable[[Array, Box], Array] | None = None

    def read(self, box: Box, out: Array) -> None:
        import numpy as np

        values = np.empty(out.shape, self.stored_dtype.numpy)
        self.stored.read(box, values)
        with np.errstate(all="ignore"):  # stored infinities and NaNs pass through as they are
            out[...] = self.convert(values, box) if self.convert else values

    def verify(self) -> None:
        self.stored.verify()
