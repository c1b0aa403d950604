"""How a stored kernel differs from TensorFlow's, as `Tensor.layout` spells it.

Each letter is an axis: `O` and `I` are the outputs and inputs, and `D`, `H` and `W` the window. A small letter
runs backwards, as under Theano, whose convolution mirrors the kernel. A dot is a channel axis that is in place.
"""

UNKNOWN = "unknown"
_WINDOW = "DHWdhw"


def tensorflow_order(layout: str) -> tuple[int, ...]:
    """The stored axes, with the window first and the outputs last."""
    return tuple(sorted(range(len(layout)), key=lambda axis: (layout[axis] not in _WINDOW, layout[axis] == "O")))


def mirrored_axes(layout: str) -> tuple[int, ...]:
    return () if layout == UNKNOWN else tuple(axis for axis, letter in enumerate(layout) if letter.islower())
