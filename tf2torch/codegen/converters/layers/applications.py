"""The layers that Keras Applications define for themselves."""

from __future__ import annotations

from tf2torch.codegen.builder import Builder
from tf2torch.codegen.registry import layer
from tf2torch.codegen.syntax import code
from tf2torch.codegen.values import Term, Value
from tf2torch.graph import Layer


@layer("LayerScale", "init_values projection_dim")
def layer_scale(b: Builder, node: Layer) -> Term:
    (name,) = node.weights
    (x, gamma), order = b.aligned(b.real(), b.weight(name))
    return b.result(code("x * gamma", x=x, gamma=gamma), order)


@layer("StochasticDepth", "drop_path_rate", only={"training": False})
def stochastic_depth(b: Builder, node: Layer) -> Value:
    x = b.real()
    shared = tuple(dim for dim, axis in enumerate(x.order) if axis)
    return b.each("drop(x)", x, drop=b.module("tf2torch.nn.SharedDropout", node.attrs["drop_path_rate"], shared=shared))


@layer("CustomScaleLayer", "scale")
def scaled_sum(b: Builder, node: Layer) -> Value:
    (x, residual), order = b.aligned(0, 1)
    return b.result(code("x + scale * residual", x=x, residual=residual, scale=node.attrs["scale"]), order)
