"""Find the weights that an op graph computes from stored ones before it uses them.

Each library spells the norms differently. So the ops are run on random weights, and the result is compared with each
formula. Random weights show the formula even where the real ones are zeros.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from tf2torch.checkpoint import Checkpoint, Tensor
from tf2torch.checkpoint.computed import Computation
from tf2torch.common.dtypes import DTYPES, Array
from tf2torch.graph.core import Graph, Node, TensorType, node_name
from tf2torch.graph.op_table import CONSTANT, ENTER, KEEPS_VALUES, READS_SHAPE, RESHAPES, Ops
from tf2torch.graph.patterns.values import NUMPY_OPS, integers, stored

_ONLY_MOVES = Ops(KEEPS_VALUES, RESHAPES, ENTER, "StridedSlice Slice Split SplitV Reverse")
_PRODUCT = Ops("MatMul BatchMatMul")
_MAX_ITERATIONS = 5
_MAX_OPS = 400
_MAX_RANGE = 64  # the formulas need ranges only for axes
_TOLERANCE = 1e-5


def _product(attrs: Any, a: Array, b: Array) -> Any:
    a = a.swapaxes(-1, -2) if attrs.get("transpose_a") or attrs.get("adj_x") else a
    return a @ (b.swapaxes(-1, -2) if attrs.get("transpose_b") or attrs.get("adj_y") else b)


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, x, axes: function(x, tuple(integers(axes)), keepdims=a.get("keep_dims", False))


_OPS: dict[str, Callable[..., Any]] = NUMPY_OPS | {
    **dict.fromkeys(("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"), _product),
    **dict.fromkeys(("Div", "DivNoNan"), lambda _, x, y: x / y),
    "Cast": lambda a, x: x.astype("float64" if a["DstT"].kind == "float" else a["DstT"].numpy),
    "Sum": _reduction(np.sum),
    "Mean": _reduction(np.mean),
    "Square": lambda _, x: x * x,
    "Pow": lambda _, x, y: x**y,
    "Abs": lambda _, x: abs(x),
    "Reciprocal": lambda _, x: 1 / x,
    "Einsum": lambda a, *operands: np.einsum(a["equation"], *operands),
    "Shape": lambda _, x: np.array(x.shape),
    "Equal": lambda _, x, y: x == y,
    "Greater": lambda _, x, y: x > y,
    **dict.fromkeys(("Select", "SelectV2"), lambda _, condition, x, y: np.where(condition, x, y)),
    "ZerosLike": lambda _, x: np.zeros_like(x),
    "OnesLike": lambda _, x: np.ones_like(x),
    "Rank": lambda _, x: x.ndim,
    "Size": lambda _, x: x.size,
    "Range": lambda _, start, stop, step: np.array(range(int(start), int(stop), int(step))[:_MAX_RANGE]),
}


def find_computed(graph: Graph, checkpoint: Checkpoint) -> list[Computation]:
    """Only weights that are used in no other way are listed, since folding changes them for every use."""
    return list(dict.fromkeys(_Finder(graph, checkpoint).found.values()))


def fold_computed(graph: Graph, view: Checkpoint) -> Graph:
    """A copy that reads the view's computed weights, in place of the ops that make them."""
    graph, aliases = graph.copy(), {}
    for tensor, how in _Finder(graph, view.uncomputed or view).found.items():
        if how in view.computations and (weight := view.find(how.weight)):
            read = graph.add_constant(weight)
            graph.producer(read).weight = weight
            if (shape := graph.type_of(tensor).shape or weight.shape) != weight.shape:
                sizes = graph.add_constant(stored("shape", np.array(shape, "int32"), DTYPES["int32"]))
                types = [TensorType(weight.dtype.name, shape)]
                read = graph.add(Node("Reshape", "Reshape", [read, sizes], types=types)).outputs[0]
            aliases[tensor] = read
    graph.redirect(aliases)
    graph.prune()
    return graph


class _Finder:
    def __init__(self, graph: Graph, checkpoint: Checkpoint) -> None:
        self._graph, self._checkpoint = graph, checkpoint
        fed = graph.downstream(map(node_name, graph.inputs.values()))
        users = (node for node in graph.nodes.values() if node.name in fed and node.kind not in READS_SHAPE)
        read = [*(tensor for node in users for tensor in node.inputs), *graph.outputs.values()]
        found: dict[str, Computation] = {}
        uses: dict[str, set[Computation | None]] = {}
        for tensor in dict.fromkeys(self._unmoved(tensor) for tensor in read if node_name(tensor) not in fed):
            weights = self._weights_behind(tensor)
            is_computed = weights and graph.producer(tensor).inputs
            if how := (self._lora(tensor) or self._by_values(tensor, weights)) if is_computed else None:
                found[tensor] = how
            for weight in weights:
                uses.setdefault(weight.path, set()).add(how)
        mixed = {how for ways in uses.values() if len(ways) > 1 for how in ways}
        self.found = {tensor: how for tensor, how in found.items() if how not in mixed}

    def _unmoved(self, tensor: str) -> str:
        for _ in self._graph.nodes:
            node = self._graph.producer(tensor)
            if node.kind not in _ONLY_MOVES or not node.inputs or node.kind == "IdentityN":
                break
            tensor = node.inputs[node.kind == "Split"]
        return tensor

    def _weights_behind(self, tensor: str) -> list[Tensor]:
        seen, pending = {node_name(tensor)}, [self._graph.producer(tensor)]
        for node in pending:
            fresh = [] if node.kind in READS_SHAPE else sorted({*map(node_name, node.inputs)} - seen)
            seen.update(fresh)
            pending += map(self._graph.producer, fresh)
        return list({node.weight.path: node.weight for node in pending if node.weight}.values())

    def _spelled(self, *weights: Tensor) -> list[str] | None:
        """None if one of them is not a whole float tensor of the source."""
        own = [self._checkpoint.find(weight.path) for weight in weights]
        sound = [t for t, w in zip(own, weights, strict=True) if t and t.shape == w.shape and t.dtype.kind == "float"]
        return [self._checkpoint.spelling(tensor) for tensor in sound] if len(sound) == len(weights) else None

    def _unshaped(self, tensor: str) -> Node:
        """Keras makes matrices of larger kernels for their product."""
        node = self._graph.source_of(tensor)
        return self._graph.source_of(node.inputs[0]) if node.kind == "Reshape" else node

    def _operands(self, node: Node) -> Iterator[tuple[Node, Node]]:
        if len(node.inputs) == 2:
            first, second = map(self._unshaped, node.inputs)
            yield from ((first, second), (second, first))

    def _lora(self, tensor: str) -> Computation | None:
        """`W + scale * (A @ B)` goes by its ops, since a language model's kernels are too large to try."""
        node = self._graph.producer(tensor)
        for base, update in self._operands(node) if node.kind in ("Add", "AddV2") else ():
            scale = 1.0
            for number, rest in list(self._operands(update)) if update.kind == "Mul" else ():
                if number.kind in CONSTANT and number.value and number.value.size == 1 and not number.weight:
                    scale, update = float(number.value.read().item()), rest
            is_turned = any(update.attrs.get(name) for name in ("transpose_a", "transpose_b", "adj_x", "adj_y"))
            if update.kind not in _PRODUCT or is_turned:
                continue
            weights = [source.weight for source in (base, *map(self._unshaped, update.inputs)) if source.weight]
            if len(weights) == 3 and (paths := self._spelled(*weights)):
                how = Computation(paths[0], tuple(paths[1:]), _rounded(scale * weights[2].shape[0]))
                if not how.misfit(weights[0].shape, [weight.shape for weight in weights[1:]]):
                    return how
        return None

    def _by_values(self, tensor: str, weights: list[Tensor]) -> Computation | None:
        weights = sorted(weights, key=lambda weight: -weight.size)
        shapes = [weight.shape for weight in weights]
        if len(weights) > 2 or (len(weights) == 2 and len(shapes[0]) < 2) or not (paths := self._spelled(*weights)):
            return None
        trials = []
        for seed in range(3 if weights[0].size == 1 else 2):
            random = np.random.default_rng(seed)
            given = [random.normal(size=shape) for shape in shapes]
            result = self._run(tensor, {weight.path: value for weight, value in zip(weights, given, strict=True)})
            if result is None or result.size != weights[0].size:
                return None
            trials.append((given, result.ravel()))
        results = np.concatenate([result for _, result in trials])
        for how in _formulas(paths, len(shapes[0])):
            if not how.misfit(shapes[0], shapes[1:]):
                values = [given[0] * how.factor(*given) if how.parts else given[0] for given, _ in trials]
                if line := _line_through(np.concatenate([value.ravel() for value in values]), results):
                    scale, add = line
                    is_unscaled = how.parts and abs(scale - 1) < 10 * _TOLERANCE  # but for the norm's epsilon
                    how = replace(how, scale=1 if is_unscaled else scale, add=add)
                    return None if how == Computation(how.weight) else how
        return None

    def _run(self, tensor: str, weights: dict[str, Array]) -> Array | None:
        """None if it takes an op that is not known here."""
        values: dict[str, Any] = {}
        nodes = self._graph.upstream([tensor])
        try:
            with np.errstate(all="raise"):
                for node in nodes if len(nodes) <= _MAX_OPS else ():
                    operands = [values.get(source) for source in node.inputs]
                    result: Any
                    if node.weight:
                        result = weights.get(node.weight.path, np.broadcast_to(0.0, node.weight.shape))
                    elif node.kind in CONSTANT and node.value:
                        result = node.value.read()
                        result = result.astype("float64") if node.value.dtype.kind == "float" else result
                    elif node.kind in _OPS and not any(operand is None for operand in operands):
                        result = _OPS[node.kind](node.attrs, *operands)
                    else:
                        result = operands[0] if node.kind in KEEPS_VALUES and operands else None
                    if result is not None and node.kind != "Unpack":
                        values[f"{node.name}:0"] = np.asarray(result)
        except (TypeError, ValueError, LookupError, ArithmeticError):
            return None
        return values.get(tensor)


def _formulas(paths: list[str], rank: int) -> Iterator[Computation]:
    if len(paths) == 1:
        yield Computation(paths[0])
        return
    for axis in range(-1, -rank - 1, -1):
        yield Computation(paths[0], weight_norm=paths[1], axis=axis)
    for iterations in range(1, _MAX_ITERATIONS + 1):
        for vector in ("outputs", "inputs"):
            yield Computation(paths[0], spectral_norm=paths[1], vector=vector, iterations=iterations)


def _line_through(x: Array, y: Array) -> tuple[float, float] | None:
    """The scale and the shift that turn x into y, if there are any."""
    centred = x - x.mean()
    scale = centred @ y / (centred @ centred)
    add = y.mean() - scale * x.mean()
    size = abs(scale) * np.linalg.norm(x)
    if not np.linalg.norm(scale * x + add - y) < _TOLERANCE * size:
        return None
    return _rounded(scale), _rounded(add) if abs(add) > _TOLERANCE * size / prod(x.shape) ** 0.5 else 0


def _rounded(number: float) -> float:
    """The shortest spelling in float32, and a whole number as such."""
    short = float(str(np.float32(number)))
    return round(short) if abs(short - round(short)) < 2e-7 * abs(short) else short
