"""Assign each key of the port to the fit that is proven for it. What two layers explain equally well stays open."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from tf2torch.checkpoint import Tensor
from tf2torch.inference.like.fingerprints import SourceScope, load
from tf2torch.inference.like.fitting import Fit, FitSearch, TensorMatch
from tf2torch.inference.like.retrieval import MAX_CANDIDATES, Retrieval
from tf2torch.inference.proposal import Ops
from tf2torch.mapping.conversion import join_keys
from tf2torch.plan.expr import Expr
from tf2torch.recipes import RECIPES, StoredLayer
from tf2torch.recipes.spellings import BIAS

_SpareBiases = dict[
    tuple[int, ...], dict[Tensor, tuple[SourceScope, float]]
]  # by shape: each one's layer and first value


class Assignment:
    """Others read its attributes, and change them only through its methods."""

    def __init__(self, retrieval: Retrieval) -> None:
        self._retrieval, self._source, self._port = retrieval, retrieval.source, retrieval.port
        self._fits: list[Fit] = []
        self._wanted_by: dict[Tensor, dict[str, None]] = defaultdict(dict)
        self.claims: dict[str, list[Fit]] = defaultdict(list)  # the fits of each key, the best first
        self.settled: dict[str, Fit] = {}
        self.used: set[Tensor] = set()  # the sources of the settled keys
        self.open_folds: list[tuple[list[str], list[Fit]]] = []  # a batch norm's keys, and the fits to choose from

    def solve(self) -> bool:
        """Settle all that can be proven. Returns False, and stops, if the port was not made from this source."""
        search, port = FitSearch(self._retrieval), self._port
        self._consider(search.of_distinctive_keys())
        is_traced = any(fit.matches[key].distinctive for key, fits in self.claims.items() for fit in fits)
        if not is_traced and (port.distinctive or not any(map(self._retrieval.same_values, port.fingerprints))):
            return False
        self._consider(search.of_uniform_keys(self.settled, self.used))
        self._fold_biases()
        self._reopen_coincidences()
        return True

    def withdraw(self, keys: Iterable[str]) -> None:
        for key in keys:
            self.settled.pop(key, None)
        self.used = {tensor for key, fit in self.settled.items() for tensor in fit.matches[key].sources}

    def ties(self, fit: Fit, key: str) -> list[Fit]:
        """The fits that make the key from other tensors, with as much evidence."""
        sources = fit.matches[key].sources
        return [
            other
            for other in self.claims[key]
            if other.matches[key].sources not in (sources, ()) and self._score(other) >= self._score(fit)
        ]

    def may_be_a_weight(self, key: str) -> bool:
        """Whether an unused weight holds the key's values, and so may hold others after training."""
        return not self.used.issuperset(self._retrieval.same_values(key))

    def _consider(self, fits: Iterable[Fit]) -> None:
        self._fits = sorted([*self._fits, *fits], key=lambda fit: (not self._is_hinted(fit), fit.rank))
        self.claims.clear()
        for fit in self._fits:
            for key, match in fit.matches.items():
                self.claims[key].append(fit)
                for tensor in match.sources:
                    self._wanted_by[tensor][key] = None
        while sum(self._settle(fit) for fit in self._fits):  # each choice may leave another layer only one place
            pass

    def _is_hinted(self, fit: Fit) -> bool:
        return any(self._retrieval.is_hinted(match.sources, key) for key, match in fit.matches.items())

    def _score(self, fit: Fit) -> tuple[bool, bool, int]:
        return self._is_hinted(fit), any(match.distinctive for match in fit.matches.values()), fit.evidence

    def _settle(self, fit: Fit) -> bool:
        if all(key in self.settled for key in fit.matches):
            return False
        uncontested = [key for key in fit.matches if self._is_uncontested(fit, key)]
        if not any(self._proves_the_pair(fit, key) for key in uncontested):
            return False
        keys = [key for key in uncontested if key not in self.settled and not self._is_ambiguous(fit, key)]
        if not any(fit.matches[key].sources for key in keys):
            return False
        self.settled |= dict.fromkeys(keys, fit)
        self.used.update(tensor for key in keys for tensor in fit.matches[key].sources)
        return True

    def _is_ambiguous(self, fit: Fit, key: str) -> bool:
        """If the best fit from these tensors finds the layout ambiguous, a worse one cannot overrule it."""
        sources = fit.matches[key].sources
        best = next(other for other in self.claims[key] if other.matches[key].sources == sources)
        return bool(fit.matches[key].ambiguity or best.matches[key].ambiguity)

    def _proves_the_pair(self, fit: Fit, key: str) -> bool:
        """Whether this match shows that the layer belongs to the module."""
        match = fit.matches[key]
        return match.distinctive or (self._retrieval.is_hinted(match.sources, key) and self._is_only_taker(fit, key))

    def _is_uncontested(self, fit: Fit, key: str) -> bool:
        sources = fit.matches[key].sources
        if key in self.settled:
            return self.settled[key].matches[key].sources == sources
        ties = self.ties(fit, key)
        # A tie is broken by elimination when all the other layers have their modules, and only this one is left.
        return not ties or (
            len({tie.matches[key].sources for tie in ties}) < MAX_CANDIDATES - 1
            and all(self._score(tie) == self._score(fit) for tie in ties)
            and all(self.used.issuperset(tie.matches[key].sources) for tie in ties)
            and self.used.isdisjoint(sources)
            and self._is_only_taker(fit, key)
        )

    def _is_only_taker(self, fit: Fit, key: str) -> bool:
        sources, is_hinted = fit.matches[key].sources, self._retrieval.is_hinted
        return not any(
            other not in self.settled
            and other not in fit.matches
            and is_hinted(sources, other) >= is_hinted(sources, key)
            for tensor in sources
            for other in self._wanted_by[tensor]
        )

    def _fold_biases(self) -> None:
        """Add `fold_bias` to each batch norm whose mean proves it. One that several biases fit is left open."""
        source = self._source
        spare: _SpareBiases = defaultdict(dict)
        for layer, tensors in source.layers.items():
            bias = StoredLayer(layer.node).get(BIAS)
            if bias and bias.ndim == 1 and self.used.isdisjoint(bias.sources()) and not self.used.isdisjoint(tensors):
                tensor = bias.sources()[0]
                spare[bias.shape][tensor] = layer, float(tensor.read().flat[0])
        for fit in dict.fromkeys(self.settled.values()):
            key = join_keys(fit.module, "running_mean")
            if self.settled.get(key, fit) is not fit or not (folds := list(self._folds(fit, key, spare))):
                continue
            keys = [own for own in fit.matches if self.settled.get(own) is fit]
            if len(folds) == 1 and (key not in keys or fit.matches[key].unconfirmed):
                self.settled |= dict.fromkeys([*keys, key], folds[0])
                continue
            at = source.rank[folds[0].matches[key].sources[0]]
            folds.sort(key=lambda fold: abs(source.rank[fold.matches[key].sources[-1]] - at))
            self.open_folds.append(([*keys, key], folds[:MAX_CANDIDATES] + ([fit] if key in keys else [])))
        self.withdraw(key for keys, _ in self.open_folds for key in keys)

    def _folds(self, fit: Fit, key: str, spare: _SpareBiases) -> Iterator[Fit]:
        """The fit of a batch norm, once with each spare bias that gives the port's mean when it is folded in."""
        reading, port = fit.reading, self._port
        if not reading or reading.recipe != "batch_norm" or len(reading.places) > 1 or key not in port.fingerprints:
            return
        mean, dtype, wanted = reading.values["running_mean"][0], port.tensors[key].dtype, port.load(key)
        if mean.shape != wanted.shape:
            return
        norm, first_mean = StoredLayer(reading.places[0].node), float(load(mean)[0])
        cast: Ops = [] if dtype == mean.dtype else [{"cast": dtype.name}]
        for layer, first_bias in spare[mean.shape].values():
            if abs(first_mean - first_bias - wanted[0]) <= 0.01 * abs(wanted[0]) + 1e-6:  # spares most of the reads
                value = RECIPES["batch_norm"].convert(norm, StoredLayer(layer.node))["running_mean"]
                if isinstance(value, Expr) and np.array_equal(load(value, dtype), wanted):
                    matches = fit.matches | {key: TensorMatch("running_mean", tuple(value.sources()), [cast])}
                    yield Fit(replace(reading, options={"fold_bias": layer.scope or "."}), fit.module, matches)

    def _reopen_coincidences(self) -> None:
        """Values that a recipe or a `pad` supplies are not constants if an unused weight could be them."""
        uniform = {tensor.size for tensor in self._source.layer_of.keys() - self.used - self._source.distinctive}
        reopened = []
        for key, fit in self.settled.items():
            match, tensor = fit.matches[key], self._port.tensors[key]
            is_padded = any("pad" in op for op in match.alternatives[0])
            if is_padded and tensor.size - sum(source.size for source in match.sources) in uniform:
                match.ambiguity = "its padding may be a weight of the source that has not been trained yet"
            if match.ambiguity or (not match.sources and tensor.shape and self.may_be_a_weight(key)):
                reopened.append(key)
        self.withdraw(reopened)
