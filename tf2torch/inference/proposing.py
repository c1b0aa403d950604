"""Turn pairs and ambiguities into a proposal: rules for what is certain, and questions for the rest."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import permutations

from torch import nn

from tf2torch.common.text import count, some
from tf2torch.frontends.torch.state import state_of
from tf2torch.inference.assembly import Assembler, Assembly
from tf2torch.inference.candidates import ROWS_CHANNELS_FIRST
from tf2torch.inference.differences import explain_missing
from tf2torch.inference.fewer_rows import with_rows_selected
from tf2torch.inference.layers import Link, Pairs, Part, SourceLayer, TargetLayer, WeightedLayer, links_of
from tf2torch.inference.proposal import FlatRule, Ops, Proposal, Question, listed, tensor_rule
from tf2torch.inference.reshaping import reshapings

_MAX_CANDIDATES = 4
_LISTED = 8
_FEW_VALUES = 16


class ProposalBuilder:
    """Collects the pairs and what is ambiguous about them. An ambiguous layer gets a question, and no rule."""

    def __init__(self, assembler: Assembler, model: nn.Module, method: str) -> None:
        self.assembler, self.notes = assembler, [method]
        self.pairs: Pairs = {}
        self.conversions: dict[TargetLayer, int] = {}
        self._model, self._state = model, state_of(model)
        self._reasons: dict[TargetLayer, str] = {}
        self._candidates: dict[TargetLayer, list[list[FlatRule]]] = {}
        self._offered: set[SourceLayer] = set()  # those that are a candidate in some question

    def mark_ambiguous_conversion(self, link: Link, numbers: Iterable[int], reason: str) -> None:
        conversions, known = self.assembler.conversions(link), self._candidates.setdefault(link.target_layers[0], [])
        known += [
            conversions[number].rules
            for number in numbers
            if number < len(conversions) and conversions[number].rules not in known
        ]
        for layer in link.target_layers:
            self._reasons.setdefault(layer, reason)
        self._offered.update(link.source_layers)

    def mark_ambiguous_pairs(self, other: Pairs, reason: str) -> None:
        """`other` is as likely as the present pairs, so neither stands where they differ."""
        differing = {part for part in {*other, *self.pairs} if other.get(part) is not self.pairs.get(part)}
        if not differing:
            return
        for link in (*links_of(self.pairs), *links_of(other)):
            if any(target in differing for target, _ in link.pairs):
                self.mark_ambiguous_conversion(link, [self.conversions.get(link.target_layers[0], 0)], reason)

    def mark_ambiguous_group(self, targets: Sequence[Part], sources: Sequence[Part]) -> None:
        reason = f"The source has {count(len(sources), 'layer')} of its size, and nothing shows which belongs here"
        if len(sources) == 1:
            reason = "One layer of the source has its size, but nothing shows that it belongs here"
        for number, target in enumerate(targets):
            self._reasons.setdefault(target.target_layer, reason)
            start = number * len(sources) // len(targets)
            for source in [*sources[start : start + _MAX_CANDIDATES], *sources[:_MAX_CANDIDATES]][:_MAX_CANDIDATES]:
                self.mark_ambiguous_conversion(Link(((target, source),)), [0], reason)
        self._offered.update(part.source_layer for part in sources)

    def proposal(
        self,
        targets: Sequence[Part],
        sources: Sequence[Part],
        buffers: Sequence[TargetLayer],
        skipped: Sequence[SourceLayer],
    ) -> Proposal:
        self._mark_missing_biases(sources)
        open_links = [link for link in links_of(self.pairs) if not self._reasons.keys().isdisjoint(link.target_layers)]
        ambiguous = {target for link in open_links for target, _ in link.pairs}
        assembly = self.assembler.assemble(
            {t: s for t, s in self.pairs.items() if t not in ambiguous}, self.conversions
        )
        proposal, paired = Proposal(assembly.flat, notes=self.notes), {part.layer for part in self.pairs.values()}
        differences = list(self._misfits(assembly))
        for part in (part for part in targets if part not in self.pairs and part.layer not in self._reasons):
            self._reasons[part.target_layer] = "The source has no layer for it"
            differences.append(f"Only the torch model has {_described(part)}.")
        spare = [part for part in sources if part.layer not in paired and part.layer not in self._offered]
        has_run = any(part.position >= 0 for part in sources)
        unused = [part.source_layer for part in spare if has_run and part.position < 0 and not part.layer.hints]
        differences += [f"Only the source has {_described(p)}." for p in spare if p.layer not in unused and not p.index]
        if not has_run:
            self._offer_fewer_rows_by_shape([part for part in targets if part not in self.pairs], spare)
        unmet = [p.layer for p in (*targets, *spare) if p.layer.hints and p not in self.pairs]
        unmet += [layer for link in assembly.misfits for layer in link.source_layers if layer.hints]
        if unmet:
            self.notes.append(
                f"Check the hints: they leave no layer of the other model that fits {some(_names(unmet))}."
            )
        if any(key.endswith(("weight_g", "weight_orig")) or ".parametrizations." in f".{key}" for key in self._state):
            self.notes.append("Remove weight_norm and other parametrisations, and apply them again after loading.")
        # This also makes up for a stray transpose after the layer, which the user would then never learn of.
        if reordered := [str(rule["to"]) for rule in assembly.flat if ROWS_CHANNELS_FIRST in str(rule.get("ops"))]:
            self.notes.append(
                f"Warning: the rows of {some(reordered)} were reordered, since torch reshapes that output with "
                "its axes in another order than TensorFlow's. If that is not meant, correct the model and map again."
            )
        self._leave_out(proposal, buffers, skipped, unused)

        for layer in dict.fromkeys(part.layer for part in targets if part.layer in self._reasons):
            proposal.questions += self._questions(layer)
        if differences:
            proposal.models_differ = True
            proposal.notes += ["The models differ:", *differences[:_LISTED]]
        if len(differences) > _LISTED:
            proposal.notes.append(f"And {len(differences) - _LISTED:,} more.")
        surplus = Counter(part.label for part in sources) - Counter(part.label for part in targets)
        unpaired = [part for part in sources if part.layer not in paired and part.layer not in unused]
        missing = [part.source_layer for part in unpaired if surplus[part.label]]
        missing += [layer for link in assembly.misfits for layer in link.source_layers]
        proposal.notes += explain_missing(self._model, missing)
        return proposal

    def _mark_missing_biases(self, sources: Sequence[Part]) -> None:
        """A layer seems to have no bias if its bias is stored apart under a name that says nothing."""
        taken = set(self.pairs.values())
        spare = {part.layer.size for part in sources if part not in taken and part.layer.is_vector}
        for link in links_of(self.pairs):
            layer = link.target_layers[0]
            if layer.has_bias and not link.source_layers[0].has_bias and layer.rows in spare:
                self.mark_ambiguous_conversion(
                    link, [], "Its bias may be among the vectors of the source that have no place yet"
                )

    def _misfits(self, assembly: Assembly) -> Iterator[str]:
        for link, fault in assembly.misfits.items():
            theirs, ours = (some(layer.name for layer in side) for side in (link.source_layers, link.target_layers))
            for layer in link.target_layers:
                self._reasons[layer] = f"It would be paired with {theirs}, but {fault}"
            if len(link.pairs) == 1:
                self._offer_fewer_rows(*link.pairs[0])
            yield f"{theirs} does not fit {ours}: {fault}."

    def _offer_fewer_rows(self, target: Part, source: Part) -> None:
        if conversions := with_rows_selected(target, source):
            self._candidates[target.target_layer] = conversions
            self._reasons[target.target_layer] = (
                f"It has {target.rows:,} rows, and {source.name} has {source.rows:,}. A `select` can leave the first "
                "behind, such as a background class, or the last, such as the padding of a vocabulary"
            )

    def _offer_fewer_rows_by_shape(self, targets: Sequence[Part], sources: Sequence[Part]) -> None:
        """With no dataflow, layers of different sizes are not paired. One that is left on each side may still fit."""
        if len(targets) == len(sources) == 1:
            self._offer_fewer_rows(targets[0], sources[0])

    def _questions(self, layer: TargetLayer) -> Iterator[Question]:
        """Ask once for each rule that the layer needs, so that each question has one answer."""
        conversions = self._candidates.get(layer, [])[:_MAX_CANDIDATES]
        is_whole_module = layer.name == layer.owner and not next(layer.module.children(), None)
        for turn in range(max(map(len, conversions), default=1)):
            rules = [rules[turn] for rules in conversions if turn < len(rules)]
            candidates = [rule for number, rule in enumerate(rules) if rule not in rules[:number]]
            target = layer.owner if is_whole_module and all(len(c) == 1 for c in conversions) else layer.members[0]
            yield Question(listed(candidates[0]["to"])[0] if turn else target, self._reasons[layer], candidates)

    def _leave_out(
        self,
        proposal: Proposal,
        buffers: Sequence[TargetLayer],
        skipped: Sequence[SourceLayer],
        unused: Sequence[SourceLayer],
    ) -> None:
        keys = [key for layer in buffers for key in layer.members]
        for key in keys:
            value = self._state[key].detach()
            flat = value.reshape(-1)
            if 0 < len(flat) <= _FEW_VALUES and not value.is_complex() and bool(flat.isfinite().all()):
                described = {"shape": list(value.shape), "dtype": str(value.dtype).removeprefix("torch.")}
                numbers = flat.tolist() if value.is_floating_point() else flat.long().tolist()
                proposal.rules.append({"to": key, "constant": {"value": numbers, **described}})
            else:
                proposal.keep.append(key)
        remarks = (
            ("Buffers that the source lacks keep the torch model's own values", keys),
            ("Left out, so normalise the torch model's input yourself, as TensorFlow does in", _names(skipped)),
            ("Left out, since TensorFlow's run never used them and torch has no place for them", _names(unused)),
        )
        proposal.notes += [f"{remark}: {some(names)}." for remark, names in remarks if names]
        proposal.ignore += [path for source_layer in (*skipped, *unused) for path in source_layer.tensors]


def _names(layers: Sequence[WeightedLayer]) -> list[str]:
    return list(dict.fromkeys(layer.name for layer in layers))


def _described(part: Part) -> str:
    return f"{part.layer.name} {part.layer.shape}" + (f", after {part.before[-1].layer.name}" if part.before else "")


_WHICH_STATISTIC = "It may hold the mean, the variance or the deviation of {}, and no recorded value shows which"


def map_statistics(
    source_layer: SourceLayer,
    buffers: Sequence[TargetLayer],
    agreement: Callable[[list[FlatRule]], int],
    proposal: Proposal,
) -> None:
    """Give each buffer a proven rule or a question, since its default would hide that it was never filled."""
    mean, variance = source_layer.loose["running_mean"], source_layer.loose["running_var"]
    forms: list[tuple[str, Ops]] = [(mean, []), (variance, []), (variance, [{"power": 0.5}])]

    def rule(buffer: TargetLayer, form: int) -> FlatRule:
        path, ops = forms[form]
        ops = [*ops, *next(iter(reshapings(source_layer.shape, buffer.shape, may_permute=True)), [])]
        return tensor_rule([path], [buffer.members[0]], ops)

    options = [[rule(a, 0), rule(b, form)] for a, b in permutations(buffers[:3], 2) for form in (1, 2)]
    scores = [agreement(rules) for rules in options] if len(buffers) == 2 else []
    if scores and scores.count(max(scores)) == 1:
        proposal.rules[:0] = options[scores.index(max(scores))]
        return
    for buffer in buffers:
        candidates = [rule(buffer, form) for form in range(len(forms))]
        proposal.questions.append(Question(buffer.members[0], _WHICH_STATISTIC.format(source_layer.name), candidates))
