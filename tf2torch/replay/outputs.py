"""Pair the torch model's outputs with TensorFlow's."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice

from torch import Tensor

from tf2torch.replay.measure import UNRELATED, arrangements, relative_error, tensors_in, usual_arrangement
from tf2torch.replay.patched_run import PatchedRun
from tf2torch.replay.subject import Subject
from tf2torch.replay.units import pick

_FROM_LOGITS: dict[str, Callable[[Tensor], Tensor]] = {"Softmax": lambda x: x.softmax(-1), "Sigmoid": Tensor.sigmoid}
_REORDERED = "Outputs were compared in the channel order and selection that the mapping gives them."


@dataclass(frozen=True, eq=False)
class OutputPair:
    source: str  # TensorFlow's name for the output
    value: str  # its tensor in the trace
    name: str = ""  # its place in what the torch model returns
    expected: Tensor | None = None  # in torch's arrangement; None if torch has no such output
    error: float = math.inf
    finish: Callable[[Tensor], Tensor] = Tensor.detach  # applied to torch's output before comparing
    note: str = ""


def pair_outputs(run: PatchedRun) -> list[OutputPair]:
    """One for each of TensorFlow's outputs, in their order."""
    flow, ours = run.subject.flow, dict(tensors_in(run.output))
    theirs = flow.trace.graph.outputs
    options = {name: list(_options(run.subject, name, value, ours)) for name, value in theirs.items()}
    pairs: dict[str, OutputPair] = {}
    # The closest pairs are settled first, so that a wrong output cannot take a right one's partner.
    for name in sorted(options, key=lambda name: min((pair.error for pair in options[name]), default=0)):
        taken = {pair.name for pair in pairs.values()}
        close = [pair for pair in options[name] if pair.error < 1e-3]
        if candidates := close or [pair for pair in options[name] if pair.name not in taken]:
            pairs[name] = min(candidates, key=lambda pair: min(pair.error, UNRELATED))

    # If both models have as many outputs left, those were meant to agree, whatever their shapes.
    taken = {pair.name for pair in pairs.values()}
    left, free = [name for name in theirs if name not in pairs], [name for name in ours if name not in taken]
    in_order = dict(zip(left, free, strict=True)) if len(left) == len(free) else {}
    for name in left:
        own_name, value = name if name in free else in_order.get(name), theirs[name]
        expected = None if own_name is None else usual_arrangement(flow.value(value), ours[own_name].ndim == 4)
        pairs[name] = OutputPair(name, value, own_name or "", expected)
    return [pairs[name] for name in theirs]


def _options(subject: Subject, name: str, value: str, ours: dict[str, Tensor]) -> Iterator[OutputPair]:
    flow = subject.flow
    recorded, before = flow.value(value), frozenset().union(*flow.weights_before([value]))
    last = [unit for unit in subject.units if unit.paths & before]
    forms = [(recorded, "")]
    for channels in (unit.parts[0].channels for unit in last if unit.parts and len(unit.parts) == 1):
        if (picked := pick(recorded, channels)) is not None and not picked.equal(recorded):
            forms.insert(0, (picked, _REORDERED))
    kind = flow.producer[value].kind if value in flow.producer else ""
    for own_name in [name] if name in ours else ours:
        actual = ours[own_name]
        finishes: list[tuple[Callable[[Tensor], Tensor], str]] = [(Tensor.detach, "")]
        if own_name.endswith("logits") and kind in _FROM_LOGITS:
            applied = f"torch returns logits, so TensorFlow's {kind} was applied to them."
            finishes.insert(0, (_FROM_LOGITS[kind], applied))
        for finish, finish_note in finishes:
            for form, note in forms:
                for expected in islice(arrangements(form, actual.shape, any(u.channels_first for u in last)), 6):
                    error = relative_error(finish(actual), expected)
                    yield OutputPair(name, value, own_name, expected, error, finish, f"{note} {finish_note}".strip())
