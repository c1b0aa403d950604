"""Convolutions."""

from __future__ import annotations

from tf2torch.codegen.builder import Builder
from tf2torch.codegen.converters.layers.activations import activate
from tf2torch.codegen.converters.layers.windows import WINDOW, channels_first, compact, even_padding
from tf2torch.codegen.registry import layer
from tf2torch.codegen.syntax import call
from tf2torch.codegen.values import Value
from tf2torch.graph import Layer
from tf2torch.recipes import RECIPES


@layer("Conv#D DepthwiseConv1D DepthwiseConv2D", f"filters groups depth_multiplier {WINDOW}")
def conv(b: Builder, node: Layer) -> Value:
    x, recipe = channels_first(b), "depthwise_conv" if "Depthwise" in node.kind else "conv"
    padding = even_padding(x, node.attrs["kernel_size"], node.attrs)
    rules, shapes = b.layer_rules(recipe)
    build = RECIPES[recipe].build
    assert build is not None
    made = build(node.attrs if padding is None else {**node.attrs, "padding": "valid"}, shapes)
    padded = {"padding": compact(padding)} if padding and any(padding) else {}
    module = b.module(call(made.module, *map(compact, made.args), **padded, **made.kwargs), rules)
    return activate(b, b.result(call(module, x), x.permuted), node.attrs["activation"])
