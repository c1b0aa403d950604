"""One spelling for a Keras layer's weights, whichever version and container named them.

gru/gru_cell/kernel                      gru/kernel
bi/forward_lstm/lstm_cell/kernel         bi/forward_layer/kernel
rnn/stacked_rnn_cells/gru_cell/kernel    rnn/cells/0/kernel
"""

from collections.abc import Sequence

from tf2torch.checkpoint import Node, Tensor
from tf2torch.common.text import natural_key
from tf2torch.recipes.spellings import CELL, RECURRENT_KERNEL, STACK

_MAX_SCOPES = 64


def plain_names(names: Sequence[str]) -> list[str]:
    """The common spelling of each name. They must come in the model's order, which numbers stacked cells."""
    root = Node()
    leaves = [root.insert(name.split("/", _MAX_SCOPES)) for name in names]
    for route, scope in list(root.descendants()):
        if route and scope.children:
            _respell_sublayers(scope)
    return ["/".join(filter(None, leaf.route())) for leaf in leaves]


def _respell_sublayers(scope: Node) -> None:
    inner = scope.children
    if len(inner) == 1:
        ((name, only),) = inner.items()
        if CELL.fullmatch(name) and RECURRENT_KERNEL in only.children:
            only.name = ""
        elif STACK.fullmatch(name) and _in_creation_order(list(only.children)):
            only.name = "cells"
            for position, cell in enumerate(only.children.values()):
                if cell.children:
                    cell.name = str(position)
            only.children = {}  # so that a lone cell keeps its number
    elif _is_bidirectional(scope):
        for name, direction in inner.items():
            direction.name = name.partition("_")[0] + "_layer"


def _is_bidirectional(scope: Node) -> bool:
    directions = sorted(name.partition("_")[0] for name in scope.children)
    return directions == ["backward", "forward"] and all(map(_is_recurrent, scope.children.values()))


def _in_creation_order(cells: list[str]) -> bool:
    """Some containers list frozen cells last. Keras' own numbering gives that away."""
    by_class: dict[str, list[str]] = {}
    for cell in filter(CELL.fullmatch, cells):
        by_class.setdefault(cell.rstrip("_0123456789"), []).append(cell)
    return all(names == sorted(names, key=natural_key) for names in by_class.values())


def _is_recurrent(scope: Node) -> bool:
    return any(route[-1:] == (RECURRENT_KERNEL,) for route, _ in scope.descendants())


def add_wrapper_aliases(named: Sequence[tuple[str, Tensor]]) -> None:
    """`td/kernel` for `td/fc/kernel`, where `fc` is all that `td` holds. Names alone do not show a wrapper."""
    root = Node()
    leaves = [root.insert(name.split("/")) for name, _ in named]
    for leaf, (_, tensor) in zip(leaves, named, strict=True):
        route = leaf.route()
        wrapper = leaf.parent.parent if leaf.parent else None
        if wrapper and wrapper is not root and len(wrapper.children) == 1 and not leaf.name.isdigit():
            tensor.aliases += ("/".join((*route[:-2], route[-1])),)
