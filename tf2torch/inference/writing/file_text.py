"""The file's text, in the order in which a reader needs it. A YAML library's dumper would write no comments."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tf2torch.checkpoint.computed import Computation
from tf2torch.inference.proposal import FlatRule, Proposal, Question, escaped
from tf2torch.mapping.computed_grammar import as_section
from tf2torch.mapping.document import VERSION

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
    """Join the items with commas, on as few lines as fit."""
    lines = [start]
    for at, item in enumerate(items):
        text = item + ("," if at + 1 < len(items) else end)
        if at and len(lines[-1]) + 1 + len(text) > width:
            lines.append(indent + text)
        else:
            lines[-1] += f" {text}" if at else text
    return lines


def rule_lines(rule: FlatRule, indent: str) -> list[str]:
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


def commented_rule(rule: FlatRule, indent: str) -> list[str]:
    """Keep the braces even over several lines, so that uncommenting only some of them is an error."""
    return [f"{indent}# {line}" for line in filled("- {", pairs(rule), "}", "   ", WIDTH - len(indent) - 2)]


def comment(paragraphs: Iterable[str], indent: str = "") -> list[str]:
    wrapper = textwrap.TextWrapper(WIDTH - len(indent) - 2, break_long_words=False, break_on_hyphens=False)
    given = (_visible(line) for paragraph in paragraphs for line in paragraph.splitlines())
    return [f"{indent}# {line}".rstrip() for text in given for line in wrapper.wrap(text) or [""]]


def _visible(text: str) -> str:
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


@dataclass
class Body:
    rules: list[FlatRule]
    blocks: dict[str, list[FlatRule]] = field(default_factory=dict)
    tables: dict[str, dict[str, str]] = field(default_factory=dict)


def file_text(
    proposal: Proposal, body: Body, ignore: list[str], left_over: list[str], computed: Iterable[Computation] = ()
) -> str:
    sections = [
        [*comment(proposal.notes), f"version: {VERSION}"],
        _undecided(proposal.questions),
        _computed(as_section(computed)),
        ["rules:", *(line for rule in body.rules for line in rule_lines(rule, "  "))],
        *map(_question, proposal.questions),
        _blocks(body.blocks),
        _tables(body.tables),
        _ignore(ignore, left_over),
        filled("keep: [", [flow(key) for key in proposal.keep], "]", "  ") if proposal.keep else [],
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines) + "\n"


def with_verification(text: str, state: str, interface: str = "") -> str:
    """Record that the mapping has not passed, and offer the lines that would declare what differs."""
    lines = ["# This mapping has not passed, so `migrate` verifies it where it can, and warns where it cannot."]
    lines.append(f"verification: {state}")
    if offered := [f"# {_visible(line)}" for line in interface.splitlines()]:
        lines += ["", "# If the torch model is meant to differ like this, uncomment these lines:", *offered]
    version = f"version: {VERSION}\n"
    return re.sub(f"^{version}", lambda _: "\n".join([version, *lines, ""]), text, count=1, flags=re.MULTILINE)


def _undecided(questions: list[Question]) -> list[str]:
    targets = list(dict.fromkeys(flow(question.target or ".") for question in questions))
    if not targets:
        return []
    line = f"undecided: [{', '.join(targets)}]"
    return [
        "# Nothing is migrated until each of these has a rule. The questions are at the end of `rules`.",
        *([line] if len(line) <= WIDTH else ["undecided:", *(f"  - {target}" for target in targets)]),
    ]


def _computed(section: dict[str, dict[str, Any]]) -> list[str]:
    if not section:
        return []
    entries = (f"  {flow(path)}: {flow(how)}" for path, how in section.items())
    return ["# TensorFlow computes these weights at run time. The rules see the result.", "computed:", *entries]


def _question(question: Question) -> list[str]:
    advice = {0: "Write a rule for it here.", 1: "If this is right, uncomment it:"}
    reason = question.reason.rstrip()
    reason += "." if reason and not reason.endswith((".", "?", "!")) else ""
    text = f"Undecided: {question.target or 'the model itself'}. {reason}".rstrip()
    lines = comment([f"{text} {advice.get(len(question.candidates), 'Uncomment one:')}"], "  ")
    return lines + [line for rule in question.candidates for line in commented_rule(escaped(rule), "  ")]


def _blocks(blocks: dict[str, list[FlatRule]]) -> list[str]:
    lines = ["blocks:"] if blocks else []
    for name, rules in blocks.items():
        lines += [f"  {flow(name)}:", *(line for rule in rules for line in rule_lines(rule, "    "))]
    return lines


def _tables(tables: dict[str, dict[str, str]]) -> list[str]:
    lines = ["tables:"] if tables else []
    for name, entries in tables.items():
        numbers = {_number(key): _number(value) for key, value in entries.items()}
        lines += filled(f"  {flow(name)}: {{", pairs(numbers), "}", "    ")
    return lines


def _number(text: str) -> int | str:
    return int(text) if text.isdigit() and text == str(int(text)) else text


def _ignore(ignore: list[str], left_over: list[str]) -> list[str]:
    lines = ["ignore:", *(f"  - {flow(pattern)}" for pattern in ignore)] if ignore or left_over else []
    if left_over:
        lines.append(
            "  # These weights have no place in the model. Write rules, or uncomment them to leave them behind:"
        )
        lines += [f"  # - {flow(pattern)}" for pattern in left_over]
    return lines
