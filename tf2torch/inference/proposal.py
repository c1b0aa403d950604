"""What an inference found, as flat rules, before it is written down as a mapping."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tf2torch.mapping.document import VERSION, Document
from tf2torch.mapping.grammar import Reader
from tf2torch.mapping.patterns import escape_path
from tf2torch.mapping.templates import escape_key
from tf2torch.mapping.yaml_tree import Value

RuleText = dict[str, Any]  # a rule as a mapping file has it, with no captures and no block


@dataclass
class Question:
    """A target that is left without a rule."""

    target: str
    reason: str
    candidates: list[RuleText] = field(default_factory=list)  # the likeliest first


@dataclass
class Proposal:
    rules: list[RuleText] = field(default_factory=list)  # in execution order, where that is known
    questions: list[Question] = field(default_factory=list)
    ignore: list[str] = field(default_factory=list)  # paths that provably play no part
    notes: list[str] = field(default_factory=list)  # how it was made, and how the two models differ
    keep: list[str] = field(default_factory=list)  # buffers that the torch model makes for itself


NAME = "inferred mapping"
PATH_OPTION = "fold_bias"  # the one option of a recipe that is a path


def flat_document(rules: Iterable[RuleText], ignore: Iterable[str] = ()) -> Document:
    """Problems are placed by the rule's number, from 1. `ignore` holds paths of tensors."""
    listed = [_value(escaped(rule), number) for number, rule in enumerate(rules, 1)]
    fields = {"version": _value(VERSION, 1), "ignore": _value([escape_path(path) for path in ignore], 1)}
    reader = Reader(NAME)
    reader.read(Value(1, {**fields, "rules": Value(1, listed)}))
    return reader.document


def escaped(rule: RuleText) -> RuleText:
    """The rule as a file must spell it. Both "" and "." are the root."""
    spelled = dict(rule)
    for side, escape in (("from", escape_path), ("to", escape_key)):
        if side in rule:
            spelled[side] = _each(escape, rule[side])
    if PATH_OPTION in rule.get("with", {}):
        spelled["with"] = {**rule["with"], PATH_OPTION: _each(escape_path, rule["with"][PATH_OPTION])}
    return spelled


def _each(escape: Callable[[str], str], names: Any) -> Any:
    return [_each(escape, name) for name in names] if isinstance(names, list | tuple) else escape(str(names)) or "."


def _value(content: Any, line: int) -> Value:
    if isinstance(content, Mapping):
        return Value(line, {str(key): _value(item, line) for key, item in content.items()})
    if isinstance(content, list | tuple):
        return Value(line, [_value(item, line) for item in content])
    return Value(line, None if content is None else str(content))
