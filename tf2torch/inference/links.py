"""A link is what one conversion covers: a layer and its partner, or a fused layer and all of its partners."""

from __future__ import annotations

from dataclasses import dataclass

from tf2torch.inference.parts import Destination, Origin, Pairs, Part


@dataclass(frozen=True)
class Link:
    pairs: tuple[tuple[Part, Part], ...]  # in the order of the fused layer's rows

    @property
    def destinations(self) -> list[Destination]:
        return list(dict.fromkeys(target.layer for target, _ in self.pairs))

    @property
    def origins(self) -> list[Origin]:
        return list(dict.fromkeys(source.layer for _, source in self.pairs))

    @property
    def is_whole(self) -> bool:
        sides = (self.destinations, self.origins)
        return all(sum(len(layer.cuts) or 1 for layer in side) == len(self.pairs) for side in sides)


def links_of(pairs: Pairs) -> list[Link]:
    """In the torch model's execution order."""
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
