"""Propose a mapping from a source to a torch model. Importing this imports torch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

from torch import nn

from tf2torch.checkpoint import Checkpoint
from tf2torch.common.text import count, some
from tf2torch.frontends.trace import Trace
from tf2torch.inference.assembly import Assembler
from tf2torch.inference.by_dataflow import Graphs, Pairing
from tf2torch.inference.by_name import Naming, given_name, pair_by_name
from tf2torch.inference.destinations import find_destinations
from tf2torch.inference.evaluation import Bench
from tf2torch.inference.hints import Hint, mark_hinted
from tf2torch.inference.layers import Destination, Origin, Part, links_of
from tf2torch.inference.layout_context import Clues, RecordedClues
from tf2torch.inference.origins import find_origins
from tf2torch.inference.proposal import Proposal, RuleText
from tf2torch.inference.proposing import Account, map_statistics
from tf2torch.inference.runs import tensorflow_run, torch_run
from tf2torch.inference.tie_breaking import Settler
from tf2torch.inference.wiring import Run, cut_fused, wire, with_biases_joined
from tf2torch.replay.flow import Flow
from tf2torch.verification.comparison import running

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
    origins: list[Origin]
    destinations: list[Destination]
    source_run: Run = field(default_factory=Run)
    torch_run: Run = field(default_factory=Run)
    buffers: list[Destination] = field(default_factory=list)  # of the torch model's own making
    preprocessing: list[Origin] = field(default_factory=list)
    statistics: dict[Origin, list[Destination]] = field(default_factory=dict)  # buffers that may hold those

    def __post_init__(self) -> None:
        self.rewire()

    def rewire(self) -> None:
        self.sources, self.targets = wire(self.origins, self.source_run), wire(self.destinations, self.torch_run)

    def set_apart(self) -> None:
        ours, theirs = {part.label for part in self.targets}, {part.label for part in self.sources}
        alone = [part for part in self.targets if part.label not in theirs and not part.layer.hints]
        self.buffers = [part.layer for part in alone if part.layer.is_buffer]
        self.preprocessing = [part.layer for part in self.sources if _normalises_input(part) and part.label not in ours]
        for origin in self.preprocessing:
            self.statistics[origin] = [b for b in self.destinations if b.is_buffer and b.size == origin.size]
        holding = {buffer for buffers in self.statistics.values() for buffer in buffers}
        apart, self.buffers = {*self.buffers, *holding}, [layer for layer in self.buffers if layer not in holding]
        self.destinations = [layer for layer in self.destinations if layer not in apart]
        self.origins = [layer for layer in self.origins if layer not in self.preprocessing]

    def proposal(self, account: Account, is_right: Callable[[list[RuleText]], bool]) -> Proposal:
        skipped = [origin for origin in self.preprocessing if not self.statistics[origin]]
        proposal = account.proposal(self.targets, self.sources, self.buffers, skipped)
        for origin in (origin for origin in self.preprocessing if self.statistics[origin]):
            map_statistics(origin, self.statistics[origin], is_right, proposal)
        return proposal

    def regroup(self, family_of: Callable[[Part], Hashable]) -> None:
        self.rewire()
        self.origins = with_biases_joined(self.origins, self.sources)
        self.destinations = with_biases_joined(self.destinations, self.targets)
        self.rewire()
        cut_fused(self.targets, self.sources, family_of)
        self.rewire()
        cut_fused(self.sources, self.targets, family_of)
        self.rewire()


def _normalises_input(part: Part) -> bool:
    return part.layer.loose.keys() == {"running_mean", "running_var"} and not part.before


def _read_sides(checkpoint: Checkpoint, model: nn.Module, hints: Sequence[Hint], clues: Clues) -> _Sides:
    origins, destinations = find_origins(checkpoint, clues.is_depthwise), find_destinations(model)
    mark_hinted(hints, checkpoint, origins, destinations)
    return _Sides(origins, destinations)


def propose_by_name(checkpoint: Checkpoint, model: nn.Module, hints: Sequence[Hint]) -> Proposal:
    sides = _read_sides(checkpoint, model, hints, Clues())
    sides.set_apart()
    sides.regroup(lambda part: part.layer.route[:-1])
    account = Account(Assembler(checkpoint, Clues(sides.origins, sides.destinations)), model, _UNVERIFIED)
    _add_by_name(account, pair_by_name(sides.targets, sides.sources))
    _doubt_unfolded_norms(account, sides)
    return sides.proposal(account, lambda rules: False)


def propose_by_dataflow(checkpoint: Checkpoint, model: nn.Module, hints: Sequence[Hint], trace: Trace) -> Proposal:
    """`model` is ours to change."""
    with running(model, checkpoint, trace) as subject:
        flow: Flow = subject.flow
        sides = _read_sides(checkpoint, model, hints, RecordedClues(flow))
        sides.source_run = tensorflow_run(flow)
        sides.rewire()
        sides.set_apart()
        ignored = [tensor for origin in sides.preprocessing for tensor in origin.tensors.values()]
        sides.torch_run = torch_run(subject, ignored)
        sides.regroup(lambda part: frozenset(part.before) if part.position >= 0 else part.layer.route[:-1])
        assembler = Assembler(checkpoint, RecordedClues(flow, sides.origins))
        graphs = Graphs(sides.targets, sides.sources)
        settler = Settler(graphs, assembler, Bench(subject, checkpoint, ignored))

    account = Account(assembler, model, "Paired by the dataflow of both models.")
    pairing = graphs.pair(settler.state.orders)
    account.pairs, account.ways = dict(pairing.pairs), settler.state.ways
    _doubt_rivals(account, graphs, settler)
    if len(pairing.pairs) < max(len(graphs.targets), len(graphs.sources)):
        _doubt_shifts(account, graphs, pairing)
    if settler.by_name:
        names = some(part.name for part in settler.by_name)
        account.notes.append(f"Told apart by their names alone, since values do not: {names}.")

    taken = set(pairing.pairs.values())
    left = [p for p in sides.targets if p not in pairing.pairs], [p for p in sides.sources if p not in taken]
    naming = pair_by_name(*left)
    for target, source in list(naming.pairs.items()):
        both_ran = min(target.position, source.position) >= 0
        is_named_alike = given_name(target) and given_name(target) == given_name(source)
        if both_ran and graphs.counts[graphs.label[target]] > 2 and not is_named_alike:
            naming.open_cells.append(([target], [naming.pairs.pop(target)]))
    _add_by_name(account, naming)
    if naming.pairs:
        names = some(part.name for part in naming.pairs)
        account.notes.append(f"Paired by shapes and names, since they did not run alike in both models: {names}.")

    def normalises_alike(rules: list[RuleText]) -> bool:
        with running(model, checkpoint, trace) as subject:
            bench, others = Bench(subject, checkpoint, ()), assembler.assemble(pairing.pairs, account.ways).flat
            errors = bench.errors([*rules, *others], pairing.pairs)
        first = [errors[key] for part in graphs.sources if not part.before and (key := ("input", part)) in errors]
        return bool(first) and max(first) <= bench.noise

    return sides.proposal(account, normalises_alike)


def _add_by_name(account: Account, naming: Naming) -> None:
    account.pairs |= naming.pairs
    for targets, sources in naming.open_cells:
        account.doubt_cell(targets, sources)
    for link in links_of(naming.pairs):
        ways = [(number, way) for number, way in enumerate(account.assembler.ways(link)) if not way.is_unlikely]
        is_fused = any(bool(t.layer.cuts and not t.layer.role) != bool(s.layer.cuts) for t, s in link.pairs)
        if len(ways) > 1:
            account.doubt_way(link, [number for number, _ in ways], f"The weights do not show {ways[1][1].doubt}")
        elif ways and is_fused:
            account.doubt_way(link, [0], "The weights do not show the order of the rows in the fused layer")
    if numbered := [part.name for part in naming.by_numbering if part in naming.pairs]:
        account.notes.append(f"{count(len(numbered), 'pair')} by the numbers in their names alone: {some(numbered)}.")


def _doubt_unfolded_norms(account: Account, sides: _Sides) -> None:
    """A bias that torch has no place for belongs in some batch norm, whose plain copy would then be wrong."""
    surplus = Counter(part.rows for part in sides.sources if part.layer.has_bias and len(part.layer.shape) > 1)
    surplus.subtract(part.rows for part in sides.targets if part.layer.has_bias and len(part.layer.shape) > 1)
    assembly = account.assembler.assemble(account.pairs, {})
    for link, rules in assembly.rules.items():
        norm = link.origins[0]
        if norm.family == "batch_norm" and surplus[norm.size] > 0 and rules and "with" not in rules[0]:
            account.doubt_way(link, [0], "It may need `fold_bias`, for a bias that the torch model has no place for")


def _doubt_rivals(account: Account, graphs: Graphs, settler: Settler) -> None:
    open_choices = [choice for choice in settler.choices if choice.rivals]
    for reason in dict.fromkeys(_REASONS.values()):
        chosen = [c for c in open_choices if c.group and _REASONS[c.is_exact, c.goes_against_names] == reason]
        for turn in range(max((len(choice.rivals) for choice in chosen), default=0)):
            state = settler.state.copy()
            for choice in chosen:
                choice.apply(choice.rivals[turn % len(choice.rivals)], state)
            account.doubt_pairs(graphs.pair(state.orders).pairs, reason)
    if crossed := [p.name for c in settler.choices if c.goes_against_names and not c.rivals for p in c.sources]:
        account.notes.append(
            f"The values pair {some(crossed)} against their names. Check the torch model for a mix-up."
        )
    for choice in open_choices:
        numbers = list(dict.fromkeys(option[1] for option in (choice.best, *choice.rivals)))
        if choice.link and not choice.group and len(numbers) > 1:
            doubt = account.assembler.ways(choice.link)[max(numbers)].doubt
            account.doubt_way(choice.link, numbers, f"No candidate gives TensorFlow's values, which would show {doubt}")


def _doubt_shifts(account: Account, graphs: Graphs, forward: Pairing) -> None:
    """With one of several equal layers missing, counting from the input and from the output gives other pairs."""
    backward = Graphs(graphs.targets, graphs.sources, backwards=True).pair({}).pairs
    alike, whole = {part: group.sources for group in forward.groups for part in group.sources}, graphs.views[0]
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
    hint = f"{forward.pairs.get(last, others[last]).layer.name}={last.layer.owner or last.layer.name}"
    reason = "The models differ in the number of equal layers, so the pairs depend on which ones are missing"
    taken = set(others.values())
    account.doubt_pairs({t: s for t, s in forward.pairs.items() if s not in taken} | others, reason)
    account.notes.append(f"{reason}. To count from the input, pass --hint {hint}")
