"""Layers that change a tensor's shape."""

from __future__ import annotations

from tf2torch.codegen.builder import Builder
from tf2torch.codegen.converters.layers.windows import channels_first, compact
from tf2torch.codegen.registry import layer
from tf2torch.codegen.syntax import call
from tf2torch.codegen.values import Value
from tf2torch.graph import Layer


@layer("ZeroPadding#D", "padding data_format")
def zero_padding(b: Builder, node: Layer) -> Value:
    x = channels_first(b)
    amounts = [amount for pair in reversed(node.attrs["padding"]) for amount in pair]
    return b.result(call(b.module(call(f"nn.ZeroPad{x.rank - 2}d", compact(amounts))), x), x.permuted)


@layer("UpSampling2D", "size data_format", only={"interpolation": "nearest"})
def up_sampling(b: Builder, node: Layer) -> Value:
    x = channels_first(b)
    return b.result(call("F.interpolate", x, scale_factor=compact(node.attrs["size"])), x.permuted)
