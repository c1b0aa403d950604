"""Find the cells of a recurrent layer, through wrappers, directions and stacks, and name them as torch does."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator

from tf2torch.common.text import natural_key
from tf2torch.mapping import specs
from tf2torch.mapping.specs import BOOLEAN, Spec
from tf2torch.mapping.templates import Template
from tf2torch.plan.build import ShapeError
from tf2torch.recipes.layer import KERNEL, Layer, Misfit, Weights

PLACEMENT: dict[str, Spec] = {"index": specs.text(Template), "reverse": BOOLEAN, "cell": BOOLEAN}

FORWARD = re.compile(r"forward_.*|fw")
BACKWARD = re.compile(r"backward_.*|bw")
_WRAPPER = re.compile(r"cells?|_cells?|.*_cell(_\d+)?|(stack_)?bidirectional_rnn|rnn|stacked_rnn_cells(_\d+)?")
_STACKED = re.compile(r"(cell_)?\d+")
_MAX_WRAPPERS = 8


def each_cell(
    layer: Layer, convert: Callable[[Layer], Weights], index: str = "0", reverse: bool = False, cell: bool = False
) -> Weights:
    """`index` is the layer's place in a torch module with several; `cell` asks for the names of nn.LSTMCell."""
    if not index.isdecimal():
        raise ShapeError(f"`index` must be a whole number from 0 up, not {index}.")
    if cell and (reverse or int(index)):
        raise ShapeError("a cell's names have no place for `index` or `reverse`. Give each cell its own `to`.")
    cells = list(_cells(layer, 0, None, _MAX_WRAPPERS))
    if len(cells) > 1 and (cell or (reverse and any(backward is not None for _, backward, _ in cells))):
        raise ShapeError(f"it holds {len(cells)} cells. With `cell` or `reverse`, name one of them in `from`.")
    return {
        name + ("" if cell else f"_l{int(index) + depth}{'_reverse' if backward or reverse else ''}"): value
        for depth, backward, found in cells
        for name, value in convert(found).items()
    }


def _cells(layer: Layer, depth: int, backward: bool | None, budget: int) -> Iterator[tuple[int, bool | None, Layer]]:
    names = [name for name, child in layer.node.children.items() if not child.tensor and child.leads_to_tensor()]
    if any(layer.has(name) for name in KERNEL) or "gates" in names or not budget:
        yield depth, backward, layer
        return
    forward, reverse, wrappers, stack = (
        [name for name in names if pattern.fullmatch(name)] for pattern in (FORWARD, BACKWARD, _WRAPPER, _STACKED)
    )
    if len(forward) == len(reverse) == 1 and backward is None:
        cells = [
            found
            for name, is_backward in ((forward[0], False), (reverse[0], True))
            for found in _cells(layer.part([name]), depth, is_backward, budget - 1)
        ]
        if len(cells) > 2:
            raise ShapeError(
                "each direction is a stack of its own, while torch joins the directions after every layer. Use two "
                f"one-way modules, with a rule for {forward[0]} and one for {reverse[0]}, and flip the second's input."
            )
        yield from cells
    elif (forward or reverse) and not (
        stack or wrappers
    ):  # Keras 3 leaves a `backward_layer` its own name, which could be any layer's
        raise Misfit(
            f"it holds {', '.join(names)}, whose names do not show the two directions; "
            "write a rule for each, the backward one with `with: {reverse: true}`"
        )
    elif stack:
        for name in sorted(stack, key=natural_key):
            yield from _cells(layer.part([name]), depth + int(name.removeprefix("cell_")), backward, budget - 1)
    elif len({layer.node.children[name] for name in wrappers}) == 1:
        yield from _cells(layer.part(wrappers), depth, backward, budget - 1)
    elif wrappers:
        raise Misfit(
            f"it holds the cells {', '.join(wrappers)}, whose names do not show their order; give each an `index`"
        )
    else:
        yield depth, backward, layer
