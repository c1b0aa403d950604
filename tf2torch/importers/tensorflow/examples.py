"""Start behind the parser of `tf.Example` records, with their features as the inputs."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np

from tf2torch.common.dtypes import DTYPES, DType
from tf2torch.common.text import printable
from tf2torch.graph import Graph, Node, node_name
from tf2torch.graph.op_table import PARSES_EXAMPLES, TAKES_KERNEL, Ops
from tf2torch.importers.tensorflow.program import Input, Program

FEATURES_NOTE = "The model parses tf.Example records. Their features were taken as its inputs."
_TAKES_FEATURES = Ops(TAKES_KERNEL, "Concat AddN")
_INT64 = DTYPES["int64"]


def start_behind_parser(program: Program) -> list[Input]:
    """Returns the new inputs. The caller drops those that the outputs do not need."""
    fed = program.downstream(map(node_name, program.inputs.values()))
    needed = program.upstream(program.outputs.values()) if program.outputs else list(program.nodes.values())
    inputs: list[Input] = []
    for parser in (node for node in needed if node.kind in PARSES_EXAMPLES and node.name in fed):
        inputs += _replace_parser(program, parser)
    if inputs:
        program.notes.append(FEATURES_NOTE)
    return inputs


def behind_features(graph: Graph, origins: Collection[str]) -> list[str]:
    """The finished features that depend on these nodes: the first matrices that a layer takes, or that are joined."""
    affected, finished = set[str](), set[str]()
    for node in graph.upstream(graph.outputs.values()):
        for tensor in (tensor for tensor in node.inputs if node_name(tensor) in affected):
            dtype, shape = graph.type_of(tensor)
            if node.kind in _TAKES_FEATURES and "float" in dtype and shape and len(shape) == 2 and shape[1]:
                finished.add(tensor)
        if node.origin in origins or any(node_name(t) in affected and t not in finished for t in node.inputs):
            affected.add(node.name)
    needed = list(graph.outputs.values())
    for tensor in needed:
        needed += [] if tensor in finished else [t for t in graph.producer(tensor).inputs if t not in needed]
    return [tensor.removesuffix(":0") for tensor in needed if tensor in finished]


def _replace_parser(program: Program, parser: Node) -> list[Input]:
    attrs = parser.attrs
    sparse, dense, ragged = (list(attrs.get(name, ())) for name in ("sparse_types", "Tdense", "ragged_value_types"))
    holders = parser.inputs[2 : 5 if parser.kind.endswith("V2") else 2 + len(sparse) + len(dense)]
    keys = list(map(program.constant, holders))
    names = [printable(key.decode("utf-8", "replace")) for held in keys if held is not None for key in held.flat]
    if len(names) != len(sparse) + len(dense) + len(ragged) or not program.inputs.keys().isdisjoint(names):
        return []
    shapes = [(1,)] * len(sparse) + [dims.sizes or () for dims in attrs["dense_shapes"]] + [(1,)] * len(ragged)
    inputs = [
        Input(name, dtype.name, (None, *shape))
        for name, dtype, shape in zip(names, sparse + dense + ragged, shapes, strict=True)
    ]
    tensors = list(map(program.feed, inputs))
    lists = [
        _OneEach(program, tensor, DTYPES[described.dtype])
        for at, (tensor, described) in enumerate(zip(tensors, inputs, strict=True))
        if not len(sparse) <= at < len(sparse) + len(dense)
    ]
    as_sparse, as_ragged = lists[: len(sparse)], lists[len(sparse) :]
    results = [
        *(feature.indices() for feature in as_sparse),
        *(feature.values for feature in as_sparse),
        *(feature.shape for feature in as_sparse),
        *tensors[len(sparse) : len(sparse) + len(dense)],
        *(feature.values for feature in as_ragged),
        *(feature.splits(dtype) for feature, dtype in zip(as_ragged, attrs.get("ragged_split_types", ()), strict=True)),
    ]
    program.redirect({f"{parser.name}:{at}": tensor for at, tensor in enumerate(results)})
    for feature, indices in zip(as_sparse, results, strict=False):
        _skip_filling(program, feature, indices)
    for feature in lists:
        program.node_notes[node_name(feature.values)] = (
            "A feature of variable length is given as one value for each record. For a missing one, pass the default."
        )
    return inputs


def _skip_filling(program: Program, feature: _OneEach, indices: str) -> None:
    """No value is missing, so filling them in is a reshape. Probes can then follow the feature to its bin edges."""

    def behind(tensor: str) -> str:
        for _ in program.nodes:
            if (node := program.producer(tensor)).kind == "Identity":
                tensor = node.inputs[0]
            else:
                break
        return tensor

    for node in (node for node in program.nodes.values() if node.kind == "SparseToDense"):
        places, shape, values = map(behind, node.inputs[:3])
        sizes = program.producer(shape)
        width = program.constant(sizes.inputs[1]) if sizes.kind == "Pack" and len(sizes.inputs) == 2 else None
        if (places, values) == (indices, feature.values) and (shape == feature.shape or width == 1):
            node.kind, node.inputs = "Reshape", [values, shape]
            node.attrs = {"T": node.attrs["T"], "Tshape": node.attrs["Tindices"]}


class _OneEach:
    """A feature of variable length, from an input of shape (N, 1)."""

    def __init__(self, program: Program, tensor: str, dtype: DType) -> None:
        self._program, self._scope = program, node_name(tensor)
        self.values = self._op("Squeeze", tensor, T=dtype, squeeze_dims=[1])
        self.shape = self._op("Shape", tensor, T=dtype, out_type=_INT64)
        self._rows = self._op("Size", self.values, T=dtype, out_type=_INT64)

    def _op(self, kind: str, *operands: str | int, **attrs: Any) -> str:
        inputs = [
            self._program.add_array(f"{self._scope}/number", np.array(given), _INT64)
            if isinstance(given, int)
            else given
            for given in operands
        ]
        return self._program.add(Node(f"{self._scope}/{kind}", kind, inputs, attrs)).name + ":0"

    def indices(self) -> str:
        rows = self._op("Range", 0, self._rows, 1, Tidx=_INT64)
        return self._op("Pack", rows, self._op("ZerosLike", rows, T=_INT64), T=_INT64, N=2, axis=1)

    def splits(self, dtype: DType) -> str:
        ends = self._op("Range", 0, self._op("AddV2", self._rows, 1, T=_INT64), 1, Tidx=_INT64)
        return self._op("Cast", ends, SrcT=_INT64, DstT=dtype)
