"""Ops that resize images, or move their pixels."""

from __future__ import annotations

from typing import Any

from tf2torch.codegen.builder import Builder
from tf2torch.codegen.registry import Unsupported, op
from tf2torch.codegen.syntax import Code, call, code
from tf2torch.codegen.values import Size, Value, static
from tf2torch.graph import Node, TensorType


def resized(x: Value | Code, size: list[Size], method: str, antialias: bool = False) -> Code:
    """As tf.image.resize does it. `x` has its channels first."""
    if method in ("bicubic", "lanczos3", "lanczos5"):
        return call("tf2torch.nn.resample", x, tuple(size), method, **({"antialias": True} if antialias else {}))
    if method not in ("nearest", "bilinear"):
        raise Unsupported(f"there is no translation of interpolation={method!r:.40}")
    keywords = {"antialias": True} if antialias and method == "bilinear" else {}
    return call("F.interpolate", x, tuple(size), mode="nearest-exact" if method == "nearest" else method, **keywords)


@op("ResizeBilinear ResizeNearestNeighbor ResizeBicubic", "align_corners half_pixel_centers")
def resize(b: Builder, node: Node) -> Value:
    x, size = b.channels_first(b.value(0, 4)), b.sizes(1)
    method = node.kind.removeprefix("Resize").removesuffix("Neighbor").lower()
    dtype = x.dtype if method == "nearest" else "float32"
    x, corners = b.cast(x, "float32"), bool(node.attrs.get("align_corners"))
    if node.attrs.get("half_pixel_centers"):
        result = resized(x, size, method)
    elif method == "bilinear" and corners:
        result = call("F.interpolate", x, tuple(size), mode="bilinear", align_corners=True)
    elif method == "bicubic":
        raise Unsupported("there is no translation of TF1's bicubic resize")
    else:
        nearest = "tf2torch.nn.resize_nearest_corners" if corners else "F.interpolate"
        result = call(nearest if method == "nearest" else "tf2torch.nn.resize_bilinear_v1", x, tuple(size))
    shape = (*(x.shape or ())[:1], *static(size), *(x.shape or ())[3:])
    return b.cast(b.let(result, TensorType("float32", shape), x.permuted), dtype)


@op("DepthToSpace SpaceToDepth", "block_size data_format")
def shuffle(b: Builder, node: Node) -> Value:
    if node.attrs.get("data_format", "NHWC") not in ("NHWC", "NCHW"):
        raise Unsupported("there is no translation of its data_format")
    x = b.channels_first(b.value(0, 4), 1 if node.attrs.get("data_format") == "NCHW" else -1)
    return b.result(call(b.module(f"tf2torch.nn.{node.kind}", node.attrs["block_size"]), x), x.permuted)


@op("ExtractImagePatches", "ksizes strides rates padding")
def patches(b: Builder, node: Node) -> Value:
    x = b.channels_first(b.value(0, 4))
    parts: dict[str, Any] = {name: tuple(node.attrs[name][1:3]) for name in ("ksizes", "strides", "rates")}
    if node.attrs["padding"] == "SAME":
        x = b.each("tf2torch.nn.pad_same(x, ksizes, strides, rates)", x, **parts)
    result = x.code
    for dim, (size, step, gap) in enumerate(zip(*parts.values(), strict=True), 2):
        formula = "x.unfold(dim, span, step)" + "[..., ::gap]" * (gap > 1)
        result = code(formula, x=result, dim=dim, span=(size - 1) * gap + 1, step=step, gap=gap)
    return b.result(code("x.permute(0, 2, 3, 4, 5, 1).flatten(3)", x=result), like=TensorType(x.dtype, (None,) * 4))
