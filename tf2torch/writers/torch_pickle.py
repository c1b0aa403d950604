"""The pickle inside a torch file, limited to what `torch.load(weights_only=True)` accepts.

The pickle module insists on importing every class that it names, which would need torch.
"""

import pickle
import struct
from dataclasses import dataclass
from functools import lru_cache
from math import prod

from tf2torch.common.boxes import Shape
from tf2torch.common.dtypes import TORCH_STORAGES, DType
from tf2torch.common.errors import Tf2TorchError


@dataclass(frozen=True, slots=True)
class StoredTensor:
    name: str  # of the zip member that holds its bytes
    shape: Shape
    dtype: DType


@dataclass(frozen=True, slots=True)
class Placed:
    """Stands for a target that goes here, among the extra entries, and not into the state dict."""

    key: str


def with_tensors(value: object, tensors: dict[str, StoredTensor]) -> object:
    """Fills each place, and takes its tensor out of `tensors`."""
    match value:
        case Placed():
            return tensors.pop(value.key)
        case dict():
            return {key: with_tensors(item, tensors) for key, item in value.items()}
        case list():
            return [with_tensors(item, tensors) for item in value]
    return value


def dumps(value: object) -> bytes:
    return pickle.PROTO + b"\x02" + _encode(value) + pickle.STOP


def _encode(value: object) -> bytes:
    match value:
        case None:
            return pickle.NONE
        case bool():
            return pickle.NEWTRUE if value else pickle.NEWFALSE
        case int():
            digits = value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)
            return pickle.LONG1 + bytes([len(digits)]) + digits
        case float():
            return pickle.BINFLOAT + struct.pack(">d", value)
        case str():
            text = value.encode("utf-8", "surrogatepass")
            return pickle.BINUNICODE + struct.pack("<I", len(text)) + text
        case tuple():
            return _tuple(*map(_encode, value))
        case list():
            return pickle.EMPTY_LIST + pickle.MARK + b"".join(map(_encode, value)) + pickle.APPENDS
        case dict():
            items = bytearray(pickle.EMPTY_DICT + pickle.MARK)
            for key, item in value.items():
                items += _encode(key) + _encode(item)
            items += pickle.SETITEMS
            return bytes(items)
        case StoredTensor():
            before, after = _around_name(value.shape, value.dtype)
            return before + _encode(value.name) + after
    raise Tf2TorchError(f"A torch file holds numbers, text, lists and dicts, not {type(value).__name__}.")


def _tuple(*items: bytes) -> bytes:
    return pickle.MARK + b"".join(items) + pickle.TUPLE


def _global(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


@lru_cache(maxsize=1024)
def _around_name(shape: Shape, dtype: DType) -> tuple[bytes, bytes]:
    """The call that rebuilds a tensor, before and after its storage's name."""
    if dtype.name in TORCH_STORAGES:
        rebuild, kind, length, last = "v2", _global("torch", TORCH_STORAGES[dtype.name]), prod(shape), b""
    else:
        rebuild, kind = "v3", _global("torch.storage", "UntypedStorage")
        length, last = prod(shape) * dtype.itemsize, _global("torch", dtype.name)
    strides = tuple(prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape)))
    no_hooks = _global("collections", "OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE
    function = _global("torch._utils", f"_rebuild_tensor_{rebuild}")
    rest_of_storage = _encode("cpu") + _encode(length) + pickle.TUPLE + pickle.BINPERSID
    rest_of_arguments = b"".join(map(_encode, (0, shape, strides, False))) + no_hooks + last + pickle.TUPLE
    return function + 2 * pickle.MARK + _encode("storage") + kind, rest_of_storage + rest_of_arguments + pickle.REDUCE
