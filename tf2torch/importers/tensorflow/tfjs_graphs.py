"""A TF.js graph model is a GraphDef as JSON, with its constants in other files and some of its ops fused."""

import json
from dataclasses import replace
from typing import Any

from tf2torch.checkpoint import Checkpoint, Tensor
from tf2torch.common.dtypes import DType
from tf2torch.common.errors import SourceError, Tf2TorchError
from tf2torch.graph import Node
from tf2torch.graph.op_table import CONSTANT
from tf2torch.importers.tensorflow.graph_def import from_graph_def, op_definition
from tf2torch.importers.tensorflow.program import Program
from tf2torch.importers.tensorflow.runtime import tensorflow
from tf2torch.readers.storage import computed
from tf2torch.readers.wire import in_memory

_UNFUSED = {"_FusedConv2D": "Conv2D", "_FusedMatMul": "MatMul", "FusedDepthwiseConv2dNative": "DepthwiseConv2dNative"}


def read_tfjs_graph(checkpoint: Checkpoint) -> tuple[Any, Program]:
    """A MetaGraphDef with the signature, if there is one, and the graph."""
    v1 = tensorflow().compat.v1
    from google.protobuf import json_format

    stored, meta_graph = json.loads(checkpoint.files[0].read_bytes()), v1.MetaGraphDef()
    signature = stored.get("signature") or (stored.get("userDefinedMetadata") or {}).get("signature")
    try:
        graph_def = json_format.ParseDict(stored.get("modelTopology"), v1.GraphDef(), ignore_unknown_fields=True)
        if signature:
            json_format.ParseDict(signature, meta_graph.signature_def["serving_default"], ignore_unknown_fields=True)
    except (json_format.ParseError, TypeError):
        raise SourceError(f"The graph in {checkpoint.location} is malformed. Convert the model again.") from None
    program = from_graph_def(in_memory(graph_def.SerializeToString()))
    tensors = {tensor.key or tensor.path: tensor for tensor in checkpoint.tensors.values()}
    for node in list(program.nodes.values()):
        if node.kind in CONSTANT:
            if (tensor := tensors.get(node.name)) is None:
                raise SourceError(f"{checkpoint.location} holds no value for {node.name}. Convert the model again.")
            node.attrs = {"dtype": node.attrs["dtype"]}
            node.value, node.weight = _as(tensor, node.attrs["dtype"]), tensor if tensor.role == "weight" else None
        elif node.kind in _UNFUSED or node.kind == "Prelu":
            _unfuse(program, node)
    return meta_graph, program


def _as(tensor: Tensor, dtype: DType) -> Tensor:
    """TF.js stores all integers as int32."""
    if tensor.dtype == dtype:
        return tensor
    return computed(tensor.path, tensor.shape, dtype, lambda: tensor.read().astype(dtype.numpy))


def _unfuse(program: Program, fused: Node) -> None:
    """The last of the plain ops keeps the name."""
    attrs = {"alpha": fused.attrs.get("leakyrelu_alpha", 0.2), "data_format": "NHWC", **fused.attrs}
    steps = ["Prelu"] if fused.kind == "Prelu" else [_UNFUSED[fused.kind], *attrs.get("fused_ops", ())]
    result, *operands = fused.inputs

    def add(kind: str, *inputs: str) -> str:
        if (definition := op_definition(kind)) is None or len(definition.input_arg) != len(inputs):
            raise Tf2TorchError(f"{fused.name} is fused with {kind}. Name the model that was converted to TF.js.")
        own = {entry.name: attrs[entry.name] for entry in definition.attr if entry.name in attrs}
        own.setdefault("T", program.producer(fused.inputs[1]).attrs.get("dtype"))
        return program.add(Node(f"{fused.name}/{kind}", kind, list(inputs), own)).name + ":0"

    for kind in steps:
        if kind == "Prelu":
            negative = add("Mul", add("Neg", operands.pop(0)), add("Relu", add("Neg", result)))
            result = add("AddV2", add("Relu", result), negative)
        elif kind in (*_UNFUSED.values(), "BiasAdd"):
            result = add(kind, result, operands.pop(0))
        else:
            result = add(kind, result)
    last = program.nodes.pop(result.removesuffix(":0"))
    program.nodes[fused.name] = replace(last, name=fused.name, origin=fused.origin)
