"""The port's tensors that no match settled: constants where structure proves them, and otherwise questions."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from tf2torch.common.text import some
from tf2torch.inference.like.fingerprints import Port, Source, module_of
from tf2torch.inference.like.fit import Fit
from tf2torch.inference.like.judging import Judge
from tf2torch.inference.like.retrieval import MAX_LEADS, Lead, same_values
from tf2torch.inference.proposal import FlatRule, Question

_MAX_LISTED = 16
_MAX_POSITIONS = 1 << 14


@dataclass
class OpenKeys:
    source: Source
    port: Port
    judge: Judge
    leads: dict[str, list[Lead]]

    def reopen_accidents(self) -> None:
        """Values that a recipe or a `pad` supplies are no constants, if a weight without a place could be them."""
        judge, accidents = self.judge, []
        uniform = {tensor.size for tensor in self.source.layer_of.keys() - judge.used - self.source.telling}
        for key, fit in judge.settled.items():
            match, tensor = fit.matches[key], self.port.tensors[key]
            is_padded = any("pad" in op for op in match.ways[0])
            if is_padded and tensor.size - sum(source.size for source in match.sources) in uniform:
                match.doubt = "its padding may be a weight of the source that has not been trained yet"
            if match.doubt or (not match.sources and tensor.shape and self._may_be_a_weight(key)):
                accidents.append(key)
        judge.withdraw(accidents)

    def _may_be_a_weight(self, key: str) -> bool:
        """Whether a weight without a place holds these values, and so may hold others after training."""
        return not self.judge.used.issuperset(same_values(self.source, self.port, key))

    def proven_constant(self, key: str) -> FlatRule | None:
        tensor, name = self.port.tensors[key], key.rpartition(".")[2]
        if key not in self.port.fingerprints or (key in self.port.telling and tensor.dtype.kind == "float"):
            return None
        if name == "num_batches_tracked" and tensor.dtype.kind == "int":
            return self._constant(key)
        if tensor.dtype.kind != "float":  # training changes no integer
            return None if self._may_be_a_weight(key) else self._constant(key)
        kernel = self.judge.settled.get(key.removesuffix("bias") + "weight") if name == "bias" else None
        if kernel is None or self.port.fingerprints[key].digest or self._may_be_a_weight(key):
            return None
        layers = {self.source.layer_of[t] for match in kernel.matches.values() for t in match.sources}
        held = [tensor for layer in layers for tensor in self.source.layers[layer]]
        return self._constant(key) if self.judge.used.issuperset(held) else None  # the layer has no bias to give

    def questions(self, keys: Collection[str]) -> list[Question]:
        questions, pending = [], dict.fromkeys(keys)
        for key in keys:
            if key not in pending:
                continue
            claims = [fit for fit in self.judge.claims.get(key, ()) if fit.evidence]
            group = [own for own in claims[0].matches if own in pending] if claims and claims[0].reading else [key]
            questions.append(self._about_claims(claims, group) if claims else self._about_unmatched(key))
            for own in group:
                del pending[own]
        return questions

    def _about_claims(self, claims: list[Fit], keys: list[str]) -> Question:
        best = claims[0]
        key = next((key for key in keys if best.matches[key].sources), keys[0])
        by_sources: dict[Lead, Fit] = {}
        for fit in self.judge.claims[key]:
            if all(own in fit.matches for own in keys) and (fit.reading or len(keys) == 1):
                by_sources.setdefault(fit.matches[key].sources, fit)
        candidates: list[FlatRule] = []
        for fit in by_sources.values():
            for way in range(max(len(fit.matches[own].ways) for own in keys)):
                candidates += [rule for rule in fit.rules(keys, self.source.spellings, way) if rule not in candidates]
        if not any(match.telling for match in best.matches.values()) or not best.matches[key].sources:
            reason = "its values are too plain or too few to show whether, or where, the source has it"
            candidates += filter(None, [self._constant(key)] if len(keys) == 1 else [])
        elif self.judge.rivals(best, key):
            reason = f"the source holds the same values more than once: {some(map(self._spell, by_sources))}"
        else:
            reason = next(filter(None, (best.matches[own].doubt for own in keys)), "its layer's place is open")
        return Question(best.module if len(keys) > 1 and best.module else key, reason, candidates[: MAX_LEADS + 1])

    def _about_unmatched(self, key: str) -> Question:
        tensor = self.port.tensors[key]
        if key not in self.port.fingerprints:
            return Question(key, f"a {tensor.dtype} tensor of shape {tensor.shape} has no values to compare")
        candidates = [rule] if (rule := self._constant(key)) else []
        if leads := self.leads.get(key):
            reason = f"it shares values with {some(map(self._spell, leads))}, but no known ops make all of it"
        elif key in self.port.telling:
            reason = f"no weight of the source holds its values (shape {tensor.shape})"
        else:
            reason = "it holds a constant, which may be fixed or may stand for a weight that training changes"
        beside = [self.judge.settled[k] for k in self.port.modules[module_of(key)] if k in self.judge.settled]
        layers = {self.source.layer_of[t] for fit in beside for match in fit.matches.values() for t in match.sources}
        spare = [t for layer in layers for t in self.source.layers[layer] if t not in self.judge.used]
        if names := sorted(self.source.spellings[t] for t in spare if t.size == tensor.size):
            reason += f"; {some(names)} would fit here, but has other values"
        return Question(key, reason, candidates)

    def _spell(self, lead: Lead) -> str:
        return " + ".join(self.source.spellings[tensor] for tensor in lead)

    def _constant(self, key: str) -> FlatRule | None:
        """A rule that writes the port's values, if they can be said briefly."""
        tensor = self.port.tensors[key]
        flat = tensor.read().reshape(-1).astype(np.float64 if tensor.dtype.kind == "float" else np.int64)
        is_uniform = bool((flat == flat[0]).all())
        counts_up = tensor.dtype.kind == "int" and flat.size <= _MAX_POSITIONS and bool((np.diff(flat) == 1).all())
        if not (is_uniform or counts_up or flat.size <= _MAX_LISTED) or not np.isfinite(flat).all():
            return None
        value = flat[0].item() if is_uniform else flat.tolist()
        return {"to": key, "constant": {"value": value, "shape": [*tensor.shape], "dtype": tensor.dtype.name}}
