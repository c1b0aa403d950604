"""Turn the scopes that hold the same rules into blocks, and then inline the blocks that save no lines."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from tf2torch.checkpoint.keras_names import is_layer_number
from tf2torch.common.text import shared_depth
from tf2torch.inference.proposal import FlatRule
from tf2torch.inference.writing.captures import fold_numbers, fold_words, grouped
from tf2torch.inference.writing.file_text import Body
from tf2torch.inference.writing.lines import (
    ITSELF,
    NUMBERS,
    WORDS,
    Action,
    Block,
    LiteralRule,
    Probe,
    Route,
    RuleLine,
    entry_of,
    rule_of,
    unused_name,
)


@dataclass(eq=False)
class ScopeNode:
    """A scope of the source, with the module that holds all that its rules write."""

    route: Route
    key: Route
    order: int
    entries: list[LiteralRule] = field(default_factory=list)  # those in none of the children
    children: list[ScopeNode] = field(default_factory=list)
    height: int = 0

    def step_to(self, child: ScopeNode) -> tuple[Route, Route]:
        return child.route[len(self.route) :], child.key[len(self.key) :]

    def descendants(self) -> Iterator[ScopeNode]:
        for child in self.children:
            yield child
            yield from child.descendants()

    def nested_levels(self) -> list[ScopeNode]:
        """This scope and those inside it that are reached by the same step again and again."""
        chains = [[self]]
        for child in self.children:
            chains.append(chain := [self, child])
            while inner := [c for c in chain[-1].children if chain[-1].step_to(c) == self.step_to(child)]:
                chain += inner
        return max(chains, key=len)


def tree_of_scopes(entries: list[LiteralRule]) -> ScopeNode:
    anchored: list[tuple[Route, LiteralRule]] = []
    for entry in entries:
        anchor = _shared(entry.paths)
        if not entry.paths and anchored and anchored[-1][1].keys[0][:-1] == entry.keys[0][:-1]:
            before, neighbour = anchored[-1]  # a constant goes with the other tensors of its module
            anchor = before[:-1] if neighbour.paths else before
        anchored.append((anchor, entry))
    return _scope_node((), (), anchored)


def _scope_node(route: Route, key: Route, anchored: list[tuple[Route, LiteralRule]]) -> ScopeNode:
    scope, depth = ScopeNode(route, key, min((entry.order for _, entry in anchored), default=0)), len(route)
    for group in grouped(anchored, (anchor[depth : depth + 1] for anchor, _ in anchored)):
        if len(group) == 1 or group[0][0] == route:
            scope.entries += [entry for _, entry in group]
        else:
            keys = (parts for _, entry in group for parts in entry.keys)
            scope.children.append(_scope_node(_shared(anchor for anchor, _ in group), _shared(keys), group))
    scope.height = 1 + max((child.height for child in scope.children), default=0)
    return scope


def _shared(routes: Iterable[Route]) -> Route:
    listed = [list(route) for route in routes] or [[]]
    return tuple(listed[0][: shared_depth(listed)])


_FEWEST_LEVELS = 3
_LARGER_BLOCKS_TRIED = 10


@dataclass(frozen=True)
class Folding:
    blocks: bool = True
    optional: bool = True
    recursion: bool = True


FOLDINGS = (Folding(), Folding(recursion=False), Folding(True, False, False), Folding(False, False, False))


def fold_rules(rules: list[FlatRule], probe: Probe, folding: Folding) -> list[RuleLine]:
    entries = [entry_of(rule, order, probe.separator) for order, rule in enumerate(rules)]
    return _BlockFolder(probe, folding).fold(
        tree_of_scopes(entries) if folding.blocks else ScopeNode((), (), 0, entries)
    )


class _BlockFolder:
    def __init__(self, probe: Probe, folding: Folding) -> None:
        self._probe = probe
        self._folding = folding
        self._calls: dict[ScopeNode, LiteralRule] = {}
        self._known: dict[frozenset[RuleLine], Block] = {}

    def fold(self, root: ScopeNode) -> list[RuleLine]:
        scopes, nests, inner = [], {}, set[ScopeNode]()
        for scope in root.descendants():
            if scope not in inner:
                scopes.append(scope)
                if self._folding.recursion and len(levels := scope.nested_levels()) >= _FEWEST_LEVELS:
                    nests[scope] = levels
                    inner.update(levels[1:])
        scopes.sort(key=lambda scope: scope.height)
        for peers in grouped(scopes, (scope.height for scope in scopes)):
            bodies = [(scope in nests and self._recursive(nests[scope])) or self._lines(scope) for scope in peers]
            self._share(dict(zip(peers, bodies, strict=True)))
        return self._lines(root)

    def _entries(self, scope: ScopeNode, without: ScopeNode | None = None) -> list[LiteralRule]:
        entries = list(scope.entries)
        for child in scope.children:
            if child is not without:
                entries += [self._calls[child]] if child in self._calls else self._entries(child)
        return entries

    def _lines(self, scope: ScopeNode, without: ScopeNode | None = None) -> list[RuleLine]:
        lines = fold_numbers(self._entries(scope, without), scope.route, scope.key, self._probe)
        return fold_words(lines, scope.route, self._probe)

    def _recursive(self, levels: list[ScopeNode]) -> list[RuleLine] | None:
        bodies = [self._lines(level, inner) for level, inner in zip(levels, [*levels[1:], None], strict=True)]
        lines = list(dict.fromkeys(line for body in bodies for line in body))
        if 2 * len(lines) > sum(map(len, bodies)):
            return None
        for level, body in zip(levels, bodies, strict=True):
            if not all(self._probe.writes_nothing(line, level.route) for line in set(lines) - set(body)):
                return None
        step = ScopeNode(levels[0].route, levels[0].key, 0, [_call(levels[1], ITSELF)])
        return sorted([*self._lines(step), *lines], key=lambda line: line.order)

    def _share(self, bodies: dict[ScopeNode, list[RuleLine]]) -> None:
        alike = grouped(list(bodies), (frozenset(lines) for lines in bodies.values()))
        uses: dict[Block, list[ScopeNode]] = {}
        holding: dict[RuleLine, list[Block]] = {}
        for scopes in sorted(alike, key=lambda scopes: -len(bodies[scopes[0]])):
            lines = bodies[scopes[0]]
            block = self._known.get(frozenset(lines)) or self._widened(lines, scopes, holding.get(lines[0], []))
            if block is None:
                block = Block(lines, recursive=any(line.action is ITSELF for line in lines))
                if self._folding.optional and not block.recursive:
                    for line in lines:
                        holding.setdefault(line, []).append(block)
            uses.setdefault(block, []).extend(scopes)
        for block, scopes in uses.items():
            if len(scopes) > 1 or block.recursive or block.labels:
                self._known.setdefault(frozenset(block.lines), block)
                block.labels.update(map(_label, scopes))
                self._calls |= {scope: _call(scope, block) for scope in scopes}

    def _widened(self, lines: list[RuleLine], scopes: list[ScopeNode], larger: list[Block]) -> Block | None:
        """Reuse a larger block by making its extra lines optional, if they match nothing in these scopes."""
        if len(lines) < 2:
            return None
        own = set(lines)
        for block in larger[:_LARGER_BLOCKS_TRIED]:
            extra = {line for line in block.lines if replace(line, optional=False) not in own}
            if len(block.lines) - len(extra) != len(own) or len(extra) >= len(own):
                continue
            if all(line.paths and not self._probe.matches(line.paths[0], p.route) for line in extra for p in scopes):
                block.lines = [replace(line, optional=True) if line in extra else line for line in block.lines]
                return block
        return None


def _call(scope: ScopeNode, block: Block) -> LiteralRule:
    return LiteralRule((scope.route,), (scope.key,), block, scope.order)


def _label(scope: ScopeNode) -> str:
    """Name a scope by the source's word for it, or by the model's where the source has only a position."""
    own = "" if is_layer_number(scope.route[-1]) else "_".join(re.findall(r"[A-Za-z]{2,}", scope.route[-1]))
    return own or next((name for name in reversed(scope.key) if name.isidentifier()), "")


_SHORT = {"batch_norm": "bn", "layer_norm": "norm", "group_norm": "norm", "einsum_dense": "dense"}
_LONGEST_SEQUENCE = 4


def as_body(lines: list[RuleLine], probe: Probe) -> Body:
    root = Block(lines)
    calls = _calls(root)
    done: set[Block] = set()

    def inline(block: Block) -> None:
        done.add(block)
        for line in block.lines:
            if isinstance(line.action, Block) and line.action not in done:
                inline(line.action)
        block.lines = [new for line in block.lines for new in _inlined(line, calls, probe.separator)]

    inline(root)
    names: dict[Block, str] = {}
    taken: set[str] = set()
    for block in _calls(root):
        names[block] = unused_name(_preferred_name(block), taken)
        taken.add(names[block])

    def rules(block: Block) -> list[FlatRule]:
        def fields(action: Action | Block) -> FlatRule:
            return action.fields if isinstance(action, Action) else {"block": names.get(action) or names[block]}

        return [rule_of(line, fields(line.action)) for line in block.lines]

    texts = "".join(text for block in (root, *names) for line in block.lines for text in (*line.paths, *line.keys))
    tables = {name: entries for name, entries in probe.tables.items() if f"{{{name}[" in texts}
    return Body(rules(root), {name: rules(block) for block, name in names.items()}, tables)


def _calls(root: Block) -> dict[Block, list[RuleLine]]:
    """The lines that use each block, outer blocks first."""
    calls: dict[Block, list[RuleLine]] = {}
    pending = [root]
    for block in pending:
        for line in block.lines:
            if isinstance(line.action, Block) and line.action is not ITSELF:
                if line.action not in calls:
                    pending.append(line.action)
                calls.setdefault(line.action, []).append(line)
    return calls


def _inlined(call: RuleLine, calls: dict[Block, list[RuleLine]], separator: str) -> list[RuleLine]:
    block = call.action
    if isinstance(block, Action) or block.recursive:
        return [call]
    size, uses = len(block.lines), len(calls[block])
    if size > 1:
        saves_lines = size * uses > size + uses + 1
        if saves_lines or any(line.optional or _marks(line) for line in calls[block]):
            return [call]
        if uses > 1 and any(line.optional for line in block.lines):
            return [call]

    renamed: dict[int, int] = {}
    for family in (NUMBERS, WORDS):
        inner = sorted({mark for line in block.lines for mark in _marks(line)} & set(family))
        free = [mark for mark in family if mark not in _marks(call)]
        if len(inner) > len(free):
            return [call]
        renamed |= dict(zip(map(ord, inner), map(ord, free), strict=False))
    if _marks(call) and any(len(line.paths) != 1 for line in block.lines):
        return [call]  # only the first path of a rule should capture

    def below(outer: str, texts: tuple[str, ...], joint: str) -> tuple[str, ...]:
        return tuple(joint.join(filter(None, (outer, text.translate(renamed)))) for text in texts)

    return [
        replace(
            line,
            paths=below(call.paths[0], line.paths, separator),
            keys=below(call.keys[0], line.keys, "."),
            optional=line.optional or call.optional,
        )
        for line in block.lines
    ]


def _marks(line: RuleLine) -> set[str]:
    return set("".join(line.paths[:1])) & {*NUMBERS, *WORDS}


def _preferred_name(block: Block) -> str:
    """Name a block after most of its uses, or else after what it holds, as in conv_bn."""
    label, uses = block.labels.most_common(1)[0]
    if block.recursive:
        return f"{label}_level".lstrip("_")
    if label and 3 * uses > 2 * block.labels.total():
        return label
    actions = [line.action for line in block.lines if not line.optional]
    layers = [action.fields.get("layer", "") if isinstance(action, Action) else "" for action in actions]
    if all(layers):
        layers = layers if len(layers) <= _LONGEST_SEQUENCE else list(dict.fromkeys(layers))[:_LONGEST_SEQUENCE]
    return "_".join(_SHORT.get(name, name) for name in layers) if layers and all(layers) else label or "group"
