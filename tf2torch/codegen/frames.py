"""Rewrite TF1's loop frames as While ops, so that one converter serves both."""

from __future__ import annotations

from dataclasses import replace

from tf2torch.graph import Callee, Function, Graph, Node
from tf2torch.graph.control_flow import loops_of
from tf2torch.graph.core import node_name
from tf2torch.graph.patterns.loops import Loop, find_loops
from tf2torch.graph.patterns.matching import Matcher


def with_whiles(graph: Graph) -> Graph:
    """A frame that holds another stays as it is."""
    if not (frames := loops_of(graph)):
        return graph
    graph, aliases, functions = graph.copy(), dict[str, str](), {}
    for loop in [loop for loop in find_loops(Matcher(graph), frames) if loop.members[0] in frames]:
        nexts = [variable.next for variable in loop.variables.values()]
        captured = list(dict.fromkeys(t for t in _read_by(loop, [*nexts, loop.condition]) if _is_outside(loop, t)))
        arguments = [*loop.variables, *captured]
        functions[f"{loop.name}#body"] = _function(loop, arguments, [*nexts, *captured])
        functions[f"{loop.name}#cond"] = _function(loop, arguments, [loop.condition])
        operands = [*(variable.initial for variable in loop.variables.values()), *captured]
        attrs = {part: Callee(f"{loop.name}#{part}") for part in ("body", "cond")}
        node = graph.add(Node(loop.name, "While", operands, attrs, types=list(map(graph.type_of, arguments))))
        aliases |= {one.final: f"{node.name}:{at}" for at, one in enumerate(loop.variables.values()) if one.final}
    graph.functions = {**graph.called_functions(graph.nodes.values()), **functions}
    graph.redirect(aliases)
    graph.prune()
    return graph


def _is_outside(loop: Loop, tensor: str) -> bool:
    return node_name(tensor) not in loop.body


def _read_by(loop: Loop, results: list[str]) -> list[str]:
    """The tensors that one turn of the loop needs for these."""
    found = list(dict.fromkeys(results))
    for tensor in found:
        if tensor not in loop.variables and not _is_outside(loop, tensor):
            found += [source for source in dict.fromkeys(loop.ops.node(tensor).inputs) if source not in found]
    return found


def _function(loop: Loop, arguments: list[str], results: list[str]) -> Function:
    function = Function()
    renamed = {tensor: f"argument#{at}:0" for at, tensor in enumerate(arguments)}
    for tensor, name in renamed.items():
        function.put(Node(node_name(name), "Placeholder", types=[loop.ops.graph.type_of(tensor)]))
    for tensor in _read_by(loop, results):
        if tensor not in renamed:
            node = loop.ops.node(tensor)
            function.nodes[node.name] = replace(node, inputs=[renamed.get(t, t) for t in node.inputs], controls=[])
    function.inputs = {name: name for name in renamed.values()}
    function.outputs = {str(at): renamed.get(tensor, tensor) for at, tensor in enumerate(results)}
    return function
