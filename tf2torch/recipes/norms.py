"""Normalisation layers."""

import numpy as np

from tf2torch.common.dtypes import DTYPES
from tf2torch.plan import build
from tf2torch.plan.build import ShapeError
from tf2torch.plan.expr import Expr
from tf2torch.recipes.layer import OTHER_LAYER, Misfit, StoredLayer, Supplied, Weights
from tf2torch.recipes.record import Constructor, Settings, Shapes, recipe
from tf2torch.recipes.spellings import (
    BETA,
    BIAS,
    GAMMA,
    MEAN,
    RENORM,
    VARIANCE,
)

_AFFINE = ("gamma?scale", "beta?center")


def _build_batch_norm(settings: Settings, shapes: Shapes) -> Constructor:
    """Keras' config does not show which class is needed, so the caller adds `rank`, the number of the input's axes."""
    kwargs = {"eps": settings.get("epsilon", 1e-3), "momentum": round(1 - settings.get("momentum", 0.99), 12)}
    return Constructor(f"nn.BatchNorm{max(settings['rank'] - 2, 1)}d", shapes["running_mean"], kwargs)


def _build_layer_norm(settings: Settings, shapes: Shapes) -> Constructor:
    if settings.get("rms_scaling"):
        raise Misfit("it has rms_scaling=True, which no stock module computes")
    return Constructor("nn.LayerNorm", (shapes["weight"],), {"eps": settings.get("epsilon", 1e-3)})


def _build_group_norm(settings: Settings, shapes: Shapes) -> Constructor:
    (channels,), groups = shapes["weight"], settings.get("groups", 32)
    args = (channels if groups == -1 else groups, channels)
    return Constructor("nn.GroupNorm", args, {"eps": settings.get("epsilon", 1e-3)})


@recipe(
    "batch_norm",
    keras={
        "BatchNormalization SyncBatchNormalization": (
            *_AFFINE,
            "moving_mean",
            "moving_variance",
            *(f"{name}?renorm" for name in RENORM),
        )
    },
    spellings=(*GAMMA, *BETA, *MEAN, *VARIANCE),
    family="batch_norm",
    modules=("nn._BatchNorm",),
    channels_first=True,
    is_one_op=True,
    options={"fold_bias": OTHER_LAYER},
    build=_build_batch_norm,
)
def batch_norm(layer: StoredLayer, fold_bias: StoredLayer | None = None) -> Weights:
    """BatchNormalization to nn.BatchNorm1d, 2d and 3d. `fold_bias` names the layer just before it."""
    mean = layer.need(MEAN)
    if mean.ndim != 1:
        raise Misfit(f"its moving_mean has shape {mean.shape}, but torch normalises over one axis")
    if fold_bias:
        bias = _bias_to_fold(fold_bias, mean.shape[0])
        layer.remarks.absorbed += bias.sources()
        mean = build.combine(np.subtract, mean, bias)  # (x + bias) - mean = x - (mean - bias)
    return {
        **_affine(layer, like=mean),
        "running_mean": mean,
        "running_var": layer.need(VARIANCE, mean.shape),
        "num_batches_tracked": Supplied(build.full((), 0, DTYPES["int64"])),
    }


@recipe(
    "layer_norm",
    keras={"LayerNormalization": _AFFINE},
    spellings=(*GAMMA, *BETA),
    modules=("nn.LayerNorm",),
    is_one_op=True,
    build=_build_layer_norm,
)
def layer_norm(layer: StoredLayer) -> Weights:
    """LayerNormalization to nn.LayerNorm."""
    if layer.get(MEAN):
        raise Misfit("it has moving statistics, as a batch norm does")
    if note := _unlike_torch(layer):
        layer.remarks.notes.append(note)  # with no name in it, so that a deep model gets it once
    # A lone `bias` is a dense layer's, so only the unmistakable spellings can stand without gamma.
    return _affine(layer, like=layer.get(("beta", "offset")) or layer.need(GAMMA))


@recipe(
    "group_norm",
    keras={"GroupNormalization": _AFFINE},
    spellings=(*GAMMA, *BETA),
    modules=("nn.GroupNorm", "nn._InstanceNorm"),
    channels_first=True,
    is_one_op=True,
    named="group_?norm|instance",
    build=_build_group_norm,
)
def group_norm(layer: StoredLayer) -> Weights:
    """GroupNormalization to nn.GroupNorm, or to nn.InstanceNorm with affine=True."""
    return layer_norm(layer)


def _is_rms_norm(layer: StoredLayer, module: object) -> bool:
    """Only RMSNormalization calls its weight `scale`, and has no `center` in its config."""
    return layer.has("scale") and "center" not in layer.settings


@recipe(
    "rms_norm",
    keras={"RMSNormalization": ("scale",)},
    spellings=GAMMA,
    modules=("nn.RMSNorm",),
    is_one_op=True,
    named="rms",
    shown_by=_is_rms_norm,
    build=lambda settings, shapes: Constructor(
        "nn.RMSNorm", (shapes["weight"],), {"eps": settings.get("epsilon", 1e-6)}
    ),
)
def rms_norm(layer: StoredLayer) -> Weights:
    """RMSNormalization to nn.RMSNorm, or to a module of your own with one `weight`."""
    if layer.get((*BETA, *MEAN)):
        raise Misfit("it has an offset or moving statistics, which an RMS norm does not")
    scale = layer.need(GAMMA)
    if "center" in layer.settings:
        layer.note("its config is that of a norm that uses the mean, which nn.RMSNorm does not.")
    elif note := _misplaced_axes(layer, "An RMSNormalization", "nn.RMSNorm"):
        layer.remarks.notes.append(note)
    return {"weight": scale}


def _unlike_torch(layer: StoredLayer) -> str:
    settings = layer.settings
    if settings.get("rms_scaling") is True:
        return (
            "A LayerNormalization has rms_scaling=True, which neither nn.LayerNorm nor nn.RMSNorm computes. Give "
            "it a module of your own: weight * x / sqrt(x.var(-1, correction=0, keepdim=True) + eps)."
        )
    if layer.has("scale") and "axis" in settings and "center" not in settings:
        return "An RMSNormalization does not subtract the mean, so it needs nn.RMSNorm, and not nn.LayerNorm."
    return _misplaced_axes(layer, "A LayerNormalization", "nn.LayerNorm")


def _misplaced_axes(layer: StoredLayer, keras: str, module: str) -> str:
    settings = layer.settings
    # tf-keras counts the axes from the front and stores no rank, so only a gap between them shows there.
    axis = settings.get("axis") if "groups" not in settings else None
    axes = sorted(one for one in (axis if isinstance(axis, list) else [axis]) if isinstance(one, int))
    if axes and (axes[-1] < -1 or (axes[0] * axes[-1] > 0 and axes[-1] - axes[0] >= len(axes))):
        return f"{keras} works on the axes {axes}, and {module} on the last. Move them there first."
    return ""


def _bias_to_fold(before: StoredLayer, channels: int) -> Expr:
    try:
        bias = before.main(BIAS, [1])
    except Misfit as misfit:  # the batch norm itself fits, so it must not be passed over
        raise ShapeError(f"the layer in `fold_bias` has nothing to fold: {misfit}.") from None
    if bias.shape != (channels,):
        raise ShapeError(f"the layer in `fold_bias` has {bias.shape[0]} channels, but this one {channels}.")
    return bias


def _affine(layer: StoredLayer, like: Expr) -> Weights:
    return {
        "weight": layer.get(GAMMA, like.shape) or Supplied(build.full(like.shape, 1, like.dtype)),
        "bias": layer.get(BETA, like.shape) or Supplied(build.full(like.shape, 0, like.dtype)),
    }
