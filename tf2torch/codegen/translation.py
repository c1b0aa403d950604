"""A torch model as one flat list of statements, before anything is named or folded.

Variables are `_v1_`, `_v2_mask` and so on, and members `_m1`, `_m2`. Code may also use `torch`, `nn`, `F`, `math`,
`self.training`, and `tf2torch.nn.NAME` for any class or function in the files of that package.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from tf2torch.checkpoint import Tensor
from tf2torch.codegen.syntax import Code, names_in
from tf2torch.codegen.values import Value
from tf2torch.graph import Node
from tf2torch.importers.tensorflow.program import Grid

Rule = dict[str, Any]  # of a mapping, with literal paths. `to` is relative to the member, which is ""
MemberKind = Literal["module", "parameter", "buffer", "state"]


@dataclass(eq=False)
class Member:
    """An attribute of the model. A `state` is a buffer that `forward` assigns, and that is not saved."""

    code: ast.Name
    kind: MemberKind
    constructor: Code  # of the module, or of a tensor of the right shape and dtype
    name: str  # as the source has it, so it may be any text
    scope: str = ""
    rules: list[Rule] = field(default_factory=list)
    frozen: tuple[str, ...] = ()  # its parameters that do not train; "" stands for all of them


@dataclass(eq=False)
class Step:
    """One statement. It gives each of `results` its value, and no other step assigns those.

    A step without results, such as one that updates a state, always stays.
    """

    statement: ast.stmt
    results: tuple[str, ...]
    node: Node  # that it translates

    @cached_property
    def variables(self) -> list[str]:
        """Those that it reads, and any that are local to a loop or a branch in it."""
        names = dict.fromkeys(names_in(self.statement))
        return [name for name in names if is_variable(name) and name not in self.results]

    @cached_property
    def members(self) -> list[str]:
        return [name for name in dict.fromkeys(names_in(self.statement)) if is_member(name)]


@dataclass(frozen=True)
class Problem:
    name: str
    kind: str
    reason: str


@dataclass
class Translation:
    inputs: dict[str, Value] = field(default_factory=dict)  # by TensorFlow's names, in the order of `forward`
    outputs: dict[str, Value] = field(default_factory=dict)
    members: dict[str, Member] = field(default_factory=dict)  # by their names in the code
    steps: list[Step] = field(default_factory=list)
    classes: list[ast.ClassDef] = field(default_factory=list)  # that members need, such as those of custom layers
    problems: list[Problem] = field(default_factory=list)  # with any of these, there is no model to write
    unfinished: list[Problem] = field(default_factory=list)  # layers whose `forward` is left to the user
    notes: list[str] = field(default_factory=list)  # what is not carried over, or differs
    left_out: dict[str, list[str]] = field(default_factory=dict)  # the layers to which each remark applies
    written: set[Tensor] = field(default_factory=set)  # stored constants whose values are literals in the code
    quantized_inputs: dict[str, Grid] = field(default_factory=dict)
    quantized_outputs: dict[str, Grid] = field(default_factory=dict)
    random_outputs: list[str] = field(default_factory=list)  # that depend on numbers drawn at every call
    is_quantized: bool = False
    aliases: dict[str, str] = field(default_factory=dict)  # of inputs that TFLite also has a tensor name for
    fed_tensors: list[str] = field(default_factory=list)  # inputs in the place of what could not be translated
    is_from_config: bool = True
    permutes: set[str] = field(default_factory=set)  # the variables that only hold other axes


def needed(steps: Sequence[Step], variables: Iterable[str]) -> list[Step]:
    """The steps that lead to these variables, or have an effect."""
    wanted, kept = set(variables), []
    for step in reversed(steps):
        if not step.results or not wanted.isdisjoint(step.results):
            kept.append(step)
            wanted.update(step.variables)
    return kept[::-1]


def is_variable(name: str) -> bool:
    return name.startswith("_v")


def is_member(name: str) -> bool:
    return name.startswith("_m")


def hint_of(variable: str) -> str:
    return variable[1:].partition("_")[2]
