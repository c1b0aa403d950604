"""The `computed` section of a mapping."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from tf2torch.checkpoint.computed import Computation
from tf2torch.common import specs
from tf2torch.common.specs import NUMBER, TEXT, ListOf, Malformed, Record, Value

COMPUTATION = Record(
    {
        "lora": ListOf(TEXT),
        "alpha": NUMBER,
        "weight_norm": TEXT,
        "axis": specs.INTEGER,
        "spectral_norm": TEXT,
        "vector": specs.choice("side", ["outputs", "inputs"]),
        "iterations": specs.SIZE,
        "scale": NUMBER,
        "add": NUMBER,
    },
    help={
        "lora": "The factors A and B. The weight becomes weight + alpha / rank * A @ B.",
        "weight_norm": "The gains g. The weight becomes g * weight / norm(weight).",
        "axis": "The axis that has a gain for each index. By default the last.",
        "spectral_norm": "The vector u. The weight is divided by its largest singular value, as estimated from u.",
        "vector": "Whether u has a number for each output (the last axis, by default) or for each input.",
        "iterations": "Of the power method. By default 1.",
        "scale": "Then multiply by this number.",
        "add": "Then add this number.",
    },
)
_OPTIONS = {"alpha": "lora", "axis": "weight_norm", "vector": "spectral_norm", "iterations": "spectral_norm"}
_MAX_ITERATIONS = 1000


def read_computation(path: str, value: Value) -> Computation:
    given = COMPUTATION.read(value, path)
    kinds = [kind for kind in ("lora", "weight_norm", "spectral_norm") if kind in given]
    mistakes = [
        f"`{option}` needs `{kind}`." for option, kind in _OPTIONS.items() if option in given and kind not in given
    ]
    if len(kinds) > 1:
        mistakes.append(f"a weight takes `{kinds[0]}` or `{kinds[1]}`, not both.")
    if "lora" in given and (len(given["lora"]) != 2 or "alpha" not in given):
        mistakes.append("`lora` takes the two factors and needs their `alpha`, as in {lora: [a, b], alpha: 8}.")
    if given.get("iterations", 1) > _MAX_ITERATIONS:
        mistakes.append(f"`iterations` is over the limit of {_MAX_ITERATIONS}.")
    if mistakes:
        raise Malformed((value.line, mistakes[0]))
    return Computation(path, **{**given, "lora": tuple(given.get("lora", ()))})


def as_section(computations: Iterable[Computation]) -> dict[str, dict[str, Any]]:
    """As a file spells them, without what is the default."""
    return {
        how.weight: {key: value for key, value in asdict(how).items() if value != getattr(Computation(how.weight), key)}
        for how in computations
    }
