"""Normalisation layers."""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np

from tf2torch.codegen.builder import Builder
from tf2torch.codegen.registry import Unsupported, layer
from tf2torch.codegen.syntax import call, code, shortest
from tf2torch.codegen.values import Constant, Value, compact
from tf2torch.codegen.weights import Fill
from tf2torch.graph import Layer, TensorType
from tf2torch.importers.keras.values import as_list

_AFFINE = {"weight", "bias"}


def _flat(b: Builder, recipe: str) -> Fill:
    """A graph may store a norm's weights with more axes, of size 1."""
    assert isinstance(b.node, Layer)
    if all(len(tensor.shape) == 1 for tensor in b.node.weights.values()):
        return b.fill(recipe, tensors={name: t for name, t in b.node.weights.items() if name in _NAMES})
    return _each_alone(b, (max(prod(tensor.shape) for tensor in b.node.weights.values()),), recipe == "batch_norm")


_NAMES = {"gamma": "weight", "beta": "bias", "moving_mean": "running_mean", "moving_variance": "running_var"}


def _each_alone(b: Builder, shape: tuple[int, ...], is_batch_norm: bool = False) -> Fill:
    assert isinstance(b.node, Layer)
    held = {_NAMES.get(name, "weight"): b.weight(name) for name in b.node.weights}
    if any(prod(one.shape) != prod(shape) for one in held.values()):
        raise Unsupported("its weights do not have one number for each place that it normalises")
    if any([size for size in one.shape if size > 1] != [size for size in shape if size > 1] for one in held.values()):
        raise Unsupported("it normalises over several axes")
    fill = b.fill_from(**{name: (one, tuple(range(len(one.shape))), shape) for name, one in held.items()})
    if b.node.kind != "RMSNormalization":
        fill.supplied = tuple(sorted(_AFFINE - held.keys()))
        fill.rules += [
            {"to": name, "constant": {"value": int(name == "weight"), "shape": list(shape)}} for name in fill.supplied
        ]
        fill.shapes |= dict.fromkeys(fill.supplied, shape)
    if is_batch_norm:
        fill.rules.append({"to": "num_batches_tracked", "constant": {"value": 0, "shape": [], "dtype": "int64"}})
    return fill


@layer(
    "BatchNormalization",
    "axis epsilon momentum center scale synchronized renorm renorm_momentum renorm_clipping virtual_batch_size",
    arguments="mask training",
    keeps_mask=True,
)
def batch_norm(b: Builder, node: Layer) -> Value:
    axis, fill, x = node.attrs["axis"], _flat(b, "batch_norm"), b.real()
    if not isinstance(axis, int):
        raise Unsupported("it normalises over several axes")
    if x.shape is not None and x.rank <= 5:
        x = b.channels_first(x, axis)
    is_moved = x.shape is not None and x.rank <= 5
    name, args, kwargs = b.built("batch_norm", fill, rank=x.rank if is_moved else 2)
    kwargs["eps"], kwargs["momentum"] = shortest(kwargs["eps"]), round(kwargs["momentum"], 7)
    pinned = node.kwargs.get("training")
    if any(node.attrs.get(key) for key in ("renorm", "virtual_batch_size", "synchronized")):
        b.remark("In training, these are plain batch norms, with no renorm, virtual batches or synchronisation")
    if "momentum" not in node.attrs:
        b.remark("The graph does not hold the momentum, so Keras' default of 0.99 was taken for")
    if b.mask() is not None and node.is_keras3:
        b.remark("In training, torch's batch norm counts masked steps too")
    if node.attrs.get("trainable") is False or pinned is False:
        name = "tf2torch.nn.FrozenBatchNorm"
    elif pinned:
        b.remark("These use the batch's statistics at inference too, as the model asks")
        name = "tf2torch.nn.LiveBatchNorm"
    if set(fill.supplied) >= _AFFINE and len(fill.rules) == 1:
        fill, kwargs["affine"] = fill.without(_AFFINE), False
    norm = b.module(name, *args, fill=fill, **kwargs)
    if is_moved:
        return b.let(call(norm, x), x)
    x = b.plain(x)
    moved = b.assign(code("x" if axis == -1 else "x.movedim(axis, -1)", x=x, axis=axis))
    formula = "norm(y.flatten(0, -2)).view_as(y)" + ("" if axis == -1 else ".movedim(-1, axis)")
    return b.let(code(formula, norm=norm, y=moved, axis=axis), x)


def _axes(node: Layer) -> list[int]:
    return as_list(node.attrs["axis"])


def _axes_last(b: Builder, axes: list[int]) -> tuple[Value, tuple[int, ...]]:
    """The input with these axes at the end, and their sizes."""
    assert isinstance(b.node, Layer)
    x, stored = b.real(), next((tensor.shape for tensor in b.node.weights.values()), None)
    if x.shape is None and stored is not None and axes == list(range(-len(axes), 0)):
        return x, stored
    if x.shape is None and stored is not None and len(axes) == 1:  # as after a custom layer
        b.remark("The number of the input's axes is not known, so the normalised axis is taken to be the last in")
        x = b.value(x, axes[0] + 1)
    own = sorted(axis % x.rank for axis in axes)
    if list(x.order[-len(own) :]) != own:
        x = b.arranged(x, (*(axis for axis in range(x.rank) if axis not in own), *own))
    sizes = tuple((x.shape or ())[axis] for axis in own)
    if None in sizes and (stored is None or len(stored) != len(own)):
        raise Unsupported("it normalises over an axis whose size is not known. Pass --input-shape")
    return x, stored if None in sizes and stored else tuple(size or 0 for size in sizes)


@layer("LayerNormalization", "axis epsilon center scale rms_scaling", keeps_mask=True)
def layer_norm(b: Builder, node: Layer) -> Value:
    axes, eps = _axes(node), shortest(node.attrs["epsilon"])
    x, shape = _axes_last(b, axes)
    if node.attrs.get("rms_scaling"):
        formula = "x * torch.rsqrt(x.var(dims, correction=0, keepdim=True) + eps) * gamma"
        return b.each(formula, x, dims=compact(list(range(-len(axes), 0))), eps=eps, gamma=b.plain(b.weight("gamma")))
    size = shape[0] if len(shape) == 1 else shape
    if not node.weights:
        return b.let(call(b.module("nn.LayerNorm", size, eps=eps, elementwise_affine=False), x), x)
    is_plain = all(tensor.shape == shape for tensor in node.weights.values())
    fill, keywords = b.fill("layer_norm") if is_plain else _each_alone(b, shape), dict[str, Any]()
    if fill.supplied == ("bias",) and is_plain:
        fill, keywords = fill.without(["bias"]), {"bias": False}
    return b.let(call(b.module("nn.LayerNorm", size, fill=fill, eps=eps, **keywords), x), x)


@layer("RMSNormalization", "axis epsilon", keeps_mask=True)
def rms_norm(b: Builder, node: Layer) -> Value:
    x, shape = _axes_last(b, _axes(node))
    fill = b.fill("rms_norm") if b.weight("scale").shape == shape else _each_alone(b, shape)
    size = shape[0] if len(shape) == 1 else shape
    return b.let(call(b.module("nn.RMSNorm", size, fill=fill, eps=shortest(node.attrs["epsilon"])), x), x)


@layer("GroupNormalization", "groups axis epsilon center scale", arguments="mask", keeps_mask=True)
def group_norm(b: Builder, node: Layer) -> Value:
    if b.mask() is not None:
        raise Unsupported("there is no translation of a masked group norm")
    axis = node.attrs["axis"]
    x = b.channels_first(b.real(), axis if isinstance(axis, int) else axis[0])
    fill = _flat(b, "group_norm") if node.weights else Fill()
    channels = fill.shapes["weight"][0] if node.weights else x.size(x.order[1])
    if not isinstance(channels, int):
        raise Unsupported("the number of its channels is not known")
    groups = node.attrs["groups"]
    keywords: dict[str, Any] = {} if node.weights else {"affine": False}
    eps = shortest(node.attrs["epsilon"])
    module = b.module("nn.GroupNorm", channels if groups == -1 else groups, channels, fill=fill, eps=eps, **keywords)
    return b.let(call(module, x), x)


@layer("UnitNormalization", "axis", keeps_mask=True)
def unit_norm(b: Builder, node: Layer) -> Value:
    x, axis = b.real(), node.attrs["axis"]
    dims = x.dim(axis) if isinstance(axis, int) else x.dims(axis)
    return b.let(call("F.normalize", x, dim=dims, **({} if node.is_keras3 else {"eps": 1e-6})), x)


@layer("Normalization", "axis mean variance invert")
def normalization(b: Builder, node: Layer) -> Value:
    x = b.real()
    axes = sorted(axis % x.rank for axis in node.attrs["axis"])
    parts: dict[str, Any] = {}
    for name in ("mean", "variance"):
        if (given := node.attrs[name]) is None:
            statistic: Constant = b.weight(name)
        else:
            sizes = [(x.shape or ())[axis] or np.size(given) for axis in axes]
            statistic = b.constant(np.resize(np.asarray(getattr(given, "values", given)), sizes), "float32")
        first = min((x.order.index(axis) for axis in axes), default=x.rank)
        shape = tuple(statistic.shape[axes.index(axis)] if axis in axes else 1 for axis in x.order[first:])
        parts[name] = statistic, tuple(axes.index(axis) for axis in x.order if axis in axes), shape
    keywords: dict[str, Any] = {"invert": True} if node.attrs["invert"] else {}
    fill = b.fill_from(**parts)
    fill.tensors = ()  # they are buffers, so there is nothing to freeze
    module = b.module("tf2torch.nn.Normalization", shape[0] if len(shape) == 1 else shape, fill=fill, **keywords)
    result = b.let(call(module, x), TensorType("float32", x.shape), x.permuted)
    return Value(result.code, result.dtype, result.shape, result.permuted, x.mask if node.is_keras3 else None)
