"""What the `interface:` section of a mapping may say."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tf2torch.common import specs
from tf2torch.common.specs import COUNT, NUMBER, TEXT, DictOf, Either, Later, ListOf, Malformed, Record, Spec, Value
from tf2torch.plan.interface import ABSENT, ACTIVATIONS, LAYOUTS, RESHAPED, REVERSED, Interface, Link


def _layout(given: str) -> str:
    if given not in (*LAYOUTS, RESHAPED) and given.count("->") != 1:
        fix = f'Choose from {", ".join(LAYOUTS)}, or write a pattern such as "n h w c -> n c w h".'
        raise specs.Invalid(f"unknown layout `{given}`. {fix}")
    return given


_SHARED: dict[str, Spec] = {
    "to": TEXT,
    "tensor": TEXT,
    "channels": Either(specs.choice("channel order", [REVERSED]), ListOf(COUNT)),
    "layout": specs.text(_layout),
}
_SHARED_HELP = {
    "tensor": "An inner tensor or op of TensorFlow's graph, where the torch model starts or ends.",
    "channels": "The channels of TensorFlow's last axis that torch has, in torch's order.",
    "layout": f"Torch's axes: {', '.join(LAYOUTS)}, or an einops pattern from TensorFlow's axes to torch's.",
}
_NUMBERS = ListOf(NUMBER, or_one=True)
_DTYPE = specs.choice(
    "dtype", ["bool", "uint8", "int32", "int64", "bfloat16", "float16", "float32", "float64", "string"]
)
_ACTIVATION = specs.choice("final activation", ACTIVATIONS)
_ABSENT = specs.Scalar(f"`{ABSENT}` or `key: value` pairs", {ABSENT: {"absent": True}}.__getitem__, {"const": ABSENT})
_INPUT = Record(
    {**_SHARED, "scale": _NUMBERS, "offset": _NUMBERS, "dtype": _DTYPE},
    help={
        **_SHARED_HELP,
        "to": "The argument of forward(): a position, a name, or 0.key for an item of a dict or list.",
        "scale": "Torch takes x * scale + offset. One number, or one for each channel.",
        "dtype": "The dtype that torch takes.",
    },
)
_OUTPUT = Record(
    {**_SHARED, "omits": _ACTIVATION, "adds": _ACTIVATION},
    help={
        **_SHARED_HELP,
        "to": "Its place in what forward() returns: a position, a key, or . for a lone tensor.",
        "omits": "TensorFlow ends in this activation, and torch returns logits.",
        "adds": "Torch ends in this activation, and TensorFlow returns logits.",
    },
)
_SIDES = {"inputs": Either(_ABSENT, _INPUT), "outputs": Either(_ABSENT, _OUTPUT)}
INTERFACE = Record({side: DictOf(Later(link.schema())) for side, link in _SIDES.items()})


def read_interface(given: dict[str, dict[str, Value]], file: str, note: Callable[[Malformed], None]) -> Interface:
    links: dict[str, dict[str, Link]] = {side: {} for side in _SIDES}
    for side, values in given.items():
        for name, value in values.items():
            try:
                link = _link(_SIDES[side].read(value, name), value.line, file)
                if side == "inputs" and link.to is not None and link.to in (known.to for known in links[side].values()):
                    raise Malformed((value.line, f"two inputs go to the argument `{link.to}`."))
                if side == "inputs" and link.layout == RESHAPED:
                    raise Malformed((value.line, f"only an output can be `{RESHAPED}`. Give the input a pattern."))
                links[side][name] = link
            except Malformed as error:
                note(error)
    return Interface(links["inputs"], links["outputs"])


def _link(given: dict[str, Any], line: int, file: str) -> Link:
    if "omits" in given and "adds" in given:
        raise Malformed((line, "an output takes `omits` or `adds`, not both."))
    for key, value in given.items():
        if value in ([], ""):
            raise Malformed((line, f"`{key}` is empty. Give it a value, or leave it out."))
    settings: dict[str, Any] = {key: tuple(value) if isinstance(value, list) else value for key, value in given.items()}
    return Link(**settings, where=f"{file}:{line}")
