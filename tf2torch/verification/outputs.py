"""Judge the model's outputs: first from the last patched layers on, and then end to end."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from tf2torch.replay.measure import MARGIN, arrangements, difference_map, perturb, relative_error, tensors_in
from tf2torch.replay.outputs import OutputPair, pair_outputs
from tf2torch.replay.patched_run import PatchedRun, intercepting
from tf2torch.replay.units import MappedModule
from tf2torch.verification.diagnosis import Diagnoser
from tf2torch.verification.report import Finding

_END_TO_END_MARGIN = 3 * MARGIN  # over many layers, one sample of the noise says less about the next
_NOT_REACHED = "the torch model did not get this far."


def judge_outputs(run: PatchedRun, diagnoser: Diagnoser | None) -> dict[OutputPair, Finding]:
    return {pair: _judge_output(run, pair, diagnoser) for pair in pair_outputs(run)}


def _judge_output(run: PatchedRun, pair: OutputPair, diagnoser: Diagnoser | None) -> Finding:
    if pair.expected is None:
        reason = "the torch model returns nothing that corresponds to it." if run.is_complete else _NOT_REACHED
        return Finding("", pair.source, fix=reason)
    actual, flow, epsilon = dict(tensors_in(run.output))[pair.name], run.subject.flow, run.subject.epsilon
    floor = 2 * epsilon
    if diagnoser and pair.error > MARGIN * floor:
        floor = diagnoser.floor_between(actual, epsilon)
    if pair.finish is not Tensor.detach:
        floor = max(floor, relative_error(pair.finish(perturb(actual, epsilon)), pair.finish(actual)))
    finding = Finding(pair.name or "output", pair.source, error=pair.error, floor=floor)
    finding.status = "ok" if pair.error <= MARGIN * floor else "mismatch"
    if finding.status == "mismatch" and diagnoser:
        options = [pair.expected, *islice(arrangements(flow.value(pair.value), actual.shape, True), 2)]
        found = diagnoser.between_layers(actual, options, flow, [pair.value], floor)
        finding.place, finding.cause, finding.fix = "input", found.cause, found.fix
        finding.difference, finding.axes = difference_map(actual, pair.expected, actual.ndim == 4)
    return finding


def judge_end_to_end(
    run: PatchedRun,
    outputs: Mapping[OutputPair, Finding],
    floors: Mapping[MappedModule, float | None],
    has_faults: bool,
) -> str | None:
    """Run the model untouched, and update the outputs' findings. Returns why it could not run, if so.

    The floor is how far the outputs move when each layer is rounded differently.
    """
    subject, passed = run.subject, {pair: finding for pair, finding in outputs.items() if finding.status == "ok"}

    def rounded_differently(unit: MappedModule, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        output, floor = forward(*args, **kwargs), floors.get(unit) or subject.epsilon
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
        for finding in passed.values():
            finding.status, finding.fix = "unchecked", _NOT_REACHED
        return f"Left to itself, the torch model raises {type(error).__name__}: {error}"
    for pair, finding in passed.items():
        assert pair.expected is not None
        actual = pair.finish(plain[pair.name])
        noise = relative_error(pair.finish(moved[pair.name]), actual)
        finding.floor = max(finding.floor or 0, noise if math.isfinite(noise) else 0)
        finding.error = relative_error(actual, pair.expected)
        if finding.error > _END_TO_END_MARGIN * finding.floor:
            finding.status = "mismatch"
            if not has_faults:
                finding.cause = "unknown"
                finding.fix = "every layer agrees alone, but the model as a whole does not. Look at what is unchecked."
    return None
