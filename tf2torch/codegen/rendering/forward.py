"""Write a `forward`: put each value that is read once in its place, and name the rest."""

from __future__ import annotations

import ast
import builtins
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, count
from typing import Any

from tf2torch.codegen.rendering.member_names import Naming
from tf2torch.codegen.rendering.tree import Body, Tree, is_major, module_class
from tf2torch.codegen.syntax import code, identifier, names_in, replace_names, source
from tf2torch.codegen.translation import hint_of, is_member, is_variable

_MAX_WIDTH = 90  # of a statement that others are put into
_BODIES = ("body", "orelse")
# Generated code uses these, or a linter objects to them.
_OURS = ("self", "torch", "nn", "math", "np", "inputs", "outputs", "load", "predict", "model", "cache", "l")
RESERVED = frozenset([*_OURS, *dir(builtins)]) - {"input"}


def forward_statements(tree: Tree, naming: Naming, body: Body, arguments: Sequence[str]) -> list[ast.stmt]:
    statements = [*(step.statement for step in body.steps), ast.Return(body.result)]
    attributes = {member.code.id: naming.attributes[member] for member in tree.members_of(body)}
    statements = _Inliner(tree, attributes, statements).inline(statements)
    layers = {name: step.node.origin for step in body.steps for name in step.results} if body is tree.root else {}
    major = {member: name for member, name in attributes.items() if is_major(tree.members[member])}
    names = _variable_names(statements, dict(zip(body.inputs, arguments, strict=True)), major, layers)
    names |= {member: f"self.{attribute}" for member, attribute in attributes.items()}
    return _without_self_assignments(
        replace_names(statements, lambda name: code(names[name]) if name in names else None)
    )


class _Inliner:
    def __init__(self, tree: Tree, attributes: Mapping[str, str], statements: list[ast.stmt]) -> None:
        self._tree, self._attributes = tree, attributes
        self._mentions = Counter(name for statement in statements for name in names_in(statement))
        assigned = Counter(name for statement in statements for name in _assigned(statement))
        self._changing = {name for name, times in assigned.items() if times > 1 or is_member(name)}

    def inline(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        done: dict[int, ast.stmt] = {}
        movable: dict[str, tuple[int, ast.expr]] = {}
        for at, statement in enumerate(statements):
            if hasattr(statement, "body"):
                fields: dict[str, Any] = dict(ast.iter_fields(statement))
                fields |= {name: self.inline(fields[name]) for name in _BODIES if name in fields}
                done[at] = _as_expression(type(statement)(**fields))
                continue
            for name in [name for name in names_in(statement) if name in movable]:
                place, value = movable[name]
                is_safe = self._changing.isdisjoint(names_in(value)) or place == next(reversed(done))
                joined = replace_names(statement, {name: value}.get)
                if is_safe and self._reads_well(joined) and not _is_in_comprehension(name, statement):
                    statement = joined
                    del done[place]
            done[at] = statement
            if isinstance(statement, ast.Assign) and self._is_read_once(target := source(statement.targets[0])):
                movable[target] = at, statement.value
        return list(done.values())

    def _is_read_once(self, name: str) -> bool:
        """One with a hint stays, since its name explains it."""
        return self._mentions[name] == 2 and name not in self._changing and not hint_of(name)

    def _reads_well(self, statement: ast.stmt) -> bool:
        """A line holds one layer, with its norm and its activation."""
        calls = (node for node in ast.walk(statement) if isinstance(node, ast.Call))
        arguments = (argument for call in calls if self._starts_a_line(source(call.func)) for argument in call.args)
        if any(self._is_major(name) for argument in arguments for name in names_in(argument)):
            return False

        def as_written(name: str) -> ast.expr | None:
            if is_member(name):
                return ast.Name(f"self.{self._attributes[name]}")
            return ast.Name(hint_of(name) or "x") if is_variable(name) else None

        returned = statement.value if isinstance(statement, ast.Return) else None
        lines = returned.values if isinstance(returned, ast.Dict) else [statement]
        return all(len(source(replace_names(line, as_written))) <= _MAX_WIDTH for line in lines)

    def _starts_a_line(self, name: str) -> bool:
        is_padding = name == "F.pad" or (name in self._attributes and "Pad" in module_class(self._tree.members[name]))
        return is_padding or self._is_major(name)

    def _is_major(self, name: str) -> bool:
        return name in self._attributes and is_major(self._tree.members[name])


def _as_expression(statement: ast.stmt) -> ast.stmt:
    """A branch whose sides each only assign becomes one assignment."""
    match statement:
        case ast.If(test, [ast.Assign(targets, yes)], [ast.Assign(_, no)]):
            return ast.Assign(targets, ast.IfExp(test, yes, no))
    return statement


def _is_in_comprehension(name: str, statement: ast.stmt) -> bool:
    loops = (node for node in ast.walk(statement) if isinstance(node, ast.ListComp | ast.GeneratorExp))
    return any(name in names_in(loop.elt) for loop in loops)


def _assigned(statement: ast.stmt) -> Iterator[str]:
    """What changes in place, or with each turn of a loop, comes twice."""
    for node in ast.walk(statement):
        if isinstance(node, ast.Assign):
            yield from names_in(node.targets[0])
        elif isinstance(node, ast.AugAssign | ast.For):
            yield from 2 * list(names_in(node.target))


def _variable_names(
    statements: list[ast.stmt], arguments: dict[str, str], attributes: Mapping[str, str], layers: Mapping[str, str]
) -> dict[str, str]:
    """A value that is soon used up is `x` or `y`. One that waits, such as a skip connection, is named for its layer."""
    mentions = [[name for name in dict.fromkeys(names_in(statement)) if is_variable(name)] for statement in statements]
    last = {name: at for at, found in enumerate(mentions) for name in found}
    first = {name: at for at, found in reversed(list(enumerate(mentions))) for name in found}
    totals = Counter(name for statement in statements for name in names_in(statement))
    waiting = [first[name] for name in first if name not in arguments and last[name] > first[name] + 1]
    names, busy_until = dict(arguments), {own: len(statements) for own in arguments.values()}
    busy_until |= {own: last.get(name, -1) for name, own in arguments.items() if own in ("x", "y")}
    for at, statement in enumerate(statements):
        is_simple = isinstance(statement, ast.Assign) and not any(
            isinstance(node, ast.comprehension) for node in ast.walk(statement)
        )
        new = [name for name in mentions[at] if name not in names]
        for name in new:
            if totals[name] == 1:
                names[name] = "_"
                continue
            choices = ["x", "y", "z"]
            if hint_of(name) or any(at < other < last[name] for other in waiting):
                choices = []
            own = [attributes[member] for member in names_in(statement) if member in attributes]
            stem = hint_of(name) or (own[-1] if own else identifier(layers.get(name, "").rpartition("/")[2], "value"))
            if re.fullmatch(r"(blocks|activation|re_?lu|add|concatenate|value)_?\d*", stem):
                stem = "features"
            for choice in chain(choices, [stem], (f"{stem}_{number}" for number in count(2))):
                is_free = busy_until.get(choice, -1) < at + is_simple
                if is_free and choice not in RESERVED and choice not in map(names.get, new):
                    names[name], busy_until[choice] = choice, last[name]
                    break
    return names


def _without_self_assignments(statements: list[ast.stmt]) -> list[ast.stmt]:
    for statement in statements:
        match statement:  # a pair of which neither is used
            case ast.Assign([ast.Tuple([_, ast.Tuple([ast.Name("_"), ast.Name("_")])] as parts)]):
                parts[1] = code("_")
    return [s for s in statements if not isinstance(s, ast.Assign) or source(s.targets[0]) != source(s.value)]
