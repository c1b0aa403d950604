"""Dense layers."""

from __future__ import annotations

from tf2torch.codegen.builder import Builder
from tf2torch.codegen.converters.layers.activations import activate
from tf2torch.codegen.registry import layer
from tf2torch.codegen.syntax import call
from tf2torch.codegen.values import Value
from tf2torch.graph import Layer


@layer("Dense", "units activation use_bias", keeps_mask=True)
def dense(b: Builder, node: Layer) -> Value:
    linear = b.recipe_module("dense")
    return activate(b, b.result(call(linear, b.plain())), node.attrs["activation"])
