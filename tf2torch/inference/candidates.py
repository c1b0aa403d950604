"""The candidate conversions of a link's weights. The torch module's type chooses the recipe."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import permutations
from typing import Any, NamedTuple

from tf2torch.common.boxes import Shape
from tf2torch.common.text import shared_depth
from tf2torch.inference.layers import Link, SourceLayer, TargetLayer
from tf2torch.inference.layout_context import LayoutContext
from tf2torch.inference.locally_connected import local_conversions
from tf2torch.inference.proposal import FlatRule, Ops, layer_rule, tensor_rule
from tf2torch.inference.reshaping import rearrange, reorder_blocks, reshapings
from tf2torch.inference.source_layers import read_with
from tf2torch.plan.build import ShapeError
from tf2torch.plan.expr import Expr
from tf2torch.recipes import RECIPES, Misfit, StoredLayer, Supplied
from tf2torch.recipes.record import Options, Recipe, is_a
from tf2torch.recipes.registry import is_indicated, likeliest_first, recipe_of_module, traits_of

_NEUTRAL = {"bias": 0.0, "num_batches_tracked": 0}
_COUNTER = "num_batches_tracked"


class RecipeChoice(NamedTuple):
    recipe: str  # empty to copy each tensor by itself
    options: dict[str, Any]


class TrialConversion:
    """Raises what the recipe raises. `fault` says why the result does not fit the torch layer, if it does not."""

    def __init__(self, link: Link, choice: RecipeChoice, context: LayoutContext) -> None:
        self.choice, self._link = choice, link
        self._source_layers, self._target_layers = link.source_layers, link.target_layers
        self._keys = [_keys(layer) for layer in self._target_layers]
        self._loose = [
            source_layer.loose if choice.recipe else _all_loose(source_layer) for source_layer in self._source_layers
        ]
        made = [
            read_with(choice.recipe, o.node, **choice.options) if choice.recipe else {} for o in self._source_layers
        ]
        self._made = list(made[0])
        self._supplied = [name for name, value in made[0].items() if isinstance(value, Supplied)]
        shapes = [
            {name: (value if isinstance(value, Expr) else value.value).shape for name, value in tensors.items()}
            | {name: source_layer.tensors[path].shape for name, path in loose.items()}
            for tensors, source_layer, loose in zip(made, self._source_layers, self._loose, strict=True)
        ]
        self.folds: dict[SourceLayer, str] = {}
        self.layouts: list[Ops] = [[]]  # for the main tensor
        self.joined_shape: Shape = ()
        self.shapes_fit = False
        self._reshapings: dict[str, Ops] = {}
        self.fault = self._check_alike(shapes) or self._fit_shapes(shapes) or self._fit_names(shapes[0], context)

    def _check_alike(self, shapes: list[dict[str, Shape]]) -> str:
        sources = {(*held, "", *loose) for held, loose in zip(shapes, self._loose, strict=True)}
        targets = {tuple(place_of(keys)[1].items()) for keys in self._keys}
        if len(sources) > 1 or len(targets) > 1:
            return "only some of the layers that one model fuses have a bias"
        return ""

    def _fit_shapes(self, shapes: list[dict[str, Shape]]) -> str:
        wanted = [dict(zip(_keys(layer), layer.shapes.values(), strict=True)) for layer in self._target_layers]
        source_layer, first = self._source_layers[0], self._target_layers[0]
        if "weight" not in wanted[0] and first.role == "qkv":
            return "its key and value have other widths than its query, which only Keras' own layer is paired for"
        for name in (name for name in wanted[0] if name in shapes[0]):
            shape, goal = shapes[0][name], wanted[0][name]
            is_main = name == next(iter(wanted[0]))
            if len(self._link.pairs) > 1:
                if any(held[name][1:] != shape[1:] for held in shapes):
                    return "the layers that one model fuses take inputs of different sizes"
                shape = (sum(held[name][0] for held in shapes), *shape[1:])
                self.joined_shape = shape if is_main else self.joined_shape
                shape = ((first.cuts and shape[0]) or self._link.pairs[0][0].rows, *shape[1:])
            elif is_main:
                self.joined_shape = shape
            is_free = not self.choice.recipe or not first.is_stock or source_layer.node.tensor is not None
            is_free = is_free or 2 < len(shape) < len(goal)  # a Conv1D as a Conv2d whose kernel is as wide as a word
            options = reshapings(
                shape, goal, is_free and is_main and first.family == "plain" and not source_layer.compound
            )
            if not options:
                return f"its {name} would have the shape {shape}, where the torch model has {goal}"
            self.layouts, self._reshapings[name] = options if is_main else self.layouts, options[0]
        self.shapes_fit = bool(self._reshapings)
        return "" if self.shapes_fit else "they are different kinds of layer"

    def _fit_names(self, shapes: dict[str, Shape], context: LayoutContext) -> str:
        keys, source_layer = self._keys[0], self._source_layers[0]
        for name in (name for name in shapes if name not in keys and name not in self._supplied):
            if name == "bias" and len(self._link.pairs) == 1 and (norm := context.norm_after(source_layer)):
                self.folds[norm] = self._loose[0].get("bias", source_layer.name)
            else:
                advice = ""
                if name == "bias" and not context.is_recorded:
                    advice = ". If a batch norm follows it, add `omit: bias`, and `fold_bias` there"
                if getattr(self._target_layers[0].module, "affine", True) is False:
                    advice = ". Build it with affine=True"
                return f"it has a {name}, and the torch layer has none{advice}"
        is_norm = source_layer.family == "batch_norm"
        missing = [name for name in keys if name not in shapes and name not in _NEUTRAL]
        missing = [name for name in missing if not (is_norm and name == "weight")]
        return f"it has no {missing[0]}, and the torch layer has one" if missing else ""

    def rules(
        self,
        layout: int = 0,
        options: dict[str, Any] | None = None,
        rows: Ops | None = None,
        columns: Ops | None = None,
    ) -> list[FlatRule]:
        keys, loose = self._keys[0], self._loose[0]
        ops = {name: [*self._joining(rows or []), *reshaping] for name, reshaping in self._reshapings.items()}
        main = next(iter(ops))
        ops[main] = [*self._joining(rows or []), *self.layouts[layout], *(columns or [])]
        made = [name for name in self._made if name in keys and name not in loose]
        rules = [self._layer_rule(made, ops, {**self.choice.options, **(options or {})})] if made else []
        for name in keys:
            targets = [each[name] for each in self._keys]
            if name in loose:
                rules.append(tensor_rule([paths[name] for paths in self._loose], targets, ops[name]))
            elif name not in made:
                for layer, key in zip(self._target_layers, targets, strict=True):
                    shape = list(layer.shapes[name])
                    value = _NEUTRAL.get(name, 1.0)
                    constant = {"value": value, "shape": shape, "dtype": "float32"} if name != _COUNTER else value
                    rules.append({"to": key, "constant": constant})
        return rules

    def _joining(self, rows: Ops) -> Ops:
        sizes = [target.rows for target, _ in self._link.pairs]
        if len(self._source_layers) > 1:
            return [{"concat": 0}, *rows]
        if len(self._target_layers) > 1:
            return [*rows, {"split": 0 if len(set(sizes)) == 1 else {"axis": 0, "sizes": sizes}}]
        return [*rows, *reorder_blocks([source.index for _, source in self._link.pairs])]

    def _layer_rule(self, made: list[str], ops: dict[str, Ops], options: dict[str, Any]) -> FlatRule:
        places = [place_of({name: keys[name] for name in made}) for keys in self._keys]
        steps = {name: ops[name] for name in made if ops.get(name)}
        is_uniform = len(steps) == len(made) and all(each == steps[made[0]] for each in steps.values())
        return layer_rule(
            [source_layer.name for source_layer in self._source_layers],
            [module for module, _ in places],
            self.choice.recipe,
            options,
            omit=[name for name in self._made if name not in made],
            rename={name: own for name, own in places[0][1].items() if own != name},
            ops=steps[made[0]] if is_uniform else steps,
        )


def _keys(layer: TargetLayer) -> dict[str, str]:
    """A recurrent recipe writes torch's own names, suffixes and all."""
    return {key.rpartition(".")[2]: key for key in layer.members} if layer.family == "recurrent" else layer.keys


def place_of(names: dict[str, str]) -> tuple[str, dict[str, str]]:
    """The module that holds all of these keys or modules, and their names within it."""
    routes = {standard: name.split(".") for standard, name in names.items()}
    depth = shared_depth([route[:-1] for route in routes.values()])
    within = {standard: ".".join(route[depth:]) for standard, route in routes.items()}
    return ".".join(next(iter(routes.values()))[:depth]), within


def _all_loose(source_layer: SourceLayer) -> dict[str, str]:
    if source_layer.family == "batch_norm":
        return source_layer.loose
    is_only_a_bias = source_layer.has_bias and len(source_layer.tensors) == 1
    return dict(zip(["bias"] if is_only_a_bias else ["weight", "bias"], source_layer.tensors, strict=False))


@dataclass
class Candidate:
    rules: list[FlatRule]
    difference: str = ""  # what sets it apart from the first candidate
    is_unlikely: bool = False  # taken only if recorded values prove it
    folds: dict[SourceLayer, str] = field(default_factory=dict)  # batch norms that must take in a bias, and its path
    reorders: dict[SourceLayer, Ops] = field(default_factory=dict)  # norms on the same flattened axis


def candidates_of(link: Link, context: LayoutContext) -> list[Candidate]:
    """The conversions that fit, the likeliest first. Raises Misfit, with the reason, if there is none."""
    if not link.is_whole or min(len(link.source_layers), len(link.target_layers)) > 1:
        raise Misfit("the two models fuse these layers differently")
    if len(link.pairs) == 1 and (orders := local_conversions(link.source_layers[0], link.target_layers[0])):
        return [Candidate(rules, "the order of its axes") for rules in orders]
    reasons: list[tuple[int, str]] = []
    for choice in _choices(link.source_layers[0], link.target_layers[0]):
        try:
            trial = TrialConversion(link, choice, context)
        except ShapeError as error:  # the right recipe, and it has advice
            reasons.append((0, str(error).rstrip(".")))
        except Misfit:
            continue
        else:
            if not trial.fault:
                return list(_variants(trial, link, context))
            reasons.append((1 if trial.shapes_fit else 2, trial.fault))
    raise Misfit(min(reasons, key=lambda reason: reason[0])[1] if reasons else "they are different kinds of layer")


def _choices(source_layer: SourceLayer, target_layer: TargetLayer) -> Iterator[RecipeChoice]:
    if source_layer.family != target_layer.family:
        return
    layer, module = StoredLayer(source_layer.node), target_layer.module
    for recipe in _recipes_for(source_layer, target_layer):
        try:
            variants = recipe.variants_for(layer, module) if recipe.variants_for else recipe.variants
        except Misfit:
            continue
        placement = _placement(target_layer) if "cell" in recipe.options else {}
        yield from (RecipeChoice(recipe.name, {**options, **placement}) for options in variants)
    is_a_kernel_twice = target_layer.is_stock and len(source_layer.shape) > 1 and len(source_layer.members) > 1
    if source_layer.family != "recurrent" and not is_a_kernel_twice and not source_layer.cuts and not target_layer.cuts:
        yield RecipeChoice("", {})


def _recipes_for(source_layer: SourceLayer, target_layer: TargetLayer) -> list[Recipe]:
    """Those of the source layer's recipes that the torch module can hold, the likeliest first."""
    module, class_name = target_layer.module, type(target_layer.module).__name__
    fitting = likeliest_first((RECIPES[name] for name in source_layer.recipes), source_layer.node, class_name, module)
    own = recipe_of_module(module)
    if source_layer.family != "plain" or (own and own.sublayers):
        return fitting
    if own:
        return [recipe for recipe in fitting if is_a(module, (*recipe.modules, *recipe.also_in))]
    if len(source_layer.members) == len(target_layer.members) == 1 and not source_layer.cuts:
        # A lone parameter may be anything, in any layout, so it is copied unless something shows what it is.
        return [r for r in fitting if not r.axes and is_indicated(r, source_layer.node, class_name, module)]
    return fitting


def _placement(target_layer: TargetLayer) -> Options:
    is_cell = target_layer.members[0].endswith(("_ih", "_hh"))
    place = {"cell": is_cell, "index": target_layer.stage, "reverse": target_layer.role == "backward"}
    return {option: value for option, value in place.items() if value}


def _variants(trial: TrialConversion, link: Link, context: LayoutContext) -> Iterator[Candidate]:
    def candidate(difference: str = "", is_unlikely: bool = False, **changes: Any) -> Candidate:
        return Candidate(trial.rules(**changes), difference, is_unlikely, trial.folds)

    source_layer, target_layer, recipe = link.source_layers[0], link.target_layers[0], trial.choice.recipe
    is_transposed = traits_of(target_layer.module).keeps_layout
    first = len(trial.layouts) - 1 if is_transposed and recipe else 0
    yield candidate(layout=first)
    is_usual = is_transposed or (
        target_layer.is_stock and min(len(source_layer.shape), 3) == min(len(target_layer.shape), 3)
    )
    for number in range(len(trial.layouts)):
        if number != first:
            yield candidate("the order of its axes", is_usual, layout=number)
    if recipe == "lstm" and not any("recurrent" in name for name in source_layer.tensors):
        yield candidate("its forget bias", True, options={"forget_bias": 0})
    if recipe in ("lstm", "gru", "rnn") and not target_layer.stage:
        for shape in context.flattened(source_layer, trial.joined_shape[1]):
            yield candidate("whether it follows a Reshape", columns=[rearrange("o (s c) -> o (c s)", c=shape[-1])])
    if recipe not in ("dense", "einsum_dense") or not source_layer.rows:
        return
    if recipe == "dense" and len(target_layer.shape) == 2:
        for shape in context.flattened(source_layer, trial.joined_shape[1]):
            found = candidate(
                "whether it follows a Flatten", options={"flatten": shape if len(shape) > 1 else shape[0]}
            )
            found.reorders = dict.fromkeys(
                context.norms_beside(source_layer, is_after=False), _channels_first(shape[-1])
            )
            yield found
        for start, shape in context.flattened_among_others(source_layer):
            yield candidate("whether it follows a Flatten", options={"flatten": shape, "flatten_start": start})
        widths = context.unflattened(source_layer) if len(link.pairs) == 1 else []
        for channels in widths:
            found = candidate("how its output is reshaped", rows=_channels_first(channels))
            found.reorders = dict.fromkeys(context.norms_beside(source_layer, is_after=True), _channels_first(channels))
            yield found
    for rows in _fused_orders(link, context, trial.joined_shape):
        yield candidate("the order of its rows", True, rows=rows)


ROWS_CHANNELS_FIRST = "(s c) ... -> (c s) ..."


def _channels_first(channels: int) -> Ops:
    return [rearrange(ROWS_CHANNELS_FIRST, c=channels)]


def _fused_orders(link: Link, context: LayoutContext, shape: Shape) -> Iterator[Ops]:
    """Fused projections lie one after the other, in any order, or else head by head."""
    source_layer, parts = link.source_layers[0], len(link.pairs)
    if not context.is_recorded or len({target.rows for target, _ in link.pairs}) > 1:
        return
    orders: list[Ops] = [[]]  # the search among siblings orders the parts of a layer that was cut
    if parts == 1 and len(shape) == 2 and shape[0] == 3 * shape[1] and context.head_counts(source_layer, shape[1]):
        parts, orders = 3, [reorder_blocks(list(order)) for order in permutations(range(3))]
        yield from orders[1:]
    if parts == 1:
        return
    for heads in context.head_counts(source_layer, shape[0] // parts):
        for order in orders:
            if len(link.source_layers) == 1:
                yield [rearrange("(h t d) ... -> (t h d) ...", h=heads, t=parts), *order]
            if len(link.target_layers) == 1 and not link.target_layers[0].role:
                yield [*order, rearrange("(t h d) ... -> (h t d) ...", h=heads, t=parts)]
