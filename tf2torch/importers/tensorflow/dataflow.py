"""Tell the ops that work on the data from those that only prepare weights, shapes and constants."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from math import prod
from typing import Any

from tf2torch.checkpoint import Tensor
from tf2torch.frontends.trace import Op
from tf2torch.importers.tensorflow.branches import loops_of
from tf2torch.importers.tensorflow.program import (
    ENTERS,
    EXITS,
    GATHERS,
    IDENTITIES,
    SHAPE_READERS,
    Node,
    Program,
    node_name,
    passed_input,
    post_order,
)
from tf2torch.importers.tensorflow.runtime import tensorflow

TAKES_KERNEL = re.compile(r"MatMul|Conv[23]D|Conv2d|^Conv$|Einsum|BiasAdd|While|If$|Enter|LSTM|GRU|RNN|BatchNorm")
_LOOKUPS = GATHERS | {"Slice", "StridedSlice"}
_WHILES = {"While", "StatelessWhile"}
_MAX_CONSTANT_SIZE = 16


@dataclass
class Step:
    op: Op
    entries: list[str]  # the nodes that take its inputs
    stored: list[str]  # those of its outputs that are arrays


class Dataflow:
    """`graph` is the program as TensorFlow imported it, which knows each tensor's type."""

    def __init__(self, program: Program, graph: Any) -> None:
        self._program, self._graph = program, graph
        self._consumers = program.consumers()
        self._used = {*program.outputs.values(), *(t for node in program.nodes.values() for t in node.inputs)}
        self._fed = downstream(program, map(node_name, program.inputs.values()))
        self._loops = loops_of(program)
        self._members: dict[str, list[Node]] = {}
        for node in program.nodes.values():
            self._members.setdefault(self._unit(node.name), []).append(node)
        self._aliases: dict[str, str] = {}
        self._data = set(program.inputs.values())
        self._leaves: dict[str, list[Node]] = {}  # of each constant: the variables and Consts that it is made of
        self.steps: list[Step] = []
        seen: set[str] = set()
        for output in program.outputs.values():
            for unit in post_order(self._unit(output), lambda u: [self._unit(t) for t in self._inputs(u)], seen):
                self._visit(unit)

    def value_of(self, tensor: str) -> str:
        return self._aliases.get(tensor, tensor)

    def is_array(self, tensor: str) -> bool:
        dtype = self._graph.get_tensor_by_name(tensor).dtype.base_dtype
        is_numeric = dtype.is_floating or dtype.is_integer or dtype.is_bool or dtype.is_complex
        return is_numeric and not self._is_tensor_array(tensor)

    def _unit(self, tensor: str) -> str:
        """A TF1 loop counts as one op."""
        name = node_name(tensor)
        return f"^{self._loops[name]}" if name in self._loops else name

    def _inputs(self, unit: str) -> list[str]:
        return [tensor for node in self._members[unit] for tensor in node.inputs if self._unit(tensor) != unit]

    def _visit(self, unit: str) -> None:
        members, is_loop = self._members[unit], unit.startswith("^")
        node = members[0]
        if is_loop:
            outside = (m for m in members if any(self._unit(c.name) != unit for c, _ in self._consumers[m.name]))
            ends = {m.name for m in outside} | set(map(node_name, self._program.outputs.values()))
            outputs = [f"{m.name}:0" for m in members if m.op in EXITS and m.name in ends]
        else:
            outputs = [tensor.name for tensor in self._graph.get_operation_by_name(node.name).outputs]
            if node.op in IDENTITIES:
                self._aliases |= {tensor: self.value_of(passed_input(node, tensor)) for tensor in outputs}
                return
            if node.op in SHAPE_READERS or not node.inputs:
                self._leaves[unit] = [] if node.inputs else [node]
                return
            outputs = self._loop_results(node, outputs) if node.op in _WHILES else outputs
        inputs = [self.value_of(tensor) for tensor in self._inputs(unit)]
        data = [tensor for tensor in inputs if tensor in self._data]
        constant = (self._leaves.get(self._unit(tensor), []) for tensor in inputs if tensor not in self._data)
        leaves = list(dict.fromkeys([*(leaf for group in constant for leaf in group), *self._inner_leaves(members)]))
        if not data and (is_loop or not self._looks_up_data(node)):
            self._leaves[unit] = leaves
            return
        if "FusedBatchNorm" in node.op:
            outputs = outputs[:1] + [tensor for tensor in outputs[1:] if tensor in self._used]
        outputs = [tensor for tensor in outputs if tensor in self._used or self.is_array(tensor)]
        self._data.update(outputs)
        weights = self._program.weights
        op = Op(
            unit[1:].removesuffix("/while_context") if is_loop else node.name,
            "While" if is_loop else node.op,
            data,
            outputs,
            list(dict.fromkeys(weights[leaf.origin].path for leaf in leaves if leaf.origin in weights)),
            {} if is_loop else settings_of(node),
            [numbers for leaf in leaves if leaf.origin not in weights and (numbers := _small_constant(leaf))],
        )
        entries = [m.name for m in members if not is_loop or (m.op in ENTERS and self._unit(m.inputs[0]) != unit)]
        self.steps.append(Step(op, entries, list(filter(self.is_array, outputs))))

    def _inner_leaves(self, members: list[Node]) -> list[Node]:
        """A loop's or a branch's own constants, without the integers that only index."""
        inner = [node for node in members if node.op == "Const"]
        for name, function in self._program.called_functions(members).items():
            constants = (node for node in function.node_def if node.op == "Const")
            inner += [Node(c.name, c.op, attrs=dict(c.attr), origin=f"{name}/{c.name}") for c in constants]
        return [
            node
            for node in inner
            if node.origin in self._program.weights or tensorflow().as_dtype(node.attrs["dtype"].type).is_floating
        ]

    def _loop_results(self, node: Node, outputs: list[str]) -> list[str]:
        """Without what a While only passes through, and without its counters."""
        body = self._program.functions[node.attrs["body"].func.name]
        identities = {inner.name: inner.input[0] for inner in body.node_def if inner.op == "Identity"}
        results = []
        for at, tensor in enumerate(outputs):
            returned, initial = body.ret[body.signature.output_arg[at].name], self.value_of(node.inputs[at])
            while node_name(returned) in identities:
                returned = identities[node_name(returned)]
            described = self._graph.get_tensor_by_name(initial)
            is_counter = described.dtype.is_integer and not described.shape.rank and initial not in self._data
            if returned == body.signature.input_arg[at].name:
                self._aliases[tensor] = initial
            elif tensor in self._used or not is_counter:
                results.append(tensor)
        return results

    def _is_tensor_array(self, tensor: str) -> bool:
        """TF1 passes a float, the flow, in place of the list."""
        node = self._program.node(tensor)
        if node.op in EXITS:
            while node.op not in ENTERS and node.inputs:
                node = self._program.node(node.inputs[0])
            return bool(node.inputs) and self._is_tensor_array(node.inputs[0])
        return re.fullmatch(r"TensorArray(Scatter|Write|Split|Unpack)?(V\d)?", node.op) is not None

    def _looks_up_data(self, node: Node) -> bool:
        """Rows of a table, as for position embeddings, and not a part of a fused kernel."""
        if node.op not in _LOOKUPS:
            return False
        table: Tensor | None = self._program.weights.get(self._program.origin_of(node.inputs[0]).origin)
        if table is None or len(table.shape) < 2 or (table.name or table.path).endswith("/bias"):
            return False
        pending, seen = [node], {node}
        while pending:
            for consumer, position in self._consumers[pending.pop().name]:
                if TAKES_KERNEL.search(consumer.op):
                    if position or consumer.op in ENTERS:
                        return False
                elif consumer not in seen and consumer.op not in SHAPE_READERS and consumer.name not in self._fed:
                    seen.add(consumer)
                    pending.append(consumer)
        return True


def downstream(program: Program, names: Iterable[str]) -> set[str]:
    """These nodes, and all that depend on their values rather than just their shapes."""
    consumers, found = program.consumers(), set(names)
    pending = list(found)
    while pending:
        fresh = {node.name for node, _ in consumers[pending.pop()] if node.op not in SHAPE_READERS} - found
        found |= fresh
        pending += fresh
    return found


def settings_of(node: Node) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for name, value in sorted(node.attrs.items()):
        kind = value.WhichOneof("value")
        if kind in ("s", "i", "f", "b"):
            settings[name] = _plain(getattr(value, kind))
        elif kind == "list" and not (value.list.type or value.list.shape or value.list.func or value.list.tensor):
            settings[name] = [_plain(item) for field in "sifb" for item in getattr(value.list, field)]
    return settings


def _plain(value: Any) -> Any:
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _small_constant(node: Node) -> list[float]:
    if node.op != "Const":
        return []
    proto = node.attrs["value"].tensor
    dtype, size = tensorflow().as_dtype(proto.dtype), prod(dim.size for dim in proto.tensor_shape.dim)
    if size > _MAX_CONSTANT_SIZE or not (dtype.is_floating or dtype.is_integer):
        return []
    return [float(number) for number in tensorflow().make_ndarray(proto).reshape(-1)]
