"""Activations, as layers and as a setting of other layers."""

from __future__ import annotations

from math import prod
from typing import Any

from tf2torch.codegen.builder import Builder
from tf2torch.codegen.converters.layers.custom import stub
from tf2torch.codegen.registry import Unsupported, layer
from tf2torch.codegen.syntax import call, code, shortest
from tf2torch.codegen.values import Value
from tf2torch.graph import Layer, TensorType

FORMULAS = {
    **{name: f"F.{name}(x)" for name in ("relu", "relu6", "elu", "selu", "celu", "gelu", "silu", "mish")},
    **{name: f"F.{name}(x)" for name in ("softplus", "softsign")},
    "linear": "x",
    "sigmoid": "torch.sigmoid(x)",
    "tanh": "torch.tanh(x)",
    "exponential": "torch.exp(x)",
    "gelu_approximate": "F.gelu(x, approximate='tanh')",
    "hard_shrink": "F.hardshrink(x)",
    "hard_sigmoid": "F.hardsigmoid(x)",
    "legacy_hard_sigmoid": "(0.2 * x + 0.5).clamp(0, 1)",
    "hard_silu": "F.hardswish(x)",
    "hard_tanh": "F.hardtanh(x)",
    "leaky_relu": "F.leaky_relu(x, 0.2)",
    "log_sigmoid": "F.logsigmoid(x)",
    "soft_shrink": "F.softshrink(x)",
    "sparse_plus": "torch.where(x < 1, F.relu(x + 1) ** 2 / 4, x)",
    "sparse_sigmoid": "((x + 1) / 2).clamp(0, 1)",
    "squareplus": "(x + torch.sqrt(x**2 + 4)) / 2",
    "tanh_shrink": "F.tanhshrink(x)",
}
_OVER_CHANNELS = {
    "softmax": "x.softmax(dim)",
    "log_softmax": "x.log_softmax(dim)",
    "sparsemax": "tf2torch.nn.sparsemax(x, dim)",
    "glu": "F.glu(x, dim)",
}


def activate(b: Builder, x: Value, activation: Any) -> Value:
    """Apply what a layer has as its `activation`."""
    if isinstance(activation, Layer):
        return b.value(b.convert(activation, [x])[0])
    if activation in FORMULAS:
        return b.each(FORMULAS[activation], x)
    if activation in _OVER_CHANNELS:
        shape = (*x.shape[:-1], (x.shape[-1] or 0) // 2 or None) if activation == "glu" and x.shape else x.shape
        return b.let(code(_OVER_CHANNELS[activation], x=x, dim=x.dim(-1)), TensorType(x.dtype, shape), x.permuted)
    function = Layer(activation, activation, origin=activation)
    return b.let(call(stub(b, function, ["x"], "activation"), x := b.plain(x)), x)


@layer("Activation", "activation", keeps_mask=True)
def activation(b: Builder, node: Layer) -> Value:
    return activate(b, b.real(), node.attrs["activation"])


@layer("ReLU", "max_value negative_slope threshold", keeps_mask=True)
def relu(b: Builder, node: Layer) -> Value:
    limit, slope, threshold = (node.attrs[name] for name in ("max_value", "negative_slope", "threshold"))
    if threshold:
        above = "x" if limit is None else "x.clamp(max=limit)"
        formula = f"torch.where(x > threshold, {above}, {'slope * (x - threshold)' if slope else '0'})"
    elif slope:
        formula = "F.leaky_relu(x, slope)" + ("" if limit is None else ".clamp(max=limit)")
    else:
        formula = "F.relu(x)" if limit is None else "F.relu6(x)" if limit == 6 else "x.clamp(0, limit)"
    return b.each(formula, b.real(), limit=limit, slope=shortest(slope), threshold=shortest(threshold))


@layer("LeakyReLU", "negative_slope", keeps_mask=True)
def leaky_relu(b: Builder, node: Layer) -> Value:
    return b.each("F.leaky_relu(x, slope)", b.real(), slope=shortest(node.attrs["negative_slope"]))


@layer("ELU", "alpha", keeps_mask=True)
def elu(b: Builder, node: Layer) -> Value:
    return b.each("F.elu(x)" if node.attrs["alpha"] == 1 else "F.elu(x, alpha)", b.real(), alpha=node.attrs["alpha"])


@layer("Softmax", "axis", arguments="mask", keeps_mask=True)
def softmax(b: Builder, node: Layer) -> Value:
    x, mask, axis = b.real(), b.mask(), node.attrs["axis"]
    dims = x.dims(axis) if isinstance(axis, list | tuple) else x.dim(axis)
    if mask is not None:
        x = b.plain(x)
        dims = x.dims(axis) if isinstance(axis, list | tuple) else axis
        x = b.let(code("x.masked_fill(~mask, -1e9)", x=x, mask=mask), x)
    formula = "x.softmax(dims)" if isinstance(dims, int) else "(x - x.logsumexp(dims, keepdim=True)).exp()"
    result = b.let(code(formula, x=x, dims=dims), x)
    return b.each("x * mask", result, mask=mask) if mask is not None and node.is_keras3 else result


@layer("PReLU", "shared_axes", keeps_mask=True)
def prelu(b: Builder, node: Layer) -> Value:
    alpha = b.weight("alpha")
    x = b.real(0, len(alpha.shape) + 1)
    extra = len(alpha.shape) - x.rank
    sizes = alpha.shape[extra:] if extra >= 0 else (1,) * -extra + alpha.shape  # along each of the input's axes
    if sizes[0] != 1 or prod(sizes) != prod(alpha.shape):
        raise Unsupported("its slopes differ between the items of a batch")
    varying = [axis for axis, size in enumerate(sizes) if size > 1]
    if len(varying) == 1 and (x.permuted or x.rank > 3):
        x = b.channels_first(x, varying[0])
    elif x.order[0]:
        x = b.plain(x)
    order = tuple(axis + extra for axis in x.order if axis in varying)
    if varying in ([], list(x.order[1:2])):
        module = b.module("nn.PReLU", prod(sizes), fill=b.fill_from(weight=(alpha, order, (prod(sizes),))))
    else:
        shape = tuple(sizes[axis] for axis in x.order[1:])
        module = b.module("tf2torch.nn.PReLU", shape, fill=b.fill_from(weight=(alpha, order, shape)))
    return b.let(call(module, x), x)
