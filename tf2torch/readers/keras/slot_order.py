"""Pair numbered slots with weights where the file shows only part of the layers' order.

An optimizer makes its slots in the order of the model's trainable weights. A file without a config orders the
layers of each class by a counter, but not those of different classes, and does not say which were frozen. So all
orders that it allows are compared with the slots' shapes, and the caller accepts an answer only if it is the only one.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tf2torch.checkpoint import Tensor
from tf2torch.common.boxes import Shape
from tf2torch.common.errors import SourceError

_MAX_STATES = 50_000

# From the model down to a layer: at each level, a list of siblings whose order is known, and the position in it.
Place = tuple[tuple[object, int], ...]
_Choices = tuple["_Choices", Sequence[Tensor]] | None


class TrainedLayer(NamedTuple):
    place: Place
    weights: list[Tensor]
    may_end_early: bool  # its variables have no names, so the last ones may be statistics


def possible_orders(layers: Sequence[TrainedLayer], shapes: Sequence[Shape]) -> list[list[Tensor]]:
    """At most two lists of weights that have these shapes. Sets of weights are bit masks."""
    own, before = _masks(layers)
    spare = sum(len(layer.weights) for layer in layers) - len(shapes)
    starting: dict[Shape, list[int]] = {}
    for number, layer in enumerate(layers):
        starting.setdefault(layer.weights[0].shape, []).append(number)
    # For each number of slots paired: the weights that are used or passed over, and up to two ways to get there.
    reached: list[dict[int, list[_Choices]]] = [{0: [None]}, *({} for _ in shapes)]
    states = 0
    for at, shape in enumerate(shapes):
        for done, ways in reached[at].items():
            for number in starting.get(shape, []):
                layer, after = layers[number], done | own[number] | before[number]
                whole = len(layer.weights)
                if done & own[number]:
                    continue
                for size in range(1 if layer.may_end_early else whole, whole + 1):
                    taken = layer.weights[:size]
                    if after.bit_count() - at - size > spare or [t.shape for t in taken] != [*shapes[at : at + size]]:
                        continue
                    known = reached[at + size].setdefault(after, [])
                    states += not known
                    known += [(way, taken) for way in ways][: 2 - len(known)]
            if states > _MAX_STATES:
                raise SourceError("too many orders of the layers are possible")
    return [_unrolled(way) for ways in reached[-1].values() for way in ways][:2]


def _masks(layers: Sequence[TrainedLayer]) -> tuple[list[int], list[int]]:
    """Each layer's weights, and those that must come before them."""
    own, first = [], 0
    siblings: dict[object, dict[int, int]] = {}
    for layer in layers:
        own.append((1 << len(layer.weights)) - 1 << first)
        first += len(layer.weights)
        for chain, position in layer.place:
            members = siblings.setdefault(chain, {})
            members[position] = members.get(position, 0) | own[-1]
    earlier = {}
    for chain, members in siblings.items():
        mask = 0
        for position in sorted(members):
            earlier[chain, position] = mask
            mask |= members[position]
    return own, [sum(earlier[level] for level in layer.place) for layer in layers]


def _unrolled(way: _Choices) -> list[Tensor]:
    parts = []
    while way:
        way, taken = way
        parts.append(taken)
    return [tensor for taken in reversed(parts) for tensor in taken]
