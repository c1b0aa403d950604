"""The model's final outputs: pair them with TensorFlow's, judge the last stretch, then the whole way."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from tf2torch.replay.measure import (
    MARGIN,
    UNRELATED,
    arrangements,
    difference_map,
    perturb,
    relative_error,
    tensors_in,
    usual_arrangement,
)
from tf2torch.replay.patched_run import PatchedRun, intercepting
from tf2torch.replay.units import MappedModule, pick
from tf2torch.verification.diagnosis import diagnose_between, floor_between
from tf2torch.verification.report import Finding

_WHOLE_WAY_MARGIN = 3 * MARGIN  # over many layers, one sample of the noise says less about the next
_FROM_LOGITS: dict[str, Callable[[Tensor], Tensor]] = {"Softmax": lambda x: x.softmax(-1), "Sigmoid": Tensor.sigmoid}


@dataclass
class Pair:
    value: str  # TensorFlow's
    finding: Finding
    expected: Tensor | None = None
    finish: Callable[[Tensor], Tensor] = Tensor.detach
    note: str = ""


def pair_outputs(run: PatchedRun) -> list[Pair]:
    if not run.is_complete:
        reason = "the torch model did not get this far."
        return [
            Pair(value, Finding("", name, fix=reason)) for name, value in run.subject.flow.trace.graph.outputs.items()
        ]
    ours = dict(tensors_in(run.output))
    theirs = run.subject.flow.trace.graph.outputs
    options = {name: list(_options(run, name, value, ours)) for name, value in theirs.items()}
    pairs: dict[str, Pair] = {}
    # The closest pairs are settled first, so that a wrong output cannot take a right one's partner.
    for name in sorted(options, key=lambda name: min((pair.finding.error or 0 for pair in options[name]), default=0)):
        taken = {pair.finding.name for pair in pairs.values() if pair.expected is not None}
        close = [pair for pair in options[name] if (pair.finding.error or 0) < 1e-3]
        free = close or [pair for pair in options[name] if pair.finding.name not in taken]
        best = min(free, key=lambda pair: min(pair.finding.error or 0, UNRELATED), default=None)
        if best:
            pairs[name] = best
    taken = {pair.finding.name for pair in pairs.values()}
    pairs |= _left_over(
        run, [name for name in theirs if name not in pairs], {k: ours[k] for k in ours if k not in taken}
    )
    for pair in pairs.values():
        if pair.expected is not None:
            _judge_last_stretch(run, pair, ours[pair.finding.name])
    return [pairs[name] for name in theirs]


def _options(run: PatchedRun, name: str, value: str, ours: dict[str, Tensor]) -> Iterator[Pair]:
    flow = run.subject.flow
    recorded, note = flow.value(value), ""
    before = frozenset().union(*flow.weights_before([value]))
    last = [unit for unit in run.subject.units if unit.paths & before]
    forms = [(recorded, "")]
    for unit in (unit for unit in last if unit.parts and len(unit.parts) == 1):
        assert unit.parts
        if (picked := pick(recorded, unit.parts[0].channels)) is not None and not picked.equal(recorded):
            note = "Outputs were compared in the channel order and selection that the mapping gives them."
            forms.insert(0, (picked, note))
    kind = flow.producer[value].kind if value in flow.producer else ""
    for own_name in [name] if name in ours else ours:
        actual = ours[own_name]
        finishes: list[tuple[Callable[[Tensor], Tensor], str]] = [(Tensor.detach, "")]
        if own_name.endswith("logits") and kind in _FROM_LOGITS:
            finishes.insert(
                0, (_FROM_LOGITS[kind], f"torch returns logits, so TensorFlow's {kind} was applied to them.")
            )
        for finish, finish_note in finishes:
            for form, note in forms:
                for expected in islice(arrangements(form, actual.shape, any(u.channels_first for u in last)), 6):
                    finding = Finding(own_name, name, error=relative_error(finish(actual), expected))
                    yield Pair(value, finding, expected, finish, f"{note} {finish_note}".strip())


def _left_over(run: PatchedRun, names: list[str], free: dict[str, Tensor]) -> dict[str, Pair]:
    """If both models have as many outputs left, those were meant to agree, whatever their shapes."""
    flow, pairs = run.subject.flow, {}
    in_order = dict(zip(names, free, strict=True)) if len(names) == len(free) else {}
    for name in names:
        value, own_name = flow.trace.graph.outputs[name], name if name in free else in_order.get(name)
        if own_name is None:
            pairs[name] = Pair(value, Finding("", name, fix="the torch model returns nothing that corresponds to it."))
        else:
            expected = usual_arrangement(flow.value(value), free[own_name].ndim == 4)
            pairs[name] = Pair(value, Finding(own_name, name, error=math.inf), expected)
    return pairs


def _judge_last_stretch(run: PatchedRun, pair: Pair, actual: Tensor) -> None:
    assert pair.expected is not None and pair.finding.error is not None
    finding, error, epsilon = pair.finding, pair.finding.error, run.subject.epsilon
    floor = floor_between(run.tape, actual, epsilon) if run.tape and error > MARGIN * 2 * epsilon else 2 * epsilon
    if pair.finish is not Tensor.detach:
        floor = max(floor, relative_error(pair.finish(perturb(actual, epsilon)), pair.finish(actual)))
    finding.floor, finding.status = floor, "ok" if error <= MARGIN * floor else "mismatch"
    if finding.status == "mismatch" and run.tape:
        flow = run.subject.flow
        options = [pair.expected, *islice(arrangements(flow.value(pair.value), actual.shape, True), 2)]
        found = diagnose_between(run.tape, actual, options, flow, [pair.value], floor)
        finding.place, finding.cause, finding.fix = "input", found.cause, found.fix
        finding.difference, finding.axes = difference_map(actual, pair.expected, actual.ndim == 4)


def judge_whole_way(run: PatchedRun, pairs: list[Pair], has_faults: bool) -> str | None:
    """Run the model untouched. The floor is how far its outputs move when each layer is rounded differently."""
    subject = run.subject

    def rounded_differently(unit: MappedModule, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        floor = (unit in run.findings and run.findings[unit].floor) or subject.epsilon
        if unit.has_units_inside or not isinstance(output, Tensor | tuple):
            return output
        return tree_map_only(
            Tensor, lambda t: perturb(t, floor, len(unit.name)) if t.is_floating_point() else t, output
        )

    try:
        with torch.random.fork_rng(devices=[]):  # so that active dropout is not taken for rounding
            plain = dict(tensors_in(run.feed.call(subject.model)))
        with intercepting(subject.units, rounded_differently):
            moved = dict(tensors_in(run.feed.call(subject.model)))
    except Exception as error:
        for pair in (pair for pair in pairs if pair.finding.status == "ok"):
            pair.finding.status, pair.finding.fix = "unchecked", "the torch model did not get this far."
        return f"Left to itself, the torch model raises {type(error).__name__}: {error}"
    for pair in (pair for pair in pairs if pair.finding.status == "ok" and pair.expected is not None):
        finding, actual = pair.finding, pair.finish(plain[pair.finding.name])
        assert pair.expected is not None
        noise = relative_error(pair.finish(moved[finding.name]), actual)
        finding.floor = max(finding.floor or 0, noise if math.isfinite(noise) else 0)
        finding.error = relative_error(actual, pair.expected)
        if finding.error > _WHOLE_WAY_MARGIN * finding.floor:
            finding.status = "mismatch"
            if not has_faults:
                finding.cause = "unknown"
                finding.fix = "every layer agrees alone, but the model as a whole does not. Look at what is unchecked."
    return None
