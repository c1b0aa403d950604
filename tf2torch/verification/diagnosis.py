"""Try the known causes on a mismatch, and keep the one that removes it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, Literal, get_args

from torch import Tensor

from tf2torch.common.text import some
from tf2torch.frontends.torch.recorder import TorchOp
from tf2torch.graph.dataflow import DataOp
from tf2torch.replay.call import Call, Match
from tf2torch.replay.flow import Flow
from tf2torch.replay.measure import MARGIN, arrangements, perturb, relative_error, usual_arrangement
from tf2torch.replay.units import Use
from tf2torch.verification.causes import Guess, Original
from tf2torch.verification.causes.between import between_guesses
from tf2torch.verification.causes.in_layer import layer_guesses
from tf2torch.verification.report.cause_names import Cause, CodeCause
from tf2torch.verification.report.text import number
from tf2torch.verification.tape import Tape

_MAX_FAULTS = 3  # on one stretch
_MAX_LEADS = 3
_NEAREST_OPS = 16
_LOOK_BACK = 96
_ALIKE = 1e-5


@dataclass
class Diagnosis:
    cause: Cause
    fix: str
    output: Any = None  # the repaired layer's
    given: Tensor | None = None  # the input on which it was right
    place: Literal["layer", "input"] = "layer"


def _proved(guesses: list[Guess], before: float, after: float) -> Diagnosis:
    fix = ". There is a further fault: ".join(guess.fix for guess in guesses)
    return Diagnosis(_gravest([guess.cause for guess in guesses]), f"{fix} (error {number(before)} → {number(after)}).")


def _gravest(causes: list[Cause]) -> Cause:
    """A finding has one cause. One that casts doubt on the weights must not hide behind one that does not."""
    return min(causes, key=lambda cause: cause in get_args(CodeCause))


@dataclass(frozen=True)
class Diagnoser:
    """It serves one run, which the tape's recorder must watch."""

    tape: Tape
    unmapped_weights: Mapping[str, Guess]  # for each unit whose weights are not the ones that the mapping gives
    agreed_before: bool = False  # on another call, so that a change to every value cannot be the fix

    def in_layer(self, call: Call, use: Use, inputs: list[Tensor], match: Match) -> Diagnosis:
        span, unit = use.spans[0], call.unit
        before = call.flow.ops_before(span.inputs[:1] if unit.channels_first else span.inputs)
        original = Original([*span.ops, *before], call.flow)
        first = [self.unmapped_weights[unit.name]] if unit.name in self.unmapped_weights else []
        # Where a module has batch_first, setting that is the better fix.
        if not hasattr(unit.module, "batch_first") and (turned := self._with_input_axes_in_order(call, use)):
            return turned
        # A port may pad before the layer where TensorFlow pads inside it. That input may be right as it is.
        padded = [call.input] if all(given.shape != call.input.shape for given in inputs) else []
        for given in (*padded, *inputs):
            for guess in (*first, *layer_guesses(unit, original, given, match.expected)):
                if padded and given is call.input and guess.cause == "padding":
                    continue  # better to correct the port's own padding than to add a second one
                if guess.cause == "normalization" and given is not inputs[0]:
                    continue  # another formula may fit a value from inside the norm, such as the centred input
                output = call.run(given, guess.attempt)
                if output is not None and (error := call.match(output, use).error) <= call.tolerance:
                    found = replace(_proved([guess], match.error, error), output=output, given=given)
                    if given.shape == call.input.shape:
                        return found
                    return self._with_other_input(call, use, guess, given, found)
        if any(op.settings.get("is_training") is True for op in span.ops):
            return Diagnosis("unknown", "TensorFlow's graph runs this layer in training mode. Export it for inference.")
        if match.actual is None:
            return Diagnosis("unknown", f"it cannot run on TensorFlow's input: {call.raised}")
        ran, seen = some(dict.fromkeys(op.kind for op in span.ops), 6), evidence(match.actual, match.expected)
        return Diagnosis("unknown", f"no known cause fits. {seen} TensorFlow runs {ran}.")

    def _with_input_axes_in_order(self, call: Call, use: Use) -> Diagnosis | None:
        """The layer may be right, and only be given its input in a shape that hides this."""
        values = use.spans[0].inputs[:3]
        for name in values:
            given = usual_arrangement(call.flow.value(name), call.unit.channels_first)
            if given.shape == call.input.shape or sorted(given.shape) != sorted(call.input.shape):
                continue
            output = call.run(given := given.to(call.input.dtype))
            if output is not None and call.match(output, use).error <= call.tolerance:
                floor = self.floor_between(call.input, call.subject.epsilon)
                found = self.between_layers(call.input, [given], call.flow, values, floor)
                return replace(found, output=output, given=given, place="input")
        return None

    def _with_other_input(self, call: Call, use: Use, guess: Guess, given: Tensor, found: Diagnosis) -> Diagnosis:
        """The guess works on TensorFlow's input, but the layer gets one of another shape. So it is not the whole fix.

        Often it is none at all: the port pads before the layer, where TensorFlow pads inside it.
        """
        floor = self.floor_between(call.input, call.subject.epsilon)
        before = partial(self.between_layers, call.input, flow=call.flow, values=use.spans[0].inputs[:3], floor=floor)
        if guess.prepare:
            output = call.run(prepared := guess.prepare(given))
            if output is not None and call.match(output, use).error <= call.tolerance:
                return replace(before([prepared]), output=output, given=given, place="input")
        second = before([given])
        cause = _gravest([found.cause, second.cause])
        return replace(found, cause=cause, fix=f"{found.fix} There is a second fault: {second.fix}")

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
        tape = self.tape
        history = tape.history(goal := tape.recorder.name_of(actual))
        ops = _ops_on_stretch(flow, values, tape.count_weights(history))
        original = Original(ops, flow, self.agreed_before)
        for faults, wanted in [*((1, option) for option in options), (_MAX_FAULTS, options[0])]:
            if found := _search(tape, goal, history, original, wanted, MARGIN * floor, faults):
                return _proved(found[0], relative_error(actual, wanted), found[1])
        ours = some(dict.fromkeys(step.kind for step in reversed(history[:8])), 8) or "nothing"
        theirs = some(dict.fromkeys(op.kind for op in reversed(ops[:8])), 8) or "nothing"
        return Diagnosis(
            "unknown",
            f"the fault lies before it, and no known cause fits. {evidence(actual, options[0])} "
            f"On the way here torch runs {ours}; TensorFlow runs {theirs}.",
        )


def _ops_on_stretch(flow: Flow, values: list[str], weights: int) -> list[DataOp]:
    """TensorFlow's ops before the values. Where torch uses weights outside a module, its stretch reaches past them."""
    ops = flow.ops_before(values)
    for _ in range(weights):
        producers = (flow.producer.get(value) for value in islice(flow.upstream(values), _LOOK_BACK))
        values = [value for op in producers if op and op.weights for value in op.inputs]
        ops += flow.ops_before(values)
    return list(dict.fromkeys(ops))


def _search(
    tape: Tape, goal: str, history: list[TorchOp], original: Original, wanted: Tensor, tolerance: float, faults: int
) -> tuple[list[Guess], float] | None:
    """At most `faults` fixes that together give the wanted value, and the error that they leave.

    Trying all pairs would take too long. A fix leads on only if it gives one of TensorFlow's values on the way, which
    torch did not have before.
    """
    missed = _missed_values(tape, history, original) if faults > 1 else []
    leads: dict[str, tuple[Guess, dict[str, Tensor]]] = {}
    for guess in between_guesses(tape, goal, history, original, wanted):
        with suppress(Exception):  # a wrong guess often gives a shape that the next operation refuses
            patch = guess.attempt()
            if any(tape.was_patched(value) for value in patch.values()):
                continue  # this only carries an earlier fix further on, so that fix was made in the wrong place
            for name, value in missed:
                if name not in leads and any(_is_arranged(value, changed) for changed in patch.values()):
                    leads[name] = guess, patch
            if (error := relative_error(tape.rerun(goal, history, patch), wanted)) <= tolerance:
                return [guess], error
    for guess, patch in list(leads.values())[:_MAX_LEADS]:
        # A further fix must come later, since running this one's op again would undo it.
        settled = {step for name in patch for step in tape.history(name)}
        later = [step for step in history if step not in settled]
        with suppress(Exception):
            if found := _search(tape.patched(history, patch), goal, later, original, wanted, tolerance, faults - 1):
                return [guess, *found[0]], found[1]
    return None


def _missed_values(tape: Tape, history: list[TorchOp], original: Original) -> list[tuple[str, Tensor]]:
    flow = original.flow
    names = [name for op in original.ops[:_NEAREST_OPS] for name in op.outputs if name in flow.shapes]
    ours = [tape.values[name] for name in {name for step in history for name in (*step.inputs, *step.outputs[:1])}]
    theirs = ((name, flow.value(name)) for name in names)
    return [(name, value) for name, value in theirs if not any(_is_arranged(value, own) for own in ours)]


def _is_arranged(theirs: Tensor, ours: Tensor) -> bool:
    if theirs.is_complex() != ours.is_complex():
        return False
    return any(relative_error(ours, option) < _ALIKE for option in islice(arrangements(theirs, ours.shape, True), 2))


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
