"""Choose the importer for a source. TensorFlow is imported only for the sources that need it."""

from __future__ import annotations

import os
from copy import copy
from dataclasses import replace
from pathlib import Path

from tf2torch.checkpoint import Checkpoint, SourceKind
from tf2torch.common.errors import SourceError, Tf2TorchError, UnknownOutputError
from tf2torch.common.recording_options import RecordingOptions
from tf2torch.common.text import some
from tf2torch.graph import Dims, Graph, PartialShape
from tf2torch.graph.control_flow import inline_constant_branches

_DEFAULTS = RecordingOptions()


def op_graph(checkpoint: Checkpoint, options: RecordingOptions = _DEFAULTS) -> Graph:
    """The ops for inference, with every tensor's type. Free dimensions stay free, unless `input_shape` is given."""
    if _is_tflite(checkpoint, options):
        from tf2torch.importers import tflite

        _refuse_unused("a TFLite model", _tensor_flags(options))
        graph = tflite.op_graph(checkpoint, options.signature)
        for name, shape in _given_shapes(graph, options).items():
            placeholder = graph.producer(graph.inputs[name])
            placeholder.attrs = {**placeholder.attrs, "shape": Dims(shape)}
            placeholder.types = [placeholder.types[0]._replace(shape=shape)]
        return graph

    from tf2torch.importers.tensorflow.graph_def import infer_types
    from tf2torch.importers.tensorflow.input_shapes import fit_shapes, read_shapes
    from tf2torch.importers.tensorflow.runtime import quiet_logger
    from tf2torch.importers.tensorflow.sources import find_model

    open_model = find_model(checkpoint, options)
    with quiet_logger():
        model = open_model()
        inputs = fit_shapes(read_shapes(options.input_shape), model.inputs) if options.input_shape else model.inputs
        if inputs is None:
            raise Tf2TorchError("The model does not say what input it takes. Pass --input-shape, such as 1,64,64,3.")
        program = model.build(inputs)
        program.inputs = {described.name: program.inputs[described.name] for described in inputs}
        for described in inputs:
            placeholder = program.producer(program.inputs[described.name])
            placeholder.attrs = {**placeholder.attrs, "shape": Dims(described.shape)}
        inline_constant_branches(program)
        infer_types(program)
    program.notes = program.all_notes()
    if not checkpoint.computations:
        return program

    from tf2torch.graph.computed import fold_computed

    return fold_computed(program, checkpoint)


def layer_graph(checkpoint: Checkpoint, options: RecordingOptions = _DEFAULTS) -> Graph:
    """From the Keras config where there is one, and else from patterns over the ops."""
    if (graph := config_graph(checkpoint, options)) is not None:
        return graph

    from tf2torch.graph.patterns import lift
    from tf2torch.importers import tflite

    graph = op_graph(checkpoint, options)
    if not isinstance(graph, tflite.Subgraph):
        return lift(graph)
    try:
        return lift(tflite.layer_graph(graph))
    except LookupError as error:  # TensorFlow has checked every other graph's operands
        raise SourceError(
            f"{checkpoint.location} has an op that lacks an operand. Fetch or convert it again."
        ) from error


def layers_to_show(checkpoint: Checkpoint, options: RecordingOptions = _DEFAULTS) -> Graph:
    """The layer graph. If a training graph's output cannot be found, it ends at the last layers with weights."""
    try:
        return layer_graph(checkpoint, options)
    except UnknownOutputError:
        from tf2torch.importers.tensorflow.forward_pass import graph_file_of, last_layers

        path = graph_file_of(checkpoint)
        if not path or not (ends := last_layers(path)):
            raise
    graph = layer_graph(checkpoint, replace(options, outputs=ends))
    graph.notes.append(
        f"Cannot tell which tensor is the graph's output, so this stops at its last weights, in {some(ends)}. "
        "Name it with --output-tensor: `tf2torch tree --ops` lists the tensors."
    )
    return graph


def candidate_graph(checkpoint: Checkpoint, options: RecordingOptions = _DEFAULTS) -> Graph:
    """The tensors that a user can choose inputs and outputs from.

    Where a file names no outputs, that is more than the op graph: the guess at its outputs may be wrong, or fail.
    """
    if checkpoint.source_kind is not SourceKind.SAVED_MODEL and (graph := config_graph(checkpoint, options)):
        return graph
    is_chosen = options.tf_model is not None or _chooses_ops(options) or options.input_shape
    if is_chosen or _is_tflite(checkpoint, options):
        return op_graph(checkpoint, options)

    from tf2torch.importers.tensorflow.forward_pass import forward_pass, graph_file_of

    if (path := graph_file_of(checkpoint)) is None:
        return op_graph(checkpoint, options)
    return forward_pass(checkpoint, path)


def _is_tflite(checkpoint: Checkpoint, options: RecordingOptions) -> bool:
    return checkpoint.source_kind is SourceKind.TFLITE and options.tf_model is None


def config_graph(checkpoint: Checkpoint, options: RecordingOptions) -> Graph | None:
    """None if the source has no Keras config that lists its layers, or the options ask for its ops."""
    if isinstance(options.tf_model, str | os.PathLike) and os.fspath(options.tf_model).lower().endswith(".json"):
        from tf2torch.readers.keras.architecture import read_architecture

        checkpoint = copy(checkpoint)
        checkpoint.architecture = read_architecture(Path(os.path.expanduser(options.tf_model)))
    elif options.tf_model is not None or (checkpoint.source_kind is SourceKind.SAVED_MODEL and _chooses_ops(options)):
        return None

    from tf2torch.importers import keras

    if (graph := keras.layer_graph(checkpoint)) is None:
        return None
    _refuse_unused("a Keras file", {**_tensor_flags(options), "--signature": options.signature})
    return keras.layer_graph(checkpoint, _given_shapes(graph, options)) if options.input_shape else graph


def _given_shapes(graph: Graph, options: RecordingOptions) -> dict[str, PartialShape | None]:
    if not options.input_shape:
        return {}

    from tf2torch.importers.tensorflow.input_shapes import fit_shapes, read_shapes
    from tf2torch.importers.tensorflow.program import Input

    declared = [Input(name, graph.type_of(t).dtype, graph.type_of(t).shape) for name, t in graph.inputs.items()]
    return {described.name: described.shape for described in fit_shapes(read_shapes(options.input_shape), declared)}


def _tensor_flags(options: RecordingOptions) -> dict[str, object]:
    return {"--input-tensor": options.input_tensors, "--output-tensor": options.outputs}


def _chooses_ops(options: RecordingOptions) -> bool:
    return bool(options.input_tensors or options.outputs or options.signature)


def _refuse_unused(source: str, values_by_flag: dict[str, object]) -> None:
    for flag, value in values_by_flag.items():
        if value:
            raise Tf2TorchError(f"{flag} has no use with {source}. Leave it out.")
