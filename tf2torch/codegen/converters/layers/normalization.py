"""Normalisation layers."""

from __future__ import annotations

from tf2torch.codegen.builder import Builder
from tf2torch.codegen.registry import layer
from tf2torch.codegen.syntax import call
from tf2torch.codegen.values import Value
from tf2torch.graph import Layer


@layer(
    "BatchNormalization",
    "axis epsilon momentum center scale",
    only={"renorm": False, "synchronized": False},
    arguments="mask",
)
def batch_norm(b: Builder, node: Layer) -> Value:
    axis = node.attrs["axis"]
    x = b.channels_first(0, axis if isinstance(axis, int) else axis[0])
    return b.result(call(b.recipe_module("batch_norm", rank=x.rank), x), x.permuted)
