"""How TensorFlow's inputs and outputs correspond to torch's, as a mapping declares it or conventions give it."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields

SAME = "same"
CHANNELS_FIRST = "channels_first"
CHANNELS_AFTER_TIME = "channels_after_time"
TIME_FIRST = "time_first"
LAYOUTS = (SAME, CHANNELS_FIRST, CHANNELS_AFTER_TIME, TIME_FIRST)
RESHAPED = "reshaped"  # a layout of outputs: the same values in the same order, in any shape
ACTIVATIONS = ("softmax", "sigmoid", "log_softmax")
REVERSED = "reversed"
ABSENT = "absent"
WHOLE = "."  # the place of a lone tensor in what the torch model returns


@dataclass(frozen=True)
class Link:
    """One TensorFlow input or output, and how its value becomes torch's. None leaves a field to the conventions.

    The steps run in this order: channels, then scale and offset or the activation, then layout.
    """

    to: str | None = None  # torch's argument or output: a position or a name, with dots for what is nested
    tensor: str | None = None  # an inner tensor of the graph that stands in for the input or output
    channels: tuple[int, ...] | str | None = None  # of TensorFlow's last axis: indices, or REVERSED
    scale: tuple[float, ...] | None = None  # inputs only; one number, or one for each channel
    offset: tuple[float, ...] | None = None
    omits: str | None = None  # outputs only: the activation that TensorFlow ends in and torch does not
    adds: str | None = None  # the reverse
    layout: str | None = None  # one of LAYOUTS, or an einops pattern from TensorFlow's axes to torch's
    dtype: str | None = None  # inputs only
    absent: bool = False  # the torch model has no such input or output
    where: str = field(default="", compare=False)  # file:line of a declaration

    def as_yaml(self) -> str:
        if self.absent:
            return ABSENT
        given = {spec.name: getattr(self, spec.name) for spec in fields(self) if spec.name not in ("absent", "where")}
        for name in ("scale", "offset"):
            if given[name] is not None and len(given[name]) == 1:
                given[name] = given[name][0]
        return "{" + ", ".join(f"{name}: {_yaml(value)}" for name, value in given.items() if value is not None) + "}"


@dataclass(frozen=True)
class Interface:
    """Both tables go by TensorFlow's names."""

    inputs: Mapping[str, Link] = field(default_factory=dict)
    outputs: Mapping[str, Link] = field(default_factory=dict)

    def updated(self, other: Interface) -> Interface:
        return Interface({**self.inputs, **other.inputs}, {**self.outputs, **other.outputs})

    def as_yaml(self) -> str:
        """The `interface:` section of a mapping, with no final newline."""
        lines = ["interface:"]
        for side, links in (("inputs", self.inputs), ("outputs", self.outputs)):
            if links:
                lines.append(f"  {side}:")
                lines += [f"    {_yaml(name)}: {link.as_yaml()}" for name, link in links.items()]
        return "\n".join(lines)


def _yaml(value: object) -> str:
    if isinstance(value, str) and re.fullmatch(r"\w[\w./]*", value, re.ASCII) and value.lower() != "null":
        return value
    return json.dumps(value)
