"""Layers that move, repeat, pad or pool numbers, and have no weights."""

from collections.abc import Iterator
from dataclasses import replace
from math import prod

from tf2torch.graph.core import Layer
from tf2torch.graph.patterns.matching import Matcher, layer
from tf2torch.graph.patterns.values import TRIALS


def global_pooling(ops: Matcher, tensor: str) -> Iterator[Layer]:
    if found := ops.first("Mean(x, axes) | Max(x, axes)", tensor):
        rank = ops.rank(found["x"])
        kind = f"Global{'Average' if ops.kind(tensor) == 'Mean' else 'Max'}Pooling{rank - 2}D"
        keepdims = ops.node(tensor).attrs.get("keep_dims", False)
        for data_format, spatial in _layouts(rank):
            if ops.axes(found["axes"], rank) == spatial:
                yield layer(kind, [found["x"]], data_format=data_format, keepdims=keepdims)


def zero_padding(ops: Matcher, tensor: str) -> Iterator[Layer]:
    found = ops.first("Pad(x, pads) | Pad(x, pads, 0)", tensor)
    if found and (sides := ops.integers(found["pads"])):
        pairs = [sides[at : at + 2] for at in range(0, len(sides), 2)]
        for data_format, spatial in _layouts(len(pairs)):
            padding = [pairs[axis] for axis in spatial]
            if sum(map(sum, padding)) == sum(sides):
                settings = {"padding": padding if len(padding) > 1 else padding[0], "data_format": data_format}
                yield layer(f"ZeroPadding{len(spatial)}D", [found["x"]], **settings)  # type: ignore[arg-type]


def reshape(ops: Matcher, tensor: str) -> Iterator[Layer]:
    """A Reshape that leaves the batch alone."""
    found = ops.first("Reshape(x, _)", tensor)
    if not found or not ops.rank(found["x"]):
        return
    before = [ops.shape(found["x"], trial) for trial in TRIALS]
    after = [ops.reshaped(tensor, trial, prod(shape)) for trial, shape in enumerate(before)]
    if any(len(new) < 2 or new[0] != old[0] for old, new in zip(before, after, strict=True)):
        return
    target = [sizes[0] if len(set(sizes)) == 1 else -1 for sizes in zip(*after, strict=True)][1:]
    if len(target) == 1:
        yield layer("Flatten", [found["x"]], data_format="channels_last")
    elif target.count(-1) <= 1:
        yield layer("Reshape", [found["x"]], target_shape=target)


def resizing(ops: Matcher, tensor: str) -> Iterator[Layer]:
    found = ops.first("ResizeNearestNeighbor(x, size) | (smooth := ResizeBilinear(x, size))", tensor)
    attrs = ops.node(tensor).attrs
    if not found or attrs.get("align_corners") or ("smooth" in found and not attrs.get("half_pixel_centers")):
        return
    factors = set()
    for trial in TRIALS:
        old, new = ops.shape(found["x"], trial)[1:3], ops.integers(found["size"], trial)
        if not new or len(old) != 2 or 0 in old:
            return
        factors.add((divmod(new[0], old[0]), divmod(new[1], old[1])))
    (height, spare_rows), (width, spare_columns) = factors.pop()
    if not (factors or spare_rows or spare_columns):
        interpolation = "bilinear" if "smooth" in found else "nearest"
        yield layer(
            "UpSampling2D", [found["x"]], size=[height, width], data_format="channels_last", interpolation=interpolation
        )


def channels_first_upsampling(ops: Matcher, tensor: str) -> Iterator[Layer]:
    if y := ops.before_channels_first(tensor):
        for inner in (*resizing(ops, y), *repeating(ops, y)):
            if inner.attrs.get("data_format") == "channels_last" and (x := ops.before_channels_last(inner.inputs[0])):
                yield replace(inner, inputs=[x], attrs={**inner.attrs, "data_format": "channels_first"})


def repeating(ops: Matcher, tensor: str) -> Iterator[Layer]:
    """Upsampling that repeats the entries of one axis after another."""
    factors: dict[int, int] = {}
    while (step := _repeat(ops, tensor)) and step[1] not in factors:
        tensor, axis, factor = step
        factors[axis] = factor
    for data_format, spatial in _layouts(ops.rank(tensor) if factors else 0):
        if factors.keys() <= set(spatial):
            size = [factors.get(axis, 1) for axis in spatial]
            if len(size) == 1:
                yield layer("UpSampling1D", [tensor], size=size[0])
            elif len(size) == 2:
                yield layer("UpSampling2D", [tensor], size=size, data_format=data_format, interpolation="nearest")
            else:
                yield layer("UpSampling3D", [tensor], size=size, data_format=data_format)


def _repeat(ops: Matcher, tensor: str) -> tuple[str, int, int] | None:
    """The tensor that is repeated, along which axis, and how often."""
    if found := ops.first("Reshape(Tile(ExpandDims(x, axis), times), _)", tensor):
        x, times = found["x"], ops.integers(found["times"]) or []
        for after in ops.axes(found["axis"], len(times)):
            n, axis = times[after], after - 1
            if after and n == prod(times) and ops.reshapes(tensor, x, lambda s: [*s[:axis], s[axis] * n, *s[after:]]):  # noqa: B023
                return x, axis, n
    node = ops.node(tensor)
    if node.kind == "ConcatV2" and len(node.inputs) > 2 and (found := ops.first("Split(axis, x)", node.inputs[0])):
        x, parts = found["x"], ops.node(node.inputs[0]).outputs
        axes, n = ops.axes(found["axis"], ops.rank(x)), (len(node.inputs) - 1) // len(parts)
        is_each_repeated = node.inputs[:-1] == [part for part in parts for _ in range(n)]
        if axes and axes == ops.axes(node.inputs[-1], ops.rank(x)) and is_each_repeated:
            return (x, axes[0], n) if (ops.sizes(x) or ())[axes[0]] == len(parts) else None
    return None


def _layouts(rank: int) -> Iterator[tuple[str, list[int]]]:
    """The spatial axes for each data format. The last axis of a sequence is taken for its channels."""
    if 3 <= rank <= 5:
        yield "channels_last", list(range(1, rank - 1))
    if 4 <= rank <= 5:
        yield "channels_first", list(range(2, rank))
