"""Normalisations whose formula is not the one that torch's module has."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

from torch import Tensor, nn

from tf2torch.graph.dataflow import DataOp
from tf2torch.verification.causes import Guess, epsilons_to_try
from tf2torch.verification.report import Cause

_Formula = Callable[[Tensor, Tensor, Tensor, float], Tensor]  # of x, its mean, its variance and epsilon
_FORMULAS: list[tuple[Cause, str, str, _Formula]] = [
    ("epsilon", "adds epsilon outside the root", "(x - mean) / (var.sqrt() + {})",
     lambda x, mean, var, eps: (x - mean) / (var.sqrt() + eps)),
    ("normalization", "divides by the deviation and does not centre, as with rms_scaling", "x / (var + {}).sqrt()",
     lambda x, mean, var, eps: x / (var + eps).sqrt()),
    ("normalization", "is an RMS norm", "x / (var + mean**2 + {}).sqrt()",
     lambda x, mean, var, eps: x / (var + mean**2 + eps).sqrt()),
    ("normalization", "subtracts the mean", "(x - mean) / (var + {}).sqrt()",
     lambda x, mean, var, eps: (x - mean) / (var + eps).sqrt()),
]  # fmt: skip


def formula_guesses(module: nn.Module, ops: list[DataOp], rank: int) -> Iterator[Guess]:
    if isinstance(module, nn.LayerNorm | nn.RMSNorm):
        axes, trailing = tuple(range(-len(module.normalized_shape), 0)), 0
    elif isinstance(module, nn.InstanceNorm1d | nn.InstanceNorm2d | nn.InstanceNorm3d):
        axes, trailing = tuple(range(2, rank)), rank - 2
    else:
        return
    affine = " * weight + bias" if getattr(module, "bias", None) is not None else " * weight"
    moments = f"var, mean = torch.var_mean(x, {axes}, correction=0, keepdim=True)"
    for (cause, what, code, formula), epsilon in product(_FORMULAS, epsilons_to_try(ops)):
        fix = f"TensorFlow's norm {what}. Write {code.format(epsilon)}{affine}, with {moments}"
        yield Guess(cause, fix, partial(_normalise, module, formula, epsilon, axes, trailing))


def _normalise(module: Any, formula: _Formula, epsilon: float, axes: tuple[int, ...], trailing: int, x: Tensor) -> Any:
    result = formula(x, x.mean(axes, keepdim=True), x.var(axes, correction=0, keepdim=True), epsilon)
    along_channels = (..., *[None] * trailing)
    result = result * module.weight[along_channels]
    return result if getattr(module, "bias", None) is None else result + module.bias[along_channels]
