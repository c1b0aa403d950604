"""Ask the checkpoint what a pattern would match, before it is written."""

from __future__ import annotations

from functools import lru_cache

from tf2torch.checkpoint import Checkpoint
from tf2torch.inference.writing.lines import Action, Block, Line, Route, named
from tf2torch.mapping.patterns import Match, Pattern
from tf2torch.mapping.resolver import Resolver, Scope
from tf2torch.plan.build import ShapeError
from tf2torch.recipes import RECIPES, Layer, Misfit

_SCANS, _SCANS_PER_RULE, _SCANS_PER_MATCH = 2_000_000, 300, 20
_pattern = lru_cache(maxsize=1024)(Pattern)


class Probe:
    def __init__(self, checkpoint: Checkpoint, rules: int) -> None:
        self.separator = checkpoint.separator
        self.tables: dict[str, dict[str, str]] = {}
        self._checkpoint = checkpoint
        self._resolver = Resolver(checkpoint, self.tables)
        self._scans = _SCANS + _SCANS_PER_RULE * rules

    def matches(self, text: str, place: Route) -> list[Match]:
        found = next(self._resolver.matches(_pattern(named(text) or "."), Scope(place)), [])
        self._scans -= _SCANS_PER_MATCH * len(found)
        return found

    def affords(self, example: Route) -> bool:
        """A capture reads every name beside it, here and in each migration. A budget keeps both linear."""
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
            return all(self.is_idle(line, match.route) for line in action.lines if line.paths)
        if "layer" not in action.fields:
            return match.node.tensor is None
        try:
            RECIPES[action.fields["layer"]].convert(Layer(match.node))
        except (Misfit, ShapeError) as error:
            return isinstance(error, Misfit) and "with" not in action.fields
        return False

    def is_idle(self, line: Line, place: Route) -> bool:
        """Whether the line would write nothing in this place."""
        return bool(line.paths) and all(self.passes_over(line.action, m) for m in self.matches(line.paths[0], place))

    def table(self, entries: dict[str, str], wish: str) -> str:
        """The name of the table with these entries."""
        for name, known in self.tables.items():
            if known == entries:
                return name
        name = unused_name(wish, {*self.tables, "int", "suffix"})
        self.tables[name] = entries
        return name


def unused_name(wish: str, taken: set[str]) -> str:
    name, number = wish, 1
    while name in taken:
        name = f"{wish}_{(number := number + 1)}"
    return name
