"""Text with `{fields}`: captures, arithmetic on them and table lookups."""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from tf2torch.common.specs import Invalid
from tf2torch.common.text import did_you_mean

Captures = Mapping[str, str]
Tables = Mapping[str, Mapping[str, str]]

_TOKEN = re.compile(r"\{\{|\}\}|\{[^{}]*\}|[^{}]+|[{}]")
_OPERATORS: dict[type[ast.operator], Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_SYNTAX = (ast.BinOp, ast.Name, ast.Constant, ast.Subscript, ast.Load, *_OPERATORS)
_MAX_FIELD = 200


class CaptureError(Exception):
    """A field cannot be filled in from what was captured."""


@dataclass(frozen=True, slots=True)
class Field:
    text: str


def tokenize(text: str) -> list[str | Field]:
    parts: list[str | Field] = []
    for token in _TOKEN.findall(text):
        if token in ("{", "}"):
            raise Invalid(f"`{text}` has an unmatched {token}. Write {token * 2} for the character itself.")
        if token in ("{{", "}}"):
            parts.append(token[0])
        else:
            parts.append(Field(token[1:-1].strip()) if token.startswith("{") else token)
    return parts


def escape_key(key: str) -> str:
    """The template that gives exactly this text."""
    return key.replace("{", "{{").replace("}", "}}")


class Formula:
    """`i`, `2*i+1` or `table[name]`. It is parsed as Python, but only these forms are evaluated."""

    def __init__(self, text: str) -> None:
        self.text = text
        try:
            self._tree = ast.Name(text) if text.isidentifier() else ast.parse(text[:_MAX_FIELD], mode="eval").body
            valid = len(text) <= _MAX_FIELD and all(isinstance(n, _SYNTAX) for n in ast.walk(self._tree))
        except (SyntaxError, ValueError):
            valid = False
        if not valid:
            raise Invalid(f"cannot understand {{{text}}}. Write {{i}}, {{i+1}}, {{2*i}} or {{table[name]}}.")

    def evaluate(self, captures: Captures, tables: Tables) -> str:
        result = self._text_of(self._tree, captures, tables)
        if isinstance(self._tree, ast.BinOp) and result.startswith("-"):
            raise CaptureError(f"{{{self.text}}} gives {result}. Correct the offset, or give that layer its own rule.")
        return result

    def _text_of(self, node: ast.expr, captures: Captures, tables: Tables) -> str:
        match node:
            case ast.Name():
                if node.id not in captures:
                    raise CaptureError(f"{{{node.id}}} is not captured. Use it in `from` first.")
                return captures[node.id]
            case ast.Subscript(value=ast.Name(id=table), slice=key):
                return _look_up(table, self._text_of(key, captures, tables), tables)
            case ast.BinOp(left=left, op=op, right=right):
                numbers = [self._number(self._text_of(side, captures, tables)) for side in (left, right)]
                try:
                    return str(_OPERATORS[type(op)](*numbers))
                except ZeroDivisionError:
                    raise CaptureError(f"{{{self.text}}} divides by zero.") from None
            case ast.Constant(value=int() | str() as value):
                return str(value)
        raise CaptureError(f"cannot understand {{{self.text}}}.")

    def _number(self, value: str) -> int:
        if not re.fullmatch(r"-?[0-9]{1,30}", value):
            raise CaptureError(
                f"{{{self.text}}} needs a number, but got `{value}`. Capture only numbers, as in {{i:int}}."
            )
        return int(value)


def _look_up(table: str, key: str, tables: Tables) -> str:
    if key not in require_table(table, tables):
        raise CaptureError(
            f"the table `{table}` has no entry `{key}`. Add one, or capture only the table's "
            f"keys, as in {{name:{table}}}."
        )
    return tables[table][key]


def require_table(name: str, tables: Tables) -> Mapping[str, str]:
    if name not in tables:
        hint = did_you_mean(name, list(tables)) if tables else "Define it under `tables`."
        raise CaptureError(f"there is no table `{name}`. {hint}")
    return tables[name]


class Template:
    """The `to` of a rule."""

    def __init__(self, text: str) -> None:
        self.text = text
        parts = tokenize("" if text == "." else text)
        self._parts = [Formula(part.text) if isinstance(part, Field) else part for part in parts]

    def render(self, captures: Captures, tables: Tables) -> str:
        return "".join([p if isinstance(p, str) else p.evaluate(captures, tables) for p in self._parts])
