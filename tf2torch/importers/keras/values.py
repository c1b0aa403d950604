"""The values in a config: what Keras' encoders made of tuples, slices, arrays and tensors, and their nesting."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from tf2torch.graph import TensorType

Route = tuple[str | int, ...]


@dataclass(frozen=True)
class Reference:
    """One output of one call of a layer in the same model."""

    layer: str
    call: int
    output: int
    stated: TensorType | None = None


@dataclass(frozen=True)
class Constant:
    """An array among the arguments of a call."""

    values: Any
    dtype: str


def decode(value: Any, keep_arrays: bool = False) -> Any:
    """Tuples become lists, and so do arrays unless they are to be kept."""
    if isinstance(value, list):
        return [decode(item, keep_arrays) for item in value]
    if not isinstance(value, dict):
        return value
    marker = value.get("class_name")
    content: Any = value.get("items", value.get("config"))
    if marker in ("__tuple__", "TensorShape", "__bytes__"):
        return decode(content["value"] if isinstance(content, dict) else content, keep_arrays)
    if marker == "__ellipsis__":
        return ...
    if marker == "__slice__":
        return slice(*(decode(content[part], keep_arrays) for part in ("start", "stop", "step")))
    if marker in ("__numpy__", "__tensor__"):
        return Constant(content["value"], content["dtype"]) if keep_arrays else content["value"]
    if marker == "__keras_tensor__" and "keras_history" in content:
        layer, call, output = decode(content["keras_history"])
        shape = decode(content["shape"])
        return Reference(layer, call, output, TensorType(content["dtype"], None if shape is None else tuple(shape)))
    if value.get("type") == "ndarray" and "value" in value:
        return value["value"]
    return {key: decode(item, keep_arrays) for key, item in value.items()}


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, list):
        return [map_leaves(change, item) for item in value]
    if isinstance(value, dict):
        return {key: map_leaves(change, item) for key, item in value.items()}
    if isinstance(value, slice):
        return slice(*map_leaves(change, [value.start, value.stop, value.step]))
    return change(value)


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, value)
    return found


def routes(value: Any, route: Route = ()) -> Iterator[tuple[Route, Any]]:
    """Each leaf with the keys that lead to it. Sorting by route gives the order in which Keras flattens them."""
    if isinstance(value, list | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from routes(item, (*route, key))
    else:
        yield route, value


def flatten(value: Any) -> list[Any]:
    return [leaf for _, leaf in sorted(routes(value), key=lambda pair: pair[0])]


def as_list(value: Any, length: int = 1) -> list[Any]:
    return value if isinstance(value, list) else [value] * length
