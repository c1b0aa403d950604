"""Group a source's weights into layers, each under the name that a person would write."""

from __future__ import annotations

from dataclasses import dataclass, field

from tf2torch.checkpoint import Checkpoint, Node, Tensor
from tf2torch.checkpoint.keras_names import default_kind, is_layer_number
from tf2torch.recipes.spellings import PARTS_OF_A_CELL, RECURRENT_ATTRIBUTES


@dataclass(eq=False)
class WeightGroup:
    scope: str  # empty for a tensor that stands alone at the top
    node: Node
    tensors: dict[str, Tensor] = field(default_factory=dict)  # by their full spellings


def weight_groups(checkpoint: Checkpoint) -> list[WeightGroup]:
    weights = [tensor for tensor in checkpoint.tensors.values() if tensor.role == "weight"]
    roots = {name.partition(checkpoint.separator)[0] for tensor in weights if (name := tensor.name)}
    layers: dict[object, WeightGroup] = {}
    for tensor in weights:
        spelled = _spelling(checkpoint, tensor, has_one_root=len(roots) == 1)
        route = checkpoint.split(spelled)[:-1]
        if len(route) > 1 and route[-1] in PARTS_OF_A_CELL and "cell" in route[-2]:
            route.pop()
        node = _node_holding(checkpoint, route, checkpoint.split(spelled), tensor)
        scope = checkpoint.separator.join(route)
        layers.setdefault(node, WeightGroup(scope, node)).tensors[spelled] = tensor
    return list(layers.values())


def _spelling(checkpoint: Checkpoint, tensor: Tensor, has_one_root: bool) -> str:
    """The variable's name where the path only gives a position, which shifts when a layer is added."""
    route, name = checkpoint.split(tensor.path), checkpoint.split(tensor.name)
    if route[-2:-1] == ["vars"]:  # a Keras layer of unknown class, whose shapes may show what each variable is
        for alias in tensor.aliases:
            if checkpoint.split(alias)[:-1] == route[:-2] and checkpoint.find(alias) is tensor:
                return alias
    if route[-1].isdigit() and (node := next(checkpoint.namespaces()).find(route)):
        route = list(node.route())  # through the layer that holds it, where the key only lists it
    scopes = [segment for segment in route[:-1] if segment not in RECURRENT_ATTRIBUTES]
    is_numbered = route[-1].isdigit() or bool(scopes and is_layer_number(scopes[-1]))
    if any(map(is_layer_number, scopes)):
        is_numbered = is_numbered or not any(map(default_kind, name[-2:-1]))
    if len(name) > 1 and (is_numbered or "_operations" in route or _is_frozen_name(route, name)):
        for spelled in (name[1:] if has_one_root and len(name) > 2 else name, name):
            if checkpoint.find(checkpoint.separator.join(spelled)) is tensor:
                return checkpoint.separator.join(spelled)
    return checkpoint.separator.join(route)


def _is_frozen_name(route: list[str], name: list[str]) -> bool:
    """A graph that TF2 froze names a weight after the op that reads it."""
    return route[-1] != name[-1] and any(segment.startswith("ReadVariableOp") for segment in route)


def _node_holding(checkpoint: Checkpoint, scope: list[str], route: list[str], tensor: Tensor) -> Node:
    for namespace in checkpoint.namespaces():
        leaf, node = namespace.find(route), namespace.find(scope)
        if leaf and leaf.tensor is tensor and node:
            return node
    return Node()
