"""Turn a TensorFlow value into torch's, as one link of an interface says."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import torch
from einops import EinopsError
from einops.layers.torch import Rearrange
from torch import Tensor

from tf2torch.common.boxes import Shape
from tf2torch.common.errors import Tf2TorchError
from tf2torch.common.text import did_you_mean
from tf2torch.plan.interface import (
    CHANNELS_AFTER_TIME,
    CHANNELS_FIRST,
    RESHAPED,
    REVERSED,
    SAME,
    TIME_FIRST,
    Interface,
    Link,
)
from tf2torch.replay.flow import Flow
from tf2torch.replay.units import pick

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda x: x.softmax(-1),
    "log_softmax": lambda x: x.log_softmax(-1),
    "sigmoid": Tensor.sigmoid,
}


def converted(value: Tensor, link: Link) -> Tensor:
    """TensorFlow's value, with torch's channels, range and axes."""
    try:
        return arranged(_with_torch_values(value, link), link.layout)
    except (EinopsError, LookupError, RuntimeError) as error:
        reason = str(error).strip().splitlines()[-1].strip()
        if isinstance(error, KeyError):  # einops has no recipe for this rank
            reason = "The pattern has another number of axes."
        raise Tf2TorchError(
            f"{link.where or 'The interface'}: {link.as_yaml()} does not fit TensorFlow's value of shape "
            f"{tuple(value.shape)}. {reason}"
        ) from None


def _with_torch_values(value: Tensor, link: Link) -> Tensor:
    if link.channels == REVERSED:
        value = value.flip(-1)
    elif link.channels is not None:
        picked = pick(value, list(map(int, link.channels)))
        if picked is None:
            raise IndexError(f"It has no channel {max(link.channels)}.")
        value = picked
        if link.omits == "softmax":  # a softmax over fewer classes shares out the whole among those
            value = value / value.sum(-1, keepdim=True)
        elif link.omits == "log_softmax":
            value = value.log_softmax(-1)
    if link.scale or link.offset:
        scale, offset = (
            torch.tensor(numbers, dtype=torch.float64, device=value.device).squeeze()
            for numbers in (link.scale or (1,), link.offset or (0,))
        )
        value = (value.double() * scale + offset).to(value.dtype if value.is_floating_point() else torch.float32)
    return _ACTIVATIONS[link.adds](value) if link.adds else value


def arranged(value: Tensor, layout: str | None) -> Tensor:
    if layout is None or layout in (SAME, RESHAPED):
        return value
    if layout == TIME_FIRST:
        return value.transpose(0, 1)
    if layout in (CHANNELS_FIRST, CHANNELS_AFTER_TIME):
        return value.movedim(-1, 1 if layout == CHANNELS_FIRST else 2)
    rearranged: Tensor = Rearrange(layout)(value)  # the function would import every framework that it finds
    return rearranged


def without_unit_axes(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def expected_output(recorded: Tensor, link: Link, shape: Shape) -> Tensor:
    """What torch's output should be. It has that output's shape if only axes of size 1 differ."""
    expected = converted(recorded, link)
    return expected.reshape(shape) if _fits(expected, link, shape) else expected


def _fits(value: Tensor, link: Link, shape: Shape) -> bool:
    if link.layout == RESHAPED:
        return value.numel() == math.prod(shape)
    return without_unit_axes(value.shape) == without_unit_axes(shape)


def finished_output(recorded: Tensor, link: Link, actual: Tensor) -> Tensor:
    """Torch's output, after any activation that it omits. That runs along TensorFlow's last axis."""
    if not link.omits or not actual.is_floating_point():
        return actual
    shape = converted(recorded, replace(link, layout=SAME)).shape
    places = arranged(torch.arange(shape.numel(), device=actual.device).view(shape), link.layout)
    if not _fits(places, link, actual.shape):
        return actual
    restored = actual.new_empty(actual.numel())
    restored[places.flatten()] = actual.flatten()
    return arranged(_ACTIVATIONS[link.omits](restored.view(shape)), link.layout).reshape(actual.shape)


def checked_interface(declared: Interface, flow: Flow) -> Interface:
    """The declarations, with each inner tensor under the trace's own name. Raises if one names nothing."""
    graph = flow.trace.graph
    return Interface(
        {name: _checked(name, link, "input", graph.inputs, flow) for name, link in declared.inputs.items()},
        {name: _checked(name, link, "output", graph.outputs, flow) for name, link in declared.outputs.items()},
    )


def _checked(name: str, link: Link, side: str, known: Mapping[str, str], flow: Flow) -> Link:
    if link.tensor is None:
        if name not in known:
            raise Tf2TorchError(f"{link.where}: TensorFlow has no {side} `{name}`. {did_you_mean(name, list(known))}")
        return link
    for tensor in (link.tensor, f"{link.tensor}:0"):
        if tensor in flow.shapes:
            return replace(link, tensor=tensor)
    recorded = [tensor for tensor in flow.producer if tensor in flow.shapes]
    named = [tensor for tensor in recorded if link.tensor in tensor]
    hint = f"Did you mean `{named[-1]}`?" if named else did_you_mean(link.tensor, recorded)
    raise Tf2TorchError(f"{link.where}: the recorded graph has no tensor `{link.tensor}`. {hint}")
