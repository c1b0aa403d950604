"""Compare a torch model with a TensorFlow trace, layer by layer. Importing this imports torch."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from tf2torch.checkpoint import Checkpoint
from tf2torch.common.text import some
from tf2torch.frontends.trace import Trace
from tf2torch.plan import Plan
from tf2torch.replay.feeding import first_run
from tf2torch.replay.flow import Flow
from tf2torch.replay.patched_run import PatchedRun, Subject
from tf2torch.replay.units import MappedModule, find_units
from tf2torch.verification import weights
from tf2torch.verification.indirect import judge_layers, organised_differently
from tf2torch.verification.outputs import judge_whole_way, pair_outputs
from tf2torch.verification.report import Finding, Report
from tf2torch.verification.report.text import number
from tf2torch.verification.swaps import Swap, undo_swaps


def compare(model: nn.Module, checkpoint: Checkpoint, plan: Plan, trace: Trace, weights_from: str | None) -> Report:
    """`model` is ours to change. `weights_from` says whose weights it holds, unless they are the plan's."""
    with running(model, checkpoint, trace) as subject:
        flow, paths = subject.flow, subject.flow.paths
        subject.units = find_units(model, plan.targets, flow)
        if weights_from:
            subject.unmapped_weights = weights.unmapped_weights(subject.units, weights_from)
        warnings = [*trace.graph.notes, *weights.default_value_warning(subject.units), *_clip_warning(flow)]
        warnings += weights.momentum_warning(subject.units, {paths[p]: w.settings for p, w in trace.weights.items()})

        first = run = first_run(subject, plan.ignored)
        subject.indirect = organised_differently(run)
        if subject.indirect:
            first = run = PatchedRun(subject, run.feed)
        pairs, swaps = pair_outputs(run), []
        if run.with_status("mismatch") or not run.is_complete or any(p.finding.status == "mismatch" for p in pairs):
            swaps = [] if subject.unmapped_weights else undo_swaps(run)
            run = PatchedRun(subject, run.feed, diagnose=True)
            pairs = pair_outputs(run)
        layers = judge_layers(run, pairs)
        for swap in reversed(swaps):
            swap.apply(subject)
            _blame(swap, first, layers)
        failure = run.failure and f"The torch model raised {type(run.failure).__name__}: {run.failure}"
        if not failure and all(pair.expected is None for pair in pairs):
            failure = "The torch model returns nothing that can be compared with TensorFlow's outputs."
        if not failure:
            failure = judge_whole_way(run, pairs, any(layer.status == "mismatch" for layer in layers.values()))

    for pair in pairs:
        pair.finding.name = pair.finding.name or ("output" if pair.expected is not None else "")
    warnings += dict.fromkeys(filter(None, [run.feed.note, *(pair.note for pair in pairs)]))
    outputs = [pair.finding for pair in pairs]
    return Report(checkpoint.location, type(model).__name__, list(layers.values()), outputs, warnings, failure or None)


@contextmanager
def running(model: nn.Module, checkpoint: Checkpoint, trace: Trace) -> Iterator[Subject]:
    """Both models, ready to be run against each other, with no layer paired yet."""
    parameter = next((p for p in model.parameters() if p.is_floating_point()), torch.zeros(()))
    flow = Flow(trace, weights.link_trace(trace, checkpoint), parameter.device)
    with torch.no_grad(), _exact_arithmetic(), torch.random.fork_rng(devices=[]):
        yield Subject(model, flow, [], _epsilon(parameter.dtype, trace))


@contextmanager
def _exact_arithmetic() -> Iterator[None]:
    """TF32 rounds a thousand times more than float32, and attention's fast path skips the layers inside it."""
    backends = torch.backends
    before = backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32, backends.mha.get_fastpath_enabled()
    backends.cuda.matmul.allow_tf32 = backends.cudnn.allow_tf32 = False
    backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32 = before[:2]
        backends.mha.set_fastpath_enabled(before[2])


def _epsilon(own: torch.dtype, trace: Trace) -> float:
    recorded = {getattr(torch, dtype.name) for dtype in trace.dtypes.values() if dtype.kind == "float"}
    return max(torch.finfo(dtype).eps for dtype in (own, torch.float32, *recorded))


def _clip_warning(flow: Flow) -> list[str]:
    clips = [op for op in flow.trace.ops if op.kind == "Relu6" and op.outputs[0] in flow.shapes]
    unreached = [op.name for op in clips if not (flow.value(op.outputs[0]) == 6).any()]
    if not unreached:
        return []
    return [f"No value reached the limit of ReLU6 at {some(unreached, 3)}, so a plain ReLU there would pass too."]


def _blame(swap: Swap, before: PatchedRun, layers: dict[MappedModule, Finding]) -> None:
    faults = [before.findings[unit].error or 0 for unit in before.with_status("mismatch")]
    error = faults[0] if faults else float("inf")
    what = "weights" if len(swap.names) == len(swap.first.targets) else swap.names[0]
    for unit, other in ((swap.first, swap.second), (swap.second, swap.first)):
        finding = layers[unit]
        finding.fix = (
            f"its {what} and those of {other.name} are swapped. Map {finding.source} here "
            f"(error {number(error)} → {number(finding.error)})."
        )
        finding.status, finding.cause, finding.error, finding.source = "mismatch", "swapped_weights", error, unit.source
