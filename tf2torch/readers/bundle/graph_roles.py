"""Tell weights from training state by where they sit in the object graph."""

from tf2torch.checkpoint import Node, Tensor
from tf2torch.checkpoint.keras_names import WEIGHTED_LAYER
from tf2torch.readers.bundle.object_graph import ObjectGraph
from tf2torch.readers.name_roles import mark_slot, review_scalars, role_of_lone_tensor, role_of_model_variable

# Lists in which an optimizer keeps the model's variables, not its own.
_OPTIMIZED = frozenset({"_trainable_variables", "_model_weights", "_var_list", "_params"})
_AVERAGES = "_model_variables_moving_average"
_METRICS = frozenset({"metrics", "_metrics", "_compile_metrics", "_loss_tracker", "compiled_metrics"})
_METRIC_VARIABLES = frozenset(
    {"total", "count", "true_positives", "true_negatives", "false_positives", "false_negatives", "total_cm"}
)
_RANDOM = frozenset({"seed_generator", "_seed_generator", "_seed_generators", "_random_generator"})


def assign_roles_by_graph(graph: ObjectGraph, tensors: list[Tensor]) -> list[str]:
    """Returns a note on each role that rests on a name alone."""
    for tensor in tensors:
        tensor.role = role_of_lone_tensor(tensor) if tensor.key else "other"
    guessed = dict.fromkeys(tensor for tensor in tensors if tensor.role in ("state", "optimizer"))
    if guessed:
        for layer in _keras_layers(graph):
            for tensor in _variables_of(layer):
                if tensor in guessed:
                    tensor.role = role_of_model_variable(tensor)
    for node in graph.nodes:
        if node.children:
            for tensor in _state_held_by(node):
                tensor.role = "state"
                guessed.pop(tensor, None)
    trained = {slot.variable.tensor for slot in graph.slots}
    for optimizer in graph.optimizers:
        trained.update(node.tensor for name in _OPTIMIZED for node in _items(optimizer, name))
    for optimizer in graph.optimizers:
        for tensor in _owned_by(optimizer):
            if tensor not in trained:
                tensor.role = "optimizer"
                guessed.pop(tensor, None)
    if guessed:
        for node in graph.nodes:
            for item in _items(node, "trainable_variables"):
                if item.tensor and item.tensor in guessed:  # TensorFlow lists a counter too, unless it is told not to
                    item.tensor.role = role_of_model_variable(item.tensor)
    for weight in trained:
        if weight and weight.role == "state":
            weight.role = "weight"
    for slot in graph.slots:
        if slot.value.tensor:
            mark_slot(slot.value.tensor, slot.variable.tensor.path if slot.variable.tensor else "", slot.name)
    for optimizer in graph.optimizers:
        _link_averages(optimizer, tensors)
    notes = review_scalars(
        (tensor for tensor in guessed if tensor.role != "weight" and not tensor.slot), tensors, trained
    )
    _link_shadows_by_name(tensors)
    return notes


def _keras_layers(graph: ObjectGraph) -> list[Node]:
    """Those inside a model. The model itself often holds the state of a training loop."""
    layers = []
    for node in graph.nodes:
        layers += [child for name, child in node.children.items() if name.startswith(WEIGHTED_LAYER)]
        layers += _items(node, "_operations") + _items(node, "_layers")
    return layers


def _items(node: Node, name: str) -> list[Node]:
    holder = node.children.get(name)
    return list(holder.children.values()) if holder else []


def _owned_by(optimizer: Node) -> list[Tensor]:
    """Its scalars, and the list in which Keras keeps all of an optimizer's variables. Nothing else is certain."""
    scalars = [tensor for tensor in _variables_of(optimizer) if not tensor.shape]
    return scalars + [node.tensor for node in _items(optimizer, "_variables") if node.tensor]


def _state_held_by(node: Node) -> list[Tensor]:
    variables = {name: child.tensor for name, child in node.children.items() if child.tensor}
    if variables and variables.keys() <= _METRIC_VARIABLES and len(variables) > 1:
        return list(variables.values())
    if node.name in _METRICS and node.parent and node.parent.name == "keras_api":
        return [tensor for metric in node.children.values() for tensor in _variables_of(metric)]
    if node.name in _RANDOM:
        return [tensor for tensor in node.tensors() if tensor.dtype.kind == "int"]
    if "_state_var" in variables or "current_loss_scale" in variables:
        return list(variables.values())
    if "cell" in node.children:  # a stateful RNN's last outputs
        holders = [node, node.children.get("keras_api")]
        states = [holder.children.get(name) for holder in holders if holder for name in ("states", "_states")]
        return [tensor for state in states if state for tensor in _nested_variables(state)]
    return []


def _variables_of(node: Node) -> list[Tensor]:
    return [child.tensor for child in node.children.values() if child.tensor]


def _nested_variables(node: Node) -> list[Tensor]:
    return [tensor for holder in (node, *node.children.values()) for tensor in _variables_of(holder)]


def _link_averages(optimizer: Node, tensors: list[Tensor]) -> None:
    """Keras' `use_ema` keeps a plain list: Keras 3 orders it as the weights, tf-keras names its entries."""
    if _AVERAGES not in optimizer.children:
        return
    positions = optimizer.children[_AVERAGES].children
    trained = optimizer.children.get("_trainable_variables")
    by_name = _weights_by_name(tensors)
    for position, node in positions.items():
        if shadow := node.tensor:
            weight = trained.children.get(position) if trained else None
            owners = [weight.tensor] if weight else by_name.get(shadow.name.partition("average/")[2], [])
            shadow.role, shadow.slot = "ema", "average"
            shadow.owner = owners[0].path if len(owners) == 1 and owners[0] else ""


def _link_shadows_by_name(tensors: list[Tensor]) -> None:
    """`tf.train.ExponentialMovingAverage` records no link in the graph, but names a shadow after its weight."""
    shadows = [t for t in tensors if t.role == "weight" and t.name.endswith("/ExponentialMovingAverage")]
    by_name = _weights_by_name(tensors) if shadows else {}
    for shadow in shadows:
        owners = by_name.get(shadow.name.rpartition("/")[0], [])
        if len(owners) == 1 and owners[0].shape == shadow.shape:
            mark_slot(shadow, owners[0].path, "ExponentialMovingAverage")


def _weights_by_name(tensors: list[Tensor]) -> dict[str, list[Tensor]]:
    by_name: dict[str, list[Tensor]] = {}
    for tensor in tensors:
        if tensor.role == "weight":
            by_name.setdefault(tensor.name, []).append(tensor)
    return by_name
