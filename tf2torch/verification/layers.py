"""Check each layer of a patched run. One that TensorFlow has no counterpart for is judged by the layers it feeds."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

from torch import Tensor

from tf2torch.replay.call import Call
from tf2torch.replay.feed import Feed
from tf2torch.replay.measure import MARGIN, arrangements, difference_map, equal_elements, relative_error
from tf2torch.replay.outputs import OutputPair
from tf2torch.replay.patched_run import Patch, PatchedRun, run_patched
from tf2torch.replay.sequences import LoopCall
from tf2torch.replay.subject import Subject
from tf2torch.replay.units import MappedModule, Use
from tf2torch.verification.diagnosis import Diagnoser
from tf2torch.verification.incomparable import Place, incomparable_layers
from tf2torch.verification.outputs import judge_outputs
from tf2torch.verification.report import Finding, Status
from tf2torch.verification.uncalled import locate_in_uncalled, new_finding

_ALIKE = 1e-4  # close enough to be the same value, where no floor has been measured
_MAX_TURNED = 3  # each costs a run of the model
_SEVERITY = {"unchecked": 0, "ok": 1, "mismatch": 2}


@dataclass(frozen=True)
class CheckedRun:
    run: PatchedRun
    findings: Mapping[MappedModule, Finding]  # of the layers that were compared alone
    outputs: Mapping[OutputPair, Finding]
    fed_as: Mapping[MappedModule, list[MappedModule]]  # each layer with a wrong input, and those whose input that is
    turned: Sequence[MappedModule] = ()  # layers that agree, but with their axes in an unusual order

    def with_status(self, status: Status) -> list[MappedModule]:
        return [unit for unit, finding in self.findings.items() if finding.status == status]

    @property
    def errors(self) -> dict[Place, float | None]:
        errors: dict[Place, float | None] = {unit: finding.error for unit, finding in self.findings.items()}
        return errors | {pair.source: finding.error for pair, finding in self.outputs.items()}

    @property
    def has_faults(self) -> bool:
        findings = (*self.findings.values(), *self.outputs.values())
        return not self.run.is_complete or any(finding.status == "mismatch" for finding in findings)


def check(subject: Subject, feed: Feed, diagnoser: Diagnoser | None = None) -> CheckedRun:
    checker = LayerChecker(diagnoser)
    checked = checker.result(run_patched(subject, feed, checker, diagnoser.tape.recorder if diagnoser else None))
    if diagnoser and checked.has_faults:
        # A mended input would pass for the right output of the layer that made it.
        findings = locate_in_uncalled(checked.run, checked.findings, checked.outputs, LayerChecker(mends_inputs=False))
        return replace(checked, findings=findings)
    return checked


class LayerChecker:
    """The patcher of one verifying run. Given a diagnoser, it also asks for the cause of each mismatch."""

    def __init__(self, diagnoser: Diagnoser | None = None, mends_inputs: bool = True) -> None:
        self._diagnoser, self._mends_inputs = diagnoser, mends_inputs
        self._findings: dict[MappedModule, Finding] = {}
        self._fed_as: dict[MappedModule, list[MappedModule]] = {}
        self._turned: dict[MappedModule, None] = {}
        self._differ_at_padding: list[Finding] = []
        self._has_reshaped = False

    def result(self, run: PatchedRun) -> CheckedRun:
        if run.failure and self._has_reshaped:  # the patch is at fault, and the model may well run without it
            run = replace(run, failure=None)
        outputs = judge_outputs(run, self._diagnoser)
        others = [f for f in (*self._findings.values(), *outputs.values()) if f not in self._differ_at_padding]
        if run.failure or any(f.status == "mismatch" and (f.error or 0) > run.subject.alike for f in others):
            # Right ports differ there too. Whether it matters shows only once the other faults are gone.
            for finding in self._differ_at_padding:
                finding.status, finding.cause, finding.fix = "unchecked", None, "it differs only at padded steps."
        return CheckedRun(run, self._findings, outputs, self._fed_as, list(self._turned))

    def __call__(self, call: Call) -> Patch:
        finding = new_finding(call.unit)
        earlier = self._findings.setdefault(call.unit, finding)
        try:
            patch = self._check(call, finding)
        except (RuntimeError, IndexError, TypeError, ValueError) as error:  # torch's ways to refuse an odd tensor
            # The model did not raise this, so it goes on with its own value. The outputs still decide.
            patch, finding.fix = Patch(call.output), f"its values could not be examined: {error}"
            finding.status, finding.cause = ("unchecked", None) if finding.error is None else ("mismatch", "unknown")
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
                if match.is_turned:
                    self._turned[call.unit] = None
                return Patch(call.with_result(call.output, match), agrees=True)

        # Either the layer is wrong, or what it was given. Running it alone on TensorFlow's input tells which.
        finding.status = "mismatch"
        for use in call.uses[:4]:
            for given in call.possible_inputs(use):
                output = call.run(given)
                if output is not None and (match := call.match(output, use)).error <= call.tolerance:
                    own_error = call.match(call.output, use).error
                    call.claim(use)
                    agrees = self._check_input(call, use, given, finding)
                    if agrees and isinstance(call, LoopCall) and own_error > call.subject.alike:
                        finding.error, finding.cause = own_error, "unknown"
                        finding.fix = "the cell and its input are right, but not the state passed from step to step."
                        return Patch(call.with_result(output, match), agrees=False, only_input_agrees=True)
                    if agrees:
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
        if match.actual is not None and match.expected is not None:
            self._note_padding(call, finding, match.actual, match.expected)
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
        actual, unit, diagnoser, epsilon = call.input, call.unit, self._diagnoser, call.epsilon
        floor = diagnoser.floor_between(actual, epsilon) if diagnoser else 2 * epsilon
        error = relative_error(actual, given)
        if error <= MARGIN * floor:
            return True
        finding.place, finding.error, finding.floor = "input", error, floor
        self._note_padding(call, finding, actual, given)
        if diagnoser:
            found = diagnoser.between_layers(actual, [given], call.flow, use.spans[0].inputs[:3], floor)
            finding.cause, finding.fix = found.cause, found.fix
            finding.difference, finding.axes = difference_map(actual, given, unit.channels_first)
        elif len(self._fed_as) < 4 and error > _ALIKE:
            twins = (other for other in call.subject.units if other is not unit and other.signature == unit.signature)
            self._fed_as[unit] = [other for other in twins if any(_was_fed_as(call, use) for use in other.uses[:2])]
        if self._mends_inputs and math.isfinite(error) and not _is_used_elsewhere(call, use):
            with suppress(RuntimeError):  # a broadcast view cannot be written
                actual.copy_(given)  # a skip connection may hold the same tensor, and would carry the fault on
                if diagnoser:
                    diagnoser.tape.recorder.add_input(actual, f"the input of {unit.name}")
        return False

    def _note_padding(self, call: Call, finding: Finding, actual: Tensor, expected: Tensor) -> None:
        if actual.shape != expected.shape or actual.ndim != 3 or not actual.is_floating_point():
            return
        differs = ~equal_elements(actual, expected, call.subject.alike)
        by_step = [differs.any(1)] if call.unit.channels_first else [differs.any(2), differs.any(2).T]
        fitting = ((steps, mask) for steps in by_step for mask in call.flow.masks if steps.shape == mask.shape)
        if differs.any() and any(not (steps & mask).any() for steps, mask in fitting):
            self._differ_at_padding.append(finding)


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
    subject, feed = checked.run.subject, checked.run.feed
    if names := incomparable_layers(checked.run, checked.errors):
        checked = check(replace(subject, unpatched=subject.unpatched | names), feed)
    return _with_usual_axes(checked)


def _with_usual_axes(checked: CheckedRun) -> CheckedRun:
    """A stray transpose passes through layers that treat all positions alike. Find where it starts."""

    def wrong(checked: CheckedRun) -> set[Place]:
        return {place for place, error in checked.errors.items() if (error or 0) > subject.alike}

    subject = checked.run.subject
    if not wrong(checked) and checked.run.is_complete:
        return checked
    for unit in checked.turned[:_MAX_TURNED]:
        trial = check(replace(subject, unturned=subject.unturned | {unit.name}), checked.run.feed)
        if trial.run.is_complete and unit in wrong(trial) and len(wrong(trial)) <= max(len(wrong(checked)), 1):
            return trial
    return checked


def judge_layers(checked: CheckedRun) -> dict[MappedModule, Finding]:
    """Every layer's finding, in execution order. One that was not run alone is judged by all that it leads to."""
    run, flow = checked.run, checked.run.subject.flow
    layers = {unit: checked.findings.get(unit) or new_finding(unit) for unit in _in_order(run)}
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
        elif not finding.fix:
            finding.fix = _why_unchecked(unit, run) if met else "the recorded run does not use its weights."
    return layers


def _in_order(run: PatchedRun) -> list[MappedModule]:
    """A module that was never called goes before the first layer that it feeds."""
    order, flow = list(run.called), run.subject.flow
    uncalled = [unit for unit in run.subject.units if unit not in run.called]
    passable = {path for unit in uncalled for path in unit.paths}
    for unit in uncalled:
        met = flow.reached_from(unit.paths, passable)[1]
        order.insert(next((place for place, later in enumerate(order) if later.paths & met), len(order)), unit)
    return order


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
