"""The mapping rules that fill a member."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from os.path import commonprefix
from typing import Any

from tf2torch.checkpoint import Checkpoint, Node, Tensor
from tf2torch.codegen.registry import Unsupported
from tf2torch.codegen.syntax import plain_number
from tf2torch.codegen.translation import Rule
from tf2torch.codegen.values import Constant, Order
from tf2torch.common.boxes import Shape
from tf2torch.common.dtypes import Array
from tf2torch.plan.build import ShapeError
from tf2torch.plan.expr import Expr
from tf2torch.recipes import RECIPES, Misfit, StoredLayer, Supplied
from tf2torch.recipes.layer import Weights
from tf2torch.recipes.registry import as_one_layer


@dataclass
class Fill:
    """How a module gets its weights."""

    rules: list[Rule] = field(default_factory=list)
    shapes: dict[str, Shape] = field(default_factory=dict)  # by torch's names
    supplied: tuple[str, ...] = ()  # neutral values that TensorFlow lacks, and so must not train
    tensors: tuple[Tensor, ...] = ()

    def without(self, names: Iterable[str]) -> Fill:
        """For a module that lacks these supplied values."""
        gone = sorted(names)
        rules = [{**rule, "omit": gone} if gone else rule for rule in self.rules]
        shapes = {name: shape for name, shape in self.shapes.items() if name not in gone}
        return Fill(rules, shapes, tuple(name for name in self.supplied if name not in gone), self.tensors)

    def reshaped(self, shapes: Mapping[str, Shape]) -> Fill:
        """With axes of size 1 added or removed."""
        changed = {name: shape for name, shape in shapes.items() if shape != self.shapes[name]}
        steps = {name: _rearranged(self.shapes[name], range(len(self.shapes[name])), shapes[name]) for name in changed}
        ops = {"ops": steps} if changed else {}
        return replace(self, rules=[{**rule, **ops} for rule in self.rules], shapes=self.shapes | changed)


def by_recipe(checkpoint: Checkpoint, weights: Mapping[str, Tensor], recipe: str, options: Mapping[str, Any]) -> Fill:
    """`weights` go by Keras' names. The rule names the layer if that gives the same values, and else each weight."""
    if not weights:
        raise Unsupported("the file does not hold its weights")
    if any(checkpoint.tensors.get(tensor.path) is not tensor for tensor in weights.values()):
        raise Unsupported("its weights are computed in the graph")
    try:
        made = RECIPES[recipe].convert(StoredLayer(as_one_layer(weights)), **options)
    except (Misfit, ShapeError) as error:
        raise Unsupported(str(error).rstrip(".")) from None
    wanted = _values(made)
    rule: Rule = {"from": [tensor.path for tensor in weights.values()], "as": list(weights)}
    for path, node in _scopes(checkpoint, weights):
        with suppress(Misfit, ShapeError):
            if _values(RECIPES[recipe].convert(StoredLayer(node), **options)) == wanted:
                rule = {"from": path or "."}
                break
    rule |= {"to": "", "layer": recipe, **({"with": dict(options)} if options else {})}
    supplied = (name for name, value in made.items() if isinstance(value, Supplied) and value.value.dtype.kind != "int")
    return Fill([rule], {name: value.shape for name, value in wanted.items()}, tuple(supplied), (*weights.values(),))


def tensor_rule(checkpoint: Checkpoint, constant: Constant, order: Order, shape: Shape) -> Rule:
    """Write the tensor with its axes in this order, and then with axes of size 1 added or removed."""
    tensor = constant.tensor
    if checkpoint.tensors.get(tensor.path) is not tensor:
        tensor = learned_twin(checkpoint, constant.array, tensor.path) or tensor
    if checkpoint.tensors.get(tensor.path) is not tensor:
        if "complex" in constant.dtype:
            raise Unsupported("it takes a table of complex numbers that the file does not store as a tensor")
        values = [plain_number(number) for number in constant.array.transpose(order).flat]
        return {"to": "", "constant": {"value": values, "shape": list(shape), "dtype": constant.dtype}}
    ops = _rearranged(tensor.shape, order, shape)
    return {"from": tensor.path, "to": "", **({"ops": ops} if ops else {})}


def learned_twin(checkpoint: Checkpoint, values: Array, name: str) -> Tensor | None:
    """What preprocessing learned, if it has these values. Of equal ones, that whose layer is in the name."""
    learned = (t for t in checkpoint.tensors.values() if t.role == "preprocessing" and t.shape == values.shape)
    equal = [t for t in learned if t.dtype.numpy.kind == values.dtype.kind and (t.read() == values).all()]
    return max(equal, key=lambda tensor: tensor.path.split("/")[0] in name.split("/"), default=None)


def _rearranged(given: Shape, order: Iterable[int], shape: Shape) -> list[dict[str, str]]:
    stored = [f"d{axis}" if size != 1 else "1" for axis, size in enumerate(given)]
    moved = (stored[axis] for axis in order if stored[axis] != "1")
    wanted = [next(moved) if size != 1 else "1" for size in shape]
    return [] if stored == wanted else [{"rearrange": f"{' '.join(stored)} -> {' '.join(wanted)}".strip()}]


def _values(made: Weights) -> dict[str, Expr]:
    return {name: value.value if isinstance(value, Supplied) else value for name, value in made.items()}


def _scopes(checkpoint: Checkpoint, weights: Mapping[str, Tensor]) -> Iterator[tuple[str, Node]]:
    """The paths that may name this layer in a rule, the best first."""
    route = list(commonprefix([checkpoint.split(tensor.path) for tensor in weights.values()]))  # noqa: RUF071
    root = next(checkpoint.namespaces())
    for candidate in (route[:-1], route) if len(weights) == 1 else (route, route[:-1]):
        if (node := root.find(candidate)) is not None:
            yield checkpoint.separator.join(candidate), node
