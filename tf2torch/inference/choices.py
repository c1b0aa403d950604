"""One open choice, and the search for its best option."""

from __future__ import annotations

import math
from collections.abc import Generator, Hashable, Iterator
from dataclasses import dataclass, field
from itertools import combinations, islice, permutations, product

from tf2torch.inference.by_dataflow import Group
from tf2torch.inference.links import Link
from tf2torch.inference.parts import Destination, Part
from tf2torch.inference.trials import WORST, Errors

_TRIED_IN_TURN = 48  # a larger set of options is searched by swaps
_MAX_TRIALS = 300
_CLEAR_LEAD = 4

Option = tuple[tuple[int, ...], int]  # an order of a group's sources, and the number of a way
Search = Generator[Option, Errors, None]


@dataclass
class State:
    orders: dict[tuple[Part, ...], tuple[int, ...]] = field(default_factory=dict)
    ways: dict[Destination, int] = field(default_factory=dict)

    def copy(self) -> State:
        return State(dict(self.orders), dict(self.ways))


@dataclass(eq=False)
class Choice:
    """Among a group's orders, a link's ways, or both if the group is a fused layer."""

    group: Group | None
    link: Link | None
    unlikely: list[bool]  # for each way
    best: Option = ((), 0)
    rivals: list[Option] = field(default_factory=list)  # those that do about as well
    is_exact: bool = False
    goes_against_names: bool = False
    branches: set[Part] = field(default_factory=set)  # of the source: what changes along with the choice
    judges: set[Hashable] = field(default_factory=set)

    @property
    def sources(self) -> list[Part]:
        if self.group:
            return list(self.group.sources)
        return [source for _, source in self.link.pairs] if self.link else []

    def apply(self, option: Option, state: State) -> None:
        if self.group:
            state.orders[self.group.targets] = option[0]
        if self.link:
            state.ways |= dict.fromkeys(self.link.destinations, option[1])

    def search(self, noise: float) -> Search:
        """Yields options, starting with the best so far, and is sent the errors that each gives."""
        tried, size = _Tried(self.judges, noise), len(self.best[0])
        is_small = math.factorial(size) * len(self.unlikely) <= _TRIED_IN_TURN
        everything = product(range(len(self.unlikely)), permutations(range(size)) if is_small else [self.best[0]])
        for option in dict.fromkeys([self.best, *((order, way) for way, order in everything)]):
            tried.add(option, (yield option))
            if tried.is_exact(option):
                break
        # Even an exact option stands only once each swap has proved worse.
        best = min(scores := tried.scores(), key=scores.__getitem__)
        while (untried := next((o for o in swaps(best) if o not in scores), None)) and len(scores) < _MAX_TRIALS:
            tried.add(untried, (yield untried))
            scores = tried.scores()
            best = untried if scores[untried] < scores[best] - noise else best
        self._decide(tried, noise)
        if untried:
            self.rivals += islice(swaps(self.best), size)

    def _decide(self, tried: _Tried, noise: float) -> None:
        scores = tried.scores()
        proven = [o for o in scores if not self.unlikely[o[1]] or scores[o] <= noise < max(scores.values())]
        self.best = best = min(proven or scores, key=lambda option: (max(scores[option], noise), option[1]))
        self.is_exact, limit = tried.is_exact(best), max(_CLEAR_LEAD * scores[best], scores[best] + noise)
        close = [option for option in proven if option != best and scores[option] <= limit]
        self.rivals = [o for o in close if o[1] == best[1] or not (self.is_exact or self.unlikely[o[1]])]


class _Tried:
    def __init__(self, judges: set[Hashable], noise: float) -> None:
        self._judges, self._noise = judges, noise
        self._errors: dict[Option, dict[Hashable, float]] = {}
        self._most = 0

    def add(self, option: Option, errors: Errors) -> None:
        self._errors[option] = {judge: errors[judge] for judge in self._judges if judge in errors}
        self._most = max(self._most, len(self._errors[option]))

    def is_exact(self, option: Option) -> bool:
        errors = self._errors[option]
        return len(errors) == self._most and max(errors.values(), default=WORST) <= self._noise

    def scores(self) -> dict[Option, float]:
        """A judge that no option moves has a fault of its own. Reaching fewer judges counts against an option."""
        rows = self._errors.values()
        columns = {judge: [row.get(judge, -WORST) for row in rows] for judge in self._judges}
        moved = [judge for judge, column in columns.items() if max(column) - min(column) > self._noise]
        return {
            option: sum(row.get(judge, 0) for judge in moved) + WORST * (self._most - len(row))
            for option, row in self._errors.items()
        }


def swaps(option: Option) -> Iterator[Option]:
    order, way = option
    for first, second in combinations(range(len(order)), 2):
        swapped = list(order)
        swapped[first], swapped[second] = order[second], order[first]
        yield tuple(swapped), way
