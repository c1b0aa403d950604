"""Settle by recorded values what the structure leaves open: which sibling is which, and which conversion is right."""

from __future__ import annotations

import heapq
import math
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import combinations, islice, permutations, product

from tf2torch.inference.assembly import Assembler
from tf2torch.inference.by_dataflow import Graphs, Group, Pairing
from tf2torch.inference.by_name import given_name
from tf2torch.inference.evaluation import WORST, Errors, Evaluator, ProbePoint
from tf2torch.inference.layers import Link, Part, TargetLayer, buckets, links_of

_TRIED_IN_TURN = 48  # a larger set of options is searched by swaps
_MAX_TRIALS = 300
_CLEAR_LEAD = 4

Option = tuple[tuple[int, ...], int]  # an order of a group's sources, and the number of a conversion
Search = Generator[Option, Errors, None]


@dataclass
class SearchState:
    orders: dict[tuple[Part, ...], tuple[int, ...]] = field(default_factory=dict)
    conversions: dict[TargetLayer, int] = field(default_factory=dict)

    def copy(self) -> SearchState:
        return SearchState(dict(self.orders), dict(self.conversions))


@dataclass(eq=False)
class Choice:
    """An open choice among a group's orders, among a link's conversions, or both if the group is a fused layer."""

    group: Group | None
    link: Link | None
    unlikely: list[bool]  # for each conversion
    best: Option = ((), 0)
    ties: list[Option] = field(default_factory=list)  # the options that do about as well as the best
    is_exact: bool = False
    goes_against_names: bool = False
    branches: set[Part] = field(default_factory=set)  # of the source: what changes along with the choice
    points: set[ProbePoint] = field(default_factory=set)

    @property
    def sources(self) -> list[Part]:
        if self.group:
            return list(self.group.sources)
        return [source for _, source in self.link.pairs] if self.link else []

    def apply(self, option: Option, state: SearchState) -> None:
        if self.group:
            state.orders[self.group.targets] = option[0]
        if self.link:
            state.conversions |= dict.fromkeys(self.link.target_layers, option[1])

    def search(self, noise: float) -> Search:
        """Yields options, starting with the best so far, and is sent the errors that each gives."""
        tried, size = _Tried(self.points, noise), len(self.best[0])
        is_small = math.factorial(size) * len(self.unlikely) <= _TRIED_IN_TURN
        everything = product(range(len(self.unlikely)), permutations(range(size)) if is_small else [self.best[0]])
        for option in dict.fromkeys([self.best, *((order, conversion) for conversion, order in everything)]):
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
            self.ties += islice(swaps(self.best), size)

    def _decide(self, tried: _Tried, noise: float) -> None:
        scores = tried.scores()
        proven = [o for o in scores if not self.unlikely[o[1]] or scores[o] <= noise < max(scores.values())]
        self.best = best = min(proven or scores, key=lambda option: (max(scores[option], noise), option[1]))
        self.is_exact, limit = tried.is_exact(best), max(_CLEAR_LEAD * scores[best], scores[best] + noise)
        close = [option for option in proven if option != best and scores[option] <= limit]
        self.ties = [o for o in close if o[1] == best[1] or not (self.is_exact or self.unlikely[o[1]])]


class _Tried:
    def __init__(self, points: set[ProbePoint], noise: float) -> None:
        self._points, self._noise = points, noise
        self._errors: dict[Option, dict[ProbePoint, float]] = {}
        self._most = 0

    def add(self, option: Option, errors: Errors) -> None:
        self._errors[option] = {point: errors[point] for point in self._points if point in errors}
        self._most = max(self._most, len(self._errors[option]))

    def is_exact(self, option: Option) -> bool:
        errors = self._errors[option]
        return len(errors) == self._most and max(errors.values(), default=WORST) <= self._noise

    def scores(self) -> dict[Option, float]:
        """A point that no option moves has a fault of its own. Reaching fewer points counts against an option."""
        rows = self._errors.values()
        columns = {point: [row.get(point, -WORST) for row in rows] for point in self._points}
        moved = [point for point, column in columns.items() if max(column) - min(column) > self._noise]
        return {
            option: sum(row.get(point, 0) for point in moved) + WORST * (self._most - len(row))
            for option, row in self._errors.items()
        }


def swaps(option: Option) -> Iterator[Option]:
    order, conversion = option
    for first, second in combinations(range(len(order)), 2):
        swapped = list(order)
        swapped[first], swapped[second] = order[second], order[first]
        yield tuple(swapped), conversion


_MAX_SECOND_LOOKS = 16
_ROUNDS = 3


class TieBreaker:
    def __init__(self, graphs: Graphs, assembler: Assembler, evaluator: Evaluator) -> None:
        self._graphs, self._assembler, self._evaluator = graphs, assembler, evaluator
        self.state, self.choices, self.by_name = SearchState(), list[Choice](), list[Part]()

    def run(self) -> None:
        """Search, and leave the result in `state`, `choices` and `by_name`."""
        while choices := self._ready_choices(self._graphs.pair(self.state.orders)):
            self._resolve(choices)
            self.choices += choices

    def _ready_choices(self, pairing: Pairing) -> list[Choice]:
        """What lies within the branches of an open group waits for that group."""
        done = {choice.group.targets for choice in self.choices if choice.group}
        done_layers = {layer for choice in self.choices if choice.link for layer in choice.link.target_layers}
        links = [link for link in links_of(pairing.pairs) if done_layers.isdisjoint(link.target_layers)]
        varied = {
            source: link for link in links if len(self._assembler.conversions(link)) > 1 for _, source in link.pairs
        }
        choices, waiting = [], set[Part]()
        for group in (group for group in pairing.groups if group.targets not in done):
            if waiting.isdisjoint(group.sources):
                link = varied.get(group.sources[0])
                is_fused = link and {source for _, source in link.pairs} == set(group.sources)
                choices.append(choice := self._choice(group, link if is_fused else None))
                waiting |= choice.branches
        links = list(dict.fromkeys(link for source, link in varied.items() if source not in waiting))
        return choices + [self._choice(None, link) for link in links]

    def _choice(self, group: Group | None, link: Link | None) -> Choice:
        conversions = self._assembler.conversions(link) if link else []
        unlikely = [conversion.is_unlikely for conversion in conversions] if link else [False]
        choice = Choice(group, link, unlikely, (tuple(range(len(group.sources))) if group else (), 0))
        choice.branches = _branches(choice.sources) if group else set(choice.sources)
        norms = {norm for conversion in conversions for norm in conversion.reorders}
        choice.branches |= {
            near for part in choice.sources for near in (*part.before, *part.after) if near.layer in norms
        }
        return choice

    def _measure(self, state: SearchState) -> Errors:
        pairs = self._graphs.pair(state.orders).pairs
        return self._evaluator.errors(self._assembler.assemble(pairs, state.conversions).flat, pairs)

    def _resolve(self, choices: list[Choice]) -> None:
        start = self._measure(self.state)
        for choice in choices:
            choice.points = set(self._points(choice, start))
        pending = choices
        for _ in range(_ROUNDS):  # choices that share a probe point mislead one another until each is right
            before = [choice.best for choice in pending]
            for batch in _independent(pending):
                start = self._search(batch, start)
            has_moved = before != [choice.best for choice in pending]
            pending = [choice for choice in pending if not choice.is_exact] if has_moved else []
        tied = [choice for choice in choices if choice.ties and choice.is_exact and choice.group]
        for choice in tied[:_MAX_SECOND_LOOKS]:  # a layer further on may take one of them alone
            own = {("input", part) for part in choice.sources} | {("output", part) for part in choice.sources}
            choice.points |= start.keys() - own
            start = self._search([choice], start)
        partners = {source: target for target, source in self._graphs.pair(self.state.orders).pairs.items()}
        for choice in (choice for choice in choices if choice.group):
            self._consult_names(choice, partners)

    def _points(self, choice: Choice, measured: Errors) -> Iterator[ProbePoint]:
        """Measure at the choice's own layers, and at the first ones after them that TensorFlow has too."""
        reached = list(choice.branches)
        seen = set(reached)
        for part in reached:
            is_own = part in choice.branches
            if part.before or not choice.group or self._evaluator.inputs_are_told_apart:
                yield ("output" if is_own and choice.link else "input", part)
            if is_own or ("input", part) not in measured:
                yield from part.outputs
                reached += [following for following in part.after if following not in seen]
                seen.update(part.after)

    def _search(self, batch: Sequence[Choice], start: Errors) -> Errors:
        """Takes the errors of the present state, and returns those of the state that the search leaves."""
        searches = {choice: choice.search(self._evaluator.noise) for choice in batch}
        first = {choice: next(search) for choice, search in searches.items()}
        errors = start
        while searches:
            trial, options = self.state.copy(), {}
            for choice, search in list(searches.items()):
                try:
                    options[choice] = search.send(errors)
                except StopIteration:
                    del searches[choice]
                    choice.apply(choice.best, self.state)
                choice.apply(options.get(choice, choice.best), trial)
            if searches:
                errors = self._measure(trial)
        return start if all(choice.best == first[choice] for choice in batch) else self._measure(self.state)

    def _consult_names(self, choice: Choice, partners: dict[Part, Part]) -> None:
        """Names break a tie. Against values they lose, unless those rest on the order of inputs or outputs."""
        targets = [partners[source] for source in choice.branches if source in partners]
        by_name = buckets(choice.branches, given_name)
        named = [(t, source) for t in targets if given_name(t) for source in by_name.get(given_name(t), [])]

        def agrees(option: Option) -> bool:
            choice.apply(option, trial := self.state.copy())
            pairs = self._graphs.pair(trial.orders).pairs
            return all(pairs.get(target) is source for target, source in named)

        if len(named) != len(dict(named)) or not named:
            return
        is_agreed = all(partners.get(source) is target for target, source in named)
        others = choice.ties if is_agreed or choice.ties else list(swaps(choice.best))
        agreeing = [option for option in others if agrees(option)]
        if is_agreed:
            agreeing.insert(0, choice.best)
        if choice.ties and len(agreeing) == 1:
            choice.best, choice.ties = agreeing[0], []
            choice.apply(choice.best, self.state)
            self.by_name += [target for target, _ in named]
        elif not choice.ties and not is_agreed:
            choice.goes_against_names = True
            is_outermost = any(part.outputs or not part.before for part in choice.branches)
            choice.ties = agreeing if is_outermost else []


def _branches(members: Sequence[Part]) -> set[Part]:
    """The members, and what follows them until all of their paths have met."""
    everyone = (1 << len(members)) - 1
    reach = {part: 1 << number for number, part in enumerate(members)}
    by_position = {part.position: part for part in members}
    pending, branches, unmet = sorted(by_position), set(), len(members)
    while unmet:
        part = by_position[heapq.heappop(pending)]
        if reach[part] != everyone:
            branches.add(part)
            unmet -= 1
        for following in part.after:
            if following not in reach:
                by_position[following.position], reach[following] = following, 0
                heapq.heappush(pending, following.position)
                unmet += 1
            was_unmet, reach[following] = reach[following] != everyone, reach[following] | reach[part]
            unmet -= was_unmet and reach[following] == everyone
    return branches


def _independent(choices: Iterable[Choice]) -> list[list[Choice]]:
    batches: list[tuple[list[Choice], set[Part | str]]] = []
    for choice in choices:
        measured = {point[1] if isinstance(point, tuple) else point for point in choice.points}
        batch = next((batch for batch in batches if batch[1].isdisjoint(measured)), None)
        if batch is None:
            batches.append(batch := ([], set()))
        batch[0].append(choice)
        batch[1].update(measured)
    return [members for members, _ in batches]
