"""Pair two graphs of layers: from the inputs on, each part goes to the one that has the same parts before it."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from tf2torch.inference.layers import Pairs, Part, buckets

_STEPS_AHEAD = 4
_NEARBY = 200
_NO_COUNTERPART = "?"  # so that a head of another size still finds its place

Order = tuple[int, ...]


@dataclass
class Group:
    """Siblings that the structure cannot tell apart. There may be more sources than targets."""

    targets: tuple[Part, ...]
    sources: tuple[Part, ...]


@dataclass
class Pairing:
    pairs: Pairs = field(default_factory=dict)
    groups: list[Group] = field(default_factory=list)


class Graphs:
    def __init__(self, targets: Sequence[Part], sources: Sequence[Part], backwards: bool = False) -> None:
        self.targets, self.sources = ([p for p in side if p.position >= 0] for side in (targets, sources))
        self.before: Callable[[Part], list[Part]] = attrgetter("after" if backwards else "before")
        self.after: Callable[[Part], list[Part]] = attrgetter("before" if backwards else "after")
        if backwards:
            self.targets, self.sources = self.targets[::-1], self.sources[::-1]
        shared = {part.label for part in self.targets} & {part.label for part in self.sources}
        parts = [*self.targets, *self.sources]
        self.label = {
            part: part.label if part.label in shared else (_NO_COUNTERPART, part.layer.hints) for part in parts
        }
        self.colourings = self._refine_colours(parts)
        self.counts = Counter(self.label.values())
        self.by_inputs = buckets(self.sources, lambda part: (self.label[part], frozenset(self.before(part))))
        self.siblings = buckets(self.targets, lambda part: (self.label[part], frozenset(self.before(part))))

    def _refine_colours(self, parts: list[Part]) -> list[Mapping[Part, int]]:
        """Weisfeiler-Lehman colourings, from one that sees the whole graph to one that sees each part alone."""
        numbers: dict[Hashable, int] = {}

        def colour(own: Hashable, others: Iterable[int] = ()) -> int:
            return numbers.setdefault((own, *sorted(others)), len(numbers))

        def sweep(
            base: Mapping[Part, int], order: Iterable[Part], near: Callable[[Part], list[Part]]
        ) -> dict[Part, int]:
            swept: dict[Part, int] = {}
            for part in order:
                swept[part] = colour(base[part], (swept[other] for other in near(part)))
            return swept

        colourings = [{part: colour(self.label[part]) for part in parts}]
        for _ in range(_STEPS_AHEAD):
            colourings.append(
                {p: colour(colourings[0][p], (colourings[-1][other] for other in self.after(p))) for p in parts}
            )
        colourings.append(whole := sweep(colourings[0], reversed(parts), self.after))
        for _ in range(2):
            whole = sweep(sweep(whole, parts, self.before), reversed(parts), self.after)
        return [whole, *reversed(colourings)]

    def pair(self, orders: Mapping[tuple[Part, ...], Order]) -> Pairing:
        """`orders` says which of a group's sources each of its targets gets."""
        return _Walk(self, orders).pairing


class _Walk:
    def __init__(self, graphs: Graphs, orders: Mapping[tuple[Part, ...], Order]) -> None:
        self._graphs, self._orders, self.pairing = graphs, orders, Pairing()
        self._taken: set[Part] = set()
        pairs, waiting = self.pairing.pairs, {part: len(graphs.before(part)) for part in graphs.targets}
        ready, stuck = deque(part for part in graphs.targets if not waiting[part]), deque[Part]()
        while ready or stuck:
            # Where the models differ, looking further on waits until all that is certain has been paired.
            is_stuck = not ready
            part = (stuck if is_stuck else ready).popleft()
            if part not in pairs:
                label, before = graphs.label[part], graphs.before(part)
                siblings = [other for other in graphs.siblings[label, frozenset(before)] if other not in pairs]
                if is_stuck:
                    self._look_further(siblings)
                else:
                    self._assign(siblings, graphs.by_inputs.get((label, frozenset(map(pairs.get, before))), []))
            if part not in pairs and not is_stuck:
                stuck.append(part)
                continue
            for following in graphs.after(part):
                waiting[following] -= 1
                if not waiting[following]:
                    ready.append(following)

    def _assign(self, targets: list[Part], sources: list[Part]) -> None:
        for colouring in self._graphs.colourings:
            free = buckets((part for part in sources if part not in self._taken), colouring.__getitem__)
            for colour, alike in buckets(
                (p for p in targets if p not in self.pairing.pairs), colouring.__getitem__
            ).items():
                if len(alike) <= len(found := free.get(colour, [])):
                    self._join(alike, found)

    def _join(self, targets: list[Part], sources: list[Part]) -> None:
        by_role = {part.role: part for part in sources}
        if len(by_role) == len(sources) > 1 and sorted(part.role for part in targets) == sorted(by_role):
            chosen = [by_role[part.role] for part in targets]
        else:
            sources = sorted(sources, key=lambda part: (part.index, part.position))
            order = self._orders.get(tuple(targets), ())
            is_usable = len(order) == len(sources)
            chosen = [sources[number] for number in order] if is_usable else sources
            if len(sources) > 1:
                self.pairing.groups.append(Group(tuple(targets), tuple(sources)))
        self.pairing.pairs.update(zip(targets, chosen, strict=False))
        self._taken.update(chosen[: len(targets)])

    def _look_further(self, targets: list[Part]) -> None:
        """Look for partners beyond the layers that only one of the models has."""
        graphs, pairs, first = self._graphs, self.pairing.pairs, targets[0]
        behind = _spread(graphs.before(first), graphs.before, pairs.__contains__)
        starts = [following for part in behind if part in pairs for following in graphs.after(pairs[part])]
        if not any(part in pairs for part in behind):
            starts = [part for part in graphs.sources if not graphs.before(part)]
        ahead = _spread(starts, graphs.after, self._taken.__contains__)
        found = [part for part in ahead if graphs.label[part] == graphs.label[first] and part not in self._taken]
        for colouring in graphs.colourings:
            alike = [part for part in found if colouring[part] == colouring[first]]
            if colouring is graphs.colourings[-1] and graphs.counts[graphs.label[first]] > 2:
                alike = [part for part in alike if not ahead[part]]  # its size alone is too little to skip layers on
            if alike:
                self._assign(targets, [part for part in alike if ahead[part] == ahead[alike[0]]])
                return


def _spread(
    starts: Iterable[Part], near: Callable[[Part], list[Part]], stops: Callable[[Part], bool]
) -> dict[Part, int]:
    """The nearest parts, with their distances."""
    pending = deque(distances := dict.fromkeys(starts, 0))
    while pending and len(distances) < _NEARBY:
        part = pending.popleft()
        fresh = [] if stops(part) else [other for other in near(part) if other not in distances]
        distances |= dict.fromkeys(fresh, distances[part] + 1)
        pending += fresh
    return distances
