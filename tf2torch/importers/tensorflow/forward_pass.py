"""All of a TF1 graph but its gradients and savers, under the file's own names, for choosing inputs and outputs."""

from contextlib import suppress
from pathlib import Path

from tf2torch.checkpoint import Checkpoint, SourceKind
from tf2torch.common.errors import Tf2TorchError, UnknownOutputError
from tf2torch.common.recording_options import RecordingOptions
from tf2torch.graph import Graph, node_name
from tf2torch.graph.op_table import WEIGHT_INPUTS
from tf2torch.importers.tensorflow.graph_def import infer_types, read_meta_graph
from tf2torch.importers.tensorflow.graph_files import fed_outputs, open_graph_file
from tf2torch.importers.tensorflow.predictions import GRADIENT_SCOPE, NAME_THE_OUTPUT, SIDE_EFFECT
from tf2torch.importers.tensorflow.runtime import quiet_logger
from tf2torch.importers.tensorflow.sources import meta_graph_of


def graph_file_of(checkpoint: Checkpoint) -> Path | None:
    if checkpoint.source_kind in (SourceKind.FROZEN_GRAPH, SourceKind.UNFROZEN_GRAPH):
        return checkpoint.local
    is_tf1 = checkpoint.source_kind in (SourceKind.TF1_CHECKPOINT, SourceKind.V1_CHECKPOINT)
    return meta_graph_of(checkpoint) if is_tf1 else None


def forward_pass(checkpoint: Checkpoint, path: Path) -> Graph:
    """Its outputs are those that would be taken if none were named."""
    with quiet_logger():
        graph = _without_training(path)
        with suppress(Tf2TorchError):  # names alone still help
            infer_types(graph)
        try:
            model = open_graph_file(checkpoint, path, RecordingOptions())
            graph.outputs = model.build(model.inputs or []).outputs
        except UnknownOutputError as error:
            graph.notes.append(f"{str(error).partition(NAME_THE_OUTPUT)[0]}Choose one for --output-tensor.")
        except Tf2TorchError as error:
            graph.notes.append(str(error))
    return graph


def last_layers(path: Path) -> list[str]:
    """The ops with a kernel or a bias that no other one follows."""
    with quiet_logger():
        graph = _without_training(path)
    fed = graph.downstream(map(node_name, graph.inputs.values()))
    layers = [node for node in graph.nodes.values() if node.kind in WEIGHT_INPUTS and node.name in fed]
    earlier = {node.name for node in graph.upstream(tensor for layer in layers for tensor in layer.inputs)}
    return [layer.name for layer in layers if layer.name not in earlier]


def _without_training(path: Path) -> Graph:
    _, graph = read_meta_graph(path)
    graph.flatten()
    fed = {tensor: each.name for node in graph.nodes.values() for tensor, each in fed_outputs(graph, node).items()}
    savers = [node for node in graph.nodes.values() if node.kind.startswith(("Save", "Restore")) and node.inputs]
    file_names = {node.name for node in graph.upstream(saver.inputs[0] for saver in savers)}
    sources = set(map(node_name, fed)) - file_names
    training = graph.downstream(name for name in graph.nodes if GRADIENT_SCOPE.search(name))
    forward = graph.downstream(sources) - training
    ends = [
        name
        for name, node in graph.nodes.items()
        if name in forward and (name in sources or not SIDE_EFFECT.search(node.kind))
    ]
    graph.nodes = {node.name: node for node in graph.upstream(ends)}
    # The placeholders that only fill a queue are no inputs of the model.
    consumers = graph.consumers()
    graph.inputs = {name: tensor for tensor, name in fed.items() if consumers.get(node_name(tensor))}
    return graph
