"""Choose how a source is run, or say why it cannot be."""

import os
from collections.abc import Callable
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from tf2torch.checkpoint import Checkpoint, SourceKind
from tf2torch.common.errors import NothingToRun, SourceError, Tf2TorchError
from tf2torch.common.recording_options import RecordingOptions
from tf2torch.graph import Graph
from tf2torch.importers import keras
from tf2torch.importers.tensorflow import graph_files, keras_files, live, saved_models
from tf2torch.importers.tensorflow.keras_files import Config
from tf2torch.importers.tensorflow.program import Model
from tf2torch.importers.tensorflow.stock_layers import open_layer_graph
from tf2torch.importers.tensorflow.tfjs_graphs import read_tfjs_graph
from tf2torch.importers.tflite_runner import open_tflite
from tf2torch.readers.keras.architecture import read_architecture

_T = TypeVar("_T")
_PASS_CODE = "Pass --tf-model SPEC (package.module:name or file.py:name) with code that builds the model"


def find_model(
    checkpoint: Checkpoint, options: RecordingOptions, inputs_are_named: bool = False
) -> Callable[[], Model]:
    """What needs no TensorFlow is refused here, before the wait for its import."""
    checkpoint = checkpoint.uncomputed or checkpoint  # the model does that computing itself
    kind, place = checkpoint.source_kind, checkpoint.local
    if options.tf_model_args is not None and options.tf_model is None:
        raise Tf2TorchError("--tf-model-args needs --tf-model.")
    if isinstance(options.tf_model, str | os.PathLike) and os.fspath(options.tf_model).lower().endswith(".json"):
        if options.tf_model_args is not None:
            raise Tf2TorchError("--tf-model-args has no use with a .json file. Leave it out.")
        file = Path(os.path.expanduser(options.tf_model))
        return _from_json(checkpoint, read_architecture(file), file, options)
    if options.tf_model is not None:
        _refuse_unused(options, "a live model")
        return lambda: live.open_live(
            checkpoint, live.build(options.tf_model, options.tf_model_args), inputs_are_named=inputs_are_named
        )
    if kind is SourceKind.SAVED_MODEL:
        return partial(saved_models.open_saved_model, checkpoint, options)
    if kind in keras_files.SUFFIXES and (config := checkpoint.architecture) is not None:
        if "json_file" in config:
            return _or_weights_only(checkpoint, partial(_from_json, checkpoint, config, config["json_file"], options))
        if "class_name" not in config:
            raise SourceError(f"The model's config in {place.name} is corrupt. Save it again, or pass --tf-model.")
        _check_keras(config, checkpoint.location, options)
        return partial(_open_keras, checkpoint, config, partial(keras_files.load, checkpoint, config))
    if kind is SourceKind.FROZEN_GRAPH:
        _refuse_unused(replace(options, outputs=None, input_tensors=None), "a frozen graph")
        return partial(graph_files.open_graph_file, checkpoint, place, options)
    if kind in (SourceKind.TF1_CHECKPOINT, SourceKind.V1_CHECKPOINT) and (meta := meta_graph_of(checkpoint)):
        return partial(graph_files.open_graph_file, checkpoint, meta, options)
    if kind is SourceKind.UNFROZEN_GRAPH:
        raise Tf2TorchError(
            f"{checkpoint.location} is a graph without the values of its variables. "
            "Name the checkpoint that was saved with it, with its .meta file beside it."
        )
    if kind is SourceKind.TFLITE:
        _refuse_unused(replace(options, signature=None), "a TFLite model")
        return partial(open_tflite, checkpoint, options.signature)
    if kind is SourceKind.TFJS_GRAPH:
        return lambda: graph_files.open_meta_graph(checkpoint, *read_tfjs_graph(checkpoint), options)
    if kind is SourceKind.TFJS_LAYERS and (config := checkpoint.architecture) is not None:
        return _from_json(checkpoint, config, checkpoint.location, options)
    if kind.is_torch:
        raise Tf2TorchError(f"{checkpoint.location} holds torch weights. Name the TensorFlow model as the source.")
    raise NothingToRun(
        f"{checkpoint.location} holds weights only, and no model to run. {_PASS_CODE}, or with its .json; "
        "or name a SavedModel, a .keras or full .h5 file, a frozen graph, or a TF1 checkpoint with its .meta file."
    )


def _check_keras(config: Config, label: object, options: RecordingOptions) -> None:
    _refuse_unused(options, "a Keras file")
    if not options.allow_code:
        keras_files.refuse_code(config, label)


def _from_json(checkpoint: Checkpoint, config: Config, file: object, options: RecordingOptions) -> Callable[[], Model]:
    _check_keras(config, file, options)
    return partial(_open_keras, checkpoint, config, partial(keras_files.rebuild, checkpoint, config, file))


def _open_keras(checkpoint: Checkpoint, config: Config, load: Callable[[], Any]) -> Model:
    """Keras comes first, as it owes nothing to our reading of the config. But it cannot read Keras 1 or TF.js."""
    is_keras1 = str(config.get("keras_version"))[:2] in ("0.", "1.")
    if (is_keras1 or checkpoint.source_kind is SourceKind.TFJS_LAYERS) and (graph := _stock_layers(checkpoint, config)):
        return open_layer_graph(graph)
    try:
        model = load()
    except Tf2TorchError:
        if graph := _stock_layers(checkpoint, config):
            return open_layer_graph(graph)
        raise
    opened = live.open_live(checkpoint, model, trusted=False)
    if opened.inputs is None and (graph := _stock_layers(checkpoint, config)):  # Keras failed to build it, silently
        rebuilt = open_layer_graph(graph)
        if all(described.shape is not None for described in rebuilt.inputs or ()):
            return rebuilt
    return opened


def _stock_layers(checkpoint: Checkpoint, config: Config) -> Graph | None:
    """The layer graph, if it has only Keras' own layers, and these take all the weights."""
    described = copy(checkpoint)
    described.architecture = config
    try:
        graph = keras.layer_graph(described)
    except SourceError:
        return None
    if graph is None or graph.notes or any(getattr(node, "is_custom", False) for node in graph.nodes.values()):
        return None
    return graph


def _or_weights_only(checkpoint: Checkpoint, find: Callable[[], Callable[[], Model]]) -> Callable[[], Model]:
    """If the architecture cannot be run, the weights can still do all that they could without it."""

    def or_weights_only(step: Callable[[], _T]) -> _T:
        try:
            return step()
        except Tf2TorchError as error:
            (checkpoint.raw or checkpoint).notes.append(" ".join(str(error).splitlines()))
            raise NothingToRun(str(error)) from error

    return partial(or_weights_only, or_weights_only(find))


def _refuse_unused(options: RecordingOptions, source: str) -> None:
    tensors = {"--input-tensor": options.fed_tensors, "--output-tensor": options.output_tensors}
    for flag, value in (*tensors.items(), ("--signature", options.signature)):
        if value:
            raise Tf2TorchError(f"{flag} has no use with {source}. Leave it out.")


def meta_graph_of(checkpoint: Checkpoint) -> Path | None:
    if checkpoint.source_kind is SourceKind.TF1_CHECKPOINT:
        # A path cannot hold a prefix such as `ck/`, so go by the index.
        file, prefix = checkpoint.files[0], checkpoint.files[0].name.removesuffix(".index")
    else:
        file, prefix = checkpoint.local, checkpoint.local.name
    unsharded = prefix.rsplit("-", 3)[0] if "-of-" in prefix else prefix
    meta = file.with_name(f"{unsharded}.meta")
    return meta if meta.is_file() else None
