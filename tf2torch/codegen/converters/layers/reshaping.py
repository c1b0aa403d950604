"""Layers that change a tensor's shape."""

from __future__ import annotations

from dataclasses import replace
from math import prod

from tf2torch.codegen.builder import Builder
from tf2torch.codegen.converters.ops.images import resized
from tf2torch.codegen.converters.ops.reshaping import reshaped
from tf2torch.codegen.converters.ops.slicing import indexed
from tf2torch.codegen.converters.windows import image, padded
from tf2torch.codegen.registry import layer
from tf2torch.codegen.syntax import call, code
from tf2torch.codegen.values import Term, Unpadded, Value, compact
from tf2torch.graph import Layer, TensorType
from tf2torch.importers.keras.defaults import spatial_rank


@layer("Identity", arguments="mask", keeps_mask=True)
def identity(b: Builder, node: Layer) -> Term:
    return b.term(0)


@layer("Flatten", "data_format")
def flatten(b: Builder, node: Layer) -> Value:
    x = b.value()
    if x.shape is None:
        return b.result(code("x.reshape(x.shape[0], -1)", x=x), like=TensorType(x.dtype, (None, None)))
    if node.attrs.get("data_format") == "channels_first" and x.rank > 2:
        x = b.value(b.op("Transpose", x, [0, *range(2, x.rank), 1], like=TensorType(x.dtype)))
    rest = x.sizes[1:]
    return reshaped(b, x, [x.size(0), prod(rest) if all(isinstance(size, int) for size in rest) else -1])


@layer("Reshape", "target_shape")
def reshape(b: Builder, node: Layer) -> Value:
    x = b.value()
    return reshaped(b, x, [x.size(0), *node.attrs["target_shape"]], b.output_type().shape)


@layer("Permute", "dims")
def permute(b: Builder, node: Layer) -> Term:
    return b.op("Transpose", b.term(0), [0, *node.attrs["dims"]])


@layer("RepeatVector", "n")
def repeat_vector(b: Builder, node: Layer) -> Value:
    x = b.plain()
    return b.result(code("x.unsqueeze(1).expand(-1, n, -1)", x=x, n=node.attrs["n"]), like=TensorType(x.dtype))


@layer("ZeroPadding#D", "padding data_format")
def zero_padding(b: Builder, node: Layer) -> Value:
    x, sides = b.value(0, spatial_rank(node.kind) + 2), node.attrs["padding"]
    first = 2 if node.attrs["data_format"] == "channels_first" else 1
    sides = [sides] if isinstance(sides[0], int) else sides
    by_axis = dict(enumerate(sides, first))
    result = replace(padded(b, x, [by_axis.get(axis, (0, 0)) for axis in x.order]), mask=None)
    is_even = all(before == after for before, after in sides) and list(x.order[2:]) == list(by_axis)
    return replace(result, shortcut=Unpadded(x, tuple(before for before, _ in sides))) if is_even else result


@layer("Cropping#D", "cropping data_format")
def cropping(b: Builder, node: Layer) -> Value:
    key = [slice(before or None, -after or None) for before, after in node.attrs["cropping"]]
    first = 2 if node.attrs["data_format"] == "channels_first" else 1
    return indexed(b, b.value(0, spatial_rank(node.kind) + 2), [*[slice(None)] * first, *key])


@layer("UpSampling#D", "size data_format interpolation")
def up_sampling(b: Builder, node: Layer) -> Value:
    x, factors, method = image(b), node.attrs["size"], node.attrs.get("interpolation", "nearest")
    if method in ("nearest", "bilinear"):
        mode = {"mode": method} if method == "bilinear" else {}
        return b.result(call("F.interpolate", x, scale_factor=compact(factors), **mode), x.permuted)
    size = [x.size(axis) * factor for axis, factor in zip(x.order[2:], factors, strict=True)]
    return b.result(resized(x, size, method), x.permuted)


@layer("Masking", "mask_value")
def masking(b: Builder, node: Layer) -> Value:
    x, value = b.plain(b.real()), node.attrs["mask_value"]
    like = TensorType("bool", x.shape and x.shape[:-1])
    mask = b.let(code("(x != value).any(-1)", x=x, value=value), like, hint="mask")
    return replace(b.each("x * mask[..., None]", x, mask=mask) if value else x, mask=mask)
