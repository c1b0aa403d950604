"""Turn the scopes that hold the same rules into blocks, from the innermost outwards."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from tf2torch.common.text import shared_depth
from tf2torch.inference.proposal import FlatRule
from tf2torch.inference.writing.lines import ITSELF, Block, Entry, Line, Route, entry_of
from tf2torch.inference.writing.numbering import fold_numbers
from tf2torch.inference.writing.probe import Probe
from tf2torch.inference.writing.series import grouped
from tf2torch.inference.writing.words import fold_words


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


_FEWEST_LEVELS = 3
_LARGER_BLOCKS_TRIED = 10


@dataclass(frozen=True)
class Folding:
    blocks: bool = True
    optional: bool = True
    recursion: bool = True


FOLDINGS = (Folding(), Folding(recursion=False), Folding(True, False, False), Folding(False, False, False))


def fold_rules(rules: list[FlatRule], probe: Probe, folding: Folding) -> list[Line]:
    entries = [entry_of(rule, order, probe.separator) for order, rule in enumerate(rules)]
    return _Blocks(probe, folding).fold(tree_of_places(entries) if folding.blocks else Place((), (), 0, entries))


class _Blocks:
    def __init__(self, probe: Probe, folding: Folding) -> None:
        self._probe = probe
        self._folding = folding
        self._calls: dict[Place, Entry] = {}
        self._known: dict[frozenset[Line], Block] = {}

    def fold(self, root: Place) -> list[Line]:
        places, nests, inner = [], {}, set[Place]()
        for place in root.descendants():
            if place not in inner:
                places.append(place)
                if self._folding.recursion and len(levels := place.nested_levels()) >= _FEWEST_LEVELS:
                    nests[place] = levels
                    inner.update(levels[1:])
        places.sort(key=lambda place: place.height)
        for peers in grouped(places, (place.height for place in places)):
            bodies = [(place in nests and self._recursive(nests[place])) or self._lines(place) for place in peers]
            self._share(dict(zip(peers, bodies, strict=True)))
        return self._lines(root)

    def _entries(self, place: Place, without: Place | None = None) -> list[Entry]:
        entries = list(place.entries)
        for child in place.children:
            if child is not without:
                entries += [self._calls[child]] if child in self._calls else self._entries(child)
        return entries

    def _lines(self, place: Place, without: Place | None = None) -> list[Line]:
        lines = fold_numbers(self._entries(place, without), place.route, place.key, self._probe)
        return fold_words(lines, place.route, self._probe)

    def _recursive(self, levels: list[Place]) -> list[Line] | None:
        bodies = [self._lines(level, inner) for level, inner in zip(levels, [*levels[1:], None], strict=True)]
        lines = list(dict.fromkeys(line for body in bodies for line in body))
        if 2 * len(lines) > sum(map(len, bodies)):
            return None
        for level, body in zip(levels, bodies, strict=True):
            if not all(self._probe.is_idle(line, level.route) for line in set(lines) - set(body)):
                return None
        step = Place(levels[0].route, levels[0].key, 0, [_call(levels[1], ITSELF)])
        return sorted([*self._lines(step), *lines], key=lambda line: line.order)

    def _share(self, bodies: dict[Place, list[Line]]) -> None:
        alike = grouped(list(bodies), (frozenset(lines) for lines in bodies.values()))
        uses: dict[Block, list[Place]] = {}
        holding: dict[Line, list[Block]] = {}
        for places in sorted(alike, key=lambda places: -len(bodies[places[0]])):
            lines = bodies[places[0]]
            block = self._known.get(frozenset(lines)) or self._widened(lines, places, holding.get(lines[0], []))
            if block is None:
                block = Block(lines, recursive=any(line.action is ITSELF for line in lines))
                for line in lines if self._folding.optional and not block.recursive else ():
                    holding.setdefault(line, []).append(block)
            uses.setdefault(block, []).extend(places)
        for block, places in uses.items():
            if len(places) > 1 or block.recursive or block.labels:
                self._known.setdefault(frozenset(block.lines), block)
                block.labels.update(map(_label, places))
                self._calls |= {place: _call(place, block) for place in places}

    def _widened(self, lines: list[Line], places: list[Place], larger: list[Block]) -> Block | None:
        """A block with a few more lines, which become optional. They must match nothing in these places."""
        own = set(lines)
        for block in larger[:_LARGER_BLOCKS_TRIED] if len(lines) > 1 else ():
            extra = {line for line in block.lines if replace(line, optional=False) not in own}
            if len(block.lines) - len(extra) != len(own) or len(extra) >= len(own):
                continue
            if all(line.paths and not self._probe.matches(line.paths[0], p.route) for line in extra for p in places):
                block.lines = [replace(line, optional=True) if line in extra else line for line in block.lines]
                return block
        return None


def _call(place: Place, block: Block) -> Entry:
    return Entry((place.route,), (place.key,), block, place.order)


def _label(place: Place) -> str:
    """The source's word for it, or the model's where the source has only a position."""
    is_position = re.fullmatch(r"layer(_with_weights)?-\d+", place.route[-1])
    own = "" if is_position else "_".join(re.findall(r"[A-Za-z]{2,}", place.route[-1]))
    return own or next((name for name in reversed(place.key) if name.isidentifier()), "")
