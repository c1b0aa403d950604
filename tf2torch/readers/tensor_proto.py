"""TensorProto, in which graphs and V1 checkpoints hold their values."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

from tf2torch.checkpoint import Storage, Tensor
from tf2torch.common.boxes import Shape
from tf2torch.common.dtypes import Array, DType, plain
from tf2torch.common.errors import SourceError
from tf2torch.readers import protos
from tf2torch.readers.storage import DecodeOnceStorage, RawStorage, UnreadableStorage, opened, read_exactly
from tf2torch.readers.wire import DELIMITED, VARINT, Span, in_memory, varint

_DTYPE, _SHAPE, _CONTENT, _FLOAT8 = 1, 2, 4, 18
_VALUE_FIELDS = range(4, 19)
_TYPED_FIELDS = {
    "float32": (5, "float_val"), "float64": (6, "double_val"), "string": (8, "string_val"),
    "complex64": (9, "scomplex_val"), "int64": (10, "int64_val"), "bool": (11, "bool_val"),
    "complex128": (12, "dcomplex_val"), "float16": (13, "half_val"), "bfloat16": (13, "half_val"),
    "uint32": (16, "uint32_val"), "uint64": (17, "uint64_val"),
}  # fmt: skip
_PACKED_AS_RAW = frozenset({_CONTENT, 5, 6, 9, 12, _FLOAT8})
_OBJECT_SIZE = 8


@dataclass(eq=False, slots=True)
class StoredValue(Tensor):
    uniform: bool = False  # one value, or none, that stands for all elements


def memory_size(shape: Shape, dtype: DType) -> int:
    """What reading would allocate. An empty axis counts as one, so that it cannot hide absurd others."""
    return prod(max(size, 1) for size in shape) * (dtype.itemsize or _OBJECT_SIZE)


def describe(proto: Span) -> StoredValue:
    """The tensor's shape and type, and where its values are, without decoding them."""
    code, shape_field, value_bytes = 0, b"", 0
    for number, kind, value in proto.fields():
        if (number, kind) == (_DTYPE, VARINT):
            code = varint(value.data, value.start, value.end)[0]
        elif (number, kind) == (_SHAPE, DELIMITED):
            shape_field = value.copy()
        elif number in _VALUE_FIELDS:
            value_bytes += value.size
    shape, dtype = protos.shape_of(protos.parse("Shape", shape_field)), protos.dtype_of(code)
    # Half-precision values are listed as varints of up to three bytes.
    uniform = value_bytes <= dtype.itemsize + (dtype.itemsize == 2)
    return StoredValue("", shape, dtype, _storage(proto, shape, dtype), uniform=uniform)


def _storage(proto: Span, shape: Shape, dtype: DType) -> Storage:
    if dtype.kind == "opaque":
        return UnreadableStorage(f"{dtype} values are TensorFlow's internal state, not an array.")
    raw, path, start, size = _raw_values(proto, shape, dtype), proto.path, proto.start, proto.size
    if path is None:
        held = in_memory(proto.copy())
        return DecodeOnceStorage(lambda: decode(held, shape, dtype))
    if raw:
        return RawStorage(path, raw.start, shape, dtype)

    def from_file() -> Array:
        data = bytearray(size)
        with opened(path) as file:
            read_exactly(file, start, memoryview(data))
        return decode(in_memory(bytes(data)), shape, dtype)

    return DecodeOnceStorage(from_file)


def _typed_field(dtype: DType) -> tuple[int, str]:
    return _TYPED_FIELDS.get(dtype.name) or ((_FLOAT8, "float8_val") if dtype.kind == "float" else (7, "int_val"))


def _raw_values(proto: Span, shape: Shape, dtype: DType) -> Span | None:
    """The values, if they lie there as row-major bytes."""
    typed, fields, last, pieces = _typed_field(dtype)[0], set(), proto, 0
    for number, _, value in proto.fields():
        if number in _VALUE_FIELDS and (value.size or number == typed):
            fields.add(number)
            last, pieces = value, pieces + 1
    if fields - {_CONTENT, typed} or len(fields) > 1:
        raise SourceError(f"a tensor of type {dtype} holds values of another kind")
    if not dtype.itemsize:
        return None
    if pieces == 1 and fields <= _PACKED_AS_RAW and last.size == prod(shape) * dtype.itemsize:
        return last
    if _CONTENT in fields:
        raise SourceError(f"a tensor of shape {shape} and type {dtype} holds {last.size:,} bytes")
    return None


def decode(proto: Span, shape: Shape, dtype: DType, *, repeat: bool = True) -> Array:
    """With `repeat`, a short list repeats its last value and an empty one means zeros, as in graphs."""
    import numpy as np

    size = prod(shape)
    try:
        if raw := _raw_values(proto, shape, dtype):
            assert isinstance(raw.data, bytes)  # what lies in a file is read through its storage
            return np.frombuffer(raw.data, "u1", raw.size, raw.start).view(dtype.numpy).reshape(shape)
        values = _listed_values(proto, dtype, size)
        if len(values) > size or (len(values) < size and not repeat):
            raise SourceError(f"it has shape {shape} but holds {len(values):,} values")
    except SourceError as error:
        raise SourceError(f"{error}. The file is corrupt: fetch or copy it again.") from None
    if len(values) == size:
        return values.reshape(shape)
    if not len(values):
        values = np.array([b""], object) if dtype.kind == "string" else np.zeros(1, dtype.numpy)
    if len(values) == 1:
        return np.broadcast_to(values.reshape(()), shape)
    return np.concatenate([values, np.broadcast_to(values[-1:], size - len(values))]).reshape(shape)


def _listed_values(proto: Span, dtype: DType, size: int) -> Array:
    import numpy as np

    message = protos.parse("TensorProto", proto.copy())
    number, field = _typed_field(dtype)
    listed = getattr(message, field)
    if dtype.kind == "string":
        return np.array(_split_strings(message.tensor_content, size) if message.tensor_content else [*listed], object)
    if number == _FLOAT8:
        return np.frombuffer(listed, "u1").view(dtype.numpy)
    if dtype.kind == "complex":
        if len(listed) % 2:
            raise SourceError("one of its complex values has no imaginary part")
        return np.fromiter(listed, f"f{dtype.itemsize // 2}", len(listed)).view(dtype.numpy)
    if field == "half_val":
        return np.fromiter(listed, "i4", len(listed)).astype("u2").view(dtype.numpy)
    if field == "int_val":
        return np.fromiter(listed, "i4", len(listed)).astype(plain(dtype).numpy)
    return np.fromiter(listed, dtype.numpy, len(listed))


def _split_strings(content: bytes, count: int) -> list[bytes]:
    """Strings as `tensor_content` holds them: all lengths, then all contents."""
    lengths, strings, at = [], [], 0
    for _ in range(count):
        length, at = varint(content, at, len(content))
        lengths.append(length)
    if at + sum(lengths) != len(content):
        raise SourceError("the lengths of its strings do not add up")
    for length in lengths:
        strings.append(content[at : at + length])
        at += length
    return strings
