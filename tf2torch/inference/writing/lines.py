"""Rules while they are being folded: an Entry is literal, and a Line may have captures."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from tf2torch.inference.proposal import PATH_OPTION, FlatRule, listed, one_or_list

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
    """All of a flat rule but its paths and keys."""

    identity: str
    fields: FlatRule = field(compare=False)


@dataclass(eq=False)
class Block:
    lines: list[Line]
    recursive: bool = False
    labels: Counter[str] = field(default_factory=Counter)  # what the places that use it are called


ITSELF = Block([], recursive=True)  # stands for the block that holds the line


@dataclass(frozen=True)
class Entry:
    paths: tuple[Route, ...]  # those of `from`, then the one in `with`
    keys: tuple[Route, ...]
    action: Action | Block
    order: int


@dataclass(frozen=True)
class Line:
    paths: tuple[str, ...]  # relative patterns; "" is the place itself
    keys: tuple[str, ...]
    action: Action | Block
    order: int = field(compare=False)
    optional: bool = False


def entry_of(rule: FlatRule, order: int, separator: str) -> Entry:
    fields = rule.copy()
    paths, keys = listed(fields.pop("from", [])), listed(fields.pop("to"))
    if PATH_OPTION in fields.get("with", {}):
        paths.append(fields["with"][PATH_OPTION])
        fields["with"] = {**fields["with"], PATH_OPTION: None}
    action = Action(repr(sorted(fields.items())), fields)
    return Entry(_routes(paths, separator), _routes(keys, "."), action, order)


def rule_of(line: Line, fields: FlatRule) -> FlatRule:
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
