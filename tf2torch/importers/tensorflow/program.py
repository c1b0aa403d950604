"""The flat graph that every source is turned into. Tensors are named `node:index`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from tf2torch.checkpoint import Tensor
from tf2torch.common.boxes import Shape
from tf2torch.common.dtypes import Array
from tf2torch.common.errors import Tf2TorchError
from tf2torch.importers.tensorflow.runtime import tensorflow

PartialShape = tuple[int | None, ...]
SWITCHES, MERGES = {"Switch", "RefSwitch"}, {"Merge", "RefMerge"}
ENTERS, EXITS = {"Enter", "RefEnter"}, {"Exit", "RefExit"}
VARIABLES = {"VarHandleOp", "VariableV2", "Variable"}
IDENTITIES = {
    "Identity", "IdentityN", "RefIdentity", "StopGradient", "PreventGradient", "Snapshot", "EnsureShape",
    "CheckNumerics", "CheckNumericsV2", "PlaceholderWithDefault", "GuaranteeConst", "Print",
}  # fmt: skip
GATHERS = {"Gather", "GatherV2", "ResourceGather"}
SHAPE_READERS = {
    "Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike", "VariableShape", "TensorArraySizeV3",
    "TensorListLength", "TensorListElementShape",
}  # fmt: skip


class RunFailure(Tf2TorchError):
    """The model rejected its input. One of another size may do."""


@dataclass(eq=False, slots=True)
class Node:
    name: str
    op: str
    inputs: list[str] = field(default_factory=list)
    attrs: dict[str, Any] = field(default_factory=dict)  # AttrValue protos
    controls: list[str] = field(default_factory=list)
    origin: str = ""  # `function/name`, or the name in the main graph
    reads_after_write: bool = False  # of a variable, by an assignment that was dropped


class Input(NamedTuple):
    name: str
    dtype: str
    shape: PartialShape | None  # None if even the rank is unknown


class Variable(NamedTuple):
    shape: Shape
    read: Callable[[], Array]


@dataclass
class Program:
    nodes: dict[str, Node] = field(default_factory=dict)
    functions: dict[str, Any] = field(default_factory=dict)  # FunctionDef protos
    producer: int = 0  # old graphs are imported with their old semantics
    inputs: dict[str, str] = field(default_factory=dict)
    outputs: dict[str, str] = field(default_factory=dict)
    variables: dict[str, Variable] = field(default_factory=dict)  # by node
    weights: dict[str, Tensor] = field(default_factory=dict)  # by the origin of a variable or a constant
    layer_settings: dict[str, dict[str, Any]] = field(default_factory=dict)  # by path
    notes: list[str] = field(default_factory=list)
    trusted: bool = False  # it came from the user's own code, not from a file
    traced: Any = None  # the graph of a live model, which keeps its Python callbacks alive

    def node(self, tensor: str) -> Node:
        return self.nodes[node_name(tensor)]

    def add(self, wanted: str, op: str, **attrs: Any) -> Node:
        name = base = "".join(c if c.isascii() and (c.isalnum() or c in "_./-") else "_" for c in wanted).lstrip("_/-")
        number = 0
        while not name or name in self.nodes:
            number += 1
            name = f"{base or 'node'}_{number}"
        self.nodes[name] = node = Node(name, op, attrs=attrs, origin=name)
        return node

    def add_input(self, described: Input) -> str:
        node = self.add(described.name, "Placeholder", dtype=type_attr(described.dtype))
        self.inputs[described.name] = f"{node.name}:0"
        return f"{node.name}:0"

    def add_constant(self, name: str, value: Any) -> str:
        proto = tensorflow().make_tensor_proto(value)
        return self.add(name, "Const", dtype=attr(type=proto.dtype), value=attr(tensor=proto)).name + ":0"

    def add_variable(self, name: str, dtype: Any, shape: Shape) -> Node:
        """It holds zeros until it is linked."""
        described = tensorflow().TensorShape(shape).as_proto()
        node = self.add(name, "VarHandleOp", dtype=type_attr(dtype), shape=attr(shape=described))
        self.variables[node.name] = Variable(shape, lambda: np.zeros(shape, np.float32))
        return node

    def link(self, node: Node, tensor: Tensor) -> None:
        self.variables[node.name] = Variable(tensor.shape, tensor.read)
        if tensor.role != "state":
            self.weights[node.origin] = tensor

    def redirect(self, aliases: dict[str, str]) -> None:
        def resolve(tensor: str) -> str:
            for _ in range(len(aliases) + 1):
                if tensor not in aliases:
                    return tensor
                tensor = aliases[tensor]
            raise Tf2TorchError(f"The graph is malformed: {tensor} depends on itself. Export the model again.")

        for node in self.nodes.values():
            node.inputs = [resolve(tensor) for tensor in node.inputs]
        self.outputs = {name: resolve(tensor) for name, tensor in self.outputs.items()}

    def upstream(self, tensors: Iterable[str]) -> list[Node]:
        """What these tensors need. Each node follows its inputs, but for the back edges of loops."""
        roots, ordered = [node_name(tensor) for tensor in tensors], []
        seen: set[str] = set()

        def forward_edges(name: str) -> list[str]:
            if name not in self.nodes:
                raise Tf2TorchError(f"The graph is malformed: it has no node {name}. Export the model again.")
            node = self.nodes[name]
            edges: list[str] = []
            for source in (*map(node_name, node.inputs), *node.controls):
                is_back_edge = source in self.nodes and self.nodes[source].op.endswith("NextIteration")
                (roots if is_back_edge else edges).append(source)
            return edges

        for root in roots:  # grows by the back edges
            ordered += [self.nodes[name] for name in post_order(root, forward_edges, seen)]
        return ordered

    def prune(self) -> None:
        self.nodes = {node.name: node for node in self.upstream([*self.inputs.values(), *self.outputs.values()])}

    def consumers(self) -> dict[str, list[tuple[Node, int]]]:
        found: dict[str, list[tuple[Node, int]]] = {name: [] for name in self.nodes}
        for node in self.nodes.values():
            for position, tensor in enumerate(node.inputs):
                found.setdefault(node_name(tensor), []).append((node, position))
        return found

    def called_functions(self, nodes: Iterable[Node]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        pending = [(node.op, list(node.attrs.values())) for node in nodes]
        while pending:
            op, values = pending.pop()
            named = [function for value in values for function in (value.func, *value.list.func) if function.name]
            pending += [(function.name, list(function.attr.values())) for function in named]
            if op in self.functions and op not in found:
                found[op] = self.functions[op]
                pending += [(inner.op, list(inner.attr.values())) for inner in found[op].node_def]
        return found

    def origin_of(self, tensor: str) -> Node:
        """The node behind any reads, casts and identities."""
        node = self.node(tensor)
        for _ in self.nodes:
            if node.op not in IDENTITIES and node.op not in ("ReadVariableOp", "Cast"):
                break
            tensor = passed_input(node, tensor)
            node = self.node(tensor)
        return node

    def stored_shape(self, tensor: str) -> Shape:
        """Of the variable or constant behind this tensor. Empty for anything else."""
        node = self.origin_of(tensor)
        if node.op == "Const":
            return tuple(dim.size for dim in node.attrs["value"].tensor.tensor_shape.dim)
        return self.variables[node.name].shape if node.name in self.variables else ()


class Model(NamedTuple):
    inputs: list[Input] | None  # None if the model does not say
    build: Callable[[list[Input]], Program]


def post_order(root: str, edges: Callable[[str], list[str]], seen: set[str]) -> Iterator[str]:
    pending = [(root, False)]
    while pending:
        name, expanded = pending.pop()
        if expanded:
            yield name
        elif name not in seen:
            seen.add(name)
            pending.append((name, True))
            pending += [(source, False) for source in reversed(edges(name))]


def node_name(tensor: str) -> str:
    return tensor.partition(":")[0]


def tensor_name(name: str) -> str:
    return name if ":" in name else f"{name}:0"


def passed_input(identity: Node, tensor: str) -> str:
    return identity.inputs[int(tensor.partition(":")[2]) if identity.op == "IdentityN" else 0]


def attr(**value: Any) -> Any:
    return tensorflow().compat.v1.AttrValue(**value)


def type_attr(dtype: Any) -> Any:
    return attr(type=tensorflow().as_dtype(dtype).base_dtype.as_datatype_enum)


def dtype_name(dtype: Any) -> str:
    return str(tensorflow().as_dtype(dtype).base_dtype.name) if dtype else "list"  # as a loop's T is


def partial_shape(proto: Any) -> PartialShape | None:
    return None if proto.unknown_rank else tuple(dim.size if dim.size >= 0 else None for dim in proto.dim)


@cache
def op_definition(op: str) -> Any:
    """None for an op that this TensorFlow lacks."""
    tensorflow()
    return import_module("tensorflow.python.framework.op_def_registry").get(op)
