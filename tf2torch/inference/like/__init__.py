"""Recover a mapping from an existing port, by matching values.

Fingerprints give leads; recipes, then plain ops, turn a lead into accounts of a module; a judge keeps those that
nothing else explains as well; and each rule is run and compared with the port before it is proposed.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from tf2torch.checkpoint import Checkpoint
from tf2torch.common.errors import CheckError, MappingError
from tf2torch.common.text import count, group_paths, some
from tf2torch.inference.like.fingerprints import Port, Source, load
from tf2torch.inference.like.fit import Fit
from tf2torch.inference.like.fitting import Fitter
from tf2torch.inference.like.hints import Hints
from tf2torch.inference.like.judging import Judge, fold_biases
from tf2torch.inference.like.open_keys import OpenKeys
from tf2torch.inference.like.retrieval import find_leads, likeliest, same_values
from tf2torch.inference.proposal import FlatRule, Proposal, Question, flat_document
from tf2torch.mapping.resolver import Resolver
from tf2torch.mapping.rules import RuleWalker

__all__ = ["propose_like"]

_TRY_EMA = "The source also holds moving averages of its weights; if the port was made from those, add --ema."


def propose_like(source: Checkpoint, port: Checkpoint, hints: Sequence[tuple[str, str]] = ()) -> Proposal:
    """Raises MappingError if the port holds none of the source's values, and Tf2TorchError for a bad hint."""
    source.require_intact()
    port.require_intact()
    theirs = Port(port)
    ours = Source(source, theirs.dtypes(theirs.fingerprints))
    return _Recovery(ours, theirs, Hints(hints, ours, theirs)).propose(port.location)


class _Recovery:
    def __init__(self, source: Source, port: Port, hints: Hints) -> None:
        self._source, self._port, self._hints = source, port, hints
        self._leads = find_leads(source, port, hints)
        self._fitter = Fitter(source, port, hints, self._leads)
        self._judge = Judge(hints)
        self._open = OpenKeys(source, port, self._judge, self._leads)
        self._has_ema = any(tensor.role == "ema" for tensor in source.checkpoint.tensors.values())

    def propose(self, location: str) -> Proposal:
        judge, port = self._judge, self._port
        judge.consider(self._by_values())
        traced = any(fit.matches[key].telling for key, fits in judge.claims.items() for fit in fits)
        if not traced and (port.telling or not any(same_values(self._source, port, key) for key in port.fingerprints)):
            raise MappingError(
                f"{location} holds none of the values of {self._source.checkpoint.location}, so it is a port of other "
                "weights, or they were changed. Give the checkpoint that the port was made from; the mapping then "
                f"fits your own weights too. {_TRY_EMA * self._has_ema}".strip(),
                malformed=False,
            )
        judge.consider(self._by_defaults())
        asked = fold_biases(self._source, port, judge)
        self._open.reopen_accidents()

        rules = self._confirmed_rules(asked)
        done = {*judge.settled, *(key for _, keys in asked for key in keys)}
        constants = {key: rule for key in port.tensors if key not in done and (rule := self._proven_constant(key))}
        rules |= {key: [rule] for key, rule in constants.items()}
        left = [key for key in port.tensors if key not in done and key not in constants]
        questions = [question for question, _ in asked] + self._open.questions(left)
        ordered = [rule for key in port.tensors for rule in rules.get(key, ())]
        return Proposal(ordered, questions, [], list(self._notes(location, list(constants))))

    def _by_values(self) -> Iterator[Fit]:
        keys = sorted(self._leads, key=lambda key: -len(self._port.tensors[key].shape))  # kernels show the most
        # A recurrent module's first layer comes first, since one rule from there may take all of them.
        for key in sorted(keys, key=lambda key: "_l0" not in key or key.endswith("_reverse")):
            for lead in self._leads[key]:
                yield from self._fitter.fits(lead, key)
        for hint in self._hints.pairs:
            for key in sorted(hint.keys):
                yield from self._fitter.fits((min(hint.tensors, key=self._source.rank.__getitem__),), key)

    def _by_defaults(self) -> Iterator[Fit]:
        """Layers that hold only zeros and ones. These are candidates, until a hint chooses among them."""
        source, port, judge = self._source, self._port, self._judge
        for key in [key for key in port.fingerprints if key not in judge.settled and key not in port.telling]:
            spare = [tensor for tensor in same_values(source, port, key) if tensor not in judge.used]
            for tensor in likeliest(spare, key, source, port, self._hints):
                yield from self._fitter.fits((tensor,), key)

    def _proven_constant(self, key: str) -> FlatRule | None:
        best = self._judge.claims.get(key, [])[:1]
        if any(len(fit.matches) > 1 and fit.matches.keys().isdisjoint(self._judge.settled) for fit in best):
            return None  # it goes with the rest of its layer, which is open
        rule = self._open.proven_constant(key)
        return rule if rule and writes_the_port([rule], [key], [], self._source, self._port) else None

    def _confirmed_rules(self, asked: list[tuple[Question, list[str]]]) -> dict[str, list[FlatRule]]:
        """By the first key of each. What fails is added to `asked`."""
        keys_of: dict[Fit, list[str]] = defaultdict(list)
        for key, fit in self._judge.settled.items():
            keys_of[fit].append(key)
        confirmed, failed = {}, []
        for fit, every in keys_of.items():
            for keys in [every] if fit.reading else [[key] for key in every]:
                rules = fit.rules(keys, self._source.spellings)
                by_shape = [key for key in keys if fit.matches[key].unconfirmed]
                if writes_the_port(rules, keys, by_shape, self._source, self._port):
                    confirmed[keys[0]] = rules
                else:
                    reason = "the source holds its values, but this rule does not reproduce them"
                    asked.append((Question(keys[0], reason, rules), keys))
                    failed += keys
        self._judge.withdraw(failed)
        return confirmed

    def _notes(self, location: str, constants: list[str]) -> Iterator[str]:
        source, port, settled = self._source, self._port, self._judge.settled
        matches = {key: fit.matches[key] for key, fit in settled.items()}
        trusted = [key for key, match in matches.items() if match.unconfirmed and match.sources]
        yield (
            f"Recovered from {location} by matching values: the rules write {len(settled) + len(constants):,} of its "
            f"{count(len(port.tensors), 'tensor')}. They repeat what the port did, and cannot show that it is right."
        )
        if trusted:
            yield f"Paired by a hint and their shapes alone, since the values do not confirm it: {some(trusted)}."
        if constants:
            yield f"Written as constants, since the source has no such tensors: {some(constants)}."
        for hint in self._hints.all:
            if not any(hint.tensors.intersection(matches[key].sources) for key in hint.keys & matches.keys()):
                yield f"The hint {hint.text} settled nothing."
        if spare := [path for tensor, path in source.spellings.items() if tensor not in self._judge.used]:
            listed = "; ".join(group_paths(spare, source.checkpoint.separator))
            yield f"No rule takes {count(len(spare), 'weight')} of the source. Map or ignore them: {listed}."
            if self._has_ema and not port.telling <= settled.keys():
                yield _TRY_EMA


def writes_the_port(
    rules: list[FlatRule], keys: Collection[str], by_shape: Collection[str], source: Source, port: Port
) -> bool:
    """Whether the rules write just these keys, with the port's values. Those in `by_shape` may hold others."""
    document = flat_document(rules)
    outcome = RuleWalker(document, Resolver(source.checkpoint, {})).walk(document.rules)
    if document.problems or outcome.problems or sorted(target.key for target in outcome.targets) != sorted(keys):
        return False
    try:
        return all(
            target.value.shape == port.tensors[target.key].shape
            and (target.key in by_shape or np.array_equal(load(target.value), port.load(target.key)))
            for target in outcome.targets
        )
    except CheckError:  # a cast that overflows
        return False
