"""Pools."""

from __future__ import annotations

from tf2torch.codegen.builder import Builder
from tf2torch.codegen.converters.layers.windows import channels_first, compact
from tf2torch.codegen.registry import layer
from tf2torch.codegen.syntax import call, method
from tf2torch.codegen.values import Value
from tf2torch.graph import Layer


@layer("MaxPooling#D AveragePooling#D", "pool_size strides padding data_format")
def pool(b: Builder, node: Layer) -> Value:
    x, settings = channels_first(b), node.attrs
    name = f"{'Max' if node.kind.startswith('Max') else 'Avg'}Pool{x.rank - 2}d"
    home = "tf2torch.nn.Same" if settings["padding"] == "same" else "nn."
    stride = {} if settings["strides"] == settings["pool_size"] else {"stride": compact(settings["strides"])}
    return b.result(call(b.module(call(home + name, compact(settings["pool_size"]), **stride)), x), x.permuted)


@layer("GlobalMaxPooling#D GlobalAveragePooling#D", "keepdims data_format")
def global_pool(b: Builder, node: Layer) -> Value:
    x = b.value()
    first = 1 if node.attrs["data_format"] == "channels_last" else 2
    dims = tuple(sorted(x.order.index(axis) for axis in range(first, first + x.rank - 2)))
    kept = {"keepdim": True} if node.attrs["keepdims"] else {}
    return b.result(
        method(x, "amax" if "Max" in node.kind else "mean", compact(dims), **kept), x.permuted if kept else ()
    )
