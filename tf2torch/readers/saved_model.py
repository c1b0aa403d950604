"""SavedModels: a graph in `saved_model.pb`, and usually a checkpoint in `variables/`."""

import re
from dataclasses import replace
from pathlib import Path

from tf2torch.checkpoint import Checkpoint, SourceKind, Tensor
from tf2torch.common.errors import SourceError
from tf2torch.common.text import count, size_text, some
from tf2torch.readers.bundle import open_bundle
from tf2torch.readers.graph_def.constants import (
    FROZEN_READ,
    Flow,
    feeds_a_layer,
    link_names,
    list_constants,
    notes_on,
    variables_among,
)
from tf2torch.readers.graph_def.parsing import all_nodes, read_graphs
from tf2torch.readers.graph_def.preprocessing import add_learned, asset_files, may_preprocess
from tf2torch.readers.tensor_proto import StoredValue, describe
from tf2torch.readers.wire import Span, map_file, varint

_KIND = SourceKind.SAVED_MODEL.value
_GRAPH_FILES = ("saved_model.pb", "saved_model.pbtxt")
_MAX_SEARCHED_TEXT = 2 << 20  # text parses at about a megabyte a second
# The attribute `value` with a tensor that is no scalar, and not of int32, string, int64 or bool.
_ARRAY_CONSTANT = re.compile(
    rb"\x0a\x05value\x12[\x80-\xff]{0,4}[\x00-\x7f]\x42([\x80-\xff]{0,4}[\x00-\x7f])\x08[^\x03\x07\x09\x0a]\x12[^\x00]"
)


def open_saved_model(folder: Path) -> Checkpoint:
    graph_file = next((folder / name for name in _GRAPH_FILES if (folder / name).is_file()), None)
    index = folder / "variables" / "variables.index"
    constants: list[Tensor] = []
    if index.is_file():
        checkpoint = open_bundle(index)
        checkpoint.location, checkpoint.local = str(folder), folder
        checkpoint.source_kind, checkpoint.kind = SourceKind.SAVED_MODEL, _KIND
        if graph_file:
            constants = _add_frozen_weights(checkpoint, graph_file)
        if not any(tensor.role == "weight" for tensor in checkpoint.tensors.values()):
            checkpoint.notes.append("This SavedModel holds no weights.")
    elif graph_file:
        checkpoint = _open_without_variables(folder, graph_file, index)
    else:
        raise SourceError(f"{folder} has neither saved_model.pb nor {index}. Copy the whole SavedModel folder.")
    if graph_file:
        _add_preprocessing(checkpoint, graph_file)
        for role in ("weight", "other"):
            if paths := [tensor.path for tensor in constants if tensor.role == role]:
                checkpoint.notes.append(
                    f"{graph_file.name} holds {count(len(paths), 'array')} as constants, outside the variables: "
                    f"{some(paths)}. They are listed with the role `{role}`."
                )
    beside = [folder / name for name in (*_GRAPH_FILES, "keras_metadata.pb", "fingerprint.pb", "tfhub_module.pb")]
    below = [file for name in ("variables", "assets", "assets.extra") for file in sorted((folder / name).rglob("*"))]
    checkpoint.files = [file for file in (*beside, *below) if file.is_file()]
    return checkpoint


def _add_preprocessing(checkpoint: Checkpoint, graph_file: Path) -> None:
    """Also name the assets that no table reads, such as the model of a tokenizer."""
    assets: dict[str, Path] = {}
    read: set[Path] = set()
    try:
        if may_preprocess(map_file(graph_file).copy()):
            assets = asset_files(graph_file)
            for graph in read_graphs(graph_file, _KIND):
                read |= add_learned(checkpoint, graph, assets)
    except SourceError as error:
        if not any("are readable, but" in note for note in checkpoint.notes):
            checkpoint.notes.append(f"Vocabularies in {graph_file.name}, if there are any, are not listed. ({error})")
    files = (file for file in sorted(graph_file.with_name("assets").rglob("*")) if file.is_file())
    if unread := [file.relative_to(graph_file.parent).as_posix() for file in files if file not in read]:
        checkpoint.notes.append(f"Its assets are not tensors, and are not migrated: {some(unread)}.")


def _open_without_variables(folder: Path, graph_file: Path, index: Path) -> Checkpoint:
    graphs = read_graphs(graph_file, _KIND)
    nodes = [node for graph in graphs for node in all_nodes(graph)]
    if variables_among(nodes) or any(index.parent.glob("variables.data-*")):
        raise SourceError(
            f"{index} is missing, and the values of the model's variables are not in {graph_file.name}. "
            "Copy the whole SavedModel folder, with variables/."
        )
    tensors = []
    for number, graph in enumerate(graphs):
        tensors += [_in_graph(tensor, number) for tensor in list_constants(graph, Flow(graph)).values()]
    notes = notes_on(nodes, tensors)
    if len(graphs) > 1:
        notes.append(f"It has {len(graphs)} graphs. The constants of all but the first are under meta_graph_N/.")
    return link_names(Checkpoint(folder, SourceKind.SAVED_MODEL, tensors, notes=notes))


def _in_graph(tensor: Tensor, number: int) -> Tensor:
    return replace(tensor, path=f"meta_graph_{number}/{tensor.path}", key="", name="") if number else tensor


def _may_hold_arrays(file: Span) -> bool:
    """A search of the bytes, which is far quicker than reading every node."""
    for found in _ARRAY_CONSTANT.finditer(file.copy()):
        size, start = varint(file.data, found.start(1), file.end)
        if start + size > file.end or not describe(Span(file.data, start, start + size, file.path)).uniform:
            return True
    return False


def _add_frozen_weights(checkpoint: Checkpoint, graph_file: Path) -> list[Tensor]:
    """List the arrays that the graph holds as constants, since no variable has their values."""
    unsearched = "Weights frozen into it as constants, if there are any, are not listed."
    has_weights = any(tensor.role == "weight" for tensor in checkpoint.tensors.values())
    try:
        file = map_file(graph_file)
        if has_weights and graph_file.suffix == ".pbtxt" and file.size > _MAX_SEARCHED_TEXT:
            checkpoint.notes.append(f"{graph_file} ({size_text(file.size)} of text) was not read. {unsearched}")
            return []
        if has_weights and graph_file.suffix == ".pb" and not _may_hold_arrays(file):
            if not list(file.every(2)):  # which also finds out whether it is cut off
                raise SourceError("it holds no graph")
            return []
        graphs = read_graphs(graph_file, _KIND)
    except SourceError as error:
        checkpoint.notes.append(f"The variables are readable, but {graph_file.name} is not. {unsearched} ({error})")
        return []

    added = []
    for number, graph in enumerate(graphs):
        flow = Flow(graph)
        for node, tensor in list_constants(graph, flow).items():
            was_variable = FROZEN_READ.search(node.name) is not None
            is_filler = has_weights and not was_variable and isinstance(node.value, StoredValue) and node.value.uniform
            if tensor.role != "weight" or is_filler:
                continue
            # Beside real variables, a constant that no layer's op takes is more likely a mask or a table.
            if has_weights and not was_variable and not feeds_a_layer(flow.arrivals(node)):
                tensor.role = "other"
            tensor = _in_graph(tensor, number)
            if has_weights:  # a constant's scopes must not hide the variables' own names
                tensor.path, tensor.name = f"graph/{tensor.path}", ""
            while tensor.path in checkpoint.tensors:
                tensor.path = f"graph/{tensor.path}"
            checkpoint.tensors[tensor.path] = tensor
            added.append(tensor)
    if not has_weights:
        link_names(checkpoint)
    return added
