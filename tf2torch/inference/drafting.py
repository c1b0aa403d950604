"""Write the rules of one link with one recipe, so that every tensor on both sides is accounted for."""

from __future__ import annotations

from typing import Any, NamedTuple

from tf2torch.common.boxes import Shape
from tf2torch.common.text import shared_depth
from tf2torch.inference.clues import Clues
from tf2torch.inference.links import Link
from tf2torch.inference.origins import read_with
from tf2torch.inference.parts import Destination, Origin
from tf2torch.inference.proposal import RuleText
from tf2torch.inference.reshaping import Ops, reorder_blocks, reshapings
from tf2torch.plan.expr import Expr
from tf2torch.recipes import Supplied

_NEUTRAL = {"bias": 0.0, "num_batches_tracked": 0}
_COUNTER = "num_batches_tracked"


class Reading(NamedTuple):
    recipe: str  # empty to copy each tensor by itself
    options: dict[str, Any]


class Draft:
    """Raises what the recipe raises. `fault` says why the result does not fit the torch layer, if it does not."""

    def __init__(self, link: Link, reading: Reading, clues: Clues) -> None:
        self.reading, self._link = reading, link
        self._origins, self._destinations = link.origins, link.destinations
        self._keys = [_keys(layer) for layer in self._destinations]
        self._loose = [origin.loose if reading.recipe else _all_loose(origin) for origin in self._origins]
        made = [read_with(reading.recipe, o.node, **reading.options) if reading.recipe else {} for o in self._origins]
        self._made = list(made[0])
        self._supplied = [name for name, value in made[0].items() if isinstance(value, Supplied)]
        shapes = [
            {name: (value if isinstance(value, Expr) else value.value).shape for name, value in tensors.items()}
            | {name: origin.tensors[path].shape for name, path in loose.items()}
            for tensors, origin, loose in zip(made, self._origins, self._loose, strict=True)
        ]
        self.folds: dict[Origin, str] = {}
        self.layouts: list[Ops] = [[]]  # for the main tensor
        self.joined_shape: Shape = ()
        self.shapes_fit = False
        self._reshapings: dict[str, Ops] = {}
        self.fault = self._check_alike(shapes) or self._fit_shapes(shapes) or self._fit_names(shapes[0], clues)

    def _check_alike(self, shapes: list[dict[str, Shape]]) -> str:
        sources = {(*held, "", *loose) for held, loose in zip(shapes, self._loose, strict=True)}
        targets = {tuple(place_of(keys)[1].items()) for keys in self._keys}
        if len(sources) > 1 or len(targets) > 1:
            return "only some of the layers that one model fuses have a bias"
        return ""

    def _fit_shapes(self, shapes: list[dict[str, Shape]]) -> str:
        wanted = [dict(zip(_keys(layer), layer.shapes.values(), strict=True)) for layer in self._destinations]
        origin, first = self._origins[0], self._destinations[0]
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
            is_free = not self.reading.recipe or not first.is_stock or origin.node.tensor is not None
            is_free = is_free or 2 < len(shape) < len(goal)  # a Conv1D as a Conv2d whose kernel is as wide as a word
            options = reshapings(shape, goal, is_free and is_main and first.family == "plain" and not origin.compound)
            if not options:
                return f"its {name} would have the shape {shape}, where the torch model has {goal}"
            self.layouts, self._reshapings[name] = options if is_main else self.layouts, options[0]
        self.shapes_fit = bool(self._reshapings)
        return "" if self.shapes_fit else "they are different kinds of layer"

    def _fit_names(self, shapes: dict[str, Shape], clues: Clues) -> str:
        keys, origin = self._keys[0], self._origins[0]
        for name in (name for name in shapes if name not in keys and name not in self._supplied):
            if name == "bias" and len(self._link.pairs) == 1 and (norm := clues.norm_after(origin)):
                self.folds[norm] = self._loose[0].get("bias", origin.name)
            else:
                advice = ". If a batch norm follows it, add `omit: bias`, and `fold_bias` there" * (
                    name == "bias" and not clues.is_recorded
                )
                return f"it has a {name}, and the torch layer has none{advice}"
        is_norm = origin.family == "batch_norm"
        missing = [name for name in keys if name not in shapes and name not in _NEUTRAL]
        missing = [name for name in missing if not (is_norm and name == "weight")]
        return f"it has no {missing[0]}, and the torch layer has one" if missing else ""

    def rules(
        self,
        layout: int = 0,
        options: dict[str, Any] | None = None,
        rows: Ops | None = None,
        columns: Ops | None = None,
    ) -> list[RuleText]:
        keys, loose = self._keys[0], self._loose[0]
        ops = {name: [*self._joining(rows or []), *reshaping] for name, reshaping in self._reshapings.items()}
        main = next(iter(ops))
        ops[main] = [*self._joining(rows or []), *self.layouts[layout], *(columns or [])]
        made = [name for name in self._made if name in keys and name not in loose]
        rules = [self._layer_rule(made, ops, {**self.reading.options, **(options or {})})] if made else []
        for name in keys:
            targets = [each[name] for each in self._keys]
            if name in loose:
                rule = {"from": _one([paths[name] for paths in self._loose]), "to": _one(targets)}
                rules.append(rule | ({"ops": ops[name]} if ops[name] else {}))
            elif name not in made:
                for layer, key in zip(self._destinations, targets, strict=True):
                    shape = list(layer.shapes[name])
                    value = _NEUTRAL.get(name, 1.0)
                    constant = {"value": value, "shape": shape, "dtype": "float32"} if name != _COUNTER else value
                    rules.append({"to": key, "constant": constant})
        return rules

    def _joining(self, rows: Ops) -> Ops:
        sizes = [target.rows for target, _ in self._link.pairs]
        if len(self._origins) > 1:
            return [{"concat": 0}, *rows]
        if len(self._destinations) > 1:
            return [*rows, {"split": 0 if len(set(sizes)) == 1 else {"axis": 0, "sizes": sizes}}]
        return [*rows, *reorder_blocks([source.index for _, source in self._link.pairs])]

    def _layer_rule(self, made: list[str], ops: dict[str, Ops], options: dict[str, Any]) -> RuleText:
        places = [place_of({name: keys[name] for name in made}) for keys in self._keys]
        rule: RuleText = {
            "from": _one([origin.name or "." for origin in self._origins]),
            "to": _one([module or "." for module, _ in places]),
            "layer": self.reading.recipe,
        }
        steps = {name: ops[name] for name in made if ops.get(name)}
        is_uniform = len(steps) == len(made) and all(each == steps[made[0]] for each in steps.values())
        extras = {
            "with": options,
            "omit": _one([name for name in self._made if name not in made]),
            "rename": {name: own for name, own in places[0][1].items() if own != name},
            "ops": steps[made[0]] if is_uniform else steps,
        }
        return rule | {key: value for key, value in extras.items() if value}


def _keys(layer: Destination) -> dict[str, str]:
    """A recurrent recipe writes torch's own names, suffixes and all."""
    return {key.rpartition(".")[2]: key for key in layer.members} if layer.family == "recurrent" else layer.keys


def place_of(names: dict[str, str]) -> tuple[str, dict[str, str]]:
    """The module that holds all of these keys or modules, and their names within it."""
    routes = {standard: name.split(".") for standard, name in names.items()}
    depth = shared_depth([route[:-1] for route in routes.values()])
    within = {standard: ".".join(route[depth:]) for standard, route in routes.items()}
    return ".".join(next(iter(routes.values()))[:depth]), within


def _all_loose(origin: Origin) -> dict[str, str]:
    if origin.family == "batch_norm":
        return origin.loose
    is_only_a_bias = origin.has_bias and len(origin.tensors) == 1
    return dict(zip(["bias"] if is_only_a_bias else ["weight", "bias"], origin.tensors, strict=False))


def _one(names: list[str]) -> str | list[str]:
    return names[0] if len(names) == 1 else names
