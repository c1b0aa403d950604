"""Fill a rebuilt Keras model from our own reading of its file, where Keras can no longer read that."""

import re
from collections.abc import Iterator
from typing import Any

from tf2torch.checkpoint import Checkpoint, Tensor
from tf2torch.errors import Tf2TorchError
from tf2torch.readers.layer_names import plain_names
from tf2torch.text import some


def fill_by_path(model: Any, checkpoint: Checkpoint) -> None:
    """Every variable must find one tensor by its layer's name and its own, and every weight must be used."""
    weights = [tensor for tensor in checkpoint.tensors.values() if tensor.role == "weight"]
    below: dict[str, list[Tensor]] = {}
    for tensor in weights:
        for slash in re.finditer("/", tensor.path):
            below.setdefault(tensor.path[: slash.start()], []).append(tensor)
    labels, found = {}, {}
    for scope, layer in _layers(model, ""):
        names = plain_names([str(getattr(one, "path", one.name)).partition(":")[0] for one in layer.weights])
        for variable, name in zip(layer.weights, names, strict=True):
            labels[id(variable)] = f"{scope}/{name.rpartition('/')[2]}"
            if tensor := _only_match(name, tuple(variable.shape), below.get(scope, [])):
                found[id(variable)] = variable, tensor  # a shared layer is stored at one of its places
    used = {tensor for _, tensor in found.values()}
    unplaced = [label for key, label in labels.items() if key not in found]
    unplaced += [tensor.path for tensor in weights if tensor not in used]
    if unplaced or len(used) != len(found):
        raise Tf2TorchError(
            f"Today's Keras cannot load the weights in {checkpoint.location}, and their names do not pair them one "
            f"to one with the model's variables: {some(unplaced or labels.values())}. Load it with the version that "
            "wrote it, and save it as .h5 or as a SavedModel."
        )
    for variable, tensor in found.values():
        variable.assign(tensor.read().astype(variable.numpy().dtype))


def _layers(model: Any, above: str) -> Iterator[tuple[str, Any]]:
    for layer in model.layers:
        if hasattr(layer, "layers"):
            yield from _layers(layer, f"{above}{layer.name}/")
        elif hasattr(getattr(layer, "layer", None), "layers"):  # a model inside TimeDistributed
            yield from _layers(layer.layer, f"{above}{layer.name}/")
        else:
            yield above + layer.name, layer


def _only_match(name: str, shape: tuple[int, ...], tensors: list[Tensor]) -> Tensor | None:
    """The tensor with the shortest ending of this name that no other in the layer has."""
    segments, fitting = name.split("/"), [tensor for tensor in tensors if tensor.shape == shape]
    for length in range(1, len(segments) + 1):
        fitting = [tensor for tensor in fitting if tensor.path.split("/")[-length:] == segments[-length:]]
        if len(fitting) == 1:
            return fitting[0]
    return None
