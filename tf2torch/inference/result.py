"""What `infer_mapping` returns."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from tf2torch.common.text import count, printable, some
from tf2torch.inference.proposal import Proposal

if TYPE_CHECKING:
    from tf2torch.verification.report import Report

_WIDTH = 110
_REASONS_SHOWN = 6


@dataclass(repr=False)
class Inference:
    """True if the mapping is complete and no verification failed. `str(inference)` is what the command prints."""

    text: str  # the mapping file
    complete: bool  # whether `migrate` will take it
    undecided: tuple[str, ...]  # torch modules and tensors that still need a rule
    notes: tuple[str, ...]  # how it was made, and how the two models differ
    report: Report | None = None  # None if nothing was verified
    output: Path | None = None
    _proposal: Proposal = field(default_factory=Proposal)
    _how_to_decide: str = "Uncomment the right candidates in the mapping, or run again with --hint FROM=TO."
    trial: Report | None = None  # of an incomplete mapping with its likeliest candidates, if that shows a fault

    def __bool__(self) -> bool:
        return self.complete and (self.report is None or self.report.ok)

    def __str__(self) -> str:
        reasons: dict[str, list[str]] = {}
        for question in self._proposal.questions:
            reasons.setdefault(question.reason.rstrip("."), []).append(question.target or "the model")
        paragraphs = [self._verdict(), *self.notes]
        listed = [
            f"Undecided: {some(targets)}. {reason[0].upper()}{reason[1:]}." for reason, targets in reasons.items()
        ]
        paragraphs += listed[:_REASONS_SHOWN]
        if len(listed) > _REASONS_SHOWN:
            paragraphs.append("The mapping lists the rest.")
        if any(question.candidates for question in self._proposal.questions):
            paragraphs.append(self._how_to_decide)
        options = {"subsequent_indent": "  ", "break_long_words": False, "break_on_hyphens": False}
        lines = [line for text in paragraphs for line in textwrap.wrap(printable(text), _WIDTH, **options)]  # type: ignore[arg-type]
        if self.trial is not None:
            lines += ["", "With the likeliest candidates, verifying finds this:", str(self.trial)]
        if self.report is not None:
            lines += ["", str(self.report)]
        return "\n".join(lines)

    __repr__ = __str__

    def _verdict(self) -> str:
        place = f"Wrote {self.output}" if self.output else "The mapping"
        size = count(len(self.text.splitlines()), "line")
        if not self.complete:
            rest = f"{count(len(self.undecided), 'target')} undecided" if self.undecided else "see below"
            return f"{place} ({size}): INCOMPLETE, {rest}. `migrate` refuses it as it is."
        if self.report is None:
            return f"{place} ({size}): complete, but not verified."
        return f"{place} ({size}): complete, {'and verified' if self.report.ok else 'but verifying it FAILED'}."
