"""Graphs and their nodes. A tensor is named `node:index`."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import copy
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple, TypeVar

from tf2torch.checkpoint import Tensor
from tf2torch.common.dtypes import Array, DType
from tf2torch.common.errors import SourceError
from tf2torch.graph import op_table

MAX_NODES = 2_000_000
PartialShape = tuple[int | None, ...]  # None stands for a free dimension
_G = TypeVar("_G", bound="Graph")
_N = TypeVar("_N", bound="Node")


class TensorType(NamedTuple):
    dtype: str
    shape: PartialShape | None = None  # None if even the rank is unknown. A variable's handle has the variable's shape


@dataclass(frozen=True)
class Dims:
    """An attribute that is a shape."""

    sizes: PartialShape | None


@dataclass(frozen=True)
class Callee:
    """An attribute that names a function, such as the body of a loop."""

    name: str
    attrs: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Operand:
    """Stands for one of a layer's inputs among the arguments of its call."""

    position: int


@dataclass(eq=False, slots=True)
class Node:
    """One op, under its framework's name for it.

    An attribute is a str, int, float, bool, DType, Dims, Callee or Tensor, or a list of those. One of any other kind
    is kept as the bytes that stored it.
    """

    name: str
    kind: str
    inputs: list[str] = field(default_factory=list)  # in the op's own order
    attrs: Mapping[str, Any] = field(default_factory=dict)
    controls: list[str] = field(default_factory=list)  # nodes that must run first
    types: list[TensorType] = field(default_factory=list)  # of its outputs
    value: Tensor | None = None  # of a constant or a variable
    weight: Tensor | None = None  # the source's tensor, if the value is a weight or a partition of one
    origin: str = ""  # its name in the file: `function/name` for a node of a function
    stated_shapes: tuple[PartialShape | None, ...] = ()  # of its outputs, where the file records them

    @property
    def outputs(self) -> list[str]:
        return [f"{self.name}:{index}" for index in range(len(self.types))]

    def callees(self) -> list[str]:
        """The functions that its attributes name."""
        names, pending = [], list(self.attrs.values())
        for value in pending:
            if isinstance(value, Callee):
                names.append(value.name)
                pending += value.attrs.values()
            elif isinstance(value, list):
                pending += value
        return names


@dataclass(eq=False, slots=True)
class Layer(Node):
    """One call of a layer. `kind` is its class and `attrs` its settings, as Keras 3 spells them.

    A shared layer has a node for each call, and those have the same `origin`, which is the layer's own name.
    A wrapper, such as Bidirectional, has the layers that it wraps among its settings.
    """

    weights: dict[str, Tensor] = field(default_factory=dict)  # by Keras' names for them, such as `kernel`
    scope: str = ""  # the models or name scopes around it
    is_custom: bool = False  # the source does not hold its maths
    version: tuple[int, int] = (0, 0)  # of the Keras that saved it. A few layers treat masks differently in each
    args: list[Any] = field(default_factory=list)  # of the call, unless it takes just its inputs in order
    kwargs: dict[str, Any] = field(default_factory=dict)
    ops: list[str] = field(default_factory=list)  # the op graph's nodes that it stands for

    @property
    def is_keras3(self) -> bool:
        return self.version >= (3, 0)


@dataclass
class Graph:
    nodes: dict[str, Node] = field(default_factory=dict)
    inputs: dict[str, str] = field(default_factory=dict)  # from the model's names, in its order, to tensors
    outputs: dict[str, str] = field(default_factory=dict)
    functions: Mapping[str, Function] = field(default_factory=dict)  # what its calls, loops and branches run
    version: int = 0  # of TensorFlow's graph format, since old graphs keep their old semantics
    notes: list[str] = field(default_factory=list)  # what a user should know of how it was read

    def copy(self: _G) -> _G:
        """One whose nodes can be changed. Values, attributes and functions are shared."""
        twin = copy(self)
        twin.nodes = {name: copy(node) for name, node in self.nodes.items()}
        twin.inputs, twin.outputs, twin.notes = dict(self.inputs), dict(self.outputs), list(self.notes)
        return twin

    def add(self, node: _N) -> _N:
        """Add the node, renamed if its name is taken or is none that TensorFlow allows."""
        node.name = base = re.sub(r"[^A-Za-z0-9_./-]", "_", node.name).lstrip("_/-") or "node"
        number = 0
        while node.name in self.nodes:
            number += 1
            node.name = f"{base}_{number}"
        node.origin = node.origin or node.name
        return self.put(node)

    def put(self, node: _N) -> _N:
        """Add the node under the name that its file gives it."""
        check_node_count(len(self.nodes) + 1)
        if self.nodes.setdefault(node.name, node) is not node:
            raise SourceError(f"two nodes are named {node.name}")
        return node

    def add_input(self, name: str, dtype: DType, shape: PartialShape | None) -> str:
        attrs = {"dtype": dtype, "shape": Dims(shape)}
        node = self.add(Node(name, "Placeholder", attrs=attrs, types=[TensorType(dtype.name, shape)]))
        self.inputs[name] = f"{node.name}:0"
        return self.inputs[name]

    def add_constant(self, value: Tensor) -> str:
        types = [TensorType(value.dtype.name, value.shape)]
        return self.add(Node(value.path, "Const", attrs={"dtype": value.dtype}, types=types, value=value)).name + ":0"

    def add_variable(self, value: Tensor) -> Node:
        attrs, types = {"dtype": value.dtype, "shape": Dims(value.shape)}, [TensorType("resource", value.shape)]
        return self.add(Node(value.path, "VarHandleOp", attrs=attrs, types=types, value=value))

    def producer(self, tensor: str) -> Node:
        try:
            return self.nodes[node_name(tensor)]
        except KeyError:
            raise SourceError(f"The graph has no node {node_name(tensor)}. Export the model again.") from None

    def type_of(self, tensor: str) -> TensorType:
        types, index = self.producer(tensor).types, index_of(tensor)
        return types[index] if index < len(types) else TensorType("")

    def consumers(self) -> dict[str, list[tuple[Node, int]]]:
        """The nodes that read each node's outputs, with the position at which they do."""
        found: dict[str, list[tuple[Node, int]]] = {name: [] for name in self.nodes}
        for node in self.nodes.values():
            for position, tensor in enumerate(node.inputs):
                found.setdefault(node_name(tensor), []).append((node, position))
        return found

    def upstream(self, tensors: Iterable[str]) -> list[Node]:
        """What these tensors need. Each node follows its inputs, but for the back edges of loops."""
        roots, ordered = [node_name(tensor) for tensor in tensors], []
        seen: set[str] = set()

        def forward_edges(name: str) -> list[str]:
            node = self.producer(name)
            edges: list[str] = []
            for source in (*map(node_name, node.inputs), *node.controls):
                (roots if self.producer(source).kind in op_table.BACK_EDGE else edges).append(source)
            return edges

        for root in roots:  # grows by the back edges
            ordered += [self.nodes[name] for name in post_order(root, forward_edges, seen)]
        return ordered

    def downstream(self, names: Iterable[str]) -> set[str]:
        """These nodes, and all that depend on their values rather than just their shapes."""
        consumers, found = self.consumers(), set(names)
        pending = list(found)
        while pending:
            readers = {node.name for node, _ in consumers[pending.pop()] if node.kind not in op_table.READS_SHAPE}
            pending += readers - found
            found |= readers
        return found

    def prune(self) -> None:
        """Keep only what the outputs need, in an order in which it can run."""
        self.nodes = {node.name: node for node in self.upstream([*self.inputs.values(), *self.outputs.values()])}

    def redirect(self, aliases: Mapping[str, str]) -> None:
        """Make whatever reads one of these tensors read its alias."""

        def resolve(tensor: str) -> str:
            for _ in range(len(aliases) + 1):
                if tensor not in aliases:
                    return tensor
                tensor = aliases[tensor]
            raise SourceError(f"The graph is malformed: {tensor} depends on itself. Export the model again.")

        for node in self.nodes.values():
            node.inputs = [resolve(tensor) for tensor in node.inputs]
        self.outputs = {name: resolve(tensor) for name, tensor in self.outputs.items()}

    def called_functions(self, nodes: Iterable[Node]) -> dict[str, Function]:
        """The functions that these nodes run, directly or through other functions."""
        found: dict[str, Function] = {}
        pending = list(nodes)
        for node in pending:
            for name in (node.kind, *node.callees()):
                if name not in found and name in self.functions:
                    found[name] = self.functions[name]
                    pending += found[name].nodes.values()
        return found

    def every_node(self) -> list[Node]:
        """Its own nodes, and then those of the functions that it runs."""
        functions = self.called_functions(self.nodes.values()).values()
        return [node for graph in (self, *functions) for node in graph.nodes.values()]

    def source_of(self, tensor: str) -> Node:
        """The node behind any reads, casts and identities."""
        node = self.producer(tensor)
        for _ in self.nodes:
            if node.kind not in op_table.KEEPS_VALUES or not node.inputs:
                break
            tensor = passed_input(node, tensor)
            node = self.producer(tensor)
        return node

    def constant(self, tensor: str) -> Array | None:
        """The stored values behind this tensor, if it is a constant."""
        node = self.source_of(tensor)
        return node.value.read() if node.kind in op_table.CONSTANT and node.value else None


@dataclass
class Function(Graph):
    """The body of a call, a loop or a branch. Its inputs are placeholders, one for each argument."""

    result_types: list[DType] = field(default_factory=list)
    effects: list[str] = field(default_factory=list)  # nodes that must run although no result needs them
    is_stateful: bool = False


class Library(Mapping[str, Function]):
    """Functions that are each made when first used. A SavedModel holds many that its signature never calls."""

    def __init__(self, makers: Mapping[str, Callable[[], Function]]) -> None:
        self._makers = {name: cache(make) for name, make in makers.items()}

    def __getitem__(self, name: str) -> Function:
        return self._makers[name]()

    def __contains__(self, name: object) -> bool:
        return name in self._makers

    def __iter__(self) -> Iterator[str]:
        return iter(self._makers)

    def __len__(self) -> int:
        return len(self._makers)


def check_node_count(number: int) -> None:
    if number > MAX_NODES:
        raise SourceError(f"it has more than the limit of {MAX_NODES:,} nodes")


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


def index_of(tensor: str) -> int:
    return int(tensor.rpartition(":")[2])


def passed_input(node: Node, tensor: str) -> str:
    """The input that a pass-through op gives out as this tensor."""
    return node.inputs[index_of(tensor) if node.kind == "IdentityN" else 0]
