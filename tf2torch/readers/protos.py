"""The parts of TensorFlow's protobuf messages that we read, without importing TensorFlow."""

from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from tf2torch.common.boxes import MAX_RANK, Shape
from tf2torch.common.dtypes import DTYPES, DType
from tf2torch.common.errors import SourceError

# "name number type", with * for a repeated field. Text is `bytes`, since files need not hold UTF-8.
_MESSAGES = {
    "Dim": "size 1 int64",
    "Shape": "dim 2 *Dim, unknown_rank 3 bool",
    "Extent": "start 1 int64, length 2 int64",
    "Slice": "extent 1 *Extent",
    "BundleHeader": "num_shards 1 int32, endianness 2 int32",
    "BundleEntry": "dtype 1 int32, shape 2 Shape, shard_id 3 int32, offset 4 int64, size 5 int64, "
    "crc32c 6 fixed32, slices 7 *Slice",
    "ObjectChild": "node_id 1 int32, local_name 2 bytes",
    "ObjectAttribute": "name 1 bytes, full_name 2 bytes, checkpoint_key 3 bytes",
    "ObjectSlot": "original_node_id 1 int32, slot_name 2 bytes, slot_node_id 3 int32",
    "Object": "children 1 *ObjectChild, attributes 2 *ObjectAttribute, slot_variables 3 *ObjectSlot",
    "ObjectGraph": "nodes 1 *Object",
    "SliceMeta": "name 1 bytes, shape 2 Shape, dtype 3 int32, slices 4 *Slice",
    "SliceMetas": "tensors 1 *SliceMeta",
    "V1Header": "meta 1 SliceMetas",
    # From here on the fields have TensorFlow's own names, which text files spell out.
    "TensorProto": "dtype 1 DataType, tensor_shape 2 Shape, tensor_content 4 bytes, float_val 5 *float, "
    "double_val 6 *double, int_val 7 *int32, string_val 8 *bytes, scomplex_val 9 *float, int64_val 10 *int64, "
    "bool_val 11 *bool, dcomplex_val 12 *double, half_val 13 *int32, uint32_val 16 *uint32, "
    "uint64_val 17 *uint64, float8_val 18 bytes",
    "Callee": "name 1 bytes, attr 2 *Attr",
    "ListValue": "s 2 *bytes, i 3 *int64, f 4 *float, b 5 *bool, type 6 *DataType, shape 7 *Shape, "
    "tensor 8 *TensorProto, func 9 *Callee",
    "AttrValue": "list 1 ListValue, s 2 bytes, i 3 int64, f 4 float, b 5 bool, type 6 DataType, shape 7 Shape, "
    "tensor 8 TensorProto, func 10 Callee",
    "Attr": "key 1 bytes, value 2 AttrValue",
    "NodeDef": "name 1 bytes, op 2 bytes, input 3 *bytes, attr 5 *Attr",
    "Argument": "name 1 bytes, type 3 DataType",
    "Signature": "name 1 bytes, input_arg 2 *Argument, output_arg 3 *Argument, is_stateful 17 bool",
    "Pair": "key 1 bytes, value 2 bytes",
    "FunctionDef": "signature 1 Signature, node_def 3 *NodeDef, ret 4 *Pair, control_ret 6 *Pair",
    "Versions": "producer 1 int32",
    "Library": "function 1 *FunctionDef",
    "GraphDef": "node 1 *NodeDef, library 2 Library, versions 4 Versions",
    "MetaGraphDef": "graph_def 2 GraphDef",
    "SavedModel": "meta_graphs 2 *MetaGraphDef",
}

_DTYPES = dict(
    enumerate(
        "float32 float64 int32 uint8 int16 int8 string complex64 int64 bool qint8 quint8 qint32 bfloat16 "  # noqa: SIM905
        "qint16 quint16 uint16 complex128 float16 resource variant uint32 uint64 float8_e5m2 float8_e4m3fn "
        "float8_e4m3fnuz float8_e4m3b11fnuz float8_e5m2fnuz int4 uint4 int2 uint2 float4_e2m1fn".split(),
        start=1,
    )
)
_CODES = {name: code for code, name in _DTYPES.items()}
_TEXT_SPELLINGS = {"float32": "float", "float64": "double", "float16": "half"}
_REFERENCE_TYPES = 100


@cache
def _pool() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="tf2torch.proto", package="tf2torch", syntax="proto2")
    kinds = descriptor_pb2.FieldDescriptorProto
    data_type = file.enum_type.add(name="DataType")
    for code, name in {0: "invalid", **_DTYPES}.items():
        spelled = f"DT_{_TEXT_SPELLINGS.get(name, name).upper()}"
        data_type.value.add(name=spelled, number=code)
        data_type.value.add(name=f"{spelled}_REF", number=code + _REFERENCE_TYPES)
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for declaration in fields.split(", "):
            field_name, number, kind = declaration.split()
            label = kinds.LABEL_REPEATED if kind.startswith("*") else kinds.LABEL_OPTIONAL
            field = message.field.add(name=field_name, number=int(number), label=label)
            kind = kind.lstrip("*")
            if kind in _MESSAGES:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".tf2torch.{kind}"
            elif kind == "DataType":
                field.type, field.type_name = kinds.TYPE_ENUM, ".tf2torch.DataType"
            else:
                field.type = getattr(kinds, f"TYPE_{kind.upper()}")
                if label == kinds.LABEL_REPEATED and kind != "bytes":
                    field.options.packed = True
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


@cache
def message_class(name: str) -> Any:
    return message_factory.GetMessageClass(_pool().FindMessageTypeByName(f"tf2torch.{name}"))


def parse(name: str, data: bytes) -> Any:
    try:
        return message_class(name).FromString(data)
    except DecodeError:
        raise SourceError(f"a {name} record cannot be decoded") from None


def text(data: bytes) -> str:
    return data.decode("utf-8", "backslashreplace")


@cache
def dtype_of(number: int) -> DType:
    name = _DTYPES.get(number) or _DTYPES.get(number - _REFERENCE_TYPES)
    return DTYPES[name] if name else DType(f"unknown_{number}", "opaque", 0)


def code_of(dtype: DType) -> int:
    return _CODES.get(dtype.name, 0)


def partial_shape(message: Any) -> tuple[int | None, ...] | None:
    return None if message.unknown_rank else tuple(dim.size if dim.size >= 0 else None for dim in message.dim)


def shape_of(message: Any) -> Shape:
    shape = tuple([dim.size for dim in message.dim])
    if len(shape) > MAX_RANK:
        raise SourceError(f"a tensor claims {len(shape)} axes, over the limit of {MAX_RANK}")
    if shape and min(shape) < 0:
        raise SourceError(f"a tensor claims the impossible shape {shape}")
    return shape
