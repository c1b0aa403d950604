"""Check the user's shapes against a model's inputs."""

from numbers import Integral
from typing import Any, TypeVar

from tf2torch.common.errors import Tf2TorchError
from tf2torch.common.text import count, some
from tf2torch.graph import PartialShape
from tf2torch.importers.tensorflow.program import Input

_T = TypeVar("_T")


def read_shapes(input_shape: Any) -> list[tuple[int, ...]]:
    try:
        shapes = [input_shape] if all(isinstance(size, Integral) for size in input_shape) else input_shape
        if all(isinstance(size, Integral) and int(size) > 0 for shape in shapes for size in shape):
            return [tuple(map(int, shape)) for shape in shapes]
    except TypeError:
        pass
    raise Tf2TorchError(f"{input_shape!r} is not a shape or a list of shapes. Write one such as (1, 64, 64, 3).")


def fit_shapes(shapes: list[tuple[int, ...]], signature: list[Input] | None) -> list[Input]:
    if signature is None:
        signature = [Input(name, "float32", None) for name in default_names(len(shapes))]
    if len(shapes) == 1 and all(_fits(wanted.shape, shapes[0]) for wanted in signature):
        shapes = shapes * len(signature)  # ids, mask and segments
    return [with_shape(*pair) for pair in zip(signature, one_each(shapes, signature, "shape"), strict=True)]


def shape_text(shape: PartialShape | None) -> str:
    return "any shape" if shape is None else f"({', '.join('?' if size is None else str(size) for size in shape)})"


def describe(signature: list[Input]) -> str:
    return some((f"{wanted.name} {shape_text(wanted.shape)}" for wanted in signature), 12)


def default_names(number: int) -> list[str]:
    return ["input"] if number == 1 else [f"input_{at}" for at in range(number)]


def one_each(given: list[_T], signature: list[Input], noun: str) -> list[_T]:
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


def with_shape(wanted: Input, shape: tuple[int, ...]) -> Input:
    if _fits(wanted.shape, shape):
        return wanted._replace(shape=shape)
    hint = ""
    if _fits(wanted.shape, (1, *shape)):
        hint = " Add the batch axis."
    elif len(shape) > 2 and _fits(wanted.shape, (shape[0], *shape[2:], shape[1])):
        hint = " Give it in TensorFlow's layout, with the channels last."
    raise Tf2TorchError(f"The input {wanted.name} must be {shape_text(wanted.shape)}, not {shape_text(shape)}.{hint}")
