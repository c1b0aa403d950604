"""Find the layers whose values differ from TensorFlow's although the port is right.

The model is run with every differing layer left unpatched. A difference is harmless only if it is gone further on,
and for a reason, since a saturated output hides real faults too. There are three reasons:

- TensorFlow has no value of that shape, as when a crop comes after a layer instead of before it.
- Later code makes up for it, as when a scale was moved. TensorFlow's own value then does harm.
- Nothing reads the numbers that differ, as at padded steps. Noise in their place then does no harm.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import islice

import torch
from torch import Tensor

from tf2torch.replay.call import Call, Match
from tf2torch.replay.measure import MARGIN, equal_elements, perturb, typical_size
from tf2torch.replay.outputs import pair_outputs
from tf2torch.replay.patched_run import Patch, PatchedRun, run_patched
from tf2torch.replay.units import MappedModule

Place = MappedModule | str  # a layer, or the name of one of TensorFlow's outputs
Errors = Mapping[Place, float | None]

_MAX_FAULTS = 3  # each costs a run or two of the model
_USES_TRIED = 8
_ROWS_TRIED = 16


def incomparable_layers(run: PatchedRun, patched: Errors) -> frozenset[str]:
    """`patched` holds the errors of `run`, in which every layer was patched."""
    limit = run.subject.alike
    suspects = [unit for unit in run.called if (patched.get(unit) or 0) > limit]
    faulty: set[MappedModule] = set()
    harmless: set[MappedModule] = set()
    while suspects and len(faulty) < _MAX_FAULTS:
        trial = _Trial(run, faulty)
        healed = [unit for unit in trial.differing if trial.heals(unit)]
        found = {unit for unit in healed if unit in trial.unaligned or trial.patch_does_harm(unit, patched)}
        found |= {unit for unit in trial.reshaped if trial.patch_breaks_shapes(unit, patched)}
        if unexplained := [unit for unit in healed if unit in trial.partly_equal and unit not in found]:
            noisy = _Trial(run, faulty, unexplained)
            found |= {unit for unit in unexplained if unit in noisy.differing and noisy.heals(unit)}
        harmless |= found.union(*(trial.carriers(unit) for unit in found if unit in healed))
        # A real fault spoils all that follows it. So the first one is patched, and the rest are tried again.
        suspects = [unit for unit in suspects if unit not in harmless]
        faulty.update(suspects[:1])
        suspects = suspects[1:]
    return frozenset(unit.name for unit in harmless)


class _Trial:
    """A run that patches only the layers that agree, and the `faulty` ones.

    In the `noisy` layers, noise is added to the numbers that differ.
    """

    def __init__(self, run: PatchedRun, faulty: Collection[MappedModule], noisy: Collection[MappedModule] = ()) -> None:
        self._faulty, self._noisy, self._flow, self._limit = faulty, noisy, run.subject.flow, run.subject.alike
        self._errors: dict[Place, float] = {}
        self.differing: set[MappedModule] = set()
        self.partly_equal: set[MappedModule] = set()
        self.unaligned: set[MappedModule] = set()  # TensorFlow has no value of their shape
        self.reshaped: set[MappedModule] = set()  # those that have TensorFlow's rows, but more or fewer of them

        run = run_patched(replace(run.subject, fixed_floor=self._limit / MARGIN), run.feed, self._patch)
        self._is_complete = run.is_complete
        self._layers = [unit for unit in run.called if unit in self._errors and unit not in self.differing]
        self._passable = {path for unit in run.subject.units if unit not in self._layers for path in unit.paths}
        self._outputs = [pair for pair in pair_outputs(run) if pair.expected is not None]
        self._errors |= {pair.source: pair.error for pair in self._outputs}
        self._saturated = {pair.source for pair in self._outputs if _is_saturated(self._flow.value(pair.value))}

    def _patch(self, call: Call) -> Patch:
        unit, output = call.unit, call.output
        matches = []
        for use in call.uses[:_USES_TRIED]:
            matches.append((call.match(output, use), use))
            if matches[-1][0].error <= self._limit:
                break
        match, use = min(matches, key=lambda found: found[0].error)
        call.claim(use)
        self._errors[unit] = max(match.error, self._errors.get(unit, 0))
        if match.error <= self._limit or unit in self._faulty:
            return Patch(call.with_result(output, match))
        self.differing.add(unit)
        actual, expected = match.actual, match.expected
        if actual is None:
            return Patch(output)
        if expected is None or expected.shape != actual.shape:
            self.unaligned.add(unit)
            if any(_shares_rows(unit, actual, v, self._limit) for v in islice(unit.expected_values(use, call.flow), 4)):
                self.reshaped.add(unit)
            return Patch(output)
        is_equal = equal_elements(actual, expected, self._limit)
        if (is_equal & (expected != 0)).any():
            self.partly_equal.add(unit)
        if unit not in self._noisy:
            return Patch(output)
        noise = typical_size(expected) * (perturb(torch.ones_like(actual), MARGIN) - 1)
        return Patch(call.with_result(output, Match(0, actual.where(is_equal, actual + noise), actual, match.is_main)))

    def _evidence(self, unit: MappedModule) -> list[Place]:
        """The first patched layers and the outputs that a differing layer leads to."""
        reached, met = self._flow.reached_from(unit.paths, self._passable)
        outputs = (pair.source for pair in self._outputs if pair.value in reached)
        return [*(later for later in self._layers if later.paths & met), *outputs]

    def carriers(self, unit: MappedModule) -> set[MappedModule]:
        """The layers that pass this one's difference on."""
        met = self._flow.reached_from(unit.paths, self._passable)[1]
        return {later for later in self.differing if later.paths & met}

    def heals(self, unit: MappedModule) -> bool:
        evidence = self._evidence(unit)
        is_told = self._is_complete and not self._saturated.issuperset(evidence)
        return is_told and all(self._errors[place] <= self._limit for place in evidence)

    def patch_does_harm(self, unit: MappedModule, patched: Errors) -> bool:
        return any(_error(patched, place) > self._limit for place in self._evidence(unit))

    def patch_breaks_shapes(self, unit: MappedModule, patched: Errors) -> bool:
        """Whether later shapes are right only without the patch. This shows even where a later fault spoils values."""
        later = [place for place in (*self.carriers(unit), *self._evidence(unit)) if self._errors[place] < math.inf]
        return self._is_complete and any(_error(patched, place) == math.inf for place in later)


def _error(errors: Errors, place: Place) -> float:
    error = errors.get(place)
    return math.inf if error is None else error  # the run did not get this far


def _is_saturated(output: Tensor) -> bool:
    """Whether it holds only 0, 1 and -1, as a softmax, a sigmoid or a tanh gives for any large input."""
    if not output.is_floating_point():
        return False
    return bool(((output - output.round().clamp(-1, 1)).abs() < 1e-4).all())


def _shares_rows(unit: MappedModule, actual: Tensor, expected: Tensor, limit: float) -> bool:
    """Whether the smaller value is a part of the larger, position by position."""
    if not (actual.is_floating_point() and expected.is_floating_point() and actual.numel() and expected.numel()):
        return False
    actual = actual.movedim(1, -1) if unit.channels_first and actual.ndim > 2 else actual
    if not actual.ndim or actual.shape[-1:] != expected.shape[-1:]:
        return False
    few, many = sorted((value.reshape(-1, value.shape[-1]).double() for value in (actual, expected)), key=len)
    few = few[:: max(len(few) // _ROWS_TRIED, 1)]
    return bool((torch.cdist(few, many).amin(dim=1) <= limit * few.norm(dim=1)).all())
