"""Layers that have no counterpart to be compared with alone are judged by the layers that they feed."""

from __future__ import annotations

from collections.abc import Collection

from tf2torch.replay.patched_run import PatchedRun
from tf2torch.replay.units import MappedModule
from tf2torch.verification.outputs import Pair, pair_outputs
from tf2torch.verification.report import Finding


def organised_differently(run: PatchedRun) -> set[MappedModule]:
    """Right layers whose own outputs TensorFlow never has: a cell in a loop, an output that is cropped later."""
    if not any(run.findings[unit].error == float("inf") or unit.is_cell for unit in run.with_status("mismatch")):
        return set()
    trial = PatchedRun(run.subject, run.feed, lenient=True)
    layers = judge_layers(trial, pair_outputs(trial))
    return {unit for unit in trial.let_through if layers[unit].status == "ok"}


def judge_layers(run: PatchedRun, pairs: list[Pair]) -> dict[MappedModule, Finding]:
    """Every unit's finding. One that could not be run alone is judged by all that its weights lead to."""
    subject, flow = run.subject, run.subject.flow
    layers = dict(run.findings)
    for unit in subject.units:
        layers.setdefault(unit, unit.finding())
    direct = {unit: finding for unit, finding in layers.items() if finding.error is not None}
    passable = {path for unit in layers if unit not in direct for path in unit.paths}
    for unit, finding in layers.items():
        if unit in direct:
            continue
        users = [op for path in unit.paths for op in flow.users.get(path, [])]
        reached = set(flow.downstream([value for op in users for value in op.outputs], through=passable))
        met = {
            path
            for op in (*users, *(op for v in reached for op in flow.consumers.get(v, [])))
            for path in flow.weights[op]
        }
        judges = [judge for other, judge in direct.items() if other.paths & met]
        judges += [pair.finding for pair in pairs if pair.value in reached]
        if judges and not unit.is_padded and all(judge.status == "ok" for judge in judges):
            worst = max(judges, key=lambda judge: judge.error or 0)
            finding.status, finding.error, finding.floor = "ok", worst.error, worst.floor
        else:
            finding.fix = _why_unchecked(unit, run, users)
    return layers


def _why_unchecked(unit: MappedModule, run: PatchedRun, users: Collection[object]) -> str:
    if not users:
        return "the recorded run does not use its weights."
    if unit.is_padded:
        return "the mapping pads its outputs with channels that TensorFlow does not have."
    if unit not in run.findings:
        return "the torch model never calls it." if run.is_complete else "the torch model did not get this far."
    if unit.is_stock and not unit.uses:
        return "its tensors come from different TensorFlow layers. Check the mapping."
    return "it cannot be run alone, and what it leads to did not pass."
