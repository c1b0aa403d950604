"""Accounts of a module without a recipe: a rule for each tensor."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tf2torch.checkpoint import Tensor
from tf2torch.inference.like.fit import Fit, Match
from tf2torch.inference.like.hints import Hints
from tf2torch.inference.like.leads import Lead, likeliest, same_values
from tf2torch.inference.like.matching import Matcher
from tf2torch.inference.like.sides import Place, Port, Source
from tf2torch.inference.like.values import is_vector
from tf2torch.plan import build

_MAX_OF_A_LAYER = 16  # a scope with more tensors is a heap of many layers' tensors


@dataclass
class PlainFitter:
    source: Source
    port: Port
    hints: Hints
    leads: dict[str, list[Lead]]

    def fits(self, layers: Sequence[Place], module: str) -> list[Fit]:
        fit, matcher, rivals = Fit(None, module), Matcher(self.port), []
        held = {tensor for layer in layers for tensor in self.source.layers[layer]}
        keys = sorted(self.port.modules[module], key=lambda key: is_vector(self.port.tensors[key].shape))
        for key in keys:
            leads = [lead for lead in self.leads.get(key, ()) if held.issuperset(lead)]
            found = [match for lead in leads if (match := matcher.match("", [*map(build.source, lead)], key))]
            fit.matches |= {key: found[0]} if found else {}
            rivals += [(key, match) for match in found[1:]]
        spare = held - {tensor for match in fit.matches.values() for tensor in match.sources}
        untraced = [key for key in keys if key not in fit.matches]
        followers = [(key, match) for key in untraced for match in self._follow(key, spare, layers, matcher)]

        # The layer vouches for its other tensors only if this module took all of it that can be traced.
        unplaced = spare - {tensor for _, match in followers for tensor in match.sources}
        is_whole = len(held) <= _MAX_OF_A_LAYER * len(layers) and self.source.telling.isdisjoint(unplaced)
        alone = []
        for key, match in followers:
            if is_whole and sum(key == k or match.sources == m.sources for k, m in followers) == 1:
                fit.matches[key] = match
            else:
                alone.append(Fit(None, module, {key: match}))
        return [fit, *(Fit(None, module, fit.matches | {key: match}) for key, match in rivals), *alone]

    def _follow(self, key: str, spare: set[Tensor], layers: Sequence[Place], matcher: Matcher) -> Iterator[Match]:
        if len(spare) > _MAX_OF_A_LAYER * len(layers):
            alike = [*same_values(self.source, self.port, key), *self.hints.named_for(key)]
            spare = set(likeliest(spare.intersection(alike), key, self.source, self.port, self.hints))
        by_name = defaultdict(list)
        for tensor in sorted(spare, key=lambda t: (layers.index(self.source.layer_of[t]), self.source.rank[t])):
            by_name[self.source.checkpoint.split(self.source.spellings[tensor])[-1]].append(tensor)
        for lead in (lead for lead in by_name.values() if len(lead) == len(layers) and self.hints.allow(lead, key)):
            values = [build.source(tensor) for tensor in lead]
            match = matcher.match("", values, key)
            if match := match or (matcher.trust("", values, key) if self.hints.vouch(lead, key) else None):
                yield match
