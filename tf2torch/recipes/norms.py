"""Normalisation layers."""

import numpy as np

from tf2torch.common.dtypes import DTYPES
from tf2torch.mapping import specs
from tf2torch.mapping.patterns import Pattern
from tf2torch.plan import build
from tf2torch.plan.build import ShapeError
from tf2torch.plan.expr import Expr
from tf2torch.recipes.layer import BIAS, Layer, Misfit, Supplied, Weights, recipe

_GAMMA = ("gamma", "scale", "weight", "g")
_BETA = ("beta", "offset", "bias", "b")
_MEAN = ("moving_mean", "running_mean")
_VARIANCE = ("moving_variance", "running_var", "moving_var")


@recipe("batch_norm", fold_bias=specs.text(Pattern))
def batch_norm(layer: Layer, fold_bias: Layer | None = None) -> Weights:
    """BatchNormalization to nn.BatchNorm1d, 2d and 3d. `fold_bias` names the layer just before it."""
    mean = layer.need(_MEAN)
    if mean.ndim != 1:
        raise Misfit(f"its moving_mean has shape {mean.shape}, but torch normalises over one axis")
    if fold_bias:
        bias = _bias_to_fold(fold_bias, mean.shape[0])
        layer.remarks.absorbed += bias.sources()
        mean = build.combine(np.subtract, mean, bias)  # (x + bias) - mean = x - (mean - bias)
    return {
        **_affine(layer, like=mean),
        "running_mean": mean,
        "running_var": layer.need(_VARIANCE, mean.shape),
        "num_batches_tracked": Supplied(build.full((), 0, DTYPES["int64"])),
    }


@recipe("layer_norm")
def layer_norm(layer: Layer) -> Weights:
    """LayerNormalization to nn.LayerNorm."""
    if layer.get(_MEAN):
        raise Misfit("it has moving statistics, as a batch norm does")
    if note := _unlike_torch(layer):
        layer.remarks.notes.append(note)  # with no name in it, so that a deep model gets it once
    # A lone `bias` is a dense layer's, so only the unmistakable spellings can stand without gamma.
    return _affine(layer, like=layer.get(("beta", "offset")) or layer.need(_GAMMA))


@recipe("group_norm")
def group_norm(layer: Layer) -> Weights:
    """GroupNormalization to nn.GroupNorm, or to nn.InstanceNorm with affine=True."""
    return layer_norm(layer)


def _unlike_torch(layer: Layer) -> str:
    settings = layer.settings
    if settings.get("rms_scaling") is True:
        return (
            "A LayerNormalization has rms_scaling=True, which neither nn.LayerNorm nor nn.RMSNorm computes. Give "
            "it a module of your own: weight * x / sqrt(x.var(-1, correction=0, keepdim=True) + eps)."
        )
    if layer.has("scale") and "axis" in settings and "center" not in settings:
        return "An RMSNormalization does not subtract the mean, so it needs nn.RMSNorm, and not nn.LayerNorm."
    # tf-keras counts the axes from the front and stores no rank, so only a gap between them shows there.
    axis = settings.get("axis") if "groups" not in settings else None
    axes = sorted(one for one in (axis if isinstance(axis, list) else [axis]) if isinstance(one, int))
    if axes and (axes[-1] < -1 or (axes[0] * axes[-1] > 0 and axes[-1] - axes[0] >= len(axes))):
        return f"A LayerNormalization works on the axes {axes}, and nn.LayerNorm on the last. Move them there first."
    return ""


def _bias_to_fold(before: Layer, channels: int) -> Expr:
    try:
        bias = before.main(BIAS, [1])
    except Misfit as misfit:  # the batch norm itself fits, so it must not be passed over
        raise ShapeError(f"the layer in `fold_bias` has nothing to fold: {misfit}.") from None
    if bias.shape != (channels,):
        raise ShapeError(f"the layer in `fold_bias` has {bias.shape[0]} channels, but this one {channels}.")
    return bias


def _affine(layer: Layer, like: Expr) -> Weights:
    return {
        "weight": layer.get(_GAMMA, like.shape) or Supplied(build.full(like.shape, 1, like.dtype)),
        "bias": layer.get(_BETA, like.shape) or Supplied(build.full(like.shape, 0, like.dtype)),
    }
