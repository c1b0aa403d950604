"""The graph of a TF.js graph model: a GraphDef as JSON, with its constants' values in the manifest."""

from typing import Any

from tf2torch.checkpoint import Tensor
from tf2torch.common.text import some
from tf2torch.graph import Callee, Function, Graph, Node, tensor_name
from tf2torch.graph.op_table import BODIES, CONSTANT
from tf2torch.readers.graph_def.constants import Flow, recover_names, role_of_constant
from tf2torch.readers.graph_def.parsing import all_nodes
from tf2torch.readers.tfjs.manifest import MalformedError, entries, entry


def assign_roles_by_topology(topology: dict[str, Any], tensors: list[Tensor]) -> None:
    graph = _read_graph(topology)
    flow, stored = Flow(graph), {tensor.path for tensor in tensors}
    constants = {node.name: node for node in reversed(all_nodes(graph)) if node.kind in CONSTANT}
    if absent := [name for name, node in constants.items() if name not in stored and graph.nodes.get(name) is node]:
        raise MalformedError(f"its manifest has no values for {some(absent)}")
    weights = {}
    for tensor in tensors:
        node = constants.get(tensor.path) or Node(tensor.path, "Const")
        tensor.role = role_of_constant(tensor, node, flow)
        if tensor.role == "weight":
            weights[node] = tensor
    recover_names(weights, flow)


def _read_graph(topology: dict[str, Any]) -> Graph:
    functions = {}
    for stored in entries(entry(topology, "library", dict, {}), "function", dict, optional=True):
        signature = entry(stored, "signature", dict)
        functions[entry(signature, "name", str)] = function = Function()
        for argument in entries(signature, "inputArg", dict, optional=True):
            name = function.put(Node(entry(argument, "name", str), "Placeholder")).name
            function.inputs[name] = f"{name}:0"
        for node in entries(stored, "nodeDef", dict, optional=True):
            function.put(_node(node))
    graph = Graph(functions=functions)
    for node in entries(topology, "node", dict):
        graph.put(_node(node))
    return graph


def _node(stored: dict[str, Any]) -> Node:
    """With just the attributes that tell what a constant is."""
    inputs, attributes = entries(stored, "input", str, optional=True), entry(stored, "attr", dict, {})
    attrs: dict[str, Any] = {"transpose_b": entry(entry(attributes, "transpose_b", dict, {}), "b", bool, False)}
    for key in BODIES.keys() & attributes.keys():
        attrs[key] = Callee(entry(entry(attributes[key], "func", dict, {}), "name", str, ""))
    data = [tensor_name(name) for name in inputs if not name.startswith("^")]
    return Node(entry(stored, "name", str), entry(stored, "op", str), data, attrs)
