"""What a TFLite subgraph's operators say about the tensors that they take."""

from __future__ import annotations

from dataclasses import dataclass, field

from tf2torch.common.errors import SourceError
from tf2torch.readers.tflite.flatbuffer import Record

ADD, CONV, DEPTHWISE, FULLY_CONNECTED, TRANSPOSE_CONV, BATCH_MATMUL = 0, 3, 4, 9, 67, 126
CONV_3D, TRANSPOSE_CONV_3D = 132, 141
MEDIAPIPE_TRANSPOSE_CONV = -1  # a custom op
HASHTABLE_IMPORT = 138
LSTMS, RNNS = frozenset({16, 44}), frozenset({24, 35})  # one step, and a sequence
TWO_WAY_LSTM, TWO_WAY_RNN = 52, 46
_DEQUANTIZE, _EMBEDDING_LOOKUP, _SVDF, _CUSTOM, _CAST, _QUANTIZE, _DENSIFY = 6, 7, 27, 32, 53, 114, 124
_RECURRENT = LSTMS | RNNS | {TWO_WAY_LSTM, TWO_WAY_RNN}
_HYBRID = _RECURRENT | {CONV, FULLY_CONNECTED, _SVDF, _EMBEDDING_LOOKUP}
_KERNEL_LAYOUTS = {
    CONV: "OHWI", TRANSPOSE_CONV: "OHWI", MEDIAPIPE_TRANSPOSE_CONV: "OHWI", DEPTHWISE: "1HWO", FULLY_CONNECTED: "OI",
}  # fmt: skip
OPERATORS = 3  # field of SubGraph
_CODE_INDEX, _INPUTS, _OUTPUTS, _OPTIONS = 0, 1, 2, 4  # fields of Operator
_TYPE, _FLOAT32 = 1, 0  # field of Tensor, and a value of it
_WEIGHTS_FORMAT = 1  # field of FullyConnectedOptions
_ADJOINT_Y = 1  # field of BatchMatMulOptions


@dataclass(slots=True)
class Operator:
    code: int
    inputs: list[int]  # traced back through the ops that only change a type; -1 where one is left out
    outputs: tuple[int, ...]
    options: Record | None

    def input(self, position: int) -> int:
        return self.inputs[position] if position < len(self.inputs) else -1

    def option(self, number: int) -> int:
        """One that takes a byte."""
        return self.options.number(number, "B") if self.options else 0


@dataclass(slots=True)
class Usage:
    """By the index of the tensor."""

    operators: list[Operator] = field(default_factory=list)  # but those that only change a type
    layouts: dict[int, str] = field(default_factory=dict)
    transposed: set[int] = field(default_factory=set)  # [out, in] if they are matrices
    widened: set[int] = field(default_factory=set)
    hybrid: set[int] = field(default_factory=set)  # go as they are stored into an op that gives floats
    shuffled: set[int] = field(default_factory=set)


def operator_code(record: Record) -> int:
    """Codes above 127 needed a second, wider field; old files have only the first."""
    return max(record.number(0, "b"), record.number(3, "i"))


def builtin_code(record: Record) -> int:
    code = operator_code(record)
    return MEDIAPIPE_TRANSPOSE_CONV if code == _CUSTOM and record.text(1) == "Convolution2DTransposeBias" else code


def read_usage(subgraph: Record, tensors: list[Record], codes: list[int]) -> Usage:
    usage, origins = Usage(), dict[int, int]()
    for record in subgraph.records(OPERATORS):  # in execution order, so origins are known in time
        index = record.number(_CODE_INDEX, "I")
        if index >= len(codes):
            raise SourceError("an operator is of no listed kind")
        code, given, outputs = codes[index], record.numbers(_INPUTS), record.numbers(_OUTPUTS)
        inputs = [origins.get(tensor, tensor) for tensor in given]
        if code in (_DEQUANTIZE, _QUANTIZE, _DENSIFY, _CAST) and inputs:
            origins.update(dict.fromkeys(outputs, inputs[0]))
            if code == _DEQUANTIZE:
                usage.widened.add(inputs[0])
            continue
        operator = Operator(code, inputs, outputs, record.record(_OPTIONS))
        usage.operators.append(operator)
        has_output = bool(outputs) and 0 <= outputs[-1] < len(tensors)
        if code in _HYBRID and has_output and tensors[outputs[-1]].number(_TYPE, "b") == _FLOAT32:
            usage.hybrid.update(given[1:])
        if code in _RECURRENT:
            usage.transposed.update(inputs[1:])
        elif code == BATCH_MATMUL and operator.option(_ADJOINT_Y):
            usage.transposed.add(operator.input(1))
        elif code in _KERNEL_LAYOUTS:
            usage.layouts[operator.input(1)] = _KERNEL_LAYOUTS[code]
            if code == FULLY_CONNECTED and operator.option(_WEIGHTS_FORMAT):
                usage.shuffled.add(operator.input(1))
    return usage
