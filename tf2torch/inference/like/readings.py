"""The recipes, with their options, that could have made a module of the port from a layer of the source."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tf2torch.inference.like.fingerprints import SourceScope
from tf2torch.inference.source_layers import read_with
from tf2torch.plan.build import ShapeError
from tf2torch.plan.expr import Expr
from tf2torch.recipes import RECIPES, Misfit, Supplied
from tf2torch.recipes.record import Recipe
from tf2torch.recipes.registry import is_indicated, likeliest_first
from tf2torch.recipes.spellings import RECURRENT_KEY

Choice = tuple[str, dict[str, Any]]  # a recipe and its options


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
        node, names = places[0].node, f"{places[0].scope} {key}"
        recipes = [
            recipe for recipe in RECIPES.values() if recipe.family in ("plain", "batch_norm") and not _is_nested(recipe)
        ]
        indicated = {recipe.name for recipe in recipes if is_indicated(recipe, node, names)}
        ordered = sorted(_choices(recipes), key=lambda choice: (choice[0] not in indicated, bool(choice[1])))
        return self._read(places, [*_recurrent(key), *ordered])

    def of_scope(self, place: SourceScope, key: str) -> list[Reading]:
        """The recipes that take several layers at once: attention, two directions, a stack of cells."""
        nested = likeliest_first(filter(_is_nested, RECIPES.values()), place.node)
        return self._read([place], [*_recurrent(key), *_choices(nested)])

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
    if "gates" in layer.node.children and (reading := read([layer], "gru", {"reset_after": False})):
        yield from (value for values in reading.values.values() for value in values if value.sources())


def _is_nested(recipe: Recipe) -> bool:
    return any(sublayer.scopes for sublayer in recipe.sublayers)


def _choices(recipes: Sequence[Recipe]) -> list[Choice]:
    return [(recipe.name, options) for recipe in recipes for options in recipe.variants]


def _recurrent(key: str) -> list[Choice]:
    """The recurrent recipes, placed where the key shows that the layer lies in its torch module."""
    found = RECURRENT_KEY.fullmatch(key.rpartition(".")[2])
    if not found or found[1] not in ("weight_ih", "weight_hh"):
        return []
    place = {"cell": found[2] is None, "index": int(found[2] or 0), "reverse": bool(found[3])}
    placement = {option: value for option, value in place.items() if value}
    choices = _choices([recipe for recipe in RECIPES.values() if recipe.family == "recurrent"])
    unplaced = [(name, options) for name, options in choices if place["cell"] and "cell" not in RECIPES[name].options]
    return unplaced + [(name, options | placement) for name, options in choices if "cell" in RECIPES[name].options]
