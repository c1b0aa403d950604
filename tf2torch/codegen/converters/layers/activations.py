"""Activations, as layers and as a setting of other layers."""

from __future__ import annotations

from typing import Any

from tf2torch.codegen.builder import Builder
from tf2torch.codegen.registry import Unsupported, layer
from tf2torch.codegen.syntax import code
from tf2torch.codegen.values import Value
from tf2torch.graph import Layer

_FORMULAS = {
    "linear": "x",
    "relu": "F.relu(x)",
    "relu6": "F.relu6(x)",
    "sigmoid": "torch.sigmoid(x)",
    "tanh": "torch.tanh(x)",
    "silu": "F.silu(x)",
    "swish": "F.silu(x)",
    "softmax": "x.softmax(dim)",
}


def activate(b: Builder, x: Value, activation: Any) -> Value:
    """Apply what a layer has as its `activation`."""
    if isinstance(activation, Layer):
        return b.value(b.convert(activation, [x])[0])
    if not isinstance(activation, str) or activation not in _FORMULAS:
        raise Unsupported(f"there is no translation of the activation {activation!r:.40}")
    return b.let(code(_FORMULAS[activation], x=x, dim=x.dim(-1)), x)


@layer("Activation", "activation", keeps_mask=True)
def activation(b: Builder, node: Layer) -> Value:
    return activate(b, b.value(), node.attrs["activation"])


@layer("ReLU", "max_value", only={"negative_slope": 0.0, "threshold": 0.0}, keeps_mask=True)
def relu(b: Builder, node: Layer) -> Value:
    x, limit = b.value(), node.attrs["max_value"]
    formula = "F.relu(x)" if limit is None else "F.relu6(x)" if limit == 6 else "x.clamp(0, limit)"
    return b.let(code(formula, x=x, limit=limit), x)
