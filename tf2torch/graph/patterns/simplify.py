"""Remove the ops that say nothing about a model: identities, reads of weights, and arithmetic on constants."""

from itertools import islice

from tf2torch.common.dtypes import DTYPES
from tf2torch.graph.control_flow import drop_side_effects, loops_of
from tf2torch.graph.core import Graph, Node, TensorType, node_name, passed_input
from tf2torch.graph.op_table import ASSIGNS, CONSTANT, PASSES_THROUGH, VARIABLE
from tf2torch.graph.patterns.values import FROM_VARIABLE, Values, op_kind, stored

_MAX_SHAPE_OPS = 32


def simplify(graph: Graph) -> None:
    """TF1's loops are left alone, since their identities and constants tie ops to the loop's frame."""
    drop_side_effects(graph)
    graph.prune()
    nodes, values = list(graph.nodes.values()), Values(graph)
    kept = {*loops_of(graph), *map(node_name, graph.inputs.values()), *(name for n in nodes for name in n.controls)}
    assigned = {node_name(node.inputs[0]) for node in nodes if op_kind(node) in ASSIGNS}
    tied: set[str] = set()  # to a TF1 branch
    aliases: dict[str, str] = {}
    first_reads: dict[str, str] = {}
    for node in nodes:
        node.inputs = [aliases.get(tensor, tensor) for tensor in node.inputs]
        if node.controls or not tied.isdisjoint(map(node_name, node.inputs)):
            tied.add(node.name)
        if node.name in kept or node.controls:
            continue
        if op_kind(node) == "Reshape":
            node.inputs = [_measured(graph, *node.inputs), node.inputs[1]]
        source = graph.producer(node.inputs[0]) if op_kind(node) == "ReadVariableOp" else node
        if op_kind(source) in VARIABLE and source.weight and source.name not in assigned and node.kind != "VarHandleOp":
            if first_reads.setdefault(source.name, node.name) == node.name:
                _hold(node, source)
            else:
                aliases[f"{node.name}:0"] = f"{first_reads[source.name]}:0"
        elif changes_nothing(values, node):
            aliases |= {tensor: passed_input(node, tensor) for tensor in node.outputs}
        elif op_kind(node) not in CONSTANT and node.name not in tied:
            aliases |= _folded(values, node)
    graph.redirect(aliases)
    graph.prune()


def changes_nothing(values: Values, node: Node) -> bool:
    kind = op_kind(node)
    if kind == "Cast":
        return bool(node.attrs.get("SrcT") == node.attrs["DstT"])
    if kind == "Mul":  # by a dropout mask, outside training
        ones = values.graph.producer(node.inputs[1])
        return op_kind(ones) == "OnesLike" and ones.inputs == node.inputs[:1]
    if kind == "Transpose":
        order = values.integers(node.inputs[1])
        return order is not None and order == sorted(order)
    if kind == "Reshape":
        shape = values.graph.type_of(node.inputs[0]).shape
        return shape is not None and None not in shape and shape == values.graph.type_of(f"{node.name}:0").shape
    return kind in PASSES_THROUGH and not kind.endswith("Gradient")  # those matter in training


def _measured(graph: Graph, data: str, shape: str) -> str:
    """The reshaped `data` whose sizes give this shape, or else `data`. TFLite's converter bypasses that step."""
    pending = [graph.producer(shape)]
    for node in islice(pending, _MAX_SHAPE_OPS):
        sources = [graph.producer(tensor) for tensor in node.inputs]
        if op_kind(node) != "Shape":
            pending += sources
        elif op_kind(sources[0]) in ("Reshape", "Squeeze") and sources[0].inputs[0] == data:
            return node.inputs[0]
    return data


def _hold(node: Node, variable: Node) -> None:
    """Make the node a constant that holds the variable's weight, as in a frozen graph."""
    assert variable.value
    node.value, node.weight, node.origin = variable.value, variable.weight, variable.origin
    node.kind, node.inputs, node.attrs = "Const", [], {"dtype": node.value.dtype, FROM_VARIABLE: True}
    node.types = [TensorType(node.value.dtype.name, node.value.shape)]


def _folded(values: Values, node: Node) -> dict[str, str]:
    aliases = {}
    for tensor in node.outputs:
        if (result := values.constant(tensor)) is not None:
            dtype = DTYPES[values.graph.type_of(tensor).dtype]
            aliases[tensor] = values.graph.add_constant(stored(f"{node.name}/value", result, dtype))
    return aliases
