"""Try the known causes on a mismatch, and keep the one that removes it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from tf2torch.common.text import some
from tf2torch.replay.call import Call, Match
from tf2torch.replay.flow import Flow
from tf2torch.replay.measure import MARGIN, perturb, relative_error
from tf2torch.replay.units import Use
from tf2torch.verification.causes import Guess
from tf2torch.verification.causes.between import between_guesses
from tf2torch.verification.causes.in_layer import layer_guesses
from tf2torch.verification.report import Cause
from tf2torch.verification.report.text import number
from tf2torch.verification.tape import Tape


@dataclass
class Diagnosis:
    cause: Cause
    fix: str
    output: Any = None  # the repaired layer's
    given: Tensor | None = None  # the input on which it was right


def _proved(guess: Guess, before: float, after: float) -> Diagnosis:
    return Diagnosis(guess.cause, f"{guess.fix} (error {number(before)} → {number(after)}).")


@dataclass(frozen=True)
class Diagnoser:
    """It serves one run, which the tape's recorder must watch."""

    tape: Tape
    unmapped_weights: Mapping[str, Guess]  # for each unit whose weights are not the ones that the mapping gives

    def in_layer(self, call: Call, use: Use, inputs: list[Tensor], match: Match) -> Diagnosis:
        span, unit = use.spans[0], call.unit
        ops = [*span.ops, *call.flow.ops_before(span.inputs[:1] if unit.channels_first else span.inputs[:3])]
        first = [self.unmapped_weights[unit.name]] if unit.name in self.unmapped_weights else []
        for given in inputs:
            for guess in (*first, *layer_guesses(unit, ops, given, match.expected)):
                output = call.run(given, guess.attempt)
                if output is not None and (error := call.match(output, use).error) <= call.tolerance:
                    return replace(_proved(guess, match.error, error), output=output, given=given)
        if any(op.settings.get("is_training") is True for op in span.ops):
            return Diagnosis("unknown", "TensorFlow's graph runs this layer in training mode. Export it for inference.")
        if match.actual is None:
            return Diagnosis("unknown", f"it cannot run on TensorFlow's input: {call.raised}")
        ran, seen = some(dict.fromkeys(op.kind for op in span.ops), 6), evidence(match.actual, match.expected)
        return Diagnosis("unknown", f"no known cause fits. {seen} TensorFlow runs {ran}.")

    def floor_between(self, actual: Tensor, epsilon: float) -> float:
        """What rounding does on the way to a value: run those ops again from values that are rounded differently."""
        tape = self.tape
        history = tape.history(goal := tape.recorder.name_of(actual))
        errors = [2 * epsilon]  # the frameworks' own exp, erf and tanh differ by this much
        if any(map(tape.is_random, history)):
            return errors[0]
        made = {name for step in history for name in step.outputs}
        starts = {n for step in history for n in step.inputs if n not in made and tape.values[n].is_floating_point()}
        for seed in range(3):
            patch = {name: perturb(tape.values[name], epsilon, seed + tape.order[name]) for name in starts}
            try:
                errors.append(relative_error(tape.rerun(goal, history, patch), actual))
            except Exception:  # not every operation can be repeated
                break
        return max(error for error in errors if error <= 1000 * epsilon)

    def between_layers(
        self, actual: Tensor, options: list[Tensor], flow: Flow, values: list[str], floor: float
    ) -> Diagnosis:
        """`options` are arrangements of the value that TensorFlow has here, which is one of `values`."""
        tape, ops = self.tape, flow.ops_before(values)
        history = tape.history(goal := tape.recorder.name_of(actual))
        for wanted in options:
            for guess in between_guesses(tape, goal, history, ops, wanted, flow):
                try:
                    error = relative_error(tape.rerun(goal, history, guess.attempt()), wanted)
                except Exception:  # a wrong guess often gives a shape that the next operation refuses
                    continue
                if error <= MARGIN * floor:
                    return _proved(guess, relative_error(actual, wanted), error)
        ours = some(dict.fromkeys(step.kind for step in reversed(history[:8])), 8) or "nothing"
        theirs = some(dict.fromkeys(op.kind for op in reversed(ops[:8])), 8) or "nothing"
        return Diagnosis(
            "unknown",
            f"the fault lies before it, and no known cause fits. {evidence(actual, options[0])} "
            f"On the way here torch runs {ours}; TensorFlow runs {theirs}.",
        )


def evidence(actual: Tensor, expected: Tensor | None) -> str:
    if expected is None or actual.shape != expected.shape:
        shape = "another" if expected is None else tuple(expected.shape)
        return f"Its shape is {tuple(actual.shape)}, TensorFlow's {shape}."
    for side, values in (("TensorFlow's", expected), ("Its", actual)):
        if values.isnan().any():
            return f"{side} values hold NaN."
    ours, theirs = (values.real.double().flatten() for values in (actual, expected.to(actual.dtype)))
    scale = float(ours @ theirs / (ours @ ours))
    if math.isfinite(scale) and relative_error(ours * scale, theirs) < 1e-4 < abs(scale - 1):
        return f"TensorFlow's values are {scale:.6g} times torch's."
    if relative_error(ours.sort().values, theirs.sort().values) < 1e-5 < relative_error(ours, theirs):
        return "The values are the same, but in another order."
    share = float(((ours - theirs).abs() > 1e-4 * theirs.abs().mean()).double().mean())
    spread = "; ".join(
        f"{side} mean {v.mean():.3g}, deviation {v.std(correction=0):.3g}"
        for side, v in (("torch", ours), ("TensorFlow", theirs))
    )
    return f"{share:.0%} of the values differ: {spread}."
