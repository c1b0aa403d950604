"""What convolutions and pools share: the channels' place, and padding."""

from __future__ import annotations

from collections.abc import Sequence

from tf2torch.codegen.builder import Builder
from tf2torch.codegen.syntax import call
from tf2torch.codegen.values import Size, Value
from tf2torch.graph import TensorType
from tf2torch.importers.keras.defaults import spatial_rank

Sides = list[tuple[int, int]]  # the zeros before and after each spatial axis


def image(b: Builder) -> Value:
    """The layer's input, with its channels first."""
    rank = (spatial_rank(b.node.kind) or 2) + 2
    x = b.real(0, rank)
    return b.channels_first(x, 1 if b.node.attrs.get("data_format") in ("channels_first", "NCHW", "NCDHW") else -1)


def same_padding(x: Value, window: Sequence[int], strides: Sequence[int], gaps: Sequence[int] = ()) -> Sides | None:
    """None where it depends on a size that is free."""
    sides = []
    for axis, (length, step) in enumerate(zip(window, strides, strict=True)):
        size = (x.torch_shape or ())[2 + axis]
        if size is None and step > 1 and length > 1:
            return None
        total = max((length - 1) * (gaps[axis] if gaps else 1) - ((size or 1) - 1) % step, 0)
        sides.append((total // 2, total - total // 2))
    return sides


def padded(b: Builder, x: Value, sides: Sequence[Sequence[Size]], **keywords: object) -> Value:
    """`sides` are those of torch's last axes."""
    amounts = [amount for pair in reversed(sides) for amount in pair]
    while amounts[-2:] == [0, 0]:
        del amounts[-2:]
    if not amounts:
        return x
    shape = None if x.shape is None else list(x.shape)
    for dim, (before, after) in enumerate(sides, -len(sides)):
        if shape is not None:
            size, added = shape[x.order[dim]], before + after
            shape[x.order[dim]] = size + added if size is not None and isinstance(added, int) else None
    like = TensorType(x.dtype, None if shape is None else tuple(shape))
    return b.let(call("F.pad", x, tuple(amounts), **keywords), like, x.permuted)
