"""Whether one output differs from TensorFlow's by more than rounding."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from tf2torch.replay.measure import MARGIN, relative_error

_MARGIN = 3 * MARGIN  # over many layers, one sample of the noise says less about the next
QUANTISED_MARGIN = 2  # a right port is the float model, so its error is the floor itself
_MAX_TOLERANCE = 0.25


class OutputCheck:
    """The output is compared as a whole, and slice by slice, so that large values cannot hide small wrong ones.

    The floor is measured on the torch model, which may be wrong, so the tolerance has a limit that no model moves.
    """

    def __init__(
        self, actual: Tensor, expected: Tensor, epsilon: float, quantisation: float = 0, floor: float = 0
    ) -> None:
        """`quantisation` is how far a quantised source is from its own float model. `floor` is known beforehand."""
        self.actual, self.expected = actual, expected
        are_integers = not any(t.is_floating_point() or t.is_complex() for t in (actual, expected))
        self.is_discrete, self._quantisation = are_integers and not quantisation, quantisation
        self.error = self._distance(actual, expected)
        self.floor = 0.0 if self.is_discrete else max(2 * epsilon, quantisation, floor)
        self.limit = min(MARGIN * math.sqrt(epsilon), _MAX_TOLERANCE)
        self._slice_errors = self._slice_tolerances = torch.zeros(0)
        if 0 < self.error <= self.limit and not self.is_discrete and not quantisation:
            self._slice_errors, sizes = _slice_sizes(actual - expected), _slice_sizes(expected)
            # Functions such as erf and tanh are exact only to an epsilon of 1. A value that is zero on one side may
            # be what is left of large ones on the other.
            overall = float(sizes.mean()) if len(sizes) else 0
            is_zero = (sizes == 0) | (_slice_sizes(actual) == 0)
            scale = min(1, 1000 * overall)
            absolute = MARGIN * epsilon * torch.where(is_zero, max(overall, scale), scale)
            self._slice_tolerances = math.sqrt(epsilon) * sizes + absolute

    def _distance(self, actual: Tensor, expected: Tensor) -> float:
        """Relative L2, or for integers the share that differ."""
        if self.is_discrete and actual.shape == expected.shape:
            return int((actual != expected).sum()) / max(actual.numel(), 1)
        if self._quantisation and not expected.any():  # quantisation rounded a small output to zero
            return relative_error(expected, actual)
        return relative_error(actual, expected)

    def add_noise(self, moved: Tensor) -> None:
        """`moved` is the same output from a run that rounded differently."""
        noise = self._distance(moved, self.actual)
        if not math.isfinite(noise):
            return
        self.floor = max(self.floor, noise)
        if len(self._slice_errors):
            self._slice_tolerances = self._slice_tolerances.maximum(_MARGIN * _slice_sizes(moved - self.actual))

    @property
    def agrees(self) -> bool:
        if self.error <= QUANTISED_MARGIN * self._quantisation:
            return True
        return self.error <= min(_MARGIN * self.floor, self.limit) and self.wrong_slice is None

    @property
    def may_be_rounding(self) -> bool:
        """Whether it fails so far, but a measurement of the noise could change that."""
        return self.error <= self.limit and not self.agrees

    @property
    def wrong_slice(self) -> tuple[int, int] | None:
        """The axis and the index of the slice that is furthest beyond its own tolerance, if any is."""
        if not (self._slice_errors > self._slice_tolerances).any():
            return None
        index = int((self._slice_errors / self._slice_tolerances).nan_to_num(0).argmax())
        for axis, size in enumerate(self.actual.shape):
            if index < size:
                return axis, index
            index -= size
        return None


def _slice_sizes(value: Tensor) -> Tensor:
    """The root mean square at each index of each axis, one axis after another."""
    squares = value.abs().double().nan_to_num(0, 0, 0).square().cpu()
    means = [squares.movedim(axis, 0).reshape(size, -1).mean(1) for axis, size in enumerate(squares.shape)]
    return torch.cat(means).sqrt() if means else torch.zeros(0)
