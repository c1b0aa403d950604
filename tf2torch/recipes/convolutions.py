"""Convolutions, with one to three spatial axes."""

from typing import Any

from tf2torch.plan import build
from tf2torch.plan.expr import Expr
from tf2torch.recipes.layer import Misfit, StoredLayer, Weights
from tf2torch.recipes.linear import KERNEL_AND_BIAS
from tf2torch.recipes.record import Axes, Constructor, Settings, Shapes, Sublayer, is_a, recipe
from tf2torch.recipes.spellings import (
    BIAS,
    KERNEL,
)

_DEPTHWISE = ("depthwise_kernel", "depthwise_weights", "depthwise_filter")
_POINTWISE = ("pointwise_kernel", "pointwise_weights", "pointwise_filter")
CONV = Axes("... i o", "o i ...")
_TRANSPOSED = Axes("... o i", "i o ...")
_MODULES = ("nn.Conv1d", "nn.Conv2d", "nn.Conv3d")


def _window(settings: Settings) -> dict[str, Any]:
    """The stride and dilation, where they are not torch's default."""
    given = {"stride": settings.get("strides", 1), "dilation": settings.get("dilation_rate", 1)}
    sizes = {name: (size,) if isinstance(size, int) else tuple(size) for name, size in given.items()}
    return {name: size[0] if len(set(size)) == 1 else size for name, size in sizes.items() if set(size) != {1}}


def _build(kind: str, channels: tuple[int, int], groups: int, settings: Settings, shapes: Shapes) -> Constructor:
    kernel, padding, kwargs = shapes["weight"][2:], settings.get("padding", "valid"), _window(settings)
    if padding not in ("valid", "same"):
        raise Misfit(f"its padding is {padding}, so its input must be padded before a plain convolution")
    if groups > 1:
        kwargs["groups"] = groups
    if "bias" not in shapes:
        kwargs["bias"] = False
    prefix = "tf2torch.nn.Same" if padding == "same" else "nn."
    return Constructor(f"{prefix}{kind}{len(kernel)}d", (*channels, kernel), kwargs)


def _build_conv(settings: Settings, shapes: Shapes) -> Constructor:
    (outputs, inputs, *_), groups = shapes["weight"], settings.get("groups", 1)
    return _build("Conv", (inputs * groups, outputs), groups, settings, shapes)


def _build_depthwise(settings: Settings, shapes: Shapes) -> Constructor:
    return _build_conv({**settings, "groups": shapes["weight"][0] // settings.get("depth_multiplier", 1)}, shapes)


def _build_separable(settings: Settings, shapes: Shapes) -> Constructor:
    (middle, _, *kernel), multiplier = shapes["depthwise.weight"], settings.get("depth_multiplier", 1)
    if len(kernel) != 2:
        raise Misfit("it needs two modules, a depthwise convolution and a pointwise one")
    kwargs = {"padding": settings.get("padding", "valid"), "depth_multiplier": multiplier, **_window(settings)}
    args = (middle // multiplier, shapes["pointwise.weight"][0], tuple(kernel))
    return Constructor("tf2torch.nn.SeparableConv2d", args, {**kwargs, "bias": "pointwise.bias" in shapes})


def _build_transposed(settings: Settings, shapes: Shapes) -> Constructor:
    if settings.get("output_padding") is not None:
        raise Misfit("it has an `output_padding`, which the frameworks count differently")
    inputs, outputs, *kernel = shapes["weight"]
    made = _build("ConvTranspose", (inputs, outputs), 1, settings, shapes)
    stride = made.kwargs.get("stride", 1)
    strides = [stride] * len(kernel) if isinstance(stride, int) else stride
    extra = tuple(max(step - size, 0) for step, size in zip(strides, kernel, strict=True))
    if any(extra) and settings.get("padding", "valid") == "valid":
        return made._replace(kwargs={**made.kwargs, "output_padding": extra})
    return made


@recipe(
    "conv",
    keras={"Conv1D Conv2D Conv3D": KERNEL_AND_BIAS},
    spellings=(*KERNEL, *BIAS),
    axes=CONV,
    modules=_MODULES,
    also_in=("nn.Linear",),
    channels_first=True,
    is_one_op=True,
    build=_build_conv,
)
def conv(layer: StoredLayer) -> Weights:
    """Conv1D, Conv2D and Conv3D to nn.Conv1d, nn.Conv2d and nn.Conv3d."""
    kernel = layer.main(KERNEL, [3, 4, 5])
    if "output_padding" in layer.settings:
        layer.note("its config is that of a transposed convolution, which needs `layer: conv_transpose`.")
    layer.remarks.settings["transposed"] = (
        False,
        "the module is a transposed convolution. Use `layer: conv_transpose`.",
    )
    return {"weight": CONV.to_torch(kernel), **layer.bias(kernel.shape[-1])}


@recipe(
    "depthwise_conv",
    keras={"DepthwiseConv1D DepthwiseConv2D": ("depthwise_kernel", "bias?use_bias")},
    spellings=(*_DEPTHWISE, *KERNEL, *BIAS),
    axes=CONV,  # once its channels and their multiples are merged into outputs
    modules=_MODULES,
    also_in=("nn.Linear",),
    channels_first=True,
    is_one_op=True,
    named="depthwise",
    shown_by=lambda layer, module: is_a(module, _MODULES) and 1 < module.groups == module.in_channels,
    build=_build_depthwise,
)
def depthwise_conv(layer: StoredLayer) -> Weights:
    """DepthwiseConv to a convolution with one group for each input channel."""
    weight = _grouped(layer.main((*_DEPTHWISE, *KERNEL), [3, 4]))
    return {"weight": weight, **layer.bias(weight.shape[0])}


@recipe(
    "separable_conv",
    keras={"SeparableConv1D SeparableConv2D": ("depthwise_kernel", "pointwise_kernel", "bias?use_bias")},
    spellings=(*_DEPTHWISE, *_POINTWISE, *BIAS),
    sublayers=(Sublayer("depthwise", "depthwise"), Sublayer("pointwise", "pointwise")),
    shown_by=lambda layer, module: layer.get(_POINTWISE) is not None,
    build=_build_separable,
)
def separable_conv(layer: StoredLayer) -> Weights:
    """SeparableConv to two convolutions, `depthwise` and `pointwise`."""
    pointwise = layer.need(_POINTWISE)
    depthwise = _grouped(layer.main(_DEPTHWISE, [3, 4]))
    pointwise = layer.need(_POINTWISE, (*[1] * (depthwise.ndim - 2), depthwise.shape[0], *pointwise.shape[-1:]))
    bias = {f"pointwise.{name}": value for name, value in layer.bias(pointwise.shape[-1]).items()}
    return {"depthwise.weight": depthwise, "pointwise.weight": CONV.to_torch(pointwise), **bias}


@recipe(
    "conv_transpose",
    keras={"Conv1DTranspose Conv2DTranspose Conv3DTranspose": KERNEL_AND_BIAS},
    spellings=(*KERNEL, *BIAS),
    axes=_TRANSPOSED,
    modules=("nn.ConvTranspose1d", "nn.ConvTranspose2d", "nn.ConvTranspose3d"),
    channels_first=True,
    is_one_op=True,
    named="transpos|deconv",
    build=_build_transposed,
)
def conv_transpose(layer: StoredLayer) -> Weights:
    """Conv1DTranspose to Conv3DTranspose, to nn.ConvTranspose1d, 2d and 3d."""
    kernel = layer.main(KERNEL, [3, 4, 5])
    if "I" in kernel.sources()[0].layout:  # TFLite and Keras 1 store it as they do a plain convolution's
        kernel = build.permute(kernel, (*range(kernel.ndim - 2), kernel.ndim - 1, kernel.ndim - 2))
    layer.remarks.settings["transposed"] = (True, "the module is a plain convolution. Use nn.ConvTranspose.")
    return {"weight": _TRANSPOSED.to_torch(kernel), **layer.bias(kernel.shape[-2])}


def _grouped(kernel: Expr) -> Expr:
    *spatial, channels, multiplier = kernel.shape
    return CONV.to_torch(build.reshape(kernel, (*spatial, 1, channels * multiplier)))
