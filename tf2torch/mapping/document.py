"""A mapping file, once it has been read."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tf2torch.checkpoint.computed import Computation
from tf2torch.mapping.ops import Step
from tf2torch.mapping.patterns import Pattern
from tf2torch.mapping.problems import Problem
from tf2torch.mapping.templates import Template
from tf2torch.plan.expr import Expr
from tf2torch.plan.interface import Interface

VERSION = 1


@dataclass(eq=False)
class Rule:
    where: str  # file:line
    sources: list[Pattern]
    targets: list[Template]
    layer: str = ""
    weight_names: list[str] = field(default_factory=list)  # of the sources, if they are the tensors of one layer
    options: dict[str, Any] = field(default_factory=dict)
    block: str = ""
    constant: Expr | None = None
    steps: list[Step] | dict[str, list[Step]] = field(default_factory=list)
    omit: list[str] = field(default_factory=list)
    rename: dict[str, str] = field(default_factory=dict)
    optional: bool = False
    override: bool = False


@dataclass
class Layout:
    name: str
    where: str
    when: list[Pattern]
    rules: list[Rule]
    ignore: list[Pattern]
    target: str = ""


@dataclass(frozen=True)
class Split:
    where: str
    glob: str  # of torch keys or modules
    kind: str  # column, row, whole, or nothing beside an axis
    axis: int | None
    heads: tuple[int | str, ...]  # in each section: a number, or its name in the model's config
    parts: int  # 0 if not given


@dataclass
class Document:
    name: str
    files: list[Path] = field(default_factory=list)  # this one first, then those that it includes
    contents: dict[Path, tuple[bytes, list[Path]]] = field(default_factory=dict)  # with the files it includes
    description: str = ""
    target: str = ""
    verification: str = ""  # failed, pending or skipped, in an inferred mapping that has not passed
    ignore: list[Pattern] = field(default_factory=list)
    undecided: list[str] = field(default_factory=list)  # targets that need a rule before anything is migrated
    keep: list[str] = field(default_factory=list)  # globs of keys that take the torch model's own values
    computed: dict[str, Computation] = field(default_factory=dict)
    tables: dict[str, dict[str, str]] = field(default_factory=dict)
    numberings: dict[str, Pattern] = field(default_factory=dict)  # become tables once the source is known
    blocks: dict[str, list[Rule]] = field(default_factory=dict)
    rules: list[Rule] = field(default_factory=list)
    layouts: list[Layout] = field(default_factory=list)
    splits: list[Split] = field(default_factory=list)  # the last that matches a key wins
    interface: Interface = field(default_factory=Interface)
    problems: list[Problem] = field(default_factory=list)  # rules that could not be read are left out

    def all_rules(self) -> list[Rule]:
        groups = [self.rules, *self.blocks.values(), *(layout.rules for layout in self.layouts)]
        return [rule for rules in groups for rule in rules]

    def extend(self, other: Document) -> None:
        """Add what `other` says. Its blocks and tables replace those of the same name."""
        self.files += other.files
        self.contents |= other.contents
        self.description = other.description or self.description
        self.target = other.target or self.target
        self.verification = other.verification or self.verification
        self.ignore += other.ignore
        self.undecided += other.undecided
        self.keep += other.keep
        self.computed |= other.computed
        self.tables |= other.tables
        self.numberings = {name: kept for name, kept in self.numberings.items() if name not in other.tables}
        self.numberings |= other.numberings
        self.blocks |= other.blocks
        self.rules += other.rules
        self.layouts[:0] = other.layouts
        self.splits += other.splits
        self.interface = self.interface.updated(other.interface)
        self.problems += other.problems
