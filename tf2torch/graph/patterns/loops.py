"""One picture of a loop, whether it is a While with a body or one of TF1's frames."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from tf2torch.graph.core import Graph, Node, node_name, passed_input, post_order
from tf2torch.graph.op_table import BACK_EDGE, ENTER, EXIT, MERGE, SWITCH, WHILE
from tf2torch.graph.patterns.matching import Matcher
from tf2torch.graph.patterns.values import op_kind


class Variable(NamedTuple):
    initial: str  # outside the loop
    next: str
    final: str  # empty if TF1's frame does not give it out


@dataclass
class Loop:
    name: str
    ops: Matcher  # sees the body and the graph around it. What the body captures, it reads directly
    variables: dict[str, Variable]  # by the tensor that holds each during a step
    condition: str
    body: list[str]  # the nodes that only `ops` sees
    members: list[str]  # its nodes in the graph around it


def find_loops(outer: Matcher, frames: dict[str, str]) -> Iterator[Loop]:
    """`frames` has the TF1 frame of each node that lies in one. The loops may be replaced as they come.

    `outer` learns all sizes on the way, since a layer knows the length of its output where a loop does not.
    """
    for nodes in _in_order(outer.graph, frames):
        for node in nodes:
            outer.learn_sizes(node)
        if nodes[0].name in frames:
            if sum(node.kind == "LoopCond" for node in nodes) == 1:
                yield _from_frame(outer, nodes)
        elif op_kind(node) in WHILE and "body" in node.attrs and node.types:
            yield _from_while(outer, node)


def _in_order(graph: Graph, frames: dict[str, str]) -> list[list[Node]]:
    """Lone nodes and whole frames, each after all that it reads."""

    def group_of(name: str) -> str:
        return f"frame:{frames[name]}" if name in frames else name

    groups: dict[str, list[Node]] = {}
    for node in graph.nodes.values():
        groups.setdefault(group_of(node.name), []).append(node)

    def sources(group: str) -> list[str]:
        return [group_of(node_name(source)) for node in groups[group] for source in (*node.inputs, *node.controls)]

    seen: set[str] = set()
    return [groups[group] for root in groups for group in post_order(root, sources, seen)]


def _from_while(outer: Matcher, loop: Node) -> Loop:
    body, condition = (outer.graph.functions[loop.attrs[part].name] for part in ("body", "cond"))
    nodes = [
        replace(node, name=f"{part}#{node.name}", inputs=[f"{part}#{tensor}" for tensor in node.inputs])
        for part, function in (("body", body), ("cond", condition))
        for node in function.nodes.values()
    ]
    arguments = [f"body#{tensor}" for tensor in body.inputs.values()]
    aliases = _identities(nodes) | {f"cond#{t}": a for t, a in zip(condition.inputs.values(), arguments, strict=True)}
    variables = {}
    for argument, initial, result, final in zip(
        arguments, loop.inputs, body.outputs.values(), loop.outputs, strict=True
    ):
        if _resolved(aliases, f"body#{result}") == argument:
            aliases[argument] = initial
        else:
            variables[argument] = Variable(initial, f"body#{result}", final)
    test = f"cond#{next(iter(condition.outputs.values()))}"
    return _assembled(outer, loop.name, nodes, aliases, variables, test, [loop.name])


def _from_frame(outer: Matcher, members: list[Node]) -> Loop:
    aliases, variables = _identities(members), {}
    test = next(node for node in members if node.kind == "LoopCond")
    finals = {outer.node(node.inputs[0]).inputs[0]: f"{node.name}:0" for node in members if node.kind in EXIT}
    for node in members:
        tensor, sources = f"{node.name}:0", [outer.node(source) for source in node.inputs]
        if node.kind in ENTER and node.attrs.get("is_constant"):
            aliases[tensor] = node.inputs[0]
        elif node.kind in SWITCH and sources[1] is test:
            aliases[f"{node.name}:1"] = node.inputs[0]
        elif node.kind in MERGE and sources[0].kind in ENTER and sources[-1].kind in BACK_EDGE:
            variables[tensor] = Variable(sources[0].inputs[0], sources[-1].inputs[0], finals.get(tensor, ""))
    for tensor, variable in list(variables.items()):
        if _resolved(aliases, variable.next) == tensor:  # a While that was lowered to a frame passes its weights round
            aliases[tensor] = variables.pop(tensor).initial
    names = [node.name for node in members]
    return _assembled(outer, test.name.rpartition("/")[0], members, aliases, variables, test.inputs[0], names)


def _identities(nodes: list[Node]) -> dict[str, str]:
    passing = (node for node in nodes if node.kind in ("Identity", "IdentityN"))
    tensors = ((node, f"{node.name}:{at}") for node in passing for at in range(len(node.inputs)))
    return {tensor: passed_input(node, tensor) for node, tensor in tensors}


def _resolved(aliases: dict[str, str], tensor: str) -> str:
    for _ in aliases:
        if tensor not in aliases:
            break
        tensor = aliases[tensor]
    return tensor


def _assembled(
    outer: Matcher,
    name: str,
    nodes: list[Node],
    aliases: dict[str, str],
    variables: dict[str, Variable],
    test: str,
    members: list[str],
) -> Loop:
    inner = {node.name: replace(node, inputs=[_resolved(aliases, t) for t in node.inputs]) for node in nodes}
    ops = Matcher(Graph(ChainMap(inner, outer.graph.nodes)), outer)  # type: ignore[arg-type]
    variables = {tensor: found._replace(next=_resolved(aliases, found.next)) for tensor, found in variables.items()}
    return Loop(name, ops, variables, _resolved(aliases, test), list(inner), members)
