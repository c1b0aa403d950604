"""Fix the interface before the judge runs, and write it out as the call under which the port is right."""

from __future__ import annotations

import json
from dataclasses import dataclass, replace

from tf2torch.frontends.torch.state import keeping_state
from tf2torch.plan.interface import (
    CHANNELS_AFTER_TIME,
    CHANNELS_FIRST,
    RESHAPED,
    REVERSED,
    SAME,
    TIME_FIRST,
    WHOLE,
    Interface,
    Link,
)
from tf2torch.replay.feed import Feed, as_arguments
from tf2torch.replay.outputs import OutputPair, order_condition, pair_outputs
from tf2torch.replay.patched_run import PatchedRun

_LAYOUT_CODE = {
    SAME: "",
    CHANNELS_FIRST: ".movedim(-1, 1)",
    CHANNELS_AFTER_TIME: ".movedim(-1, 2)",
    TIME_FIRST: ".transpose(0, 1)",
    RESHAPED: ".reshape(…)",
}
_ACTIVATION_CODE = {"softmax": ".softmax(-1)", "log_softmax": ".log_softmax(-1)", "sigmoid": ".sigmoid()"}
_LISTED = 8


@dataclass(frozen=True)
class Settled:
    feed: Feed  # its interface leaves nothing open
    pairs: list[OutputPair]
    conditions: list[str]
    notes: list[str]


def settle(run: PatchedRun) -> Settled:
    """Outputs are paired on the patched run, in which no earlier fault blurs them, or else on a plain one."""
    if not run.is_complete:
        try:
            with keeping_state(run.subject.model):
                run = replace(run, output=run.feed.call(run.subject.model), is_complete=True)
        except Exception:  # the judge meets it again, and reports it
            run = replace(run, output=None)
    pairs, feed = pair_outputs(run), run.feed
    outputs = {**feed.interface.outputs, **{pair.source: pair.link or Link(absent=True) for pair in pairs}}
    conditions = [feed.condition, order_condition(run, pairs), *(pair.condition for pair in pairs)]
    notes = [*feed.notes, *(pair.note for pair in pairs)]
    feed = replace(feed, interface=Interface(feed.interface.inputs, outputs))
    return Settled(feed, pairs, list(filter(None, conditions)), list(filter(None, notes)))


def as_code(interface: Interface) -> list[str]:
    """Python, in which TensorFlow's names stand for its values."""
    inputs = {str(link.to): _Code(_value(name, link)) for name, link in interface.inputs.items() if not link.absent}
    args, kwargs = as_arguments(inputs)
    arguments = [*map(repr, args), *(f"{keyword}={value!r}" for keyword, value in kwargs.items())]
    lines = [f"result = model({', '.join(arguments)})"]
    for name, link in interface.outputs.items():
        if not link.absent:
            lines.append(f"{_result(link)} == {_value(name, link)}")
    for side, links in (("takes", interface.inputs), ("returns", interface.outputs)):
        lines += [f"# the torch model {side} no {name}" for name, link in links.items() if link.absent and link.where]
    return lines


class _Code(str):
    """Shows without quotes inside a list or a dict."""

    def __repr__(self) -> str:
        return str(self)


def _value(name: str, link: Link) -> str:
    code = name if link.tensor is None else f"tensor({_quoted(link.tensor)})"
    if link.channels == REVERSED:
        code += ".flip(-1)"
    elif link.channels is not None:
        listed = [*map(str, link.channels)]
        code += f"[..., [{', '.join(listed if len(listed) <= _LISTED else [*listed[:3], '…', listed[-1]])}]]"
    if link.scale or link.offset:
        scaled = f" * {_numbers(link.scale)}" if link.scale else ""
        shifted = f" + {_numbers(link.offset)}".replace("+ -", "- ") if link.offset else ""
        code = f"({code}{scaled}{shifted})"
    if link.adds:
        code += _ACTIVATION_CODE[link.adds]
    layout = link.layout or SAME
    code = code + _LAYOUT_CODE[layout] if layout in _LAYOUT_CODE else f"rearrange({code}, {_quoted(layout)})"
    return f"{code}.to(torch.{link.dtype})" if link.dtype not in (None, "string") else code


def _result(link: Link) -> str:
    keys = [] if link.to == WHOLE else str(link.to).split(".")
    code = "result" + "".join(f"[{key if key.isdecimal() else _quoted(key)}]" for key in keys)
    if not link.omits:
        return code
    axes = {SAME: "-1", TIME_FIRST: "-1", CHANNELS_FIRST: "1", CHANNELS_AFTER_TIME: "2"}
    return code + _ACTIVATION_CODE[link.omits].replace("-1", axes.get(link.layout or SAME, "TensorFlow's last axis"))


def _numbers(numbers: tuple[float, ...]) -> str:
    texts = [f"{number:.9g}" for number in numbers]
    return texts[0] if len(texts) == 1 else f"[{', '.join(texts)}]"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
