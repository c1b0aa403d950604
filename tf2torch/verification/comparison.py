"""Compare a torch model with a TensorFlow trace, layer by layer. Importing this imports torch."""

from __future__ import annotations

from dataclasses import replace

from torch import nn

from tf2torch.checkpoint import Checkpoint
from tf2torch.common.text import some
from tf2torch.frontends.trace import Trace
from tf2torch.plan import Plan
from tf2torch.plan.interface import Interface
from tf2torch.replay.feeding import first_run
from tf2torch.replay.flow import Flow
from tf2torch.replay.subject import running
from tf2torch.replay.units import find_units
from tf2torch.verification import weights
from tf2torch.verification.diagnosis import Diagnoser
from tf2torch.verification.layers import CheckedRun, LayerChecker, check, judge_layers, without_incomparable_layers
from tf2torch.verification.outputs import judge_end_to_end
from tf2torch.verification.report import Finding, Report
from tf2torch.verification.report.text import number
from tf2torch.verification.swaps import Swap, undo_swaps
from tf2torch.verification.tape import Tape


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
        units = find_units(model, plan.targets, flow)
        unmapped = weights.unmapped_weights(units, weights_from) if weights_from else {}
        warnings = [*trace.graph.notes, *weights.default_value_warning(units), *_clip_warning(flow)]
        warnings += weights.momentum_warning(units, {flow.paths[p]: w.settings for p, w in trace.weights.items()})

        run, checker = first_run(replace(subject, units=units), plan.ignored, LayerChecker)
        first = checked = without_incomparable_layers(checker.result(run))
        swaps: list[Swap] = []
        if first.has_faults:
            if not unmapped:
                checked, swaps = undo_swaps(first)
            checked = check(checked.run.subject, run.feed, Diagnoser(Tape(model), unmapped))
        run, outputs = checked.run, checked.outputs
        layers = {unit.name: finding for unit, finding in judge_layers(checked).items()}
        for swap in reversed(swaps):
            swap.exchange_values()  # the end-to-end run is of the model as the mapping fills it
            _blame(swap, first, layers)
        failure = f"The torch model raised {type(run.failure).__name__}: {run.failure}" if run.failure else None
        if not failure and all(pair.expected is None for pair in outputs):
            failure = "The torch model returns nothing that can be compared with TensorFlow's outputs."
        if not failure:
            floors = {unit: layers[unit.name].floor for unit in run.called}
            has_faults = any(layer.status == "mismatch" for layer in layers.values())
            failure = judge_end_to_end(run, outputs, floors, has_faults)

    warnings += dict.fromkeys(filter(None, [run.feed.note, *(pair.note for pair in outputs)]))
    return Report(
        checkpoint.location,
        type(model).__name__,
        [*layers.values()],
        [*outputs.values()],
        warnings,
        failure,
        strict=strict,
    )


def _clip_warning(flow: Flow) -> list[str]:
    clips = [op for op in flow.trace.ops if op.kind == "Relu6" and op.outputs[0] in flow.shapes]
    unreached = [op.name for op in clips if not (flow.value(op.outputs[0]) == 6).any()]
    if not unreached:
        return []
    return [f"No value reached the limit of ReLU6 at {some(unreached, 3)}, so a plain ReLU there would pass too."]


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
