"""The rules as a tree of places: a scope of the source, and the module that all of it goes to."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from tf2torch.common.text import shared_depth
from tf2torch.inference.writing.lines import Entry, Route
from tf2torch.inference.writing.series import grouped


@dataclass(eq=False)
class Place:
    route: Route
    key: Route
    order: int
    entries: list[Entry] = field(default_factory=list)  # those in none of the children
    children: list[Place] = field(default_factory=list)
    height: int = 0

    def step_to(self, child: Place) -> tuple[Route, Route]:
        return child.route[len(self.route) :], child.key[len(self.key) :]

    def descendants(self) -> Iterator[Place]:
        for child in self.children:
            yield child
            yield from child.descendants()

    def nested_levels(self) -> list[Place]:
        """This place and those inside it that are reached by the same step again and again."""
        chains = [[self]]
        for child in self.children:
            chains.append(chain := [self, child])
            while inner := [c for c in chain[-1].children if chain[-1].step_to(c) == self.step_to(child)]:
                chain += inner
        return max(chains, key=len)


def tree_of_places(entries: list[Entry]) -> Place:
    anchored: list[tuple[Route, Entry]] = []
    for entry in entries:
        anchor = _shared(entry.paths)
        if not entry.paths and anchored and anchored[-1][1].keys[0][:-1] == entry.keys[0][:-1]:
            before, neighbour = anchored[-1]  # a constant goes with the other tensors of its module
            anchor = before[:-1] if neighbour.paths else before
        anchored.append((anchor, entry))
    return _place((), (), anchored)


def _place(route: Route, key: Route, anchored: list[tuple[Route, Entry]]) -> Place:
    place, depth = Place(route, key, min((entry.order for _, entry in anchored), default=0)), len(route)
    for group in grouped(anchored, (anchor[depth : depth + 1] for anchor, _ in anchored)):
        if len(group) == 1 or group[0][0] == route:
            place.entries += [entry for _, entry in group]
        else:
            keys = (parts for _, entry in group for parts in entry.keys)
            place.children.append(_place(_shared(anchor for anchor, _ in group), _shared(keys), group))
    place.height = 1 + max((child.height for child in place.children), default=0)
    return place


def _shared(routes: Iterable[Route]) -> Route:
    listed = [list(route) for route in routes] or [[]]
    return tuple(listed[0][: shared_depth(listed)])
