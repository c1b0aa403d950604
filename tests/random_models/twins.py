"""Write a design as the source of a right torch model, and as its mapping. Nothing here uses tf2torch."""

import random
import re
from dataclasses import dataclass
from typing import NamedTuple

from tests.random_models.design import Step

STYLES = ("flat", "blocks", "list")  # all layers in one class; a class for each layer; those classes in a ModuleList

PREAMBLE = """\
import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence


class GateWeights(nn.Module):
    def __init__(self, inputs, units, gates):
        super().__init__()
        self.weight_ih = nn.Parameter(torch.zeros(gates * units, inputs))
        self.weight_hh = nn.Parameter(torch.zeros(gates * units, units))
        self.bias_ih = nn.Parameter(torch.zeros(gates * units))
        self.bias_hh = nn.Parameter(torch.zeros(gates * units))


class ConvGateWeights(nn.Module):
    def __init__(self, inputs, filters):
        super().__init__()
        self.weight_ih = nn.Parameter(torch.zeros(4 * filters, inputs, 3, 3))
        self.weight_hh = nn.Parameter(torch.zeros(4 * filters, filters, 3, 3))
        self.bias = nn.Parameter(torch.zeros(4 * filters))

"""


class Line(NamedTuple):
    text: str
    step: Step | None = None  # the layer that the line belongs to
    builds_weights: bool = False


@dataclass
class Twin:
    style: str
    lines: list
    mapping: dict
    modules: dict  # the step of each torch module
    layout: str  # whether its inputs and outputs have their channels "first" or "last"

    @property
    def source(self):
        return "".join(f"{line.text}\n" for line in self.lines)

    def step_of(self, name):
        return next((step for path, step in self.modules.items() if f"{name}.".startswith(f"{path}.")), None)


def write_twin(design, style):
    rng = random.Random(f"{design.seed} {style}")
    outer = rng.choice(["first", "last"])
    layouts = dict.fromkeys(design.inputs, outer)
    classes, setup, forward, rules, modules = [], [], [], [], {}
    if style == "list":
        setup.append(Line("self.blocks = nn.ModuleList()"))
    for index, step in enumerate(design.steps):
        way = rng.choice(step.ways)
        layouts[step] = layout = layouts[step.inputs["x"]] if way.layout == "any" else way.layout
        given = {role: _arranged(source, layouts[source], layout, rng) for role, source in step.inputs.items()}
        axis = "1" if layout == "first" else "-1"
        own_setup = [Line(f"self.layer = {way.module}", step, True)] if way.module else []
        own_setup += [Line(text, step) for text in way.setup.replace("AXIS", axis).splitlines()]
        *code, result = way.code.replace("AXIS", axis).splitlines()
        if style == "flat":
            prefix = f"{step.name}_"
            body = [*(f"{role} = {value}" for role, value in given.items()), *code, f"{step.name} = {result}"]
            setup += [_prefixed(line, prefix) for line in own_setup]
            forward += [_prefixed(Line(text, step), prefix) for text in body]
        else:
            name = step.name.title().replace("_", "")
            classes += _class(name, own_setup, given, [Line(text, step) for text in [*code, f"return {result}"]])
            if style == "list":
                prefix, block = f"blocks.{index}.", f"self.blocks[{index}]"
                setup.append(Line(f"self.blocks.append({name}())"))
            else:
                prefix, block = f"{step.name}.", f"self.{step.name}"
                setup.append(Line(f"{block} = {name}()"))
            forward += [Line(f"{role} = {value}", step) for role, value in given.items()]
            forward.append(Line(f"{step.name} = {block}({', '.join(given)})"))
            modules[prefix[:-1]] = step
        modules |= {f"{prefix}layer": step, f"{prefix}op": step}
        own_rules = [way.rule] if isinstance(way.rule, dict) else way.rule or []
        rules += [{"from": step.name, "to": f"{prefix}layer", **rule} for rule in own_rules]
    for step in design.outputs:
        if (arranged := _arranged(step, layouts[step], outer, rng)) != step.name:
            forward.append(Line(f"{step.name} = {arranged}", step))
    names = [step.name for step in design.outputs]
    as_dict = "{" + ", ".join(f"'{name}': {name}" for name in names) + "}"
    forward.append(Line(f"return {as_dict if rng.random() < 0.25 else ', '.join(names)}"))
    lines = [*map(Line, PREAMBLE.splitlines()), *classes]
    lines += _class("Twin", setup, [step.name for step in design.inputs], forward)
    return Twin(style, lines, {"version": 1, "rules": rules}, modules, outer)


def _arranged(step, layout, wanted, rng):
    """Code for a step's value with the channels where they are wanted."""
    if layout == wanted or not step.rank or step.holds == "ids":
        return step.name
    last = step.rank + 1
    if wanted == "first":
        options = ["movedim(-1, 1)", f"permute{(0, last, *range(1, last))}"]
    else:
        options = ["movedim(1, -1)", f"permute{(0, *range(2, last + 1), 1)}"]
    return f"{step.name}.{rng.choice(options)}"


def _prefixed(line, prefix):
    return line._replace(text=re.sub(r"self\.(layer|op|state)\b", rf"self.{prefix}\1", line.text))


def _class(name, setup, arguments, forward):
    def indented(lines):
        return [line._replace(text=f"        {line.text}") for line in lines]

    head = ["", f"class {name}(nn.Module):", "    def __init__(self):", "        super().__init__()"]
    signature = ["", f"    def forward(self, {', '.join(arguments)}):"]
    return [*map(Line, head), *indented(setup), *map(Line, signature), *indented(forward), Line("")]
