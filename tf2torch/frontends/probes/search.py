"""Try inputs on the source, and keep those that it answers soundly."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tf2torch.common.boxes import Shape
from tf2torch.common.dtypes import Array
from tf2torch.frontends.probes.choices import Coverage, Site
from tf2torch.frontends.probes.domains import Domain
from tf2torch.frontends.probes.scales import Line
from tf2torch.frontends.trace import Choice
from tf2torch.graph import Graph, PartialShape

Inputs = dict[str, Array]  # by the model's names
_NUDGE = 1e-6  # relative, about ten roundings of float32
_STEADY = 3e-5
_LARGE = 1 << 25  # numbers computed by one call


class Answer(NamedTuple):
    """What the source made of one probe."""

    outputs: list[Mapping[str, Array]]  # of each call, by name
    values: list[Mapping[str, Array]]  # of each call, by tensor, to be stored
    floors: list[Mapping[str, float]]  # of each call: how far quantisation moved each output
    coverage: Coverage


@dataclass
class Search:
    """What a kind of probe needs to know, and `offer`, by which it hands in an input."""

    graph: Graph
    domains: list[Domain]
    sites: list[Site]
    lines: Mapping[str, list[Line]]
    first: Inputs
    first_answer: Answer
    free_shapes: Mapping[str, PartialShape]  # None for each size that a probe may choose
    values_are_given: bool
    numbers: int  # that the first call computed
    rng: np.random.Generator
    ask: Callable[[list[Inputs]], Answer | None]  # from a fresh state. None if the source rejects it
    keep: Callable[[str, Answer, bool], None]
    coverage: Coverage = field(default_factory=Coverage)

    @property
    def is_large(self) -> bool:
        """Whether each run is costly."""
        return self.numbers > _LARGE

    @property
    def varied(self) -> list[Domain]:
        """Scalars are settings, such as a flag or a keep probability, and keep their value."""
        return [domain for domain in self.domains if domain.shape]

    def draw(self, shapes: Mapping[str, Shape] | None = None) -> Inputs:
        """Inputs like the first. What the user gave stands for all such inputs."""
        if self.values_are_given:
            return dict(self.first)
        drawn = {d.name: d.draw(self.rng, shapes[d.name] if shapes else d.shape) for d in self.varied}
        return self.first | drawn

    def begin(self, is_stateful: bool) -> list[Choice]:
        """Keep the first probe, with two more calls for a model that keeps state. Returns how that went."""
        description = "the given input" if self.values_are_given else "a random input"
        later = self.ask([self.first, self.draw(), self.draw()]) if is_stateful else None
        was_carried = later is not None and self.is_sound(later)
        answer = later if later and was_carried else self.first_answer
        self.keep(
            "three calls in a row" if was_carried else description, answer._replace(values=answer.values[1:]), False
        )
        self.coverage.update(answer.coverage)
        if is_stateful and not was_carried:
            return [Choice("the model", "the state", ["fresh"], ["carried from call to call"])]
        return []

    def offer(
        self,
        description: str,
        inputs: Inputs,
        *,
        only_if_new: bool = False,
        only_if_steady: bool = False,
        only_warns: bool = False,
    ) -> bool:
        """Run it, and tell whether it was kept. It is new if it takes a side that no probe has taken."""
        answer = self.ask([inputs])
        if answer is None or not self.is_sound(answer):
            return False
        if only_if_new and not self.coverage.would_gain_from(answer.coverage):
            return False
        if only_if_steady:
            moved = self._sensitivity(inputs, answer)
            if moved > _STEADY and moved > 2 * self._first_sensitivity:
                return False
        self.keep(description, answer, only_warns)
        if not only_warns:
            self.coverage.update(answer.coverage)
        return True

    def is_sound(self, answer: Answer) -> bool:
        """It has no NaN, and has not overflowed."""
        first = self.first_answer.outputs[0]
        for outputs in answer.outputs:
            for name, values in outputs.items():
                if np.isnan(values).any() or (np.isinf(values).any() and not np.isinf(first[name]).any()):
                    return False
        return True

    @cached_property
    def _first_sensitivity(self) -> float:
        moved = self._sensitivity(self.first, self.first_answer)
        return moved if moved < np.inf else 0

    def _sensitivity(self, inputs: Inputs, answer: Answer) -> float:
        """How far the outputs move when the inputs are rounded otherwise. No port could be held to less."""
        nudged, rng = dict(inputs), np.random.default_rng(0)
        for domain in self.varied:
            if domain.kind == "floats":
                values = inputs[domain.name]
                moved = values * (1 + _NUDGE * rng.normal(size=values.shape))
                nudged[domain.name] = np.where(values == domain.padding, values, moved).astype(domain.dtype)
        other = self.ask([nudged])
        if other is None:
            return np.inf
        return max(change(values, other.outputs[0][name]) for name, values in answer.outputs[0].items())


def change(before: Array, after: Array) -> float:
    """Relative L2."""
    if before.shape != after.shape or np.isnan(after).any():
        return np.inf
    finite = np.isfinite(before)
    exact = np.complex128 if before.dtype.kind == "c" else np.float64
    old, new = before[finite].astype(exact), after[finite].astype(exact)
    return float(np.linalg.norm(new - old)) / max(float(np.linalg.norm(old)), 1e-300)
