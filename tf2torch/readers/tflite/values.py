"""Where one TFLite tensor's values lie, and how they become float32."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from math import prod
from pathlib import Path

from tf2torch.checkpoint import Storage, Tensor
from tf2torch.common.boxes import Box, Shape
from tf2torch.common.dtypes import DTYPES, Array, DType
from tf2torch.common.errors import SourceError
from tf2torch.readers.storage import ConvertedStorage, DecodeOnceStorage, RawStorage, UnreadableStorage
from tf2torch.readers.tensor_proto import StoredValue
from tf2torch.readers.tflite.flatbuffer import Record

_TYPE, _QUANTISATION, _SPARSITY, _EXTERNAL_BUFFER = 1, 4, 6, 10  # fields of Tensor
_SCALE, _ZERO_POINT, _DETAILS_TYPE, _AXIS = 2, 3, 4, 6  # fields of QuantizationParameters
_ORDER, _BLOCK_MAP, _LEVELS = 0, 1, 2  # fields of SparsityParameters
_FORMAT, _DENSE_SIZE, _SEGMENTS, _INDICES = 0, 1, 2, 4  # fields of DimensionMetadata
_INDEX_TYPES = {1: "int32", 2: "uint16", 3: "uint8"}
TYPES = dict(
    enumerate(
        "float32 float16 int32 uint8 int64 string bool int16 complex64 int8 float64 complex128 uint64 resource "  # noqa: SIM905
        "variant uint32 uint16 int4 bfloat16 int2 uint4 float8_e4m3fn float8_e5m2".split()
    )
)
_PACKED_BITS = {"int4": 4, "uint4": 4, "int2": 2}
_FLOAT32 = DTYPES["float32"]


def is_external(tensor: Record) -> bool:
    return tensor.number(_EXTERNAL_BUFFER, "I") != 0


def refused(shape: Shape, reason: str) -> StoredValue:
    advice = "Use the model that this file was converted from, or convert it again without that option."
    return StoredValue("", shape, _FLOAT32, UnreadableStorage(f"{reason}, which cannot be read. {advice}"))


def stored_value(
    path: Path, tensor: Record, shape: Shape, offset: int, size: int, *, widen: bool, hybrid: bool
) -> StoredValue:
    """The model turns it into float32 before use (`widen`), or takes it as stored into an op on floats (`hybrid`)."""
    code, quantisation = tensor.number(_TYPE, "b"), tensor.record(_QUANTISATION)
    if is_external(tensor):
        return refused(shape, "it is stored in an external file")
    if quantisation and quantisation.number(_DETAILS_TYPE, "B"):
        return refused(shape, "it has blockwise or custom quantisation")
    if code not in TYPES or DTYPES[TYPES[code]].kind == "opaque":
        return refused(shape, f"it has the type {TYPES.get(code, code)}")

    dtype = DTYPES[TYPES[code]]
    if hybrid and dtype.name == "uint8":  # the format had no int8 yet, so signed weights were labelled so
        if widen or (quantisation and any(quantisation.numbers(_ZERO_POINT, "q"))):
            return refused(shape, "it is marked both as signed and as unsigned")
        dtype = DTYPES["int8"]
    bits = _PACKED_BITS.get(dtype.name, 8 * dtype.itemsize)
    sparsity = tensor.record(_SPARSITY)
    if sparsity and (bits < 8 or size % dtype.itemsize):
        return refused(shape, f"it is stored as sparse {dtype}")
    if not sparsity and ((4 * prod(shape) > size) if dtype.kind == "string" else (size != -(-prod(shape) * bits // 8))):
        raise SourceError(f"it has shape {shape} and type {dtype}, but holds {size:,} bytes")
    storage: Storage = RawStorage(path, offset, shape, dtype)
    if sparsity:
        stored = _vector(path, offset, size // dtype.itemsize, dtype.name)
        storage = DecodeOnceStorage(partial(_sparsity(path, sparsity).densify, stored, shape))
    elif dtype.kind == "string":
        storage = DecodeOnceStorage(partial(_strings, _vector(path, offset, size, "uint8"), shape))
    elif bits < 8:
        signed, dtype = dtype.name.startswith("i"), DTYPES["int8"]
        storage = DecodeOnceStorage(partial(_unpack, _vector(path, offset, size, "uint8"), shape, bits, signed))

    if quantisation and dtype.kind == "int" and quantisation.vector(_SCALE, 4)[1]:
        return StoredValue("", shape, _FLOAT32, _dequantised(path, quantisation, storage, shape, dtype))
    if widen and dtype.kind == "float" and dtype.itemsize < 4:
        return StoredValue("", shape, _FLOAT32, ConvertedStorage(storage, dtype))
    return StoredValue("", shape, dtype, storage)


def _vector(path: Path, offset: int, count: int, dtype: str) -> Tensor:
    return Tensor(path.name, (count,), DTYPES[dtype], RawStorage(path, offset, (count,), DTYPES[dtype]))


def _sparsity(path: Path, record: Record) -> Sparsity:
    def indices(level: Record, type_field: int) -> Tensor:
        name, holder = _INDEX_TYPES.get(level.number(type_field, "B")), level.record(type_field + 1)
        if not name or not holder:
            raise SourceError("a sparse axis has no indices")
        return _vector(path, *holder.vector(0, DTYPES[name].itemsize), name)

    levels: list[int | tuple[Tensor, Tensor]] = [
        (indices(level, _SEGMENTS), indices(level, _INDICES))
        if level.number(_FORMAT, "b")
        else level.number(_DENSE_SIZE, "i")
        for level in record.records(_LEVELS)
    ]
    return Sparsity(record.numbers(_ORDER), record.numbers(_BLOCK_MAP), levels)


def _dequantised(path: Path, quantisation: Record, storage: Storage, shape: Shape, dtype: DType) -> Storage:
    scales = _vector(path, *quantisation.vector(_SCALE, 4), "float32")
    zeros = _vector(path, *quantisation.vector(_ZERO_POINT, 8), "int64")
    # Old converters gave a depthwise bias the axis of its kernel.
    axis = 0 if len(shape) == 1 else quantisation.number(_AXIS, "i")
    if zeros.size not in (1, scales.size) or (
        scales.size > 1 and not (0 <= axis < len(shape) and shape[axis] == scales.size)
    ):
        raise SourceError(f"its {scales.size:,} scales and {zeros.size:,} zero points do not fit its shape {shape}")

    def for_tile(vector: Tensor, box: Box) -> Array:
        if vector.size == 1:
            return vector.read().reshape(())
        return vector.read((box[axis],)).reshape(-1, *[1] * (len(shape) - axis - 1))

    def convert(values: Array, box: Box) -> Array:
        exact = "float32" if dtype.itemsize <= 2 else "float64"
        result: Array = (values.astype(exact) - for_tile(zeros, box).astype(exact)) * for_tile(scales, box)
        return result

    return ConvertedStorage(storage, dtype, convert)


def _unpack(packed: Tensor, shape: Shape, bits: int, signed: bool) -> Array:
    """Several values to a byte, the first in its lowest bits."""
    import numpy as np

    at_top = packed.read()[:, None] << np.arange(8 - bits, -1, -bits, dtype="u1")
    values: Array = (at_top.view("i1") if signed else at_top) >> (8 - bits)
    return values.reshape(-1)[: prod(shape)].reshape(shape)


def _strings(packed: Tensor, shape: Shape) -> Array:
    """A count, one more offset than there are strings, then their bytes."""
    import numpy as np

    data, count = packed.read().tobytes(), prod(shape)
    header = np.frombuffer(data, "<i4", min(count + 2, len(data) // 4)).tolist()
    spans = list(pairwise(header[1:]))
    if header[:1] != [count] or len(spans) != count or not all(0 <= a <= b <= len(data) for a, b in spans):
        raise SourceError("its strings do not fit its shape. The file is corrupt: fetch or copy it again.")
    return np.array([data[start:end] for start, end in spans], object).reshape(shape)


@dataclass(slots=True)
class Sparsity:
    order: tuple[int, ...]  # the axis of each level; those past the tensor's own run within a block
    blocked_axes: tuple[int, ...]
    levels: list[int | tuple[Tensor, Tensor]]  # a dense level's size, or a compressed one's segments and indices

    def densify(self, stored: Tensor, shape: Shape) -> Array:
        import numpy as np

        sizes, steps = self._axes(shape)
        places = np.zeros(1, "int64")  # the flat index of each entry of the current level
        for axis, level in zip(self.order, self.levels, strict=True):
            if isinstance(level, int):
                _require(level == sizes[axis] and len(places) * level <= prod(shape))
                places = (places[:, None] + np.arange(level) * steps[axis]).reshape(-1)
                continue
            segments, indices = (vector.read().astype("int64") for vector in level)
            counts = np.diff(segments)
            _require(len(counts) == len(places) and segments[:1].tolist() == [0] and segments[-1] == len(indices))
            _require(bool((counts >= 0).all() and ((indices >= 0) & (indices < sizes[axis])).all()))
            places = np.repeat(places, counts) + indices * steps[axis]
        _require(len(np.unique(places)) == len(places) == stored.size)
        dense = np.zeros(prod(shape), stored.dtype.numpy)
        dense[places] = stored.read()
        return dense.reshape(shape)

    def _axes(self, shape: Shape) -> tuple[list[int], list[int]]:
        """The size of each axis once blocks are split off, and how far one step along it goes."""
        total = len(shape) + len(self.blocked_axes)
        _require(sorted(self.order) == list(range(total)) and len(self.levels) == total)
        sizes, steps = list(shape), [prod(shape[axis + 1 :]) for axis in range(len(shape))]
        _require(len(set(self.blocked_axes)) == len(self.blocked_axes))
        for inner, axis in enumerate(self.blocked_axes, len(shape)):
            level = self.levels[self.order.index(inner)]
            block = level if isinstance(level, int) else 0
            _require(0 <= axis < len(shape) and block > 0 and shape[axis] % block == 0)
            sizes.append(block)
            steps.append(steps[axis])
            sizes[axis] //= block
            steps[axis] *= block
        return sizes, steps


def _require(condition: bool) -> None:
    if not condition:
        raise SourceError("its sparse indices do not fit its shape. The file is corrupt: fetch or convert it again.")
