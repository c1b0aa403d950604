"""A layer that a file states by an op, where its tensors' names do not show that they belong together."""

from __future__ import annotations

from dataclasses import dataclass, field

from tf2torch.checkpoint.tensor import Tensor
from tf2torch.common.errors import SourceError

LSTM_GATES = ("input", "forget", "cell", "output")  # in the order of TFLite, Keras and torch
GRU_GATES = ("update", "reset", "new")


@dataclass(eq=False)
class StatedLayer:
    name: str  # what a rule calls it: its kernel's path, or for a recurrent op a name of its own
    kernels: list[Tensor]
    biases: list[Tensor]  # which other layers may share
    zeros: list[Tensor] = field(default_factory=list)  # the op's own bias, where the real one is added after it
    is_recurrent: bool = False
    is_named: bool = True  # by its author; a converter numbers what it names in no useful order


def is_all_zeros(bias: Tensor) -> bool:
    """Converters give such a bias to a layer that has none."""
    try:
        return not bias.read().any()
    except SourceError:
        return False
