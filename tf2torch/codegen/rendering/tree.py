"""A model as modules inside modules. Each block keeps its own members and steps, though it shares a class."""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from tf2torch.codegen.syntax import Code, code, names_in, source
from tf2torch.codegen.translation import Member, Step

MAX_BLOCK_INPUTS = 3


@dataclass(eq=False)
class Body:
    """A `forward`."""

    inputs: list[str]
    steps: list[Step]
    result: Code

    def reads(self) -> Counter[str]:
        """How often each variable is read."""
        found = Counter(names_in(self.result))
        for step in self.steps:
            found.update(name for name in names_in(step.statement) if name not in step.results)
        return found


@dataclass(eq=False)
class BlockClass:
    """Its instances have steps and members that correspond one to one."""

    instances: list[Block] = field(default_factory=list)


@dataclass(eq=False, kw_only=True)
class Block(Member):
    body: Body
    of: BlockClass


@dataclass(eq=False, kw_only=True)
class Chain(Member):
    """An nn.Sequential, or an nn.ModuleList that `forward` loops over."""

    items: list[Member]
    container: str


@dataclass
class Tree:
    root: Body
    members: dict[str, Member]
    classes: list[BlockClass] = field(default_factory=list)

    def new_reference(self) -> ast.Name:
        return ast.Name(f"_m_{len(self.members)}", ast.Load())

    def members_of(self, body: Body) -> list[Member]:
        names = [name for step in body.steps for name in step.members]
        names += [name for name in names_in(body.result) if name in self.members]
        return [self.members[name] for name in dict.fromkeys(names)]

    def children(self, member: Member) -> list[Member]:
        if isinstance(member, Block):
            return self.members_of(member.body)
        return member.items if isinstance(member, Chain) else []

    def leaves(self, member: Member) -> Iterator[Member]:
        if not isinstance(member, Block | Chain):
            yield member
        for child in self.children(member):
            yield from self.leaves(child)

    def families(self) -> list[list[Body]]:
        """The bodies that are written as one `forward`, and must change together."""
        return [[self.root], *([block.body for block in cls.instances] for cls in self.classes)]

    def is_pinned(self, step: Step) -> bool:
        """Whether it reads or changes state, and so cannot move."""
        return not step.results or any(self.members[name].kind == "state" for name in step.members)


PENDING = code("...")  # the constructor of a block or a chain, which is made from those of its members


def module_class(member: Member) -> str:
    """Such as "Conv2d"."""
    made = member.constructor
    return source(made.func).rpartition(".")[2] if isinstance(made, ast.Call) and member.kind == "module" else ""


def is_major(member: Member) -> bool:
    """Whether a reader thinks of it as the start of a new layer, unlike a norm or a dropout."""
    if isinstance(member, Block | Chain):
        return True
    name = module_class(member)
    return bool(name and member.rules) and "Norm" not in name and name != "PReLU"
