"""Activations that have weights."""

from math import prod

from tf2torch.mapping.specs import BOOLEAN
from tf2torch.plan import build
from tf2torch.plan.build import ShapeError
from tf2torch.recipes.layer import Layer, Weights, recipe


@recipe("prelu", shared=BOOLEAN, channels_first=BOOLEAN)
def prelu(layer: Layer, shared: bool = True, channels_first: bool = False) -> Weights:
    """PReLU to nn.PReLU, or with `shared: false` to tf2torch.nn.PReLU."""
    alpha = layer.main(("alpha", "alphas"), range(5))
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
