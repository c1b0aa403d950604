"""The data path of an op graph: the ops that work on the inputs, apart from those that prepare weights and shapes."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from tf2torch.common.dtypes import DTYPES
from tf2torch.graph.control_flow import loops_of
from tf2torch.graph.core import Graph, Node, index_of, node_name, passed_input, post_order
from tf2torch.graph.op_table import (
    BATCH_NORM,
    CONSTANT,
    ENTER,
    EXIT,
    LOOKS_UP_ROWS,
    PASSES_THROUGH,
    READS_SHAPE,
    TAKES_KERNEL,
    TENSOR_ARRAY_FLOW,
    WHILE,
)

SMALL_CONSTANT = 16  # numbers


@dataclass(eq=False)
class DataOp:
    """An op on the data path. A TF1 loop counts as one."""

    name: str
    kind: str
    inputs: list[str]  # only those that depend on the model's inputs
    outputs: list[str]
    weights: list[str] = field(default_factory=list)  # paths that reach it without passing through another DataOp
    settings: dict[str, Any] = field(default_factory=dict)  # padding, strides, epsilon, alpha and the like
    constants: list[list[float]] = field(default_factory=list)  # small ones that reach it in the same way
    entries: list[str] = field(default_factory=list)  # the nodes that take its inputs


class Dataflow:
    """`ops` lists the data path, each op after its inputs. The graph must know the types of its tensors."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._consumers = graph, graph.consumers()
        self._used = {*graph.outputs.values(), *(tensor for node in graph.nodes.values() for tensor in node.inputs)}
        self._fed = graph.downstream(map(node_name, graph.inputs.values()))
        self._loops = loops_of(graph)
        self._members: dict[str, list[Node]] = {}
        for node in graph.nodes.values():
            self._members.setdefault(self._group(node.name), []).append(node)
        self._aliases: dict[str, str] = {}
        self._data = set(graph.inputs.values())
        self._leaves: dict[str, list[Node]] = {}  # of each constant: the variables and Consts that it is made of
        self.ops: list[DataOp] = []
        seen: set[str] = set()
        for output in graph.outputs.values():
            for group in post_order(self._group(output), lambda g: list(map(self._group, self._inputs(g))), seen):
                self._visit(group)

    def value_of(self, tensor: str) -> str:
        """The tensor behind any ops that only pass it on."""
        return self._aliases.get(tensor, tensor)

    def is_array(self, tensor: str) -> bool:
        return self._kind(tensor) in ("float", "int", "bool", "complex") and not self._is_tensor_array(tensor)

    def _kind(self, tensor: str) -> str:
        dtype = DTYPES.get(self._graph.type_of(tensor).dtype)
        return dtype.kind if dtype and not dtype.name.startswith("q") else "opaque"

    def _group(self, tensor: str) -> str:
        """The node's name, or `^frame` for all the nodes of a TF1 loop."""
        name = node_name(tensor)
        return f"^{self._loops[name]}" if name in self._loops else name

    def _inputs(self, group: str) -> list[str]:
        return [tensor for node in self._members[group] for tensor in node.inputs if self._group(tensor) != group]

    def _visit(self, group: str) -> None:
        members, is_loop = self._members[group], group.startswith("^")
        node = members[0]
        if is_loop:
            outside = (m for m in members if any(self._group(c.name) != group for c, _ in self._consumers[m.name]))
            ends = {m.name for m in outside} | set(map(node_name, self._graph.outputs.values()))
            outputs = [f"{m.name}:0" for m in members if m.kind in EXIT and m.name in ends]
        elif node.kind in PASSES_THROUGH:
            self._aliases |= {tensor: self.value_of(passed_input(node, tensor)) for tensor in node.outputs}
            return
        elif node.kind in READS_SHAPE or not node.inputs:
            self._leaves[group] = [] if node.inputs else [node]
            return
        else:
            outputs = self._loop_results(node) if node.kind in WHILE else node.outputs
        inputs = [self.value_of(tensor) for tensor in self._inputs(group)]
        data = [tensor for tensor in inputs if tensor in self._data]
        constant = (self._leaves.get(self._group(tensor), []) for tensor in inputs if tensor not in self._data)
        leaves = list(dict.fromkeys([*(leaf for held in constant for leaf in held), *self._inner_leaves(members)]))
        if not data and (is_loop or not self._looks_up_data(node)):
            self._leaves[group] = leaves
            return
        if node.kind in BATCH_NORM:
            outputs = outputs[:1] + [tensor for tensor in outputs[1:] if tensor in self._used]
        outputs = [tensor for tensor in outputs if tensor in self._used or self.is_array(tensor)]
        self._data.update(outputs)
        op = DataOp(
            group[1:].removesuffix("/while_context") if is_loop else node.name,
            "While" if is_loop else node.kind,
            data,
            outputs,
            list(dict.fromkeys(leaf.weight.path for leaf in leaves if leaf.weight)),
            {} if is_loop else {name: value for name, value in sorted(node.attrs.items()) if _is_plain(value)},
            [numbers for leaf in leaves if (numbers := _small_constant(leaf))],
            [m.name for m in members if not is_loop or (m.kind in ENTER and self._group(m.inputs[0]) != group)],
        )
        self.ops.append(op)

    def _inner_leaves(self, members: list[Node]) -> list[Node]:
        """The constants inside a loop or a branch, without the integers that only index."""
        bodies = self._graph.called_functions(members).values()
        inner = [*members, *(node for body in bodies for node in body.nodes.values())]
        return [n for n in inner if n.kind in CONSTANT and (n.weight or (n.value and n.value.dtype.kind == "float"))]

    def _loop_results(self, loop: Node) -> list[str]:
        """Leave out the inputs that a loop passes through unchanged, and its counters."""
        body, results = self._graph.functions[loop.attrs["body"].name], []
        for tensor, argument, returned in zip(loop.outputs, body.inputs.values(), body.outputs.values(), strict=False):
            initial = self.value_of(loop.inputs[index_of(tensor)])
            while body.producer(returned).kind == "Identity":
                returned = body.producer(returned).inputs[0]
            is_counter = self._kind(initial) == "int" and not self._graph.type_of(initial).shape
            if returned == argument:
                self._aliases[tensor] = initial
            elif tensor in self._used or initial in self._data or not is_counter:
                results.append(tensor)
        return results

    def _is_tensor_array(self, tensor: str) -> bool:
        node = self._graph.producer(tensor)
        if node.kind in EXIT:
            while node.kind not in ENTER and node.inputs:
                node = self._graph.producer(node.inputs[0])
            return bool(node.inputs) and self._is_tensor_array(node.inputs[0])
        return node.kind in TENSOR_ARRAY_FLOW

    def _looks_up_data(self, node: Node) -> bool:
        """Whether it takes rows of a table, as for position embeddings, and not a part of a fused kernel."""
        table = self._graph.source_of(node.inputs[0]).weight if node.kind in LOOKS_UP_ROWS else None
        if table is None or len(table.shape) < 2 or (table.name or table.path).endswith("/bias"):
            return False
        pending, seen = [node], {node}
        while pending:
            for consumer, position in self._consumers[pending.pop().name]:
                if consumer.kind in TAKES_KERNEL:
                    if position or consumer.kind in ENTER:
                        return False
                elif consumer not in seen and consumer.kind not in READS_SHAPE and consumer.name not in self._fed:
                    seen.add(consumer)
                    pending.append(consumer)
        return True


def _is_plain(value: object) -> bool:
    return all(isinstance(item, str | int | float) for item in (value if isinstance(value, list) else [value]))


def _small_constant(node: Node) -> list[float]:
    value = node.value if node.kind in CONSTANT and not node.weight else None
    if value is None or value.size > SMALL_CONSTANT or value.dtype.kind not in ("float", "int"):
        return []
    return [float(number) for number in value.read().reshape(-1)]
