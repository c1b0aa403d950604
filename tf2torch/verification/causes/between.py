"""Causes between layers. Each guess gives other values for some that the torch model computed on the way."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice, product
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tf2torch.graph.dataflow import DataOp
from tf2torch.replay.flow import Flow
from tf2torch.replay.measure import arrangements
from tf2torch.replay.tape import Step, Tape
from tf2torch.verification.causes import Guess, numbers_in
from tf2torch.verification.causes.spatial import spatial_options

INPUT = "the input"
_NEARBY = 12
_ACTIVATION_NAMES = frozenset(
    {"relu", "relu6", "hardtanh", "leaky_relu", "gelu", "silu", "sigmoid", "hardsigmoid", "hardswish", "tanh", "elu",
     "selu", "softplus", "softsign", "mish", "softmax", "log_softmax", "clamp"}
)  # fmt: skip
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    **{f"F.{name}": getattr(functional, name) for name in ("relu", "relu6", "silu", "hardswish", "hardsigmoid")},
    **{f"F.{name}": getattr(functional, name) for name in ("elu", "selu", "softplus", "softsign", "mish")},
    "torch.sigmoid": torch.sigmoid,
    "torch.tanh": torch.tanh,
    "the exact F.gelu": functional.gelu,
    'F.gelu(approximate="tanh")': partial(functional.gelu, approximate="tanh"),
    "Keras 2's hard sigmoid, (0.2 * x + 0.5).clamp(0, 1)": lambda x: (0.2 * x + 0.5).clamp(0, 1),
    "softmax(dim=-1)": lambda x: x.softmax(-1),
    "softmax(dim=1)": lambda x: x.softmax(1),
    "log_softmax(dim=-1)": lambda x: x.log_softmax(-1),
}


def between_guesses(
    tape: Tape, goal: int, history: list[Step], ops: list[DataOp], wanted: Tensor, flow: Flow
) -> Iterator[Guess]:
    """`ops` are TensorFlow's on the same stretch, and `wanted` is what they gave."""
    slopes = [slope for slope in dict.fromkeys([*numbers_in(ops, "alpha"), 0.2, 0.3, 0.1, 0.01]) if 0 < slope < 1]
    activations = _ACTIVATIONS | {
        f"F.leaky_relu with negative_slope={slope:g}": partial(functional.leaky_relu, negative_slope=slope)
        for slope in slopes
    }
    numbers = list(dict.fromkeys([goal, *(number for step in history for number in step.inputs)]))
    floats = [number for number in numbers if tape.values[number].is_floating_point()]
    names = {number: f"the result of `{step.name}`" for step in history for number in step.outputs} | tape.labels

    def patch(number: int, compute: Callable[..., Tensor], *arguments: Any) -> Callable[[], dict[int, Tensor]]:
        return lambda: {number: compute(*arguments)}

    if random := [step for step in history if tape.is_random(step)]:
        fix = "dropout is active before it. Call model.eval(), and pass training=self.training to F.dropout"
        yield Guess("training_mode", fix, lambda: tape.without(goal, history, random))
    for step in (step for step in history if step.inputs and step.outputs):
        result, x = step.outputs[0], tape.values[step.inputs[0]]
        for cause, fix, compute in spatial_options(tape, step, ops, wanted):
            yield Guess(cause, fix, patch(result, compute))
        if step.name in _ACTIVATION_NAMES:
            for name, function in activations.items():
                fix = f"the `{step.name}` before it should be {name}"
                yield Guess("activation", fix, patch(result, function, x))
            yield Guess("activation", f"TensorFlow has no `{step.name}` before it. Remove that", patch(result, x.clone))
    for number in floats:
        x = tape.values[number]
        if tape.labels.get(number) == INPUT:
            yield from _reversed_channels(number, x)
            yield from _other_range(goal, tape.values[goal], wanted)
            for value in (flow.value(name) for op in ops[:8] for name in op.outputs if name in flow.shapes):
                for processed in islice(arrangements(value, x.shape, True), 2):
                    yield from _other_range(number, x, processed)
        if x.ndim == 2 and x.shape[0] == x.shape[1] and number not in names:
            yield Guess("layout", "a square weight that is used before it is transposed", partial(dict, {number: x.T}))
        for name, function in activations.items():
            fix = f"TensorFlow applies {name} after {names.get(number, 'the previous layer')}"
            yield Guess("activation", f"{fix}. Add it", patch(number, function, x))
            # An activation that is written out by hand, as the tanh form of GELU often is.
            for later in (n for n in floats[:_NEARBY] if n > number in tape.labels and tape.values[n].shape == x.shape):
                yield Guess("activation", f"{fix}, and torch something else. Use that", patch(later, function, x))
    yield from _wiring_guesses(tape, floats[:_NEARBY], history, names)


def _reversed_channels(number: int, x: Tensor) -> Iterator[Guess]:
    reversed_channels = "TensorFlow's first layer sees the input's channels in reverse order (RGB against BGR)"
    for axis in [axis for axis in (1, -1) if x.ndim > 1 and x.shape[axis] > 1]:
        yield Guess("input", f"{reversed_channels}. Flip them", partial(dict, {number: x.flip(axis)}))


def _other_range(number: int, actual: Tensor, wanted: Tensor) -> Iterator[Guess]:
    if actual.shape != wanted.shape or actual.ndim < 2:
        return
    for axis, flipped in product((1, -1), (False, True)):
        ours, theirs = ((t.flip(axis) if flipped and t is actual else t).movedim(axis, -1) for t in (actual, wanted))
        rows, goals = ours.flatten(0, -2).double(), theirs.flatten(0, -2).double()
        if len(rows) < 4:  # a line fits any two points
            continue
        scale = ((rows - rows.mean(0)) * (goals - goals.mean(0))).mean(0) / rows.var(0, correction=0)
        offset = goals.mean(0) - scale * rows.mean(0)
        fix = f"TensorFlow's first layer sees the input as x * {_listed(scale)} + {_listed(offset)}".replace(
            "+ -", "- "
        )
        fitted = (ours * scale + offset).movedim(-1, axis).to(actual.dtype)
        fix += ", with the channels reversed" * flipped + ". Give both models the same preprocessing"
        yield Guess("input", fix, partial(dict, {number: fitted}))


def _listed(values: Tensor) -> str:
    texts = [f"{value:.4g}" if abs(value) > 1e-6 else "0" for value in values.tolist()]
    return texts[0] if len(set(texts)) == 1 else f"[{', '.join(texts[:6])}{', …' * (len(texts) > 6)}]"


def _wiring_guesses(tape: Tape, nearby: list[int], history: list[Step], names: dict[int, str]) -> Iterator[Guess]:
    for number in nearby:
        x, here = tape.values[number], names.get(number, "its input")
        alike = [
            n
            for n in reversed(tape.values)
            if n != number and (tape.values[n].shape, tape.values[n].dtype) == (x.shape, x.dtype)
        ]
        for other in alike[: 2 * _NEARBY]:
            z, there = tape.values[other], tape.describe(other)
            yield Guess("wiring", f"TensorFlow takes {there} where torch takes {here}", partial(dict, {number: z}))
            fix = f"a skip connection is missing: TensorFlow adds {there} to {here}"
            yield Guess("wiring", fix, partial(_added, number, x, z))
    for step in history:
        if step.name in ("cat", "concat", "concatenate", "stack") and len(step.inputs) > 1:
            backwards = {a: tape.values[b] for a, b in zip(step.inputs, reversed(step.inputs), strict=True)}
            fix = f"the `{step.name}` before it joins its tensors in the reverse of TensorFlow's order"
            yield Guess("wiring", fix, partial(_rerun, tape, step, backwards))


def _added(number: int, x: Tensor, z: Tensor) -> dict[int, Tensor]:
    return {number: x + z}


def _rerun(tape: Tape, step: Step, changed: dict[int, Tensor]) -> dict[int, Tensor]:
    return {step.outputs[0]: tape.run(step, changed)[0]}
