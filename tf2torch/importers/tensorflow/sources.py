"""Choose how a source is run, or say why it cannot be."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from tf2torch.checkpoint import Checkpoint
from tf2torch.common.errors import SourceError, Tf2TorchError
from tf2torch.frontends.trace import NothingToRun
from tf2torch.importers.tensorflow import graph_files, keras_files, live, saved_models
from tf2torch.importers.tensorflow.graph_def import infer_types
from tf2torch.importers.tensorflow.keras_files import Config
from tf2torch.importers.tensorflow.program import Model, Program
from tf2torch.importers.tensorflow.runtime import quiet_logger
from tf2torch.readers.keras.architecture import read_architecture

_T = TypeVar("_T")
_PASS_CODE = "Pass --tf-model SPEC (package.module:name or file.py:name) with code that builds the model"


class Choices(NamedTuple):
    tf_model: Any = None
    tf_model_args: Any = None
    outputs: list[str] = []  # noqa: RUF012
    signature: str | None = None
    allow_code: bool = False
    inputs_are_named: bool = False


def import_program(checkpoint: Checkpoint, choices: Choices) -> Program:
    """The op graph for inference, with every tensor's type, and with the inputs' free dimensions left free."""
    open_model = find_model(checkpoint, choices)
    with quiet_logger():
        model = open_model()
        if model.inputs is None:
            raise Tf2TorchError("The model does not say what input it takes. Pass --input-shape, such as 1,64,64,3.")
        program = model.build(model.inputs)
        program.inputs = {described.name: program.inputs[described.name] for described in model.inputs}
        infer_types(program)
    return program


def find_model(checkpoint: Checkpoint, choices: Choices) -> Callable[[], Model]:
    """What needs no TensorFlow is refused here, before the wait for its import."""
    kind, place = checkpoint.kind, checkpoint.local
    if choices.tf_model_args is not None and choices.tf_model is None:
        raise Tf2TorchError("--tf-model-args needs --tf-model.")
    if isinstance(choices.tf_model, str | os.PathLike) and os.fspath(choices.tf_model).lower().endswith(".json"):
        if choices.tf_model_args is not None:
            raise Tf2TorchError("--tf-model-args has no use with a .json file. Leave it out.")
        file = Path(os.path.expanduser(choices.tf_model))
        return _from_json(checkpoint, read_architecture(file), file, choices)
    if choices.tf_model is not None:
        _refuse_unused(choices, "a live model")
        return lambda: live.open_live(
            checkpoint, live.build(choices.tf_model, choices.tf_model_args), inputs_are_named=choices.inputs_are_named
        )
    if kind == "SavedModel":
        return partial(saved_models.open_saved_model, checkpoint, choices.signature, choices.outputs)
    if kind.startswith("Keras") and (config := checkpoint.architecture) is not None:
        if "json_file" in config:
            return _from_json_beside(checkpoint, config, choices)
        if "class_name" not in config:
            raise SourceError(f"The model's config in {place.name} is corrupt. Save it again, or pass --tf-model.")
        _check_keras(config, checkpoint.location, choices)
        return lambda: live.open_live(checkpoint, keras_files.load(checkpoint, config), trusted=False)
    if kind == "frozen graph":
        _refuse_unused(choices._replace(outputs=[]), "a frozen graph")
        return partial(graph_files.open_graph_file, checkpoint, place, choices.outputs, None)
    if kind in ("TF1 checkpoint", "V1 checkpoint") and (meta := _meta_graph_of(checkpoint)):
        return partial(graph_files.open_graph_file, checkpoint, meta, choices.outputs, choices.signature)
    if kind == "unfrozen graph":
        raise Tf2TorchError(
            f"{checkpoint.location} is a graph without the values of its variables. "
            "Name the checkpoint that was saved with it, with its .meta file beside it."
        )
    if kind.startswith(("TFLite", "TF.js")):
        raise NothingToRun(
            f"{checkpoint.location} is a {kind}, which TensorFlow cannot run op by op. "
            f"Name the SavedModel or Keras file that it was made from. Or: {_PASS_CODE}."
        )
    if kind.startswith(("torch", "safetensors")):
        raise Tf2TorchError(f"{checkpoint.location} holds torch weights. Name the TensorFlow model as the source.")
    raise NothingToRun(
        f"{checkpoint.location} holds weights only, and no model to run. {_PASS_CODE}, or with its .json; "
        "or name a SavedModel, a .keras or full .h5 file, a frozen graph, or a TF1 checkpoint with its .meta file."
    )


def _check_keras(config: Config, label: object, choices: Choices) -> None:
    _refuse_unused(choices, "a Keras file")
    if not choices.allow_code:
        keras_files.refuse_code(config, label)


def _from_json(checkpoint: Checkpoint, config: Config, file: object, choices: Choices) -> Callable[[], Model]:
    _check_keras(config, file, choices)
    return lambda: live.open_live(checkpoint, keras_files.rebuild(checkpoint, config, file), trusted=False)


def _from_json_beside(checkpoint: Checkpoint, config: Config, choices: Choices) -> Callable[[], Model]:
    """If the architecture cannot be run, the weights can still do all that they could without it."""

    def or_weights_only(step: Callable[[], _T]) -> _T:
        try:
            return step()
        except Tf2TorchError as error:
            (checkpoint.raw or checkpoint).notes.append(" ".join(str(error).splitlines()))
            raise NothingToRun(str(error)) from error

    open_model = or_weights_only(lambda: _from_json(checkpoint, config, config["json_file"], choices))
    return partial(or_weights_only, open_model)


def _refuse_unused(choices: Choices, source: str) -> None:
    for flag, value in (("--output-tensor", choices.outputs), ("--signature", choices.signature)):
        if value:
            raise Tf2TorchError(f"{flag} has no use with {source}. Leave it out.")


def _meta_graph_of(checkpoint: Checkpoint) -> Path | None:
    if checkpoint.kind == "TF1 checkpoint":  # a path cannot hold a prefix such as `ck/`, so go by the index
        file, prefix = checkpoint.files[0], checkpoint.files[0].name.removesuffix(".index")
    else:
        file, prefix = checkpoint.local, checkpoint.local.name
    unsharded = prefix.rsplit("-", 3)[0] if "-of-" in prefix else prefix
    meta = file.with_name(f"{unsharded}.meta")
    return meta if meta.is_file() else None
