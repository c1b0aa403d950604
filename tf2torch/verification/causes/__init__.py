"""Known causes of a mismatch. Each is a change that can be tried; it is named only if it removes the error."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tf2torch.graph.dataflow import DataOp
from tf2torch.replay.flow import Flow
from tf2torch.verification.report import Cause

_USUAL_EPSILONS = (1e-3, 1e-5, 1.001e-5, 1e-6, 1e-7, 1e-8, 1e-12, 1e-4)

Options = Iterator[tuple[Cause, str, Callable[[], Tensor]]]  # cause, fix, and one torch op's result after that fix


@dataclass(frozen=True)
class Guess:
    cause: Cause
    fix: str
    attempt: Callable[..., Any]  # for a layer: a changed module; between layers: gives the changed values
    prepare: Callable[[Tensor], Tensor] | None = None  # the part of a layer's fix that may as well stand before it
    layer: str = ""  # to blame, for a guess about the whole model


@dataclass(frozen=True)
class Original:
    """TensorFlow's side of a mismatch: its ops there, nearest first, and the flow that has their values."""

    ops: list[DataOp]
    flow: Flow
    agreed_before: bool = False  # on another call, so that a change to every value cannot be the fix

    def operand(self, op: DataOp, position: int) -> Tensor:
        """An op's input, whether it was recorded or is a constant. Raises LookupError if it is neither."""
        graph = self.flow.trace.graph
        name = graph.nodes[op.name].inputs[position]
        if name in self.flow.shapes:
            return self.flow.value(name)
        if (constant := graph.source_of(name).value) is None:
            raise LookupError(name)
        return torch.tensor(constant.read())


def numbers_in(ops: Iterable[DataOp], setting: str) -> list[float]:
    """A setting's values in TensorFlow's ops, and their scalar constants, which is what an unfused op keeps."""
    found = []
    for op in ops:
        found += [op.settings[setting]] if isinstance(op.settings.get(setting), float) else []
        found += [constant[0] for constant in op.constants if len(constant) == 1]
    return list(dict.fromkeys(float(f"{number:.6g}") for number in found))


def shortest(number: float) -> float:
    """The shortest decimal that stands for the same float32."""
    return float(str(np.float32(number)))


def windows(op: DataOp, rank: int, *settings: str) -> list[list[tuple[int, ...]]]:
    """The settings along each choice of `rank` spatial axes. TensorFlow's op may have axes that torch's lacks."""
    spatial = slice(2, None) if op.settings.get("data_format", "").startswith("NC") else slice(1, -1)
    choices = (combinations(op.settings.get(setting, [])[spatial], rank) for setting in settings)
    return [list(choice) for choice in zip(*choices, strict=False)]


def epsilons_to_try(ops: Iterable[DataOp]) -> list[float]:
    return list(
        dict.fromkeys([*(number for number in numbers_in(ops, "epsilon") if 0 < number < 0.5), *_USUAL_EPSILONS])
    )
