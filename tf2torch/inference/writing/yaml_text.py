"""YAML laid out by hand. A library's dumper writes no comments, and breaks a rule's line anywhere."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable, Mapping
from typing import Any

from tf2torch.inference.proposal import RuleText

WIDTH = 120
_PLAIN = re.compile(r"\.|[A-Za-z_][A-Za-z0-9_./-]*")
_NOT_TEXT = {"true", "false", "yes", "no", "on", "off", "null"}  # to an editor that checks the schema


def flow(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(pairs(value)) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(flow, value)) + "]"
    if not isinstance(value, str):
        return str(value).lower()
    if _PLAIN.fullmatch(value) and value.lower() not in _NOT_TEXT:
        return value
    return '"' + _visible(value.replace("\\", "\\\\").replace('"', '\\"')) + '"'


def pairs(mapping: Mapping[Any, Any]) -> list[str]:
    return [f"{flow(key)}: {flow(item)}" for key, item in mapping.items()]


def filled(start: str, items: list[str], end: str, indent: str, width: int = WIDTH) -> list[str]:
    """Items with commas between them, on as few lines as fit."""
    lines = [start]
    for at, item in enumerate(items):
        text = item + ("," if at + 1 < len(items) else end)
        if at and len(lines[-1]) + 1 + len(text) > width:
            lines.append(indent + text)
        else:
            lines[-1] += f" {text}" if at else text
    return lines


def rule_lines(rule: RuleText, indent: str) -> list[str]:
    if len(line := f"{indent}- {flow(rule)}") <= WIDTH:
        return [line]
    lines = []
    for at, (key, value) in enumerate(rule.items()):
        start = f"{indent}{' ' if at else '-'} {key}:"
        if len(line := f"{start} {flow(value)}") <= WIDTH or not isinstance(value, list | tuple):
            lines.append(line)
        elif key == "constant":
            lines += filled(f"{start} [", [flow(item) for item in value], "]", indent + "    ")
        else:
            lines += [start, *(f"{indent}    - {flow(item)}" for item in value)]
    return lines


def commented_rule(rule: RuleText, indent: str) -> list[str]:
    """In braces even when it takes several lines, so that uncommenting only some of them is an error."""
    return [f"{indent}# {line}" for line in filled("- {", pairs(rule), "}", "   ", WIDTH - len(indent) - 2)]


def comment(paragraphs: Iterable[str], indent: str = "") -> list[str]:
    wrapper = textwrap.TextWrapper(WIDTH - len(indent) - 2, break_long_words=False, break_on_hyphens=False)
    given = (_visible(line) for paragraph in paragraphs for line in paragraph.splitlines())
    return [f"{indent}# {line}".rstrip() for text in given for line in wrapper.wrap(text) or [""]]


def _visible(text: str) -> str:
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
