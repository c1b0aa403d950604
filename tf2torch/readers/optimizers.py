"""List the optimizers of any source. What takes further files is read only here, when it is asked for."""

import re
from collections.abc import Mapping
from copy import copy
from pathlib import Path

from tf2torch.checkpoint import Checkpoint, Tensor
from tf2torch.checkpoint.optimizer import StoredOptimizer, class_by_name
from tf2torch.common.errors import SourceError
from tf2torch.graph import Node, node_name
from tf2torch.graph.op_table import CARRIES
from tf2torch.readers.graph_def.parsing import read_graphs
from tf2torch.readers.keras_metadata import layer_records


def find_optimizers(checkpoint: Checkpoint) -> list[StoredOptimizer]:
    if checkpoint.optimizers is None:
        return find_named_optimizers(checkpoint)
    found = [copy(stored) for stored in checkpoint.optimizers]
    for stored in found:
        if stored.name == "optimizer" and not stored.config:
            stored.configure(_saved_model_config(checkpoint))
    return found


def _saved_model_config(checkpoint: Checkpoint) -> object:
    """It only adds settings, and those that are missing get reported."""
    training = layer_records(checkpoint.local).get((), {}).get("training_config")
    return training.get("optimizer_config") if isinstance(training, dict) else None


# The class, and the op's inputs after the variable: slots, then scalars. Keras' names are used throughout.
_UPDATES = {
    "ApplyAdam": ("Adam", "m v", "beta1_power beta2_power learning_rate beta_1 beta_2 epsilon"),
    "ApplyMomentum": ("SGD", "momentum", "learning_rate _ momentum"),
    "SparseApplyMomentum": ("SGD", "momentum", "learning_rate _ _ momentum"),
    "ApplyRMSProp": ("RMSprop", "rms momentum", "learning_rate rho momentum epsilon"),
    "ApplyCenteredRMSProp": ("RMSprop", "mg rms momentum", "learning_rate rho momentum epsilon"),
}
_IN_ORDER_OF_CREATION = {
    ("Adam", 2): ("m", "v"),
    ("SGD", 1): ("momentum",),
    ("RMSprop", 2): ("rms", "momentum"),
    ("RMSprop", 3): ("rms", "mg", "momentum"),
}
_MAX_HOPS = 16


def find_named_optimizers(checkpoint: Checkpoint) -> list[StoredOptimizer]:
    state = [tensor for tensor in checkpoint.tensors.values() if tensor.role == "optimizer"]
    slots = {tensor.path: tensor for tensor in state if tensor.owner}
    found = _keras_optimizers(state, slots)
    by_graph = _by_graph(checkpoint, slots) if slots else []
    by_name = []
    for stored in _by_slot_names(list(slots.values())):
        # Adam updates an embedding with plain ops, so the graph shows only its other weights.
        twins = [other for other in by_graph if (other.kind, {*other.slots}) == (stored.kind, {*stored.slots})]
        if len(twins) == 1 and not stored.unlinked:
            for name, members in stored.slots.items():
                for tensor in members.values():
                    twins[0].add(tensor, name)
            continue
        if stored.kind == "Adam":
            _take_powers(stored, state)
        by_name.append(stored)
    return found + by_graph + by_name


def _keras_optimizers(state: list[Tensor], slots: dict[str, Tensor]) -> list[StoredOptimizer]:
    """Under TF1's Saver, a Keras optimizer keeps everything in its own scope. Removes their slots from `slots`."""
    found = []
    for counter in (tensor for tensor in state if tensor.path.endswith("/iter")):
        scope = counter.path.removesuffix("iter")
        stored = StoredOptimizer(scope[:-1], "legacy Keras", class_by_name(reversed(scope.split("/"))))
        for tensor in (tensor for tensor in state if tensor.path.startswith(scope)):
            if slots.pop(tensor.path, None):
                stored.add(tensor)
            elif not tensor.shape:
                stored.scalars[tensor.path.removeprefix(scope)] = tensor
        found.append(stored)
    return found


def _by_graph(checkpoint: Checkpoint, slots: dict[str, Tensor]) -> list[StoredOptimizer]:
    """Each update op names its slots and its settings. Removes the slots that it explains from `slots`."""
    nodes = _nodes(checkpoint.files)
    found: dict[object, StoredOptimizer] = {}
    for node in nodes.values():
        if not (update := _UPDATES.get(node.kind.removeprefix("Resource"))):
            continue
        kind, slot_names, scalar_names = update[0], update[1].split(), update[2].split()
        inputs = dict(enumerate(_origin(node_name(tensor), nodes) for tensor in node.inputs[1:]))
        held = [slots.get(inputs.get(at, "")) for at in range(len(slot_names))]
        if not all(held):
            continue
        scalars = {name: inputs.get(at, "") for at, name in enumerate(scalar_names, len(held)) if name != "_"}
        key = (kind, *slot_names, *scalars.values())
        if key not in found:
            scope, nesterov = node.name.partition("/update_")[0], node.attrs.get("use_nesterov") is True
            found[key] = stored = StoredOptimizer(scope, "TF1", kind, config={"nesterov": nesterov})
            if kind == "Adam" and nesterov:
                stored.kind = "Nadam"
            for name, origin in scalars.items():
                tensor = nodes[origin].value if origin in nodes else None
                if (tensor := tensor or checkpoint.tensors.get(origin)) and not tensor.shape:
                    stored.scalars[name] = tensor
        for name, tensor in zip(slot_names, filter(None, held), strict=True):
            slots.pop(tensor.path, None)
            found[key].add(tensor, name)
    return list(found.values())


def _nodes(files: list[Path]) -> dict[str, Node]:
    for file in files:
        if (file.suffix == ".meta" or file.stem == "saved_model") and file.is_file():
            try:
                graphs = read_graphs(file, "MetaGraphDef" if file.suffix == ".meta" else "SavedModel")
            except SourceError:
                continue  # the graph only adds settings, and those that are missing get reported
            return {name: node for graph in graphs for name, node in graph.nodes.items()}
    return {}


def _origin(name: str, nodes: Mapping[str, Node]) -> str:
    for _ in range(_MAX_HOPS):
        if name in nodes and nodes[name].kind in CARRIES and nodes[name].inputs:
            name = node_name(nodes[name].inputs[0])
    return name


def _by_slot_names(slots: list[Tensor]) -> list[StoredOptimizer]:
    """TF1 calls each slot after its optimizer, and numbers them: `Adam`, `Adam_1`."""
    stems: dict[str, dict[str, dict[int, Tensor]]] = {}
    for tensor in slots:
        stem, number = re.findall(r"(?s)^(.*?)(?:_([0-9]{1,9}))?$", tensor.slot)[0]
        stems.setdefault(stem, {}).setdefault(tensor.owner, {})[int(number or 0)] = tensor
    found = []
    for stem, owners in stems.items():
        kind = "AdamWeightDecay" if stem in ("adam_m", "adam_v") else class_by_name([stem])
        stored = StoredOptimizer(stem, "TF1", kind or stem)
        for numbered in owners.values():
            names = _IN_ORDER_OF_CREATION.get((kind, len(numbered)), ())
            if names and sorted(numbered) == list(range(len(names))):
                for number, name in enumerate(names):
                    stored.add(numbered[number], name)
            else:
                stored.unlinked += numbered.values()
        found.append(stored)
    return found


def _take_powers(stored: StoredOptimizer, state: list[Tensor]) -> None:
    """Several Adams each have their own, and nothing says whose they are: they serve only if they agree."""
    for name in ("beta1_power", "beta2_power"):
        powers = [t for t in state if re.fullmatch(rf"(.*/)?{name}(_\d+)?", t.path) and not t.shape]
        if len({tensor.read().item() for tensor in powers}) > 1:
            stored.scalars |= {tensor.path: tensor for tensor in powers}
        elif powers:
            stored.scalars[name] = powers[0]
