"""Check each layer of a patched run. One that TensorFlow has no counterpart for is judged by the layers it feeds."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

from torch import Tensor

from tf2torch.replay.call import Call
from tf2torch.replay.measure import MARGIN, arrangements, difference_map, relative_error
from tf2torch.replay.outputs import OutputPair
from tf2torch.replay.patched_run import Feed, Patch, PatchedRun, run_patched
from tf2torch.replay.subject import Subject
from tf2torch.replay.units import MappedModule, Use
from tf2torch.verification.diagnosis import Diagnoser
from tf2torch.verification.incomparable import incomparable_layers
from tf2torch.verification.outputs import judge_outputs
from tf2torch.verification.report import Finding, Status

_ALIKE = 1e-4  # close enough to be the same value, where no floor has been measured
_SEVERITY = {"unchecked": 0, "ok": 1, "mismatch": 2}


@dataclass(frozen=True)
class CheckedRun:
    run: PatchedRun
    findings: Mapping[MappedModule, Finding]  # of the layers that were compared alone
    outputs: Mapping[OutputPair, Finding]
    fed_as: Mapping[MappedModule, list[MappedModule]]  # each layer with a wrong input, and those whose input that is

    def with_status(self, status: Status) -> list[MappedModule]:
        return [unit for unit, finding in self.findings.items() if finding.status == status]

    @property
    def has_faults(self) -> bool:
        findings = (*self.findings.values(), *self.outputs.values())
        return not self.run.is_complete or any(finding.status == "mismatch" for finding in findings)


def check(subject: Subject, feed: Feed, diagnoser: Diagnoser | None = None) -> CheckedRun:
    checker = LayerChecker(diagnoser)
    return checker.result(run_patched(subject, feed, checker, diagnoser.tape.recorder if diagnoser else None))


class LayerChecker:
    """The patcher of one verifying run. Given a diagnoser, it also asks for the cause of each mismatch."""

    def __init__(self, diagnoser: Diagnoser | None = None) -> None:
        self._diagnoser = diagnoser
        self._findings: dict[MappedModule, Finding] = {}
        self._fed_as: dict[MappedModule, list[MappedModule]] = {}
        self._has_reshaped = False

    def result(self, run: PatchedRun) -> CheckedRun:
        if run.failure and self._has_reshaped:  # the patch is at fault, and the model may well run without it
            run = replace(run, failure=None)
        return CheckedRun(run, self._findings, judge_outputs(run, self._diagnoser), self._fed_as)

    def __call__(self, call: Call) -> Patch:
        finding = _new_finding(call.unit)
        earlier = self._findings.setdefault(call.unit, finding)
        patch = self._check(call, finding)
        if call.output is not None and patch.output is not None:
            pairs = zip(call.results(call.output), call.results(patch.output), strict=False)
            self._has_reshaped |= any(own.shape != patched.shape for own, patched in pairs)
        is_worse = (_SEVERITY[finding.status], finding.error or 0) > (_SEVERITY[earlier.status], earlier.error or 0)
        if is_worse and earlier.status != "mismatch":
            self._findings[call.unit] = finding
        return patch

    def _check(self, call: Call, finding: Finding) -> Patch:
        finding.floor = call.floor
        for use in call.uses:
            if (match := call.match(call.output, use)).error <= call.tolerance:
                call.claim(use)
                finding.error = match.error
                if match.expected is None or not match.expected.any():
                    finding.fix = "TensorFlow's output is all zeros here, which proves nothing. Try another --input."
                    return Patch(call.with_result(call.output, match))
                finding.status = "ok"
                return Patch(call.with_result(call.output, match), agrees=True)

        # Either the layer is wrong, or what it was given. Running it alone on TensorFlow's input tells which.
        finding.status = "mismatch"
        for use in call.uses[:4]:
            for given in call.possible_inputs(use):
                output = call.run(given)
                if output is not None and (match := call.match(output, use)).error <= call.tolerance:
                    call.claim(use)
                    if agrees := self._check_input(call, use, given, finding):
                        finding.status, finding.error, finding.floor = "ok", match.error, call.floor
                    return Patch(call.with_result(output, match), agrees)
        use = next((use for use in call.uses if _was_fed_as(call, use)), call.uses[0])
        call.claim(use)
        return self._blame_layer(call, use, finding)

    def _blame_layer(self, call: Call, use: Use, finding: Finding) -> Patch:
        options = call.possible_inputs(use)
        agreeing = [given for given in options if _same(call.input, given)]
        fitting = [given for given in options if given.shape == call.input.shape]
        inputs = [*agreeing[:1], *(given for given in [*fitting[:1], *options[:2]] if not _same(call.input, given))]
        output = call.run(inputs[0]) if inputs else call.output
        match = call.match(output, use)
        finding.error = match.error
        if self._diagnoser:
            if match.actual is not None and match.expected is not None:
                finding.difference, finding.axes = difference_map(
                    match.actual, match.expected, call.unit.channels_first
                )
            found = self._diagnoser.in_layer(call, use, inputs or [call.input], match)
            finding.cause, finding.fix, finding.place = found.cause, found.fix, found.place
            if found.given is not None:
                second = Finding("", "")
                if found.given.shape == call.input.shape and not self._check_input(call, use, found.given, second):
                    finding.fix += f" There is a second fault: {second.fix}"
                output, match = found.output, call.match(found.output, use)
        return Patch(call.with_result(output, match), agrees=False, only_input_agrees=bool(agreeing))

    def _check_input(self, call: Call, use: Use, given: Tensor, finding: Finding) -> bool:
        """Whether the input differs from TensorFlow's only by rounding."""
        actual, unit, diagnoser, epsilon = call.input, call.unit, self._diagnoser, call.subject.epsilon
        floor = diagnoser.floor_between(actual, epsilon) if diagnoser else 2 * epsilon
        error = relative_error(actual, given)
        if error <= MARGIN * floor:
            return True
        finding.place, finding.error, finding.floor = "input", error, floor
        if diagnoser:
            found = diagnoser.between_layers(actual, [given], call.flow, use.spans[0].inputs[:3], floor)
            finding.cause, finding.fix = found.cause, found.fix
            finding.difference, finding.axes = difference_map(actual, given, unit.channels_first)
        elif len(self._fed_as) < 4 and error > _ALIKE:
            twins = (other for other in call.subject.units if other is not unit and other.signature == unit.signature)
            self._fed_as[unit] = [other for other in twins if any(_was_fed_as(call, use) for use in other.uses[:2])]
        if math.isfinite(error) and not _is_used_elsewhere(call, use):
            with suppress(RuntimeError):  # a broadcast view cannot be written
                actual.copy_(given)  # a skip connection may hold the same tensor, and would carry the fault on
                if diagnoser:
                    diagnoser.tape.recorder.add_input(actual, f"the input of {unit.name}")
        return False


def _new_finding(unit: MappedModule) -> Finding:
    # The model's own parameters have no module name.
    return Finding(unit.name or ", ".join(unit.targets), unit.source, type(unit.module).__name__)


def _same(actual: Tensor, expected: Tensor) -> bool:
    return relative_error(actual, expected) <= _ALIKE


def _was_fed_as(call: Call, use: Use) -> bool:
    return any(_same(call.input, given) for given in call.possible_inputs(use))


def _is_used_elsewhere(call: Call, use: Use) -> bool:
    """Whether the wrong input is a right value that other layers need, and so must be left as it is."""
    flow, actual = call.flow, call.input
    start = flow.position[use.spans[0].ops[0]]
    ops = flow.trace.ops[max(start - 200, 0) : start + 200]
    on_the_way = {flow.producer.get(value) for value in use.spans[0].inputs}
    for name in (*flow.trace.graph.inputs.values(), *(value for op in ops for value in op.outputs)):
        fits = name in flow.shapes and math.prod(flow.shapes[name]) == actual.numel()
        if fits and not on_the_way.issuperset(flow.consumers.get(name, [])):
            options = islice(arrangements(flow.value(name), actual.shape, call.unit.channels_first), 2)
            if any(_same(actual, option) for option in options):
                return True
    return False


def without_incomparable_layers(checked: CheckedRun) -> CheckedRun:
    """Check again without patching the layers whose values a right port need not share with TensorFlow."""
    outputs = {pair.source: finding.error for pair, finding in checked.outputs.items()}
    errors = {unit: finding.error for unit, finding in checked.findings.items()}
    subject, feed = checked.run.subject, checked.run.feed
    if names := incomparable_layers(checked.run, {**errors, **outputs}):
        checked = check(replace(subject, unpatched=subject.unpatched | names), feed)
    return checked


def judge_layers(checked: CheckedRun) -> dict[MappedModule, Finding]:
    """Every layer's finding, in execution order. One that was not run alone is judged by all that it leads to."""
    run, flow = checked.run, checked.run.subject.flow
    layers = {unit: checked.findings.get(unit) or _new_finding(unit) for unit in (*run.called, *run.subject.units)}
    direct = {unit: finding for unit, finding in layers.items() if finding.error is not None}
    passable = {path for unit in layers if unit not in direct for path in unit.paths}
    for unit, finding in layers.items():
        if unit in direct:
            continue
        reached, met = flow.reached_from(unit.paths, through=passable)
        evidence = [later for other, later in direct.items() if other.paths & met]
        evidence += [later for pair, later in checked.outputs.items() if pair.value in reached]
        if evidence and not unit.is_padded and all(later.status == "ok" for later in evidence):
            worst = max(evidence, key=lambda later: later.error or 0)
            finding.status, finding.error, finding.floor = "ok", worst.error, worst.floor
        else:
            finding.fix = _why_unchecked(unit, run) if met else "the recorded run does not use its weights."
    return layers


def _why_unchecked(unit: MappedModule, run: PatchedRun) -> str:
    if unit.is_padded:
        return "the mapping pads its outputs with channels that TensorFlow does not have."
    if unit not in run.called:
        return "the torch model never calls it." if run.is_complete else "the torch model did not get this far."
    if unit.name in run.subject.unpatched:
        return "its values cannot be lined up with TensorFlow's, and what it leads to did not pass."
    if unit.is_stock and not unit.uses:
        return "its tensors come from different TensorFlow layers. Check the mapping."
    return "it cannot be run alone, and what it leads to did not pass."
