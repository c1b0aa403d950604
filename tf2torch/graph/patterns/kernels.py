"""Dense layers, convolutions, pooling and embeddings: one op, and the ops that libraries wrap around it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from math import prod
from typing import Any

from tf2torch.checkpoint import Tensor
from tf2torch.checkpoint.layouts import UNKNOWN, tensorflow_order
from tf2torch.checkpoint.stated_layer import is_all_zeros
from tf2torch.graph.core import Layer, Node
from tf2torch.graph.patterns.activations import activations_of
from tf2torch.graph.patterns.matching import Matcher, layer
from tf2torch.graph.patterns.values import TRIALS

_MAX_WRAPPERS = 6
_PER_AXIS = ("kernel_size", "pool_size", "strides", "dilation_rate", "output_padding")
_POOLS = {"MaxPool": "MaxPooling2D", "AvgPool": "AveragePooling2D"}
_POOLS |= {"MaxPool3D": "MaxPooling3D", "AvgPool3D": "AveragePooling3D"}


def kernel_layer(ops: Matcher, tensor: str) -> Iterator[Layer]:
    for found in _wrapped(ops, tensor, _MAX_WRAPPERS):
        if not _has_stored_shapes(found):
            continue
        if found.kind.endswith("Conv1D") and found.attrs["padding"] == "valid":
            yield from _causal(ops, found)
        yield found


def embedding(ops: Matcher, tensor: str) -> Iterator[Layer]:
    pattern = "ResourceGather(W(embeddings), x) | Gather(W(embeddings), x) | Gather(W(embeddings), x, 0)"
    found = ops.first(pattern, tensor)
    if not found or ops.node(tensor).attrs.get("batch_dims"):
        return
    weights, x = ops.weights(found, "embeddings"), found["x"]
    shape = weights["embeddings"].shape
    if len(shape) == 2 and shape == ops.fixed_shape(found["embeddings"]) and ops.constant(x) is None:
        wrapped = ops.first(f"Select(Less(x, 0), x + {shape[0]}, x)", x)  # Keras 3 counts from the end
        for ids in [wrapped["x"], x] if wrapped else [x]:
            yield layer("Embedding", [ids], weights, input_dim=shape[0], output_dim=shape[1])


def _wrapped(ops: Matcher, tensor: str, depth: int) -> Iterator[Layer]:
    """Each wrapper asks for the layers inside it, and changes their settings."""
    if depth:
        for wrapper in (_activated, _biased, _unflattened, _squeezed, _dilated, _channels_first, _separable):
            yield from wrapper(ops, tensor, depth - 1)
    for core in (_given, _dense, _einsum, _convolution, _transposed, _pooling):
        yield from core(ops, tensor)


def _given(ops: Matcher, tensor: str) -> Iterator[Layer]:
    """One of TFLite's layers, which may have the same ops around it as TensorFlow's."""
    node = ops.node(tensor)
    if isinstance(node, Layer) and not node.is_custom and (node.kind == "Dense" or "strides" in node.attrs):
        settings = {name: list(value) if isinstance(value, tuple) else value for name, value in node.attrs.items()}
        yield layer(node.kind, node.inputs, node.weights, **settings)


def _changed(inner: Layer, x: str = "", **settings: Any) -> Layer:
    return replace(inner, inputs=[x] if x else inner.inputs, attrs={**inner.attrs, **settings})


def _is_bare(inner: Layer) -> bool:
    """Whether it has a kernel, and nothing after it yet."""
    if inner.attrs.get("activation") != "linear":
        return False
    if not inner.attrs["use_bias"]:
        return True
    # TFLite's ops must have a bias, and get zeros where the real one is added later.
    is_from_tflite = inner.weights.get("kernel", inner.weights["bias"]).layout in ("OHWI", "1HWO", "OI")
    return is_from_tflite and is_all_zeros(inner.weights["bias"])


def _activated(ops: Matcher, tensor: str, depth: int) -> Iterator[Layer]:
    for name, x in activations_of(ops, tensor):
        for inner in _wrapped(ops, x, depth):
            is_across_channels = not name.endswith("softmax") or inner.attrs.get("data_format") != "channels_first"
            if inner.attrs.get("activation") == "linear" and is_across_channels:
                yield _changed(inner, activation=name)


def _biased(ops: Matcher, tensor: str, depth: int) -> Iterator[Layer]:
    found = ops.first("x + W(bias) | (first := BiasAdd(x, W(bias)))", tensor)
    if not found or not (shape := ops.fixed_shape(found["bias"])):
        return
    weights, rank = ops.weights(found, "bias"), max(ops.rank(found["x"]), 2)
    axes = [1] if "first" in found else ops.spanned_axes(found["bias"], rank)
    for inner in filter(_is_bare, _wrapped(ops, found["x"], depth)):
        biased = replace(_changed(inner, use_bias=True), weights=inner.weights | weights)
        if inner.kind == "EinsumDense":
            letters = inner.attrs["equation"].rpartition(">")[2][-len(shape) :]
            sizes = (ops.sizes(found["x"]) or ())[-len(shape) :]
            if (
                "first" not in found
                and letters.isalpha()
                and len(sizes) == len(shape)
                and weights["bias"].shape == shape
            ):
                varying = [letter for letter, ours, its in zip(letters, shape, sizes, strict=True) if ours == its]
                yield _changed(biased, bias_axes="".join(varying))
            continue
        channel = 1 if inner.attrs.get("data_format") == "channels_first" else rank - 1
        if axes in ([], [channel]) and weights["bias"].shape == (_width(ops, inner, found["x"], channel),):
            yield biased


def _width(ops: Matcher, inner: Layer, output: str, channel: int) -> object:
    sizes = ops.sizes(output)
    return inner.attrs.get("units") or inner.attrs.get("filters") or (sizes and sizes[channel])


def _dense(ops: Matcher, tensor: str) -> Iterator[Layer]:
    kernel = "(W(kernel) | (flipped := Transpose(W(kernel), _)))"  # an order that changes nothing is gone by now
    found, attrs = ops.first(f"MatMul(x, {kernel}) | BatchMatMul(x, {kernel})", tensor), ops.node(tensor).attrs
    if not found or attrs.get("transpose_a") or attrs.get("adj_x"):
        return
    weights, shape = ops.weights(found, "kernel"), ops.fixed_shape(found["kernel"])
    stored = weights["kernel"]
    is_flipped = ("flipped" in found) != bool(attrs.get("transpose_b") or attrs.get("adj_y"))
    if len(shape) == 2 and stored.shape == shape and not (stored.layout and not is_flipped):
        result = layer("Dense", [found["x"]], weights, units=shape[0 if is_flipped else 1], **_BARE)
        yield _changed(result, kernel_layout="OI") if is_flipped and not stored.layout else result


_BARE: dict[str, Any] = {"activation": "linear", "use_bias": False}


def _unflattened(ops: Matcher, tensor: str, depth: int) -> Iterator[Layer]:
    """Tensordot joins the leading axes for a MatMul, and parts them again."""
    if not (found := ops.first("Reshape(y, _)", tensor)):
        return
    for inner in _wrapped(ops, found["y"], depth):
        if inner.kind != "Dense":
            continue
        for flat in ops.match("Reshape(x | Reshape(x, _), _)", inner.inputs[0]):
            x, units = flat["x"], inner.attrs["units"]
            is_joined = ops.reshapes(inner.inputs[0], x, lambda shape: [prod(shape[:-1]), shape[-1]])
            if is_joined and ops.reshapes(tensor, x, lambda shape: [*shape[:-1], units]):  # noqa: B023
                yield _changed(inner, x)


def _einsum(ops: Matcher, tensor: str) -> Iterator[Layer]:
    if not (found := ops.first("Einsum(x, W(kernel))", tensor)):
        return
    equation, weights = ops.node(tensor).attrs["equation"], ops.weights(found, "kernel")
    shape = ops.graph.type_of(tensor).shape
    letters = re.fullmatch(r"(\.\.\.)?[a-zA-Z]+,[a-zA-Z]+->(?(1)\.\.\.)([a-zA-Z]+)", equation)
    if letters and shape and weights["kernel"].shape == ops.fixed_shape(found["kernel"]):
        output_shape = list(shape[-len(letters[2]) :] if letters[1] else shape[1:])
        settings = {"equation": equation, "output_shape": output_shape, "bias_axes": None}
        yield layer("EinsumDense", [found["x"]], weights, **settings, **_BARE)


def _window(node: Node, **attributes: str) -> dict[str, Any] | None:
    """The settings that all sliding windows have, and those that these attributes give for each spatial axis."""
    is_first = node.attrs.get("data_format", "NHWC").startswith("NC")
    if node.attrs["padding"] not in ("SAME", "VALID"):
        return None
    settings: dict[str, Any] = {}
    for name, attribute in {"strides": "strides", **attributes}.items():
        sizes = list(node.attrs.get(attribute) or [1] * len(node.attrs["strides"]))
        settings[name] = sizes[2:] if is_first else sizes[1:-1]
        if prod(sizes) != prod(settings[name]):  # it also slides over the batch or the channels
            return None
    data_format = "channels_first" if is_first else "channels_last"
    return {**settings, "padding": node.attrs["padding"].lower(), "data_format": data_format}


def _convolution(ops: Matcher, tensor: str) -> Iterator[Layer]:
    found = ops.first("Conv2D(x, W(kernel)) | Conv3D(x, W(kernel)) | DepthwiseConv2dNative(x, W(kernel))", tensor)
    window = _window(ops.node(tensor), dilation_rate="dilations") if found else None
    if not found or not window or not (shape := ops.fixed_shape(found["kernel"])):
        return
    weights, x, (*size, inputs, outputs) = ops.weights(found, "kernel"), found["x"], shape
    settings = {"kernel_size": size, **window, **_BARE}
    if prod(weights["kernel"].shape[-1:]) != outputs and not weights["kernel"].layout:
        return
    if ops.kind(tensor) == "DepthwiseConv2dNative":
        yield layer("DepthwiseConv2D", [x], weights, depth_multiplier=outputs, **settings)
        return
    sizes = ops.sizes(x)
    channels = sizes[1 if window["data_format"] == "channels_first" else -1] if sizes else None
    groups = channels // inputs if isinstance(channels, int) else 1
    yield layer(ops.kind(tensor), [x], weights, filters=outputs, **settings, groups=groups)


def _transposed(ops: Matcher, tensor: str) -> Iterator[Layer]:
    flat = "Conv2DBackpropInput(size, (applied := W(kernel) | Transpose(W(kernel), order)), x)"
    found = ops.first(f"{flat} | Conv3DBackpropInput(size, (applied := W(kernel)), x)", tensor)
    window = _window(ops.node(tensor), dilation_rate="dilations") if found else None
    if not found or not window or not (shape := ops.fixed_shape(found["applied"])):
        return
    weights, (*size, filters, _) = ops.weights(found, "kernel"), shape
    if "order" in found and (weights["kernel"].layout, ops.integers(found["order"])) != ("OHWI", [1, 2, 0, 3]):
        return
    first = 2 if window["data_format"] == "channels_first" else 1
    extras = set()  # by how much the output is longer than Keras makes it, when given no output padding
    for trial in TRIALS:
        given, wanted = ops.shape(found["x"], trial), ops.integers(found["size"], trial)
        if not given or not wanted or len(wanted) != len(given) or wanted[1 if first == 2 else -1] != filters:
            return
        extras.add(
            tuple(wanted[first + axis] - (given[first + axis] - 1) * s for axis, s in enumerate(window["strides"]))
        )
    if len(extras) > 1 or (weights["kernel"].shape[-2:] != shape[-2:] and not weights["kernel"].layout):
        return
    spans = [(k - 1) * d + 1 for k, d in zip(size, window["dilation_rate"], strict=True)]
    is_same, tails = window["padding"] == "same", list(extras.pop())
    usual = [s if is_same else max(s, k) for s, k in zip(window["strides"], spans, strict=True)]
    padding = [tail - (k % 2 if is_same else k) for tail, k in zip(tails, spans, strict=True)]
    if tails == usual or all(0 <= p < s for p, s in zip(padding, window["strides"], strict=True)):
        settings = {"kernel_size": size, **window, "output_padding": None if tails == usual else padding, **_BARE}
        yield layer(f"Conv{len(size)}DTranspose", [found["x"]], weights, filters=filters, **settings)


def _pooling(ops: Matcher, tensor: str) -> Iterator[Layer]:
    node = ops.node(tensor)
    if ops.kind(tensor) in _POOLS and len(node.inputs) == 1 and (window := _window(node, pool_size="ksize")):
        yield layer(_POOLS[node.kind], node.inputs, **window)


def _separable(ops: Matcher, tensor: str, depth: int) -> Iterator[Layer]:
    for second in _convolution(ops, tensor):
        is_pointwise = second.attrs["kernel_size"] == second.attrs["strides"] == [1, 1] and second.attrs["groups"] == 1
        if not is_pointwise or ops.kind(second.inputs[0]) not in ("DepthwiseConv2dNative", "BatchToSpaceND"):
            continue
        for first in filter(_is_bare, _wrapped(ops, second.inputs[0], depth)):
            if first.kind == "DepthwiseConv2D" and first.attrs["data_format"] == second.attrs["data_format"]:
                weights = {"depthwise_kernel": first.weights["kernel"], "pointwise_kernel": second.weights["kernel"]}
                yield layer("SeparableConv2D", first.inputs, weights, filters=second.attrs["filters"], **first.attrs)


def _squeezed(ops: Matcher, tensor: str, depth: int) -> Iterator[Layer]:
    """A 1D layer runs as a 2D one, with an axis of size 1."""
    if not (found := ops.first("Squeeze(y) | Reshape(y, _)", tensor)):
        return
    for inner in _wrapped(ops, found["y"], depth):
        expanded = ops.first("ExpandDims(x, _) | Reshape(x, _)", inner.inputs[0])
        if "2D" not in inner.kind or not expanded:
            continue
        first = 2 if inner.attrs["data_format"] == "channels_first" else 1
        for spare, length in enumerate(inner.attrs.get("kernel_size") or inner.attrs["pool_size"]):
            if (
                length == 1
                and _adds_axis(ops, inner.inputs[0], first + spare)
                and _drops_axis(ops, tensor, first + spare)
            ):
                settings = {name: [inner.attrs[name][1 - spare]] for name in _PER_AXIS if inner.attrs.get(name)}
                yield replace(_changed(inner, expanded["x"], **settings), kind=inner.kind.replace("2D", "1D"))


def _adds_axis(ops: Matcher, tensor: str, axis: int) -> bool:
    x, operand = ops.node(tensor).inputs
    if ops.kind(tensor) == "ExpandDims":
        return ops.axes(operand, 4) == [axis]
    return ops.rank(x) == 3 and ops.reshapes(tensor, x, lambda shape: [*shape[:axis], 1, *shape[axis:]])


def _drops_axis(ops: Matcher, tensor: str, axis: int) -> bool:
    node = ops.node(tensor)
    if node.kind == "Squeeze":
        return [dropped % 4 for dropped in node.attrs.get("squeeze_dims", ())] == [axis]
    is_spare = (ops.sizes(node.inputs[0]) or ())[axis : axis + 1] == (1,)
    return is_spare and ops.reshapes(tensor, node.inputs[0], lambda shape: [*shape[:axis], *shape[axis + 1 :]])


def _channels_first(ops: Matcher, tensor: str, depth: int) -> Iterator[Layer]:
    """On a CPU, Keras moves the channels to the end for a layer, and back again."""
    if not (y := ops.before_channels_first(tensor)):
        return
    for inner in _wrapped(ops, y, depth):
        is_movable = inner.attrs.get("data_format") == "channels_last" and "softmax" not in inner.attrs.get(
            "activation", ""
        )
        if is_movable and (x := ops.before_channels_last(inner.inputs[0])):
            yield _changed(inner, x, data_format="channels_first")


def _dilated(ops: Matcher, tensor: str, depth: int) -> Iterator[Layer]:
    """TensorFlow dilates by moving pixels into the batch, after padding the image to a multiple of the rate."""
    found = ops.first("BatchToSpaceND(y, rate, crops)", tensor)
    if not found or not (blocks := ops.integers(found["rate"])):
        return
    for inner in _wrapped(ops, found["y"], depth):
        spread = ops.first("SpaceToBatchND(x, rate, pads)", inner.inputs[0])
        if not spread or ops.integers(spread["rate"]) != blocks or "Transpose" in inner.kind:
            continue
        channels = [1] if inner.attrs.get("data_format") == "channels_first" else []  # a block of 1 passes over them
        rate = blocks[len(channels) :]
        plain = {"strides": [1] * len(rate), "dilation_rate": [1] * len(rate), "padding": "valid"}
        if blocks != channels + rate or any(inner.attrs.get(name) != value for name, value in plain.items()):
            continue
        totals = [(size - 1) * step for size, step in zip(channels + inner.attrs["kernel_size"], blocks, strict=True)]
        same = [side for total in totals for side in (total // 2, total - total // 2)]
        if channels and any((ops.integers(spread["pads"], 0) or [1])[:2]):
            continue
        for padding, wanted in (("valid", [0] * len(same)), ("same", same)):
            if all(_net_padding(ops, spread["pads"], found["crops"], trial) == wanted for trial in TRIALS):
                yield _changed(inner, spread["x"], dilation_rate=rate, padding=padding)


def _net_padding(ops: Matcher, pads: str, crops: str, trial: int) -> list[int] | None:
    added, removed = ops.integers(pads, trial), ops.integers(crops, trial)
    return [a - b for a, b in zip(added, removed, strict=True)] if added and removed else None


def _causal(ops: Matcher, inner: Layer) -> Iterator[Layer]:
    if found := ops.first("Pad(x, pads)", inner.inputs[0]):
        before = (inner.attrs["kernel_size"][0] - 1) * inner.attrs["dilation_rate"][0]
        wanted = [0, 0, before, 0, 0, 0] if inner.attrs["data_format"] == "channels_last" else [0, 0, 0, 0, before, 0]
        if inner.kind == "Conv1D" and ops.integers(found["pads"]) == wanted:
            yield _changed(inner, found["x"], padding="causal")


def _has_stored_shapes(found: Layer) -> bool:
    """Whether its kernels are stored as this kind of layer holds them, and not just reshaped to fit."""
    size = found.attrs.get("kernel_size")
    if size is None:
        return True
    kernels = {name: _in_keras_order(weight) for name, weight in found.weights.items() if name != "bias"}
    if len(size) == 1 and any(weight.layout in ("OHWI", "1HWO") for weight in found.weights.values()):
        return all(shape[:-2] in ((1, *size), (*size, 1)) for shape in kernels.values())
    return all(list(shape[:-2]) == ([1] * len(size) if "point" in name else size) for name, shape in kernels.items())


def _in_keras_order(kernel: Tensor) -> tuple[int, ...]:
    if kernel.layout in ("", UNKNOWN):
        return kernel.shape
    return tuple(kernel.shape[axis] for axis in tensorflow_order(kernel.layout))
