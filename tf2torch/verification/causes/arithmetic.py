"""Plain arithmetic between layers: another number, another reduction, another way to merge two tensors."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tf2torch.frontends.torch.recorder import TorchOp
from tf2torch.graph.dataflow import DataOp
from tf2torch.verification.causes import Options, shortest
from tf2torch.verification.report import Cause
from tf2torch.verification.tape import Tape

_MAX_CONSTANTS = 6
_OPERATORS: dict[str, tuple[str, Callable[[Tensor, float], Tensor]]] = {
    "Mul": ("*", torch.mul),
    "RealDiv": ("/", torch.div),
    "AddV2": ("+", torch.add),
    "Sub": ("-", torch.sub),
}
# The functions of one family take the same arguments.
_FAMILIES: list[tuple[Cause, Any, tuple[str, ...]]] = [
    ("pooling", torch, ("mean", "sum", "amax", "amin")),
    *(("pooling", functional, (f"adaptive_avg_pool{n}d", f"adaptive_max_pool{n}d")) for n in (1, 2, 3)),
    ("wiring", torch, ("add", "sub", "mul", "div", "maximum", "minimum")),
]


def sibling_options(tape: Tape, step: TorchOp) -> Options:
    """The op's arguments, given to each other function of its family."""
    for cause, library, names in _FAMILIES:
        if step.kind not in names or (cause == "wiring" and len(step.inputs) < 2):
            continue
        args, kwargs = tape.arguments_of(step)
        for name in (name for name in names if name != step.kind):
            fix = f"the `{step.kind}` before it should be `{name}`"
            yield cause, fix, partial(getattr(library, name), *args, **kwargs)


def constant_options(tape: Tape, step: TorchOp, ops: list[DataOp]) -> Options:
    """The op with one of its numbers replaced by one of TensorFlow's."""
    args, kwargs = step.arguments
    numbers = (int, float) if step.kind in ("add", "sub", "mul", "div", "pow") else (float,)
    constants = [constant for _, constant in _constants(ops)]
    if step.kind in ("mul", "div"):
        constants += [float(f"{1 / constant:.8g}") for constant in constants if constant]
    if step.kind in ("add", "sub"):
        constants += [-constant for constant in constants]

    def run(place: int | str, constant: float) -> Tensor:
        args, kwargs = tape.arguments_of(step)
        if isinstance(place, int):
            args[place] = constant
        else:
            kwargs[place] = constant
        result: Tensor = step.function(*args, **kwargs)
        return result

    for place, own in (*enumerate(args), *kwargs.items()):
        if type(own) in numbers:
            for constant in dict.fromkeys(constants):
                fix = f"the `{step.kind}` before it uses {own:g}. Write {constant} there"
                yield "constant", fix, partial(run, place, constant)


def missing_arithmetic(x: Tensor, name: str, ops: list[DataOp]) -> Options:
    for kind, constant in _constants(ops):
        if kind in _OPERATORS:
            sign, function = _OPERATORS[kind]
            fix = f"TensorFlow computes x {sign} {constant} from {name}. Add that"
            yield "constant", fix, partial(function, x, constant)


def _constants(ops: list[DataOp]) -> list[tuple[str, float]]:
    found = dict.fromkeys((op.kind, shortest(c[0])) for op in ops for c in op.constants if len(c) == 1)
    return list(found)[:_MAX_CONSTANTS]
