"""Compare a torch model with a TensorFlow trace. Importing this imports torch.

The interface is fixed first. Then the judge tries every probe. The layer check can only add faults to what it finds.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from torch import nn

from tf2torch.checkpoint import Checkpoint
from tf2torch.frontends.torch.state import keeping_state
from tf2torch.frontends.trace import Trace
from tf2torch.plan import Plan
from tf2torch.plan.interface import Interface
from tf2torch.replay.feed import Feed
from tf2torch.replay.feeding import first_run
from tf2torch.replay.links import checked_interface
from tf2torch.replay.subject import Subject, running
from tf2torch.replay.units import find_units
from tf2torch.verification import weights
from tf2torch.verification.causes import Guess
from tf2torch.verification.causes.state import state_guesses
from tf2torch.verification.diagnosis import Diagnoser
from tf2torch.verification.interface import as_code, settle
from tf2torch.verification.judge import Judge, Verdict
from tf2torch.verification.layers import CheckedRun, LayerChecker, check, judge_layers, without_incomparable_layers
from tf2torch.verification.outputs import output_findings, probe_result
from tf2torch.verification.proposals import propose
from tf2torch.verification.report import Finding, Report
from tf2torch.verification.report.text import number
from tf2torch.verification.swaps import Swap, undo_swaps
from tf2torch.verification.tape import Tape

_PROBES_DIAGNOSED = 3  # each may need a run of TensorFlow
_NO_INNER_VALUES = "The trace has only the outputs for {}. Verify without --trace to find the layer."
_OTHER_SIZE = (
    "That is for this size: TensorFlow's padding depends on the size, as that of tf2torch.nn's Same layers does. "
    "If the port is meant for one size only, pass --input-shape."
)


def compare(
    model: nn.Module,
    checkpoint: Checkpoint,
    plan: Plan,
    trace: Trace,
    weights_from: str | None,
    strict: bool = False,
    declared: Interface | None = None,
) -> Report:
    """`model` is ours to change. `weights_from` says whose weights it holds, unless they are the plan's."""
    with running(model, checkpoint, trace) as subject:
        flow = subject.flow
        declared = checked_interface(declared or Interface(), flow)
        judge = Judge(subject)
        units = find_units(model, plan.targets, flow)
        unmapped = weights.unmapped_weights(units, weights_from) if weights_from else {}
        warnings = [*trace.graph.notes, *weights.default_value_warning(units)]
        warnings += weights.momentum_warning(units, {flow.paths[p]: w.settings for p, w in trace.weights.items()})

        comparison = _Comparison(replace(subject, units=units), judge, plan, unmapped, checkpoint.location)
        report, checked = comparison.report(declared)
        if not report.agrees and (proposal := propose(checked, declared, comparison.agrees)):
            report.proposed_interface = proposal.as_yaml()
    report.warnings = list(dict.fromkeys([*warnings, *report.warnings]))
    report.strict, report.coverage = strict, trace.coverage
    return report


@dataclass(frozen=True)
class _Comparison:
    subject: Subject
    judge: Judge
    plan: Plan
    unmapped: Mapping[str, Guess]
    source: str

    def agrees(self, declared: Interface) -> tuple[bool, CheckedRun]:
        report, checked = self.report(declared)
        return report.agrees, checked

    def report(self, declared: Interface) -> tuple[Report, CheckedRun]:
        """The report under these declarations, and the layer check of the first call."""
        probes = self.subject.flow.trace.probes
        run, checker = first_run(self.subject, self.plan.ignored, LayerChecker, declared)
        checked, layers = self._check_layers(checker.result(run))
        settled = settle(checked.run)
        verdicts = [self.judge.verdict(probe, settled.feed) for probe in probes]
        outputs = {pair.source: finding for pair, finding in checked.outputs.items()}

        failed = [verdict for verdict in verdicts if verdict.failed and not verdict.probe.only_warns]
        unexamined = []
        for verdict in failed[:_PROBES_DIAGNOSED]:
            is_checked = verdict is verdicts[0] and verdict.failed_call == 0
            if is_checked or _has_mismatch(layers, outputs):
                continue
            if not self._diagnose(verdict, settled.feed, layers, outputs):
                unexamined.append(verdict.probe.description)
        is_located = _has_mismatch(layers, outputs)
        lacking = [_NO_INNER_VALUES.format(unexamined[0])] if unexamined and not is_located else []
        report = Report(
            self.source,
            type(self.subject.model).__name__,
            list(layers.values()),
            output_findings(settled.pairs, outputs, verdicts, declared, is_located),
            [*settled.notes, *lacking],
            interface=as_code(settled.feed.interface),
            conditions=settled.conditions,
            probes=[probe_result(verdict) for verdict in verdicts],
        )
        report.failure = _failure(checked, failed, report, verdicts)
        return report, checked

    def _check_layers(self, first: CheckedRun, is_later: bool = False) -> tuple[CheckedRun, dict[str, Finding]]:
        first = checked = without_incomparable_layers(first)
        swaps: list[Swap] = []
        if first.has_faults:
            if not self.unmapped:
                checked, swaps = undo_swaps(first)
            diagnoser = Diagnoser(Tape(self.subject.model), self.unmapped, agreed_before=is_later)
            checked = check(checked.run.subject, first.run.feed, diagnoser)
        layers = {unit.name: finding for unit, finding in judge_layers(checked).items()}
        for swap in reversed(swaps):
            swap.exchange_values()  # the judge runs the model as the mapping fills it
            _blame(swap, first, layers)
        return checked, layers

    def _diagnose(self, verdict: Verdict, feed: Feed, layers: dict[str, Finding], outputs: dict[str, Finding]) -> bool:
        """Run the layer check on a probe that failed, and add the faults that it finds. False if it cannot run."""
        probe, call, model = verdict.probe, verdict.failed_call or 0, self.subject.model
        for guess in state_guesses(self.judge.model) if call else ():
            with guess.attempt():
                if guess.layer in layers and not self.judge.verdict(probe, feed).failed:
                    error = probe_result(verdict).error
                    finding = replace(layers[guess.layer], status="mismatch", error=error, probe=probe.description)
                    layers[guess.layer] = replace(finding, cause=guess.cause, fix=f"{guess.fix}.")
                    return True
        trace, recorded = self.subject.flow.trace.in_full(probe, call), self.judge.recorded(probe, feed)
        if trace is None or recorded is None:
            return False
        subject = self.subject.for_trace(trace)
        with keeping_state(model):
            for inputs, _ in recorded[:call]:
                feed.with_inputs(inputs, model).call(model)
            run = check(subject, feed.with_inputs(recorded[call][0], model))
            checked, found = self._check_layers(run, is_later=True)
        found_outputs = {pair.source: finding for pair, finding in checked.outputs.items()}
        for known, new in ((layers, found), (outputs, found_outputs)):
            for name, finding in new.items():
                if finding.status == "mismatch":
                    fix = f"{finding.fix} {_OTHER_SIZE}" if finding.cause == "padding" else finding.fix
                    known[name] = replace(finding, fix=fix, probe=probe.description)
        return True


def _has_mismatch(*tables: Mapping[str, Finding]) -> bool:
    return any(finding.status == "mismatch" for table in tables for finding in table.values())


def _failure(checked: CheckedRun, failed: list[Verdict], report: Report, verdicts: list[Verdict]) -> str | None:
    """Why there is no verdict on the outputs, if so."""
    if error := checked.run.failure:
        return f"The torch model raised {type(error).__name__}: {error}"
    for verdict in failed:
        # A fault that was found, such as wrong padding, explains why some other size does not run.
        is_first = verdict is verdicts[0] and not verdict.checks
        if verdict.raised and (is_first or not any(finding.cause for finding in report.mismatches)):
            where = "Left to itself" if is_first else f"On {verdict.probe.description}"
            return f"{where}, the torch model raises {type(verdict.raised).__name__}: {verdict.raised}"
    checks = [check for verdict in verdicts for call in verdict.checks for check in call.values()]
    if not checks:
        return "The torch model returns nothing that can be compared with TensorFlow's outputs."
    if not any(check.expected.any() for check in checks) and not any(layer.status == "ok" for layer in report.layers):
        return "TensorFlow's outputs are all zeros, which proves nothing. Try another --input."
    return None


def _blame(swap: Swap, before: CheckedRun, layers: dict[str, Finding]) -> None:
    faults = [before.findings[unit].error or 0 for unit in before.with_status("mismatch")]
    error = faults[0] if faults else float("inf")
    what = "weights" if len(swap.names) == len(swap.first.targets) else swap.names[0]
    for unit, other in ((swap.first, swap.second), (swap.second, swap.first)):
        finding = layers[unit.name]
        finding.fix = (
            f"its {what} and those of {other.name} are swapped. Map {finding.source} here "
            f"(error {number(error)} → {number(finding.error)})."
        )
        finding.status, finding.cause, finding.error, finding.source = "mismatch", "swapped_weights", error, unit.source
