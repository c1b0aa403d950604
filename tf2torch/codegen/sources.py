"""Choose the graph to translate: the layers that a config lists, or else those found among the ops."""

from __future__ import annotations

from importlib.util import find_spec

from tf2torch.checkpoint import Checkpoint, SourceKind
from tf2torch.codegen.translate import translate
from tf2torch.codegen.translation import Translation
from tf2torch.common.recording_options import RecordingOptions
from tf2torch.graph import Graph, Layer
from tf2torch.graph.patterns import lift
from tf2torch.importers.dispatch import config_graph, layer_graph, op_graph
from tf2torch.importers.tensorflow.program import Grid
from tf2torch.readers.keras_metadata import dropout_rates


def translation_of(checkpoint: Checkpoint, options: RecordingOptions) -> Translation:
    """The ops hold the maths of any layer, and a config more of how the model trains."""
    if checkpoint.source_kind is SourceKind.SAVED_MODEL and options.tf_model is None and find_spec("tensorflow"):
        ops, listed = op_graph(checkpoint, options), config_graph(checkpoint, options)
        # A signature with other names may also compute something else than the Keras model does.
        if listed and ({*listed.inputs}, {*listed.outputs}) == ({*ops.inputs}, {*ops.outputs}):
            translation = _with_notes(listed, checkpoint)
            if not (translation.problems or translation.unfinished):
                return translation
        _restore_dropout(ops, dropout_rates(checkpoint.local))
        return _with_notes(lift(ops), checkpoint)
    translation = _with_notes(layer_graph(checkpoint, options), checkpoint)
    if translation.is_from_config and options.allow_code and (translation.problems or translation.unfinished):
        return _with_notes(lift(op_graph(checkpoint, options)), checkpoint)
    return translation


def _is_from_config(graph: Graph) -> bool:
    return any(isinstance(node, Layer) and "trainable" in node.attrs for node in graph.nodes.values())


def _restore_dropout(graph: Graph, rates: dict[str, float]) -> None:
    """Keras 2 leaves an Identity in the layer's scope, and stores the rate beside the graph."""
    for node in list(graph.nodes.values()):
        *_, scope, name = ["", *node.name.split("/")]
        if node.kind == name == "Identity" and scope in rates:
            attrs = {"rate": rates[scope]}
            graph.nodes[node.name] = Layer(node.name, "Dropout", node.inputs, attrs, types=node.types, origin=scope)


def _with_notes(graph: Graph, checkpoint: Checkpoint) -> Translation:
    translation = translate(graph, checkpoint)
    translation.notes[:0] = graph.notes
    translation.is_from_config = _is_from_config(graph)
    if checkpoint.source_kind is SourceKind.TFLITE:
        translation.aliases = {graph.producer(tensor).origin: name for name, tensor in graph.inputs.items()}
    translation.is_quantized = bool(getattr(graph, "roundings", None))
    for side in ("quantized_inputs", "quantized_outputs"):
        for name, (dtype, scales, zeros, _) in getattr(graph, side, {}).items():
            getattr(translation, side)[name] = Grid(dtype, scales[0], zeros[0] if zeros else 0)
    if not translation.is_from_config and not any(node.kind == "Dropout" for node in graph.nodes.values()):
        translation.notes.append("The source is a graph for inference, which shows no dropout or frozen layers.")
    return translation
