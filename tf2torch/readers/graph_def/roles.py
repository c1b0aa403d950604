"""Tell weights from a graph's other constants. A float is a weight unless something shows that it is not."""

import re

from tf2torch.checkpoint import Role, Tensor
from tf2torch.readers.graph_def.flow import Arrival, Flow
from tf2torch.readers.graph_def.graph import GraphNode
from tf2torch.readers.name_roles import role_of_lone_tensor, role_of_model_variable

_NORM = {1: "gamma", 2: "beta", 3: "moving_mean", 4: "moving_variance"}
_WEIGHT_INPUTS = {
    **{op: {1: "kernel"} for op in ("MatMul", "Conv2D", "Conv3D", "Conv2DBackpropInput", "Conv3DBackpropInputV2")},
    "_FusedMatMul": {1: "kernel", 2: "bias"},
    "_FusedConv2D": {1: "kernel", 2: "bias"},
    "DepthwiseConv2dNative": {1: "depthwise_kernel"},
    "FusedDepthwiseConv2dNative": {1: "depthwise_kernel", 2: "bias"},
    "BiasAdd": {1: "bias"},
    "FusedBatchNorm": _NORM,
    "FusedBatchNormV2": _NORM,
    "FusedBatchNormV3": _NORM,
}
_TAKES_TABLES = frozenset({"MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum", "Gather", "GatherV2"})
# Ops of which every float input from this position on is a setting.
_FIRST_SETTING = {
    "Range": 0, "LinSpace": 0, "OneHot": 0, "PadV2": 1, "Shape": 0, "ZerosLike": 0, "OnesLike": 0,
    "NonMaxSuppressionV2": 2, "NonMaxSuppressionV3": 2, "NonMaxSuppressionV4": 2, "NonMaxSuppressionV5": 2,
    "CombinedNonMaxSuppression": 2, "Assert": 0,
}  # fmt: skip
FROZEN_READ = re.compile(r"/(ReadVariableOp(_\d+)?(/resource)?|resource|embedding_lookup/\d+)$")
_ANONYMOUS = re.compile(r"(Const|zeros|ones|grad_ys)(_\d+)?")
_NARROW_INTEGERS = 2  # bytes; shapes and indices are wider


def weight_input(arrival: Arrival) -> str | None:
    """What the consuming op calls this input, if it is one that takes a weight."""
    return _WEIGHT_INPUTS.get(arrival.node.op, {}).get(arrival.position)


def feeds_a_layer(arrivals: list[Arrival]) -> bool:
    return any(weight_input(arrival) or arrival.node.op in _TAKES_TABLES for arrival in arrivals)


def role_of_constant(tensor: Tensor, node: GraphNode, flow: Flow) -> Role:
    if not tensor.dtype.itemsize or not tensor.size:
        return "other"
    arrivals, readers = flow.arrivals(node), [use.node.name for use in flow.direct_uses(node)[:64]]
    if FROZEN_READ.search(node.name) or f"{node.name}/read" in readers:
        return role_of_model_variable(tensor)  # it was a variable before it was frozen
    if any(map(weight_input, arrivals)):
        return "weight"
    if node in flow.initialisers:
        return "other"
    if tensor.dtype.kind in ("int", "bool"):
        quantised = tensor.dtype.name.startswith("q") or tensor.dtype.itemsize <= _NARROW_INTEGERS
        return "weight" if quantised and tensor.size > 1 and tensor.dtype.kind == "int" else "other"
    if arrivals and all(at.position >= _FIRST_SETTING.get(at.node.op, at.position + 1) for at in arrivals):
        return "other"
    return "other" if not tensor.shape and _is_literal(node.name, readers) else role_of_lone_tensor(tensor)


def _is_literal(name: str, readers: list[str]) -> bool:
    """TensorFlow names a Python number after the op that it is passed to, as in `add/y`."""
    scope, _, last = name.rpartition("/")
    return scope in readers or _ANONYMOUS.fullmatch(last) is not None
