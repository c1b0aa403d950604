"""Read the user's inputs, and check them against the model's signature."""

import os
from collections.abc import Mapping
from numbers import Integral
from typing import Any, TypeVar

import numpy as np

from tf2torch.common.dtypes import Array
from tf2torch.common.errors import Tf2TorchError
from tf2torch.common.text import count, some
from tf2torch.graph import PartialShape
from tf2torch.importers.tensorflow.program import Input
from tf2torch.importers.tensorflow.runtime import tensorflow

Given = dict[str, Array] | list[Array]
_T = TypeVar("_T")


def read_inputs(inputs: Any) -> Given:
    if isinstance(inputs, str | os.PathLike):
        inputs = _load(os.path.expanduser(inputs))
    if isinstance(inputs, Mapping):
        return {str(name): _array(value) for name, value in inputs.items()}
    return [_array(value) for value in (inputs if isinstance(inputs, list | tuple) else [inputs])]


def read_shapes(input_shape: Any) -> list[tuple[int, ...]]:
    try:
        shapes = [input_shape] if all(isinstance(size, Integral) for size in input_shape) else input_shape
        if all(isinstance(size, Integral) and int(size) > 0 for shape in shapes for size in shape):
            return [tuple(map(int, shape)) for shape in shapes]
    except TypeError:
        pass
    raise Tf2TorchError(f"{input_shape!r} is not a shape or a list of shapes. Write one such as (1, 64, 64, 3).")


def fit_arrays(given: Given, signature: list[Input] | None) -> tuple[list[Input], list[Array]]:
    if signature is None:
        named = given if isinstance(given, dict) else dict(zip(_default_names(len(given)), given, strict=True))
        signature = [Input(name, array.dtype.name.replace("float64", "float32"), None) for name, array in named.items()]
    arrays = _by_name(given, signature) if isinstance(given, dict) else _one_each(given, signature, "array")
    pairs = list(zip(signature, arrays, strict=True))
    return [_with_shape(wanted, array.shape) for wanted, array in pairs], [_cast(*pair) for pair in pairs]


def fit_shapes(shapes: list[tuple[int, ...]], signature: list[Input] | None) -> list[Input]:
    if signature is None:
        signature = [Input(name, "float32", None) for name in _default_names(len(shapes))]
    if len(shapes) == 1 and all(_fits(wanted.shape, shapes[0]) for wanted in signature):
        shapes = shapes * len(signature)  # ids, mask and segments
    return [_with_shape(*pair) for pair in zip(signature, _one_each(shapes, signature, "shape"), strict=True)]


def shape_text(shape: PartialShape | None) -> str:
    return "any shape" if shape is None else f"({', '.join('?' if size is None else str(size) for size in shape)})"


def describe(signature: list[Input]) -> str:
    return some((f"{wanted.name} {shape_text(wanted.shape)}" for wanted in signature), 12)


def _default_names(number: int) -> list[str]:
    return ["input"] if number == 1 else [f"input_{at}" for at in range(number)]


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
        if array.dtype.kind in "biufc" or array.dtype.name == "bfloat16":
            return array
    except (ValueError, TypeError):
        pass
    raise Tf2TorchError(f"An input must be an array of numbers, which this {type(value).__name__} is not.")


def _by_name(given: dict[str, Array], signature: list[Input]) -> list[Array]:
    named = {name.removesuffix(":0"): array for name, array in given.items()}
    if len(named) == len(signature) == 1:
        return list(named.values())
    if named.keys() != {wanted.name.removesuffix(":0") for wanted in signature}:
        raise Tf2TorchError(f"The inputs are named {some(given, 12)}, but the model takes {describe(signature)}.")
    return [named[wanted.name.removesuffix(":0")] for wanted in signature]


def _one_each(given: list[_T], signature: list[Input], noun: str) -> list[_T]:
    if len(given) != len(signature):
        raise Tf2TorchError(
            f"Got {count(len(given), noun)}, but the model takes {count(len(signature), 'input')}: "
            f"{describe(signature)}. Give one for each, in this order."
        )
    return given


def _fits(wanted: PartialShape | None, shape: tuple[int, ...]) -> bool:
    if wanted is None:
        return True
    return len(wanted) == len(shape) and all(a in (None, b) for a, b in zip(wanted, shape, strict=True))


def _with_shape(wanted: Input, shape: tuple[int, ...]) -> Input:
    if _fits(wanted.shape, shape):
        return wanted._replace(shape=shape)
    hint = ""
    if _fits(wanted.shape, (1, *shape)):
        hint = " Add the batch axis."
    elif len(shape) > 2 and _fits(wanted.shape, (shape[0], *shape[2:], shape[1])):
        hint = " Give it in TensorFlow's layout, with the channels last."
    raise Tf2TorchError(f"The input {wanted.name} must be {shape_text(wanted.shape)}, not {shape_text(shape)}.{hint}")


def _cast(wanted: Input, array: Array) -> Array:
    dtype = tensorflow().as_dtype(wanted.dtype)
    with np.errstate(invalid="ignore"):
        cast: Array = array.astype(dtype.as_numpy_dtype)
    loses_values = (dtype.is_integer or dtype.is_bool) and not np.array_equal(cast, array)
    if loses_values or (array.dtype.kind == "c" and not dtype.is_complex):
        raise Tf2TorchError(f"The input {wanted.name} must be {wanted.dtype}, which cannot hold the values given.")
    return cast
