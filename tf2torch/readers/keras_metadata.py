"""What Keras 2 records about each layer of a SavedModel. It only adds detail, so a damaged record counts as absent."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from tf2torch.common.errors import SourceError
from tf2torch.readers.wire import map_file

Record = dict[str, Any]
DROPOUTS = ("Dropout", "SpatialDropout1D", "SpatialDropout2D", "SpatialDropout3D")
_NODES, _NODE_PATH, _METADATA = 1, 3, 5  # of SavedMetadata and its nodes
_META_GRAPHS, _OBJECT_GRAPH, _USER_OBJECT, _OWN_METADATA = 2, 7, 4, 3  # from a SavedModel down to an object's record


def parse_record(text: str | bytes) -> Record:
    with suppress(ValueError, RecursionError):
        if isinstance(record := json.loads(text), dict):
            return record
    return {}


def layer_records(folder: Path) -> dict[tuple[str, ...], Record]:
    """Those in `keras_metadata.pb`, by the attributes that lead from the model to each layer."""
    file, records = folder / "keras_metadata.pb", {}
    if not file.is_file():
        return {}
    with suppress(SourceError, ValueError):
        for entry in map_file(file).every(_NODES):
            if (route := entry.only(_NODE_PATH)) and (text := entry.only(_METADATA)):
                records[tuple(route.copy().decode().split(".")[1:])] = parse_record(text.copy())
    return records


def model_record(folder: Path) -> Record:
    """The model's own. Before TensorFlow 2.5 it lies in the object graph."""
    if record := layer_records(folder).get(()):
        return record
    if (file := folder / "saved_model.pb").is_file():
        with suppress(SourceError):
            for meta_graph in map_file(file).every(_META_GRAPHS):
                objects = meta_graph.only(_OBJECT_GRAPH)
                root = next(objects.every(_NODES), None) if objects else None
                if root and (text := root.only(_USER_OBJECT, _OWN_METADATA)):
                    return parse_record(text.copy())
    return {}


def dropout_layers(folder: Path) -> dict[str, tuple[str, Record]]:
    """The class and config of each, by its scope, and by its name alone where that is unambiguous."""
    records, found = layer_records(folder), dict[str, list[tuple[str, Record]]]()
    for route, record in records.items():
        if record.get("class_name") in DROPOUTS and isinstance(config := record.get("config"), dict):
            names = [str(records[route[:at]].get("name")) for at in range(len(route) + 1) if route[:at] in records]
            for key in {names[-1], "/".join(names)}:
                found.setdefault(key, []).append((record["class_name"], config))
    return {key: layers[0] for key, layers in found.items() if all(layer == layers[0] for layer in layers)}
