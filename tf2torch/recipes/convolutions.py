"""Convolutions, with one to three spatial axes."""

from tf2torch.plan import build
from tf2torch.plan.expr import Expr
from tf2torch.recipes.layer import KERNEL, Layer, Weights, recipe

_DEPTHWISE = ("depthwise_kernel", "depthwise_weights", "depthwise_filter")
_POINTWISE = ("pointwise_kernel", "pointwise_weights", "pointwise_filter")


@recipe("conv")
def conv(layer: Layer) -> Weights:
    """Conv1D, Conv2D and Conv3D to nn.Conv1d, nn.Conv2d and nn.Conv3d."""
    kernel = layer.main(KERNEL, [3, 4, 5])
    if "output_padding" in layer.settings:
        layer.note("its config is that of a transposed convolution, which needs `layer: conv_transpose`.")
    layer.remarks.settings["transposed"] = (
        False,
        "the module is a transposed convolution. Use `layer: conv_transpose`.",
    )
    return {"weight": channels_first(kernel), **layer.bias(kernel.shape[-1])}


@recipe("depthwise_conv")
def depthwise_conv(layer: Layer) -> Weights:
    """DepthwiseConv to a convolution with one group for each input channel."""
    weight = _grouped(layer.main((*_DEPTHWISE, *KERNEL), [3, 4]))
    return {"weight": weight, **layer.bias(weight.shape[0])}


@recipe("separable_conv")
def separable_conv(layer: Layer) -> Weights:
    """SeparableConv to two convolutions, `depthwise` and `pointwise`."""
    pointwise = layer.need(_POINTWISE)
    depthwise = _grouped(layer.main(_DEPTHWISE, [3, 4]))
    pointwise = layer.need(_POINTWISE, (*[1] * (depthwise.ndim - 2), depthwise.shape[0], *pointwise.shape[-1:]))
    bias = {f"pointwise.{name}": value for name, value in layer.bias(pointwise.shape[-1]).items()}
    return {"depthwise.weight": depthwise, "pointwise.weight": channels_first(pointwise), **bias}


@recipe("conv_transpose")
def conv_transpose(layer: Layer) -> Weights:
    """Conv1DTranspose to Conv3DTranspose, to nn.ConvTranspose1d, 2d and 3d."""
    kernel = layer.main(KERNEL, [3, 4, 5])  # both frameworks swap inputs and outputs here
    if "I" in kernel.sources()[0].layout:  # TFLite and Keras 1 do not, so this was read as a plain convolution's
        kernel = build.permute(kernel, (*range(kernel.ndim - 2), kernel.ndim - 1, kernel.ndim - 2))
    layer.remarks.settings["transposed"] = (True, "the module is a plain convolution. Use nn.ConvTranspose.")
    return {"weight": channels_first(kernel), **layer.bias(kernel.shape[-2])}


def channels_first(kernel: Expr) -> Expr:
    """HWIO to OIHW, for any number of spatial axes."""
    return build.permute(kernel, (kernel.ndim - 1, kernel.ndim - 2, *range(kernel.ndim - 2)))


def _grouped(kernel: Expr) -> Expr:
    *spatial, channels, multiplier = kernel.shape
    return channels_first(build.reshape(kernel, (*spatial, 1, channels * multiplier)))
