"""Read the user's inputs, and check them against the model's signature."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from tf2torch.common.dtypes import Array
from tf2torch.common.errors import Tf2TorchError
from tf2torch.common.text import some
from tf2torch.importers.tensorflow.input_shapes import default_names, describe, one_each, with_shape
from tf2torch.importers.tensorflow.program import Input, Model
from tf2torch.importers.tensorflow.runtime import tensorflow

Given = dict[str, Array] | list[Array]
_USUAL = {"float64": "float32", "object": "string"}


def read_inputs(inputs: Any) -> Given:
    if isinstance(inputs, str | os.PathLike):
        inputs = _load(os.path.expanduser(inputs))
    if isinstance(inputs, Mapping):
        return {str(name): _array(value) for name, value in inputs.items()}
    return [_array(value) for value in (inputs if isinstance(inputs, list | tuple) else [inputs])]


def fit_arrays(given: Given, model: Model) -> tuple[list[Input], list[Array]]:
    signature = model.inputs
    if isinstance(given, dict) and signature is not None:
        given = _under_own_names(given, model, {wanted.name.removesuffix(":0") for wanted in signature})
    if signature is None:
        named = given if isinstance(given, dict) else dict(zip(default_names(len(given)), given, strict=True))
        signature = [Input(name, _USUAL.get(array.dtype.name, array.dtype.name), None) for name, array in named.items()]
    arrays = _by_name(given, signature) if isinstance(given, dict) else one_each(given, signature, "array")
    pairs = list(zip(signature, arrays, strict=True))
    return [with_shape(wanted, array.shape) for wanted, array in pairs], [_cast(*pair) for pair in pairs]


def _under_own_names(given: dict[str, Array], model: Model, own: set[str]) -> dict[str, Array]:
    """What was fed to a session or an interpreter names tensors, and also holds the training flags."""
    others = {tensor.removesuffix(":0"): name for tensor, name in model.other_names.items()}
    arrays = {}
    for key, array in given.items():
        name = key.removesuffix(":0")
        name = name if name in own else others.get(name, name)
        if name in own or name not in model.settings:
            if name in arrays:
                raise Tf2TorchError(f"The input {name} is given twice, once as {key}. Leave one out.")
            arrays[name] = array
        elif array.size != model.settings[name].size or not np.allclose(array.ravel(), model.settings[name].ravel()):
            raise Tf2TorchError(
                f"{name} is a setting, and is {model.settings[name]} for inference. Leave it out of the input, or pass "
                f"--input-tensor {name} to feed it."
            )
    return arrays


def _load(path: str) -> Any:
    try:
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        with loaded:
            is_positional = loaded.files == [f"arr_{at}" for at in range(len(loaded.files))]
            return list(loaded.values()) if is_positional else dict(loaded)
    except OSError as error:
        raise Tf2TorchError(f"Cannot read the input {path}: {error.strerror or error}.") from None
    except Exception:  # damage provokes errors of zlib, zipfile, tokenize and more
        raise Tf2TorchError(
            f"{path} is not a .npy or .npz file of plain arrays, or it is damaged. Write it with numpy.save."
        ) from None


def _array(value: Any) -> Array:
    try:
        array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
        if array.dtype.kind in "OSUT" and all(isinstance(item, str | bytes) for item in array.flat):
            texts = [
                item.encode("utf-8", "surrogateescape") if isinstance(item, str) else bytes(item) for item in array.flat
            ]
            return np.array(texts, object).reshape(array.shape)
        if array.dtype.kind in "biufc" or array.dtype.name == "bfloat16":
            return array
    except (ValueError, TypeError):
        pass
    raise Tf2TorchError(
        f"An input must be an array of numbers or of strings, which this {type(value).__name__} is not."
    )


def _by_name(given: dict[str, Array], signature: list[Input]) -> list[Array]:
    named = {name.removesuffix(":0"): array for name, array in given.items()}
    if len(named) == len(signature) == 1:
        return list(named.values())
    if named.keys() != {wanted.name.removesuffix(":0") for wanted in signature}:
        raise Tf2TorchError(f"The inputs are named {some(given, 12)}, but the model takes {describe(signature)}.")
    return [named[wanted.name.removesuffix(":0")] for wanted in signature]


def _cast(wanted: Input, array: Array) -> Array:
    if (wanted.dtype == "string") != (array.dtype == object):
        raise Tf2TorchError(f"The input {wanted.name} must be {wanted.dtype}, which cannot hold the values given.")
    if wanted.grid:
        return wanted.grid.decode(array) if array.dtype.kind in "iu" else wanted.grid.nearest(array)
    dtype = tensorflow().as_dtype(wanted.dtype)
    with np.errstate(invalid="ignore"):
        cast: Array = array.astype(dtype.as_numpy_dtype)
    loses_values = (dtype.is_integer or dtype.is_bool) and not np.array_equal(cast, array)
    if loses_values or (array.dtype.kind == "c" and not dtype.is_complex):
        raise Tf2TorchError(f"The input {wanted.name} must be {wanted.dtype}, which cannot hold the values given.")
    return cast
