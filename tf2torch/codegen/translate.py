"""Walk a layer graph, and have each node's converter write its code."""

from __future__ import annotations

from collections.abc import Mapping

from tf2torch.checkpoint import Checkpoint
from tf2torch.codegen import converters
from tf2torch.codegen.builder import Builder
from tf2torch.codegen.registry import Unsupported
from tf2torch.codegen.translation import Problem, Translation
from tf2torch.codegen.values import Order, Value, channels_first_order
from tf2torch.graph import Graph, Node


def translate(graph: Graph, checkpoint: Checkpoint) -> Translation:
    """An input takes its channels first where that saves permutes."""
    converters.register_all()
    orders: dict[str, Order] = {}
    best = _translate(graph, checkpoint, orders)
    ranks = {name: len(graph.type_of(tensor).shape or ()) for name, tensor in graph.inputs.items()}
    candidates = [{name: channels_first_order(rank)} for name, rank in ranks.items() if rank > 2]
    if len(candidates) > 1:  # inputs that are joined gain only if they all change
        candidates.insert(0, {name: order for one in candidates for name, order in one.items()})
    for changed in candidates:
        if best.permutes and (trial := _translate(graph, checkpoint, orders | changed)).permutes < best.permutes:
            best, orders = trial, orders | changed
    return best


def _translate(graph: Graph, checkpoint: Checkpoint, orders: Mapping[str, Order]) -> Translation:
    builder = Builder(graph, checkpoint)
    translation = builder.translation
    for name, tensor in graph.inputs.items():
        value = Value(builder.variable(), *graph.type_of(tensor), orders.get(name, ()))
        builder.terms[tensor] = translation.inputs[name] = value
    for node in graph.nodes.values():
        if f"{node.name}:0" not in builder.terms:
            convert_node(builder, node)
    for name, tensor in graph.outputs.items():
        builder.node = graph.producer(tensor)
        value = builder.value(builder.terms[tensor])
        is_usual = not value.permuted or value.permuted == channels_first_order(value.rank)
        translation.outputs[name] = value if is_usual else builder.plain(value)
    return translation


def convert_node(builder: Builder, node: Node) -> None:
    """A node that fails gets stand-ins for its outputs, so that all problems are found in one run."""
    for tensor in node.inputs:
        if tensor not in builder.terms:
            builder.terms[tensor] = Value(builder.variable(), *builder.graph.type_of(tensor))
    try:
        results = builder.convert(node)
    except Unsupported as reason:
        builder.translation.problems.append(Problem(node.origin, node.kind, str(reason)))
        results = [Value(builder.variable(), *given) for given in node.types]
    builder.terms |= {f"{node.name}:{index}": term for index, term in enumerate(results)}
