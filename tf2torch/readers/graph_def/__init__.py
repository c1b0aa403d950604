"""Frozen graphs, `.pb` and `.pbtxt`, whose weights are constants among many others."""

from pathlib import Path

from tf2torch.checkpoint import Checkpoint, SourceKind
from tf2torch.common.errors import SourceError
from tf2torch.readers.graph_def.constants import Flow, link_names, list_constants, notes_on, variables_among
from tf2torch.readers.graph_def.parsing import all_nodes, read_graphs
from tf2torch.readers.graph_def.preprocessing import add_learned, may_preprocess
from tf2torch.readers.graph_def.sniffing import looks_like_graph_def

__all__ = ["looks_like_graph_def", "open_graph_def"]


def open_graph_def(path: Path) -> Checkpoint:
    graph, *others = read_graphs(path)
    if others:
        raise SourceError(f"{path} is a SavedModel with several graphs. Name it saved_model.pb and open its folder.")
    tensors = list(list_constants(graph, Flow(graph)).values())
    kind = SourceKind.UNFROZEN_GRAPH if variables_among(all_nodes(graph)) else SourceKind.FROZEN_GRAPH
    checkpoint = Checkpoint(path, kind, tensors, notes=notes_on(all_nodes(graph), tensors))
    if any(may_preprocess(node.kind.encode()) for node in all_nodes(graph)):
        add_learned(checkpoint, graph, {})
    return link_names(checkpoint)
