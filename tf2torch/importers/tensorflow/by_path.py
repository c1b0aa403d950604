"""Fill a rebuilt Keras model from our own reading of its file, where Keras can no longer read that."""

import re
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from tf2torch.checkpoint import Checkpoint, SourceKind, Tensor
from tf2torch.common.errors import Tf2TorchError
from tf2torch.common.text import some
from tf2torch.readers.keras.architecture import named_as_in_archive
from tf2torch.readers.keras.hdf5 import scan_file
from tf2torch.readers.layer_names import plain_names


def fill_by_path(model: Any, checkpoint: Checkpoint, config: dict[str, Any]) -> None:
    """Every variable must find one tensor by its layer's name and its own, and every weight must be used."""
    with ExitStack() as stack:
        tensors = list(checkpoint.tensors.values())
        if checkpoint.source_kind is SourceKind.KERAS_WEIGHTS:  # its paths need not hold the layers' names
            tensors = named_as_in_archive(scan_file(checkpoint.local, stack), config)
        weights = [tensor for tensor in tensors if tensor.role == "weight"]
        pairs = _pairs(model, weights)
        used = {tensor for _, _, tensor in pairs}
        unplaced = [label for label, _, tensor in pairs if tensor is None]
        if unplaced := unplaced + [tensor.path for tensor in weights if tensor not in used]:
            raise Tf2TorchError(
                f"Today's Keras cannot load the weights in {checkpoint.location}, and their names do not pair them "
                f"with the model's variables: {some(unplaced)}. Check that the architecture is that of these "
                "weights. If it is, load them with the version that wrote them, and save an .h5 or a SavedModel."
            )
        for _, variable, tensor in pairs:
            assert tensor is not None
            variable.assign(tensor.read().astype(variable.numpy().dtype))


def _pairs(model: Any, weights: list[Tensor]) -> list[tuple[str, Any, Tensor | None]]:
    below: dict[str, list[Tensor]] = {}
    for tensor in weights:
        for slash in re.finditer("/", tensor.path):
            below.setdefault(tensor.path[: slash.start()], []).append(tensor)
    layers = dict(_layers(model, ""))
    pairs: list[tuple[str, Any, Tensor | None]] = []
    for scope, layer in layers.items():
        held = below.get(scope, [])
        if not held and layer.weights:  # a layer that nested models share is stored at one of its places
            places = [place for place, other in layers.items() if other.name == layer.name and place in below]
            held = below[places[0]] if len(places) == 1 else []
        if not all(hasattr(one, "assign") for one in layer.weights):  # tf-keras lists a vocabulary among them
            pairs.append((f"{scope}/vocabulary", None, None))
            continue
        names = plain_names([str(getattr(one, "path", one.name)).partition(":")[0] for one in layer.weights])
        found = [_only_match(name, tuple(one.shape), held) for name, one in zip(names, layer.weights, strict=True)]
        for name, variable, match in zip(names, layer.weights, found, strict=True):
            pairs.append((f"{scope}/{name.rpartition('/')[2]}", variable, match if found.count(match) == 1 else None))
    return pairs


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
