"""What convolutions and pools share: the channels' place, and padding."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tf2torch.codegen.builder import Builder
from tf2torch.codegen.values import Value

WINDOW = "kernel_size strides padding dilation_rate data_format activation use_bias"


def channels_first(b: Builder) -> Value:
    return b.channels_first(0, -1 if b.node.attrs.get("data_format", "channels_last") == "channels_last" else 1)


def compact(sizes: Any) -> Any:
    """One number for a tuple of equal ones."""
    return (sizes[0] if len(set(sizes)) == 1 else tuple(sizes)) if isinstance(sizes, tuple | list) else sizes


def even_padding(x: Value, window: Sequence[int], settings: Mapping[str, Any]) -> tuple[int, ...] | None:
    """Torch's `padding`, or None where the two sides differ, or depend on a size that is free."""
    if settings["padding"] == "valid":
        return (0,) * len(window)
    if settings["padding"] != "same" or x.torch_shape is None:
        return None
    gaps, amounts = settings.get("dilation_rate", (1,) * len(window)), []
    for size, length, step, gap in zip(x.torch_shape[2:], window, settings["strides"], gaps, strict=True):
        if size is None and step > 1 and length > 1:
            return None
        total = max((length - 1) * gap - ((size or 1) - 1) % step, 0)
        if total % 2:
            return None
        amounts.append(total // 2)
    return tuple(amounts)
