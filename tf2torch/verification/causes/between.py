"""Causes between layers. Each guess gives other values for some that the torch model computed on the way."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice, permutations, product
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tf2torch.frontends.torch.recorder import TorchOp
from tf2torch.graph.dataflow import DataOp
from tf2torch.replay.measure import arrangements
from tf2torch.replay.patched_run import INPUT
from tf2torch.verification.causes import Guess, Original, numbers_in
from tf2torch.verification.causes.arithmetic import constant_options, missing_arithmetic, sibling_options
from tf2torch.verification.causes.attention import attention_options
from tf2torch.verification.causes.masks import masked_mean_options
from tf2torch.verification.causes.spatial import spatial_options
from tf2torch.verification.causes.stft import stft_options
from tf2torch.verification.causes.thresholds import bucket_options, clips_in
from tf2torch.verification.tape import Tape

_NEARBY = 12
_MERGES = {"Mul": "mul", "Sub": "sub", "Maximum": "maximum", "Minimum": "minimum"}
_CLIP_NAMES = frozenset({"clamp", "clip", "clamp_min", "clamp_max"})
_ROOT_NAMES = frozenset({"norm", "linalg_norm", "linalg_vector_norm", "sqrt", "std"})
_RECTIFIER_NAMES = frozenset({"relu6", "hardtanh"})  # they clip too
_ACTIVATION_NAMES = frozenset(
    {"relu", "relu6", "hardtanh", "leaky_relu", "gelu", "silu", "sigmoid", "hardsigmoid", "hardswish", "tanh", "elu",
     "selu", "softplus", "softsign", "mish", "softmax", "log_softmax", "clamp", "celu", "logsigmoid",
     "log_sigmoid", "threshold", "softmin", "tanhshrink", "hardshrink", "softshrink"}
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
    tape: Tape, goal: str, history: list[TorchOp], original: Original, wanted: Tensor
) -> Iterator[Guess]:
    """`original` has TensorFlow's ops between the same layers, and `wanted` is what they gave."""
    ops, flow = original.ops, original.flow
    slopes = [slope for slope in dict.fromkeys([*numbers_in(ops, "alpha"), 0.2, 0.3, 0.1, 0.01]) if 0 < slope < 1]
    # One input may not tell two activations apart, as with ReLU and ReLU6. TensorFlow's own op is tried first.
    theirs = {name: _ACTIVATIONS[name] for op in ops if (name := f"F.{op.kind.lower()}") in _ACTIVATIONS}
    activations = theirs | _ACTIVATIONS
    activations |= {
        f"F.leaky_relu with negative_slope={slope:g}": partial(functional.leaky_relu, negative_slope=slope)
        for slope in slopes
    }
    earlier = list(dict.fromkeys([goal, *(value for step in history for value in step.inputs)]))
    floats = [value for value in earlier if tape.values[value].is_floating_point()]
    names = {value: f"the result of `{step.kind}`" for step in history for value in step.outputs}
    names |= {value: label for value in earlier if (label := tape.label(value))}

    def patch(value: str, compute: Callable[..., Tensor], *arguments: Any) -> Callable[[], dict[str, Tensor]]:
        return lambda: {value: compute(*arguments)}

    if random := [step for step in history if tape.is_random(step)]:
        fix = "dropout is active before it. Call model.eval(), and pass training=self.training to F.dropout"
        yield Guess("training_mode", fix, lambda: tape.without(goal, history, random))
    steps = [step for step in history if step.inputs and step.outputs and step.outputs[0] in tape.values]
    roots = {step.outputs[0] for step in steps if step.kind in _ROOT_NAMES}
    for step in steps:
        result, x = step.outputs[0], tape.values[step.inputs[0]]
        for cause, fix, compute in chain(
            spatial_options(tape, step, original, wanted),
            attention_options(tape, step, original),
            masked_mean_options(tape, step, original),
            bucket_options(tape, step, original),
            stft_options(tape, step),
            sibling_options(tape, step),
        ):
            yield Guess(cause, fix, patch(result, compute))
        if step.kind in _CLIP_NAMES | _RECTIFIER_NAMES:
            for code, clip in clips_in(ops, step.inputs[0] in roots).items():
                yield Guess("clip", f"the `{step.kind}` before it should be {code}", patch(result, clip, x))
        if step.kind in _CLIP_NAMES:
            yield Guess("clip", f"TensorFlow has no `{step.kind}` before it. Remove that", patch(result, x.clone))
        if step.kind in _ACTIVATION_NAMES:
            for name, function in activations.items():
                fix = f"the `{step.kind}` before it should be {name}"
                yield Guess("activation", fix, patch(result, function, x))
            yield Guess("activation", f"TensorFlow has no `{step.kind}` before it. Remove that", patch(result, x.clone))
    for value in floats:
        for code, clip in clips_in(ops, value in roots).items():
            fix = f"TensorFlow clips {names.get(value, 'a value before it')}. Add {code} there"
            yield Guess("clip", fix, patch(value, clip, tape.values[value]))
    for value in floats:
        x = tape.values[value]
        if tape.label(value) == INPUT and not original.agreed_before:
            yield from _reversed_channels(value, x)
            yield from _other_range(goal, tape.values[goal], wanted)
            for recorded in (flow.value(name) for op in ops[:8] for name in op.outputs if name in flow.shapes):
                for processed in islice(arrangements(recorded, x.shape, True), 2):
                    yield from _other_range(value, x, processed)
        if x.ndim == 2 and x.shape[0] == x.shape[1] and value not in names:
            yield Guess("layout", "a square weight that is used before it is transposed", partial(dict, {value: x.T}))
        # An activation may be written out by hand, as the tanh form of GELU often is.
        alike = [n for n in floats[:_NEARBY] if tape.order[n] > tape.order[value] and tape.values[n].shape == x.shape]
        by_hand = alike if tape.label(value) else []
        for name, function in (theirs if original.agreed_before else activations).items():
            fix = f"TensorFlow applies {name} after {names.get(value, 'the previous layer')}"
            yield Guess("activation", f"{fix}. Add it", patch(value, function, x))
            for later in by_hand:
                yield Guess("activation", f"{fix}, and torch something else. Use that", patch(later, function, x))
    yield from _wiring_guesses(tape, floats[:_NEARBY], history, names, ops)
    yield from _axis_guesses(tape, floats[:_NEARBY], steps, names)
    # These come last, since a cause above says more about the same change.
    for step in steps:
        for cause, fix, compute in constant_options(tape, step, ops):
            yield Guess(cause, fix, patch(step.outputs[0], compute))
    for value in floats[:_NEARBY]:
        for cause, fix, compute in missing_arithmetic(tape.values[value], names.get(value, "a value before it"), ops):
            yield Guess(cause, fix, patch(value, compute))


def _reversed_channels(value: str, x: Tensor) -> Iterator[Guess]:
    reversed_channels = "TensorFlow's first layer sees the input's channels in reverse order (RGB against BGR)"
    for axis in [axis for axis in (1, -1) if x.ndim > 1 and x.shape[axis] > 1]:
        yield Guess("input", f"{reversed_channels}. Flip them", partial(dict, {value: x.flip(axis)}))


def _other_range(value: str, actual: Tensor, wanted: Tensor) -> Iterator[Guess]:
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
        if flipped:
            fix += ", with the channels reversed"
        yield Guess("input", f"{fix}. Give both models the same preprocessing", partial(dict, {value: fitted}))


def _listed(values: Tensor) -> str:
    """With enough digits that the numbers, typed as they stand, remove the error."""
    texts = [f"{value:.7g}" if abs(value) > 1e-7 else "0" for value in values.tolist()]
    return (
        texts[0]
        if torch.allclose(values, values[0], rtol=3e-7, atol=1e-7)
        else f"[{', '.join(texts[:6])}{', …' * (len(texts) > 6)}]"
    )


def _axis_guesses(tape: Tape, nearby: list[str], steps: list[TorchOp], names: dict[str, str]) -> Iterator[Guess]:
    for step in (step for step in steps if step.kind in ("permute", "transpose", "movedim", "swapaxes")):
        x = tape.values[step.inputs[0]]
        for order in islice(permutations(range(x.ndim)), 24):
            fix = f"the `{step.kind}` before it should be x.permute{order}"
            yield Guess("layout", fix, partial(_permuted, step.outputs[0], x, order))
    for value in (value for value in nearby if tape.values[value].ndim > 2):
        x = tape.values[value]
        first, last = (0, x.ndim - 1, *range(1, x.ndim - 1)), (0, *range(2, x.ndim), 1)
        for order in dict.fromkeys((first, last)):
            fix = f"the axes of {names.get(value, 'a value before it')} need another order. Add x.permute{order} there"
            yield Guess("layout", fix, partial(_permuted, value, x, order))


def _permuted(value: str, x: Tensor, order: tuple[int, ...]) -> dict[str, Tensor]:
    return {value: x.permute(order)}


def _wiring_guesses(
    tape: Tape, nearby: list[str], history: list[TorchOp], names: dict[str, str], ops: list[DataOp]
) -> Iterator[Guess]:
    merges = dict.fromkeys(_MERGES[op.kind] for op in ops if op.kind in _MERGES and len(op.inputs) == 2)
    for value in nearby:
        x, here = tape.values[value], names.get(value, "its input")
        alike = [
            n
            for n in reversed(tape.values)
            if n != value and (tape.values[n].shape, tape.values[n].dtype) == (x.shape, x.dtype)
        ]
        for other in alike[: 2 * _NEARBY]:
            z, there = tape.values[other], tape.describe(other)
            yield Guess("wiring", f"TensorFlow takes {there} where torch takes {here}", partial(dict, {value: z}))
            fix = f"a skip connection is missing: TensorFlow adds {there} to {here}"
            yield Guess("wiring", fix, partial(_merged, value, torch.add, x, z))
            for merge in merges:
                fix = f"TensorFlow merges {here} with {there}. Add torch.{merge} of the two"
                yield Guess("wiring", fix, partial(_merged, value, getattr(torch, merge), x, z))
    for step in history:
        if step.kind in ("cat", "concat", "concatenate", "stack") and len(step.inputs) > 1:
            backwards = {a: tape.values[b] for a, b in zip(step.inputs, reversed(step.inputs), strict=True)}
            fix = f"the `{step.kind}` before it joins its tensors in the reverse of TensorFlow's order"
            yield Guess("wiring", fix, partial(_rerun, tape, step, backwards))


def _merged(value: str, merge: Callable[[Tensor, Tensor], Tensor], x: Tensor, z: Tensor) -> dict[str, Tensor]:
    return {value: merge(x, z)}


def _rerun(tape: Tape, step: TorchOp, changed: dict[str, Tensor]) -> dict[str, Tensor]:
    return {step.outputs[0]: tape.run(step, changed)[0]}
