"""Convolutions."""

from __future__ import annotations

from collections.abc import Mapping
from math import prod
from typing import Any

from tf2torch.codegen.builder import Builder
from tf2torch.codegen.converters.layers.activations import activate
from tf2torch.codegen.converters.windows import image, padded, same_padding
from tf2torch.codegen.registry import Unsupported, layer
from tf2torch.codegen.syntax import call, code, subscript
from tf2torch.codegen.values import Unpadded, Value, compact
from tf2torch.codegen.weights import Fill
from tf2torch.graph import Layer, TensorType

WINDOW = "kernel_size strides padding dilation_rate data_format activation use_bias"


@layer("Conv#D DepthwiseConv1D DepthwiseConv2D", f"filters groups depth_multiplier {WINDOW}")
def conv(b: Builder, node: Layer) -> Value:
    x, recipe = image(b), "depthwise_conv" if "Depthwise" in node.kind else "conv"
    return activate(
        b, b.result(_convolve(b, x, recipe, b.fill(recipe), node.attrs), x.permuted), node.attrs["activation"]
    )


@layer("SeparableConv1D SeparableConv2D", f"filters depth_multiplier {WINDOW}")
def separable_conv(b: Builder, node: Layer) -> Value:
    x, ones = image(b), [1] * len(node.attrs["strides"])
    first = b.fill("depthwise_conv", tensors={"depthwise_kernel": b.weight("depthwise_kernel").tensor})
    others = {name.removeprefix("pointwise_"): t for name, t in node.weights.items() if name != "depthwise_kernel"}
    middle = _convolve(b, x, "depthwise_conv", first, node.attrs, "depthwise")
    x = b.let(middle, TensorType(x.dtype, (None,) * x.rank), x.permuted)
    settings = {"kernel_size": ones, "strides": ones, "dilation_rate": ones, "padding": "valid", "groups": 1}
    result = _convolve(b, x, "conv", b.fill("conv", tensors=others), settings, "pointwise")
    return activate(b, b.result(result, x.permuted), node.attrs["activation"])


def _with_window(fill: Fill, window: list[int]) -> Fill:
    """TFLite stores the kernel of a 1D convolution as that of a 2D one."""
    channels, stored = fill.shapes["weight"][:2], fill.shapes["weight"][2:]
    if [size for size in stored if size > 1] != [size for size in window if size > 1]:
        raise Unsupported(f"its kernel has the window {stored}, and its settings {tuple(window)}")
    return fill.reshaped({"weight": (*channels, *window)})


def _convolve(b: Builder, x: Value, recipe: str, fill: Fill, settings: Mapping[str, Any], part: str = "") -> Any:
    window, strides, gaps, padding = (settings[key] for key in ("kernel_size", "strides", "dilation_rate", "padding"))
    fill, even = _with_window(fill, window), [0] * len(window)
    if padding == "causal":
        x, padding = padded(b, x, [((window[0] - 1) * gaps[0], 0)]), "valid"
    elif padding == "valid" and isinstance(x.shortcut, Unpadded) and not b.is_general:
        even, x = list(x.shortcut.amounts), x.shortcut.value
    elif padding == "same" and not (b.is_general and max(strides) > 1):
        sides = same_padding(x, window, strides, gaps)
        if sides is not None and all(before == after for before, after in sides):
            even, padding = [before for before, _ in sides], "valid"
        elif sides is not None:
            x, padding = padded(b, x, sides), "valid"
    name, args, kwargs = b.built(recipe, fill, **{**settings, "padding": padding})
    stride = {"stride": kwargs.pop("stride")} if "stride" in kwargs else {}
    kwargs = stride | ({"padding": compact(even)} if any(even) else {}) | kwargs
    return call(b.module(name, *map(compact, args), fill=fill, part=part, **kwargs), x)


@layer("Conv#DTranspose", f"filters output_padding output_size {WINDOW}")
def conv_transpose(b: Builder, node: Layer) -> Value:
    x, settings = image(b), node.attrs
    fill = _with_window(b.fill("conv_transpose"), settings["kernel_size"])
    name, args, kwargs = b.built("conv_transpose", fill, padding="valid", output_padding=None)
    kwargs.pop("output_padding", None)
    starts, ends = zip(*(_trimmed(x, settings, axis) for axis in range(x.rank - 2)), strict=True)
    extra = [start - end for start, end in zip(starts, ends, strict=True)]
    if min(extra) < 0 and settings["output_padding"] is None and not settings.get("output_size"):
        name, extra = name.replace("nn.", "tf2torch.nn.Same"), [0]
    else:
        sizes = {"padding": starts, "output_padding": [max(size, 0) for size in extra]}
        kwargs |= {key: compact(value) for key, value in sizes.items() if any(value)}
    result = call(b.module(name, *map(compact, args), fill=fill, **kwargs), x)
    if min(extra) < 0:
        result = subscript(result, ..., *(slice(None, size if size < 0 else None) for size in extra))
    return activate(b, b.result(result, x.permuted), settings["activation"])


def _trimmed(x: Value, settings: Mapping[str, Any], axis: int) -> tuple[int, int]:
    """What TensorFlow cuts from the two ends of the whole result. A negative number stands for added places."""
    span = (settings["kernel_size"][axis] - 1) * settings["dilation_rate"][axis] + 1
    step, is_same, size = settings["strides"][axis], settings["padding"] == "same", (x.torch_shape or ())[2 + axis]
    if settings["padding"] not in ("same", "valid"):
        raise Unsupported(f"there is no translation of padding={settings['padding']!r:.40}")
    if (wanted := (settings.get("output_size") or [None] * 3)[axis]) is not None:
        if size is None:
            raise Unsupported("it has a fixed output size, and a free input size. Pass --input-shape")
        tail = wanted - (size - 1) * step
    elif settings["output_padding"] is None:
        tail = step if is_same else max(step, span)
    else:
        tail = (span % 2 if is_same else span) + settings["output_padding"][axis]
    start = max(span - tail, 0) // 2 if is_same else 0
    return start, span - tail - start


@layer(
    "LocallyConnected1D LocallyConnected2D",
    "filters kernel_size strides dilation_rate activation use_bias",
    only={"padding": "valid", "implementation": 1, "data_format": "channels_last"},
)
def locally_connected(b: Builder, node: Layer) -> Value:
    x, window = b.plain(b.real()), node.attrs["kernel_size"]
    patches: Any = x
    for axis, (size, step) in enumerate(zip(window, node.attrs["strides"], strict=True), 1):
        patches = code("x.unfold(axis, size, step)", x=patches, axis=axis, size=size, step=step)
    kernel, shape = b.weight("kernel"), b.output_type().shape
    if shape is None or None in shape[1:] or prod(size or 1 for size in shape[1:-1]) != kernel.shape[0]:
        raise Unsupported("the size of its input is not known")
    formula = "x.movedim(axis, -1).reshape(-1, places, width)"
    patches = b.assign(
        code(formula, x=patches, axis=x.rank - 1, places=kernel.shape[0], width=kernel.shape[1]), "patches"
    )
    formula = "torch.einsum('npi,pio->npo', patches, kernel).reshape(shape)"
    result = b.result(code(formula, patches=patches, kernel=b.plain(kernel), shape=(-1, *shape[1:])))
    if node.attrs["use_bias"]:
        result = b.each("x + bias", result, bias=b.plain(b.weight("bias")))
    return activate(b, result, node.attrs["activation"])
