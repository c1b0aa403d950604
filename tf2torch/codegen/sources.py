"""Choose the graph to translate: the layers that a config lists, or else those found among the ops."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from tf2torch.checkpoint import Checkpoint, SourceKind
from tf2torch.codegen.translate import translate
from tf2torch.codegen.translation import Translation
from tf2torch.common.errors import SourceError, Tf2TorchError
from tf2torch.common.recording_options import RecordingOptions
from tf2torch.common.text import some
from tf2torch.frontends.tensorflow.state import state_updates
from tf2torch.graph import Function, Graph, Layer, Node
from tf2torch.graph.op_table import ASSIGNS
from tf2torch.graph.patterns import lift
from tf2torch.importers.dispatch import config_graph, layer_graph, op_graph
from tf2torch.importers.tensorflow.examples import FEATURES_NOTE, behind_features
from tf2torch.importers.tensorflow.graph_def import infer_types
from tf2torch.importers.tensorflow.program import Grid, Program
from tf2torch.readers.keras_metadata import dropout_layers

_OF_TRAINING = re.compile(r"trainable|\w+_(regularizer|constraint)")


def translation_of(checkpoint: Checkpoint, options: RecordingOptions) -> Translation:
    """The ops hold the maths of any layer, and a config more of how the model trains."""
    listed, kind = config_graph(checkpoint, options), checkpoint.source_kind
    if kind is SourceKind.TFLITE and options.tf_model is None:
        return _with_notes(layer_graph(checkpoint, options), checkpoint)
    is_saved_model = kind is SourceKind.SAVED_MODEL and find_spec("tensorflow") is not None
    ops = op_graph(checkpoint, options) if listed is None or is_saved_model else None
    # A signature with other names may also compute something else than the Keras model does.
    if listed and (ops is None or ({*listed.inputs}, {*listed.outputs}) == ({*ops.inputs}, {*ops.outputs})):
        translation = _with_notes(listed, checkpoint)
        if not (translation.problems or translation.unfinished):
            return translation
        if not (is_saved_model or options.allow_code):
            return _traced_functions(translation, listed, checkpoint, options) or translation
    ops = ops or op_graph(checkpoint, options)
    assert isinstance(ops, Program)
    _restore_dropout(ops, dropout_layers(checkpoint.local) if is_saved_model else {})
    return _from_ops(ops, checkpoint, options, listed or _listed(checkpoint))


def _traced_functions(
    failed: Translation, listed: Graph, checkpoint: Checkpoint, options: RecordingOptions
) -> Translation | None:
    """A function of TensorFlow or Keras that has no converter may be made of ops that have one."""
    if failed.unfinished or not all(problem.kind.startswith(("tf.", "ops.")) for problem in failed.problems):
        return None
    with suppress(Tf2TorchError):
        ops = op_graph(checkpoint, options)
        assert isinstance(ops, Program)
        _restore_dropout(ops, {})
        traced = _from_ops(ops, checkpoint, options, listed)
        return None if traced.problems else traced
    return None


def _listed(checkpoint: Checkpoint) -> Graph | None:
    with suppress(SourceError):
        return config_graph(checkpoint, RecordingOptions())
    return None


def _as_configured(graph: Graph, listed: Graph | None) -> Graph:
    """Give the layers that were found among the ops what only a config says of their training."""
    layers = (node for node in (listed.nodes.values() if listed else ()) if isinstance(node, Layer))
    owners = {tensor: layer.attrs for layer in layers for tensor in layer.weights.values()}
    for node in graph.nodes.values():
        held = node.weights.values() if isinstance(node, Layer) else [node.weight]
        settings = next((owners[tensor] for tensor in held if tensor in owners), {})
        taken = {key: value for key, value in settings.items() if _OF_TRAINING.fullmatch(key)}
        if node.kind == "BatchNormalization" and "momentum" in settings:
            taken["momentum"] = settings["momentum"]
        node.attrs = {**node.attrs, **taken}
    return graph


def _lifted_with_state(program: Program) -> Graph:
    """What a call leaves for the next one counts as outputs while the layers are found."""
    outputs = list(program.outputs)
    updates = [update for update in state_updates(program, [*program.inputs.values()])[0] if update.kind in ASSIGNS]
    if not updates:
        return lift(program)
    infer_types(program)
    for at, update in enumerate(updates):
        update.variable.weight = None
        program.outputs |= {f"#{at}": f"{update.variable.name}:0", f"#{at} value": update.value}
    lifted = lift(program)
    graph = Function(lifted.nodes, lifted.inputs, {name: lifted.outputs[name] for name in outputs}, lifted.functions)
    graph.notes = lifted.notes
    for at in range(len(updates)):
        operands = [lifted.outputs[f"#{at}"], lifted.outputs[f"#{at} value"]]
        graph.effects.append(graph.add(Node("update", "AssignVariableOp", operands)).name)
    return graph


def _from_ops(ops: Program, checkpoint: Checkpoint, options: RecordingOptions, listed: Graph | None) -> Translation:
    """Where a model parses tf.Example and some of its features cannot be translated, start behind those."""
    lifted = _lifted_with_state(ops.copy() if FEATURES_NOTE in ops.notes else ops)
    translation = _with_notes(_as_configured(lifted, listed), checkpoint)
    if listed is None:
        translation.notes.append("The source is a graph for inference, which may not show dropout or frozen layers.")
    if not translation.problems or FEATURES_NOTE not in ops.notes or options.input_tensors or options.input_shape:
        return translation
    if not (fed := behind_features(ops, {problem.name for problem in translation.problems})):
        return translation
    rest = _with_notes(lift(op_graph(checkpoint, replace(options, input_tensors=fed))), checkpoint)
    kinds = some(dict.fromkeys(problem.kind for problem in translation.problems))
    rest.notes.append(
        f"Features made by {kinds} cannot be translated. Compute them yourself, and pass {some(fed, 24)}."
    )
    rest.fed_tensors = fed
    return translation if rest.problems else rest


def _is_from_config(graph: Graph) -> bool:
    return any(isinstance(node, Layer) and node.version > (0, 0) for node in graph.nodes.values())


def _restore_dropout(program: Program, stored: dict[str, tuple[str, dict[str, Any]]]) -> None:
    """In a SavedModel, Keras 2 leaves an Identity in the layer's scope, and has its class and config `stored`."""
    for node in list(program.nodes.values()):
        scope, _, last = node.name.rpartition("/")
        by_scope = stored.get(scope) or stored.get(scope.rpartition("/")[2])
        found = program.dropouts.get(node.name) or (by_scope if last == "Identity" else None)
        if node.kind == "Identity" and found and found[1].get("rate"):
            kind, config = found
            attrs = {key: config[key] for key in ("rate", "noise_shape", "data_format") if config.get(key)}
            program.nodes[node.name] = Layer(node.name, kind, node.inputs, attrs, [], node.types, origin=config["name"])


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
    return translation
