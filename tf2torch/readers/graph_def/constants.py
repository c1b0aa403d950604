"""A graph's constants as tensors. The ops that take one show whether it is a weight, and what its layer called it."""

from __future__ import annotations

import re
from collections import Counter
from typing import NamedTuple

from tf2torch.checkpoint import Checkpoint, Role, Tensor
from tf2torch.common.text import count, some
from tf2torch.readers.graph_def.graph import CALL_OPS, Graph, GraphNode, Use, sources
from tf2torch.readers.name_roles import role_of_lone_tensor, role_of_model_variable

_KEEPS_LAYOUT = frozenset(
    {"Identity", "Switch", "RefSwitch", "Enter", "RefEnter", "Cast", "StopGradient", "Snapshot", "ReadVariableOp",
     "CheckNumerics", "GuaranteeConst"}
)  # fmt: skip
_CHANGES_FORM = frozenset(
    {"Reshape", "ExpandDims", "Squeeze", "Transpose", "Dequantize", "FakeQuantWithMinMaxVars",
     "FakeQuantWithMinMaxArgs", "FakeQuantWithMinMaxVarsPerChannel", "QuantizeAndDequantizeV2"}
)  # fmt: skip
_ASSIGNMENTS = frozenset({"Assign", "AssignVariableOp"})
_MAX_STEPS = 256


class Arrival(NamedTuple):
    node: GraphNode
    position: int
    through: frozenset[str]  # the ops on the way that changed the constant's shape or values


class Flow:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._consumers = graph.consumers()
        self.initialisers = self._find_initialisers()

    def direct_uses(self, node: GraphNode) -> list[Use]:
        return self._consumers.get((node.function, node.name), [])

    def arrivals(self, constant: GraphNode) -> list[Arrival]:
        """Where the constant ends up. Empty if that is nowhere, or too many places to follow."""
        found, steps = [], 0
        pending = [((constant.function, constant.name), frozenset[str]())]
        seen = {pending[0][0]}
        while pending:
            place, through = pending.pop()
            for use in self._consumers.get(place, []):
                if (steps := steps + 1) > _MAX_STEPS:
                    return []
                node, onward = use.node, []
                if node.op in CALL_OPS:
                    onward = list(self._graph.arguments_fed_by(use))
                elif use.position == 0 and (node.op in _KEEPS_LAYOUT or node.op in _CHANGES_FORM):
                    onward = [(node.function, node.name)]
                if not onward:
                    found.append(Arrival(node, use.position, through))
                changed = through | {node.op} if node.op in _CHANGES_FORM else through
                pending += [(following, changed) for following in onward if following not in seen]
                seen.update(onward)
        return found

    def _find_initialisers(self) -> set[GraphNode]:
        """The nodes whose results do nothing but give variables their first values."""
        by_name = {(node.function, node.name): node for node in self._graph.nodes}
        pending = [node for node in self._graph.nodes if node.op in _ASSIGNMENTS]
        found, settled = set(pending), Counter[GraphNode]()
        while pending:
            node = pending.pop()
            for name in sources(node):
                if source := by_name.get((node.function, name)):
                    settled[source] += 1
                    if settled[source] == len(self.direct_uses(source)) and source not in found:
                        found.add(source)
                        pending.append(source)
        return found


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


# tf.nn.batch_normalization is spelled out in elementwise ops with fixed names.
_SPELLED_OUT_NORM = {
    ("add", 0): "moving_variance", ("mul", 1): "gamma", ("mul_2", 0): "moving_mean", ("sub", 0): "beta",
}  # fmt: skip
_HELPER_SCOPE = re.compile(r"/(Tensordot|separable_conv2d)$")
_ADDED_BIAS = "added bias"


def recover_names(weights: dict[GraphNode, Tensor], flow: Flow) -> None:
    found: dict[Tensor, tuple[str, str]] = {}
    for node, tensor in weights.items():
        arrivals = flow.arrivals(node)
        if arrivals and all(at.node.transposes_weights and at.position == 1 and not at.through for at in arrivals):
            tensor.layout = "OI"
        elif FROZEN_READ.search(node.name):
            meanings = {_meaning(node, tensor, arrival) for arrival in arrivals}
            if len(meanings) == 1 and (meaning := meanings.pop()):
                found[tensor] = meaning

    # A plain addition is a bias only next to a kernel.
    with_kernel = {layer for layer, part in found.values() if part.endswith("kernel")}
    names = {
        tensor: f"{layer}/{'bias' if part == _ADDED_BIAS else part}"
        for tensor, (layer, part) in found.items()
        if part != _ADDED_BIAS or layer in with_kernel
    }
    # Two kernels in one scope, as in an RNN cell, cannot be told apart.
    uses = Counter(names.values())
    for tensor, name in names.items():
        if uses[name] == 1:
            tensor.name = name


def link_names(checkpoint: Checkpoint) -> Checkpoint:
    """Make `dense/kernel` a route among the paths, where `dense` would otherwise hold only `MatMul/…`."""
    root = next(checkpoint.namespaces())
    for tensor in checkpoint.tensors.values():
        if tensor.name:
            *scopes, part = checkpoint.split(tensor.name)
            if layer := root.find(scopes):
                layer.children.setdefault(part, root.insert(checkpoint.split(tensor.path)))
    return checkpoint


def _meaning(node: GraphNode, tensor: Tensor, arrival: Arrival) -> tuple[str, str] | None:
    """The layer and the weight's name in it."""
    consumer, rank = arrival.node, len(tensor.shape)
    scope, _, last = consumer.name.rpartition("/")
    if consumer.op.lstrip("_").startswith("Fused") and "BatchNorm" not in consumer.op:
        scope = FROZEN_READ.sub("", node.name).rpartition("/")[0]  # a fused op is named after its last part
    layer, part = _HELPER_SCOPE.sub("", scope), weight_input(arrival)
    harmless = {"ExpandDims"} if rank == 3 else {"Reshape", "Squeeze"} if rank == 1 else set()
    if arrival.through - harmless or consumer.transposes_weights:
        return None
    if scope.endswith("/batchnorm"):
        layer, part = scope.removesuffix("/batchnorm"), _SPELLED_OUT_NORM.get((last, arrival.position))
    elif part == "kernel" and last.startswith("separable_conv2d"):
        part = "pointwise_kernel"
    elif consumer.op in ("GatherV2", "Gather", "ResourceGather") and (arrival.position, rank) == (0, 2):
        part = "embeddings"
    elif consumer.op in ("Add", "AddV2") and (arrival.position, rank) == (1, 1):
        part = _ADDED_BIAS
    return (layer, part) if part and node.name.startswith(f"{layer}/") else None


FOLD_ADVICE = (
    "Folded kernels and biases fit only a torch model without those batch norms; "
    "for the original values, use the checkpoint or SavedModel that this file was made from."
)
_FOLDED_CONSTANT = re.compile(
    r"_bn_offset$|BatchNorm\w*/(Scaled|Offset)$|_Fold\b|batchnorm(_\d+)?/(mul|sub)(/_\d+\w*)?$"
)
_FUSED_NORM = re.compile(r"FusedBatchNorm(V\d)?(_\d+)?$")


def list_constants(graph: Graph, flow: Flow) -> dict[GraphNode, Tensor]:
    uses = Counter(node.name for node in graph.nodes if node.value)
    tensors = {}
    for node in graph.nodes:
        if node.value:
            # Node names are unique only within one function.
            key = f"{node.function}/{node.name}" if node.function else ""
            path = key if key and uses[node.name] > 1 else node.name
            tensor = Tensor(path, node.value.shape, node.value.dtype, node.value.storage, key=key)
            tensor.role = role_of_constant(tensor, node, flow)
            tensors[node] = tensor
    recover_names({node: tensor for node, tensor in tensors.items() if tensor.role == "weight"}, flow)
    return tensors


def notes_on(graph: Graph, tensors: list[Tensor]) -> list[str]:
    notes = []
    if variables := graph.variables():
        notes.append(
            f"This graph is not frozen: the values of its {count(len(variables), 'variable')} ({some(variables)}) "
            "are not in the file, and the constants that initialise them are not trained weights. "
            "Open the checkpoint that was saved with it."
        )
    weights = [tensor for tensor in tensors if tensor.role == "weight"]
    if not weights:
        notes.append("This graph holds no weights.")
    if folded := [node.name for node in graph.nodes if _shows_folding(node)]:
        notes.append(f"Batch norm appears to have been folded away (see {some(folded, 3)}). {FOLD_ADVICE}")
    if quantised := [t.path for t in weights if t.dtype.kind == "int" and t.dtype.itemsize == 1]:
        notes.append(
            f"{some(quantised)}: stored as 8-bit integers and listed as stored. "
            "Any scale that the graph applies to them is not applied here."
        )
    return notes


def _shows_folding(node: GraphNode) -> bool:
    if node.value:
        return _FOLDED_CONSTANT.search(node.name) is not None
    return node.op in ("BiasAdd", "Add", "AddV2", "_FusedConv2D") and _FUSED_NORM.search(node.name) is not None
