"""Pools."""

from __future__ import annotations

from typing import Any

from tf2torch.codegen.builder import Builder
from tf2torch.codegen.converters.windows import Sides, image, same_padding
from tf2torch.codegen.registry import Unsupported, layer
from tf2torch.codegen.syntax import call, code, method
from tf2torch.codegen.values import Term, Value, compact
from tf2torch.graph import Layer, TensorType
from tf2torch.importers.keras.defaults import spatial_rank


@layer("MaxPooling#D AveragePooling#D", "pool_size strides padding data_format")
def pool(b: Builder, node: Layer) -> Value:
    x, window, strides = image(b), list(node.attrs["pool_size"]), list(node.attrs["strides"])
    kind, rank = "Max" if node.kind.startswith("Max") else "Avg", len(window)
    if node.attrs["padding"] not in ("same", "valid"):
        raise Unsupported(f"there is no translation of padding={node.attrs['padding']!r:.40}")
    sides = same_padding(x, window, strides) if node.attrs["padding"] == "same" else [(0, 0)] * rank
    stride = [] if strides == window else [compact(strides)]
    if (keywords := _torch_padding(x, window, strides, sides)) is None:
        return b.result(call(b.module(f"tf2torch.nn.Same{kind}Pool{rank}d", compact(window), *stride), x), x.permuted)
    if kind == "Avg" and "padding" in keywords:
        keywords["count_include_pad"] = False
    return b.result(call(f"F.{kind.lower()}_pool{rank}d", x, compact(window), *stride, **keywords), x.permuted)


def _torch_padding(x: Value, window: list[int], strides: list[int], sides: Sides | None) -> dict[str, Any] | None:
    """Torch pads both sides alike, but `ceil_mode` lets the last window reach further."""
    if sides is None:
        return {"ceil_mode": True} if window == strides and max(window) <= 2 else None
    keywords: dict[str, Any] = {"padding": compact([start for start, _ in sides])} if any(s for s, _ in sides) else {}
    if all(start == end for start, end in sides):
        return keywords
    sizes = (x.torch_shape or ())[2:]
    fits = all(
        (start == end or step > 1) and (size or 0) >= length
        for (start, end), step, size, length in zip(sides, strides, sizes, window, strict=True)
    )
    return keywords | {"ceil_mode": True} if fits else None


@layer("GlobalMaxPooling#D GlobalAveragePooling#D", "keepdims data_format", arguments="mask")
def global_pool(b: Builder, node: Layer) -> Term:
    x, first = b.real(0, spatial_rank(node.kind) + 2), 1 if node.attrs["data_format"] == "channels_last" else 2
    axes, is_kept = list(range(first, first + x.rank - 2)), node.attrs["keepdims"]
    if node.kind != "GlobalAveragePooling1D" or (mask := b.mask()) is None:
        return b.op("Max" if "Max" in node.kind else "Mean", x, axes, keep_dims=is_kept)
    x = b.plain(x)
    share = b.let(method(mask, "unsqueeze", 3 - first), TensorType("bool"), hint="mask")
    kept = ", keepdim=True" if is_kept else ""
    return b.result(code(f"(x * mask).sum(dim{kept}) / mask.sum(dim{kept})", x=x, mask=share, dim=first))


@layer("AdaptiveMaxPooling#D AdaptiveAveragePooling#D", "output_size data_format")
def adaptive_pool(b: Builder, node: Layer) -> Value:
    x, kind = image(b), "max" if "Max" in node.kind else "avg"
    return b.result(call(f"F.adaptive_{kind}_pool{x.rank - 2}d", x, compact(node.attrs["output_size"])), x.permuted)
