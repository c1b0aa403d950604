"""Known causes of a mismatch. Each is a change that can be tried; it is named only if it removes the error."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from tf2torch.graph.dataflow import DataOp
from tf2torch.verification.report import Cause

_USUAL_EPSILONS = (1e-3, 1e-5, 1.001e-5, 1e-6, 1e-7, 1e-8, 1e-12, 1e-4)


@dataclass(frozen=True)
class Guess:
    cause: Cause
    fix: str
    attempt: Callable[..., Any]  # for a layer: a changed module; between layers: gives the changed values


def numbers_in(ops: Iterable[DataOp], setting: str) -> list[float]:
    """A setting's values in TensorFlow's ops, and their scalar constants, which is what an unfused op keeps."""
    found = []
    for op in ops:
        found += [op.settings[setting]] if isinstance(op.settings.get(setting), float) else []
        found += [constant[0] for constant in op.constants if len(constant) == 1]
    return list(dict.fromkeys(float(f"{number:.6g}") for number in found))


def epsilons_to_try(ops: Iterable[DataOp]) -> list[float]:
    return list(
        dict.fromkeys([*(number for number in numbers_in(ops, "epsilon") if 0 < number < 0.5), *_USUAL_EPSILONS])
    )
