"""The ways in which a link's weights could be converted. The torch module's type chooses the recipe."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import permutations
from typing import Any

from torch import nn

from tf2torch.common.boxes import Shape
from tf2torch.inference.clues import Clues
from tf2torch.inference.drafting import Draft, Reading
from tf2torch.inference.links import Link
from tf2torch.inference.parts import Destination, Origin
from tf2torch.inference.proposal import RuleText
from tf2torch.inference.reshaping import Ops, rearrange, reorder_blocks
from tf2torch.plan.build import ShapeError
from tf2torch.recipes import Misfit

_EQUATIONS = {
    3: ["...i,ihd->...hd", "...hd,hdo->...o"],
    4: ["...i,ithd->...thd"],
}


@dataclass
class Way:
    rules: list[RuleText]
    doubt: str = ""  # what sets it apart from the first way
    is_unlikely: bool = False  # taken only if recorded values prove it
    folds: dict[Origin, str] = field(default_factory=dict)  # batch norms that must take in a bias, and its path
    reorders: dict[Origin, Ops] = field(default_factory=dict)  # norms on the same flattened axis


def ways_of(link: Link, clues: Clues) -> list[Way]:
    """The likeliest first. Raises Misfit, with the reason, if there is none."""
    if not link.is_whole or min(len(link.origins), len(link.destinations)) > 1:
        raise Misfit("the two models fuse these layers differently")
    reasons: list[tuple[int, str]] = []
    for reading in _readings(link.origins[0], link.destinations[0]):
        try:
            draft = Draft(link, reading, clues)
        except ShapeError as error:  # the right recipe, and it has advice
            reasons.append((0, str(error).rstrip(".")))
        except Misfit:
            continue
        else:
            if not draft.fault:
                return list(_variants(draft, link, clues))
            reasons.append((1 if draft.shapes_fit else 2, draft.fault))
    raise Misfit(min(reasons, key=lambda reason: reason[0])[1] if reasons else "they are different kinds of layer")


def _readings(origin: Origin, destination: Destination) -> Iterator[Reading]:
    module = destination.module
    if origin.family != destination.family:
        return
    if origin.family == "recurrent":
        yield from _recurrent_readings(origin, destination)
        return
    einsums = [("einsum_dense", {"equation": equation}) for equation in _EQUATIONS.get(len(origin.shape), [])]
    einsums = einsums[::-1] if origin.role == "output" else einsums
    wanted: list[tuple[str, dict[str, Any]]]
    if isinstance(module, nn.modules.conv._ConvNd):
        plain = ["depthwise_conv", "conv"] if 1 < module.groups == module.in_channels else ["conv", "depthwise_conv"]
        wanted = [(name, {}) for name in (["conv_transpose"] if module.transposed else [*plain, "dense"])]
    elif isinstance(module, nn.Embedding | nn.EmbeddingBag):
        wanted = [("embedding", {})]
    elif isinstance(module, nn.GroupNorm):
        wanted = [("group_norm", {})]
    elif len(origin.members) == len(destination.members) == 1 and not destination.is_stock and not origin.cuts:
        wanted = [("prelu", {"shared": False})]
    else:
        wanted = [("dense", {}), *einsums, ("conv", {}), ("depthwise_conv", {}), ("embedding", {})]
        wanted += [("batch_norm", {}), ("layer_norm", {}), ("prelu", {}), ("prelu", {"shared": False})]
    yield from (Reading(name, options) for name, options in wanted if name in origin.recipes)
    is_a_kernel_twice = destination.is_stock and len(origin.shape) > 1 and len(origin.members) > 1
    if not is_a_kernel_twice and not origin.cuts and not destination.cuts:
        yield Reading("", {})


def _recurrent_readings(origin: Origin, destination: Destination) -> Iterator[Reading]:
    place: dict[str, Any] = {"cell": True} if destination.members[0].endswith(("_ih", "_hh")) else {}
    place |= {"index": destination.stage} if destination.stage else {}
    place |= {"reverse": True} if destination.role == "backward" else {}
    yield Reading("lstm", place)
    settings = [getattr(destination.module, "reset_after", True)]
    for reset_after in settings if isinstance(destination.module, nn.RNNBase | nn.RNNCellBase) else [True, False]:
        is_shown = reset_after and any(name.endswith("bias") for name in origin.tensors)
        yield Reading("gru", place if is_shown else {"reset_after": reset_after, **place})
    yield Reading("rnn", place)
    yield Reading("conv_lstm", {})


def _variants(draft: Draft, link: Link, clues: Clues) -> Iterator[Way]:
    def way(doubt: str = "", is_unlikely: bool = False, **changes: Any) -> Way:
        return Way(draft.rules(**changes), doubt, is_unlikely, draft.folds)

    origin, destination, recipe = link.origins[0], link.destinations[0], draft.reading.recipe
    is_transposed = hasattr(destination.module, "nf")  # transformers' Conv1D keeps TensorFlow's layout
    first = len(draft.layouts) - 1 if is_transposed and recipe else 0
    yield way(layout=first)
    is_usual = is_transposed or (destination.is_stock and min(len(origin.shape), 3) == min(len(destination.shape), 3))
    for number in range(len(draft.layouts)):
        yield from [way("the order of its axes", is_usual, layout=number)] if number != first else []
    if recipe == "lstm" and not any("recurrent" in name for name in origin.tensors):
        yield way("its forget bias", True, options={"forget_bias": 0})
    if recipe in ("lstm", "gru", "rnn") and not destination.stage:
        for shape in clues.flattened(origin, draft.joined_shape[1]):
            yield way("whether it follows a Reshape", columns=[rearrange("o (s c) -> o (c s)", c=shape[-1])])
    if recipe not in ("dense", "einsum_dense") or not origin.rows:
        return
    if recipe == "dense" and len(destination.shape) == 2:
        for shape in clues.flattened(origin, draft.joined_shape[1]):
            found = way("whether it follows a Flatten", options={"flatten": shape if len(shape) > 1 else shape[0]})
            found.reorders = dict.fromkeys(clues.norms_beside(origin, is_after=False), _channels_first(shape[-1]))
            yield found
        for start, shape in clues.flattened_among_others(origin):
            yield way("whether it follows a Flatten", options={"flatten": shape, "flatten_start": start})
        for channels in clues.unflattened(origin) if len(link.pairs) == 1 else []:
            found = way("how its output is reshaped", rows=_channels_first(channels))
            found.reorders = dict.fromkeys(clues.norms_beside(origin, is_after=True), _channels_first(channels))
            yield found
    for rows in _fused_orders(link, clues, draft.joined_shape):
        yield way("the order of its rows", True, rows=rows)


def _channels_first(channels: int) -> Ops:
    return [rearrange("(s c) ... -> (c s) ...", c=channels)]


def _fused_orders(link: Link, clues: Clues, shape: Shape) -> Iterator[Ops]:
    """Fused projections lie one after the other, in any order, or else head by head."""
    origin, parts = link.origins[0], len(link.pairs)
    if not clues.is_recorded or len({target.rows for target, _ in link.pairs}) > 1:
        return
    orders: list[Ops] = [[]]  # the search among siblings orders the parts of a layer that was cut
    if parts == 1 and len(shape) == 2 and shape[0] == 3 * shape[1] and clues.head_counts(origin, shape[1]):
        parts, orders = 3, [reorder_blocks(list(order)) for order in permutations(range(3))]
        yield from orders[1:]
    for heads in clues.head_counts(origin, shape[0] // parts) if parts > 1 else []:
        for order in orders:
            if len(link.origins) == 1:
                yield [rearrange("(h t d) ... -> (t h d) ...", h=heads, t=parts), *order]
            if len(link.destinations) == 1 and not link.destinations[0].role:
                yield [*order, rearrange("(t h d) ... -> (h t d) ...", h=heads, t=parts)]
