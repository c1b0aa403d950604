"""Activations, dropout and the layers that merge tensors."""

from collections.abc import Iterator

import numpy as np

from tf2torch.graph.core import Layer
from tf2torch.graph.patterns.matching import Matcher, layer

_SIXTH = "0.16666667"
_CUBIC = "0.79788456 * (x + 0.044715 * (Pow(x, 3) | x * x * x)) | 0.79788456 * x * (1 + 0.044715 * x * x)"
_ERF = "1 + Erf(x * 0.70710678) | Erfc(-x * 0.70710678 | x * -0.70710678)"
_ACTIVATIONS = {
    "gelu": f"0.5 * x * ({_ERF})",
    "gelu_approximate": f"0.5 * x * (1 + Tanh({_CUBIC}))",
    "silu": "x * Sigmoid(x | 1 * x)",
    "mish": "x * Tanh(Softplus(x))",
    "hard_silu": f"x * Relu6(x + 3) * {_SIXTH}",
    "hard_sigmoid": f"Relu6(x + 3) * {_SIXTH}",
    "legacy_hard_sigmoid": "Maximum(Minimum(x * 0.2 + 0.5, 1), 0) | ClipByValue(x * 0.2 + 0.5, 0, 1)",
    "log_softmax": "LogSoftmax(x)",
    **{op.lower(): f"{op}(x)" for op in "Relu Relu6 Elu Selu Sigmoid Tanh Softplus Softsign Softmax".split()},  # noqa: SIM905
}
_LEAKY = "Relu(x) - {0} * Relu(-x) | Relu(x) + -{0} * Relu(-x) | Relu(x) + {0} * (x - Abs(x)) * 0.5"
_LEAKY += " | (Relu(x) | Maximum(x, 0)) + {0} * Minimum(x, 0)"
_UNIFORM = "(RandomUniform(noise) | RandomUniform(noise) * 1 + 0)"


def activations_of(ops: Matcher, tensor: str) -> Iterator[tuple[str, str]]:
    """The name of the activation that makes this tensor, and its input."""
    for name, pattern in _ACTIVATIONS.items():
        yield from ((name, found["x"]) for found in ops.match(pattern, tensor))


def activation(ops: Matcher, tensor: str) -> Iterator[Layer]:
    yield from (layer("Activation", [x], activation=name) for name, x in activations_of(ops, tensor))


def leaky_relu(ops: Matcher, tensor: str) -> Iterator[Layer]:
    if found := ops.first("LeakyRelu(x)", tensor):
        yield layer("LeakyReLU", [found["x"]], negative_slope=shortest(ops.node(tensor).attrs.get("alpha", 0.2)))
    for found in ops.match(f"{_LEAKY.format('C(slope)')} | (larger := Maximum(x, C(slope) * x))", tensor):
        slope = ops.scalar(found["slope"])
        if slope is not None and slope >= 0 and ("larger" not in found or slope <= 1):
            yield layer("LeakyReLU", [found["x"]], negative_slope=slope)


def prelu(ops: Matcher, tensor: str) -> Iterator[Layer]:
    for found in ops.match(_LEAKY.format("W(alpha)"), tensor):
        weights, rank = ops.weights(found, "alpha"), ops.rank(found["x"])
        axes, stored = ops.spanned_axes(found["alpha"], rank), weights["alpha"].shape
        is_as_stored = [size for size in stored if size != 1] == [n for n in ops.fixed_shape(found["alpha"]) if n != 1]
        if axes is not None and 0 not in axes and is_as_stored:
            shared = [axis for axis in range(1, rank) if axis not in axes]
            yield layer("PReLU", [found["x"]], weights, shared_axes=shared or None)


def dropout(ops: Matcher, tensor: str) -> Iterator[Layer]:
    """Dropout that is in the graph runs at every call. Its rate is 0 if it was an input, which is not stored."""
    kept, scaled = f"GreaterEqual({_UNIFORM}, C(rate))", "(x / C(keep) | x * C(scale))"
    masks = f"(Floor(C(chance) + {_UNIFORM}) | Cast({kept}))"
    for found in ops.match(f"{scaled} * {masks} | Select({kept}, {scaled}, 0)", tensor):
        numbers = {name: ops.scalar(source) or 0.0 for name, source in found.items() if name not in ("x", "noise")}
        rate = numbers["rate"] if "rate" in numbers else 1 - numbers["chance"]
        error = numbers["keep"] - (1 - rate) if "keep" in numbers else numbers["scale"] * (1 - rate) - 1
        shape = ops.first("Shape(x)", found["noise"]) or {}
        is_whole = shape.get("x") == found["x"] or ops.integers(found["noise"]) == list(ops.sizes(found["x"]) or [""])
        if abs(error) < 1e-6 and is_whole:
            result = layer("Dropout", [found["x"]], rate=round(rate, 7))
            if rate:
                result.kwargs = {"training": True}
            yield result


def merge(ops: Matcher, tensor: str) -> Iterator[Layer]:
    kind, inputs = ops.kind(tensor), ops.node(tensor).inputs
    if kind in ("Add", "AddN", "Mul") and ops.rank(tensor) and all(ops.rank(x) == ops.rank(tensor) for x in inputs):
        yield layer("Multiply" if kind == "Mul" else "Add", inputs)
    if ops.node(tensor).kind == "ConcatV2" and (axes := ops.axes(inputs[-1], ops.rank(tensor))):
        yield layer("Concatenate", inputs[:-1], axis=-1 if axes[0] == ops.rank(tensor) - 1 else axes[0])


def shortest(number: float) -> float:
    """An attribute is stored as float32, in which 0.001 is 0.0010000000474974513."""
    return float(str(np.float32(number)))
