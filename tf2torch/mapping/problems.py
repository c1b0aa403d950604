"""Collect everything that is wrong with a mapping into one short report."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tf2torch.common.errors import MappingError
from tf2torch.common.text import count, printable, some

SHOWN_OF_A_KIND = 12


@dataclass(frozen=True)
class Problem:
    where: str
    lines: tuple[str, ...]
    kind: str = ""  # problems of one kind from one rule are reported once
    subject: str = ""  # the path or key that this one is about
    malformed: bool = False


def malformed(where: str, message: str) -> Problem:
    return Problem(where, (message,), "malformed", message, malformed=True)


def mapping_error(problems: Sequence[Problem], notes: Sequence[str] = ()) -> MappingError:
    """Build the one exception that reports all of these problems."""
    groups: dict[tuple[str, str], list[Problem]] = {}
    for problem in dict.fromkeys(problems):
        kind = problem.subject if problem.malformed else problem.kind
        groups.setdefault((problem.where, kind), []).append(problem)

    paragraphs: list[list[str]] = []
    of_kind: dict[str, list[str]] = {}
    for (where, _), (first, *others) in groups.items():
        of_kind.setdefault(first.kind, []).append(where)
        if len(of_kind[first.kind]) <= SHOWN_OF_A_KIND:
            lines = [f"{where}: {first.lines[0]}", *(f"  {line}" for line in first.lines[1:])]
            if others:
                lines.append(f"  The same goes for {some(other.subject for other in others)}.")
            paragraphs.append(lines)
    for kind, places in of_kind.items():
        if rest := places[SHOWN_OF_A_KIND:]:
            paragraphs.append([f"{count(len(rest), 'more problem')} of this kind ({kind}): {some(rest, 8)}."])
    if len(groups) > 1:
        paragraphs.insert(0, [f"The mapping has {count(len(groups), 'problem')}."])
    paragraphs += [[f"Note: {note}"] for note in notes]
    message = "\n\n".join("\n".join(map(printable, lines)) for lines in paragraphs)
    return MappingError(message, malformed=any(problem.malformed for problem in problems))
