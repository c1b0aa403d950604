"""Layers that slide over, resize or remove the axes between batch and channels."""

import math

import tensorflow as tf

from tests.random_models.design import Way
from tests.random_models.pointwise import activated, dense, either, fused_activation


def _add(design, layer, x, *ways):
    """Add a layer that changes the sizes."""
    tensor = layer(x.tensor)
    sizes = tuple(layer.compute_output_shape((1, *x.sizes, x.channels)))[1:-1]
    return design.add(layer, x, *ways, tensor=tensor, sizes=sizes)


def _each_axis(design, x, *options):
    if design.chance(0.7):
        return (design.pick(*options),) * x.rank
    return tuple(design.pick(*options) for _ in x.sizes)


def _pad_same(spans, strides):
    """Code that works out SAME padding from the input's size, and the amounts as `F.pad` takes them."""
    code, amounts = "", []
    for axis, (span, stride) in enumerate(zip(spans, strides, strict=True)):
        code += f"total{axis} = max({span - 1} - (x.shape[{axis + 2}] - 1) % {stride}, 0)\n"
        amounts = [f"total{axis} // 2", f"total{axis} - total{axis} // 2", *amounts]
    return code, f"({', '.join(amounts)})"


def _paddings(x, padding, spans, strides):
    """Ways to pad a convolution: the code before it, and its own `padding`."""
    if padding == "valid":
        return [("", "0")]
    if padding == "causal":
        return [(f"x = F.pad(x, ({spans[0] - 1}, 0))\n", "0")]
    code, amounts = _pad_same(spans, strides)
    options = [(f"{code}x = F.pad(x, {amounts})\n", "0")]
    if max(strides) == 1:
        options.append(("", "'same'"))
    if max(strides) == 1 or x.is_fixed:
        axes = zip(x.sizes, spans, strides, strict=True)
        totals = [max(span - 1 - (size - 1) % stride, 0) for size, span, stride in axes]
        if all(total % 2 == 0 for total in totals):
            options.append(("", str(tuple(total // 2 for total in totals))))
        else:
            fixed = tuple(side for total in reversed(totals) for side in (total // 2, total - total // 2))
            options.append((f"x = F.pad(x, {fixed})\n", "0"))
    return options


def convolution(design, x, keep_size=False, filters=None):
    if not x.rank:
        return None
    kind = "Conv" if x.rank == 3 or filters else design.pick("Conv", "Conv", "DepthwiseConv", "SeparableConv")
    kernel, ones = _each_axis(design, x, 1, 2, 3, 3, 3, 4, 5), (1,) * x.rank
    strides = ones if keep_size else _each_axis(design, x, 1, 1, 2, 2, 3)
    if kind != "Conv":
        strides = strides[:1] * x.rank  # TensorFlow takes no others
    dilation = _each_axis(design, x, 1, 1, 2) if strides == ones else ones
    spans = [(size - 1) * rate + 1 for size, rate in zip(kernel, dilation, strict=True)]
    padding = "same"
    if not keep_size and design.chance(0.4) and all(n > span for n, span in zip(x.sizes, spans, strict=True)):
        padding = "valid"
    elif kind == "Conv" and x.rank == 1 and design.chance(0.4):
        padding = "causal"
    filters, bias, activation = filters or design.width(), design.chance(0.7), fused_activation(design)
    settings = {"strides": strides, "padding": padding, "dilation_rate": dilation, "use_bias": bias}
    settings |= {"kernel_size": kernel, "activation": activation}
    conv, channels, multiplier = f"nn.Conv{x.rank}d", x.channels, design.pick(1, 1, 2)
    window = f"{kernel}, stride={strides}, padding=PADDING, dilation={dilation}"
    if kind == "Conv":
        groups = 2 if channels % 2 == 0 and filters % 2 == 0 and x.rank < 3 and design.chance(0.2) else 1
        settings |= {"filters": filters, "groups": groups}
        module, rule = f"{conv}({channels}, {filters}, {window}, groups={groups}, bias={bias})", {"layer": "conv"}
    elif kind == "DepthwiseConv":
        settings |= {"depth_multiplier": multiplier}
        module = f"{conv}({channels}, {channels * multiplier}, {window}, groups={channels}, bias={bias})"
        rule = {"layer": "depthwise_conv"}
    else:
        settings |= {"filters": filters, "depth_multiplier": multiplier}
        depthwise = f"{conv}({channels}, {channels * multiplier}, {window}, groups={channels}, bias=False)"
        module = f"nn.Sequential({depthwise}, {conv}({channels * multiplier}, {filters}, 1, bias={bias}))"
        rule = {"layer": "separable_conv", "rename": {"depthwise": "0", "pointwise": "1"}}
    call = activated(design, activation, "self.layer(x)")
    ways = [
        Way(before + call, "first", module.replace("PADDING", own), rule)
        for before, own in _paddings(x, padding, spans, strides)
    ]
    return _add(design, design.layer(f"{kind}{x.rank}D", **settings), x, *ways)


def transposed_convolution(design, x):
    if not x.rank or math.prod(x.sizes) > 150:
        return None
    kernel, strides = _each_axis(design, x, 2, 3, 4), _each_axis(design, x, 1, 2, 2)
    filters, padding = design.width(), design.pick("same", "valid")
    layer = design.layer(f"Conv{x.rank}DTranspose", filters, kernel, strides=strides, padding=padding)
    start, rule = f"nn.ConvTranspose{x.rank}d({x.channels}, {filters}, {kernel}", {"layer": "conv_transpose"}
    module = f"{start}, stride={strides})"
    if padding == "valid":
        return _add(design, layer, x, Way("self.layer(x)", "first", module, rule))
    extras = [size - stride for size, stride in zip(kernel, strides, strict=True)]
    cuts = [f"{extra // 2}:{extra // 2} + x.shape[{axis + 2}] * {strides[axis]}" for axis, extra in enumerate(extras)]
    ways = [Way(f"self.layer(x)[:, :, {', '.join(cuts)}]", "first", module, rule)]
    if all(extra % 2 == 0 for extra in extras):
        module = f"{start}, stride={strides}, padding={tuple(extra // 2 for extra in extras)})"
        ways.append(Way("self.layer(x)", "first", module, rule))
    return _add(design, layer, x, *ways)


def pooling(design, x):
    if not x.rank or min(x.sizes) < 4:
        return None
    size, strides = _each_axis(design, x, 2, 2, 3), _each_axis(design, x, 1, 2, 2)
    kind, padding = design.pick("Max", "Avg"), design.pick("valid", "same")
    layer = design.layer(f"{'Max' if kind == 'Max' else 'Average'}Pooling{x.rank}D", size, strides, padding)
    function, window = f"F.{kind.lower()}_pool{x.rank}d", f"{size}, stride={strides}"
    if padding == "valid":
        return _add(design, layer, x, *either(f"{function}(x, {window})", f"nn.{kind}Pool{x.rank}d({window})", "first"))
    code, amounts = _pad_same(size, strides)
    if kind == "Max":
        code += f"{function}(F.pad(x, {amounts}, value=-math.inf), {window})"
    else:
        code += f"share = {function}(F.pad(torch.ones_like(x), {amounts}), {window})\n"
        code += f"{function}(F.pad(x, {amounts}), {window}) / share"
    return _add(design, layer, x, Way(code, "first"))


def upsampling(design, x):
    if not x.rank or math.prod(x.sizes) > 150:
        return None
    factors, settings, mode = _each_axis(design, x, 2, 2, 3), {}, "mode='nearest'"
    if x.rank == 2 and design.chance(0.5):
        settings, mode = {"interpolation": "bilinear"}, "mode='bilinear', align_corners=False"
    layer = design.layer(f"UpSampling{x.rank}D", factors[0] if x.rank == 1 else factors, **settings)
    arguments = f"scale_factor={factors}, {mode}"
    return _add(design, layer, x, *either(f"F.interpolate(x, {arguments})", f"nn.Upsample({arguments})", "first"))


def resizing(design, x):
    if x.rank != 2:
        return None
    size, method = (design.pick(5, 8, 13), design.pick(5, 8, 13)), "bilinear"
    mode = "mode='bilinear', align_corners=False"
    # With other sizes, a pixel's centre can lie on the border of two, and rounding decides which is nearest.
    if x.is_fixed and all(n % 2 for n in x.sizes) and design.chance(0.6):
        size, method, mode = (8, 8), "nearest", "mode='nearest-exact'"
    ways = either(f"F.interpolate(x, size={size}, {mode})", f"nn.Upsample(size={size}, {mode})", "first")
    return _add(design, design.layer("Resizing", *size, interpolation=method), x, *ways)


def _margins(design, x):
    return tuple((design.pick(0, 1, 2), design.pick(0, 1)) for _ in x.sizes)


def zero_padding(design, x):
    if not x.rank:
        return None
    margins = _margins(design, x)
    layer = design.layer(f"ZeroPadding{x.rank}D", margins[0] if x.rank == 1 else margins)
    amounts = tuple(side for pair in reversed(margins) for side in pair)
    return _add(design, layer, x, *either(f"F.pad(x, {amounts})", f"nn.ConstantPad{x.rank}d({amounts}, 0.0)", "first"))


def cropping(design, x):
    if not x.rank or min(x.sizes) < 5:
        return None
    margins = _margins(design, x)
    layer = design.layer(f"Cropping{x.rank}D", margins[0] if x.rank == 1 else margins)
    cuts = ", ".join(f"{before}:{-after or ''}" for before, after in margins)
    return _add(design, layer, x, Way(f"x[:, :, {cuts}]", "first"), Way(f"x[:, {cuts}]", "last"))


def transposition(design, x):
    if x.rank != 2:
        return None
    ways = Way("x.transpose(2, 3)", "first"), Way("x.permute(0, 2, 1, 3)", "last")
    return _add(design, design.layer("Permute", (2, 1, 3)), x, *ways)


def depth_to_space(design, x):
    if x.rank != 2 or x.channels % 4 or math.prod(x.sizes) > 150 or design.is_keras3:
        return None
    code = "F.pixel_shuffle(x.unflatten(1, (4, -1)).transpose(1, 2).flatten(1, 2), 2)"
    tensor, sizes = tf.nn.depth_to_space(x.tensor, 2), [2 * size for size in x.sizes]
    return design.add(design.name("shuffle"), x, Way(code, "first"), tensor=tensor, sizes=sizes)


def response_norm(design, x):
    if x.rank != 2 or design.is_keras3:
        return None
    tensor = tf.nn.local_response_normalization(x.tensor, depth_radius=1, bias=2.0, alpha=0.1, beta=0.75)
    settings = "3, alpha=0.3, beta=0.75, k=2.0"
    ways = either(f"F.local_response_norm(x, {settings})", f"nn.LocalResponseNorm({settings})", "first")
    return design.add(design.name("lrn"), x, *ways, tensor=tensor)


def rows_as_steps(design, x):
    """From an image to a sequence, as in text recognition."""
    layer = design.layer("Reshape", (x.sizes[0], x.sizes[1] * x.channels))
    return design.add(layer, x, Way("x.flatten(2)", "last"))


def time_distributed(design, x):
    if x.rank != 3:
        return None
    filters = design.width()
    layer = design.layer("TimeDistributed", design.keras.layers.Conv2D(filters, 3, padding="same"))
    code = "self.layer(x.flatten(0, 1).permute(0, 3, 1, 2)).permute(0, 2, 3, 1).unflatten(0, x.shape[:2])"
    return design.add(
        layer, x, Way(code, "last", f"nn.Conv2d({x.channels}, {filters}, 3, padding=1)", {"layer": "conv"})
    )


def global_pooling(design, x):
    if x.mask:
        code = "weight = mask.unsqueeze(-1).to(x.dtype)\n(x * weight).sum(1) / weight.sum(1)"
        return design.add(design.layer("GlobalAveragePooling1D"), x, Way(code, "last"))
    kind, method, short = design.pick(("Average", "mean", "avg"), ("Max", "amax", "max"))
    ways = (
        Way(f"x.{method}({tuple(range(2, x.rank + 2))})", "first"),
        Way(f"x.{method}({tuple(range(1, x.rank + 1))})", "last"),
        Way(f"F.adaptive_{short}_pool{x.rank}d(x, 1).flatten(1)", "first"),
    )
    return design.add(design.layer(f"Global{kind}Pooling{x.rank}D"), x, *ways)


def flatten(design, x):
    """Flatten and Dense. Either the torch code or the mapping puts the features in order."""
    units = design.width()
    layer = design.layer("Dense", units)
    tensor = layer(design.layer("Flatten")(x.tensor))
    module, code = f"nn.Linear({math.prod(x.sizes) * x.channels}, {units})", "self.layer(x.flatten(1))"
    reordered = {"layer": "dense", "with": {"flatten": [*x.sizes, x.channels]}}
    ways = Way(code, "last", module, {"layer": "dense"}), Way(code, "first", module, reordered)
    return design.add(layer, x, *ways, tensor=tensor)


def squeeze_and_excite(design, x):
    if not x.rank:
        return None
    gate = dense(design, global_pooling(design, x), x.channels)
    layer = design.layer("Multiply")
    tensor = layer([x.tensor, design.layer("Reshape", (1,) * x.rank + (x.channels,))(gate.tensor)])
    return design.add(layer, x, Way(f"x * y[:, :{', None' * x.rank}]", "first"), y=gate, tensor=tensor)


WITH_WEIGHTS = [convolution] * 6 + [transposed_convolution] * 2 + [time_distributed, squeeze_and_excite]
WITHOUT_WEIGHTS = [pooling] * 3 + [
    upsampling,
    resizing,
    zero_padding,
    cropping,
    transposition,
    depth_to_space,
    response_norm,
]
