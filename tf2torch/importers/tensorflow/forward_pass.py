"""All of a TF1 graph but its gradients and savers, under the file's own names, for choosing inputs and outputs."""

from contextlib import suppress
from pathlib import Path

from tf2torch.checkpoint import Checkpoint, SourceKind
from tf2torch.common.errors import Tf2TorchError
from tf2torch.graph import Graph, node_name
from tf2torch.importers.tensorflow.graph_def import infer_types, read_meta_graph
from tf2torch.importers.tensorflow.graph_files import _fed_outputs, open_graph_file
from tf2torch.importers.tensorflow.predictions import _GRADIENT_SCOPE, _SIDE_EFFECT
from tf2torch.importers.tensorflow.runtime import quiet_logger
from tf2torch.importers.tensorflow.sources import _meta_graph_of


def graph_file_of(checkpoint: Checkpoint) -> Path | None:
    if checkpoint.source_kind in (SourceKind.FROZEN_GRAPH, SourceKind.UNFROZEN_GRAPH):
        return checkpoint.local
    is_tf1 = checkpoint.source_kind in (SourceKind.TF1_CHECKPOINT, SourceKind.V1_CHECKPOINT)
    return _meta_graph_of(checkpoint) if is_tf1 else None


def forward_pass(checkpoint: Checkpoint, path: Path) -> Graph:
    """Its outputs are those that would be taken if none were named."""
    with quiet_logger():
        _, graph = read_meta_graph(path)
        graph.flatten()
        fed = {tensor: each.name for node in graph.nodes.values() for tensor, each in _fed_outputs(graph, node).items()}
        sources = set(map(node_name, fed))
        training = graph.downstream(name for name in graph.nodes if _GRADIENT_SCOPE.search(name))
        forward = graph.downstream(sources) - training
        ends = [
            name
            for name, node in graph.nodes.items()
            if name in forward and (name in sources or not _SIDE_EFFECT.search(node.kind))
        ]
        graph.nodes = {node.name: node for node in graph.upstream(ends)}
        # The names of the files to read from are placeholders too, but nothing in the forward pass needs them.
        consumers = graph.consumers()
        graph.inputs = {name: tensor for tensor, name in fed.items() if consumers.get(node_name(tensor))}
        with suppress(Tf2TorchError):  # names alone still help
            infer_types(graph)
        try:
            model = open_graph_file(checkpoint, path, [], None)
            graph.outputs = model.build(model.inputs or []).outputs
        except Tf2TorchError as error:
            graph.notes.append(str(error))
    return graph
