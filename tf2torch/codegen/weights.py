"""The mapping rules that fill a member."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from os.path import commonprefix
from typing import Any

from tf2torch.checkpoint import Checkpoint, Node, Tensor
from tf2torch.codegen.registry import Unsupported
from tf2torch.codegen.syntax import plain_number
from tf2torch.codegen.translation import Rule
from tf2torch.codegen.values import Constant, Order
from tf2torch.common.boxes import Shape
from tf2torch.plan.build import ShapeError
from tf2torch.plan.expr import Expr
from tf2torch.recipes import RECIPES, Misfit, StoredLayer, Supplied


def layer_rules(
    checkpoint: Checkpoint, weights: Mapping[str, Tensor], recipe: str, options: Mapping[str, Any]
) -> tuple[list[Rule], dict[str, Shape]]:
    """The rules, and the shapes of what they write by torch's names. `weights` go by Keras' names."""
    named = Node()
    for name, tensor in weights.items():
        named.insert(name.split("/")).tensor = tensor
    try:
        wanted = _converted(named, recipe, options)
    except (Misfit, ShapeError) as error:
        raise Unsupported(str(error).rstrip(".")) from None
    rule: Rule = {"from": "", "to": "", "layer": recipe, **({"with": dict(options)} if options else {})}
    for path, node in _scopes(checkpoint, weights):
        try:
            if _converted(node, recipe, options) == wanted:
                return [{**rule, "from": path}], {name: value.shape for name, value in wanted.items()}
        except (Misfit, ShapeError):
            continue
    paths = {name: tensor.path for name, tensor in weights.items()}
    return [{**rule, "from": paths}], {name: value.shape for name, value in wanted.items()}


def tensor_rule(checkpoint: Checkpoint, constant: Constant, order: Order, shape: Shape) -> Rule:
    """Write the tensor with its axes in this order, and then with axes of size 1 added or removed."""
    tensor = constant.tensor
    if checkpoint.tensors.get(tensor.path) is not tensor:
        values = [plain_number(number) for number in constant.array.transpose(order).flat]
        return {"to": "", "constant": {"value": values, "shape": list(shape), "dtype": constant.dtype}}
    stored = [f"d{axis}" if size != 1 else "1" for axis, size in enumerate(tensor.shape)]
    moved = (stored[axis] for axis in order if stored[axis] != "1")
    wanted = [next(moved) if size != 1 else "1" for size in shape]
    ops = {} if stored == wanted else {"ops": [{"rearrange": f"{' '.join(stored)} -> {' '.join(wanted)}".strip()}]}
    return {"from": tensor.path, "to": "", **ops}


def _converted(node: Node, recipe: str, options: Mapping[str, Any]) -> dict[str, Expr]:
    made = RECIPES[recipe].convert(StoredLayer(node), **options)
    return {name: value.value if isinstance(value, Supplied) else value for name, value in made.items()}


def _scopes(checkpoint: Checkpoint, weights: Mapping[str, Tensor]) -> Iterator[tuple[str, Node]]:
    """The paths that may name this layer in a rule, the best first."""
    route = list(commonprefix([checkpoint.split(tensor.path) for tensor in weights.values()]))  # noqa: RUF071
    root = next(checkpoint.namespaces())
    for candidate in (route[:-1], route) if len(weights) == 1 else (route, route[:-1]):
        if (node := root.find(candidate)) is not None:
            yield checkpoint.separator.join(candidate), node
