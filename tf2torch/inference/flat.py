"""Flat rules as a mapping. Their paths and keys are plain text, in which braces and stars mean nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tf2torch.inference.proposal import RuleText
from tf2torch.mapping.document import VERSION, Document
from tf2torch.mapping.grammar import Reader
from tf2torch.mapping.patterns import escape_path
from tf2torch.mapping.templates import escape_key
from tf2torch.mapping.yaml_tree import Value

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
