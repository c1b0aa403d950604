"""Recover a mapping from an existing port, by matching values.

`retrieval` finds candidates by the values' `fingerprints`. `fitting` turns them into fits of a layer to a module, by
the recipes in `readings` or the ops in `transforms`. `assignment` keeps the fits that no other explains as well.
Here they become rules, each of which is run and compared with the port before it is proposed.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np

from tf2torch.checkpoint import Checkpoint, Tensor
from tf2torch.common.errors import CheckError, MappingError
from tf2torch.common.text import count, group_paths, some
from tf2torch.inference.hints import Hint
from tf2torch.inference.like.assignment import Assignment
from tf2torch.inference.like.fingerprints import PortIndex, SourceIndex, load, module_of
from tf2torch.inference.like.fitting import Fit
from tf2torch.inference.like.retrieval import MAX_CANDIDATES, Retrieval, Sources
from tf2torch.inference.proposal import FlatRule, Proposal, Question, flat_document
from tf2torch.mapping.resolver import Resolver
from tf2torch.mapping.rules import RuleWalker

__all__ = ["propose_like"]

_TRY_EMA = "The source also holds moving averages of its weights; if the port was made from those, add --ema."
_WHICH_BIAS = "the port lacks a bias of this width, and the values do not show which, if any, was folded into this mean"
_NOT_REPRODUCED = "the source holds its values, but this rule does not reproduce them"
_MAX_LISTED = 16
_MAX_POSITIONS = 1 << 14


def propose_like(source: Checkpoint, port: Checkpoint, hints: Sequence[Hint] = ()) -> Proposal:
    """Raises MappingError if the port holds none of the source's values, and Tf2TorchError for a bad hint."""
    source.require_intact()
    port.require_intact()
    index = PortIndex(port)
    retrieval = Retrieval(SourceIndex(source, index.dtypes(index.fingerprints)), index, hints)
    assignment = Assignment(retrieval)
    if not assignment.solve():
        message = (
            f"{port.location} holds none of the values of {source.location}, so it is a port of other weights, or they "
            "were changed. Give the checkpoint that the port was made from; the mapping then fits your own weights too."
        )
        raise MappingError(f"{message} {_TRY_EMA}" if _has_ema(source) else message, malformed=False)
    return _Proposer(retrieval, assignment).proposal(port.location)


def _has_ema(checkpoint: Checkpoint) -> bool:
    return any(tensor.role == "ema" for tensor in checkpoint.tensors.values())


class _Proposer:
    """Gives each key a rule if it is settled, a constant if the structure proves one, and otherwise a question."""

    def __init__(self, retrieval: Retrieval, assignment: Assignment) -> None:
        self._retrieval, self._source, self._port = retrieval, retrieval.source, retrieval.port
        self._assignment = assignment

    def proposal(self, location: str) -> Proposal:
        assignment, port, spellings = self._assignment, self._port, self._source.spellings
        questions: list[Question] = []
        asked: set[str] = set()
        for keys, fits in assignment.open_folds:
            candidates = [rule for fit in fits for rule in fit.rules(keys, spellings)]
            questions.append(Question(fits[0].module or keys[-1], _WHICH_BIAS, candidates))
            asked.update(keys)
        rules: dict[str, list[FlatRule]] = {}  # by the first key that they write
        for fit, keys in self._settled_groups():
            own = fit.rules(keys, spellings)
            if self._reproduces(own, keys, [key for key in keys if fit.matches[key].unconfirmed]):
                rules[keys[0]] = own
            else:
                questions.append(Question(keys[0], _NOT_REPRODUCED, own))
                asked.update(keys)
        assignment.withdraw(asked)

        left = [key for key in port.tensors if key not in assignment.settled and key not in asked]
        constants = {key: rule for key in left if (rule := self._proven_constant(key))}
        rules |= {key: [rule] for key, rule in constants.items()}
        questions += self._questions([key for key in left if key not in constants])
        ordered = [rule for key in port.tensors for rule in rules.get(key, ())]
        return Proposal(ordered, questions, notes=list(self._notes(location, list(constants))))

    def _settled_groups(self) -> Iterator[tuple[Fit, list[str]]]:
        """The keys that each rule writes: all those of a recipe's fit, and otherwise one."""
        keys_of: dict[Fit, list[str]] = defaultdict(list)
        for key, fit in self._assignment.settled.items():
            keys_of[fit].append(key)
        for fit, keys in keys_of.items():
            yield from [(fit, keys)] if fit.reading else [(fit, [key]) for key in keys]

    def _reproduces(self, rules: list[FlatRule], keys: Collection[str], by_shape: Collection[str] = ()) -> bool:
        """Whether the rules write just these keys, with the port's values. Those in `by_shape` may hold others."""
        document = flat_document(rules)
        outcome = RuleWalker(document, Resolver(self._source.checkpoint, {})).walk(document.rules)
        if document.problems or outcome.problems or sorted(target.key for target in outcome.targets) != sorted(keys):
            return False
        try:
            return all(
                target.value.shape == self._port.tensors[target.key].shape
                and (target.key in by_shape or np.array_equal(load(target.value), self._port.load(target.key)))
                for target in outcome.targets
            )
        except CheckError:  # a cast that overflows
            return False

    def _proven_constant(self, key: str) -> FlatRule | None:
        best = self._assignment.claims.get(key, [])[:1]
        if any(len(fit.matches) > 1 and fit.matches.keys().isdisjoint(self._assignment.settled) for fit in best):
            return None  # it goes with the rest of its layer, which is open
        rule = self._constant(key) if self._is_constant(key) else None
        return rule if rule and self._reproduces([rule], [key]) else None

    def _is_constant(self, key: str) -> bool:
        """Whether the key would hold these values whatever the source's weights were."""
        port, assignment = self._port, self._assignment
        kind, name = port.tensors[key].dtype.kind, key.rpartition(".")[2]
        if key not in port.fingerprints or (key in port.distinctive and kind == "float"):
            return False
        if kind != "float":  # training changes no integer
            return (name == "num_batches_tracked" and kind == "int") or not assignment.may_be_a_weight(key)
        kernel = assignment.settled.get(key.removesuffix("bias") + "weight") if name == "bias" else None
        if kernel is None or port.fingerprints[key].digest or assignment.may_be_a_weight(key):
            return False
        return not self._unused_beside([kernel])  # the bias is zero, and the source's layer has none to give

    def _unused_beside(self, fits: Iterable[Fit]) -> list[Tensor]:
        """The tensors that no rule takes, in the layers that these fits read."""
        layers = {self._source.layer_of[t] for fit in fits for match in fit.matches.values() for t in match.sources}
        return [t for layer in layers for t in self._source.layers[layer] if t not in self._assignment.used]

    def _constant(self, key: str) -> FlatRule | None:
        """A rule that writes the port's values, if they can be said briefly."""
        tensor = self._port.tensors[key]
        flat = tensor.read().reshape(-1).astype(np.float64 if tensor.dtype.kind == "float" else np.int64)
        is_uniform = bool((flat == flat[0]).all())
        counts_up = tensor.dtype.kind == "int" and flat.size <= _MAX_POSITIONS and bool((np.diff(flat) == 1).all())
        if not (is_uniform or counts_up or flat.size <= _MAX_LISTED) or not np.isfinite(flat).all():
            return None
        value = flat[0].item() if is_uniform else flat.tolist()
        return {"to": key, "constant": {"value": value, "shape": [*tensor.shape], "dtype": tensor.dtype.name}}

    def _questions(self, keys: list[str]) -> Iterator[Question]:
        pending = set(keys)
        for key in keys:
            if key in pending:
                best = next((fit for fit in self._assignment.claims.get(key, ()) if fit.evidence), None)
                group = [own for own in best.matches if own in pending] if best and best.reading else [key]
                yield self._about_fits(best, group) if best else self._about_unmatched(key)
                pending.difference_update(group)

    def _about_fits(self, best: Fit, keys: list[str]) -> Question:
        key = next((key for key in keys if best.matches[key].sources), keys[0])
        by_sources: dict[Sources, Fit] = {}
        for fit in self._assignment.claims[key]:
            if all(own in fit.matches for own in keys) and (fit.reading or len(keys) == 1):
                by_sources.setdefault(fit.matches[key].sources, fit)
        candidates: list[FlatRule] = []
        for fit in by_sources.values():
            for at in range(max(len(fit.matches[own].alternatives) for own in keys)):
                candidates += [rule for rule in fit.rules(keys, self._source.spellings, at) if rule not in candidates]
        if not any(match.distinctive for match in best.matches.values()) or not best.matches[key].sources:
            reason = "its values are too plain or too few to show whether, or where, the source has it"
            if len(keys) == 1 and (constant := self._constant(key)):
                candidates.append(constant)
        elif self._assignment.ties(best, key):
            reason = f"the source holds the same values more than once: {some(map(self._spell, by_sources))}"
        else:
            ambiguities = (best.matches[own].ambiguity for own in keys)
            reason = next(filter(None, ambiguities), "it is not certain which module its layer belongs to")
        return Question(best.module if len(keys) > 1 and best.module else key, reason, candidates[: MAX_CANDIDATES + 1])

    def _about_unmatched(self, key: str) -> Question:
        port, settled, tensor = self._port, self._assignment.settled, self._port.tensors[key]
        if key not in port.fingerprints:
            return Question(key, f"a {tensor.dtype} tensor of shape {tensor.shape} has no values to compare")
        if similar := self._retrieval.candidates.get(key):
            reason = f"it shares values with {some(map(self._spell, similar))}, but no known ops make all of it"
        elif key in port.distinctive:
            reason = f"no weight of the source holds its values (shape {tensor.shape})"
        else:
            reason = "it holds a constant, which may be fixed or may stand for a weight that training changes"
        unused = self._unused_beside(settled[own] for own in port.modules[module_of(key)] if own in settled)
        if names := sorted(self._source.spellings[t] for t in unused if t.size == tensor.size):
            reason += f"; {some(names)} would fit here, but has other values"
        return Question(key, reason, [rule] if (rule := self._constant(key)) else [])

    def _spell(self, sources: Sources) -> str:
        return " + ".join(self._source.spellings[tensor] for tensor in sources)

    def _notes(self, location: str, constants: list[str]) -> Iterator[str]:
        source, port, settled = self._source, self._port, self._assignment.settled
        matches = {key: fit.matches[key] for key, fit in settled.items()}
        yield (
            f"Recovered from {location} by matching values: the rules write {len(settled) + len(constants):,} of its "
            f"{count(len(port.tensors), 'tensor')}. They repeat what the port did, and cannot show that it is right."
        )
        if trusted := [key for key, match in matches.items() if match.unconfirmed and match.sources]:
            yield f"Paired by a hint and their shapes alone, since the values do not confirm it: {some(trusted)}."
        if constants:
            yield f"Written as constants, since the source has no such tensors: {some(constants)}."
        for hint, tensors, keys, _ in self._retrieval.constraints:
            if not any(tensors.intersection(matches[key].sources) for key in keys & matches.keys()):
                yield f"The hint {hint} settled nothing."
        if spare := [path for tensor, path in source.spellings.items() if tensor not in self._assignment.used]:
            listed = "; ".join(group_paths(spare, source.checkpoint.separator))
            yield f"No rule takes {count(len(spare), 'weight')} of the source. Map or ignore them: {listed}."
            if _has_ema(source.checkpoint) and not port.distinctive <= settled.keys():
                yield _TRY_EMA
