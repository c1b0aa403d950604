"""All the recipes, and the questions that commands ask of them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from importlib import import_module
from typing import Any, NamedTuple

from tf2torch.checkpoint import Node, Tensor
from tf2torch.plan.build import ShapeError
from tf2torch.plan.expr import Expr
from tf2torch.recipes.layer import Misfit, StoredLayer
from tf2torch.recipes.record import RECORDS, Axes, Recipe, is_a, torch_classes
from tf2torch.recipes.spellings import BETA, BIAS, KERNEL, MEAN, VARIANCE

for _family in ("linear", "convolutions", "norms", "activations", "attention", "recurrent", "preprocessing"):
    import_module(f"tf2torch.recipes.{_family}")

RECIPES = RECORDS  # where nothing else decides between two, the earlier one is taken


def tensors_taken(recipe: str, node: Node, **options: Any) -> list[Tensor]:
    """The stored tensors that the recipe would use. There are none if it does not fit."""
    try:
        made = RECIPES[recipe].convert(StoredLayer(node), **options)
    except (Misfit, ShapeError):
        return []
    return list(dict.fromkeys(t for value in made.values() if isinstance(value, Expr) for t in value.sources()))


def as_one_layer(weights: Mapping[str, Tensor | None]) -> Node:
    """A layer that holds these tensors under these names, wherever the source keeps them."""
    layer = Node()
    for name, tensor in weights.items():
        if tensor is None:
            raise Misfit(f"the path for its {name} is not one tensor")
        layer.insert(name.split("/")).tensor = tensor
    return layer


def with_usual_name(node: Node, recipe: Recipe) -> Node:
    """A layer of one tensor, with that tensor under the name of the recipe's main weight. Others stay as they are."""
    if recipe.family != "plain" or recipe.sublayers or (node.tensor and recipe.axes):
        return node
    held = [(name, child) for name, child in node.children.items() if _holds_weight(child)]
    if node.tensor:
        held.append((node.name, node))
    if len(held) != 1:
        return node
    name, child = held[0]
    if not child.tensor or (child is not node and name in recipe.spellings) or _means_another_weight(name, recipe):
        return node
    renamed = Node(node.parent, node.name)
    renamed.children[recipe.spellings[0]] = child
    return renamed


def _holds_weight(node: Node) -> bool:
    return any(tensor.role == "weight" for tensor in node.tensors())


def _means_another_weight(name: str, recipe: Recipe) -> bool:
    """A lone bias is no kernel, and a depthwise kernel has other axes than a plain one."""
    if name in (*BIAS, *BETA, *MEAN, *VARIANCE):
        return True
    return bool(recipe.axes) and name not in KERNEL and any(name in r.spellings for r in RECIPES.values() if r.axes)


def is_indicated(recipe: Recipe, node: Node, names: str = "", module: object = None) -> bool:
    """Whether these names, the layer or the torch module point to this recipe among those that fit."""
    if recipe.named and re.search(recipe.named, names.lower()):
        return True
    try:
        return recipe.shown_by is not None and recipe.shown_by(StoredLayer(node), module)
    except Misfit:
        return False


def likeliest_first(recipes: Iterable[Recipe], node: Node, names: str = "", module: object = None) -> list[Recipe]:
    def rank(recipe: Recipe) -> tuple[bool, bool]:
        return not is_a(module, recipe.modules), not is_indicated(recipe, node, names, module)

    return sorted(recipes, key=rank)


def recipe_of_module(module: object) -> Recipe | None:
    """The first recipe that names the module's class. A hand-written module has none."""
    classes = torch_classes(type(module))
    return next((recipe for recipe in RECIPES.values() if not classes.isdisjoint(recipe.modules)), None)


def recipe_of_keras_class(class_name: str) -> Recipe | None:
    return next((r for r in RECIPES.values() if any(class_name in classes.split() for classes in r.keras)), None)


class Traits(NamedTuple):
    """What a torch module's class says about it."""

    axes: Axes | None = None  # of its main weight, if that layout is known
    channels_first: bool = False
    is_one_op: bool = False
    is_compound: bool = False  # it is one of TensorFlow's layers together with its submodules
    is_recurrent: bool = False
    keeps_layout: bool = False  # it holds a dense kernel as TensorFlow does, like transformers' Conv1D

    @property
    def output_axis(self) -> int:
        """The axis of its main weight that runs over its outputs."""
        return self.axes.output_axis if self.axes else int(self.keeps_layout)


def traits_of(module: object) -> Traits:
    recipe = recipe_of_module(module)
    if recipe is None:
        return Traits(keeps_layout=hasattr(module, "nf"))
    is_compound = any(sublayer.scopes for sublayer in recipe.sublayers)
    return Traits(recipe.axes, recipe.channels_first, recipe.is_one_op, is_compound, recipe.family == "recurrent")
