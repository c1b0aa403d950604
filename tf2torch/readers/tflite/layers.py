"""The layers of a TFLite model, by what each op takes. The converter's names for constants prove nothing."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tf2torch.checkpoint import Tensor
from tf2torch.checkpoint.stated_layer import LSTM_GATES, StatedLayer, is_all_zeros
from tf2torch.readers.tflite import operators as ops
from tf2torch.readers.tflite.flatbuffer import Record
from tf2torch.readers.tflite.operators import Operator

# Each op takes its kernel second. These are the bias among its inputs, the kernel's axis of outputs, and the
# option that fuses an activation.
_LINEAR: dict[int, tuple[int | None, int, int | None]] = {
    ops.CONV: (2, 0, 3),
    ops.DEPTHWISE: (2, -1, 4),
    ops.FULLY_CONNECTED: (2, 0, 0),
    ops.TRANSPOSE_CONV: (3, 0, 3),
    ops.MEDIAPIPE_TRANSPOSE_CONV: (2, 0, None),
    ops.CONV_3D: (2, -1, 4),
    ops.TRANSPOSE_CONV_3D: (3, -2, 4),
    ops.BATCH_MATMUL: (None, -1, None),
}
_RESHAPES = frozenset({22, 37, 43, 70})  # RESHAPE, BATCH_TO_SPACE_ND, SQUEEZE and EXPAND_DIMS
_MAX_RESHAPES = 4
_SHAPE = 0  # field of Tensor
_MADE_UP = re.compile(r"((arith|std)\.constant|tfl\.pseudo_\w+|Const|Variable|unnamed)[\d_#.]*(/read.*)?")


@dataclass
class Subgraph:
    records: list[Record]
    constants: dict[int, Tensor]
    operators: list[Operator]
    results: tuple[int, ...]


def stated_layers(subgraphs: Sequence[Subgraph]) -> list[StatedLayer]:
    """In execution order. Also gives the weights of recurrent ops their aliases."""
    layers: dict[tuple[Tensor, ...], StatedLayer] = {}
    numbers = Counter[str]()
    for subgraph in subgraphs:
        readers = defaultdict(list)
        for operator in subgraph.operators:
            for index in operator.inputs:
                readers[index].append(operator)
        for operator in subgraph.operators:
            kernel = subgraph.constants.get(operator.input(1))
            if operator.code in _LINEAR and kernel and len(kernel.shape) > 1:
                biases, zeros = _biases(operator, kernel, subgraph, readers)
                layer = StatedLayer(kernel.path, [kernel], biases, zeros, is_named=not _MADE_UP.fullmatch(kernel.path))
                if layers.setdefault((kernel,), layer).biases != biases:
                    layers[kernel,].biases = []  # its uses disagree, so it has no one bias
            for kind, parts in recurrent_cells(operator, subgraph.constants):
                if (key := tuple(parts.values())) not in layers:
                    layers[key] = _recurrent(f"{kind}#{numbers[kind]}", parts)
                    numbers[kind] += 1
    return list(layers.values())


def _biases(
    operator: Operator, kernel: Tensor, subgraph: Subgraph, readers: Mapping[int, list[Operator]]
) -> tuple[list[Tensor], list[Tensor]]:
    """The bias if there is one, and the zeros that it stands in for."""
    position, axis, activation = _LINEAR[operator.code]
    index = -1 if position is None else operator.input(position)
    size = kernel.shape[0 if kernel.layout == "OI" else axis]
    own = subgraph.constants.get(index)
    if index >= 0 and (own is None or own.shape != (size,)):
        return [], []
    is_linear = activation is None or not operator.option(activation)
    added = _added_after(operator, size, subgraph, readers) if is_linear else None
    if added and (own is None or is_all_zeros(own)):
        return [added], [own] if own else []
    return [own] if own else [], []


def _added_after(
    operator: Operator, size: int, subgraph: Subgraph, readers: Mapping[int, list[Operator]]
) -> Tensor | None:
    """The vector that is added to the op's output before anything else sees it. Old converters fused less."""
    for _ in range(_MAX_RESHAPES + 1):
        output = operator.outputs[0] if operator.outputs else -1
        if not 0 <= output < len(subgraph.records) or output in subgraph.results or len(readers[output]) != 1:
            break
        if subgraph.records[output].numbers(_SHAPE)[-1:] != (size,):
            break
        operator = readers[output][0]
        if operator.code == ops.ADD:
            vectors = (subgraph.constants.get(index) for index in operator.inputs)
            return next((vector for vector in vectors if vector and vector.shape == (size,)), None)
        if operator.code not in _RESHAPES:
            break
    return None


def recurrent_cells(operator: Operator, constants: Mapping[int, Tensor]) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """Only cells that torch has too: none with peepholes, a projection, a layer norm or a second input."""
    if operator.code in ops.LSTMS:
        kind, starts, extras = "LSTM", [1], [9, 10, 11, 16, 17, 20, 21, 22, 23]
    elif operator.code == ops.TWO_WAY_LSTM:
        kind, starts, extras = "LSTM", [1, 18], [9, 10, 11, 16, 17, 26, 27, 28, 33, 34, *range(40, 48)]
    elif operator.code in ops.RNNS:
        kind, starts, extras = "RNN", [1], []
    elif operator.code == ops.TWO_WAY_RNN:
        kind, starts, extras = "RNN", [1, 5], [10, 11]
    else:
        return
    offsets = {"kernel": 0, "recurrent_kernel": 1, "bias": 2}
    if kind == "LSTM":
        firsts = {"kernel": 0, "recurrent_kernel": 4, "bias": 11}
        offsets = {f"{name}/{gate}": first + at for name, first in firsts.items() for at, gate in enumerate(LSTM_GATES)}
    for start in starts:
        indices = {name: operator.input(start + offset) for name, offset in offsets.items()}
        if all(index in constants for index in indices.values()) and all(operator.input(at) < 0 for at in extras):
            yield kind, {name: constants[index] for name, index in indices.items()}


def _recurrent(name: str, parts: Mapping[str, Tensor]) -> StatedLayer:
    layer = StatedLayer(name, [], [], is_recurrent=True)
    for part, tensor in parts.items():
        tensor.aliases += (f"{name}/{part}",)
        (layer.biases if part.startswith("bias") else layer.kernels).append(tensor)
    return layer
