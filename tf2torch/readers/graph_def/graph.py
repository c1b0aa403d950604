"""What the readers keep of a TensorFlow graph, whether it came from protobuf or from JSON."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from tf2torch.common.errors import SourceError
from tf2torch.readers.tensor_proto import StoredValue

MAX_NODES = 2_000_000
CONSTANT_OPS = frozenset({"Const", "HostConst"})
# The attributes that name a function, and how many of the caller's inputs come before its arguments.
CALL_ATTRIBUTES = {"f": 0, "body": 0, "cond": 0, "then_branch": 1, "else_branch": 1}
CALL_OPS = frozenset({"PartitionedCall", "StatefulPartitionedCall", "While", "StatelessWhile", "If", "StatelessIf"})
_VARIABLE_OPS = frozenset({"Variable", "VariableV2", "VarHandleOp", "AutoReloadVariable"})


def check_node_count(number: int) -> None:
    if number > MAX_NODES:
        raise SourceError(f"it has more than the limit of {MAX_NODES:,} nodes")


@dataclass(eq=False, slots=True)
class GraphNode:
    name: str
    op: str
    inputs: list[str]
    function: str = ""  # empty in the main graph
    value: StoredValue | None = None
    calls: dict[str, str] = field(default_factory=dict)  # from attribute to function
    transposes_weights: bool = False
    uses_nesterov: bool = False


class Use(NamedTuple):
    node: GraphNode
    position: int


@dataclass(slots=True)
class Graph:
    nodes: list[GraphNode] = field(default_factory=list)
    arguments: dict[str, list[str]] = field(default_factory=dict)  # of each function

    def add(self, node: GraphNode) -> None:
        check_node_count(len(self.nodes) + 1)
        self.nodes.append(node)

    def variables(self) -> list[str]:
        return [node.name for node in self.nodes if node.op in _VARIABLE_OPS]

    def consumers(self) -> dict[tuple[str, str], list[Use]]:
        """Who reads each node or argument, by function and name."""
        found: dict[tuple[str, str], list[Use]] = {}
        for node in self.nodes:
            for position, source in enumerate(sources(node)):
                found.setdefault((node.function, source), []).append(Use(node, position))
        return found

    def arguments_fed_by(self, use: Use) -> Iterator[tuple[str, str]]:
        for attribute, function in use.node.calls.items():
            names, at = self.arguments.get(function, []), use.position - CALL_ATTRIBUTES[attribute]
            if 0 <= at < len(names):
                yield function, names[at]


def sources(node: GraphNode) -> list[str]:
    """The names behind a node's data inputs. Those that start with `^` only order execution."""
    return [name.partition(":")[0] for name in node.inputs if not name.startswith("^")]
