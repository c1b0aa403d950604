"""What an inference found, before it is written down as a mapping."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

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
