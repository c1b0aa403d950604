"""Apply one rule to what it matched: the recipe, then the ops."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tf2torch.checkpoint import Node, layouts
from tf2torch.common.text import count, did_you_mean, some
from tf2torch.mapping.document import Rule
from tf2torch.mapping.ops import Step
from tf2torch.mapping.templates import CaptureError
from tf2torch.plan import Remarks, Target, build
from tf2torch.plan.build import ShapeError
from tf2torch.plan.expr import Expr
from tf2torch.recipes import RECIPES, Misfit, StoredLayer, Supplied
from tf2torch.recipes.registry import likeliest_first, tensors_taken

MAX_CHAINED_OPS = 250  # each takes a few frames of the stack
MAX_PIECES = 100_000


def join_keys(*parts: str) -> str:
    return ".".join(filter(None, parts))


def convert(
    rule: Rule, nodes: Sequence[Node], keys: Sequence[str], source: str, options: Mapping[str, Any]
) -> list[Target]:
    if rule.layer:
        return _convert_layer(rule, nodes, keys, source, options)
    values = [rule.constant] if rule.constant else [_whole_tensor(node) for node in nodes]
    steps = rule.steps if isinstance(rule.steps, list) else []
    words = tuple(map(str, steps))
    results = _run(steps, values, len(keys))
    return [Target(key, value, rule.where, words, "", source) for key, value in zip(keys, results, strict=True)]


def fitting_recipes(node: Node) -> list[str]:
    """The recipes that would take every weight of this layer."""
    weights = {tensor for tensor in node.tensors() if tensor.role == "weight"}
    ranked = likeliest_first(RECIPES.values(), node)
    return [r.name for r in ranked if (taken := tensors_taken(r.name, node)) and weights.issubset(taken)]


def _whole_tensor(node: Node) -> Expr:
    if node.tensor is None:
        held = some(name for name, child in node.children.items() if child.first_tensor())
        raise Misfit(f"it is not one tensor, but holds {held or 'nothing'}")
    if not node.tensor.dtype.itemsize:
        raise Misfit(f"{node.tensor.dtype} tensors cannot be migrated")
    return build.source(node.tensor)


def _convert_layer(
    rule: Rule, nodes: Sequence[Node], keys: Sequence[str], source: str, options: Mapping[str, Any]
) -> list[Target]:
    remarks = Remarks()
    layers = [RECIPES[rule.layer].convert(StoredLayer(node, remarks), **options) for node in nodes]
    names = list(layers[0])
    _check_names(rule, names)
    if len(layers) > 1 and any(list(layer) != names for layer in layers):
        held = " and ".join(f"({', '.join(layer)})" for layer in layers)
        raise ShapeError(f"the layers hold different tensors, {held}. Map them one tensor at a time.")

    targets, recipe_words = [], _recipe_words(rule)
    for name in names:
        if name in rule.omit:
            continue
        values, supplied = [], True
        for layer in layers:
            part = layer[name]
            values.append(part.value if isinstance(part, Supplied) else part)
            supplied = supplied and isinstance(part, Supplied)
        steps = rule.steps.get(name, []) if isinstance(rule.steps, dict) else rule.steps
        if steps and any(step.name == "flip" and {2, 3, 4, -1, -2} & {*step.argument} for step in steps):
            values = [_still_mirrored(value, remarks) for value in values]
        if supplied and not values[0].shape and not (isinstance(rule.steps, dict) and steps):
            results, steps = values[:1] * len(keys), []  # a counter has no axes to follow the others'
        else:
            try:
                results = _run(steps, values, len(keys))
            except ShapeError as error:
                hint = " To change one tensor only, write `ops: {weight: [...]}`."
                raise ShapeError(f"its {name}: {error}{hint if steps is rule.steps else ''}") from None
        neutral = supplied and not any(step.name in ("add", "scale", "fill") for step in steps)
        words, ending = (*recipe_words, *map(str, steps)) if steps else recipe_words, _renamed(name, rule)
        said = remarks if remarks.notes or remarks.settings or remarks.absorbed else None
        for key, value in zip(keys, results, strict=True):
            targets.append(Target(join_keys(key, ending), value, rule.where, words, rule.layer, source, neutral, said))
    return targets


def _check_names(rule: Rule, names: list[str]) -> None:
    """The rule may only speak of tensors that its recipe writes."""
    for name in [*rule.omit, *(rule.steps if isinstance(rule.steps, dict) else ())]:
        if name not in names and name.rpartition(".")[2] != "bias":  # any layer may be built without a bias
            raise ShapeError(f"`{rule.layer}` writes no `{name}`. {did_you_mean(name, names)}")
    for old in rule.rename:
        # Each weight may have a bias beside it, which this layer was built without.
        renamable = [*names, *(join_keys(name.rpartition(".")[0], "bias") for name in names)]
        if not any(old in (name, name.partition(".")[0]) for name in renamable):
            raise ShapeError(f"`{rule.layer}` writes no `{old}` to rename. {did_you_mean(old, names)}")


def _recipe_words(rule: Rule) -> tuple[str, ...]:
    if not rule.options:
        return (rule.layer,)
    settings = ", ".join(f"{key}: {getattr(value, 'text', value)}" for key, value in rule.options.items())
    return (f"{rule.layer} {{{settings}}}",)


def _still_mirrored(weight: Expr, remarks: Remarks) -> Expr:
    """A rule that flips the window of a Theano kernel does the recipe's work, which must not be done twice."""
    if any(layouts.mirrored_axes(tensor.layout) for tensor in weight.sources()):
        remarks.notes.append("The rule flips the window of Theano's kernel itself, so `layer` left it as stored.")
        for axis in range(2, weight.ndim):
            weight = build.flip(weight, axis)
    return weight


def _renamed(name: str, rule: Rule) -> str:
    if not rule.rename:
        return name
    module, _, rest = name.partition(".")
    return rule.rename.get(name) or join_keys(rule.rename.get(module, module), rest)


def _run(steps: Sequence[Step], values: list[Expr], wanted: int) -> list[Expr]:
    measured: dict[int, tuple[Expr, int, int]] = {}
    for step in steps:
        values = step.apply(values, wanted)
        for value in values:
            _check_cost(value, measured)
    if len(values) != wanted:
        fix = "a `concat`" if len(values) > wanted else "a `split`, or write one rule for each"
        raise ShapeError(f"the rule makes {count(len(values), 'tensor')} for {count(wanted, 'target')}. Add {fix}.")
    return values


def _check_cost(value: Expr, measured: dict[int, tuple[Expr, int, int]]) -> tuple[int, int]:
    """The depth and size of the value's tree, which each `split` that is joined again multiplies."""
    if id(value) not in measured:
        inputs = [_check_cost(part, measured) for part in value.inputs()]
        depth, size = max((deep + 1 for deep, _ in inputs), default=0), 1 + sum(size for _, size in inputs)
        if depth > MAX_CHAINED_OPS:
            raise CaptureError(f"the rule chains more than the limit of {MAX_CHAINED_OPS} ops. Combine some of them.")
        if size > MAX_PIECES:
            raise CaptureError(f"the rule's ops make more than the limit of {MAX_PIECES:,} pieces. Split less often.")
        measured[id(value)] = value, depth, size  # holding the value keeps its id its own
    return measured[id(value)][1:]
