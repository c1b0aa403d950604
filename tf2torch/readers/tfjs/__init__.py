"""TF.js layers and graph models: `model.json` with its weight files."""

import json
from pathlib import Path
from typing import Any

from tf2torch.checkpoint import Checkpoint, SourceKind, Tensor
from tf2torch.checkpoint.view import check_tensor_count
from tf2torch.common.errors import SourceError
from tf2torch.common.text import count
from tf2torch.readers.graph_def.constants import FOLD_ADVICE, link_names
from tf2torch.readers.guards import explain_impostor, inside
from tf2torch.readers.manifests import check_json_size
from tf2torch.readers.name_roles import assign_roles_by_name
from tf2torch.readers.storage import ConvertedStorage
from tf2torch.readers.tfjs.manifest import MalformedError, ShardGroup, entries, entry, read_group
from tf2torch.readers.tfjs.topology import assign_roles_by_topology


def open_tfjs(path: Path) -> Checkpoint:
    try:
        return link_names(_open(path, _load(path)))
    except MalformedError as error:
        raise SourceError(f"{path} cannot be read as a TF.js model: {error}. Fetch or convert it again.") from None


def _load(path: Path) -> Any:
    check_json_size(path, path.stat().st_size)
    try:
        return json.loads(path.read_bytes())
    except RecursionError:
        raise MalformedError("it is nested too deeply") from None
    except ValueError:
        if impostor := explain_impostor(path):
            raise SourceError(impostor) from None
        raise MalformedError("it is cut off (truncated) or is not JSON") from None


def _open(path: Path, model: Any) -> Checkpoint:
    if isinstance(model, list):  # early converters wrote the manifest as a file of its own
        model = {"weightsManifest": model}
    tensors: list[Tensor] = []
    files = [path]
    groups = entries(model, "weightsManifest", dict)
    check_tensor_count(path, sum(len(entries(listed, "weights", dict)) for listed in groups))
    for listed in groups:
        group = ShardGroup([_shard_file(path, name) for name in entries(listed, "paths", str)])
        tensors += read_group(group, entries(listed, "weights", dict))
        files += group.files
    if len(set(files)) < len(files):
        raise MalformedError("it lists a weight file twice")

    topology, notes = entry(model, "modelTopology", dict, {}), []
    is_graph = "node" in topology or model.get("format") == "graph-model"
    if is_graph:
        assign_roles_by_topology(topology, tensors)
        notes.append(f"The TF.js converter folds batch norm into the kernels of a graph model. {FOLD_ADVICE}")
    else:
        notes += assign_roles_by_name(tensors)
    if not any(tensor.role == "weight" for tensor in tensors):
        notes = ["This TF.js model holds no weights."]
    if converted := sum(isinstance(tensor.storage, ConvertedStorage) for tensor in tensors):
        notes.append(f"Dequantised {count(converted, 'tensor')}. The rounding of quantisation remains.")
    kind = SourceKind.TFJS_GRAPH if is_graph else SourceKind.TFJS_LAYERS
    return Checkpoint(path, kind, tensors, files=files, notes=notes, architecture=_keras_config(topology))


def _keras_config(topology: dict[str, Any]) -> dict[str, Any] | None:
    """TF.js stores the config itself, and the converter stores it as an `.h5` file does."""
    config = topology.get("model_config", topology)
    if not isinstance(config, dict) or "class_name" not in config:
        return None
    return {"keras_version": topology.get("keras_version", ""), **config}


def _shard_file(path: Path, name: str) -> Path:
    if not name.isprintable():
        raise MalformedError(f"{name!a} is not a file name")
    return inside(path.absolute().parent, name)
