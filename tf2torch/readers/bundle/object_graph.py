"""The graph of Python objects that a TF2 checkpoint records. It is what gives a variable its aliases."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

from tf2torch.checkpoint import Node, Tensor
from tf2torch.checkpoint.aliases import escaped
from tf2torch.checkpoint.namespace import is_bookkeeping
from tf2torch.common.errors import SourceError
from tf2torch.readers import protos
from tf2torch.readers.bundle.strings import StringStorage

GRAPH_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"
_STEP_COUNTERS = ("iter", "iterations", "_iterations")


class Slot(NamedTuple):
    variable: Node
    name: str
    value: Node
    optimizer: Node


class ObjectGraph(NamedTuple):
    root: Node
    nodes: list[Node]
    optimizers: list[Node]
    slots: list[Slot]


def read_object_graph(record: Tensor, tensors: list[Tensor]) -> ObjectGraph | None:
    if record.dtype.kind != "string" or record.shape:
        return None
    # Going round NumPy keeps it out of `tree`'s start-up.
    data = record.storage.strings()[0] if isinstance(record.storage, StringStorage) else record.read().item()
    objects = protos.parse("ObjectGraph", data).nodes
    if not objects:
        return None
    by_key = {tensor.key: tensor for tensor in tensors if tensor.key}
    nodes = {number: Node() for number in range(len(objects))}
    optimizers, slots = [], []
    try:
        for node, stored in zip(nodes.values(), objects, strict=True):
            for child in stored.children:
                _link(node, protos.text(child.local_name), nodes[child.node_id])
            for attribute in stored.attributes:
                if tensor := by_key.get(protos.text(attribute.checkpoint_key)):
                    node.tensor, tensor.name = tensor, protos.text(attribute.full_name)
            for slot in stored.slot_variables:
                name = protos.text(slot.slot_name)
                slots.append(Slot(nodes[slot.original_node_id], name, nodes[slot.slot_node_id], node))
            if stored.slot_variables or (node.children and _looks_like_optimizer(node)):
                optimizers.append(node)
    except KeyError:
        raise SourceError("it refers to an object that it does not hold.") from None
    graph = ObjectGraph(nodes[0], list(nodes.values()), optimizers, slots)
    _choose_main_routes(graph)
    return graph


def _link(parent: Node, name: str, child: Node) -> None:
    parent.children[escaped(name)] = child
    if escaped(name) != name:
        *scopes, last = name.split("/")
        for scope in scopes:
            parent = parent.add_spelling(scope, Node())
        parent.add_spelling(last, child)


def _looks_like_optimizer(node: Node) -> bool:
    """A model may count steps or hold an optimizer's scalars too, but then it holds other things as well."""
    names = node.children.keys()
    if "beta1_power" in names:
        return names <= {"beta1_power", "beta2_power"}
    if names.isdisjoint(_STEP_COUNTERS):
        return False
    is_legacy = "decay" in names and not names.isdisjoint(("learning_rate", "beta_1", "momentum", "rho"))
    return "_variables" in names or is_legacy


def _choose_main_routes(graph: ObjectGraph) -> None:
    """Give each node its shortest route, by way of the model's own attributes where there is one.

    TensorFlow's keys take the shortest route of all, which can lead through an optimizer.
    """
    optimizers, reached = set(graph.optimizers), {graph.root}
    direct: deque[tuple[Node, str]] = deque((graph.root, name) for name in graph.root.children)
    by_list: deque[tuple[Node, str]] = deque()
    by_optimizer: deque[tuple[Node, str]] = deque()
    while queue := direct or by_list or by_optimizer:
        parent, name = queue.popleft()
        node = parent.children[name]
        if node in reached:
            continue
        reached.add(node)
        node.parent, node.name = parent, name
        lists_variables = name.endswith(("variables", "weights", "keras_api")) and is_bookkeeping(name)
        queue = by_optimizer if node in optimizers else by_list if lists_variables else direct
        queue.extend([(node, child) for child in node.children])
