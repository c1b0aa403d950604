"""Search for a declaration under which a failed port may be right. It is only offered, and never makes a pass."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, permutations
from typing import NamedTuple

import torch
from torch import Tensor

from tf2torch.common.errors import NoFeedError
from tf2torch.plan.interface import ACTIVATIONS, CHANNELS_FIRST, RESHAPED, REVERSED, SAME, Interface, Link
from tf2torch.replay.call import Call
from tf2torch.replay.links import expected_output, finished_output
from tf2torch.replay.measure import relative_error, tensors_in
from tf2torch.replay.outputs import OutputPair, last_of_each_shape
from tf2torch.replay.patched_run import Patch, PatchedRun, run_patched
from tf2torch.verification.layers import CheckedRun

_ALIKE = 1e-4
_FITS = 1e-5


class _Affine(NamedTuple):
    """x * scale + offset, after any reversal of the channels."""

    scale: Tensor
    offset: Tensor
    is_reversed: bool = False


def propose(
    checked: CheckedRun, declared: Interface, verify: Callable[[Interface], tuple[bool, CheckedRun]]
) -> Interface | None:
    """The declarations with what removes the faults at the model's two ends, if `verify` finds that they do."""
    if (fitted := _with_fitted_ends(checked, declared)) and verify(fitted)[0]:
        return fitted
    for turned in _with_channels_first(checked.run, declared) if checked.with_status("mismatch") else ():
        with suppress(NoFeedError):
            agrees, again = verify(turned)
            if agrees:
                return turned
            if (fitted := _with_fitted_ends(again, turned)) and verify(fitted)[0]:
                return fitted
    return None


def _with_channels_first(run: PatchedRun, declared: Interface) -> Iterator[Interface]:
    """With as many steps as channels, an input that the model takes channels first also runs in other layouts."""
    flow, turned = run.subject.flow, {}
    for name, link in run.feed.interface.inputs.items():
        stated = declared.inputs.get(name, Link())
        shape = () if link.absent else flow.shapes[link.tensor or flow.trace.graph.inputs[name]]
        if len(shape) == 3 and shape[1] == shape[2] and link.layout != CHANNELS_FIRST and not stated.layout:
            turned[name] = replace(stated, layout=CHANNELS_FIRST)
    for names in dict.fromkeys([tuple(turned), *((name,) for name in turned)]) if turned else ():
        yield declared.updated(Interface({name: turned[name] for name in names}, {}))


def _with_fitted_ends(checked: CheckedRun, declared: Interface) -> Interface | None:
    run = checked.run
    faults = [checked.findings[unit] for unit in checked.with_status("mismatch")]
    links = run.feed.interface.inputs.items()
    if not run.is_complete or any(finding.place != "input" for finding in faults):
        return None
    inputs, outputs = {}, {}
    for name, link in links:
        if faults and not link.absent and (found := _input_link(run, name, link)):
            inputs[name] = replace(
                declared.inputs.get(name, Link()),
                tensor=link.tensor,
                channels=found.channels,
                scale=found.scale,
                offset=found.offset,
            )
    for pair, finding in checked.outputs.items():
        if finding.status == "mismatch":
            if (found := _output_link(run, pair, declared.outputs.get(pair.source, Link()))) is None:
                return None
            outputs[pair.source] = found
    return declared.updated(Interface(inputs, outputs)) if inputs or outputs else None


def _input_link(run: PatchedRun, name: str, link: Link) -> Link | None:
    """Do to the input what TensorFlow does before its first layer, and undo what the torch model does there."""
    flow = run.subject.flow
    start = link.tensor or flow.trace.graph.inputs[name]
    given = flow.value(start)
    if given.ndim < 2 or given.is_complex() or isinstance(link.channels, tuple):
        return None
    alike = [value for value in flow.downstream([start], run.feed.ignored) if flow.shapes.get(value) == given.shape]
    theirs = next(filter(None, (_fit(given, flow.value(value)) for value in reversed(alike))), None)
    if theirs is None:
        return None
    scale, offset, is_reversed = theirs
    if ours := _own_preprocessing(run, link):
        scale, offset = scale / ours.scale, (offset - ours.offset) / ours.scale
        if ours.is_reversed:
            scale, offset, is_reversed = scale.flip(0), offset.flip(0), not is_reversed
    if not (scale.isfinite().all() and offset.isfinite().all()):
        return None
    found = Link(channels=REVERSED if is_reversed else None, scale=_numbers(scale, 1), offset=_numbers(offset, 0))
    return None if (found.channels, found.scale, found.offset) == (link.channels, link.scale, link.offset) else found


def _own_preprocessing(run: PatchedRun, link: Link) -> _Affine | None:
    seen: list[Tensor] = []

    def stop_at_first_layer(call: Call) -> Patch:
        seen.append(call.input)
        return Patch(None)

    run_patched(run.subject, run.feed, stop_at_first_layer)
    fed = run.feed.values[str(link.to)]
    if not seen or seen[0].shape != fed.shape or link.layout not in (SAME, CHANNELS_FIRST):
        return None
    axis = 1 if link.layout == CHANNELS_FIRST else -1
    return _fit(fed.movedim(axis, -1), seen[0].movedim(axis, -1))


def _fit(before: Tensor, after: Tensor) -> _Affine | None:
    """One line for all channels if that fits, and else one for each."""
    if after.is_complex():
        return None
    for channels in dict.fromkeys((1, before.shape[-1])):
        for is_reversed in (False, True):
            x, y = (t.double().reshape(-1, channels) for t in (before.flip(-1) if is_reversed else before, after))
            if len(x) < 3:  # a line fits any two points
                continue
            scale = ((x - x.mean(0)) * (y - y.mean(0))).mean(0) / x.var(0, correction=0)
            offset = y.mean(0) - scale * x.mean(0)
            if (error := relative_error(x * scale + offset, y)) < _FITS:
                # The numbers are for people to read, so they get no more digits than the fit needs.
                shorter = ((_rounded(scale, digits), _rounded(offset, digits)) for digits in range(1, 10))
                close = (line for line in shorter if relative_error(x * line[0] + line[1], y) <= 1.5 * error + 1e-9)
                return _Affine(*next(close, (scale, offset)), is_reversed)
    return None


def _rounded(values: Tensor, digits: int) -> Tensor:
    rounded = values.new_tensor([float(f"{value:.{digits}g}") for value in values.tolist()])
    return torch.where(rounded.abs() < 10.0**-digits / 100, 0, rounded)


def _numbers(values: Tensor, neutral: float) -> tuple[float, ...] | None:
    numbers = tuple(float(f"{value:.9g}") for value in values.tolist())
    if len(set(numbers)) > 1:
        return numbers
    return None if numbers[0] == neutral else numbers[:1]


def _output_link(run: PatchedRun, pair: OutputPair, declared: Link) -> Link | None:
    assert pair.link is not None
    flow, actual = run.subject.flow, dict(tensors_in(run.output))[pair.name]
    endings = [declared]
    if actual.is_floating_point() and not (declared.omits or declared.adds):
        endings += [replace(declared, omits=name) for name in ACTIVATIONS]
        endings += [replace(declared, adds=name) for name in ACTIVATIONS]
    # The torch model may end before pooling or an argmax. An earlier value of the same shape would excuse a fault.
    for value in dict.fromkeys([pair.value, *last_of_each_shape(flow, [pair.value])]):
        recorded = flow.value(value)
        if pair.link.channels is None and recorded.numel() != actual.numel():
            continue
        is_paired = value == pair.value
        if pair.link.channels is not None and not is_paired:
            break
        usual = [pair.link.layout] if is_paired else [SAME, CHANNELS_FIRST][: 1 + (recorded.ndim > 2)]
        patterns = sorted(_patterns(recorded.shape, actual.shape), key=lambda pattern: pattern.count("("))
        others = [*patterns, RESHAPED] if pair.link.channels is None else []
        for layout in chain(usual, others):
            for ending in endings if recorded.is_floating_point() else endings[:1]:
                link = replace(ending, layout=layout, channels=pair.link.channels)
                expected = expected_output(recorded, link, actual.shape)
                if relative_error(finished_output(recorded, link, actual), expected) < _ALIKE:
                    stated = ending.layout if layout in usual else layout
                    return replace(ending, layout=stated, tensor=declared.tensor if is_paired else value)
    return None


def _patterns(theirs: torch.Size, ours: torch.Size) -> Iterator[str]:
    """Each order of TensorFlow's axes that gives torch's shape, if need be by merging neighbours."""
    names = {1: "n", 2: "nc", 3: "ntc", 4: "nhwc", 5: "ndhwc"}.get(len(theirs), "")
    for order in permutations(range(len(names))):
        left, groups = list(order), []
        for size in ours:
            group: list[int] = []
            while left and (math.prod(theirs[axis] for axis in group) < size or (not group and theirs[left[0]] == 1)):
                group.append(left.pop(0))
            if math.prod(theirs[axis] for axis in group) != size:
                break
            text = " ".join(names[axis] for axis in group)
            groups.append(text if len(group) == 1 else f"({text})")
        else:
            if names and not left:
                yield f"{' '.join(names)} -> {' '.join(groups)}"
