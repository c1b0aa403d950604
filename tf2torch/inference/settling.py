"""Settle by recorded values what the structure leaves open: which sibling is which, and which way a layer converts."""

from __future__ import annotations

import heapq
from collections.abc import Hashable, Iterable, Iterator, Sequence

from tf2torch.inference.assembly import Assembler
from tf2torch.inference.by_dataflow import Graphs, Group, Pairing
from tf2torch.inference.by_name import given_name
from tf2torch.inference.choices import Choice, Option, State, swaps
from tf2torch.inference.links import Link, links_of
from tf2torch.inference.parts import Part, buckets
from tf2torch.inference.trials import Bench, Errors

_MAX_SECOND_LOOKS = 16
_ROUNDS = 3


class Settler:
    def __init__(self, graphs: Graphs, assembler: Assembler, bench: Bench) -> None:
        self._graphs, self._assembler, self._bench = graphs, assembler, bench
        self.state, self.choices, self.by_name = State(), list[Choice](), list[Part]()
        while wave := self._next_wave(graphs.pair(self.state.orders)):
            self._settle(wave)
            self.choices += wave

    def _next_wave(self, pairing: Pairing) -> list[Choice]:
        """What lies within the branches of an open group waits for that group."""
        done = {choice.group.targets for choice in self.choices if choice.group}
        done_layers = {layer for choice in self.choices if choice.link for layer in choice.link.destinations}
        links = [link for link in links_of(pairing.pairs) if done_layers.isdisjoint(link.destinations)]
        varied = {source: link for link in links if len(self._assembler.ways(link)) > 1 for _, source in link.pairs}
        wave, waiting = [], set[Part]()
        for group in (group for group in pairing.groups if group.targets not in done):
            if waiting.isdisjoint(group.sources):
                link = varied.get(group.sources[0])
                is_fused = link and {source for _, source in link.pairs} == set(group.sources)
                wave.append(choice := self._choice(group, link if is_fused else None))
                waiting |= choice.branches
        links = list(dict.fromkeys(link for source, link in varied.items() if source not in waiting))
        return wave + [self._choice(None, link) for link in links]

    def _choice(self, group: Group | None, link: Link | None) -> Choice:
        unlikely = [way.is_unlikely for way in self._assembler.ways(link)] if link else [False]
        choice = Choice(group, link, unlikely, (tuple(range(len(group.sources))) if group else (), 0))
        choice.branches = _branches(choice.sources) if group else set(choice.sources)
        norms = {norm for way in (self._assembler.ways(link) if link else []) for norm in way.reorders}
        choice.branches |= {
            near for part in choice.sources for near in (*part.before, *part.after) if near.layer in norms
        }
        return choice

    def _measure(self, state: State) -> Errors:
        pairs = self._graphs.pair(state.orders).pairs
        return self._bench.errors(self._assembler.assemble(pairs, state.ways).flat, pairs)

    def _settle(self, wave: list[Choice]) -> None:
        start = self._measure(self.state)
        for choice in wave:
            choice.judges = set(self._judges(choice, start))
        pending = wave
        for _ in range(_ROUNDS):  # choices that share a judge mislead one another until each is right
            before = [choice.best for choice in pending]
            for batch in _independent(pending):
                start = self._search(batch, start)
            has_moved = before != [choice.best for choice in pending]
            pending = [choice for choice in pending if not choice.is_exact] if has_moved else []
        tied = [choice for choice in wave if choice.rivals and choice.is_exact and choice.group]
        for choice in tied[:_MAX_SECOND_LOOKS]:  # a layer further on may take one of them alone
            own = {("input", part) for part in choice.sources} | {("output", part) for part in choice.sources}
            choice.judges |= start.keys() - own
            start = self._search([choice], start)
        partners = {source: target for target, source in self._graphs.pair(self.state.orders).pairs.items()}
        for choice in (choice for choice in wave if choice.group):
            self._consult_names(choice, partners)

    def _judges(self, choice: Choice, measured: Errors) -> Iterator[Hashable]:
        """Its own layers, and the first ones after them that can be compared with TensorFlow."""
        reached = list(choice.branches)
        seen = set(reached)
        for part in reached:
            is_own = part in choice.branches
            if part.before or not choice.group or self._bench.inputs_are_told_apart:
                yield ("output" if is_own and choice.link else "input", part)
            if is_own or ("input", part) not in measured:
                yield from part.outputs
                reached += [following for following in part.after if following not in seen]
                seen.update(part.after)

    def _search(self, batch: Sequence[Choice], start: Errors) -> Errors:
        """`start` is of the present state, and the result of the state that this leaves."""
        searches = {choice: choice.search(self._bench.noise) for choice in batch}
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
        others = choice.rivals if is_agreed or choice.rivals else list(swaps(choice.best))
        agreeing = [choice.best] * is_agreed + [option for option in others if agrees(option)]
        if choice.rivals and len(agreeing) == 1:
            choice.best, choice.rivals = agreeing[0], []
            choice.apply(choice.best, self.state)
            self.by_name += [target for target, _ in named]
        elif not choice.rivals and not is_agreed:
            choice.goes_against_names = True
            is_outermost = any(part.outputs or not part.before for part in choice.branches)
            choice.rivals = agreeing if is_outermost else []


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
    batches: list[tuple[list[Choice], set[Hashable]]] = []
    for choice in choices:
        judged = {judge[1] if isinstance(judge, tuple) else judge for judge in choice.judges}
        batch = next((batch for batch in batches if batch[1].isdisjoint(judged)), None)
        if batch is None:
            batches.append(batch := ([], set()))
        batch[0].append(choice)
        batch[1].update(judged)
    return [members for members, _ in batches]
