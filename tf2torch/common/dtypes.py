"""Element types, known by name so that listing a checkpoint imports no array library."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

from tf2torch.common.errors import Tf2TorchError

if TYPE_CHECKING:
    import numpy as np

Array: TypeAlias = "np.ndarray[Any, Any]"
Kind = Literal["float", "int", "bool", "complex", "string", "opaque"]


class DType(NamedTuple):
    name: str
    kind: Kind
    itemsize: int  # 0 where elements have no fixed size

    @property
    def numpy(self) -> np.dtype[Any]:
        return _numpy_dtype(self)

    def __str__(self) -> str:
        return self.name


_FLOAT8 = ("e5m2", "e4m3fn", "e4m3fnuz", "e4m3b11fnuz", "e5m2fnuz")
_ALL = [
    *(DType(f"float{bits}", "float", bits // 8) for bits in (16, 32, 64)),
    DType("bfloat16", "float", 2),
    *(DType(f"float8_{variant}", "float", 1) for variant in _FLOAT8),
    DType("float4_e2m1fn", "float", 1),
    *(DType(f"{u}int{bits}", "int", -(-bits // 8)) for u in ("", "u") for bits in (2, 4, 8, 16, 32, 64)),
    *(DType(f"q{u}int{bits}", "int", bits // 8) for u in ("", "u") for bits in (8, 16, 32)),
    DType("bool", "bool", 1),
    DType("complex64", "complex", 8),
    DType("complex128", "complex", 16),
    DType("string", "string", 0),
    DType("variant", "opaque", 0),
    DType("resource", "opaque", 0),
]
DTYPES = {dtype.name: dtype for dtype in _ALL}

_SPELLINGS = {
    "fp16": "float16", "f16": "float16", "half": "float16", "bf16": "bfloat16",
    "fp32": "float32", "f32": "float32", "float": "float32",
    "fp64": "float64", "f64": "float64", "double": "float64", "long": "int64",
}  # fmt: skip


def parse_dtype(text: str) -> DType | None:
    """The dtype that a user means by `float16`, `fp16`, `torch.half` and the like."""
    name = text.strip().lower().rpartition(".")[2]
    return DTYPES.get(_SPELLINGS.get(name, name))


@cache
def plain(dtype: DType) -> DType:
    """TensorFlow's quantised types are ordinary integers under another name."""
    return DTYPES[dtype.name[1:]] if dtype.name.startswith("q") else dtype


@cache
def _numpy_dtype(dtype: DType) -> np.dtype[Any]:
    import numpy as np

    if not dtype.itemsize:
        return np.dtype(object)
    try:
        return np.dtype(plain(dtype).name)
    except TypeError:
        import ml_dtypes  # takes a second, so only for the types that NumPy lacks

        if not hasattr(ml_dtypes, dtype.name):  # TensorFlow before 2.18.1 holds it at an older release
            raise Tf2TorchError(f"{dtype} needs a newer ml_dtypes. Run: pip install --upgrade ml_dtypes") from None
        found: np.dtype[Any] = np.dtype(getattr(ml_dtypes, dtype.name))
        return found


SAFETENSORS_NAMES = {
    "float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16", "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2",
    "float8_e4m3fnuz": "F8_E4M3FNUZ", "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "int64": "I64", "int32": "I32", "int16": "I16", "int8": "I8",
    "uint64": "U64", "uint32": "U32", "uint16": "U16", "uint8": "U8", "bool": "BOOL",
}  # fmt: skip

# torch.save names its older types by a storage class, and the newer ones by dtype.
TORCH_STORAGES = {
    "float64": "DoubleStorage", "float32": "FloatStorage", "float16": "HalfStorage",
    "bfloat16": "BFloat16Storage", "complex64": "ComplexFloatStorage", "complex128": "ComplexDoubleStorage",
    "int64": "LongStorage", "int32": "IntStorage", "int16": "ShortStorage", "int8": "CharStorage",
    "uint8": "ByteStorage", "bool": "BoolStorage",
}  # fmt: skip
TORCH_DTYPES = frozenset({*SAFETENSORS_NAMES, *TORCH_STORAGES})
