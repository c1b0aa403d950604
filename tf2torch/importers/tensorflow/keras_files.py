"""Rebuild a Keras model from its config, with the Keras that wrote it."""

import json
import platform
import re
import tempfile
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from tf2torch.checkpoint import Checkpoint, SourceKind
from tf2torch.common.errors import Tf2TorchError
from tf2torch.common.text import some
from tf2torch.importers.keras.defaults import APPLICATION_LAYERS, DROPS_MASKS, defaults_of
from tf2torch.importers.keras.definitions import version_of
from tf2torch.importers.tensorflow.by_path import fill_by_path
from tf2torch.importers.tensorflow.runtime import keras_package, short_message
from tf2torch.readers.keras.config import as_dict

Config = dict[str, Any]
SUFFIXES = {
    SourceKind.KERAS_ARCHIVE: ".keras",
    SourceKind.KERAS_HDF5: ".h5",
    SourceKind.KERAS_WEIGHTS: ".weights.h5",
    SourceKind.SHARDED_KERAS_WEIGHTS: ".weights.json",
}
_FOR_TRAINING = ("_initializer", "_regularizer", "_constraint", "compile_config")
_MOVED_MODULE = re.compile(r"keras\.(engine\..*|layers\.(?!experimental).*)")  # into `src`, with TensorFlow 2.13
_CARRIES_CODE = {"Lambda", "__lambda__", "TFSMLayer", "TorchModuleWrapper", "JaxLayer", "FlaxLayer"}
_KERAS_MODULE = re.compile(r"(tensorflow\.(python\.)?|tf_)?keras(?!.*\.(utils|saving|callbacks|datasets)\b)(\..*)?")
# A TFOpLambda calls any TensorFlow function that the file names, while it is loaded.
_PLAIN_FUNCTION = re.compile(
    r"(compat\.v[12]\.)?((math|nn|linalg|signal|image|dtypes|bitwise|random|__operators__)\.[\w.]+"
    r"|(reduce|space_to|batch_to|depth_to|clip_by|broadcast|gather|reverse|zeros|ones|tensor_scatter|arg)\w*"
    r"|reshape|transpose|concat|stack|unstack|split|squeeze|expand_dims|cast|shape|size|rank|pad|tile|repeat|slice"
    r"|strided_slice|where|one_hot|range|fill|identity|stop_gradient|convert_to_tensor|einsum|tensordot|matmul|norm"
    r"|roll|sort|eye|meshgrid|linspace|sequence_mask|boolean_mask|scatter_nd|ensure_shape|complex)"
)


def refuse_code(config: Config, label: object) -> None:
    if found := list(dict.fromkeys(_code_in(config))):
        raise Tf2TorchError(
            f"Loading {label} would run code that it holds or names: {some(found)}. "
            "Pass --allow-code if you trust the file, or --tf-model SPEC with code that builds the model."
        )


def _entries(config: Config) -> Iterator[tuple[str, Any, dict[str, Any]]]:
    """The class, module and settings of everything that loading would make."""
    pending: list[Any] = [config]
    while pending:
        entry = pending.pop()
        if isinstance(entry, list):
            pending += entry
        elif isinstance(entry, dict):
            pending += [value for key, value in entry.items() if key != "compile_config" or entry is not config]
            yield str(entry.get("class_name")), entry.get("module"), as_dict(entry.get("config"))


def _code_in(config: Config) -> Iterator[str]:
    for kind, module, inner in _entries(config):
        if kind in _CARRIES_CODE:
            yield f"the {kind} layer {inner.get('name', '')}".rstrip() if kind[0] != "_" else "a lambda"
        elif kind in ("TFOpLambda", "SlicingOpLambda") and not _PLAIN_FUNCTION.fullmatch(str(inner.get("function"))):
            yield f"tf.{inner.get('function')}"
        elif module and not _KERAS_MODULE.fullmatch(str(module)) and (module, kind) != ("builtins", "function"):
            yield f"{kind} from the module {module}"


def load(checkpoint: Checkpoint, config: Config) -> Any:
    """Call `refuse_code` first: Keras's safe mode does not cover `.h5` files, so it is not relied on."""
    try:
        with _rebuilding(config, checkpoint.location) as keras, named_as(checkpoint) as path:
            model = keras.models.load_model(path, compile=False, safe_mode=not any(_code_in(config)))
            return _with_bin_edges(_as_saved(model, keras, config))
    except Tf2TorchError:
        return rebuild(checkpoint, config, checkpoint.location)  # Keras no longer reads all that it once wrote


def rebuild(checkpoint: Checkpoint, config: Config, label: object) -> Any:
    """Call `refuse_code` first. Weights in other formats than Keras 3's are left to `link_variables`."""
    with _rebuilding(config, label) as keras:
        model = _as_saved(_deserialize(keras, config), keras, config)
    if checkpoint.source_kind in SUFFIXES.keys() - {SourceKind.KERAS_HDF5} and model.built:
        try:  # Keras's own loader comes first, since it checks the names that our readers give
            with warnings.catch_warnings(), named_as(checkpoint) as path:
                warnings.simplefilter("ignore")
                model.load_weights(path)
        except Exception:
            fill_by_path(model, checkpoint.raw or checkpoint, config)
    return _with_bin_edges(model)


def _with_bin_edges(model: Any) -> Any:
    """tf-keras loads an adapted Discretization's summary of the data, but forgets to take the edges from it."""
    for layer in model._flatten_layers():
        if type(layer).__name__ == "Discretization" and hasattr(layer, "input_bin_boundaries"):
            layer.finalize_state()
    return model


def _as_saved(model: Any, keras: Any, config: Config) -> Any:
    """An earlier Keras 3 trained with masks that today's would drop. And Keras 3 takes names that it cannot trace."""
    version = version_of(config)
    for layer in model._flatten_layers() if version >= (3, 0) else ():
        if isinstance(layer, keras.layers.RNN | keras.layers.Bidirectional | keras.layers.TimeDistributed):
            layer.supports_masking |= version < DROPS_MASKS
        layer.name = re.sub(r"^[^A-Za-z0-9.]|[^A-Za-z0-9_.>-]", ".", layer.name)
    return model


def _deserialize(keras: Any, config: Config) -> Any:
    package, safe_mode = keras.__name__, not any(_code_in(config))
    config = _for_inference(config, package)
    with import_module(f"{package}.src.saving.serialization_lib").SafeModeScope(safe_mode):
        if "module" in config:
            return keras.saving.deserialize_keras_object(config, safe_mode=safe_mode)
        if package == "tf_keras":
            return keras.models.model_from_json(json.dumps(config))
        legacy = import_module("keras.src.legacy.saving.legacy_h5_format")
        with legacy.saving_options.keras_option_scope(use_legacy_config=True):
            return legacy.saving_utils.model_from_config(legacy.json_utils.decode(json.dumps(config)))


def _for_inference(entry: Any, package: str) -> Any:
    """A copy without what only training needs, whose classes Keras has often renamed, and with today's modules."""
    if isinstance(entry, list):
        return [_for_inference(item, package) for item in entry]
    if not isinstance(entry, dict):
        return entry
    kept = {
        key: _for_inference(value, package)
        for key, value in entry.items()
        if not (key.endswith(_FOR_TRAINING) and isinstance(value, dict))
    }
    if package == "tf_keras" and (moved := _MOVED_MODULE.fullmatch(str(kept.get("module")))):
        kept["module"] = f"keras.src.{moved[1]}"
    if isinstance(kept.get("layers"), list):
        _renumber_calls([as_dict(layer) for layer in kept["layers"]])
    return kept


def _renumber_calls(layers: list[dict[str, Any]]) -> None:
    """Keras 3.0 numbers a shared layer's calls across all models, and then refers to one that this model lacks."""
    called_once = [layer.get("name") for layer in layers if len(layer.get("inbound_nodes") or ()) == 1]
    for kind, _, tensor in _entries({"calls": [layer.get("inbound_nodes") for layer in layers]}):
        if kind == "__keras_tensor__" and tensor["keras_history"][0] in called_once:
            tensor["keras_history"][1] = 0


@contextmanager
def _rebuilding(config: Config, label: object) -> Iterator[Any]:
    """Gives the Keras that reads this config, and explains its failures."""
    version = str(config.get("keras_version", ""))
    keras = keras_package("tf_keras" if version[:2] in ("", "0.", "1.", "2.") else "keras")
    try:
        with warnings.catch_warnings(), keras.utils.custom_object_scope(_application_layers(keras, config)):
            warnings.simplefilter("ignore")
            yield keras
    except Exception as error:
        failure = f"{keras.__name__} {keras.__version__} cannot rebuild the model in {label}"
        raise Tf2TorchError(f"{failure}: {_cause(error, config, version)}") from error


def _application_layers(keras: Any, config: Config) -> dict[str, Any]:
    """Keras does not find its own classes for these in an `.h5` file."""
    found = {}
    for kind, _, settings in _entries(config):
        if kind in APPLICATION_LAYERS and settings.keys() >= (defaults_of(kind) or {}).keys():
            found[kind] = getattr(import_module(f"{keras.__name__}.src.applications.{APPLICATION_LAYERS[kind]}"), kind)
    return found


def _cause(error: Exception, config: Config, version: str) -> str:
    if _is_about_bytecode(error):
        names = [str(inner.get("name")) for kind, _, inner in _entries(config) if kind == "Lambda"]
        subject = f"the Lambda layer {some(names[::-1])}" if names else "a lambda in it"
        return (
            f"{subject} is stored as bytecode, which only the version of Python that saved it can read, and this is "
            f"{platform.python_version()}.\nPass --tf-model SPEC with code that builds the model, or load it in "
            "that Python and export a SavedModel."
        )
    if version[:2] in ("0.", "1."):
        return (
            f"Keras {version} wrote it, and only that version's stock layers can be rebuilt.\n"
            "Pass --tf-model SPEC with code that builds the model in today's Keras, or load it in Keras 2.2 and "
            "save it again."
        )
    return f"{short_message(error)}\nIf it has custom layers, pass --tf-model SPEC with code that builds or loads it."


def _is_about_bytecode(error: BaseException | None) -> bool:
    """The type of the error depends on the bytes, so go by where it was raised."""
    while error is not None:
        if any(frame.f_code.co_name == "func_load" for frame, _ in traceback.walk_tb(error.__traceback__)):
            return True
        error = error.__cause__ or error.__context__
    return False


@contextmanager
def named_as(checkpoint: Checkpoint) -> Iterator[str]:
    """Keras tells formats by the file's name, where we go by its content."""
    path, suffix = checkpoint.local, SUFFIXES[checkpoint.source_kind]
    if path.is_dir() or "".join(path.suffixes[-2:]) == suffix:
        yield str(path)
        return
    with tempfile.TemporaryDirectory(prefix="tf2torch-") as folder:
        link = Path(folder, f"model{suffix}")
        link.symlink_to(path.resolve())
        if checkpoint.source_kind is SourceKind.SHARDED_KERAS_WEIGHTS:
            # Keras looks for shards both by the names in the index and by the index's own name.
            for number, shard in enumerate(sorted(checkpoint.files[1:])):
                Path(folder, shard.name).symlink_to(shard.resolve())
                if not (numbered := Path(folder, f"model_{number:05}.weights.h5")).exists():
                    numbered.symlink_to(shard.resolve())
        yield str(link)
