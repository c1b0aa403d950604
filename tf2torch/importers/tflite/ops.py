"""A TFLite model's op graph, with its ops and options under TFLite's own names."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from tf2torch.checkpoint import Checkpoint
from tf2torch.common.dtypes import DTYPES, Array, DType
from tf2torch.common.errors import SourceError, Tf2TorchError
from tf2torch.common.text import did_you_mean, some
from tf2torch.graph import Callee, Dims, Function, Node, TensorType
from tf2torch.importers.tflite import schema
from tf2torch.readers.storage import computed
from tf2torch.readers.tflite import buffer_extent, constant_at, unreadable, values
from tf2torch.readers.tflite.flatbuffer import Flatbuffer, Record
from tf2torch.readers.tflite.operators import operator_code
from tf2torch.readers.wire import map_file

NO_VALUE = "NO_VALUE"  # the kind of the node that stands for an optional input that is left out
_CODES, _SUBGRAPHS, _BUFFERS, _SIGNATURES = 1, 2, 4, 7  # fields of Model
_TENSORS, _ARGUMENTS, _RESULTS, _OPERATORS = 0, 1, 2, 3  # fields of SubGraph
_SHAPE, _TYPE, _BUFFER, _NAME, _QUANTIZATION, _IS_VARIABLE, _SHAPE_SIGNATURE = 0, 1, 2, 3, 4, 5, 7  # fields of Tensor
_HAS_RANK = 8  # also of Tensor. Old converters never set it
_SCALE, _ZERO_POINT, _AXIS = 2, 3, 6  # fields of QuantizationParameters
_CODE_INDEX, _INPUTS, _OUTPUTS, _CUSTOM_OPTIONS, _LARGE_OFFSET, _LARGE_SIZE = 0, 1, 2, 5, 9, 10  # fields of Operator
_OPTION_UNIONS = {3: schema.OPTIONS, 11: schema.MORE_OPTIONS}  # by the field of Operator that gives the union's type
_SIGNATURE_KEY, _SIGNATURE_SUBGRAPH = 2, 4  # fields of SignatureDef, after its inputs and its outputs


class Quantization(NamedTuple):
    """A stored integer `q` stands for `scale * (q - zero_point)`. Several scales run along `axis`."""

    dtype: str
    scales: tuple[float, ...]
    zero_points: tuple[int, ...]
    axis: int


@dataclass
class Subgraph(Function):
    """A quantised constant's `value` is already dequantised, while its type is the stored one."""

    quantization: dict[str, Quantization] = field(default_factory=dict)  # by tensor


def op_graph(checkpoint: Checkpoint, signature: str | None = None) -> Subgraph:
    """The signature's subgraph, or else the first. All the subgraphs are its functions."""
    try:
        model = _Model(checkpoint)
        signatures = {record.text(_SIGNATURE_KEY): record for record in model.root.records(_SIGNATURES)}
        if signature is not None and signature not in signatures:
            advice = did_you_mean(signature, list(signatures)) if signatures else "It has none."
            raise Tf2TorchError(f"The model has no signature `{signature}`. {advice}")
        if signature is None and signatures:
            signature = "serving_default" if "serving_default" in signatures else next(iter(signatures))
        chosen = None if signature is None else signatures[signature]
        graph = model.subgraph(chosen.number(_SIGNATURE_SUBGRAPH, "I") if chosen else 0, chosen)
        functions = {_function_name(number): model.subgraph(number) for number in model.called}
    except IndexError:
        raise unreadable(checkpoint.local, SourceError("it refers to a part that it lacks")) from None
    except SourceError as error:
        raise unreadable(checkpoint.local, error) from None
    for each in (graph, *functions.values()):
        each.functions = functions
    if len(signatures) > 1:
        graph.notes.append(f"Took the signature {signature}, of {some(signatures, 12)}.")
    return graph


class _Model:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._file = map_file(checkpoint.files[0])
        self._flatbuffer = Flatbuffer(self._file)
        self.root = self._flatbuffer.root()
        self.called: list[int] = []  # grows as the subgraphs are read
        self._subgraphs = self.root.records(_SUBGRAPHS)
        self._codes = [(operator_code(code), code.text(1)) for code in self.root.records(_CODES)]
        self._buffer_sizes = [buffer_extent(buffer, self._file)[1] for buffer in self.root.records(_BUFFERS)] or [0]

    def subgraph(self, number: int, signature: Record | None = None) -> Subgraph:
        graph, stored = Subgraph(), self._subgraphs[number]
        records = stored.records(_TENSORS)
        tensors: dict[int, str] = {}
        states_ranks = any(record.number(_HAS_RANK, "B") for record in records)

        def add(node: Node, outputs: tuple[int, ...]) -> Node:
            if min(outputs, default=0) < 0:
                raise IndexError
            is_computed = bool(node.inputs)
            node.types = [_type_of(records[index], states_ranks and is_computed) for index in outputs]
            node.origin = records[outputs[0]].text(_NAME) if outputs else ""
            # The converter joins the names of all the ops that it fused.
            node.name = node.origin.partition(";")[0] or f"{node.kind.lower()}_{len(graph.nodes)}"
            graph.add(node)
            for index, tensor in zip(outputs, node.outputs, strict=True):
                tensors[index] = tensor
                if quantization := _quantization_of(records[index]):
                    graph.quantization[tensor] = quantization
            return node

        def tensor_at(index: int) -> str:
            if index == -1 and index not in tensors:
                tensors[index] = graph.add(Node("no_value", NO_VALUE, types=[TensorType("")])).name + ":0"
            elif index not in tensors:
                add(self._stored_tensor(number, index, records[index]), (index,))
            return tensors[index]

        def names(side: int, indices: tuple[int, ...]) -> dict[str, int]:
            """A signature's names, in the subgraph's order."""
            entries = signature.records(side) if signature else []
            declared = sorted(((e.text(0), e.number(1, "I")) for e in entries), key=lambda e: _place(e[1], indices))
            named = dict(declared)
            for at, index in enumerate(indices):
                if not any(index == other for _, other in declared):
                    name = records[index].text(_NAME)
                    named[name if name and name not in named else f"{name}#{at}"] = index
            return named

        for name, index in names(0, stored.numbers(_ARGUMENTS)).items():
            dtype, shape = _type_of(records[index])
            add(Node("", "Placeholder", attrs={"dtype": DTYPES[dtype], "shape": Dims(shape)}), (index,))
            graph.inputs[name] = tensors[index]
        last_with_state: list[str] = []
        for record in stored.records(_OPERATORS):
            kind, attrs = self._operator(record)
            inputs = [tensor_at(index) for index in record.numbers(_INPUTS)]
            node = add(Node("", kind, inputs, attrs), record.numbers(_OUTPUTS))
            # TFLite runs its ops in the stored order, which matters for those that can touch state.
            takes_resource = any(graph.type_of(tensor).dtype == "resource" for tensor in inputs)
            if takes_resource or not node.types or node.callees():
                node.controls, last_with_state = last_with_state, [node.name]
        graph.effects, graph.is_stateful = last_with_state, bool(last_with_state)
        graph.outputs = {name: tensor_at(index) for name, index in names(1, stored.numbers(_RESULTS)).items()}
        graph.result_types = [DTYPES[graph.type_of(tensor).dtype or "variant"] for tensor in graph.outputs.values()]
        return graph

    def _stored_tensor(self, subgraph: int, index: int, record: Record) -> Node:
        """A constant, or the state of a fused op, which starts as zeros."""
        name, shape = record.text(_NAME), record.numbers(_SHAPE)
        dtype, is_variable = _dtype(record.number(_TYPE, "b")), record.number(_IS_VARIABLE, "B")
        if self._buffer_sizes[record.number(_BUFFER, "I")] or values.is_external(record):
            value = constant_at(self._checkpoint, subgraph, index, name)
        elif is_variable or 0 in shape:
            value = computed(name, shape, dtype, partial(_zeros, shape, dtype))
            value.role = "state" if is_variable else "other"
        else:
            raise SourceError(f"nothing computes its tensor {name}")
        weight = value if value and value.role == "weight" else None
        return Node("", "Variable" if is_variable else "Const", attrs={"dtype": dtype}, value=value, weight=weight)

    def _operator(self, record: Record) -> tuple[str, dict[str, Any]]:
        code, custom_code = self._codes[record.number(_CODE_INDEX, "I")]
        kind = schema.OPERATORS[code] if 0 <= code < len(schema.OPERATORS) else f"BUILTIN_{code}"
        attrs: dict[str, Any] = {}
        if kind == "CUSTOM":
            offset, size = record.number(_LARGE_OFFSET, "Q"), record.number(_LARGE_SIZE, "Q")
            options = self._flatbuffer.unpack("s", offset, size)[0] if offset > 1 else record.blob(_CUSTOM_OPTIONS)
            attrs = {"custom_code": custom_code, "custom_options": options}
        for type_field, tables in _OPTION_UNIONS.items():
            if options := record.record(type_field + 1):
                attrs |= _options(options, tables.get(record.number(type_field, "B"), ""))
        for option in [option for option in attrs if option in schema.SUBGRAPH_OPTIONS]:
            numbers = attrs.pop(option)
            callees = list(map(self._callee, numbers)) if isinstance(numbers, list) else self._callee(numbers)
            attrs[schema.SUBGRAPH_OPTIONS[option]] = callees
        return kind, attrs

    def _callee(self, number: int) -> Callee:
        if number < 0:
            raise IndexError
        if number not in self.called:
            self.called.append(number)
        return Callee(_function_name(number))


def _options(record: Record, fields: str) -> Mapping[str, Any]:
    options: dict[str, Any] = {}
    for number, described in enumerate(fields.split()):
        declared, _, default = described.partition("=")
        name, _, code = declared.partition(":")
        if code == "s":
            options[name] = record.text(number)
        elif code == "*B":
            options[name] = record.blob(number)
        elif code.startswith("*"):
            options[name] = list(record.numbers(number, code[1:]))
        elif name != "-":
            value: Any = record.scalar(number, code or "i", int(default or 0))
            value = bool(value) if code == "?" else float(value) if code == "f" else value
            if name in schema.ENUMS:
                value = schema.ENUMS[name][int(value)] if 0 <= value < len(schema.ENUMS[name]) else value
            options[name] = _dtype(value) if name in schema.DTYPE_OPTIONS else value
    return options


def _place(index: int, indices: tuple[int, ...]) -> int:
    return indices.index(index) if index in indices else len(indices)


def _function_name(number: int) -> str:
    return f"subgraph_{number}"


def _dtype(code: int) -> DType:
    if code not in values.TYPES:
        raise SourceError(f"it has a tensor of the unknown type {code}")
    return DTYPES[values.TYPES[code]]


def _type_of(tensor: Record, states_rank: bool = False) -> TensorType:
    dtype, shape = _dtype(tensor.number(_TYPE, "b")).name, tensor.numbers(_SHAPE_SIGNATURE) or tensor.numbers(_SHAPE)
    if states_rank and not shape and not tensor.number(_HAS_RANK, "B"):
        return TensorType(dtype)  # it is stored like a scalar
    return TensorType(dtype, tuple(None if size < 0 else size for size in shape))


def _quantization_of(tensor: Record) -> Quantization | None:
    record, dtype = tensor.record(_QUANTIZATION), _dtype(tensor.number(_TYPE, "b"))
    if record is None or dtype.kind != "int" or not (scales := record.numbers(_SCALE, "f")):
        return None
    return Quantization(dtype.name, scales, record.numbers(_ZERO_POINT, "q"), record.number(_AXIS, "i"))


def _zeros(shape: tuple[int, ...], dtype: DType) -> Array:
    import numpy as np

    return np.zeros(shape, dtype.numpy)
