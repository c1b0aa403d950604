"""Layers that keep every axis but the channels: dense layers, norms, activations, clips and merges."""

import tensorflow as tf

from tests.random_models.design import Way

ACTIVATIONS = {
    "relu": ("F.relu({})", "nn.ReLU()"),
    "relu6": ("F.relu6({})", "nn.ReLU6()"),
    "tanh": ("torch.tanh({})", "nn.Tanh()"),
    "sigmoid": ("torch.sigmoid({})", "nn.Sigmoid()"),
    "elu": ("F.elu({})", "nn.ELU()"),
    "selu": ("F.selu({})", "nn.SELU()"),
    "gelu": ("F.gelu({})", "nn.GELU()"),
    "swish": ("F.silu({})", "nn.SiLU()"),
    "mish": ("F.mish({})", "nn.Mish()"),
    "softplus": ("F.softplus({})", "nn.Softplus()"),
    "softsign": ("F.softsign({})", "nn.Softsign()"),
}


def activated(design, name, code):
    if name is None:
        return code
    if name == "hard_sigmoid":
        return f"F.hardsigmoid({code})" if design.is_keras3 else f"(0.2 * ({code}) + 0.5).clamp(0.0, 1.0)"
    return ACTIVATIONS[name][0].format(code)


def fused_activation(design):
    return design.pick(None, None, None, "relu", "relu", "tanh", "swish", "elu", "sigmoid", "hard_sigmoid")


def either(function, module, layout="any"):
    """A layer without weights, as a function and as a module."""
    return Way(function, layout), Way("self.op(x)", layout, setup=f"self.op = {module}")


def dense(design, x, units=None):
    units, bias, activation = units or design.width(), design.chance(0.8), fused_activation(design)
    layer = design.layer("Dense", units, activation, use_bias=bias)
    module, rule = f"nn.Linear({x.channels}, {units}, bias={bias})", {"layer": "dense"}
    codes = ["self.layer(x)", "self.layer(x)", "F.linear(x, self.layer.weight, self.layer.bias)"]
    return design.add(layer, x, *(Way(activated(design, activation, code), "last", module, rule) for code in codes))


def shared_dense(design, x):
    """One layer, called twice."""
    layer = design.layer("Dense", x.channels, "tanh")
    code = "x = torch.tanh(self.layer(x))\ntorch.tanh(self.layer(x))"
    way = Way(code, "last", f"nn.Linear({x.channels}, {x.channels})", {"layer": "dense"})
    return design.add(layer, x, way, tensor=layer(layer(x.tensor)))


def nested_dense(design, x):
    """A model inside the model."""
    units, name = design.width(), design.name("nested")
    inner = design.keras.Sequential([design.keras.layers.Dense(units, "relu", name=f"{name}_dense")], name=name)
    rule = {"from": f"{name}/{name}_dense", "layer": "dense"}
    return design.add(inner, x, Way("F.relu(self.layer(x))", "last", f"nn.Linear({x.channels}, {units})", rule))


def einsum_dense(design, x):
    if x.rank != 1:
        return None
    units, equation = design.width(), "abc,cd->abd"
    layer = design.layer("EinsumDense", equation, (None, units), bias_axes="d")
    rule = {"layer": "einsum_dense", "with": {"equation": equation}}
    return design.add(layer, x, Way("self.layer(x)", "last", f"nn.Linear({x.channels}, {units})", rule))


def batch_norm(design, x):
    eps = design.pick(1e-3, 1e-3, 1e-5, 1e-2)
    layer = design.layer("BatchNormalization", epsilon=eps, scale=design.chance(0.8))
    module = f"nn.BatchNorm{max(x.rank, 1)}d({x.channels}, eps={eps})"
    return design.add(layer, x, Way("self.layer(x)", "first", module, {"layer": "batch_norm"}))


def layer_norm(design, x):
    if x.channels < 3:
        return None
    eps = design.pick(1e-3, 1e-5, 1e-6)
    module, rule = f"nn.LayerNorm({x.channels}, eps={eps})", {"layer": "layer_norm"}
    by_hand = (
        "centred = x - x.mean(-1, keepdim=True)\n"
        f"centred * torch.rsqrt(centred.square().mean(-1, keepdim=True) + {eps}) * self.layer.weight + self.layer.bias"
    )
    ways = (Way(code, "last", module, rule) for code in ("self.layer(x)", "self.layer(x)", by_hand))
    return design.add(design.layer("LayerNormalization", epsilon=eps), x, *ways)


def group_norm(design, x):
    if not x.rank or min(x.sizes) < 2:
        return None
    groups = design.pick(*(n for n in range(1, x.channels + 1) if x.channels % n == 0))
    modules = [f"nn.GroupNorm({groups}, {x.channels}, eps=1e-3)"]
    if groups == x.channels:
        modules.append(f"nn.InstanceNorm{x.rank}d({groups}, eps=1e-3, affine=True)")
    ways = (Way("self.layer(x)", "first", module, {"layer": "group_norm"}) for module in modules)
    return design.add(design.layer("GroupNormalization", groups), x, *ways)


def rms_norm(design, x):
    if not design.is_keras3 or x.channels < 2:
        return None
    eps = design.pick(1e-6, 1e-3)
    way = Way("self.layer(x)", "last", f"nn.RMSNorm({x.channels}, eps={eps})", {"layer": "rms_norm"})
    return design.add(design.layer("RMSNormalization", epsilon=eps), x, way)


def unit_norm(design, x):
    if x.channels < 3 or not x.has_weights:
        return None
    return design.add(design.layer("UnitNormalization"), x, Way("F.normalize(x, p=2.0, dim=AXIS)"))


def prelu(design, x):
    layer = design.layer("PReLU", shared_axes=list(range(1, x.rank + 1)) or None)
    return design.add(layer, x, Way("self.layer(x)", "first", f"nn.PReLU({x.channels})", {"layer": "prelu"}))


def activation(design, x):
    name = design.pick(*ACTIVATIONS)
    layer = design.layer("ReLU", max_value=6.0) if name == "relu6" else design.layer("Activation", name)
    function, module = activated(design, name, "x"), ACTIVATIONS[name][1]
    ways = either(function, module)
    if name in ("relu", "relu6", "swish", "elu"):
        ways += either(function.replace("(x)", "(x, inplace=True)"), module.replace("()", "(inplace=True)"))
    return design.add(layer, x, *ways)


def leaky_relu(design, x):
    slope = design.pick(0.01, 0.1, 0.2, 0.3)
    ways = either(f"F.leaky_relu(x, negative_slope={slope})", f"nn.LeakyReLU({slope})")
    return design.add(design.layer("LeakyReLU", slope), x, *ways, Way(f"torch.where(x > 0.0, x, {slope} * x)"))


def softmax(design, x):
    if x.channels < 2:
        return None
    return design.add(design.layer("Softmax"), x, *either("x.softmax(AXIS)", "nn.Softmax(dim=AXIS)"))


def clip(design, x):
    low, high = design.pick(-0.5, -1.0, -4.0, -10.0), design.pick(1.0, 2.5, 6.0, 20.0)
    if design.chance(0.4):
        ways = either(f"x.clamp(min=0.0, max={high})", f"nn.Hardtanh(0.0, {high})")
        return design.add(design.layer("ReLU", max_value=high), x, *ways, Way(f"F.relu(x).clamp(max={high})"))
    tensor = (design.keras.ops.clip if design.is_keras3 else tf.clip_by_value)(x.tensor, low, high)
    ways = either(f"x.clamp(min={low}, max={high})", f"nn.Hardtanh({low}, {high})")
    return design.add(design.name("clip"), x, *ways, tensor=tensor)


def arithmetic(design, x):
    """Ops that are applied to a tensor, with no layer."""
    ops = design.keras.ops if design.is_keras3 else tf.math
    function, code = design.pick(
        (lambda t: ops.log(ops.abs(t) + 0.5), "torch.log(x.abs() + 0.5)"),
        (lambda t: ops.sqrt(ops.square(t) + 0.1), "(x.square() + 0.1).sqrt()"),
        (lambda t: ops.maximum(t, -2.0), "x.clamp(min=-2.0)"),
        (lambda t: ops.exp(ops.minimum(t, 3.0)), "torch.exp(x.clamp(max=3.0))"),
    )
    return design.add(design.name("arithmetic"), x, Way(code), tensor=function(x.tensor))


def threshold(design, x):
    edge = design.pick(0.1, 0.5)
    ways = either(f"x * (x > {edge})", f"nn.Threshold({edge}, 0.0)")
    return design.add(design.layer("ReLU", threshold=edge), x, *ways)


def rescaling(design, x):
    scale, offset = design.pick((2.0, -1.0), (0.5, 0.25), (3.0, 0.5))
    return design.add(design.layer("Rescaling", scale, offset), x, Way(f"x * {scale} + {offset}"))


def pixel_scaling(design, x):
    return design.add(design.layer("Rescaling", 1 / 127.5, -1.0), x, Way("x / 127.5 - 1.0"))


def normalization(design, x):
    scale = design.pick(1, 1, 50)
    mean = [round(design.rng.uniform(-2, 2) * scale, 2) for _ in range(x.channels)]
    variance = [round(design.rng.uniform(0.3, 3) * scale**2, 2) for _ in range(x.channels)]
    way = Way(f"(x - x.new_tensor({mean})) / x.new_tensor({variance}).sqrt()", "last")
    return design.add(design.layer("Normalization", mean=mean, variance=variance), x, way)


def dropout(design, x):
    ways = either("F.dropout(x, 0.25, training=self.training)", "nn.Dropout(0.25)")
    return design.add(design.layer("Dropout", 0.25), x, *ways)


MERGES = {
    "Add": "x + y",
    "Subtract": "x - y",
    "Multiply": "x * y",
    "Average": "(x + y) / 2",
    "Maximum": "torch.maximum(x, y)",
    "Minimum": "torch.minimum(x, y)",
    "Concatenate": "torch.cat([x, y], dim=AXIS)",
}


def merge(design, x, y):
    if not x.rank and x.channels == y.channels and design.chance(0.2):
        layer = design.layer("Dot", axes=-1)
        return design.add(layer, x, Way("(x * y).sum(-1, keepdim=True)"), y=y, tensor=layer([x.tensor, y.tensor]))
    kind = design.pick("Add", *MERGES) if x.channels == y.channels else "Concatenate"
    layer = design.layer(kind)
    return design.add(layer, x, Way(MERGES[kind]), y=y, tensor=layer([x.tensor, y.tensor]))


WITH_WEIGHTS = [
    dense,
    dense,
    shared_dense,
    nested_dense,
    einsum_dense,
    batch_norm,
    batch_norm,
    layer_norm,
    group_norm,
    rms_norm,
    prelu,
]
WITHOUT_WEIGHTS = [
    activation,
    activation,
    leaky_relu,
    clip,
    clip,
    threshold,
    rescaling,
    dropout,
    unit_norm,
    softmax,
    arithmetic,
]
