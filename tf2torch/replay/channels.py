"""Which of TensorFlow's channels each torch channel is, where the mapping flips, selects, splits or joins them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from tf2torch.checkpoint import Tensor
from tf2torch.common import boxes
from tf2torch.common.dtypes import Array
from tf2torch.plan.expr import Expr
from tf2torch.plan.layout import Concat, Take
from tf2torch.plan.origins import SOURCE_STEP, origins_of


@dataclass(frozen=True)
class ChannelGroup:
    """Torch channels that come from one TensorFlow layer."""

    paths: frozenset[str]
    positions: list[int]
    channels: list[int]


def output_parts(values: Sequence[Expr], axis: int, transposed: bool) -> list[ChannelGroup] | None:
    """None if the channels are simply TensorFlow's. `values` starts with the layer's main tensor."""
    main = values[0]
    if axis >= main.ndim or not (_picks(main) or _permutes_outputs(main, axis)):
        return None
    sources = list(dict.fromkeys(tensor for value in values for tensor in value.sources()))
    aligned = [main, *(value for value in values[1:] if value.shape == (main.shape[axis],))]
    origins = [_origins_along(value, axis if value is main else 0, sources) for value in aligned]
    groups: dict[tuple[int, ...], list[int]] = {}
    for position, numbers in enumerate(zip(*((origin // SOURCE_STEP).tolist() for origin in origins), strict=True)):
        groups.setdefault(numbers, []).append(position)
    everywhere = {tensor.path for tensor in sources} if len(groups) == 1 else set()
    parts = []
    for numbers, positions in groups.items():
        if numbers[0] < 0:
            continue  # padding, which TensorFlow does not have
        channels = _output_channels(origins[0][positions] % SOURCE_STEP, sources[numbers[0]], transposed)
        if channels is None:
            return None
        paths = everywhere | {sources[number].path for number in numbers if number >= 0}
        parts.append(ChannelGroup(frozenset(paths), positions, channels))
    return parts or None


def input_channels(weight: Expr) -> list[int] | None:
    """For a Linear or Conv weight: TensorFlow's input channel for each of torch's, unless they are the same."""
    sources = weight.sources()
    if weight.ndim < 2 or len(sources[0].shape) != weight.ndim or not prod(weight.shape):
        return None
    origins = _origins_along(weight, 1, sources)
    *_, inputs, outputs = sources[0].shape
    channels = origins // outputs % inputs
    if origins.min() < 0 or len(set((origins % outputs).tolist())) > 1 or len(set(channels.tolist())) < len(channels):
        return None
    return None if channels.tolist() == list(range(inputs)) else channels.tolist()


def _picks(value: Expr) -> bool:
    return isinstance(value, Take | Concat) or any(map(_picks, value.inputs()))


def _permutes_outputs(value: Expr, axis: int) -> bool:
    """Whether a dense layer or a norm keeps its outputs in another order, as before a reshape to channels first."""
    sources = value.sources()
    if len(sources) != 1 or not 0 < value.ndim == len(sources[0].shape) <= 2 or not prod(value.shape):
        return False
    origins, in_order = _origins_along(value, axis, sources).tolist(), list(range(sources[0].shape[-1]))
    return origins != in_order and sorted(origins) == in_order


def _output_channels(flat: Array, source: Tensor, transposed: bool) -> list[int] | None:
    shape = source.shape
    if transposed and len(shape) > 2:
        options = [flat // shape[-1] % shape[-2]]
    else:  # the outputs are the last axis, or the last few, as in depthwise and attention kernels
        options = [flat % prod(shape[-axes:]) for axes in range(1, max(len(shape), 2))]
    distinct = len(set(flat.tolist()))
    return next((option.tolist() for option in options if len(set(option.tolist())) == distinct), None)


def _origins_along(value: Expr, axis: int, sources: list[Tensor]) -> Array:
    box = boxes.with_axis(tuple((0, 1) for _ in value.shape), axis, 0, value.shape[axis])
    return origins_of(value, box, sources).reshape(-1)
