"""NumPy arrays as a pickle or an .npy header describes them, read without NumPy's own loaders."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

from tf2torch.checkpoint import Storage
from tf2torch.common import boxes
from tf2torch.common.boxes import Box, Shape
from tf2torch.common.dtypes import DTYPES, Array, DType
from tf2torch.readers.guards import check_rank
from tf2torch.readers.pickles.faults import Malformed
from tf2torch.readers.pickles.inert import Call, Name
from tf2torch.readers.pickles.opcodes import Span, decode
from tf2torch.readers.regions import Region
from tf2torch.readers.storage import DecodeOnceStorage, RawStorage, UnreadableStorage, opened, read_exactly

UNSUPPORTED = DType("unsupported", "opaque", 0)
_Raw = Callable[[Shape, DType], Storage]
_TYPE_CODE = re.compile(r"([<>|=]?)([biufcSU])([0-9]{1,9})")
_KINDS = {"i": "int", "u": "uint", "f": "float", "c": "complex"}
_ARRAY = re.compile(r"numpy\.[\w.]*(multiarray(_umath)?\._reconstruct|numeric\._frombuffer)")
_SCALAR = re.compile(r"numpy\.[\w.]*multiarray(_umath)?\.scalar")


@dataclass(frozen=True)
class ElementType:
    code: str  # as NumPy spells it, such as `<f4`
    dtype: DType
    itemsize: int

    @property
    def is_object(self) -> bool:
        return self.code.lstrip("<>|=").startswith("O")


def element_type(code: str) -> ElementType:
    if not (found := _TYPE_CODE.fullmatch(code)):
        return ElementType(code, UNSUPPORTED, 0)
    kind, size = found[2], int(found[3])
    if kind in "SU":
        return ElementType(code, DTYPES["string"] if size else UNSUPPORTED, size * 4 if kind == "U" else size)
    name = "bool" if (kind, size) == ("b", 1) else f"{_KINDS.get(kind)}{8 * size}"
    return ElementType(code, DTYPES.get(name, UNSUPPORTED), size)


@dataclass(frozen=True)
class InRegion:
    """Raw bytes at an offset in a region, which is unpacked only when they are read."""

    region: Region
    offset: int


@dataclass(eq=False)
class StoredArray:
    element: ElementType
    stored_shape: Shape  # of the values as they lie, row by row
    data: Any  # bytes, a description of where they are, or the list that an object array holds
    axes: tuple[int, ...] | None = None  # the transposition that gives the array

    def __post_init__(self) -> None:
        shape = self.stored_shape
        check_rank("An array", len(shape))
        is_plain = all(type(size) is int and size >= 0 for size in shape)
        if not is_plain or prod(max(size, 1) for size in shape) >= 2**56:
            raise Malformed("an array has an impossible shape")
        axes = range(len(shape)) if self.axes is None else self.axes
        if not all(type(axis) is int for axis in axes) or sorted(axes) != list(range(len(shape))):
            raise Malformed("an array has an impossible order of axes")

    @classmethod
    def in_order(cls, element: ElementType, shape: Shape, data: Any, fortran: bool) -> StoredArray:
        if not fortran or element.is_object:  # objects are listed row by row in either order
            return cls(element, shape, data)
        return cls(element, shape[::-1], data, tuple(reversed(range(len(shape)))))

    @property
    def shape(self) -> Shape:
        return self.stored_shape if self.axes is None else tuple(self.stored_shape[axis] for axis in self.axes)

    @property
    def nbytes(self) -> int:
        return prod(self.stored_shape) * self.element.itemsize

    def objects(self) -> Any:
        """The content of an object array, as nested lists."""
        if not isinstance(self.data, list) or len(self.data) != prod(self.shape):
            raise Malformed("an object array does not hold what its shape says")
        nested = self.data
        for size in reversed(self.shape if nested else ()):
            nested = [nested[at : at + size] for at in range(0, len(nested), size)]
        return nested[0] if nested else []

    def storage(self, pickle: Path | None) -> Storage:
        """`pickle` is the file that the array's pickle was parsed from."""
        if self.element.dtype is UNSUPPORTED:
            return UnreadableStorage(
                f"its NumPy type ({self.element.code[:60]}) is not supported. "
                "Convert it with `view` or `astype`, and save it again."
            )
        raw = self._raw(pickle)
        if raw is None:
            stored: Storage = DecodeOnceStorage(lambda: self.decode(bytes_of(self.data, pickle)))
        elif self.element.dtype.kind == "string":
            stored = DecodeOnceStorage(lambda: self.decode(_read_bytes(raw, self.nbytes)))
        else:
            stored = raw(self.stored_shape, self.element.dtype)
        return stored if self.axes is None else _Transposed(stored, self.axes)

    def _raw(self, pickle: Path | None) -> _Raw | None:
        """Check the values' size, and say how to read them in place if they lie in the file as they are."""
        data, big_endian = self.data, self.element.code.startswith(">")
        if isinstance(data, InRegion):
            return partial(_RegionStorage, data, big_endian)
        if isinstance(data, Span) and data.encoding in ("bytes", "python2") and pickle:
            self._check_size(data.size)
            return partial(RawStorage, pickle, data.offset, big_endian=big_endian)
        if isinstance(text := _encoded_text(data) or data, Span):
            self._check_size(min(text.size, self.nbytes))  # every byte takes a character or more
        else:
            self._check_size(len(bytes_of(data, pickle)))
        return None

    def _check_size(self, size: int) -> None:
        if size != self.nbytes:
            raise Malformed(f"an array of shape {self.shape} holds {size:,} bytes, not {self.nbytes:,}")

    def decode(self, data: bytes) -> Array:
        import numpy as np

        self._check_size(len(data))
        element = self.element
        if element.dtype.kind == "string":
            texts = [data[at : at + element.itemsize] for at in range(0, len(data), element.itemsize)]
            if "U" in element.code:
                codec = "utf-32-be" if element.code.startswith(">") else "utf-32-le"
                texts = [text.decode(codec, "replace").encode() for text in texts]
            return np.array([text.rstrip(b"\0") for text in texts], object).reshape(self.stored_shape)
        stored = element.dtype.numpy.newbyteorder(">") if element.code.startswith(">") else element.dtype.numpy
        return np.frombuffer(data, stored).reshape(self.stored_shape)


def is_scalar(call: Call) -> bool:
    return _SCALAR.fullmatch(call.name) is not None


def array_of(call: Call) -> StoredArray | None:
    """The array or the NumPy scalar that this call would build, if it would build one."""
    if not (is_scalar(call) or _ARRAY.fullmatch(call.name)):
        return None
    match call:
        case Call(_, (Call() as dtype, data)) if is_scalar(call):
            return StoredArray(_pickled_type(dtype), (), data)
        case Call(_, (data, Call() as dtype, tuple(shape), "K", tuple(axes))):
            return StoredArray(_pickled_type(dtype), shape, data, axes)
        case Call(_, (data, Call() as dtype, tuple(shape), "C" | "F" as order, *rest)) if rest in ([], [None]):
            return StoredArray.in_order(_pickled_type(dtype), shape, data, order == "F")
        case Call(state=(*version, tuple(shape), Call() as dtype, int(fortran), data)) if len(version) <= 1:
            return StoredArray.in_order(_pickled_type(dtype), shape, data, bool(fortran))
    return StoredArray(ElementType(f"as built by {call.name}", UNSUPPORTED, 0), (), None)


def _pickled_type(dtype: Call) -> ElementType:
    match dtype:
        case Call("numpy.dtype", (str(code), *_), (_, "<" | ">" | "|" | "=" as order, None, None, *_)):
            return element_type(order + code)
        case Call("numpy.dtype", (Name(text), *_), (_, "<" | "|" | "=", *_)) if text.startswith("ml_dtypes."):
            if (found := DTYPES.get(text.rpartition(".")[2])) and found.itemsize:
                return ElementType(text, found, found.itemsize)
    return ElementType("structured or custom", UNSUPPORTED, 0)


def _encoded_text(data: Any) -> str | Span | None:
    """Before protocol 3, Python 3 writes bytes as text that is to be encoded."""
    match data:
        case Call("_codecs.encode", (str() | Span() as text, "latin1")):
            return text
    return None


def bytes_of(data: Any, pickle: Path | None) -> bytes:
    """What a pickle's string stands for, however its protocol spells it."""
    if isinstance(data, Call) and data.name in ("__builtin__.bytes", "builtins.bytes") and not data.arguments:
        return b""
    text = _encoded_text(data)
    value = data if text is None else text
    try:
        if isinstance(value, Span) and pickle:
            with opened(pickle) as file:
                read_exactly(file, value.offset, memoryview(buffer := bytearray(value.size)))
            value = decode(bytes(buffer), value.encoding)
        if isinstance(value, str):
            return value.encode("utf-8", "surrogateescape") if text is None else value.encode("latin-1")
    except ValueError:
        pass
    if not isinstance(value, bytes):
        raise Malformed("an array's values cannot be decoded, so the file is corrupt")
    return value


def _read_bytes(raw: _Raw, size: int) -> bytes:
    import numpy as np

    raw((size,), DTYPES["uint8"]).read(boxes.whole((size,)), values := np.empty(size, "u1"))
    return values.tobytes()


@dataclass(slots=True)
class _RegionStorage:
    data: InRegion
    big_endian: bool
    shape: Shape
    dtype: DType

    def _raw(self) -> RawStorage:
        path, start = self.data.region.place()
        return RawStorage(path, start + self.data.offset, self.shape, self.dtype, big_endian=self.big_endian)

    def read(self, box: Box, out: Array) -> None:
        self._raw().read(box, out)

    def verify(self) -> None:
        self._raw().verify()


@dataclass(slots=True)
class _Transposed:
    stored: Storage
    axes: tuple[int, ...]

    def read(self, box: Box, out: Array) -> None:
        import numpy as np

        stored_box = tuple(box[self.axes.index(axis)] for axis in range(len(box)))
        self.stored.read(stored_box, values := np.empty(boxes.extents(stored_box), out.dtype))
        out[...] = values.transpose(self.axes)

    def verify(self) -> None:
        self.stored.verify()
