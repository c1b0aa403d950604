"""Decide which accounts are proven. What two layers explain equally well stays open."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from tf2torch.checkpoint import Tensor
from tf2torch.inference.like.fingerprints import Place, Port, Source, load
from tf2torch.inference.like.fit import Fit, Match
from tf2torch.inference.like.hints import Hints
from tf2torch.inference.like.retrieval import MAX_LEADS
from tf2torch.inference.proposal import Question
from tf2torch.mapping.conversion import join_keys
from tf2torch.plan.expr import Expr
from tf2torch.recipes import RECIPES, Layer
from tf2torch.recipes.layer import BIAS


class Judge:
    def __init__(self, hints: Hints) -> None:
        self._hints = hints
        self._fits: list[Fit] = []
        self._wanted_by: dict[Tensor, dict[str, None]] = defaultdict(dict)
        self.claims: dict[str, list[Fit]] = defaultdict(list)  # the best first
        self.settled: dict[str, Fit] = {}
        self.used: set[Tensor] = set()

    def consider(self, fits: Iterable[Fit]) -> None:
        self._fits = sorted([*self._fits, *fits], key=lambda fit: (not self._is_favoured(fit), fit.rank))
        self.claims.clear()
        for fit in self._fits:
            for key, match in fit.matches.items():
                self.claims[key].append(fit)
                for tensor in match.sources:
                    self._wanted_by[tensor][key] = None
        while sum(self._settle(fit) for fit in self._fits):  # each choice may leave another layer only one place
            pass

    def withdraw(self, keys: Iterable[str]) -> None:
        for key in keys:
            del self.settled[key]
        self.used = {tensor for key, fit in self.settled.items() for tensor in fit.matches[key].sources}

    def rivals(self, fit: Fit, key: str) -> list[Fit]:
        """Accounts of the key from other tensors, which as much speaks for."""
        sources = fit.matches[key].sources
        return [
            other
            for other in self.claims[key]
            if other.matches[key].sources not in (sources, ()) and self._standing(other) >= self._standing(fit)
        ]

    def _is_favoured(self, fit: Fit) -> bool:
        return any(self._hints.favour(match.sources, key) for key, match in fit.matches.items())

    def _standing(self, fit: Fit) -> tuple[bool, bool, int]:
        return self._is_favoured(fit), any(match.telling for match in fit.matches.values()), fit.evidence

    def _settle(self, fit: Fit) -> bool:
        if all(key in self.settled for key in fit.matches):
            return False
        beyond_dispute = [key for key in fit.matches if self._is_beyond_dispute(fit, key)]
        if not any(self._anchors(fit, key) for key in beyond_dispute):
            return False
        keys = [key for key in beyond_dispute if key not in self.settled and not self._is_in_doubt(fit, key)]
        if not any(fit.matches[key].sources for key in keys):
            return False
        self.settled |= dict.fromkeys(keys, fit)
        self.used.update(tensor for key in keys for tensor in fit.matches[key].sources)
        return True

    def _is_in_doubt(self, fit: Fit, key: str) -> bool:
        """A doubt about the layout is not overruled by a worse account, which merely could not see it."""
        sources = fit.matches[key].sources
        best = next(other for other in self.claims[key] if other.matches[key].sources == sources)
        return bool(fit.matches[key].doubt or best.matches[key].doubt)

    def _anchors(self, fit: Fit, key: str) -> bool:
        """Whether this match shows that the layer belongs to the module."""
        match = fit.matches[key]
        if match.telling:
            return True
        return self._hints.favour(match.sources, key) and self._is_only_taker(fit, key)

    def _is_beyond_dispute(self, fit: Fit, key: str) -> bool:
        sources = fit.matches[key].sources
        if key in self.settled:
            return self.settled[key].matches[key].sources == sources
        rivals = self.rivals(fit, key)
        if not rivals:
            return True
        # Of equals, the last one without a place gets the last place.
        return (
            len({rival.matches[key].sources for rival in rivals}) < MAX_LEADS - 1
            and all(self._standing(rival) == self._standing(fit) for rival in rivals)
            and all(self.used.issuperset(rival.matches[key].sources) for rival in rivals)
            and self.used.isdisjoint(sources)
            and self._is_only_taker(fit, key)
        )

    def _is_only_taker(self, fit: Fit, key: str) -> bool:
        sources = fit.matches[key].sources
        return not any(
            other not in self.settled
            and other not in fit.matches
            and self._hints.favour(sources, other) >= self._hints.favour(sources, key)
            for tensor in sources
            for other in self._wanted_by[tensor]
        )


_IN_DOUBT = "the port lacks a bias of this width, and the values do not show which, if any, was folded into this mean"


def fold_biases(source: Source, port: Port, judge: Judge) -> list[tuple[Question, list[str]]]:
    """Adds `fold_bias` where it is proven. Returns a question, with its keys, for each batch norm left open."""
    spare: dict[tuple[int, ...], dict[Tensor, Place]] = defaultdict(dict)
    for layer, tensors in source.layers.items():
        bias = Layer(layer.node).get(BIAS)
        if bias and bias.ndim == 1 and judge.used.isdisjoint(bias.sources()) and not judge.used.isdisjoint(tensors):
            spare[bias.shape][bias.sources()[0]] = layer
    firsts = {bias: float(bias.read().flat[0]) for biases in spare.values() for bias in biases}

    questions = []
    for fit in dict.fromkeys(judge.settled.values()):
        key = join_keys(fit.module, "running_mean")
        reading = fit.reading
        if not reading or reading.recipe != "batch_norm" or len(reading.places) > 1 or key not in port.fingerprints:
            continue
        mean, dtype, wanted = reading.values["running_mean"][0], port.tensors[key].dtype, port.load(key)
        if judge.settled.get(key, fit) is not fit or mean.shape != wanted.shape:
            continue
        folds, first = [], float(load(mean)[0])
        for tensor, layer in spare[mean.shape].items():
            if abs(first - firsts[tensor] - wanted[0]) <= 0.01 * abs(wanted[0]) + 1e-6:  # spares most of the reads
                value = RECIPES["batch_norm"].convert(Layer(reading.places[0].node), Layer(layer.node))["running_mean"]
                if isinstance(value, Expr) and np.array_equal(load(value, dtype), wanted):
                    match = Match(
                        "running_mean", tuple(value.sources()), [[{"cast": dtype.name}] * (dtype != mean.dtype)]
                    )
                    options = {"fold_bias": layer.scope or "."}
                    folds.append(Fit(replace(reading, options=options), fit.module, fit.matches | {key: match}))
        if not folds:
            continue
        keys = [own for own in fit.matches if judge.settled.get(own) is fit]
        if len(folds) == 1 and (key not in keys or fit.matches[key].unconfirmed):
            judge.settled |= dict.fromkeys([*keys, key], folds[0])
            judge.used.update(folds[0].matches[key].sources)
            continue
        at = source.rank[mean.sources()[0]]
        folds.sort(key=lambda fold: abs(source.rank[fold.matches[key].sources[-1]] - at))
        options_left = folds[:MAX_LEADS] + ([fit] if key in keys else [])
        candidates = [rule for option in options_left for rule in option.rules([*keys, key], source.spellings)]
        questions.append((Question(fit.module or key, _IN_DOUBT, candidates), [*keys, key]))
    judge.withdraw([key for _, keys in questions for key in dict.fromkeys(keys) if key in judge.settled])
    return questions
