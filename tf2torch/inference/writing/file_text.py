"""The sections of the file, in the order in which a reader needs them."""

from __future__ import annotations

from dataclasses import dataclass, field

from tf2torch.inference.flat import escaped
from tf2torch.inference.proposal import Proposal, Question, RuleText
from tf2torch.inference.writing.yaml_text import WIDTH, comment, commented_rule, filled, flow, pairs, rule_lines
from tf2torch.mapping.document import VERSION


@dataclass
class Body:
    rules: list[RuleText]
    blocks: dict[str, list[RuleText]] = field(default_factory=dict)
    tables: dict[str, dict[str, str]] = field(default_factory=dict)


def file_text(proposal: Proposal, body: Body, ignore: list[str], left_over: list[str]) -> str:
    sections = [
        [*comment(proposal.notes), f"version: {VERSION}"],
        _undecided(proposal.questions),
        ["rules:", *(line for rule in body.rules for line in rule_lines(rule, "  "))],
        *map(_question, proposal.questions),
        _blocks(body.blocks),
        _tables(body.tables),
        _ignore(ignore, left_over),
        filled("keep: [", [flow(key) for key in proposal.keep], "]", "  ") if proposal.keep else [],
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines) + "\n"


def _undecided(questions: list[Question]) -> list[str]:
    targets = list(dict.fromkeys(flow(question.target or ".") for question in questions))
    if not targets:
        return []
    line = f"undecided: [{', '.join(targets)}]"
    return [
        "# Nothing is migrated until each of these has a rule. The questions are at the end of `rules`.",
        *([line] if len(line) <= WIDTH else ["undecided:", *(f"  - {target}" for target in targets)]),
    ]


def _question(question: Question) -> list[str]:
    advice = {0: "Write a rule for it here.", 1: "If this is right, uncomment it:"}
    reason = question.reason.rstrip()
    reason += "." if reason and not reason.endswith((".", "?", "!")) else ""
    text = f"Undecided: {question.target or 'the model itself'}. {reason}".rstrip()
    lines = comment([f"{text} {advice.get(len(question.candidates), 'Uncomment one:')}"], "  ")
    return lines + [line for rule in question.candidates for line in commented_rule(escaped(rule), "  ")]


def _blocks(blocks: dict[str, list[RuleText]]) -> list[str]:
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
