"""The graph of a TF.js graph model: a GraphDef as JSON, with its constants' values in the manifest."""

from typing import Any

from tf2torch.checkpoint import Tensor
from tf2torch.common.text import some
from tf2torch.readers.graph_def.constants import Flow, recover_names, role_of_constant
from tf2torch.readers.graph_def.graph import CALL_ATTRIBUTES, CONSTANT_OPS, Graph, GraphNode
from tf2torch.readers.tfjs.manifest import MalformedError, entries, entry


def assign_roles_by_topology(topology: dict[str, Any], tensors: list[Tensor]) -> None:
    graph = _read_graph(topology)
    flow, stored = Flow(graph), {tensor.path for tensor in tensors}
    constants = {node.name: node for node in reversed(graph.nodes) if node.op in CONSTANT_OPS}
    if absent := [name for name, node in constants.items() if name not in stored and not node.function]:
        raise MalformedError(f"its manifest has no values for {some(absent)}")
    weights = {}
    for tensor in tensors:
        node = constants.get(tensor.path) or GraphNode(tensor.path, "Const", [])
        tensor.role = role_of_constant(tensor, node, flow)
        if tensor.role == "weight":
            weights[node] = tensor
    recover_names(weights, flow)


def _read_graph(topology: dict[str, Any]) -> Graph:
    graph = Graph()
    for node in entries(topology, "node", dict):
        graph.add(_node(node, ""))
    for function in entries(entry(topology, "library", dict, {}), "function", dict, optional=True):
        signature = entry(function, "signature", dict)
        name = entry(signature, "name", str)
        arguments = entries(signature, "inputArg", dict, optional=True)
        graph.arguments[name] = [entry(argument, "name", str) for argument in arguments]
        for node in entries(function, "nodeDef", dict, optional=True):
            graph.add(_node(node, name))
    return graph


def _node(stored: dict[str, Any], function: str) -> GraphNode:
    inputs, attributes = entries(stored, "input", str, optional=True), entry(stored, "attr", dict, {})
    node = GraphNode(entry(stored, "name", str), entry(stored, "op", str), inputs, function)
    node.transposes_weights = entry(entry(attributes, "transpose_b", dict, {}), "b", bool, False)
    for key in CALL_ATTRIBUTES.keys() & attributes.keys():
        node.calls[key] = entry(entry(attributes[key], "func", dict, {}), "name", str, "")
    return node
