"""Findings for the model's outputs: from the last patched layers on, and from the judge's verdicts."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import islice

from torch import Tensor

from tf2torch.plan.interface import Interface, Link
from tf2torch.replay.measure import MARGIN, arrangements, difference_map, perturb, relative_error, tensors_in
from tf2torch.replay.outputs import OutputPair, pair_outputs
from tf2torch.replay.patched_run import PatchedRun
from tf2torch.verification.diagnosis import Diagnoser, Diagnosis, evidence
from tf2torch.verification.judge import Verdict
from tf2torch.verification.report import Finding, ProbeResult
from tf2torch.verification.report.text import number
from tf2torch.verification.tolerance import QUANTISED_MARGIN, OutputCheck

_NOT_REACHED = "the torch model did not get this far."


def judge_outputs(run: PatchedRun, diagnoser: Diagnoser | None) -> dict[OutputPair, Finding]:
    return {pair: _judge_output(run, pair, diagnoser) for pair in pair_outputs(run)}


def _judge_output(run: PatchedRun, pair: OutputPair, diagnoser: Diagnoser | None) -> Finding:
    if pair.expected is None:
        reason = "the torch model returns nothing that corresponds to it." if run.is_complete else _NOT_REACHED
        return Finding("", pair.source, fix=reason)
    actual, flow = dict(tensors_in(run.output))[pair.name], run.subject.flow
    epsilon = max(run.subject.epsilon, flow.summing_error(flow.ops_before([pair.value])))
    floor = 2 * epsilon
    if diagnoser and pair.error > MARGIN * floor:
        floor = diagnoser.floor_between(actual, epsilon)
    if pair.finish is not Tensor.detach:
        floor = max(floor, relative_error(pair.finish(perturb(actual, epsilon)), pair.finish(actual)))
    if pair.value == flow.trace.graph.outputs.get(pair.source):
        quantisation = max(call.floors.get(pair.source, 0) for call in flow.trace.probes[0].calls)
        floor = max(floor, QUANTISED_MARGIN / MARGIN * quantisation)
    finding = Finding(pair.name or "output", pair.source, error=pair.error, floor=floor)
    finding.status = "ok" if pair.error <= MARGIN * floor else "mismatch"
    if finding.status == "mismatch" and diagnoser:
        others = partial(arrangements, flow.value(pair.value), actual.shape, True)
        if any(relative_error(actual, other) <= MARGIN * floor for other in others()):
            found = Diagnosis("layout", "it holds TensorFlow's values, but with axes that are exchanged or merged.")
        else:
            options = [pair.expected] if pair.expected.shape == actual.shape else [pair.expected, *islice(others(), 2)]
            found = diagnoser.between_layers(actual, options, flow, [pair.value], floor)
        finding.place, finding.cause, finding.fix = "input", found.cause, found.fix
        finding.difference, finding.axes = difference_map(actual, pair.expected, actual.ndim == 4)
    return finding


def output_findings(
    pairs: list[OutputPair],
    patched: Mapping[str, Finding],
    verdicts: list[Verdict],
    declared: Interface,
    is_located: bool,
) -> list[Finding]:
    """An output is right only if both the layer check and the judge say so. `is_located` says that a fault is known."""
    findings = []
    for pair in pairs:
        finding = patched[pair.source]
        if pair.link is not None and finding.status != "mismatch":
            finding = _judged(pair, verdicts, is_located)
        if pair.link is not None and pair.link.tensor and not declared.outputs.get(pair.source, Link()).tensor:
            line = Link(tensor=pair.link.tensor).as_yaml()
            reason = f"the mapping ignores its head. To declare that, add `{pair.source}: {line}` to the interface."
            findings += [replace(finding, source=pair.link.tensor), Finding("", pair.source, fix=reason)]
        else:
            findings.append(finding)
    return findings


def _judged(pair: OutputPair, verdicts: list[Verdict], is_located: bool) -> Finding:
    finding = Finding(pair.name or "output", pair.source)
    counted = (verdict for verdict in verdicts if not verdict.probe.only_warns)
    checks = [(call[pair.source], verdict) for verdict in counted for call in verdict.checks]
    if not checks:
        return replace(finding, fix=_NOT_REACHED)
    wrong = [(check, verdict) for check, verdict in checks if not check.agrees]
    check, verdict = wrong[0] if wrong else max(checks, key=lambda found: found[0].error)
    finding.status, finding.error, finding.floor = "mismatch" if wrong else "ok", check.error, check.floor
    if wrong and not is_located:
        finding.cause, finding.probe = "unknown", verdict.probe.description
        finding.fix = f"no layer was found wrong, but the model as a whole differs. {_evidence(check)}"
        finding.difference, finding.axes = difference_map(
            check.actual.double() if check.is_discrete else check.actual, check.expected, check.actual.ndim == 4
        )
    return finding


def _evidence(check: OutputCheck) -> str:
    if place := check.wrong_slice:
        return f"The values at index {place[1]} of axis {place[0]} are wrong, and small beside the others."
    return evidence(check.actual, check.expected)


def probe_result(verdict: Verdict) -> ProbeResult:
    probe, call = verdict.probe, verdict.failed_call
    if not verdict.was_run:
        reason = "the trace lacks its inner tensors, which the interface needs. Verify without --trace."
        return ProbeResult(probe.description, "unchecked", detail=reason)
    error = max((check.error for checks in verdict.checks for check in checks.values()), default=None)
    if call is None:
        return ProbeResult(probe.description, "unchecked" if error is None else "ok", error)
    if call == len(verdict.checks):
        detail = f"the torch model raises {type(verdict.raised).__name__}: {verdict.raised}"
    else:
        name, check = next((name, check) for name, check in verdict.checks[call].items() if not check.agrees)
        detail = f"{name} is off by {number(check.error)}"
        if check.actual.shape != check.expected.shape:
            detail = f"{name} has the shape {tuple(check.actual.shape)}, not {tuple(check.expected.shape)}"
    if len(probe.calls) > 1:
        detail = f"in call {call + 1}, {detail}"
    return ProbeResult(probe.description, "warning" if probe.only_warns else "mismatch", error, detail)
