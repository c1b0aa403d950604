"""Targets that a mapping leaves open. Nothing is migrated until each has a rule."""

from collections.abc import Iterable

from tf2torch.common.text import count
from tf2torch.mapping.document import Document
from tf2torch.mapping.problems import Problem

_SHOWN = 12


def still_undecided(document: Document, keys: Iterable[str]) -> list[str]:
    """The entries of `undecided` with none of these keys at or under them. The model itself is ""."""
    entries = dict.fromkeys("" if target == "." else target for target in document.undecided)
    for key in keys if entries else ():
        parts = key.split(".")
        for depth in range(len(parts) + 1):
            entries.pop(".".join(parts[:depth]), None)
    return list(entries)


def undecided_problem(document: Document, targets: list[str], unmapped: int) -> Problem:
    """Unmapped weights are only counted, since most of them are the candidates."""
    lines = [f"{count(len(targets), 'target')} {'is' if len(targets) == 1 else 'are'} undecided:"]
    lines += [f"  {target or 'the model itself'}" for target in targets[:_SHOWN]]
    if len(targets) > _SHOWN:
        lines.append(f"  and {len(targets) - _SHOWN:,} more")
    if unmapped:
        lines.append(f"{count(unmapped, 'weight')} of the source {'has' if unmapped == 1 else 'have'} no rule yet.")
    lines += [
        "For each target, uncomment one of its candidates in the mapping or write a rule,",
        "or run `tf2torch map` again with `--hint FROM=TO`.",
    ]
    return Problem(document.name, tuple(lines), "undecided")
