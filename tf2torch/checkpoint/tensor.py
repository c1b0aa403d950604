"""What is known about one stored tensor before it is read."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from typing import Literal, Protocol, get_args

from tf2torch.common.boxes import Box, Shape, extents, whole
from tf2torch.common.dtypes import Array, DType
from tf2torch.common.errors import SourceError

Role = Literal["weight", "optimizer", "ema", "state", "preprocessing", "other"]
ROLES: tuple[Role, ...] = get_args(Role)


class Storage(Protocol):
    """Where a tensor's values lie. Safe to use from several threads."""

    def read(self, box: Box, out: Array) -> None:
        """Fill the C-contiguous `out` with the box. Reading the whole tensor checks its checksum."""

    def verify(self) -> None:
        """Check the checksum in bounded memory, for a tensor that is read in parts."""


@dataclass(eq=False, slots=True)
class Tensor:
    path: str
    shape: Shape
    dtype: DType
    storage: Storage
    role: Role = "weight"
    key: str = ""  # as stored, where that is not the path
    name: str = ""  # the variable's own name, which need not be unique
    owner: str = ""  # for a slot or an EMA shadow: the path of its weight
    slot: str = ""
    layout: str = ""  # a kernel's axes, where they are not in TensorFlow's order: OHWI, OI or 1HWO
    aliases: tuple[str, ...] = ()  # what other containers of the same model call it
    settings: Mapping[str, object] | None = None  # its layer's Keras config, where the source stores one

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def read(self, box: Box | None = None, out: Array | None = None) -> Array:
        import numpy as np

        box = whole(self.shape) if box is None else box
        try:
            if out is None:
                out = np.empty(extents(box), self.dtype.numpy)
        except (MemoryError, ValueError):
            raise SourceError(f"{self.path}: shape {extents(box)} does not fit in memory.") from None
        try:
            self.storage.read(box, out)
        except SourceError as error:
            raise SourceError(f"{self.path}: {error}") from None
        return out

    def verify(self) -> None:
        try:
            self.storage.verify()
        except SourceError as error:
            raise SourceError(f"{self.path}: {error}") from None
