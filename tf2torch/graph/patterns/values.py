"""Work out constants and shape arithmetic with NumPy.

Arithmetic on free dimensions is judged by what it gives for several trial sizes, small and large, since each version
of each library spells it differently.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache
from itertools import zip_longest
from math import prod
from random import Random
from typing import Any

import numpy as np

from tf2torch.checkpoint import Tensor
from tf2torch.common import boxes
from tf2torch.common.dtypes import DTYPES, Array, DType
from tf2torch.graph.core import Graph, Layer, Node, TensorType, index_of
from tf2torch.graph.op_table import CONSTANT, KEEPS_BATCH, KEEPS_SHAPE, WHILE

MAX_SIZE = 4096  # numbers in a value that is worked out
FROM_VARIABLE = "_from_variable"  # marks a Const that was a variable. TensorFlow ignores such attributes
_MAX_DEPTH = 60
_TRIAL_SIZES = [(1, 2), (2, 9), (10, 99), (10, 99), (10, 99), (100, 999), (1000, 9999), (10**6, 10**7)]
TRIALS = range(len(_TRIAL_SIZES))
_INDICES = ("int32", "int64")
_SHAPE_OPERAND = {"Fill": 0, "BroadcastTo": 1, "Conv2DBackpropInput": 0, "Conv3DBackpropInputV2": 0}
_LAYERS_THAT_KEEP_SHAPE = (
    "Activation", "LeakyReLU", "PReLU", "Dropout", "BatchNormalization", "LayerNormalization", "GroupNormalization",
    "RMSNormalization", "UnitNormalization",
)  # fmt: skip
Size = int | str  # a free dimension is named after the first tensor that has it
Attrs = Mapping[str, Any]


def op_kind(node: Node) -> str:
    """A layer has none, although a class such as Conv2D is named like an op."""
    return "" if isinstance(node, Layer) else node.kind


def integers(values: Array) -> list[int]:
    return [int(value) for value in values.reshape(-1)]


def slice_index(attrs: Attrs, begin: Array, end: Array, strides: Array) -> tuple[Any, ...]:
    """The NumPy index that a StridedSlice stands for."""
    index: list[Any] = []
    for axis, (start, stop, step) in enumerate(zip(integers(begin), integers(end), integers(strides), strict=True)):
        flags = {name.removesuffix("_mask") for name in attrs if name.endswith("_mask") and attrs[name] >> axis & 1}
        if "ellipsis" in flags:
            index.append(...)
        elif "new_axis" in flags:
            index.append(None)
        elif "shrink_axis" in flags:
            index.append(start)
        else:
            index.append(slice(None if "begin" in flags else start, None if "end" in flags else stop, step))
    return tuple(index)


def _small(shape: Any) -> list[int]:
    if prod(sizes := integers(np.asarray(shape))) > MAX_SIZE:
        raise ValueError("too large to work out")
    return sizes


def _slice(_: Attrs, x: Array, begin: Array, size: Array) -> Any:
    return x[tuple(slice(at, None if n < 0 else at + n) for at, n in zip(integers(begin), integers(size), strict=True))]


def _gather(attrs: Attrs, x: Array, indices: Array, axis: Any = 0) -> Any:
    return None if attrs.get("batch_dims") else np.take(x, indices.astype(int), int(axis))


def _cast(attrs: Attrs, x: Array) -> Any:
    if x.dtype == object and None in x.flat:
        return x if attrs["DstT"].name in _INDICES else None
    return x.astype(attrs["DstT"].numpy)


def _elementwise(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda _, *operands: function(*operands)


# Each takes the op's attributes and its operands. Arrays of objects stand for numbers that are not known yet.
NUMPY_OPS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("Add", "AddV2"), _elementwise(np.add)),
    "Sub": _elementwise(np.subtract),
    "Mul": _elementwise(np.multiply),
    "Neg": _elementwise(np.negative),
    "RealDiv": _elementwise(np.divide),
    "FloorDiv": _elementwise(np.floor_divide),
    "FloorMod": _elementwise(np.mod),
    "Maximum": _elementwise(np.maximum),
    "Minimum": _elementwise(np.minimum),
    "Sqrt": _elementwise(np.sqrt),
    "Rsqrt": lambda _, x: 1 / np.sqrt(x),
    "Identity": lambda _, x: x,
    "Cast": _cast,
    "StridedSlice": lambda a, x, *bounds: x[slice_index(a, *bounds)],
    "Slice": _slice,
    **dict.fromkeys(("Gather", "GatherV2"), _gather),
    "Pack": lambda a, *parts: np.stack(parts, a.get("axis", 0)),
    "Unpack": lambda a, x: np.moveaxis(x, a.get("axis", 0), 0),
    "ConcatV2": lambda _, *parts: np.concatenate(parts[:-1], int(parts[-1])),
    "Reshape": lambda _, x, shape: x.reshape(integers(shape)),
    "ExpandDims": lambda _, x, axis: np.expand_dims(x, integers(axis)),
    "Squeeze": lambda a, x: x.squeeze(tuple(a.get("squeeze_dims", ())) or None),
    "Transpose": lambda _, x, order: x.transpose(integers(order)),
    "Prod": lambda a, x, axes: x.prod(tuple(integers(axes)), keepdims=a.get("keep_dims", False)),
    "Fill": lambda _, shape, value: np.full(_small(shape), value),
    "Range": lambda _, a, b, step: np.arange(_small(-((a - b) // step))[0]) * step + a if a.dtype == object else None,
}


def stored(path: str, values: Array, dtype: DType) -> Tensor:
    return Tensor(path, values.shape, dtype, _InMemory(values), role="other")


class _InMemory:
    """The storage of a value that was worked out."""

    def __init__(self, values: Array) -> None:
        self._values = values

    def read(self, box: boxes.Box, out: Array) -> None:
        out[...] = self._values[boxes.index(box)]

    def verify(self) -> None:
        """It has no checksum."""


class Values:
    """What is known of a graph's tensors without running it. Weights count as unknown, since training changes them."""

    def __init__(self, graph: Graph, outer: Values | None = None) -> None:
        """The body of a loop shares the names of free dimensions with the `outer` graph."""
        self.graph = graph
        self._values: dict[tuple[str, int | None], Array | None] = {}
        self._sizes: dict[str, tuple[Size, ...] | None] = outer._sizes if outer else {}

    def learn_sizes(self, node: Node) -> None:
        """Name the free dimensions of its outputs. Its inputs must have had their turn."""
        for tensor, (_, shape) in zip(node.outputs, node.types, strict=True):
            inherited = self._inherited(node) if index_of(tensor) == 0 else {}
            if shape is not None:
                self._sizes[tensor] = tuple(
                    inherited.get(axis, f"{tensor}[{axis}]") if size is None else size
                    for axis, size in enumerate(shape)
                )

    def _inherited(self, node: Node) -> dict[int, Size]:
        kind = op_kind(node)
        if isinstance(node, Layer):
            return {} if node.is_custom or not node.inputs else self._of_layer(node)
        if kind in _SHAPE_OPERAND:
            shapes = [self.integers(node.inputs[_SHAPE_OPERAND[kind]], trial) or [] for trial in TRIALS]
            is_whole = len(shapes[0]) == self.rank(f"{node.name}:0")
            lengths = dict(enumerate(zip(*shapes, strict=False))) if is_whole else {}
            return {axis: tried[0] for axis, tried in lengths.items() if min(tried) == max(tried)}
        if kind in ("TensorListStack", "TensorArrayGatherV3"):
            length = self.integers(places) if (places := self._places(node)) else None
            return {0: length[0]} if length else {}
        sizes = list(self.sizes(node.inputs[0]) or ()) if node.inputs else []
        if not sizes:
            return {}
        if kind in KEEPS_SHAPE or kind == "Identity":
            return dict(enumerate(sizes))
        if kind in ("Add", "AddV2", "Sub", "Mul", "RealDiv") and (others := self.sizes(node.inputs[1])) is not None:
            pairs = list(zip_longest(sizes[::-1], others[::-1], fillvalue=1))[::-1]
            return {axis: b if a == 1 else a for axis, (a, b) in enumerate(pairs) if a == b or 1 in (a, b)}
        if kind == "Transpose" and (order := self.integers(node.inputs[1])):
            return {axis: sizes[source] for axis, source in enumerate(order)}
        if kind == "ExpandDims" and (axes := self.integers(node.inputs[1])):
            sizes.insert(axes[0] % (len(sizes) + 1), 1)
            return dict(enumerate(sizes))
        if kind == "Squeeze" and (axes := [axis % len(sizes) for axis in node.attrs.get("squeeze_dims", ())]):
            return dict(enumerate(size for axis, size in enumerate(sizes) if axis not in axes))
        if kind == "Reshape":  # TensorFlow's own inference gives up on a -1 beside a free dimension
            before = [self.shape(node.inputs[0], trial) for trial in TRIALS]
            after = [self.reshaped(f"{node.name}:0", trial, prod(shape)) for trial, shape in enumerate(before)]
            known = dict(zip(zip(*before, strict=True), sizes, strict=True))
            lengths = dict(enumerate(zip(*after, strict=False)))
            fixed: dict[int, Size] = {axis: tried[0] for axis, tried in lengths.items() if min(tried) == max(tried) > 0}
            return fixed | {axis: known[tried] for axis, tried in lengths.items() if tried in known}
        return {0: sizes[0]} if kind in KEEPS_BATCH else {}

    def _places(self, stack: Node) -> str:
        """The tensor that gave its length to the list that this op stacks, if the list cannot have grown."""
        producer = self.graph.producer
        if stack.kind == "TensorArrayGatherV3":
            array, order = producer(stack.inputs[0]), producer(stack.inputs[1])
            if array.kind != "TensorArrayV3" or array.attrs.get("dynamic_size") or order.kind != "Range":
                return ""
            start, size, step = order.inputs
            is_whole = producer(size).kind == "TensorArraySizeV3" and producer(size).inputs[0] == stack.inputs[0]
            return array.inputs[0] if is_whole and (self.integers(start), self.integers(step)) == ([0], [1]) else ""
        initial = _list_before_loop(self.graph, _behind_identities(self.graph, stack.inputs[0]))
        return initial.inputs[1] if initial and initial.kind == "TensorListReserve" else ""

    def _of_layer(self, node: Layer) -> dict[int, Size]:
        """A TFLite file does not know all the sizes that its layers' settings fix."""
        sizes, attrs = dict(enumerate(self.sizes(node.inputs[0]) or ())), node.attrs
        if node.kind in _LAYERS_THAT_KEEP_SHAPE:
            return sizes
        if node.kind == "Dense" and sizes:
            return {**sizes, len(sizes) - 1: attrs["units"]}
        window = attrs.get("kernel_size") or attrs.get("pool_size")
        if not window or len(sizes) != len(window) + 2:
            return {}
        found = {0: sizes[0]}
        first = 2 if attrs["data_format"] == "channels_first" else 1
        rates = attrs.get("dilation_rate", [1] * len(window))
        for axis, (length, stride, rate) in enumerate(zip(window, attrs["strides"], rates, strict=True), first):
            size, lost = sizes[axis], (length - 1) * rate if attrs["padding"] == "valid" else 0
            if isinstance(size, int) and stride > 0 and "Transpose" not in node.kind:
                found[axis] = -((lost - size) // stride)
            elif (stride, lost) == (1, 0):
                found[axis] = size
        return found

    def state_sizes(self) -> None:
        """Write the sizes that were learnt into the types of the graph's nodes."""
        for node in self.graph.nodes.values():
            node.types = [self.type_of(tensor) for tensor in node.outputs]

    def carry_sizes(self, aliases: Mapping[str, str]) -> None:
        """Let each alias keep the names that were given to the dimensions of the tensor that it replaces."""
        for tensor, alias in aliases.items():
            if (old := self.sizes(tensor)) and (new := self.sizes(alias)):
                self._sizes[alias] = tuple(b if isinstance(b, int) else a for a, b in zip(old, new, strict=False))

    def sizes(self, tensor: str) -> tuple[Size, ...] | None:
        if tensor not in self._sizes and (shape := self.graph.type_of(tensor).shape) is not None:
            return tuple(f"{tensor}[{axis}]" if size is None else size for axis, size in enumerate(shape))
        return self._sizes.get(tensor)

    def type_of(self, tensor: str) -> TensorType:
        """With the sizes that TensorFlow could not infer, but that the shape arithmetic shows."""
        stated, sizes = self.graph.type_of(tensor), self.sizes(tensor)
        return stated._replace(shape=tuple(n if isinstance(n, int) else None for n in sizes)) if sizes else stated

    def rank(self, tensor: str) -> int:
        """0 if it is unknown."""
        return len(self.sizes(tensor) or ())

    def shape(self, tensor: str, trial: int) -> list[int]:
        """Its shape in this trial, which is empty if its rank is unknown."""
        return [_trial_size(size, trial) if isinstance(size, str) else size for size in self.sizes(tensor) or ()]

    def integers(self, tensor: str, trial: int | None = None) -> list[int] | None:
        values = self.constant(tensor, trial)
        return integers(values) if values is not None and values.dtype == object else None

    def scalar(self, tensor: str) -> float | None:
        """Also of a lone number that a frozen graph lists among its weights, as it may list GELU's 0.7071."""
        node, values = self.graph.producer(tensor), self.constant(tensor)
        if node.kind in CONSTANT and node.weight and not node.weight.shape and not node.attrs.get(FROM_VARIABLE):
            values = node.weight.read()
        if values is None or values.size != 1 or values.ndim > 1:
            return None
        return float(str(values.reshape(-1)[0]))  # the shortest spelling, so that 0.001 stays 0.001

    def constant(self, tensor: str, trial: int | None = None) -> Array | None:
        """Its value, if all of it is known. Indices and sizes are Python's integers, which cannot overflow."""
        values = self._value(tensor, trial, _MAX_DEPTH)
        return None if values is None or (values.dtype == object and None in values.flat) else values

    def _value(self, tensor: str, trial: int | None, depth: int) -> Array | None:
        """Outside a trial, a free dimension is None. It can be moved about, but arithmetic on it fails."""
        if (tensor, trial) not in self._values and depth:
            try:
                with np.errstate(all="raise"):
                    self._values[tensor, trial] = self._evaluate(tensor, trial, depth - 1)
            except (TypeError, ValueError, LookupError, ArithmeticError):
                self._values[tensor, trial] = None
        return self._values.get((tensor, trial))

    def _evaluate(self, tensor: str, trial: int | None, depth: int) -> Array | None:
        node = self.graph.producer(tensor)
        kind, dtype = op_kind(node), DTYPES.get(self.graph.type_of(tensor).dtype)
        if dtype is None or not (dtype.kind == "float" or dtype.name in _INDICES):
            return None
        if kind in CONSTANT and trial is not None:  # it is read once for all trials
            return self._value(tensor, None, depth + 1)
        result: Any = None
        if kind in CONSTANT and node.value and not node.weight and node.value.size <= MAX_SIZE:
            result = node.value.read()
        elif kind in ("Shape", "Size", "Rank") and (sizes := self.sizes(node.inputs[0])) is not None:
            known: list[Any] = [None if isinstance(size, str) else size for size in sizes]
            shape = known if trial is None else self.shape(node.inputs[0], trial)
            result = shape if kind == "Shape" else prod(shape) if kind == "Size" else len(shape)
        elif kind in NUMPY_OPS:
            operands = []
            for source in node.inputs:
                if (operand := self._value(source, trial, depth)) is None:
                    return None
                operands.append(operand)
            result = NUMPY_OPS[kind](node.attrs, *operands)
            if kind == "Unpack":
                result = result[index_of(tensor)]
        if result is None or np.size(result) > MAX_SIZE:
            return None
        return np.asarray(result).astype(object if dtype.name in _INDICES else dtype.numpy)

    def reshaped(self, tensor: str, trial: int, size: int) -> list[int]:
        """The shape that a Reshape gives to so many numbers, which is empty if it is unknown."""
        shape = self.integers(self.graph.producer(tensor).inputs[1], trial) or []
        rest = -prod(shape)
        return [size // rest if length == -1 and rest > 0 else length for length in shape]

    def reshapes(self, tensor: str, source: str, wanted: Callable[[list[int]], list[int]]) -> bool:
        """Whether a Reshape always gives the shape that `wanted` makes of the source's."""
        targets = [wanted(self.shape(source, trial)) for trial in TRIALS] if self.rank(source) else []
        return bool(targets) and all(self.reshaped(tensor, at, prod(s)) == s for at, s in enumerate(targets))


def _list_before_loop(graph: Graph, result: str) -> Node | None:
    """The op that made the list that a loop gives out, if the loop only sets the list's items."""
    end, place = graph.producer(result), index_of(result)
    if op_kind(end) in WHILE and (body := graph.functions.get(end.attrs["body"].name)):
        inside: Graph = body
        initial, before, after = end.inputs[place], [*body.inputs.values()][place], [*body.outputs.values()][place]
    elif end.kind == "Exit" and (switch := graph.producer(end.inputs[0])).kind == "Switch":
        sources = [graph.producer(tensor) for tensor in graph.producer(switch.inputs[0]).inputs]
        if [source.kind for source in sources] != ["Enter", "NextIteration"]:
            return None
        inside, initial, before, after = graph, sources[0].inputs[0], f"{switch.name}:1", sources[1].inputs[0]
    else:
        return None
    write = inside.producer(_behind_identities(inside, after))
    if write.kind != "TensorListSetItem" or write.attrs.get("resize_if_index_out_of_bounds"):
        return None
    is_same_list = _behind_identities(inside, write.inputs[0]) == before
    return graph.producer(_behind_identities(graph, initial)) if is_same_list else None


def _behind_identities(graph: Graph, tensor: str) -> str:
    for _ in graph.nodes:
        if graph.producer(tensor).kind != "Identity":
            break
        tensor = graph.producer(tensor).inputs[0]
    return tensor


@cache
def _trial_size(name: str, trial: int) -> int:
    return Random(f"{name}{trial}").randint(*_TRIAL_SIZES[trial])
