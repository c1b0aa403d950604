"""A graph's constants as tensors. The ops that take one show whether it is a weight, and what its layer called it."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from tf2torch.checkpoint import Checkpoint, Role, Tensor
from tf2torch.common.text import count, some
from tf2torch.graph import Callee, Graph, Node
from tf2torch.graph.op_table import (
    ASSIGNS,
    BODIES,
    BRANCHES,
    CALL,
    CARRIES,
    CONTRACTS,
    GATHER,
    QUANTISES,
    RESHAPES,
    VARIABLE,
    WEIGHT_INPUTS,
    WHILE,
)
from tf2torch.readers.graph_def.parsing import all_nodes
from tf2torch.readers.name_roles import role_of_lone_tensor, role_of_model_variable

_MAX_STEPS = 256


class Arrival(NamedTuple):
    node: Node
    position: int
    through: frozenset[str]  # the ops on the way that changed the constant's shape or values


class Flow:
    """Follows a constant to the ops that compute with it, also into functions."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._uses: dict[Node, list[tuple[Node, int]]] = {}
        self._sources: dict[Node, list[Node]] = {}
        for body in (graph, *graph.functions.values()):
            for name, uses in body.consumers().items():
                if source := body.nodes.get(name):
                    self._uses[source] = uses
                    for node, _ in uses:
                        self._sources.setdefault(node, []).append(source)
        self.initialisers = self._find_initialisers()

    def readers(self, node: Node) -> list[Node]:
        return [reader for reader, _ in self._uses.get(node, [])[:_MAX_STEPS]]

    def arrivals(self, constant: Node) -> list[Arrival]:
        """Where the constant ends up. Empty if that is nowhere, or too many places to follow."""
        found, steps = [], 0
        pending, seen = [(constant, frozenset[str]())], {constant}
        while pending:
            source, through = pending.pop()
            for node, position in self._uses.get(source, []):
                if (steps := steps + 1) > _MAX_STEPS:
                    return []
                changes_form = node.kind in RESHAPES or node.kind in QUANTISES
                if position == 0 and (changes_form or node.kind in CARRIES):
                    onward = [node]
                else:
                    onward = list(self._arguments(node, position))
                if not onward:
                    found.append(Arrival(node, position, through))
                changed = through | {node.kind} if changes_form else through
                pending += [(following, changed) for following in onward if following not in seen]
                seen.update(onward)
        return found

    def _arguments(self, caller: Node, position: int) -> Iterator[Node]:
        """What the bodies of a call, a loop or a branch call this input."""
        if not any(caller.kind in ops for ops in (CALL, WHILE, BRANCHES)):
            return
        for attribute, skipped in BODIES.items():
            callee = caller.attrs.get(attribute)
            if isinstance(callee, Callee) and (body := self._graph.functions.get(callee.name)):
                yield from (body.nodes[name] for at, name in enumerate(body.inputs, skipped) if at == position)

    def _find_initialisers(self) -> set[Node]:
        """The nodes whose results do nothing but give variables their first values."""
        pending = [node for node in self._sources if node.kind in ASSIGNS]
        found, settled = set(pending), Counter[Node]()
        while pending:
            for source in self._sources.get(pending.pop(), []):
                settled[source] += 1
                if settled[source] == len(self._uses[source]) and source not in found:
                    found.add(source)
                    pending.append(source)
        return found


# Ops of which every float input from this position on is a setting.
_FIRST_SETTING = {
    "Range": 0, "LinSpace": 0, "OneHot": 0, "PadV2": 1, "Shape": 0, "ZerosLike": 0, "OnesLike": 0,
    "NonMaxSuppressionV2": 2, "NonMaxSuppressionV3": 2, "NonMaxSuppressionV4": 2, "NonMaxSuppressionV5": 2,
    "CombinedNonMaxSuppression": 2, "Assert": 0,
}  # fmt: skip
FROZEN_READ = re.compile(r"/(ReadVariableOp(_\d+)?(/resource)?|resource|embedding_lookup/\d+)$")
_ANONYMOUS = re.compile(r"(Const|zeros|ones|grad_ys)(_\d+)?")
_CAST_OPERAND = re.compile(r"(^|/)Cast(_\d+)?/x$")  # the Cast itself is left out where the dtype is already right
_NARROW_INTEGERS = 2  # bytes; shapes and indices are wider


def weight_input(arrival: Arrival) -> str | None:
    """What the consuming op calls this input, if it is one that takes a weight."""
    return WEIGHT_INPUTS.get(arrival.node.kind, {}).get(arrival.position)


def feeds_a_layer(arrivals: list[Arrival]) -> bool:
    return any(weight_input(at) or at.node.kind in CONTRACTS or at.node.kind in GATHER for at in arrivals)


def role_of_constant(tensor: Tensor, node: Node, flow: Flow) -> Role:
    if not tensor.dtype.itemsize or not tensor.size:
        return "other"
    arrivals, readers = flow.arrivals(node), [reader.name for reader in flow.readers(node)]
    if FROZEN_READ.search(node.name) or f"{node.name}/read" in readers:
        return role_of_model_variable(tensor)  # it was a variable before it was frozen
    if any(map(weight_input, arrivals)):
        return "weight"
    if node in flow.initialisers:
        return "other"
    if tensor.dtype.kind in ("int", "bool"):
        quantised = tensor.dtype.name.startswith("q") or tensor.dtype.itemsize <= _NARROW_INTEGERS
        return "weight" if quantised and tensor.size > 1 and tensor.dtype.kind == "int" else "other"
    if arrivals and all(at.position >= _FIRST_SETTING.get(at.node.kind, at.position + 1) for at in arrivals):
        return "other"
    if not tensor.shape and (_is_literal(node.name, readers) or _is_plain_swish(tensor, node, flow)):
        return "other"
    return role_of_lone_tensor(tensor)


def _is_plain_swish(tensor: Tensor, node: Node, flow: Flow) -> bool:
    """`tf.nn.silu` multiplies by a constant named `beta`, which is 1 unless the caller gives one."""
    after = (following.kind for reader in flow.readers(node) for following in flow.readers(reader))
    return re.search(r"(^|/)beta(_\d+)?$", node.name) is not None and "Sigmoid" in after and bool(tensor.read() == 1)


def _is_literal(name: str, readers: list[str]) -> bool:
    """TensorFlow names a Python number after the op that it is passed to, as in `add/y`."""
    scope, _, last = name.rpartition("/")
    return scope in readers or bool(_ANONYMOUS.fullmatch(last) or _CAST_OPERAND.search(name))


# tf.nn.batch_normalization is spelled out in elementwise ops with fixed names.
_SPELLED_OUT_NORM = {
    ("add", 0): "moving_variance", ("mul", 1): "gamma", ("mul_2", 0): "moving_mean", ("sub", 0): "beta",
}  # fmt: skip
_SEPARABLE = "/separable_conv2d"  # TensorFlow's scope around the depthwise op, and also Keras' name for a first layer
_ADDED_BIAS = "added bias"


def recover_names(weights: dict[Node, Tensor], flow: Flow) -> None:
    found: dict[Tensor, tuple[str, str]] = {}
    for node, tensor in weights.items():
        arrivals = flow.arrivals(node)
        if arrivals and all(_transposes_weights(at.node) and at.position == 1 and not at.through for at in arrivals):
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
            # Stored mappings may name such a weight without its layer, which was once mistaken for the inner scope.
            layer, _, part = name.rpartition("/")
            short = f"{layer.removesuffix(_SEPARABLE)}/{part}"
            if short not in uses and part != "depthwise_kernel":
                tensor.aliases += (short,)


def _transposes_weights(node: Node) -> bool:
    return node.kind in ("MatMul", "_FusedMatMul") and node.attrs.get("transpose_b") is True


def link_names(checkpoint: Checkpoint) -> Checkpoint:
    """Make `dense/kernel` a route among the paths, where `dense` would otherwise hold only `MatMul/…`."""
    root = next(checkpoint.namespaces())
    for tensor in checkpoint.tensors.values():
        if tensor.name:
            *scopes, part = checkpoint.split(tensor.name)
            if layer := root.find(scopes):
                layer.children.setdefault(part, root.insert(checkpoint.split(tensor.path)))
    return checkpoint


def _meaning(node: Node, tensor: Tensor, arrival: Arrival) -> tuple[str, str] | None:
    """The layer and the weight's name in it."""
    consumer, rank = arrival.node, len(tensor.shape)
    scope, _, last = consumer.name.rpartition("/")
    if consumer.kind.lstrip("_").startswith("Fused") and "BatchNorm" not in consumer.kind:
        scope = FROZEN_READ.sub("", node.name).rpartition("/")[0]  # a fused op is named after its last part
    part = weight_input(arrival)
    layer = scope.removesuffix(_SEPARABLE if part == "depthwise_kernel" else "/Tensordot")
    harmless = {"ExpandDims"} if rank == 3 else {"Reshape", "Squeeze"} if rank == 1 else set()
    if arrival.through - harmless or _transposes_weights(consumer):
        return None
    if scope.endswith("/batchnorm"):
        layer, part = scope.removesuffix("/batchnorm"), _SPELLED_OUT_NORM.get((last, arrival.position))
    elif part == "kernel" and last.startswith("separable_conv2d"):
        part = "pointwise_kernel"
    elif consumer.kind in GATHER and (arrival.position, rank) == (0, 2):
        part = "embeddings"
    elif consumer.kind in ("Add", "AddV2") and (arrival.position, rank) == (1, 1):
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


def list_constants(graph: Graph, flow: Flow) -> dict[Node, Tensor]:
    nodes = all_nodes(graph)
    uses = Counter(node.name for node in nodes if node.value)
    tensors = {}
    for node in nodes:
        if node.value:
            # Node names are unique only within one function.
            key = node.origin if node.origin != node.name else ""
            path = key if key and uses[node.name] > 1 else node.name
            tensor = Tensor(path, node.value.shape, node.value.dtype, node.value.storage, key=key)
            tensor.role = role_of_constant(tensor, node, flow)
            tensors[node] = tensor
    recover_names({node: tensor for node, tensor in tensors.items() if tensor.role == "weight"}, flow)
    return tensors


def variables_among(nodes: list[Node]) -> list[str]:
    return [node.name for node in nodes if node.kind in VARIABLE]


def notes_on(nodes: list[Node], tensors: list[Tensor]) -> list[str]:
    notes = []
    if variables := variables_among(nodes):
        notes.append(
            f"This graph is not frozen: the values of its {count(len(variables), 'variable')} ({some(variables)}) "
            "are not in the file, and the constants that initialise them are not trained weights. "
            "Open the checkpoint that was saved with it."
        )
    weights = [tensor for tensor in tensors if tensor.role == "weight"]
    if not weights:
        notes.append("This graph holds no weights.")
    if folded := [node.name for node in nodes if _shows_folding(node)]:
        notes.append(f"Batch norm appears to have been folded away (see {some(folded, 3)}). {FOLD_ADVICE}")
    if quantised := [t.path for t in weights if t.dtype.kind == "int" and t.dtype.itemsize == 1]:
        notes.append(
            f"{some(quantised)}: stored as 8-bit integers and listed as stored. "
            "Any scale that the graph applies to them is not applied here."
        )
    return notes


def _shows_folding(node: Node) -> bool:
    if node.value:
        return _FOLDED_CONSTANT.search(node.name) is not None
    return node.kind in ("BiasAdd", "Add", "AddV2", "_FusedConv2D") and _FUSED_NORM.search(node.name) is not None
