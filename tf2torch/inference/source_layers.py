"""The source's layers, recognised by what they hold and by what the file's ops say of them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from tf2torch.checkpoint import Checkpoint, Node, Tensor
from tf2torch.checkpoint.stated_layer import StatedLayer, is_all_zeros
from tf2torch.inference.layers import SourceLayer, total_size
from tf2torch.inference.proposal import recipe_arguments
from tf2torch.inference.weight_groups import WeightGroup, weight_groups
from tf2torch.plan.expr import Expr
from tf2torch.recipes import StoredLayer, Supplied
from tf2torch.recipes.record import Family, Recipe
from tf2torch.recipes.registry import RECIPES, tensors_taken
from tf2torch.recipes.spellings import BACKWARD, BETA, BIAS, FORWARD, KERNEL, OWN_STATISTICS, RECURRENT_KERNEL, TF1_CELL

if TYPE_CHECKING:
    from tf2torch.inference.layout_context import LayoutContext


def _recipes(family: Family) -> list[Recipe]:
    """Those that take a single layer. The assembler joins the sublayers of the others."""
    return [recipe for recipe in RECIPES.values() if recipe.family == family and not recipe.sublayers]


def _kernel_recipes() -> tuple[str, ...]:
    return tuple(recipe.name for recipe in _recipes("plain") if recipe.axes)


def find_source_layers(checkpoint: Checkpoint, context: LayoutContext) -> list[SourceLayer]:
    source_layers: list[SourceLayer] = []
    for layer in weight_groups(checkpoint):
        found = list(_Reader(checkpoint, layer, context).source_layers())
        for source_layer in found:
            _measure(source_layer, context.is_depthwise)
        source_layers += found
    return as_stated(checkpoint, source_layers)


def read_with(recipe: str, node: Node, **options: Any) -> dict[str, Expr | Supplied]:
    """What a rule with this recipe and these options, as a mapping file gives them, would make."""
    return dict(RECIPES[recipe].convert(StoredLayer(node), **recipe_arguments(recipe, options)))


def node_of(tensor: Tensor) -> Node:
    node = Node()
    node.tensor = tensor
    return node


class _Reader:
    def __init__(self, checkpoint: Checkpoint, layer: WeightGroup, context: LayoutContext) -> None:
        self._context = context
        self._checkpoint, self._scope, self._node = checkpoint, layer.scope, layer.node
        self._left = {tensor: spelled for spelled, tensor in layer.tensors.items() if tensor.dtype.itemsize}
        self._route = tuple(checkpoint.split(layer.scope)) if layer.scope else ()

    def source_layers(self) -> Iterator[SourceLayer]:
        yield from self._recurrent()
        yield from self._by_recipes("batch_norm")
        yield from self._separable()
        yield from self._kernel()
        yield from self._loose_statistics()
        yield from self._by_recipes("plain")
        for tensor in list(self._left):
            yield self._bare(tensor)

    def _child(self, names: tuple[str, ...]) -> Tensor | None:
        children = (self._node.children.get(name) for name in names)
        return next((child.tensor for child in children if child and child.tensor in self._left), None)

    def _take(self, tensors: list[Tensor], **known: Any) -> SourceLayer:
        held = {self._left.pop(tensor): tensor for tensor in tensors}
        place = {"name": self._scope, "route": self._route, "node": self._node}
        return SourceLayer(**{"shape": tensors[0].shape, "size": tensors[0].size, **place, **known}, tensors=held)

    def _bare(self, tensor: Tensor, *others: Tensor, **known: Any) -> SourceLayer:
        name, fitting = self._left[tensor], _kernel_recipes() if len(tensor.shape) > 1 else ()
        place = {"name": name, "route": tuple(self._checkpoint.split(name)), "node": node_of(tensor)}
        return self._take([tensor, *others], **{**place, "recipes": fitting, **known})

    def _taken_by(self, recipe: Recipe) -> list[Tensor]:
        """The tensors that the recipe takes, unless another layer has one of them already."""
        for options in recipe.variants:
            if self._left and (used := tensors_taken(recipe.name, self._node, **options)):
                return used if all(tensor in self._left for tensor in used) else []
        return []

    def _by_recipes(self, family: Family) -> Iterator[SourceLayer]:
        """The recipe that takes the most tensors goes first. All that take the same ones are candidates."""
        taken = {recipe.name: self._taken_by(recipe) for recipe in _recipes(family)}
        for used in sorted(taken.values(), key=len, reverse=True):
            if used and all(tensor in self._left for tensor in used):
                fitting = tuple(name for name, same in taken.items() if same == used)
                has_bias = self._child((*BIAS, *BETA)) in used
                yield self._take(used, recipes=fitting, family=family, has_bias=has_bias)

    def _recurrent(self) -> Iterator[SourceLayer]:
        is_cell = bool(self._route and TF1_CELL.fullmatch(self._route[-1])) or "gates" in self._node.children
        kernels = [tensor for tensor, name in self._left.items() if len(tensor.shape) > 1 and not name.endswith("bias")]
        is_cell = is_cell or any(map(self._context.is_in_fused_cell, kernels))
        if kernels and (is_cell or self._child((RECURRENT_KERNEL,))):
            role, compound = "", ""
            for depth, segment in enumerate(self._route):
                for direction, pattern in (("forward", FORWARD), ("backward", BACKWARD)):
                    if pattern.fullmatch(segment):
                        role, compound = direction, self._checkpoint.separator.join(self._route[:depth])
            tensors = list(dict.fromkeys([*kernels, *self._left]))
            size = total_size(kernel.shape for kernel in kernels)
            known = {"size": size, "role": role, "compound": compound}
            yield self._take(tensors, family="recurrent", recipes=tuple(r.name for r in _recipes("recurrent")), **known)

    def _separable(self) -> Iterator[SourceLayer]:
        if used := self._taken_by(RECIPES["separable_conv"]):
            loose = {"bias": self._left[used[2]]} if used[2:] else {}
            yield self._bare(used[0], recipes=("depthwise_conv",), role="depthwise", compound=self._scope)
            yield self._bare(*used[1:], role="pointwise", compound=self._scope, loose=loose, has_bias=bool(loose))

    def _kernel(self) -> Iterator[SourceLayer]:
        kernel, bias = self._child(KERNEL), self._child(BIAS)
        if kernel and len(kernel.shape) > 1:
            sublayers = (sublayer for recipe in RECIPES.values() for sublayer in recipe.sublayers)
            role = next((one.role for one in sublayers if self._route and self._route[-1] in one.scopes), "")
            is_attention = role and len(kernel.shape) > 2
            compound = self._checkpoint.separator.join(self._route[:-1]) if is_attention else ""
            known = {"role": role if is_attention else "", "compound": compound, "has_bias": bool(bias)}
            yield self._take([kernel, *filter(None, [bias])], recipes=_kernel_recipes(), **known)

    def _loose_statistics(self) -> Iterator[SourceLayer]:
        """A batch norm written by hand, or Keras' Normalization."""
        found: dict[str, Tensor] = {}
        for name, pattern in OWN_STATISTICS.items():
            named = [t for t, spelled in self._left.items() if re.search(pattern, self._checkpoint.split(spelled)[-1])]
            if len(named) == 1:
                found[name] = named[0]
        is_one_layer = len(set(found.values())) == len(found) and len({t.shape for t in found.values()}) == 1
        if is_one_layer and {"running_mean", "running_var"} <= found.keys():
            loose = {name: self._left[tensor] for name, tensor in found.items()}
            yield self._take(list(found.values()), family="batch_norm", loose=loose, has_bias="bias" in found)


def _measure(source_layer: SourceLayer, is_depthwise: Callable[[Tensor], bool]) -> None:
    main, *others = source_layer.tensors.values()
    shape = source_layer.shape
    if source_layer.family != "plain" or not shape or not source_layer.recipes:
        return
    if others and len(shape) > 1 and source_layer.has_bias:
        source_layer.rows = others[0].size
    elif source_layer.recipes[0] == "embedding" or main.layout in ("OI", "OHWI"):
        source_layer.rows = shape[0]
    elif source_layer.role not in ("", "output", "pointwise") or (len(shape) > 2 and is_depthwise(main)):
        source_layer.rows = shape[-2] * shape[-1]
    else:
        source_layer.rows = shape[-1]


def as_stated(checkpoint: Checkpoint, source_layers: list[SourceLayer]) -> list[SourceLayer]:
    holders = {tensor: source_layer for source_layer in source_layers for tensor in source_layer.tensors.values()}
    cells, absorbed = [], set[Tensor]()
    for number, layer in enumerate(checkpoint.stated_layers):
        if layer.is_recurrent:
            cells.append(_cell(checkpoint, layer))
            absorbed.update(layer.kernels, layer.biases)
        elif (
            (source_layer := holders.get(layer.kernels[0]))
            and source_layer.family == "plain"
            and not source_layer.compound
        ):
            if not layer.is_named:
                source_layer.route = (f"layer_{number}",)
            absorbed.update(layer.biases, layer.zeros)
            # Zeros fit a torch layer with a bias or without, as a layer with no bias does.
            if layer.biases and not source_layer.has_bias and not is_all_zeros(bias := layer.biases[0]):
                source_layer.tensors[bias.path], source_layer.loose["bias"] = bias, bias.path
                source_layer.has_bias, source_layer.rows = True, bias.size
    return [
        source_layer for source_layer in source_layers if not absorbed.issuperset(source_layer.tensors.values())
    ] + cells


def _cell(checkpoint: Checkpoint, layer: StatedLayer) -> SourceLayer:
    return SourceLayer(
        name=layer.name,
        route=(layer.name,),
        node=next(filter(None, (namespace.find([layer.name]) for namespace in checkpoint.namespaces()))),
        family="recurrent",
        recipes=("lstm", "rnn"),
        shape=layer.kernels[0].shape,
        size=total_size(kernel.shape for kernel in layer.kernels),
        tensors={tensor.path: tensor for tensor in (*layer.kernels, *layer.biases)},
    )
