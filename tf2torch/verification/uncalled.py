"""Check modules that the model never calls, because it uses their weights by hand, as in `F.linear(x, fc.weight)`.

Such a module cannot be patched. But if it is right, TensorFlow's output for it is among the values of the torch run.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from tf2torch.frontends.torch.recorder import Recorder
from tf2torch.replay.measure import MARGIN, arrangements, relative_error
from tf2torch.replay.outputs import OutputPair
from tf2torch.replay.patched_run import PatchedRun, Patcher, run_patched
from tf2torch.replay.units import MappedModule
from tf2torch.verification.report import Finding

_CANDIDATES = 8
_MAX_UNCALLED = 64
_WRONG_OUTPUT = "The torch model computes TensorFlow's input for it, but never its output."
_WRONG_INPUT = "The torch model computes neither its input nor its output as TensorFlow does."


class Sighting(NamedTuple):
    """The errors with which a module's input and output appeared in the torch run. Infinite if they did not."""

    input: float
    output: float
    is_used: bool  # whether any op took its weights


def new_finding(unit: MappedModule) -> Finding:
    # The model's own parameters have no module name.
    return Finding(unit.name or ", ".join(unit.targets), unit.source, type(unit.module).__name__)


def locate_in_uncalled(
    run: PatchedRun, checked: Mapping[MappedModule, Finding], ends: Mapping[OutputPair, Finding], patcher: Patcher
) -> dict[MappedModule, Finding]:
    """Move a fault from where it shows to the first layer on its way that could not be patched.

    Returns the layers' findings. Those that only follow from such a fault lose their cause.
    """
    flow = run.subject.flow
    units = [unit for unit in run.subject.units if unit.can_run_alone and unit not in checked]
    units = [unit for unit in units if unit.name not in run.subject.unpatched]
    units.sort(key=lambda unit: flow.position[unit.uses[0].spans[0].ops[0]])
    sightings = _look_for(units[:_MAX_UNCALLED], run, patcher) if units else {}
    findings, passable = dict(checked), {path for unit in units for path in unit.paths}
    spoilt: set[str] = set()
    for unit, seen in sightings.items():
        finding = new_finding(unit)
        reached, met = flow.reached_from(unit.paths, passable)
        later = [f for other, f in checked.items() if other.paths & met and f.place == "input"]
        outputs = [f for pair, f in ends.items() if pair.value in reached]
        shown = [f for f in (*later, *outputs) if f.status == "mismatch" and (f.error or 0) > run.subject.alike]
        if not seen.is_used and (not run.is_complete or any(f.cause not in (None, "unknown") for f in shown)):
            continue
        if seen.is_used and seen.output < math.inf:
            finding.status, finding.error, finding.floor = "ok", seen.output, run.subject.alike / MARGIN
        elif shown and not unit.paths & spoilt:
            first, is_fed = shown[0], seen.input < math.inf
            finding = replace(finding, status="mismatch", error=first.error, floor=first.floor, cause=first.cause)
            finding.place = "layer" if is_fed else "input"
            finding.fix = f"it cannot be run alone. {_WRONG_OUTPUT if is_fed else _WRONG_INPUT} "
            if not seen.is_used:
                finding.place, finding.fix = "layer", "the torch model never uses it, and TensorFlow does. "
            finding.fix += f"The fault shows at {first.name}: {first.fix}"
            spoilt |= met
            for result in shown:
                result.cause = result.fix = None
                if result not in outputs:
                    result.status, result.fix = "unchecked", f"its input comes from {finding.name}, which is wrong."
        else:
            continue
        findings[unit] = finding
    if run.failure and all(finding.status != "mismatch" for finding in findings.values()):
        findings |= _where_it_raised(run, [unit for unit in units if unit not in findings], list(findings))
    return findings


def _where_it_raised(
    run: PatchedRun, unreached: list[MappedModule], passed: list[MappedModule]
) -> dict[MappedModule, Finding]:
    """The layer that was next when the model raised: one that the last sound layer feeds, if there is one."""
    flow = run.subject.flow
    unreached = [unit for unit in unreached if unit not in run.called[:-1]]
    fed = flow.reached_from(passed[-1].paths, ())[1] if passed else set()
    waiting = {path for unit in unreached for path in flow.reached_from(unit.paths, ())[1] - unit.paths}
    ready = [unit for unit in unreached if not unit.paths & waiting]
    if not ready:
        return {}
    unit = next((unit for unit in ready if unit.paths & fed), ready[0])
    fix = f"the torch model raises on the way to this layer's output: {type(run.failure).__name__}: {run.failure}"
    return {
        unit: replace(new_finding(unit), status="mismatch", error=math.inf, cause="unknown", fix=fix, place="input")
    }


def _look_for(units: list[MappedModule], run: PatchedRun, patcher: Patcher) -> dict[MappedModule, Sighting]:
    """Run the model again, and watch every value that it computes."""
    subject, flow = run.subject, run.subject.flow
    search = _Search(subject.alike, flow.masks)
    for unit in units:
        uses = unit.uses if unit.folded is None else [unit.folded, unit.uses[-1]]
        for use in uses:
            search.add((unit, "input"), map(flow.value, use.spans[0].inputs[:1]))
            search.add((unit, "output"), unit.expected_values(use, flow))
    recorder = Recorder(subject.model, search.see)
    run_patched(subject, run.feed, patcher, recorder)

    graph = recorder.graph
    operands = (graph.producer(value) for node in graph.nodes.values() for value in node.inputs)
    used = {node.weight.path.rpartition(".")[0] for node in operands if node.weight}
    return {
        unit: Sighting(search.error(unit, "input"), search.error(unit, "output"), _is_within(unit.name, used))
        for unit in units
    }


def _is_within(module: str, paths: Iterable[str]) -> bool:
    return not module or any(f"{path}.".startswith(f"{module}.") for path in paths)


_Key = tuple[MappedModule, str]


class _Search:
    def __init__(self, limit: float, masks: list[Tensor]) -> None:
        self._limit, self._masks = limit, masks
        self._wanted: dict[int, list[tuple[_Key, float | None, Tensor]]] = {}  # by size
        self._seen: set[str] = set()
        self._errors: dict[_Key, float] = {}

    def error(self, unit: MappedModule, side: str) -> float:
        return self._errors.get((unit, side), math.inf)

    def add(self, key: _Key, values: Iterable[Tensor]) -> None:
        for value in islice(values, _CANDIDATES):
            if value.numel() > 1 and (norm := _norm(value)):
                wanted = self._wanted.setdefault(value.numel(), [])
                wanted.append((key, norm, value))
                mask = next((mask for mask in self._masks if mask.shape == value.shape[:-1]), None)
                if mask is not None and value.is_floating_point():  # padded steps may hold anything, as NaN says
                    wanted.append((key, None, value.masked_fill(~mask[..., None], math.nan)))

    def see(self, name: str, tensor: Tensor) -> None:
        if name in self._seen or tensor.is_nested or tensor.numel() not in self._wanted:
            return
        self._seen.add(name)
        own_norm = _norm(tensor)
        for key, norm, value in self._wanted[tensor.numel()]:
            if key in self._errors or not (norm is None or math.isclose(own_norm, norm, rel_tol=self._limit)):
                continue
            options = arrangements(value, tensor.shape, key[0].channels_first)
            pairs = ((tensor, o) if norm else (tensor[~o.isnan()], o[~o.isnan()]) for o in options)
            error = min((relative_error(*pair) for pair in pairs), default=math.inf)
            if error <= self._limit:
                self._errors[key] = error


def _norm(value: Tensor) -> float:
    return float(torch.linalg.vector_norm(value if value.is_complex() else value.double()))
