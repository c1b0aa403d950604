"""Make the two models' layers comparable: join a kernel with a bias stored apart, and cut what one side fuses."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

from tf2torch.inference.parts import Destination, Layer, Origin, Part

AnyLayer = TypeVar("AnyLayer", Origin, Destination)

_BIAS_WORD = re.compile(r"(?<![a-z])(b|bias|biases)(?![a-z])", re.IGNORECASE)
_KERNEL_WORD = re.compile(r"(?<![a-z])(w|weight|weights|kernel|filter|f)(?![a-z])", re.IGNORECASE)


def with_biases_joined(layers: list[AnyLayer], parts: Sequence[Part]) -> list[AnyLayer]:
    """By what a vector is added to; where it never ran, by names such as `w_fc` and `b_fc`."""
    kernels = {_KERNEL_WORD.sub("*", layer.name): layer for layer in layers if _KERNEL_WORD.search(layer.route[-1])}
    joined = set()
    for part in parts:
        bias, holders = part.layer, {other.layer for other in part.added_to}
        if part.position < 0 and _BIAS_WORD.search(bias.route[-1]):
            holders = set(filter(None, [kernels.get(_BIAS_WORD.sub("*", bias.name))]))
        if any(not set(other.after) <= set(part.after) for other in part.added_to):
            continue  # a tied table, which has this bias in only one of its uses
        if len(holders) == 1 and bias.is_vector and _takes_bias(holder := holders.pop(), bias.size):
            holder.has_bias = True
            if isinstance(holder, Origin):
                holder.tensors |= bias.tensors
                holder.loose["bias"], holder.rows = next(iter(bias.tensors)), bias.size
            else:
                holder.keys["bias"], holder.shapes["bias"] = bias.keys["weight"], bias.shape
            joined.add(bias)
    return [layer for layer in layers if layer not in joined]


def _takes_bias(layer: Layer, size: int) -> bool:
    return layer.family == "plain" and not layer.has_bias and size in (layer.rows, *layer.shape)


def cut_fused(own: Sequence[Part], other: Sequence[Part], family_of: Callable[[Part], Hashable]) -> None:
    """Cut each layer that the other model has too few of, but has as siblings whose rows add up to it.

    Shapes do not tell it from others of its shape, so those are cut too, in both models, and pair up again.
    """
    surplus = Counter(part.label for part in own)
    surplus.subtract(part.label for part in other)
    siblings: dict[Hashable, list[Part]] = {}
    for part in other:
        if part.layer.family == "plain" and part.rows and surplus[part.label] < 0:
            siblings.setdefault((family_of(part), part.label[1] // part.rows), []).append(part)
    cuts: dict[tuple[int, int], tuple[int, ...]] = {}
    for group in siblings.values():
        # The layer that follows may be a sibling too, if the family is only a shared scope.
        for count in range(len(group), 1, -1):
            rows = tuple(sorted((part.rows for part in group[:count]), reverse=True))
            cuts.setdefault((sum(rows), sum(part.label[1] for part in group[:count])), rows)
    wanted = {(part.rows, part.layer.size) for part in own if surplus[part.label] > 0 and not part.layer.cuts}
    for layer in (part.layer for part in (*own, *other) if part.layer.family == "plain" and not part.layer.cuts):
        layer.cuts = cuts.get((layer.rows, layer.size), ()) if (layer.rows, layer.size) in wanted else ()
