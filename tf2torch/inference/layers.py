"""Both models in the same terms: layers, the parts of them that are paired, and the links between them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from math import prod
from typing import Any

from tf2torch.checkpoint import Node, Tensor
from tf2torch.common.boxes import Shape
from tf2torch.recipes.record import Family

QKV = ("query", "key", "value")


@dataclass(eq=False, kw_only=True)
class WeightedLayer:
    name: str
    route: tuple[str, ...]
    family: Family = "plain"
    shape: Shape  # of its main tensor, as stored
    size: int  # of its kernels, or of one statistic: the same in both frameworks, whatever the layout
    rows: int = 0  # the first axis of torch's usual layout, if that is known
    has_bias: bool = False
    role: str = ""  # its place in a library's own layer: a direction, or a projection of attention
    stage: int = 0  # its turn among the layers that one op runs
    cuts: tuple[int, ...] = ()  # the rows of each part, if it fuses several layers of the other model
    part_sizes: tuple[int, ...] = ()  # where the parts take inputs of different widths
    hints: tuple[int, ...] = ()  # the numbers of the hints that name it

    @property
    def members(self) -> list[str]:
        """The names of its tensors in a recorded run."""
        raise NotImplementedError

    @property
    def is_vector(self) -> bool:
        return len(self.members) == 1 and self.size == max(self.shape, default=1)


@dataclass(eq=False, kw_only=True)
class SourceLayer(WeightedLayer):
    """A layer of the source."""

    node: Node
    recipes: tuple[str, ...] = ()
    tensors: dict[str, Tensor] = field(default_factory=dict)  # by their spellings
    loose: dict[str, str] = field(default_factory=dict)  # spellings that no recipe finds, by torch's names for them
    compound: str = ""  # the attention, separable or bidirectional layer that it belongs to

    @property
    def members(self) -> list[str]:
        return [tensor.path for tensor in self.tensors.values()]


@dataclass(eq=False, kw_only=True)
class TargetLayer(WeightedLayer):
    """A layer of the torch model."""

    module: Any
    owner: str  # the module's name
    keys: dict[str, str]  # of the state dict, by the names that a recipe writes
    shapes: dict[str, Shape]
    is_stock: bool = False  # its module is of a type whose layout is known
    is_buffer: bool = False

    @property
    def members(self) -> list[str]:
        return list(self.keys.values())


@dataclass(eq=False)
class Part:
    layer: WeightedLayer
    index: int = 0
    before: list[Part] = field(default_factory=list, repr=False)  # only those not reached through another of them
    after: list[Part] = field(default_factory=list, repr=False)
    added_to: set[Part] = field(default_factory=set, repr=False)
    outputs: set[str] = field(default_factory=set)  # of the model, that it is the last to shape
    position: int = -1  # in execution order, if it ran

    @property
    def source_layer(self) -> SourceLayer:
        assert isinstance(self.layer, SourceLayer)
        return self.layer

    @property
    def target_layer(self) -> TargetLayer:
        assert isinstance(self.layer, TargetLayer)
        return self.layer

    @property
    def rows(self) -> int:
        return self.layer.cuts[self.index] if self.layer.cuts else self.layer.rows

    @property
    def label(self) -> tuple[str, int, tuple[int, ...]]:
        layer = self.layer
        size = layer.size // layer.rows * self.rows if layer.cuts else layer.size
        return layer.family, layer.part_sizes[self.index] if layer.part_sizes else size, layer.hints

    @property
    def role(self) -> str:
        return QKV[self.index] if self.layer.role == "qkv" else "" if self.layer.cuts else self.layer.role

    @property
    def name(self) -> str:
        return f"part {self.index + 1} of {self.layer.name}" if self.layer.cuts else self.layer.name


Pairs = dict[Part, Part]  # from torch's to the source's


def parts_of(layers: Iterable[WeightedLayer]) -> list[Part]:
    return [Part(layer, index) for layer in layers for index in range(len(layer.cuts) or 1)]


def total_size(shapes: Iterable[Shape]) -> int:
    return sum(map(prod, shapes))


def buckets(parts: Iterable[Part], key: Callable[[Part], Hashable]) -> dict[Hashable, list[Part]]:
    found: dict[Hashable, list[Part]] = {}
    for part in parts:
        found.setdefault(key(part), []).append(part)
    return found


@dataclass(frozen=True)
class Link:
    pairs: tuple[tuple[Part, Part], ...]  # in the order of the fused layer's rows

    @property
    def target_layers(self) -> list[TargetLayer]:
        return list(dict.fromkeys(target.target_layer for target, _ in self.pairs))

    @property
    def source_layers(self) -> list[SourceLayer]:
        return list(dict.fromkeys(source.source_layer for _, source in self.pairs))

    @property
    def is_whole(self) -> bool:
        sides = (self.target_layers, self.source_layers)
        return all(sum(len(layer.cuts) or 1 for layer in side) == len(self.pairs) for side in sides)


def links_of(pairs: Pairs) -> list[Link]:
    """Group the pairs that share a layer, in the torch model's execution order."""
    touching: dict[object, list[Part]] = {}
    for target, source in pairs.items():
        for layer in (target.layer, source.layer):
            touching.setdefault(layer, []).append(target)
    links, done = [], set()
    for first in sorted(pairs, key=lambda part: (part.position < 0, part.position)):
        members = [] if first in done else [first]
        for target in members:
            done.add(target)
            others = dict.fromkeys([*touching[target.layer], *touching[pairs[target].layer]])
            members += [other for other in others if other not in members]
        if members:
            members.sort(key=lambda target: (target.index, pairs[target].index))
            links.append(Link(tuple((target, pairs[target]) for target in members)))
    return links
