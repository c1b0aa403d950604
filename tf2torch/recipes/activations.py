"""Activations that have weights."""

from math import prod

from tf2torch.common.specs import BOOLEAN
from tf2torch.plan import build
from tf2torch.plan.build import ShapeError
from tf2torch.recipes.layer import StoredLayer, Weights
from tf2torch.recipes.record import Constructor, Settings, Shapes, is_a, recipe

_ALPHA = ("alpha", "alphas")


def _build_prelu(settings: Settings, shapes: Shapes) -> Constructor:
    shape = shapes["weight"]
    return Constructor("nn.PReLU", shape, {}) if len(shape) == 1 else Constructor("tf2torch.nn.PReLU", (shape,), {})


@recipe(
    "prelu",
    keras={"PReLU": ("alpha",)},
    spellings=_ALPHA,
    modules=("nn.PReLU",),
    channels_first=True,
    options={"shared": BOOLEAN, "channels_first": BOOLEAN},
    variants=({}, {"shared": False}),
    variants_for=lambda layer, module: [{}, {"shared": False}] if is_a(module, ["nn.PReLU"]) else [{"shared": False}],
    shown_by=lambda layer, module: layer.get(_ALPHA) is not None,
    build=_build_prelu,
)
def prelu(layer: StoredLayer, shared: bool = True, channels_first: bool = False) -> Weights:
    """PReLU to nn.PReLU, or with `shared: false` to tf2torch.nn.PReLU."""
    alpha = layer.main(_ALPHA, range(5))
    if not alpha.ndim:
        return {"weight": build.reshape(alpha, (1,))}
    # The layer does not store which axis holds the channels, but slopes along the first alone give it away.
    looks_first = alpha.ndim > 1 and alpha.shape[0] == prod(alpha.shape) > 1
    moved = build.permute(alpha, (alpha.ndim - 1, *range(alpha.ndim - 1)))
    if not shared:
        if looks_first and not channels_first:
            layer.note(
                f"its slopes of shape {alpha.shape} were read with the channels last. If the model has them "
                "first, use nn.PReLU and leave out `shared: false`."
            )
        return {"weight": alpha if channels_first else moved}
    if looks_first and not channels_first:
        layer.note(
            f"its slopes of shape {alpha.shape} were read with the channels first. If the model has them last, "
            f"use tf2torch.nn.PReLU({moved.shape}), and add `with: {{shared: false}}`."
        )
    elif prod((alpha if channels_first else moved).shape[1:]) > 1:
        first = f"tf2torch.nn.PReLU({alpha.shape}), and add `with: {{shared: false, channels_first: true}}`"
        last = f"tf2torch.nn.PReLU({moved.shape}), and add `with: {{shared: false}}`"
        advice = first if channels_first else f"{last}. If the model has its channels first, use {first}"
        raise ShapeError(
            f"its alpha of shape {alpha.shape} differs by position, which nn.PReLU cannot hold. Use {advice}."
        )
    return {"weight": build.reshape(alpha, (prod(alpha.shape),))}
