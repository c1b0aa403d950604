"""Propose a mapping from a source to a torch model. Importing this imports torch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace

from torch import nn

from tf2torch.checkpoint import Checkpoint
from tf2torch.common.text import count, some
from tf2torch.frontends.torch.recorder import data_ops
from tf2torch.frontends.trace import Trace
from tf2torch.graph.dataflow import DataOp
from tf2torch.inference.assembly import Assembler
from tf2torch.inference.by_dataflow import Graphs, Pairing
from tf2torch.inference.by_name import Naming, given_name, pair_by_name
from tf2torch.inference.evaluation import WORST, Evaluator
from tf2torch.inference.hints import Hint, mark_hinted
from tf2torch.inference.layers import Part, SourceLayer, TargetLayer, links_of
from tf2torch.inference.layout_context import LayoutContext, RecordedLayoutContext
from tf2torch.inference.locally_connected import with_local_biases_joined
from tf2torch.inference.proposal import FlatRule, Proposal
from tf2torch.inference.proposing import ProposalBuilder, map_statistics
from tf2torch.inference.source_layers import find_source_layers
from tf2torch.inference.target_layers import find_target_layers
from tf2torch.inference.tie_breaking import TieBreaker
from tf2torch.inference.wiring import cut_fused, wire, with_biases_joined
from tf2torch.replay.feeding import record_model
from tf2torch.replay.subject import running

_UNVERIFIED = (
    "UNVERIFIED: paired by shapes, names and numbering, since no model was run. Layers of one shape could be swapped "
    "without any error. Check the rules, or give a source that can be run, or --tf-model."
)
_ALIKE = "Other layers have the same shapes and the same place"
_AGAINST_NAMES = "The values pair it with another layer than its name does, so the torch model may have mixed them up"
_REASONS = {  # by whether the best order is exact, and whether it goes against the names
    (True, False): f"{_ALIKE}, and a swap changes no value that was recorded",
    (False, False): f"{_ALIKE}, and no order gives TensorFlow's values: look for a fault or randomness just after them",
    (True, True): _AGAINST_NAMES,
    (False, True): _AGAINST_NAMES,
}


@dataclass
class _Sides:
    source_layers: list[SourceLayer]
    target_layers: list[TargetLayer]
    source_ops: Sequence[DataOp] = ()  # both data paths are empty if no model was run
    torch_ops: Sequence[DataOp] = ()
    source_outputs: dict[str, str] = field(default_factory=dict)
    torch_outputs: dict[str, str] = field(default_factory=dict)
    buffers: list[TargetLayer] = field(default_factory=list)  # of the torch model's own making
    preprocessing: list[SourceLayer] = field(default_factory=list)
    statistics: dict[SourceLayer, list[TargetLayer]] = field(default_factory=dict)  # buffers that may hold those

    def __post_init__(self) -> None:
        self.rewire()

    def rewire(self) -> None:
        self.sources = wire(self.source_layers, self.source_ops, self.source_outputs)
        self.targets = wire(self.target_layers, self.torch_ops, self.torch_outputs)

    def set_apart(self) -> None:
        ours, theirs = {part.label for part in self.targets}, {part.label for part in self.sources}
        alone = [part for part in self.targets if part.label not in theirs and not part.layer.hints]
        self.buffers = [part.target_layer for part in alone if part.target_layer.is_buffer]
        self.preprocessing = [
            part.source_layer for part in self.sources if _normalises_input(part) and part.label not in ours
        ]
        for layer in self.preprocessing:
            self.statistics[layer] = [b for b in self.target_layers if b.is_buffer and b.size == layer.size]
        holding = {buffer for buffers in self.statistics.values() for buffer in buffers}
        apart, self.buffers = {*self.buffers, *holding}, [layer for layer in self.buffers if layer not in holding]
        self.target_layers = [layer for layer in self.target_layers if layer not in apart]
        self.source_layers = [layer for layer in self.source_layers if layer not in self.preprocessing]

    def proposal(self, builder: ProposalBuilder, agreement: Callable[[list[FlatRule]], int]) -> Proposal:
        skipped = [layer for layer in self.preprocessing if not self.statistics[layer]]
        proposal = builder.proposal(self.targets, self.sources, self.buffers, skipped)
        for layer in (layer for layer in self.preprocessing if self.statistics[layer]):
            map_statistics(layer, self.statistics[layer], agreement, proposal)
        return proposal

    def regroup(self, family_of: Callable[[Part], Hashable]) -> None:
        self.rewire()
        self.source_layers = with_biases_joined(self.source_layers, self.sources)
        self.target_layers = with_biases_joined(self.target_layers, self.targets)
        self.rewire()
        cut_fused(self.targets, self.sources, family_of)
        self.rewire()
        cut_fused(self.sources, self.targets, family_of)
        self.rewire()


def _normalises_input(part: Part) -> bool:
    return part.source_layer.loose.keys() == {"running_mean", "running_var"} and not part.before


def _read_sides(checkpoint: Checkpoint, model: nn.Module, hints: Sequence[Hint], context: LayoutContext) -> _Sides:
    source_layers = find_source_layers(checkpoint, context)
    target_layers = with_local_biases_joined(find_target_layers(model), source_layers)
    mark_hinted(hints, checkpoint, source_layers, target_layers)
    return _Sides(source_layers, target_layers)


def propose_by_name(checkpoint: Checkpoint, model: nn.Module, hints: Sequence[Hint]) -> Proposal:
    sides = _read_sides(checkpoint, model, hints, LayoutContext())
    sides.set_apart()
    sides.regroup(lambda part: part.layer.route[:-1])
    builder = ProposalBuilder(
        Assembler(checkpoint, LayoutContext(sides.source_layers, sides.target_layers)), model, _UNVERIFIED
    )
    _add_by_name(builder, pair_by_name(sides.targets, sides.sources))
    _mark_unfolded_norms(builder, sides)
    return sides.proposal(builder, lambda rules: 0)


def propose_by_dataflow(checkpoint: Checkpoint, model: nn.Module, hints: Sequence[Hint], trace: Trace) -> Proposal:
    """`model` is ours to change."""
    with running(model, checkpoint, trace) as subject:
        flow = subject.flow
        sides = _read_sides(checkpoint, model, hints, RecordedLayoutContext(flow))
        sides.source_ops = [replace(op, weights=sorted(flow.weights[op])) for op in trace.ops]
        sides.source_outputs = trace.graph.outputs
        sides.rewire()
        sides.set_apart()
        ignored = [tensor for layer in sides.preprocessing for tensor in layer.tensors.values()]
        torch_graph = record_model(subject, ignored)
        sides.torch_ops, sides.torch_outputs = data_ops(torch_graph), torch_graph.outputs
        sides.regroup(lambda part: frozenset(part.before) if part.position >= 0 else part.layer.route[:-1])
        assembler = Assembler(checkpoint, RecordedLayoutContext(flow, sides.source_layers))
        graphs = Graphs(sides.targets, sides.sources)
        tie_breaker = TieBreaker(graphs, assembler, Evaluator(subject, checkpoint, ignored))
        tie_breaker.run()

    builder = ProposalBuilder(assembler, model, "Paired by the dataflow of both models.")
    pairing = graphs.pair(tie_breaker.state.orders)
    builder.pairs, builder.conversions = dict(pairing.pairs), tie_breaker.state.conversions
    _mark_ties(builder, graphs, tie_breaker)
    if len(pairing.pairs) < max(len(graphs.targets), len(graphs.sources)):
        _mark_shifts(builder, graphs, pairing)
    if tie_breaker.by_name:
        names = some(part.name for part in tie_breaker.by_name)
        builder.notes.append(f"Told apart by their names alone, since values do not: {names}.")

    taken = set(pairing.pairs.values())
    left = [p for p in sides.targets if p not in pairing.pairs], [p for p in sides.sources if p not in taken]
    naming = pair_by_name(*left)
    for target, source in list(naming.pairs.items()):
        both_ran = min(target.position, source.position) >= 0
        is_named_alike = given_name(target) and given_name(target) == given_name(source)
        if both_ran and graphs.counts[graphs.label[target]] > 2 and not is_named_alike:
            naming.open_cells.append(([target], [naming.pairs.pop(target)]))
    _add_by_name(builder, naming)
    if naming.pairs:
        names = some(part.name for part in naming.pairs)
        builder.notes.append(f"Paired by shapes and names, since they did not run alike in both models: {names}.")

    def agreement(rules: list[FlatRule]) -> int:
        """How many layers get TensorFlow's input with these rules for the statistics."""
        with running(model, checkpoint, trace) as subject:
            evaluator, others = (
                Evaluator(subject, checkpoint, ()),
                assembler.assemble(pairing.pairs, builder.conversions).flat,
            )
            errors = evaluator.errors([*rules, *others], pairing.pairs)
        return sum(errors.get(("input", part), WORST) <= evaluator.noise for part in graphs.sources)

    proposal = sides.proposal(builder, agreement)
    proposal.suspects_fault = any(choice.ties and not choice.is_exact for choice in tie_breaker.choices)
    return proposal


def _add_by_name(builder: ProposalBuilder, naming: Naming) -> None:
    builder.pairs |= naming.pairs
    for targets, sources in naming.open_cells:
        builder.mark_ambiguous_group(targets, sources)
    for link in links_of(naming.pairs):
        conversions = [
            (number, conversion)
            for number, conversion in enumerate(builder.assembler.conversions(link))
            if not conversion.is_unlikely
        ]
        is_fused = any(bool(t.layer.cuts and not t.layer.role) != bool(s.layer.cuts) for t, s in link.pairs)
        if len(conversions) > 1:
            builder.mark_ambiguous_conversion(
                link, [number for number, _ in conversions], f"The weights do not show {conversions[1][1].difference}"
            )
        elif conversions and is_fused:
            builder.mark_ambiguous_conversion(
                link, [0], "The weights do not show the order of the rows in the fused layer"
            )
    if numbered := [part.name for part in naming.by_numbering if part in naming.pairs]:
        builder.notes.append(f"{count(len(numbered), 'pair')} by the numbers in their names alone: {some(numbered)}.")


def _mark_unfolded_norms(builder: ProposalBuilder, sides: _Sides) -> None:
    """A bias that torch has no place for belongs in some batch norm, whose plain copy would then be wrong."""
    surplus = Counter(part.rows for part in sides.sources if part.layer.has_bias and len(part.layer.shape) > 1)
    surplus.subtract(part.rows for part in sides.targets if part.layer.has_bias and len(part.layer.shape) > 1)
    assembly = builder.assembler.assemble(builder.pairs, {})
    for link, rules in assembly.rules.items():
        norm = link.source_layers[0]
        if norm.family == "batch_norm" and surplus[norm.size] > 0 and rules and "with" not in rules[0]:
            builder.mark_ambiguous_conversion(
                link, [0], "It may need `fold_bias`, for a bias that the torch model has no place for"
            )


def _mark_ties(builder: ProposalBuilder, graphs: Graphs, tie_breaker: TieBreaker) -> None:
    open_choices = [choice for choice in tie_breaker.choices if choice.ties]
    for reason in dict.fromkeys(_REASONS.values()):
        chosen = [c for c in open_choices if c.group and _REASONS[c.is_exact, c.goes_against_names] == reason]
        for turn in range(max((len(choice.ties) for choice in chosen), default=0)):
            state = tie_breaker.state.copy()
            for choice in chosen:
                choice.apply(choice.ties[turn % len(choice.ties)], state)
            builder.mark_ambiguous_pairs(graphs.pair(state.orders).pairs, reason)
    if crossed := [p.name for c in tie_breaker.choices if c.goes_against_names and not c.ties for p in c.sources]:
        builder.notes.append(
            f"The values pair {some(crossed)} against their names. Check the torch model for a mix-up."
        )
    for choice in open_choices:
        numbers = list(dict.fromkeys(option[1] for option in (choice.best, *choice.ties)))
        if choice.link and not choice.group and len(numbers) > 1:
            difference = builder.assembler.conversions(choice.link)[max(numbers)].difference
            builder.mark_ambiguous_conversion(
                choice.link, numbers, f"No candidate gives TensorFlow's values, which would show {difference}"
            )


def _mark_shifts(builder: ProposalBuilder, graphs: Graphs, forward: Pairing) -> None:
    """With one of several equal layers missing, counting from the input and from the output gives other pairs."""
    backward = Graphs(graphs.targets, graphs.sources, backwards=True).pair({}).pairs
    alike, whole = {part: group.sources for group in forward.groups for part in group.sources}, graphs.colourings[0]
    claimed = {source: target for target, source in forward.pairs.items()}
    others = {}
    for target, source in backward.items():
        first = forward.pairs.get(target)
        is_twin = first is not None and (whole[first] == whole[source] or source in alike.get(first, ()))
        if not is_twin and (first or source in claimed):
            others[target] = source
    if not others:
        return
    last = max(others.keys() & forward.pairs.keys() or others, key=lambda part: part.position)
    hint = f"{forward.pairs.get(last, others[last]).layer.name}={last.target_layer.owner or last.layer.name}"
    reason = "The models differ in the number of equal layers, so the pairs depend on which ones are missing"
    taken = set(others.values())
    builder.mark_ambiguous_pairs({t: s for t, s in forward.pairs.items() if s not in taken} | others, reason)
    builder.notes.append(f"{reason}. To count from the input, pass --hint {hint}")
