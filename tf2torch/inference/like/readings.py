"""The recipes, with their options, that could have made a module of the port from a layer of the source."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tf2torch.inference.like.fingerprints import SourceScope
from tf2torch.inference.source_layers import read_with
from tf2torch.plan.build import ShapeError
from tf2torch.plan.expr import Expr
from tf2torch.recipes import Misfit, Supplied

Choice = tuple[str, dict[str, Any]]  # a recipe and its options

_RECURRENT_KEY = re.compile(r"weight_[ih]h(?:_l(\d+)(_reverse)?)?")
_RECURRENT: list[Choice] = [
    *(("lstm", options) for options in ({}, {"forget_bias": 0}, {"forget_bias": 1})),
    *(("gru", options) for options in ({}, {"reset_after": True}, {"reset_after": False})),
    ("rnn", {}),
]
_ATTENTION: list[Choice] = [("attention", {}), ("attention", {"separate": True})]
_FEED_FORWARD: list[Choice] = [
    *((name, {}) for name in ("separable_conv", "dense", "embedding", "conv", "depthwise_conv", "conv_transpose")),
    *((name, {}) for name in ("batch_norm", "layer_norm", "group_norm", "prelu")),
    ("prelu", {"shared": False}),
    *(("einsum_dense", {"equation": equation}) for equation in ("abc,cde->abde", "abcd,cde->abe")),
]
# Where two recipes write the same values, the names choose the one that says more.
_SIGNS = {"conv_transpose": "transpos|deconv", "depthwise_conv": "depthwise", "group_norm": "group_?norm|instance"}


@dataclass
class Reading:
    places: Sequence[SourceScope]  # several are joined
    recipe: str
    options: dict[str, Any]
    values: dict[str, list[Expr]]  # by torch's names, one for each place
    supplied: set[str]

    @property
    def bias_axes(self) -> tuple[int, ...]:
        """The weight's axes that its bias may run along. Values cannot tell a convolution from a transposed one."""
        return (0, 1) if self.recipe in ("conv", "conv_transpose") else (0,)


def read(places: Sequence[SourceScope], recipe: str, options: dict[str, Any]) -> Reading | None:
    try:
        made = [read_with(recipe, place.node, **options) for place in places]
    except (Misfit, ShapeError):
        return None
    if any(list(weights) != list(made[0]) for weights in made):
        return None
    parts = {name: [weights[name] for weights in made] for name in made[0]}
    values = {name: [p.value if isinstance(p, Supplied) else p for p in held] for name, held in parts.items()}
    supplied = {name for name, held in parts.items() if all(isinstance(part, Supplied) for part in held)}
    return Reading(places, recipe, options, values, supplied)


class Readings:
    """Remembers what it tried, since finding that a recipe does not fit a large scope walks all of it."""

    def __init__(self) -> None:
        self._known: dict[tuple[object, ...], Reading | None] = {}

    def of_layers(self, places: Sequence[SourceScope], key: str) -> list[Reading]:
        names = f"{places[0].scope} {key}".lower()
        ordered = sorted(_FEED_FORWARD, key=lambda choice: not re.search(_SIGNS.get(choice[0], "$^"), names))
        return self._read(places, [*_recurrent(key), *ordered])

    def of_scope(self, place: SourceScope, key: str) -> list[Reading]:
        """The recipes that take several layers at once: attention, two directions, a stack of cells."""
        return self._read([place], [*_recurrent(key), *_ATTENTION])

    def _read(self, places: Sequence[SourceScope], choices: list[Choice]) -> list[Reading]:
        readings = []
        for recipe, options in choices:
            attempt = (*places, recipe, *options.items())
            if attempt not in self._known:
                self._known[attempt] = read(places, recipe, options)
            readings.append(self._known[attempt])
        return list(filter(None, readings))


def joined_by_recipes(layer: SourceScope) -> Iterator[Expr]:
    """TF1's GRU cell has kernels that are both cut and joined, so that no slice of them survives."""
    reading = read([layer], "gru", {"reset_after": False}) if "gates" in layer.node.children else None
    yield from (value for values in (reading.values.values() if reading else ()) for value in values if value.sources())


def _recurrent(key: str) -> list[Choice]:
    """The key shows where in a torch module the layer lies."""
    found = _RECURRENT_KEY.fullmatch(key.rpartition(".")[2])
    if not found:
        return []
    if found[1] is None:
        return [("conv_lstm", {}), *((recipe, {**options, "cell": True}) for recipe, options in _RECURRENT)]
    placement = ({"index": int(found[1])} if int(found[1]) else {}) | ({"reverse": True} if found[2] else {})
    return [(recipe, options | placement) for recipe, options in _RECURRENT]
