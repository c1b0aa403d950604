"""Rules while they are being folded, and a probe that asks the checkpoint what they would match."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from functools import lru_cache

from tf2torch.checkpoint import Checkpoint
from tf2torch.inference.proposal import PATH_OPTION, FlatRule, listed, one_or_list
from tf2torch.mapping.patterns import Match, Pattern
from tf2torch.mapping.resolver import Resolver, Scope
from tf2torch.plan.build import ShapeError
from tf2torch.recipes import RECIPES, Misfit, StoredLayer

Route = tuple[str, ...]

# Until the file is written, a capture's name is one private-use character, so that it is easy to rename.
_NUMBER_NAMES, _WORD_NAMES = tuple("ijklmn"), ("part", "kind", "name")
NUMBERS = "".join(chr(0xF0000 + at) for at in range(len(_NUMBER_NAMES)))
WORDS = "".join(chr(0xF0100 + at) for at in range(len(_WORD_NAMES)))
_NAMES = {ord(mark): name for mark, name in zip(NUMBERS + WORDS, _NUMBER_NAMES + _WORD_NAMES, strict=True)}


def named(text: str) -> str:
    return text.translate(_NAMES)


@dataclass(frozen=True)
class Action:
    """What a rule does: all of it but its paths and keys."""

    identity: str
    fields: FlatRule = field(compare=False)


@dataclass(eq=False)
class Block:
    lines: list[RuleLine]
    recursive: bool = False
    labels: Counter[str] = field(default_factory=Counter)  # what the scopes that use it are called


ITSELF = Block([], recursive=True)  # stands for the block that holds the line


@dataclass(frozen=True)
class LiteralRule:
    """A rule or a use of a block, with whole routes and no captures."""

    paths: tuple[Route, ...]  # those of `from`, then the one in `with`
    keys: tuple[Route, ...]
    action: Action | Block
    order: int


@dataclass(frozen=True)
class RuleLine:
    """A rule as it will be written: relative to its scope, and perhaps with captures."""

    paths: tuple[str, ...]  # relative patterns; "" is the scope itself
    keys: tuple[str, ...]
    action: Action | Block
    order: int = field(compare=False)
    optional: bool = False


def entry_of(rule: FlatRule, order: int, separator: str) -> LiteralRule:
    fields = rule.copy()
    paths, keys = listed(fields.pop("from", [])), listed(fields.pop("to"))
    if PATH_OPTION in fields.get("with", {}):
        paths.append(fields["with"][PATH_OPTION])
        fields["with"] = {**fields["with"], PATH_OPTION: None}
    action = Action(repr(sorted(fields.items())), fields)
    return LiteralRule(_routes(paths, separator), _routes(keys, "."), action, order)


def rule_of(line: RuleLine, fields: FlatRule) -> FlatRule:
    paths, keys = ([named(text) or "." for text in texts] for texts in (line.paths, line.keys))
    if PATH_OPTION in fields.get("with", {}):
        fields = {**fields, "with": {**fields["with"], PATH_OPTION: paths.pop()}}
    rule: FlatRule = {"from": one_or_list(paths), "to": one_or_list(keys), **fields}
    if not paths:
        del rule["from"]
    if line.optional:
        rule["optional"] = True
    return rule


def _routes(names: list[str], separator: str) -> tuple[Route, ...]:
    return tuple(() if name in ("", ".") else tuple(name.split(separator)) for name in names)


_SCANS, _SCANS_PER_RULE, _SCANS_PER_MATCH = 2_000_000, 300, 20
_pattern = lru_cache(maxsize=1024)(Pattern)


class Probe:
    def __init__(self, checkpoint: Checkpoint, rules: int) -> None:
        self.separator = checkpoint.separator
        self.tables: dict[str, dict[str, str]] = {}
        self._checkpoint = checkpoint
        self._resolver = Resolver(checkpoint, self.tables)
        self._scans = _SCANS + _SCANS_PER_RULE * rules

    def matches(self, text: str, scope: Route) -> list[Match]:
        found = next(self._resolver.matches(_pattern(named(text) or "."), Scope(scope)), [])
        self._scans -= _SCANS_PER_MATCH * len(found)
        return found

    def is_affordable(self, example: Route) -> bool:
        """Charge a capture for reading every name beside it. The budget keeps writing and migrating linear."""
        node = next(filter(None, (names.find(example) for names in self._checkpoint.namespaces())), None)
        widest = 0
        while node := node and node.parent:
            widest = max(widest, len(node.children))
        if widest > self._scans:
            return False
        self._scans -= widest
        return True

    def passes_over(self, action: Action | Block, match: Match) -> bool:
        """Whether a rule with captures leaves this match alone."""
        if isinstance(action, Block):
            return all(self.writes_nothing(line, match.route) for line in action.lines if line.paths)
        if "layer" not in action.fields:
            return match.node.tensor is None
        try:
            RECIPES[action.fields["layer"]].convert(StoredLayer(match.node))
        except (Misfit, ShapeError) as error:
            return isinstance(error, Misfit) and "with" not in action.fields
        return False

    def writes_nothing(self, line: RuleLine, scope: Route) -> bool:
        """Whether the line would write nothing in this scope."""
        return bool(line.paths) and all(self.passes_over(line.action, m) for m in self.matches(line.paths[0], scope))

    def table(self, entries: dict[str, str], preferred: str) -> str:
        """The name of the table with these entries."""
        for name, known in self.tables.items():
            if known == entries:
                return name
        name = unused_name(preferred, {*self.tables, "int", "suffix"})
        self.tables[name] = entries
        return name


def unused_name(preferred: str, taken: set[str]) -> str:
    name, number = preferred, 1
    while name in taken:
        name = f"{preferred}_{(number := number + 1)}"
    return name
